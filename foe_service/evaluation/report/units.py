"""Numbers as a reader sees them. Inside, `regress` has minus the squared error; here, its root."""

from dataclasses import dataclass
from decimal import ROUND_CEILING, Context, Decimal

import numpy as np

from foe_service.evaluation.scores import PERCENTAGES, Estimate


def number(value: float, digits: int = 3) -> str:
    """Format a number without an exponent, so that a column has one form."""
    return f"{Decimal(f'{round(value, 14) + 0.0:.{digits}g}'):,f}".replace("-", "−")


def budget(cost: float) -> str:
    """Format a cost to be typed in: in plain digits, and rounded up."""
    return f"{Context(2, ROUND_CEILING).create_decimal(f'{cost:.9g}'):f}"


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:,.0%}"


def signed(text: str) -> str:
    size = text.lstrip("−")
    if not size.strip("0."):
        return size
    return text if text.startswith("−") else f"+{text}"


@dataclass(frozen=True)
class Unit:
    """Writes one metric's values and differences."""

    metric: str
    typical: float = 1.0  # a quality, which sets the number of decimals

    @property
    def is_error(self) -> bool:
        return self.metric.startswith("RMSE")

    @property
    def suffix(self) -> str:
        return "%" if self.metric in PERCENTAGES else ""

    @property
    def points(self) -> str:
        return " points" if self.suffix else ""

    @property
    def name(self) -> str:
        names = {"exact_match": "exact match", "domain": "domain accuracy", "chrf": "chrF"}
        return names.get(self.metric, self.metric)

    def value(self, quality: float) -> float:
        return max(-quality, 0) ** 0.5 if self.is_error else quality * (100 if self.suffix else 1)

    def text(self, quality: float) -> str:
        return self._digits(self.value(quality)) + self.suffix

    def brief(self, quality: float) -> str:
        return self._digits(self.value(quality), fewer=1)

    def change(self, gain: float, start: float) -> str:
        return signed(self._digits(self.value(start + gain) - self.value(start)))

    def size(self, gain: float, start: float) -> str:
        return self.change(gain, start).lstrip("+−")

    def margin(self, margin: float, quality: float, other: float | None = None) -> str:
        """Format the margin of a quality, or of its difference from another.

        Two roots differ by the difference of their squares over their sum, which errs wide where
        the two are far apart.
        """
        if not self.is_error:
            return self._digits(self.value(margin))
        roots = self.value(quality) + self.value(quality if other is None else other)
        return self._digits(margin / roots if roots else 0)

    def gain(self, gain: Estimate, start: float) -> str:
        margin = self.margin(gain.margin, start + gain.mean, start)
        return "\N{NO-BREAK SPACE}".join([self.change(gain.mean, start), "±", margin])

    def _digits(self, value: float, fewer: int = 0) -> str:
        magnitude = int(np.floor(np.log10(abs(self.value(self.typical)) or 1)))
        decimals = 1 if self.suffix else 2 - magnitude
        return f"{value:,.{max(decimals - fewer, 0)}f}".replace("-", "−")
