"""The subset graph, pruned, for a batch of rows.

A node is a set of experts yet to be asked; the empty set is where the request stands. The edge
from S to S+k is as long as k's *weighted cost*: its price times the cost weight, which is the loss
that one unit of money is worth. The edge from S to the sink is the loss expected from answering
with S. Every order of a set has the same length, so the shortest path is found by summing the
weighted costs of each set, adding its loss, and taking the least.
"""

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

from fuser.arrays import Bools, Floats, Ints
from fuser.compiled import compiled

if TYPE_CHECKING:
    import networkx as nx

SINK = "answer"


@dataclass(slots=True)
class Graph:
    """The sets of experts that are searched, and the loss expected of each."""

    members: Ints  # [rows, width]: the experts that survived pruning
    # [nodes, width], 0 or 1. Node 0 is empty, and node 1 + i holds member i alone.
    nodes: Floats
    loss: Floats  # [rows, nodes]: the edge to the sink; inf where there is none

    def search(
        self,
        weighted_costs: Floats,
        answerable: Bools,
        candidates: Bools,
        reserve: Floats,
        money_left: Floats,
    ) -> tuple[Floats, Bools, Bools]:
        """The length through each node, [rows, nodes]; the experts of the shortest path, and the
        one of them with the most gain for its price, both [rows, experts].

        A node is closed if it has anyone but `candidates`, or reserves more than the money left.
        So is the empty one, where there is nothing to answer from.
        """
        terms = weighted_costs, answerable, candidates, reserve, money_left
        return _search(self.members, self.nodes, self.loss, *terms)

    def to_networkx(self, row: int, weighted_costs: Floats) -> "nx.DiGraph":
        """One row's graph, edge by edge. Nodes are frozensets of experts."""
        import networkx as nx

        members = self.members[row]
        sets = [frozenset(members[node > 0].tolist()) for node in self.nodes]
        graph = nx.DiGraph()
        graph.add_nodes_from([*sets, SINK])
        for node, loss in zip(sets, self.loss[row], strict=True):
            if np.isfinite(loss):
                graph.add_edge(node, SINK, weight=float(loss))
            for expert, weighted_cost in zip(members.tolist(), weighted_costs[row], strict=True):
                if expert not in node and node | {expert} in graph:
                    graph.add_edge(node, node | {expert}, weight=float(weighted_cost))
        return graph

    def solve_exactly(self, row: int, weighted_costs: Floats) -> tuple[float, frozenset[int]]:
        """The shortest path's length and last set, by networkx: what `search` must agree with."""
        import networkx as nx

        # Bellman-Ford, because a forecast loss may dip below zero.
        graph = self.to_networkx(row, weighted_costs)
        length, path = nx.single_source_bellman_ford(graph, frozenset(), SINK)
        return length, path[-2]


@compiled
def _search(
    members: Ints,
    nodes: Floats,
    loss: Floats,
    weighted_costs: Floats,
    answerable: Bools,
    candidates: Bools,
    reserve: Floats,
    money_left: Floats,
) -> tuple[Floats, Bools, Bools]:
    lengths = np.empty(loss.shape)
    path, first = np.zeros(candidates.shape, np.bool_), np.zeros(candidates.shape, np.bool_)
    edges, reserves = np.empty(members.shape[1]), np.empty(members.shape[1])
    for row, experts in enumerate(members):
        for place, expert in enumerate(experts):
            edges[place] = weighted_costs[row, expert] if candidates[row, expert] else np.inf
            reserves[place] = reserve[row, expert]
        for node in range(len(nodes)):
            length = reserved = 0.0
            for place in range(len(experts)):
                if nodes[node, place]:
                    length, reserved = length + edges[place], reserved + reserves[place]
            is_open = reserved <= money_left[row] if node else answerable[row]
            lengths[row, node] = length + loss[row, node] if is_open else np.inf

        shortest, best, most = nodes[lengths[row].argmin()], -1, -np.inf
        for place, expert in enumerate(experts):
            if shortest[place]:
                path[row, expert] = True
                worth = (loss[row, 0] - loss[row, 1 + place] + 1e-9) / edges[place]
                if best < 0 or worth > most:  # a reader that must wait has a loss of inf
                    best, most = expert, worth
        if best >= 0:
            first[row, best] = True
    return lengths, path, first


@cache
def subsets(width: int, depth: int) -> Floats:
    """All sets of up to `depth` members, smaller ones first."""
    from itertools import combinations

    sets = [c for size in range(depth + 1) for c in combinations(range(width), size)]
    nodes: Bools = np.array([[member in chosen for member in range(width)] for chosen in sets])
    return nodes.astype(float)
