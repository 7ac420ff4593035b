"""From the config and the records to the calls that the planner chooses among."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from experts.core.meter import BYTES_PER_TOKEN, Meter
from foe_service.bundle.dataset import Dataset
from foe_service.config.loader import Config
from foe_service.data.records import Record
from fuser.roster import Roster

# A cap is tried if it lets most calls finish, and saves this share of what the next looser costs.
MIN_FINISHING, MIN_SAVING, MAX_CAPS, MIN_CUT = 0.5, 0.12, 4, 5
LADDER = (*(1000 * 2**step for step in range(8, -1, -1)), 500, 250, 120, 60, 30, 15)


def check_samples(config: Config, records: Sequence[Record]) -> None:
    """Refuse `samples` that were never collected, rather than plan as if they had been."""
    recorded = {name for record in records for name in record.outputs or ()}
    for name, sample in config.calls.items():
        if sample.sample > 1 and name not in recorded:
            raise config.error(
                ("experts", sample.expert, "samples"),
                f"{records[0].path} holds no output of {name!r}: run `foe collect`, or set "
                f"`samples: {sample.sample - 1}`",
            )


def samples_in(config: Config) -> tuple[int, ...]:
    samples = tuple(spec.samples for spec in config.experts.values())
    return samples if max(samples) > 1 else ()


def roster_of(config: Config, dataset: Dataset) -> Roster:
    caps = []
    owners = np.array([sample.expert for sample in config.calls.values()])
    tokens = dataset.lengths_or(dataset.usual_bytes).sum(1, keepdims=True) / BYTES_PER_TOKEN
    for name, spec in config.experts.items():
        own = dataset.examples.asked & (owners == name)
        is_tried = spec.may_be_cut_off and len(owners) > 1  # a cap needs a fallback
        usage = spec.meter.completed(dataset.reported.transpose(2, 0, 1), tokens, dataset.written)
        is_counted = own & np.isfinite(dataset.reported[:, :, 2])
        caps.append(worthwhile_caps(spec.meter, np.array(usage)[:, is_counted]) if is_tried else ())
    names = list(config.experts)
    reads = tuple(tuple(map(names.index, spec.reads)) for spec in config.experts.values())
    return Roster(samples_in(config), tuple(caps) if any(caps) else (), reads if any(reads) else ())


def worthwhile_caps(meter: Meter, usage: Any) -> tuple[int, ...]:
    """Return the token caps that would save money on these [Usage, calls], the loosest first.

    Whether they are worth the answers that they lose is for the planner to learn.
    """
    written = usage[2]
    ladder = [
        cap
        for cap in LADDER
        if cap < meter.longest
        and MIN_CUT <= (written > cap).sum() <= (1 - MIN_FINISHING) * len(written)
    ]
    paid, *capped = meter.costs(usage[:, :, None], np.array([np.inf, *ladder])).sum(0)
    caps = []
    for cap, cost in zip(ladder, capped, strict=True):
        if cost < (1 - MIN_SAVING) * paid:
            caps.append(cap)
            paid = cost
    return tuple(caps[-MAX_CAPS:])
