"""What the student learns from: the training rows, and examples that no expert was asked about."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import numpy as np

from experts.core.inputs import as_messages, text_of
from foe_service.bundle.dataset import with_guesses
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.core.inputs import digest
from foe_service.data.conversations import turns_of
from foe_service.data.records import Record, read_records
from foe_service.data.sources import Source
from foe_service.training.rows import Split
from fuser.arrays import Array, Ints
from fuser.input_measures import SYSTEM_ROLES, Embed, Query
from fuser.selection import FOLDS
from fuser.student import Taught, teach
from fuser.tasks.base import Task

log = logging.getLogger(__name__)

MAX_ROWS = 100_000
FEW_ROWS = 4000  # up to which there are twice the folds, since each row left out is felt


def read_examples(source: Source, config: Config) -> list[Record]:
    """Read the rows of --examples, each of which needs an input and a label."""
    if not config.wants_student:
        raise InputError(
            "--examples teach the student, and there is none: it needs the task `classify`, "
            "`multilabel` or `regress`, `student` and `read_input` left on, and its name free"
        )
    examples = list(read_records(source, config))
    if not examples:
        raise InputError(f"{source.path}: there are no examples in it")
    for example in examples:
        example.require_input()
        if example.target is None:
            raise example.error(f"this example has no `target` to learn{example.hint('target')}")
    return examples


def fit_student(
    config: Config,
    task: Task,
    rows: Split,
    truth: Array,
    examples: Sequence[Record],
    seed: int,
    embed: Embed | None,
) -> tuple[Taught, Split] | None:
    """Teach it the rows' `truth` and the examples. Return it, and the rows with its outputs."""
    fitting, rng = rows.fitting, np.random.default_rng([seed, 5])
    examples = new_among(examples, [*fitting, *rows.held_out])
    examples = [examples[i] for i in rng.permutation(len(examples))][
        : max(MAX_ROWS - len(fitting), 0)
    ]
    if examples:
        truth = np.concatenate([truth, task.truth([example.target for example in examples])])
    folds = np.full(len(truth), -1)
    folds[: len(fitting)] = _folds_of(fitting, len(truth), rng)
    settings, queries = config.settings, _queries([*fitting, *examples])
    taught = teach(
        settings.kind.answer, settings.labels, queries, truth, folds, embed, rows.measured
    )
    if taught is None:
        return None
    guessed, count = with_guesses(fitting, taught.guesses), len(rows.labelled)
    held_out = with_guesses(rows.held_out, taught.student(_queries(rows.held_out), embed))
    return taught, replace(
        rows, labelled=guessed[:count], unlabelled=guessed[count:], held_out=held_out
    )


def _queries(records: Sequence[Record]) -> list[Query]:
    """Return them as queries. Images are not loaded, since the student reads none."""
    return [(record.input, record.options) for record in records]


def _folds_of(rows: Sequence[Record], total: int, rng: np.random.Generator) -> Ints:
    """Return the fuser's folds, joined or halved so that each leaves out little of the `total`.

    Rows with the same input share a fold, or each would give the other's answer away.
    """
    folds = np.arange(len(rows)) % FOLDS
    if len(rows) <= total / 4:
        folds %= 2
    elif total <= FEW_ROWS:
        conversations = turns_of(rows).conversation
        folds += FOLDS * rng.integers(2, size=conversations.max() + 1)[conversations]
    firsts: dict[bytes, int] = {}
    return folds[
        [firsts.setdefault(_name_of(row, with_system=True), i) for i, row in enumerate(rows)]
    ]


def new_among(examples: Sequence[Record], records: Sequence[Record]) -> list[Record]:
    """Keep one of each example, and none that has a record's input or is of its conversation.

    The student would be measured on what it had seen.
    """
    if not examples:
        return []
    known, conversations = set(map(_name_of, records)), turns_of([*records, *examples]).conversation
    is_related = np.isin(conversations[len(records) :], conversations[: len(records)])
    named = ((_name_of(example), example) for example in compress(examples, ~is_related))
    new = {(name, str(example.target)): example for name, example in named if name not in known}
    if repeats := len(examples) - len(new):
        log.info("%d examples repeat another or a record, and count once", repeats)
    return list(new.values())


def _name_of(record: Record, with_system: bool = False) -> bytes:
    if record.input is None or text_of(record.input) is None:
        return digest(record.input)
    said = [m for m in as_messages(record.input) if with_system or m["role"] not in SYSTEM_ROLES]
    return digest((text_of(said) or "").casefold().split())
