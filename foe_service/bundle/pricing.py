"""Who can be asked, and at what price."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from experts.core.meter import Meter, size_of
from experts.core.types import Input, Options, Output, Price
from experts.specs.base import Spec
from foe_service.bundle.dataset import Dataset
from frugal.replay import Priced
from fuser.arrays import Bools, Floats
from fuser.tasks.base import Examples

_GONE = Meter(Price(per_call=0), 0)


@dataclass(frozen=True, slots=True)
class CostEstimate:
    """The prices for one input."""

    meters: Sequence[Meter]
    size: int
    expected: Floats  # [experts]: what the planner weighs
    reserve: Floats  # [experts]: what is set aside under `max_cost`

    def allowing_for(self, overrun: Sequence[float]) -> Self:
        """A provider that has passed its bounds once will again: reserve that much more."""
        if not any(overrun):
            return self
        worst = np.array([meter.worst(self.size) for meter in self.meters])
        return replace(self, reserve=np.maximum(self.reserve, worst + overrun))

    def charge(self, expert: int, output: Output | None) -> float:
        return self.meters[expert].charge(output, self.size)


@dataclass(frozen=True)
class CostModel:
    """One entry for each of the bundle's experts."""

    available: Bools
    meters: tuple[Meter, ...]
    expected: Floats  # the mean charge in training
    slope: Floats  # how the charge grows with the size of the input
    overrun: Floats  # the most that a call has been seen to cost beyond its meter's worst case
    mean_size: Floats  # of the inputs that it was asked about
    largest: int  # the size assumed where the input is not given

    @classmethod
    def of(
        cls, specs: Mapping[str, Spec], names: Sequence[str], past: Dataset, costliest: Dataset
    ) -> Self:
        available = np.array([name in specs for name in names])
        meters = tuple(specs[name].meter if name in specs else _GONE for name in names)
        largest = int(past.size.max(initial=0))
        size, asked = _sizes(past, largest), past.examples.asked
        calls, charges = np.maximum(asked.sum(0), 1), _charges(meters, past, size)
        per_call = np.array([meter.price.per_call for meter in meters])
        expected = per_call + ((charges - per_call) * asked).sum(0) / calls
        overrun = np.maximum(_overrun(meters, past, largest), _overrun(meters, costliest, largest))

        mean_size = size @ asked / calls
        spread = (size[:, None] - mean_size) * asked
        slope = (spread * charges).sum(0) / np.maximum((spread * spread).sum(0), 1)
        slope = np.where([meter.price.by_token for meter in meters], slope.clip(min=0), 0)
        return cls(available, meters, expected, slope, overrun, mean_size, largest)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, CostModel)
            and np.array_equal(self.available, other.available)
            and self.meters == other.meters
        )

    def estimate(self, item: Input | None = None, options: Options | None = None) -> CostEstimate:
        if self.flat:
            return self.flat
        size = self.largest if item is None else size_of(item, options)
        meters = [meter.under(options) for meter in self.meters]
        reserve = np.array([meter.worst(size) for meter in meters]) + self.overrun
        return CostEstimate(
            meters, size, np.minimum(self._expected(np.array(size)), reserve), reserve
        )

    @cached_property
    def flat(self) -> CostEstimate | None:
        """The quote for every input, where no price depends on tokens."""
        if any(meter.price.by_token for meter in self.meters):
            return None
        per_call = np.array([meter.price.per_call for meter in self.meters])
        return CostEstimate(self.meters, 0, self.expected, per_call + self.overrun)

    def apply(self, dataset: Dataset) -> Priced:
        """The rows without the experts that are gone, and what each of their calls costs."""
        examples, size = dataset.examples, _sizes(dataset, self.largest)
        evidence = examples.evidence.take(slice(None), self.available)
        price = np.broadcast_to(self.expected, examples.asked.shape)
        if not self.flat:
            reserve = np.stack([meter.worst(size) for meter in self.meters], axis=1) + self.overrun
            price = np.minimum(self._expected(size[:, None]), reserve)
        return Priced(
            Examples(evidence, examples.truth, examples.asked & self.available),
            price,
            _charges(self.meters, dataset, size),
        )

    def _expected(self, size: Floats) -> Floats:
        # The line may reach zero for inputs shorter than any in training, and no call is free.
        return np.maximum(self.expected + self.slope * (size - self.mean_size), self.expected / 100)


def _sizes(dataset: Dataset, largest: int) -> Floats:
    return np.where(dataset.size > 0, dataset.size, largest)


def _overrun(meters: Sequence[Meter], dataset: Dataset, largest: int) -> Floats:
    size = _sizes(dataset, largest)
    worst = np.stack([meter.worst(size) for meter in meters], axis=1)
    return ((_charges(meters, dataset, size) - worst) * dataset.examples.asked).max(0, initial=0)


def _charges(meters: Sequence[Meter], dataset: Dataset, size: Floats) -> Floats:
    """[rows, experts]: `Meter.charge` for every call."""
    charges = []
    for meter, (cost, read, written) in zip(
        meters, dataset.reported.transpose(1, 2, 0), strict=True
    ):
        read = np.where(np.isnan(read), meter.max_input_tokens(size), read)
        written = np.where(np.isnan(written), meter.max_output_tokens, written)
        charges.append(np.where(np.isnan(cost), meter.price.of(read, written), cost))
    return np.stack(charges, axis=1)
