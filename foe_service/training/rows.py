"""Which records training fits on, measures on and holds out, and what fills their uneven gaps.

An expert who was asked only about the easy rows looks nearly flawless, and a fuser would trust it
on the hard ones too. Nothing is known of it there, so training assumes the worst that is plausible:
that it knows nothing. Its outputs for other rows stand in, which are right only by chance.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from foe_service.bundle.bundle import HELD_OUT_SHARE, MIN_HELD_OUT
from foe_service.bundle.dataset import Dataset, usable
from foe_service.config.loader import Config
from foe_service.core.errors import InputError, suggestion
from foe_service.data.labels import fair_sample
from foe_service.data.records import Record
from fuser.arrays import Bools
from fuser.scorers.simple import qualities_alone
from fuser.tasks.base import Task

log = logging.getLogger(__name__)


MIN_ROWS, MAX_HELD_OUT, MAX_UNLABELLED = 20, 4000, 10_000
MIN_COMPARED = 10  # on each side of a comparison
CLEAR_DIFFERENCE = 3.3  # standard errors, and so many since every pair of experts is compared


@dataclass(frozen=True)
class Split:
    """Shuffled records, by their use."""

    labelled: list[Record]  # to fit on; quality is measured on the first `measured`
    measured: int
    unlabelled: list[Record]  # each with a target that only holds its place
    held_out: list[Record]
    unanswered: int  # labelled rows on which no expert gave a usable output

    @property
    def fitting(self) -> list[Record]:
        return [*self.labelled, *self.unlabelled]


def split(
    config: Config, labelled: Sequence[Record], unlabelled: Sequence[Record], seed: int
) -> Split:
    names, rng = list(config.calls), np.random.default_rng(seed)
    answered = [record for record in labelled if usable(record, names)]
    _check_enough(config, labelled, answered, bool(unlabelled))
    if unanswered := len(labelled) - len(answered):
        log.warning("%d rows have no usable output, and are left out", unanswered)
    shuffled = [answered[i] for i in rng.permutation(len(answered))]
    is_fair = np.array(fair_sample(shuffled, bool(unlabelled)))
    if is_fair.sum() < MIN_ROWS:
        log.warning(
            "Few labelled rows were picked at random, so the reported quality may be biased"
        )
        is_fair[:] = True
    fair, others = list(compress(shuffled, is_fair)), list(compress(shuffled, ~is_fair))
    held = min(int(len(fair) * HELD_OUT_SHARE), MAX_HELD_OUT)
    held = held if held >= MIN_HELD_OUT else 0

    spare = [record for record in unlabelled if usable(record, names)]
    spare = [spare[i] for i in rng.permutation(len(spare))[:MAX_UNLABELLED]]
    if unlabelled:
        message = "%d rows have a label and %d have none; %d of those are learnt from too"
        log.warning(message, len(labelled), len(unlabelled), len(spare))
    spare = [replace(record, target=fair[0].target) for record in spare]
    return Split([*fair[held:], *others], len(fair) - held, spare, fair[:held], unanswered)


def _check_enough(
    config: Config, records: Sequence[Record], answered: Sequence[Record], has_unlabelled: bool
) -> None:
    path, rows = records[0].path, "labelled rows" if has_unlabelled else "rows"
    for name in config.experts:
        if not any(usable(record, [name]) for record in answered):
            recorded = {other for record in records for other in record.outputs or ()}
            raise config.error(
                ("experts", name),
                f"{path} holds no usable output of {name!r}{' with a label' * has_unlabelled}: "
                "run `foe collect`, or remove it" + suggestion(name, recorded - set(config.calls)),
            )
    if len(answered) < MIN_ROWS:
        hint = "; `foe label` picks more" * has_unlabelled
        raise InputError(
            f"{path}: too few {rows}: {len(answered)} have outputs, "
            f"and training needs {MIN_ROWS}{hint}"
        )


def uneven_gaps(task: Task, labelled: Dataset) -> Bools:
    """[experts]: some other expert does clearly better or worse on the rows that lack this one."""
    examples, uneven = labelled.examples, np.zeros(labelled.missing.shape[1], bool)
    for expert in np.flatnonzero(labelled.missing.sum(0) >= MIN_COMPARED):
        gap, there = labelled.missing[:, expert], examples.asked[:, expert]
        for quality, asked in zip(qualities_alone(task, examples).T, examples.asked.T, strict=True):
            sides = quality[gap & asked], quality[there & asked]
            if min(map(len, sides)) >= MIN_COMPARED:
                error = quality[asked].std() * np.sqrt(sum(1 / len(side) for side in sides))
                difference = abs(sides[0].mean() - sides[1].mean())
                uneven[expert] |= difference > CLEAR_DIFFERENCE * error + 1e-9
    return uneven


def with_stand_ins(
    records: Sequence[Record], names: Sequence[str], gaps: Bools, seed: int
) -> list[Record]:
    rng, outputs = np.random.default_rng(seed), [dict(row.outputs or {}) for row in records]
    for expert in np.flatnonzero(gaps.any(0)).tolist():
        name = names[expert]
        given = [own[name] for own in outputs if name in own]
        worst = min((o.score for o in given if o and o.score is not None), default=None)
        for row in np.flatnonzero(gaps[:, expert]):
            output = given[rng.integers(len(given))]
            outputs[row][name] = output and replace(output, score=worst)
    return [replace(row, outputs=own) for row, own in zip(records, outputs, strict=True)]
