"""Sums over the accounts: what `foe spend` prints, and the days that the page shows."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass
from typing import Any, Self

from foe_service.store.accounts import AUDITS, PROBES, Amounts, Measure


@dataclass(frozen=True)
class Spend:
    """The total is that of the keys, the audits and the probes, and also that of the experts."""

    total: float
    keys: dict[str, float]
    experts: dict[str, float]
    audits: float
    probes: float
    requests: int
    baseline: float  # what the reference, or else the best single expert, would have cost
    saved: float
    reserved: dict[str, float]  # by key: for calls in flight, or those of a killed process

    @classmethod
    def of(cls, amounts: Amounts) -> Self:
        keys, experts, reserved = (defaultdict[str, float](float) for _ in range(3))
        for total, amount in amounts.items():
            if total.measure == Measure.SPEND:
                keys[total.key] += amount
                experts[total.expert] += amount
            elif total.measure == Measure.RESERVED:
                reserved[total.key] += amount
            elif total.measure == Measure.REQUESTS:
                keys[total.key] += 0
        whole, baseline = sum(keys.values()), _sum(amounts, Measure.BASELINE)
        audits, probes = keys.pop(AUDITS, 0.0), keys.pop(PROBES, 0.0)
        return cls(
            total=_tidy(whole),
            keys=_largest_first(keys),
            experts=_largest_first(experts),
            audits=_tidy(audits),
            probes=_tidy(probes),
            requests=round(_sum(amounts, Measure.REQUESTS)),
            baseline=_tidy(baseline),
            saved=_tidy(_tidy(baseline) - _tidy(whole)),
            reserved=_largest_first({k: n for k, n in reserved.items() if n > 1e-9 * (1 + whole)}),
        )

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def by_day(amounts: Amounts) -> list[dict[str, Any]]:
    days: dict[str, Amounts] = defaultdict(dict)
    for total, amount in sorted(amounts.items(), key=lambda line: line[0].day):
        days[total.day][total] = amount
    return [_day(day, own) for day, own in days.items()]


def _day(day: str, amounts: Amounts) -> dict[str, Any]:
    spend = Spend.of(amounts)
    audited, rated = (round(_sum(amounts, count)) for count in (Measure.AUDITED, Measure.RATED))
    return {
        "day": day,
        "requests": spend.requests,
        "spend": spend.total,
        "audits": spend.audits,
        "saved": spend.saved,
        "audited": audited,
        "agreement": _tidy(_sum(amounts, Measure.AGREEMENT) / audited) if audited else None,
        "rated": rated,
        "rating": _tidy(_sum(amounts, Measure.RATING) / rated) if rated else None,
    }


def _sum(amounts: Amounts, measure: Measure) -> float:
    return sum(amount for total, amount in amounts.items() if total.measure == measure)


def _largest_first(amounts: dict[str, float]) -> dict[str, float]:
    return {name: _tidy(amount) for name, amount in Counter(amounts).most_common()}


def _tidy(amount: float) -> float:
    """Without the rounding that a million additions leave."""
    return float(f"{amount:.10g}")
