"""Noticing that a measure has fallen below what training saw, and that it has come back.

Each audit gives a value from 0 to 1, and a bettor bets that it is below its expected mean. While
the mean holds, the bettor's wealth is a non-negative supermartingale, so by Ville's inequality it
ever reaches 1 / RISK with probability at most RISK, however long the service runs. A fall may begin
at any time, so the wealth is put in a little at a time: a mixture over change points, with weights
that sum to one. Recovery is the same bet the other way.

When one expert goes bad, or traffic gets harder, every expert agrees less with the rest. So an
expert is blamed only once a second bet shows that it has fallen further than the others have. That
bet goes on when no others are left, since the first may have been won on the fall of one that went.
"""

from dataclasses import dataclass, replace
from typing import Self

RISK = 0.02  # of any false alarm, shared among all the tests
SIDE_RISK = 0.1  # of blaming the wrong expert for a real fall, or of clearing one too early
STAKES = (0.05, 0.15, 0.4, 0.8)  # as shares of the largest bet that is safe
HORIZON = 200  # audits by which half of the wealth has been put in
MARGIN = 0.02  # a smaller fall is not worth an alarm
MAX_SHARED = 0.75  # of an expert's fall, the share that the others may have too
MIN_RECOVERY_GAP = 0.05
FADE = 0.95

Wealth = tuple[float, ...]  # for each of the stakes
NOTHING: Wealth = (0.0,) * len(STAKES)


@dataclass(frozen=True)
class Reading:
    """One audit's word on one measure."""

    value: float
    expected: float  # its mean in training
    error: float = 0.0  # how far that mean may be from the truth
    others: "Reading | None" = None  # the same of the other experts, where one may be blamed

    @property
    def least(self) -> float:
        return self.expected - self.error - MARGIN

    @property
    def beyond_others(self) -> "Reading":
        if self.others is None:
            return self
        value = MAX_SHARED * self.value + 1 - self.others.value
        expected = MAX_SHARED * self.expected + 1 - self.others.expected
        return Reading(value / (1 + MAX_SHARED), expected / (1 + MAX_SHARED))


@dataclass(frozen=True)
class Detector:
    """One measure's test for a fall or, once the alarm is raised, for a recovery."""

    raised: bool = False
    steps: int = 0
    wealth: Wealth = NOTHING
    blame: Wealth = NOTHING
    fall: float = 0.0  # a fading mean
    deepest: float = 0.0  # of `fall`, since the alarm

    def after(self, reading: Reading, tests: int) -> Self:
        fall = FADE * self.fall + (1 - FADE) * (reading.expected - reading.value)
        now = replace(self, steps=self.steps + 1, fall=fall)
        if self.raised:
            return now._unless_recovered(reading)
        wealth = now._bet(self.wealth, reading.value, reading.least, RISK / tests)
        beyond = reading.beyond_others
        blame = now._bet(self.blame, beyond.value, beyond.least, SIDE_RISK)
        if sum(wealth) >= tests / RISK and sum(blame) >= 1 / SIDE_RISK:
            return type(self)(raised=True, fall=fall, deepest=fall)
        return replace(now, wealth=wealth, blame=blame)

    def _unless_recovered(self, reading: Reading) -> Self:
        """It has recovered once it is known to be more than halfway back."""
        deepest = max(self.deepest, self.fall)
        halfway = min(reading.expected - deepest / 2, reading.least - MIN_RECOVERY_GAP)
        if halfway <= 0:  # a new bundle expects next to nothing of it
            return type(self)()
        wealth = self._bet(self.wealth, 1 - reading.value, 1 - halfway, SIDE_RISK)
        if sum(wealth) >= 1 / SIDE_RISK:
            return type(self)()
        return replace(self, wealth=wealth, deepest=deepest)

    def _bet(self, wealth: Wealth, value: float, least: float, risk: float) -> Wealth:
        """Against "the mean is at least this". Wealth is capped, so that old evidence fades."""
        added = HORIZON / (HORIZON + self.steps - 1) / (HORIZON + self.steps) / len(STAKES)
        odds = (least - value) / (1 - least)
        pairs = zip(wealth, STAKES, strict=True)
        return tuple(min((own + added) * (1 + stake * odds), 2 / risk) for own, stake in pairs)
