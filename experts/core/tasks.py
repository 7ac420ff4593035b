"""The tasks that `foe.yaml` may name. Other code reads their traits, not their names."""

from dataclasses import dataclass
from string import ascii_uppercase
from typing import Literal

_REVIEW = "A fine film, well worth seeing."
_INVOICE = "Invoice 17 from Acme Ltd, for $1,250.00, is due on 2031-03-01."
_COMPLAINT = "It came late, and it broke in a week."


@dataclass(frozen=True)
class TaskKind:
    """What a task means for reading outputs and targets. `fuser.tasks` has the rest."""

    name: str
    answer: Literal["label", "number", "text", "labels", "fields"]
    quality: str | None  # what it is measured by; None where the config's `metric` says
    sample: str  # an input to try
    option_letters: tuple[str, ...] = ()  # its default labels, if labels only point to options
    own_fuser: str | None = None  # one that suits only some tasks

    @property
    def field(self) -> str:
        """Where an `Output` holds the answer."""
        return "value" if self.answer == "number" else self.answer

    @property
    def has_labels(self) -> bool:
        return self.answer in ("label", "labels")

    @property
    def has_student(self) -> bool:
        """Whether an answer means the same for every input, so that a small model can learn it."""
        return self.answer in ("label", "labels", "number") and not self.option_letters

    @property
    def is_bounded(self) -> bool:
        """Whether a row's quality is from 0 to 1, whatever the config says."""
        return self.answer not in ("number", "text")


TASKS = {
    task.name: task
    for task in (
        TaskKind("classify", "label", "accuracy", _REVIEW, own_fuser="confusion"),
        TaskKind(
            "choose",
            "label",
            "accuracy",
            "Which of these is a planet?\nA. The Sun\nB. Mars",
            tuple(ascii_uppercase),
        ),
        TaskKind("regress", "number", "RMSE", _REVIEW, own_fuser="linear"),
        TaskKind("generate", "text", None, "What is the capital of Peru?"),
        TaskKind("multilabel", "labels", "Jaccard index", _COMPLAINT, own_fuser="parts"),
        TaskKind("extract", "fields", "field accuracy", _INVOICE, own_fuser="parts"),
    )
}
