"""Holding a running server's mean spend at its budget when traffic gets harder or easier."""

import math
from dataclasses import dataclass

from frugal.curve import Curve

# Overspending by this many requests' budgets lowers the aim by a factor of e.
HORIZON = 30


@dataclass
class Steering:
    """Moves the aim for one budget by what has been spent against it."""

    budget: float
    debt: float = 0.0  # spent so far, less what the budget allowed

    @property
    def aim(self) -> float:
        """The budget to plan the next request with."""
        return self.budget * math.exp(-self.debt / (HORIZON * self.budget))

    def settle(self, cost: float, curve: Curve) -> None:
        # Past the ends of the curve the aim changes nothing. Credit piled up there would later be
        # spent in a burst, and debt would starve requests long after the traffic had eased.
        max_credit = HORIZON * self.budget * math.log(max(curve.everyone.cost / self.budget, 1))
        max_debt = 10 * HORIZON * self.budget
        self.debt = min(max(self.debt + cost - self.budget, -max_credit), max_debt)
