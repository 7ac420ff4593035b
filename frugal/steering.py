"""Holding a running server's mean spend at a budget, with any number of requests in flight.

The aim for the next request corrects the budget twice: by how much more than the curve says
requests have lately cost, and by a share of what has been overspent so far.

A request in flight counts at what it is expected to spend. Cheap requests finish first, so
crediting each as it ends would look like underspending while the costly ones are still running.
Requests are therefore settled in the order in which they began. The more are unsettled, the later
feedback comes, and the more requests a debt is spread over.
"""

from collections import deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from frugal.curve import Curve
from fuser.arrays import Floats

MIN_HORIZON = 60  # requests over which a debt is repaid
MEMORY = 300  # requests, after which an observation counts e times less
MAX_DEBT = 3  # horizons' worth of budget: more would starve requests long after traffic has eased
MAX_LAG = 4  # unsettled requests for each running one, beyond which the oldest is not waited for
SLACK = 1.05
FILE_SLACK, FILE_SLACK_ROWS = 0.03, 10  # a file may overspend this share, or these rows' budgets


@dataclass(slots=True)
class Pending:
    """One request in the account."""

    planned: float  # what the curve says that its point costs
    expected: float
    cost: float | None = None
    overtaken: bool = False  # it ran so long that later requests were settled first


@dataclass
class AnswerRates:
    """How often each expert's calls have lately been usable, against how often in training."""

    trained: list[float]  # for each expert

    def __post_init__(self) -> None:
        self._due, self._answers = [0.0] * len(self.trained), [0.0] * len(self.trained)

    def note(self, called: Sequence[int], answered: Collection[int]) -> None:
        # Counts fade with every request, so that an expert that is avoided is tried again.
        kept = 1 - 1 / MEMORY
        self._due = [count * kept for count in self._due]
        self._answers = [count * kept for count in self._answers]
        for expert in called:
            self._due[expert] += self.trained[expert]
        for expert in answered:
            self._answers[expert] += 1

    def markup(self) -> Floats | None:
        """[experts]: how many times more an answer costs now. None if that is nobody's case."""
        counts = zip(self._due, self._answers, strict=True)
        markups = [(due + 3) / (answers + 3) for due, answers in counts]
        return np.array([m if m > 1.3 else 1.0 for m in markups]) if max(markups) > 1.3 else None


@dataclass
class Steering:
    """The account of budgets that are about the same, and what the next request should aim at."""

    budget: float  # one of them, for scale
    curve: Curve
    answer_rates: AnswerRates
    debt: float = 0.0  # spent or expected so far, less what the budget allowed
    _unsettled: deque[Pending] = field(default_factory=deque)
    _running: int = 0
    # Fading sums over settled requests, which begin as if some had gone to plan.
    _spent: float = 0.0
    _planned: float = 0.0

    def __post_init__(self) -> None:
        self._spent = self._planned = MIN_HORIZON * self.budget

    @property
    def drift(self) -> float:
        """What requests cost, as a multiple of what the curve says."""
        return (self._spent + self.budget) / (self._planned + self.budget)

    def aim(self, budget: float) -> float:
        return (budget - self.debt / self._horizon) / self.drift

    def is_stuck(self, budget: float) -> bool:
        """Return whether even the cheapest plan now costs more than the budget."""
        least = self.curve.frontier[0].cost
        return self.aim(budget) < least and least * self.drift > SLACK * budget

    @property
    def _horizon(self) -> float:
        return MIN_HORIZON + 2 * len(self._unsettled)

    def begin(self, planned: float, budget: float) -> Pending:
        self._unsettled.append(entry := Pending(planned, planned * self.drift))
        self.debt += entry.expected - budget
        self._running += 1
        return entry

    def settle(self, entry: Pending, cost: float) -> None:
        entry.cost, horizon = cost, self._horizon
        limit = MAX_DEBT * horizon * self.budget
        # Credit that no plan could spend would only be spent later, in a burst.
        headroom = max(self.curve.frontier[-1].cost * self.drift - self.budget, 0) * horizon
        self._running -= 1
        if entry.overtaken:
            self._book(entry, cost)
        while self._unsettled:
            oldest = self._unsettled[0]
            if oldest.cost is not None:
                self._book(oldest, oldest.cost)
            elif len(self._unsettled) > MIN_HORIZON + MAX_LAG * self._running:
                oldest.overtaken = True
            else:
                break
            self._unsettled.popleft()
        self.debt = min(max(self.debt, -min(headroom, limit)), limit)

    def _book(self, entry: Pending, cost: float) -> None:
        kept = 1 - 1 / (MEMORY + self._horizon)
        self.debt += cost - entry.expected
        self._spent = self._spent * kept + cost
        self._planned = self._planned * kept + entry.planned


@dataclass
class Allowance:
    """What is left of a file's budget. Its rows are not steered until they head for too much."""

    budget: float
    rows: int  # that are left

    def __post_init__(self) -> None:
        self._left = self.budget * (self.rows + max(FILE_SLACK * self.rows, FILE_SLACK_ROWS))
        self._done: list[tuple[float, float]] = []

    @property
    def aim(self) -> float:
        return min(self.budget, self._left / self.rows / self._drift)

    @property
    def _drift(self) -> float:
        """What the latest rows have surely cost, as a multiple of what the curve says."""
        if len(self._done) < MIN_HORIZON:
            return 1.0
        planned, cost = np.array(self._done).T
        excess = cost - planned
        sure = excess.mean() - excess.std() / np.sqrt(len(excess))
        return float(1 + max(sure, 0) / (planned.mean() or 1))

    def note(self, rows: Sequence[tuple[float, float]]) -> None:
        """Take what the curve said that each row would cost, and what it did."""
        self._left -= sum(cost for _, cost in rows)
        self.rows -= len(rows)
        self._done = [*self._done, *rows][-10 * MEMORY :]
