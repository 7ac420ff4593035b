"""`foe label`: the rows most worth labelling, with as many picked at random to measure on."""

import logging
from collections import Counter
from collections.abc import Sequence

import numpy as np

from experts.core.parsing.answers import canonical
from foe_service.bundle.dataset import Dataset, usable
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.data.labels import AT_RANDOM, IN_DOUBT, key_of
from foe_service.data.records import Record
from foe_service.training.rows import MIN_ROWS
from foe_service.training.targets import fit_task, labelled
from foe_service.training.truth import choose_truth, is_labelled
from fuser.arrays import Floats, chunks
from fuser.network import one_thread_each
from fuser.selection import choose_fuser

log = logging.getLogger(__name__)

ENOUGH_AT_RANDOM = 400  # beyond this many, only a fifth of the picks are random
MAX_LABELLED = 3000  # that the doubt is learnt from


def pick(
    config: Config, records: Sequence[Record], count: int, seed: int
) -> list[tuple[Record, str]]:
    """In random order, so that a sheet that is filled only from the top is still a fair one."""
    names = list(config.calls)
    answered = [record for record in records if usable(record, names)]
    known = [record for record in answered if is_labelled(record, config)]
    open_rows = {key_of(r): r for r in answered if not is_labelled(r, config)}
    if not open_rows:
        raise InputError(f"{records[0].path}: every row that has an answer is labelled already")
    if count > len(open_rows):
        log.warning("Only %d rows have no label", count := len(open_rows))
    rows = [open_rows[key] for key in sorted(open_rows)]
    fair = sum(record.extra.get("picked") != IN_DOUBT for record in known)
    at_random = min(count, max(min(-(-count // 2), ENOUGH_AT_RANDOM - fair), -(-count // 5)))
    picked = [(row, AT_RANDOM) for row in rows[:at_random]]
    if count > at_random:
        rest, rng = rows[at_random:], np.random.default_rng(seed)
        doubt = (
            _doubt(config, known, rest, seed) if len(known) >= MIN_ROWS else _dissent(rest, names)
        )
        # Drawn by doubt, and not the most doubtful alone, which tend to be alike and unanswerable.
        order = (rng.exponential(size=len(rest)) / (doubt**2 + 1e-9)).argsort()
        doubtful = [(rest[place], IN_DOUBT) for place in order[: count - at_random]]
        turns = rng.permutation([True] * at_random + [False] * len(doubtful))
        picked = [(picked if is_random else doubtful).pop(0) for is_random in turns]
    return picked


def _doubt(config: Config, known: list[Record], rows: list[Record], seed: int) -> Floats:
    """The loss that a fuser of the labelled rows expects, having heard everyone."""
    truth = choose_truth(config, known, by_reference=False)
    config, names = truth.applied_to(config), list(config.calls)
    order = np.random.default_rng(seed).permutation(len(known))[:MAX_LABELLED]
    known = labelled([known[place] for place in order], config, names, truth)
    try:
        task = fit_task(config, known, [usable(record, names) for record in known])
    except InputError:  # the labels so far are all alike
        return _dissent(rows, names)
    with one_thread_each():
        crossfit, _ = choose_fuser(task, Dataset.encode(known, names, task).examples, seed)
    outputs, inputs = [usable(row, names) for row in rows], [row.input for row in rows]
    evidence = task.encode(outputs, np.zeros((len(rows), 0)), inputs)
    parts = [evidence.take(part) for part in chunks(len(rows), evidence.numbers_per_row)]
    beliefs = (np.concatenate(list(map(fuser, parts))) for fuser in crossfit.fusers)
    return np.mean([task.expected_loss(belief) for belief in beliefs], axis=0)


def _dissent(rows: Sequence[Record], names: Sequence[str]) -> Floats:
    """With no labels to learn from: the share of experts who differ from the commonest answer."""
    answers = ([canonical(str(o.answer)) for o in usable(row, names).values()] for row in rows)
    return np.array([1.05 - max(Counter(own).values()) / len(own) for own in answers])
