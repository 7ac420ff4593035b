"""Aligning a model's neurons with an anchor's, after Imfeld et al., "Transformer Fusion with
Optimal Transport" (2024).

A transport plan is [source neurons, anchor neurons]. Its rows share a mass of 1 equally, as do its
columns. Plans flow through the model with the hidden states: each module takes the plan of its
input for its columns, and finds one for its rows. Where widths differ, we depart from the paper so
that outputs keep their scale: an anchor's neuron is the mean of the neurons sent to it, and reads
their sum.
"""

import copy
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from scipy import optimize, sparse
from torch import Tensor
from torch.nn.functional import normalize

from experts.merging.transport.encoders import Activations, EncoderModules

Place = Any  # as `Activations` names them
Batches = Iterable[Mapping[str, Tensor]]

_MAX_COPIES = 4  # of the wider layer's neurons; past that, a linear program is the smaller problem
_MAX_ROUNDS = 1000
_TOLERANCE = 1e-6  # of misplaced mass


@dataclass(frozen=True)
class Matching:
    """The settings for matching two models' neurons.

    Near 0, `epsilon` acts like a hard plan. A large one blurs the model away, and leaves a shrunken
    anchor. At equal widths, a hard plan with `single` and `keep_heads` only reorders the neurons.
    Any other setting changes what the model computes before it is averaged.
    """

    epsilon: float | None = None  # without it, plans are hard
    by_activations: bool = False
    # How the plans of a branch and of the path around it combine. `single` gives both the same.
    residual: Literal["average", "scalar", "matrix", "single"] = "average"
    keep_heads: bool = False

    @property
    def needs_examples(self) -> bool:
        return self.by_activations or self.residual in ("scalar", "matrix")


@torch.no_grad()
def align(source: Any, anchor: Any, matching: Matching, batches: Batches = ()) -> Any:
    """Return a model of the anchor's shape, made of the source's weights."""
    return _Aligner(source, anchor, matching, batches).run()


class _Aligner:
    """Rewrites one model in the anchor's neurons, layer by layer."""

    def __init__(self, source: Any, anchor: Any, matching: Matching, batches: Batches) -> None:
        self.source, self.anchor = EncoderModules(source), EncoderModules(anchor)
        self.result = EncoderModules(copy.deepcopy(anchor))
        self.matching = matching
        self.activations = Activations(self.source, self.anchor, batches)

    def run(self) -> Any:
        source, result = self.source, self.result
        stream = self._embeddings()
        if not source.is_vit:
            _move_norm(source.norm, result.norm, stream)
        for i, (old, new) in enumerate(zip(source.layers, result.layers, strict=True)):
            attended = self._join(i, "output", self._attention(i, stream), stream)
            widened = self._linear((i, "up"), attended)
            after = self._join(i, "down", widened, attended)
            first, second = (stream, attended) if source.is_vit else (attended, after)
            _move_norm(old.attention_norm, new.attention_norm, first)
            _move_norm(old.feed_forward_norm, new.feed_forward_norm, second)
            stream = after
        if source.is_vit:
            _move_norm(source.norm, result.norm, stream)
        else:
            stream = self._linear("pooler", stream)
        result.classifier.weight.copy_(_columns(source.classifier.weight, stream))
        result.classifier.bias.copy_(source.classifier.bias)
        return result.model

    def _embeddings(self) -> Tensor:
        source, anchor, result = self.source, self.anchor, self.result
        single = self.matching.residual == "single"
        squares = [
            self._squares("tokens", source.token_rows, anchor.token_rows),
            self._squares("positions", source.positions.T, anchor.positions.T),
        ]
        if single:
            if self.matching.by_activations:  # they need no incoming plan, so every layer has a say
                layers = range(len(source.layers))
                squares += [
                    self.activations.squares((i, it)) for i in layers for it in ("output", "down")
                ]
            stream = tokens = positions = self._plan(*squares)
        else:
            tokens, positions = map(self._plan, squares)
            stream = self._mix(tokens, "tokens", positions, "positions")
        result.token_rows.copy_(_rows(source.token_rows, tokens))
        result.positions.T.copy_(_rows(source.positions.T, positions))
        old, new = source.embeddings, result.embeddings
        if source.is_vit:
            result.tokens.bias.copy_(_rows(source.tokens.bias, tokens))
            # One number describes each of its neurons, and normalising would leave only a sign.
            ours = old.cls_token.flatten()
            theirs = anchor.embeddings.cls_token.flatten()
            own = stream if single else self._plan((ours[:, None] - theirs).double().square())
            new.cls_token.copy_(_rows(ours, own))
        else:
            types = old.token_type_embeddings.weight
            new.token_type_embeddings.weight.T.copy_(_rows(types.T, stream))
        return stream

    def _attention(self, i: int, stream: Tensor) -> Tensor:
        """Align one attention block, and return the values' plan, the only one that flows on."""
        places = [(i, "query"), (i, "key"), (i, "value")]
        queries, keys, values = (self._compare(place, stream) for place in places)
        epsilon = self.matching.epsilon
        if self.matching.keep_heads:
            shared, onward = plan_by_heads(queries + keys, values, self.anchor.heads, epsilon)
            plans = [shared, shared, onward]
        elif epsilon is None:  # one permutation for both cancels in their product
            shared = self._plan(queries, keys)
            plans = [shared, shared, self._plan(values)]
        else:
            plans = [self._plan(queries), self._plan(keys), self._plan(values)]
        for place, plan in zip(places, plans, strict=True):
            self._move(place, stream, plan)
        # A score sums over a head's width, and is divided only by the root of it.
        ours, theirs = queries.shape[0] / self.source.heads, queries.shape[1] / self.anchor.heads
        for tensor in self.result.layers[i].query.parameters():
            tensor.mul_((ours / theirs) ** 0.5)
        return plans[-1]

    def _join(self, i: int, name: str, incoming: Tensor, stream: Tensor) -> Tensor:
        """Move the last part of a branch, and return the plan of its sum with the stream."""
        if self.matching.residual == "single":
            self._move((i, name), incoming, stream)
            return stream
        return self._mix(stream, (i, name, "skip"), self._linear((i, name), incoming), (i, name))

    def _mix(self, skip: Tensor, skip_place: Place, branch: Tensor, branch_place: Place) -> Tensor:
        if self.matching.residual == "average":
            return (skip + branch) / 2
        around, through = self.activations.size(skip_place), self.activations.size(branch_place)
        if self.matching.residual == "scalar":
            around, through = around.mean(), through.mean()
        return torch.lerp(branch, skip, (around / (around + through)).nan_to_num(0.5))

    def _linear(self, place: Place, incoming: Tensor) -> Tensor:
        plan = self._plan(self._compare(place, incoming))
        self._move(place, incoming, plan)
        return plan

    def _compare(self, place: Place, incoming: Tensor) -> Tensor:
        ours = _columns(_at(self.source, place).weight, incoming)
        return self._squares(place, ours, _at(self.anchor, place).weight)

    def _squares(self, place: Place, ours: Tensor, theirs: Tensor) -> Tensor:
        """Return squared distances between neurons, whose weights are the matrices' rows."""
        if self.matching.by_activations:
            return self.activations.squares(place)
        return torch.cdist(normalize(ours.double()), normalize(theirs.double())).square()

    def _plan(self, *squares: Tensor) -> Tensor:
        """Find one plan for the sum of these squared distances."""
        return plan_for(torch.stack(squares).sum(0), self.matching.epsilon)

    def _move(self, place: Place, incoming: Tensor, plan: Tensor) -> None:
        old, new = _at(self.source, place), _at(self.result, place)
        new.weight.copy_(_rows(_columns(old.weight, incoming), plan))
        if new.bias is not None:
            new.bias.copy_(_rows(old.bias, plan))


def _at(parts: EncoderModules, place: Place) -> Any:
    return parts.pooler if place == "pooler" else getattr(parts.layers[place[0]], place[1])


def _rows(tensor: Tensor, plan: Tensor) -> Tensor:
    return plan.shape[1] * plan.T @ tensor.double()


def _columns(weight: Tensor, plan: Tensor) -> Tensor:
    return weight.double() @ plan * plan.shape[0]


def _move_norm(old: Any, new: Any, plan: Tensor) -> None:
    new.weight.copy_(_rows(old.weight, plan))
    new.bias.copy_(_rows(old.bias, plan))


def plan_for(squares: Tensor, epsilon: float | None) -> Tensor:
    """Find a plan from squared distances. It is soft with an `epsilon`, and hard without."""
    cost = squares.clamp(min=0).sqrt()
    cost = cost / cost.max().clamp(min=1e-12)
    return hard_plan(cost) if epsilon is None else soft_plan(cost, epsilon)


def hard_plan(cost: Tensor) -> Tensor:
    """Solve exact transport as an assignment, after copying neurons to make the widths equal."""
    rows, columns = cost.shape
    count = math.lcm(rows, columns)
    if count > _MAX_COPIES * max(rows, columns):
        return _by_linear_program(cost)
    sources, anchors = torch.arange(count) % rows, torch.arange(count) % columns
    _, chosen = optimize.linear_sum_assignment(cost[sources][:, anchors].numpy())
    mass = cost.new_tensor(1 / count)
    return torch.zeros_like(cost).index_put((sources, anchors[chosen]), mass, accumulate=True)


def _by_linear_program(cost: Tensor) -> Tensor:
    rows, columns = cost.shape
    row_sums = sparse.kron(sparse.eye(rows), np.ones((1, columns)))
    column_sums = sparse.kron(np.ones((1, rows)), sparse.eye(columns))
    # In whole units of mass, which stay well above the solver's tolerance.
    masses = [columns] * rows + [rows] * columns
    solved = optimize.linprog(
        cost.flatten().numpy(), A_eq=sparse.vstack([row_sums, column_sums]), b_eq=masses
    )
    return torch.from_numpy(solved.x).view(rows, columns) / (rows * columns)


def soft_plan(cost: Tensor, epsilon: float) -> Tensor:
    """Sinkhorn's iteration (Cuturi, 2013), in logarithms, so that no `epsilon` underflows."""
    rows, columns = cost.shape
    logs = -cost / epsilon
    for _ in range(_MAX_ROUNDS):
        logs = logs.log_softmax(1).log_softmax(0)
        plan = logs.exp() / columns
        if (plan.sum(1) - 1 / rows).abs().sum() < _TOLERANCE:
            break
    return plan


def plan_by_heads(
    keys: Tensor, values: Tensor, heads: int, epsilon: float | None
) -> tuple[Tensor, Tensor]:
    """Find a plan for queries and keys, and one for values, that move each head whole.

    Both arguments are squared distances. Two heads are as far apart as their best-matched neurons.
    """
    # Each is [source head, anchor head, source neuron, anchor neuron].
    blocks = [
        squares.unflatten(1, (heads, -1)).unflatten(0, (heads, -1)).transpose(1, 2)
        for squares in (keys, values)
    ]
    apart = [
        [sum(_least_cost(each[i, j]) for each in blocks) for j in range(heads)]
        for i in range(heads)
    ]
    pairs = list(zip(*optimize.linear_sum_assignment(apart), strict=True))

    def within(block: Tensor) -> Tensor:
        plan = torch.zeros_like(block)
        for pair in pairs:
            plan[pair] = plan_for(block[pair], epsilon) / heads
        return plan.transpose(1, 2).reshape(keys.shape)

    return within(blocks[0]), within(blocks[1])


def _least_cost(squares: Tensor) -> float:
    cost = squares.clamp(min=0).sqrt()
    return float((hard_plan(cost) * cost).sum())
