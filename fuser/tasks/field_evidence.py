"""Evidence about the fields of an object, in the slots that `extraction.py` describes."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from fuser.arrays import Bools, Floats, Ints
from fuser.evidence import Evidence


@dataclass
class FieldEvidence(Evidence):
    """An expert backs one slot of each field, with a weight of 1, or of 0 if it has no say."""

    optional: Bools = field(kw_only=True)  # [fields]: those that may be absent

    @classmethod
    def of(
        cls,
        seen: Bools,
        codes: Ints,
        weights: Floats,
        signals: Floats,
        input_features: Floats,
        optional: Bools,
    ) -> Self:
        """`codes`, [rows, experts, fields], are equal for equal values, and `experts` for none."""
        width = len(optional) * (seen.shape[1] + 1)
        evidence = cls(seen, codes, weights, signals, input_features, width, optional=optional)
        return evidence._renumbered()

    @cached_property
    def slots(self) -> Ints:
        """[rows, experts, fields]: within the field, the slot that each backs."""
        return self.answers % (self.experts + 1)

    @cached_property
    def voted(self) -> Bools:
        """[rows, experts, fields]"""
        return self.weights > 0

    @cached_property
    def open(self) -> Bools:
        """[rows, fields, slots]: those that an answer may take."""
        backed = self.support.any(1).reshape(len(self), len(self.optional), self.experts + 1)
        backed[:, :, -1] = self.optional
        return backed

    @property
    def answerable(self) -> Bools:
        """Every field that cannot be absent has a value."""
        return np.logical_and(super().answerable, (self.voted.any(1) | self.optional).all(1))

    def take(
        self, rows: Ints | slice, asked: Bools | None = None, cut: Bools | None = None
    ) -> Self:
        return super().take(rows, asked, cut)._renumbered()

    def _renumbered(self) -> Self:
        """A value in the slot of a hidden expert would tell that this expert agrees."""
        slots, experts = self.slots, self.experts
        first = ((slots[:, :, None] == slots[:, None]) & self.voted[:, None]).argmax(2)
        slots = np.where(slots == experts, experts, first) * self.voted
        answers = slots + np.arange(len(self.optional)) * (experts + 1)
        return replace(self, answers=answers.astype(self.answers.dtype))
