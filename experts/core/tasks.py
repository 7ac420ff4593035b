"""The tasks that `foe.yaml` may name. Other code reads their traits, not their names."""

from dataclasses import dataclass
from string import ascii_uppercase
from typing import Literal

_REVIEW = "A fine film, well worth seeing."


@dataclass(frozen=True)
class TaskKind:
    """What a task means for reading outputs and targets. `fuser.tasks` has the rest."""

    name: str
    answer: Literal["label", "number", "text"]
    quality: str | None  # what it is measured by; None where the config's `metric` says
    sample: str  # an input to try
    option_letters: tuple[str, ...] = ()  # its default labels, if labels only point to options

    @property
    def field(self) -> str:
        """Where an `Output` holds the answer."""
        return "value" if self.answer == "number" else self.answer


TASKS = {
    task.name: task
    for task in (
        TaskKind("classify", "label", "accuracy", _REVIEW),
        TaskKind(
            "choose",
            "label",
            "accuracy",
            "Which of these is a planet?\nA. The Sun\nB. Mars",
            tuple(ascii_uppercase),
        ),
        TaskKind("regress", "number", "RMSE", _REVIEW),
        TaskKind("generate", "text", None, "What is the capital of Peru?"),
    )
}
