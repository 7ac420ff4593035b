"""Noticing that a measure has fallen below what training saw, and that it has come back.

Each audit gives a value from 0 to 1, and a bettor bets that it is below its expected mean. While
the mean holds, the bettor's wealth is a non-negative supermartingale, so by Ville's inequality it
ever reaches 1 / RISK with probability at most RISK, however long the service runs. A fall may begin
at any time, so the wealth is put in a little at a time: a mixture over change points, with weights
that sum to one. Recovery is the same bet the other way.

When one expert goes bad, or traffic gets harder, every expert agrees less with the rest. So an
expert is blamed only while nothing suggests that the others agree less among themselves, or else
once a further bet shows that it has fallen further than they have. That bet goes on when no others
are left, since the first may have been won on the fall of one that went.
"""

import math
from dataclasses import dataclass, replace
from typing import Self

RISK = 0.02  # of any false alarm, shared among all the tests
SIDE_RISK = 0.1  # of blaming the wrong expert for a real fall, or of clearing one too early
STAKES = (0.05, 0.15, 0.4, 0.8)  # as shares of the largest bet that is safe
HORIZON = 200  # audits by which half of the wealth has been put in
STEADY = 0.5  # the wealth won on the others' fall, below which they count as unchanged
MAX_SUSPICION = 1e9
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
    expected: float  # its mean in training; NaN for whatever it was before its alarm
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
    others_fall: Wealth = (STEADY,) * len(STAKES)  # at first, they are not known to be steady
    fall: float = 0.0  # a fading mean
    deepest: float = 0.0  # of `fall`, since the alarm
    usual: float = 0.8  # what was expected before the alarm; a guess until it has been seen

    def after(self, reading: Reading, tests: int) -> Self:
        if math.isnan(reading.expected):
            if not self.raised:
                return self
            reading = Reading(reading.value, self.usual)
        fall = FADE * self.fall + (1 - FADE) * (reading.expected - reading.value)
        now = replace(self, steps=self.steps + 1, fall=fall)
        if self.raised:
            return now._unless_recovered(reading)
        now = now._after_bets(reading, tests)
        is_steady = reading.others is not None and sum(now.others_fall) < STEADY
        if sum(now.wealth) >= tests / RISK and (is_steady or sum(now.blame) >= 1 / SIDE_RISK):
            return type(self)(raised=True, fall=fall, deepest=fall, usual=now.usual)
        return now

    def _after_bets(self, reading: Reading, tests: int) -> Self:
        beyond, others_fall = reading.beyond_others, self.others_fall
        if others := reading.others:
            others_fall = _bet(others_fall, 1 / HORIZON, others.value, others.least, MAX_SUSPICION)
        return replace(
            self,
            wealth=_bet(self.wealth, self._added, reading.value, reading.least, 2 * tests / RISK),
            blame=_bet(self.blame, self._added, beyond.value, beyond.least, 2 / SIDE_RISK),
            others_fall=others_fall,
            usual=self.usual + (reading.expected - self.usual) / min(self.steps, HORIZON),
        )

    def _unless_recovered(self, reading: Reading) -> Self:
        """It has recovered once it is known to be more than halfway back."""
        deepest = max(self.deepest, self.fall)
        halfway = min(reading.expected - deepest / 2, reading.least - MIN_RECOVERY_GAP)
        if halfway <= 0:  # a new bundle expects next to nothing of it
            return type(self)()
        wealth = _bet(self.wealth, self._added, 1 - reading.value, 1 - halfway, 2 / SIDE_RISK)
        if sum(wealth) >= 1 / SIDE_RISK:
            return type(self)()
        return replace(self, wealth=wealth, deepest=deepest)

    @property
    def _added(self) -> float:
        """The wealth to put in at this step. Over all steps, it sums to one."""
        return HORIZON / (HORIZON + self.steps - 1) / (HORIZON + self.steps)


def _bet(wealth: Wealth, added: float, value: float, least: float, most: float) -> Wealth:
    """Bet against "the mean is at least this". Wealth is capped, so that old evidence fades."""
    odds, added = (least - value) / (1 - least), added / len(STAKES)
    pairs = zip(wealth, STAKES, strict=True)
    return tuple(min((own + added) * (1 + stake * odds), most) for own, stake in pairs)
