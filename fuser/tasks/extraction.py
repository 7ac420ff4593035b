"""The task of answering with an object that fits a schema, decided field by field.

Each field has a *slot* for every expert, and a last one for "absent". A value has the slot of the
first expert at hand who gave it, and a score is a slot's log-odds against all of them being wrong.
The truth says of each slot whether its expert's value is right. A belief is the expected share of
right fields, and then the probability of each expert's value, with UNSEEN where there is none.

A nested field is decided in the parts that `nesting` gives it, and in every table each of those
counts as a field. Its shape is chosen first, and then each leaf among the experts of that shape.
It is right if all of them are.
"""

import dataclasses
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from scipy.special import logit

from experts.core.inputs import text_of
from experts.core.parsing.fields import Fields, folded
from experts.core.types import Input, Output, as_name
from fuser.arrays import Array, Bools, Floats, Ints, minimise
from fuser.evidence import Evidence
from fuser.tasks.base import Outputs, by_expert
from fuser.tasks.nesting import Nesting, common_leaves
from fuser.tasks.parts import PartsTask, by_part
from fuser.tasks.signals import SIGNALS, Scales

if TYPE_CHECKING:
    from torch import Tensor

UNSEEN = -1.0
OFFSET = 2.0  # a slot with a score of this much is as likely right as not
CLOSED = -1e4  # the log-odds of a slot that holds no value


@dataclass
class FieldEvidence(Evidence):
    """Evidence about the fields of an object.

    An expert backs one slot of each field, with a weight of 1, or of 0 if it has no say.
    """

    optional: Bools = dataclasses.field(kw_only=True)  # [fields]: those that may be absent
    tops: tuple[int, ...] = dataclasses.field(kw_only=True)  # [fields]: each one's shape, or itself

    @cached_property
    def is_leaf(self) -> Bools:
        return _is_leaf(self.tops)

    @cached_property
    def slots(self) -> Ints:
        """[rows, experts, fields]: within the field, the slot that each backs."""
        return self.answers % (self.experts + 1)

    @cached_property
    def voted(self) -> Bools:
        """[rows, experts, fields]: whether each has a say on each field."""
        return self.weights > 0

    @cached_property
    def open(self) -> Bools:
        """[rows, fields, slots]: those that an answer may take."""
        backed = self.support.any(1).reshape(len(self), len(self.optional), self.experts + 1)
        backed[:, :, -1] = self.optional & (self.voted.any(1) | ~self.is_leaf)
        return backed

    @property
    def answerable(self) -> Bools:
        """[rows]: whether every field that cannot be absent has a value."""
        is_settled = self.voted.any(1) | self.optional | self.is_leaf
        return np.logical_and(super().answerable, is_settled.all(1))

    def take(
        self, rows: Ints | slice, asked: Bools | None = None, cut: Bools | None = None
    ) -> Self:
        return super().take(rows, asked, cut).renumbered()

    def renumbered(self) -> Self:
        """Move each value to its first seen backer's slot, so that none betrays a hidden expert."""
        slots, experts = self.slots, self.experts
        first = ((slots[:, :, None] == slots[:, None]) & self.voted[:, None]).argmax(2)
        slots = np.where(slots == experts, experts, first) * self.voted
        answers = slots + np.arange(len(self.optional)) * (experts + 1)
        return replace(self, answers=answers.astype(self.answers.dtype))


@dataclass(frozen=True)
class ExtractionTask(PartsTask):
    """Answers each field with the likeliest of the values that fit the schema."""

    schema: str  # as JSON, which keeps the order of its fields
    scales: Scales
    trust: Floats  # [experts, fields]: the score that each one's word gives a value
    leaves: str  # their paths, as JSON

    answers_recur: ClassVar[bool] = False

    @classmethod
    def fit(
        cls, schema: dict[str, Any], rows: Sequence[Outputs], targets: Sequence[Any], experts: int
    ) -> Self:
        scales = Scales.fit([o.confidence for o in own] for own in by_expert(rows, experts))
        leaves = common_leaves(Fields(schema), targets)
        trust = np.zeros((experts, len(schema["properties"]) + len(leaves)))
        task = cls(json.dumps(schema), scales, trust, json.dumps(leaves))
        evidence = task.encode(rows, np.zeros((len(rows), 0)))
        truth = task._by_field(task.truth(targets, rows)).swapaxes(1, 2)
        right = np.take_along_axis(truth, evidence.slots, 1) & evidence.voted
        is_alike = task.parts.kinds @ task.parts.kinds.T
        accuracy = (right.sum(0) @ is_alike + 1) / (evidence.voted.sum(0) @ is_alike + 2)
        return replace(task, trust=(logit(accuracy) + OFFSET).clip(min=0.1).astype(np.float32))

    @cached_property
    def parts(self) -> Nesting:
        return Nesting(Fields(json.loads(self.schema)), list(map(tuple, json.loads(self.leaves))))

    @cached_property
    def _tops(self) -> tuple[int, ...]:
        return tuple(part.top for part in self.parts.each)

    def _usable(self, output: Output) -> dict[int, Any]:
        return self.parts.split(self.parts.fields.usable(output))

    def _whole(self, table: Floats, is_there: Bools) -> Floats:
        """Multiply […, parts] into […, fields], without the leaves that are not there."""
        is_leaf = _is_leaf(self._tops)
        table = np.where(is_leaf & ~is_there, 1, table)
        return np.multiply.reduceat(table, np.flatnonzero(~is_leaf), axis=-1)

    def _by_field(self, table: Any) -> Any:
        """Reshape […, width] to […, fields, slots], for an array or a tensor."""
        experts, fields = self.trust.shape
        return table.reshape(*table.shape[:-1], fields, experts + 1)

    def encode(
        self, rows: Sequence[Outputs], input_features: Floats, inputs: Sequence[Input | None] = ()
    ) -> FieldEvidence:
        experts, fields = self.trust.shape
        seen = np.zeros((len(rows), experts), bool)
        codes = np.zeros((*seen.shape, fields), int)  # equal for equal values; `experts` for none
        voted = np.zeros((*seen.shape, fields))
        signals = np.zeros((*seen.shape, SIGNALS + fields))
        for row, outputs in enumerate(rows):
            item = inputs[row] if inputs and outputs else None
            text = "" if item is None else folded(text_of(item) or "")
            first: dict[tuple[int, str], int] = {}
            for k, output in outputs.items():
                seen[row, k] = True
                usable = self._usable(output)
                signals[row, k, :SIGNALS] = self.scales.signals(k, output.confidence)
                for f, value in usable.items():
                    voted[row, k, f], field = True, self.parts.each[f].field
                    if value is None:
                        codes[row, k, f] = experts
                    else:
                        codes[row, k, f] = first.setdefault((f, field.key(value)), k)
                        signals[row, k, SIGNALS + f] = _quoted(value, text)
        optional = np.array([part.field.may_be_absent for part in self.parts.each])
        width = fields * (experts + 1)
        said = seen, codes, voted, signals
        return FieldEvidence(
            *said, input_features, width, optional=optional, tops=self._tops
        ).renumbered()

    def truth(self, targets: Sequence[Any], rows: Sequence[Outputs] = ()) -> Array:
        experts, fields = self.trust.shape
        truth = np.zeros((len(targets), fields, experts + 1), bool)
        for row, (target, outputs) in enumerate(zip(targets, rows, strict=True)):
            usable = {k: self._usable(output) for k, output in outputs.items()}
            wanted = self.parts.split(target)
            for f, (_, field, _) in enumerate(self.parts.each):
                right = wanted.get(f)
                truth[row, f, experts] = right is None
                for k, values in usable.items():
                    value = values.get(f)
                    if value is not None:
                        truth[row, f, k] = field.key(value) == field.key(right)
        return truth.reshape(len(targets), -1)

    def as_truth(self, belief: Floats) -> Array:
        probs = self._probs(belief)
        return ((probs == probs.max(2, keepdims=True)) & (probs > UNSEEN)).reshape(len(belief), -1)

    def stated(self, evidence: FieldEvidence) -> Floats:
        return evidence.support

    def consensus(self, truths: Array) -> Floats:
        return logit((truths.sum(1) + 0.5) / (truths.shape[1] + 1)) + OFFSET

    def vote(self, evidence: FieldEvidence) -> Floats:
        """Take a plurality on each field. The experts' record on that field only breaks ties."""
        return 4 * evidence.support.sum(1) / np.sqrt(evidence.count) + self._backing(evidence) / 100

    def basis(self, evidence: FieldEvidence) -> Floats:
        trust = self.trust.repeat(evidence.experts + 1, axis=1)
        return evidence.support * trust / np.sqrt(evidence.count[:, None])

    def _backing(self, evidence: FieldEvidence) -> Floats:
        return self.basis(evidence).sum(1)

    def part_features(self, evidence: FieldEvidence) -> Floats:
        """Describe each value by who gave it, and never by which slot it has."""
        support, slots = evidence.support, evidence.experts + 1
        fields = len(evidence.optional)
        backers = support.sum(1).clip(min=1)
        against = evidence.weights.repeat(slots, axis=2) - support
        rank = evidence.signals[:, :, :1]
        # A reply that others bear out on the remaining fields is likelier right on this one too.
        others = (evidence.weights.sum(1, keepdims=True) - 1).clip(min=1)
        alike = np.take_along_axis(support.sum(1)[:, None], evidence.answers, 2) - 1
        borne_out = (alike * evidence.weights / others).mean(2, keepdims=True)
        quoted = (support * evidence.signals[:, :, SIGNALS:].repeat(slots, axis=2)).sum(1)
        backing = self._backing(evidence)
        rivals = self._by_field(backing).sum(2).repeat(slots, axis=1) - backing
        absent = np.tile(np.arange(slots) == evidence.experts, fields)
        own = [backing / 2, rivals / 2, 2 * quoted / backers, 2.0 * absent]
        own.append(2 * (support * borne_out).sum(1) / backers)
        which = 2 * self.parts.kinds.repeat(slots, axis=0)[None]
        shared = [np.stack(np.broadcast_arrays(*own), axis=2), which]
        return by_part(evidence, [2 * support, against, support * rank], shared)

    def likeness(self, evidence: FieldEvidence) -> Floats:
        slots, voted = evidence.slots, evidence.voted
        same = (slots[:, :, None] == slots[:, None]) & voted[:, :, None] & voted[:, None]
        return self._whole(same.astype(evidence.weights.dtype), voted[:, None]).mean(3)

    def training_loss(self, scores: "Tensor", evidence: FieldEvidence, truth: Array) -> "Tensor":
        import torch

        right = self._by_field(truth) & evidence.open
        right = torch.from_numpy(np.concatenate([right, ~right.any(2, keepdims=True)], axis=2))
        logits = (self._by_field(scores) - OFFSET).where(torch.from_numpy(evidence.open), CLOSED)
        logits = torch.nn.functional.pad(logits, (0, 1))
        return (logits.logsumexp(2) - logits.where(right, CLOSED).logsumexp(2)).sum(1).mean()

    def calibrate(self, scores: Floats, evidence: FieldEvidence, truth: Array) -> Floats:
        right = self._by_field(truth) & evidence.open

        def surprise(calibration: Floats) -> float:
            probs = self._softmax(scores, evidence, calibration)
            likelihood = np.where(right.any(2), (probs * right).sum(2), 1 - probs.sum(2))
            # The penalty keeps the fit finite where nothing is wrong.
            total = calibration @ calibration - np.log(likelihood.clip(min=1e-6)).sum()
            return float(total / len(scores))

        return minimise(surprise, 2)

    def _softmax(self, scores: Floats, evidence: FieldEvidence, calibration: Floats) -> Floats:
        log_factor, shift = calibration.tolist() or (0, 0)
        logits = (self._by_field(scores) - OFFSET) * 2.0**log_factor + shift
        logits = np.where(evidence.open, logits, CLOSED)
        top = logits.max(2, keepdims=True).clip(min=0)
        odds = np.exp(logits - top)
        return odds / (odds.sum(2, keepdims=True) + np.exp(-top))

    def believe(self, scores: Floats, evidence: FieldEvidence, calibration: Floats) -> Floats:
        probs = self._softmax(scores, evidence, calibration)
        slots = evidence.slots.swapaxes(1, 2)
        has_say = evidence.voted.swapaxes(1, 2)
        own = np.take_along_axis(probs, slots, 2)
        absent = np.where(evidence.open, probs, UNSEEN)[:, :, -1:]
        if evidence.is_leaf.any():
            shapes = np.where(evidence.open, probs, UNSEEN).round(9).argmax(2, keepdims=True)
            is_of_shape = (slots == shapes)[:, self._tops]
            has_say = has_say & (is_of_shape | ~evidence.is_leaf[:, None])
            absent[evidence.is_leaf & ~has_say.any(2)] = UNSEEN
        own = np.where(has_say & (slots < evidence.experts), own, UNSEEN)
        return self._belief(np.concatenate([own, absent], axis=2), evidence.answerable)

    def _belief(self, probs: Floats, answerable: Bools) -> Floats:
        surest = probs.max(2)
        expected = self._whole(surest.clip(min=0), surest > UNSEEN).clip(min=1e-6).mean(1)
        return np.concatenate([(expected * answerable)[:, None], probs.reshape(len(probs), -1)], 1)

    def alone(self, evidence: FieldEvidence, expert: int) -> Floats:
        """Believe this expert's usable fields, even if they don't make a whole answer."""
        probs = np.full(evidence.open.shape, UNSEEN, evidence.weights.dtype)
        has_value = evidence.voted[:, expert] & (evidence.slots[:, expert] < evidence.experts)
        probs[:, :, expert][has_value] = 1
        has_place = evidence.voted[:, expert] | ~evidence.is_leaf
        probs[:, :, -1][evidence.optional & has_place & ~has_value] = 1
        return self._belief(probs, evidence.seen[:, expert])

    def _probs(self, belief: Floats) -> Floats:
        return self._by_field(belief[..., 1:])

    def _chosen(self, belief: Floats) -> Ints:
        """[rows, fields, 1]: each field's likeliest slot; the first of any that tie."""
        return self._probs(belief).round(9).argmax(-1, keepdims=True)

    def _of_chosen(self, belief: Floats, table: Array) -> Floats:
        """[rows, whole fields]: the product of the table's entries at the chosen slots, or 0."""
        values = np.take_along_axis(self._by_field(table), self._chosen(belief), 2)[:, :, 0]
        is_there = self._probs(belief).max(2) > UNSEEN
        return self._whole((values * is_there).clip(min=0).astype(belief.dtype), is_there)

    def _sureness(self, belief: Floats) -> Floats:
        surest = self._probs(belief).max(2)
        return self._whole(surest.clip(min=0), surest > UNSEEN)

    def quality(self, belief: Floats, truth: Array) -> Floats:
        return self._of_chosen(belief, truth).mean(1) * (belief[:, 0] > 0)

    def loss(self, belief: Floats, truth: Array) -> Floats:
        """Return the share of wrong fields, plus the squared error of the confidence in each."""
        error = ((self._sureness(belief) - self._of_chosen(belief, truth)) ** 2).mean(1)
        return (1 - self.quality(belief, truth)) / 2 + error

    def expected_loss(self, belief: Floats) -> Floats:
        return 1 - belief[:, 0]

    def regret(self, belief: Floats, informed: Floats) -> Floats:
        worth = self._of_chosen(belief, informed[:, 1:])
        misjudged = ((self._sureness(belief) - worth) ** 2).mean(1)
        return informed[:, 0] - worth.mean(1) * (belief[:, 0] > 0) + misjudged / 2

    def summary(self, belief: Floats, evidence: FieldEvidence) -> Floats:
        doubt = 1.001 - belief[:, :1]
        overall = [np.log(doubt) / 2 + 1, 4 * doubt - 1]
        return np.concatenate([*overall, 3 * (1 - self._sureness(belief))], axis=1)

    def answer(self, belief: Floats, outputs: Outputs, names: Sequence[str]) -> dict[str, Any]:
        if not belief[0]:
            return {"output": None, "confidence": None}
        usable = {k: self._usable(output) for k, output in outputs.items()}
        sureness = self._sureness(belief[None])[0].round(6).tolist()
        values, probs = {}, self._probs(belief)
        for f, (part, slot) in enumerate(zip(self.parts.each, self._chosen(belief), strict=True)):
            key, value = part.field.key, usable.get(int(slot[0]), {}).get(f)
            # Of its spellings, the commonest, and then the most trusted expert's.
            said = (usable.get(k, {}).get(f) for k in (-self.trust[:, f]).argsort())
            same = [other for other in said if key(other) == key(value)]
            values[f] = max(same, key=same.count, default=None) if probs[f].max() > UNSEEN else None
        names = [field.name for field in self.parts.fields.each]
        return {
            "output": self.parts.join(values),
            "confidence": round(float(belief[0]), 6),
            "field_confidence": dict(zip(names, sureness, strict=True)),
        }


def _is_leaf(tops: Sequence[int]) -> Bools:
    return np.arange(len(tops)) != tops


def _quoted(value: Any, text: str) -> float:
    """Return 1 if the input holds the value word for word, -1 if not, and 0 if that is moot."""
    if not text or isinstance(value, bool | list | dict):
        return 0.0
    if isinstance(value, str):
        return 1.0 if folded(value) in text else -1.0
    return 1.0 if as_name(value) in text.replace(",", "") else -1.0
