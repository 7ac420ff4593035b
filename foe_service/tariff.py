"""Who can be asked, and at what price."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from experts.types import Price
from foe_service.dataset import Dataset
from frugal.replay import Priced
from fuser.arrays import Bools, Floats
from fuser.task import Examples


@dataclass(frozen=True)
class Tariff:
    """One entry for each of the bundle's experts."""

    available: Bools
    per_call: Floats
    expected: Floats  # differs from `per_call` where outputs report their own cost
    reserve: Floats  # set aside under `max_cost`: the price, or the most that was ever reported

    @classmethod
    def of(cls, prices: Mapping[str, Price], names: Sequence[str], past: Dataset) -> Self:
        available = np.array([name in prices for name in names])
        per_call = np.array([prices[name].per_call if name in prices else 0.0 for name in names])
        surplus = np.nan_to_num(past.reported_cost - per_call)
        expected = per_call + surplus.sum(0) / np.maximum(past.examples.asked.sum(0), 1)
        return cls(available, per_call, expected, per_call + surplus.max(0, initial=0))

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Tariff)
            and np.array_equal(self.available, other.available)
            and np.array_equal(self.per_call, other.per_call)
        )

    def apply(self, dataset: Dataset) -> Priced:
        """The rows without the experts that are gone, and what each of their calls costs."""
        examples, reported = dataset.examples, dataset.reported_cost
        evidence = examples.evidence.take(slice(None), self.available)
        return Priced(
            Examples(evidence, examples.truth, examples.asked & self.available),
            np.broadcast_to(self.expected, reported.shape),
            np.where(np.isnan(reported), self.per_call, reported),
        )
