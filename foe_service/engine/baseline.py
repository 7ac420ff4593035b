"""The baseline: what a request would have cost, had the reference been asked about every turn."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from experts.core.meter import BYTES_PER_TOKEN
from experts.core.types import Output
from foe_service.bundle.pricing import CostEstimate
from frugal.curve import Point


class Baseline(NamedTuple):
    """The reference's price for one request. Without a reference, the best single expert's."""

    estimate: CostEstimate
    column: int
    is_behind: bool = False  # its real call may find less in its cache than that estimate does
    lacks_writing: bool = False  # no record shows how much it writes

    def if_asked(self, charges: Sequence[tuple[Output | None, float]]) -> float:
        """Return its real charges, less what it paid to catch up on turns that it had missed."""
        beyond = (self.estimate.beyond(self.column, output) for output, _ in charges)
        catching_up = sum(min(amount, 0) for amount in beyond) if self.is_behind else 0
        return max(math.fsum(cost for _, cost in charges) + catching_up, 0)

    def if_not_asked(self, outputs: Sequence[Output], point: Point) -> float:
        """Return its expected charge. If need be, it writes as much as the briefest expert."""
        expected = self.estimate.expected.item(self.column)
        if not self.lacks_writing:
            return (
                max(expected + point.if_skipped[self.column], 0) if point.if_skipped else expected
            )
        tokens = min(o.output_tokens or o.bytes_written / BYTES_PER_TOKEN for o in outputs)
        price = self.estimate.meters[self.column].price
        return expected + price.of(0, tokens) - price.per_call
