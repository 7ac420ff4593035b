import networkx as nx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from frugal.forecasters.gains import GainModel
from frugal.forecasters.knn import OneEdge
from frugal.graph import SINK
from frugal.limits import Limits
from frugal.planner import StateEstimate, decide
from fuser.roster import Roster


def limits(price, cost_weight=1.0, **more):
    price = np.array([price], float)
    prices = price[:, :, None]
    return Limits(np.array([cost_weight]), np.ones(price.shape, bool), prices, prices, **more)


def state_estimate(forecast, answerable=True):
    return StateEstimate(np.zeros((1, 2)), np.array([answerable]), forecast)


@settings(max_examples=150)
@given(st.integers(0, 2**32), st.sampled_from([2, 3, 5, 8, 30, 100]), st.booleans(), st.booleans())
def test_the_arrays_find_a_path_as_short_as_networkx_does(seed, experts, capped, answerable):
    rng = np.random.default_rng(seed)
    effect = rng.exponential(1.5, (1, experts, 3))
    gain_model = GainModel(
        np.array([0.5]), rng.random((1, 3)) / 5, rng.normal(0, 2, (1, 3)), effect
    )
    price, cost_weight = rng.exponential(1, experts), 10 ** rng.uniform(-3, -0.5)
    cap = price.min() + rng.exponential(2) if capped else np.inf
    steps = decide(
        state_estimate(gain_model, answerable),
        limits(price, cost_weight, money_left=np.array([cap])),
    )

    # The same graph, with the cap applied here, node by node.
    graph = steps.graph
    for node, members in enumerate(graph.nodes > 0):
        if price[graph.members[0][members]].sum() > cap or not (answerable or members.any()):
            graph.loss[0, node] = np.inf
    length, chosen = graph.solve_exactly(0, cost_weight * price[graph.members])
    assert steps.lengths.min() == pytest.approx(length, abs=1e-9)
    assert steps.ask.sum() == bool(chosen)
    assert set(steps.ask[0].nonzero()[0]) <= chosen


@settings(max_examples=150, deadline=None)
@given(st.integers(0, 2**32), st.sampled_from([2, 3, 5, 8, 30]), st.booleans())
def test_with_readers_the_path_is_the_shortest_whose_edges_can_be_taken(seed, experts, capped):
    rng = np.random.default_rng(seed)
    reads = [rng.permutation(k)[: rng.integers(3) * (k < 7)].tolist() for k in range(experts)]
    roster, effect = Roster(reads=tuple(map(tuple, reads))), rng.exponential(1.5, (1, experts, 3))
    terms = np.array([0.5]), rng.random((1, 3)) / 5, rng.normal(0, 2, (1, 3)), effect, None, roster
    seen = roster.with_drafts(rng.random((1, experts)) < 0.15)
    price, cost_weight = rng.exponential(1, experts), 10 ** rng.uniform(-3, -0.5)
    cap = price[0] + rng.exponential(2) if capped else np.inf
    own = limits(price, cost_weight, money_left=np.array([cap]))
    own.unasked = ~seen & ((rng.random((1, experts)) < 0.9) | (np.arange(experts) == 0))
    steps = decide(
        StateEstimate(np.zeros((1, 2)), seen.any(1), GainModel(*terms), roster, seen), own
    )

    # The same sets and losses, with only the edges that can be taken from where the request stands.
    whole = GainModel(*terms).graph(steps.candidates, cost_weight * price[None] + 1e-12, None)
    graph, heard = (
        whole.to_networkx(0, cost_weight * price[whole.members]),
        set(seen[0].nonzero()[0]),
    )
    for start, end in list(graph.edges):
        if end == SINK:
            is_open = bool(start or heard)
        else:
            (added,) = end - start
            is_open = own.unasked[0, added] and set(reads[added]) <= start | heard
            is_open = is_open and price[list(end)].sum() <= cap
        if not is_open:
            graph.remove_edge(start, end)
    length = nx.bellman_ford_path_length(graph, frozenset(), SINK)
    assert steps.lengths.min() == pytest.approx(length, abs=1e-9)
    assert all(set(reads[expert]) <= heard for expert in steps.ask[0].nonzero()[0])
    assert steps.ask.sum() == (steps.lengths.argmin() > 0)


def test_a_reader_is_found_with_its_worthless_drafts_among_many():
    effect, reads = np.full((1, 40, 1), 0.02), [()] * 40
    effect[0, [3, 17]], effect[0, 9], reads[9] = 0, 8, (3, 17)
    roster, seen = Roster(reads=tuple(reads)), np.zeros((1, 40), bool)
    gain_model = GainModel(
        np.array([0.5]), np.array([[0.9]]), np.zeros((1, 1)), effect, None, roster
    )
    state = StateEstimate(np.zeros((1, 2)), np.ones(1, bool), gain_model, roster, seen)
    steps = decide(state, limits(np.ones(40), cost_weight=0.05))
    assert sorted(steps.graph.members[0][steps.graph.nodes[steps.lengths.argmin()] > 0]) == [
        3,
        9,
        17,
    ]
    # Under a deadline that leaves no time for one draft after the other, both go at once.
    hurried = {"latency_ms": np.full((1, 40), 10.0), "time_left_ms": np.array([25.0])}
    assert decide(state, limits(np.ones(40), 0.05, **hurried)).ask.nonzero()[1].tolist() == [3, 17]


def test_a_pair_that_only_helps_together_is_found_among_a_hundred():
    effect = np.zeros((1, 100, 2))
    effect[0, :, 0] = 0.01  # everyone helps a little with a small cause
    effect[0, [37, 81], 1] = 10  # either of the pair alone gains less than anyone else
    effect[0, [37, 81], 0] = 0
    gain_model = GainModel(np.array([0.5]), np.array([[0.1, 0.4]]), np.array([[0.0, 18.0]]), effect)
    steps = decide(state_estimate(gain_model), limits(np.ones(100), cost_weight=0.05))
    path = steps.graph.members[0][steps.graph.nodes[steps.lengths.argmin()] > 0]
    assert sorted(path) == [37, 81]


def test_the_least_budget_gets_the_cheapest_expert_however_poor():
    effect = np.ones((1, 9, 1))
    effect[0, 6] = 0.1
    gain_model = GainModel(np.array([0.5]), np.array([[1.0]]), np.array([[0.0]]), effect)
    steps = decide(
        state_estimate(gain_model, answerable=False),
        limits([1.1] * 6 + [1, 1.1, 1.1], cost_weight=100),
    )
    assert steps.ask[0].nonzero()[0].tolist() == [6]


def test_of_the_path_the_most_gain_for_the_price_goes_first():
    effect = np.array([[[1.0], [2.0]]])
    gain_model = GainModel(np.array([0.5]), np.array([[1.0]]), np.array([[0.0]]), effect)
    assert decide(state_estimate(gain_model), limits([1, 1], cost_weight=0.001)).ask.tolist() == [
        [False, True]
    ]
    assert decide(state_estimate(gain_model), limits([1, 4], cost_weight=0.001)).ask.tolist() == [
        [True, False]
    ]
    assert not decide(state_estimate(gain_model), limits([1, 4], cost_weight=1)).ask.any()


def test_the_published_planner_opens_with_the_best_expert_whatever_its_price():
    forecast = OneEdge(np.array([[0, -0.6, -0.9, -0.7]]), opening=np.array([True]))
    steps = decide(state_estimate(forecast, answerable=False), limits([1, 100, 1]))
    assert steps.ask.tolist() == [[False, True, False]]
    capped = limits([1, 100, 1], money_left=np.array([5.0]))
    assert decide(state_estimate(forecast, answerable=False), capped).ask.tolist() == [
        [False, False, True]
    ]
