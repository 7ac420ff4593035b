"""Whether a policy is as accurate as the reference, from labels on a sample of their disagreements.

Where two policies give the same answer, they are right or wrong together. So the difference in
their accuracy is the share of rows that they dispute, times its mean on those rows. This is a
stratified estimate with a normal approximation. One made-up disputed row, and one made-up win and
loss among the labels, keep a small sample from looking sure, as in Agresti and Coull's interval.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple, Self

import numpy as np

MARGIN = 0.01  # "as accurate" means at most this far behind


class Parity(NamedTuple):
    """A policy's accuracy less the reference's, with its standard error."""

    difference: float
    error: float

    @classmethod
    def of(
        cls,
        disputed: int,
        agreed: int,
        labelled: Sequence[float],
        others: Sequence[float] = (),
        independent: float = 1.0,
    ) -> Self:
        """Estimate it from the counts of rows, and from a sample of the differences in each group.

        Without `others`, there is no difference on the agreed rows. `independent` is the share of
        rows that are not further turns of a conversation.
        """
        rows = (disputed + agreed) * independent + 2
        share = (disputed * independent + 1) / rows
        wins, rest = np.array([*labelled, -1, 1]), np.array(others or [0])
        variance = share**2 * wins.var(ddof=1) / len(wins)
        variance += (1 - share) ** 2 * rest.var() / (len(rest) * independent)
        variance += share * (1 - share) * (wins.mean() - rest.mean()) ** 2 / rows
        return cls(float(share * wins.mean() + (1 - share) * rest.mean()), math.sqrt(variance))

    @property
    def sureness(self) -> float:
        """The chance that it is as accurate."""
        return NormalDist().cdf((self.difference + MARGIN) / self.error)
