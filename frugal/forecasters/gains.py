"""The default forecast: how much each set of experts would lower the expected loss.

The predicted gain is a sum of *terms*, one from each fold's network. For the state at hand, a term
has a scale and a threshold, and each expert has an effect on it. A set of experts removes

    scale × (σ(threshold) − σ(threshold − the sum of their effects))

of the expected loss. With a low threshold, experts stand in for each other; with a high one, they
only help together. Each tighter token cap keeps a share of the expert's effect.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.special import expit

from frugal.graph import Graph, subsets
from fuser.arrays import Bools, Floats, Ints
from fuser.compiled import compiled, unchecked
from fuser.roster import PLAIN, Roster

SHORTLIST = 5  # experts whose every subset is searched at each step
UNAVAILABLE, NO_ROOM, LISTED = -1e300, -1e301, -np.inf  # in place of an expert's worth
NO_READERS = np.zeros((0, 0), bool)
KEPT_AT_FIRST = 2  # the logit of the share of an effect that a cap keeps, before training


@dataclass(slots=True)
class GainModel:
    """A forecast of how much each set of experts would lower the expected loss."""

    expected_loss: Floats  # [rows]
    scale: Floats  # [rows, terms]
    threshold: Floats  # [rows, terms]
    effect: Floats  # [rows, experts, terms]
    kept: Floats | None = None  # [rows, experts, levels, terms]: the share of it, under each cap
    roster: Roster = PLAIN

    @classmethod
    def of(cls, outputs: Floats, expected_loss: Floats, roster: Roster) -> Self:
        """From a network's [rows, 2 + experts × levels, terms]: scales, thresholds, and for each
        expert its effect and the shares that its caps keep."""
        expected_loss = np.ascontiguousarray(expected_loss)
        scale, threshold, effect = _terms(outputs, expected_loss, roster.levels)
        effect, kept = effect.take(roster.owners, 1) if roster.samples else effect, None
        if roster.token_caps:
            own = outputs[:, 2:].reshape(len(outputs), -1, roster.levels, outputs.shape[2])
            kept = expit(roster.spread(own) + KEPT_AT_FIRST)
            kept[:, :, 0] = 1
            kept = kept.cumprod(2)
        return cls(expected_loss, scale, threshold, effect, kept, roster)

    def take(self, rows: Ints) -> Self:
        parts = self.expected_loss[rows], self.scale[rows], self.threshold[rows], self.effect[rows]
        return type(self)(*parts, None if self.kept is None else self.kept[rows], self.roster)

    def under_best_caps(self, weighted_costs: Floats) -> tuple[Self, Ints]:
        effect = self.effect[:, :, None] * (1 if self.kept is None else self.kept)
        left = np.vecdot(expit(self.threshold[:, None, None] - effect), self.scale[:, None, None])
        levels = (left + weighted_costs[:, :, : left.shape[2]]).argmin(2)
        return replace(self, effect=effect[*np.indices(levels.shape), levels], kept=None), levels

    def graph(
        self, candidates: Bools, weighted_costs: Floats, ready: Bools | None, size: int = SHORTLIST
    ) -> Graph:
        """Of every subset of the `size` experts who are most worth asking, readers with drafts."""
        needs = self.roster.needs if self.roster.reads else NO_READERS
        size = max(size, 2 + int(needs.sum(1).max())) if self.roster.reads else size
        size = min(size, candidates.shape[1])
        nodes, terms = subsets(size, size), (self.scale, self.threshold, self.effect)
        places = self.roster.places(candidates)
        members = _shortlist(*terms, places, candidates, weighted_costs, needs, size)
        return Graph(members, nodes, _losses(self.expected_loss, *terms, members, nodes))


@compiled
def _sigmoid(logit: float) -> float:
    return 1 / (1 + np.exp(-logit))


@compiled
def _softplus(logit: float) -> float:
    return max(logit, 0.0) + np.log(1 + np.exp(-abs(float(logit))))


@compiled
def _terms(outputs: Floats, expected_loss: Floats, levels: int) -> tuple[Floats, Floats, Floats]:
    rows, experts, terms = len(outputs), (outputs.shape[1] - 2) // levels, outputs.shape[2]
    scale, threshold = np.empty((rows, terms)), np.empty((rows, terms))
    effect = np.empty((rows, experts, terms))
    for row, term in np.ndindex(rows, terms):
        scale[row, term] = _sigmoid(outputs[row, 0, term]) * (expected_loss[row] + 1e-4) * 2 / terms
        threshold[row, term] = outputs[row, 1, term]
        for expert in range(experts):
            effect[row, expert, term] = _softplus(outputs[row, 2 + expert * levels, term])
    return scale, threshold, effect


@compiled
def _shortlist(
    scale: Floats,
    threshold: Floats,
    effect: Floats,
    places: Ints,
    candidates: Bools,
    weighted_costs: Floats,
    needs: Bools,
    size: int,
) -> Ints:
    """Ranks by promise where costs are slight, and by promise per cost where they are not.

    An expert's promise is what it would gain were there no threshold, so that pairs are found too.
    That of a later sample counts for less, or one expert's samples would fill the list. A reader
    costs what it and its drafts do, and is listed only together with them.
    """
    rows, experts, terms = effect.shape
    members, promise, worth = np.empty((rows, size), np.int64), np.empty(experts), np.empty(experts)
    for row in range(rows):
        promise[:] = 1e-12
        for term in range(terms):
            at_stake = scale[row, term] * _sigmoid(threshold[row, term])
            for expert in range(experts):
                promise[expert] += at_stake * (2 * _sigmoid(effect[row, expert, term]) - 1)
        for expert in range(experts):
            promise[expert] /= 1 + places[row, expert]
        slight = 0.1 * promise.max()
        for expert, cost in enumerate(weighted_costs[row]):
            for draft in range(len(needs)):
                cost += weighted_costs[row, draft] * (
                    needs[expert, draft] and candidates[row, draft]
                )
            if not candidates[row, expert]:
                worth[expert] = UNAVAILABLE
            elif cost > 1:  # no gain repays it, but if somebody must be asked, the cheapest is
                worth[expert] = promise[expert] - cost
            else:
                worth[expert] = promise[expert] / (cost + slight)
        _list_best(members[row], worth, needs, candidates[row])
    return members


@compiled
def _list_best(members: Ints, worth: Floats, needs: Bools, candidates: Bools) -> None:
    """Fill `members` by `worth`, which is used up. A reader comes after its drafts."""
    count = 0
    while count < len(members):
        best = worth.argmax()
        if len(needs) and worth[best] > NO_ROOM:
            drafts = np.flatnonzero(needs[best] & candidates & (worth > LISTED))
            if count + len(drafts) >= len(members):
                worth[best] = NO_ROOM
                continue
            for draft in drafts:
                members[count], worth[draft], count = draft, LISTED, count + 1
        members[count], worth[best], count = best, LISTED, count + 1


@unchecked
def _losses(
    expected_loss: Floats,
    scale: Floats,
    threshold: Floats,
    effect: Floats,
    members: Ints,
    nodes: Floats,
) -> Floats:
    """[rows, nodes]: the loss that is expected after each set."""
    losses, factors = np.zeros((len(members), len(nodes))), np.empty(nodes.shape[1])
    for row in range(len(members)):
        for term in range(scale.shape[1]):
            # Effects add up in the logit, so each multiplies the odds that the term is removed.
            at_first = np.exp(-min(threshold[row, term], 500.0))
            for place in range(len(factors)):
                factors[place] = np.exp(effect[row, members[row, place], term])
            for node in range(len(nodes)):
                odds = at_first
                for place in range(len(factors)):
                    odds *= factors[place] if nodes[node, place] else 1.0
                losses[row, node] += scale[row, term] / (1 + odds)
        beyond_help = expected_loss[row] - losses[row, 0]
        for node in range(len(nodes)):
            losses[row, node] += beyond_help
    return losses
