"""Which records training fits on, measures on and holds out, and what fills their uneven gaps.

An expert who was asked only about the easy rows looks nearly flawless, and a fuser would trust it
on the hard ones too. Nothing is known of it there, so training assumes the worst that is plausible:
that it knows nothing. Its outputs for other rows stand in, which are right only by chance.
"""

import logging
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from foe_service.bundle.bundle import HELD_OUT_SHARE, MIN_HELD_OUT
from foe_service.bundle.dataset import Dataset, usable
from foe_service.config.loader import Config
from foe_service.core.errors import InputError, suggestion
from foe_service.data.conversations import in_conversations, turns_of
from foe_service.data.labels import fair_sample
from foe_service.data.records import Record
from fuser.arrays import Bools
from fuser.scorers.simple import qualities_alone
from fuser.selection import FOLDS
from fuser.tasks.base import Task

log = logging.getLogger(__name__)


MIN_ROWS, MAX_HELD_OUT, MAX_UNLABELLED = 20, 4000, 10_000
MIN_FAIR = 2 * FOLDS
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
    is_fair = np.array(fair_sample(shuffled))
    if is_fair.sum() < MIN_FAIR:
        raise InputError(
            f"{labelled[0].path}: only {is_fair.sum()} labelled rows were picked at random, and "
            f"measuring quality needs {MIN_FAIR}; fill in the rows whose `picked` is 'at random'"
        )
    spare = [record for record in unlabelled if usable(record, names)]
    spare = [spare[i] for i in rng.permutation(len(spare))]
    dealer = _Dealer([*answered, *spare], rng)
    fair = list(compress(shuffled, is_fair))
    held = min(int(len(fair) * HELD_OUT_SHARE), MAX_HELD_OUT)
    held_out = dealer.hold_out(fair, held if held >= MIN_HELD_OUT else 0)
    fair, others = dealer.deal(fair), dealer.deal(list(compress(shuffled, ~is_fair)))
    spare = dealer.deal(spare)[:MAX_UNLABELLED]
    if unlabelled:
        message = "%d rows have a label and %d have none; %d of those are learnt from too"
        log.warning(message, len(labelled), len(unlabelled), len(spare))
    spare = [replace(record, target=fair[0].target) for record in spare]
    return Split([*fair, *others], len(fair), spare, held_out, unanswered)


class _Dealer:
    """Orders rows so that a conversation is held out whole, or else is all in one fold.

    Row i is in fold i % FOLDS, so the folds are equally large. To make them so, the ends of the
    last few conversations may go to another fold.
    """

    def __init__(self, records: Sequence[Record], rng: np.random.Generator) -> None:
        turns = turns_of(records)
        self._are_apart, self._rng = turns.are_apart, rng
        self._places = {
            id(records[row]): (conversation, turn)
            for conversation, rows in enumerate(in_conversations(turns))
            for turn, row in enumerate(rows)
        }
        self._folds: dict[int, int] = {}  # by conversation
        self._held_out: set[int] = set()
        self._dealt = 0

    def hold_out(self, records: Sequence[Record], most: int) -> list[Record]:
        """Take whole conversations, with up to so many rows in all."""
        held: list[Record] = []
        for conversation, rows in self._by_conversation(records).items():
            if len(held) + len(rows) <= most:
                held += rows
                self._held_out.add(conversation)
        return held

    def deal(self, records: Sequence[Record]) -> list[Record]:
        """Order the rows that are not held out, to follow those that have been dealt."""
        order = [(self._dealt + step) % FOLDS for step in range(FOLDS)]
        hands: dict[int, deque[Record]] = {fold: deque() for fold in order}
        for conversation, rows in self._by_conversation(records).items():
            if conversation not in self._held_out:
                shortest = min(order, key=lambda fold: len(hands[fold]))
                hands[self._folds.setdefault(conversation, shortest)] += rows
        dealt = []
        for place in range(sum(map(len, hands.values()))):
            hand = hands[order[place % FOLDS]]
            dealt.append(hand.popleft() if hand else max(hands.values(), key=len).pop())
        self._dealt += len(dealt)
        return dealt

    def _by_conversation(self, records: Sequence[Record]) -> dict[int, list[Record]]:
        """Group shuffled rows. Long conversations would tend to come first, so shuffle again."""
        groups: dict[int, list[Record]] = defaultdict(list)
        for record in records:
            groups[self._places[id(record)][0]].append(record)
        order = list(groups) if self._are_apart else self._rng.permutation(list(groups)).tolist()
        return {each: sorted(groups[each], key=lambda row: self._places[id(row)]) for each in order}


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
