"""What one audit says of each expert, of the answer and of the input, beside what training saw."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from experts.core.meter import Size
from experts.core.parsing.answers import is_same
from experts.core.types import Output
from foe_service.bundle.bundle import Bundle
from foe_service.engine.policy_resolver import PolicyResolver
from foe_service.engine.request import Result, State
from foe_service.engine.route import Route
from foe_service.engine.trained import TrainedRoute
from foe_service.monitoring.witnesses import MIN_ROWS, Columns, Said, Witnesses, error_of
from foe_service.store.events import Alarm
from frugal.alarms import Reading
from frugal.curve import Point, aims
from fuser.arrays import Bools, Floats
from fuser.evidence import Evidence
from fuser.tasks.generation import GenerationTask
from fuser.tasks.regression import RegressionTask

QUALITY_SLACK = 0.01  # an operating point's quality is flattered by having been chosen
# An input is unusual if it is this far beyond all but a twentieth of training's.
STRETCH, UNUSUAL_SLACK = 1.5, 0.1


@dataclass(frozen=True)
class Audit:
    """A request that was answered, with every expert's output."""

    route: Route
    result: Result
    outputs: Mapping[str, Output]
    degraded: Collection[str]

    @property
    def reference(self) -> str | None:
        return self.route.config.reference

    def evidence(self, bundle: Bundle) -> Evidence:
        said = ((k, self.outputs.get(name)) for k, name in enumerate(bundle.columns))
        usable = {k: output for k, output in said if output and output.usable}
        state = self.result.state
        features, item = state.terms.input_features, state.request.input
        return replace(bundle.task.encode([usable], features[None], [item]), roster=bundle.roster)

    @cached_property
    def agreement(self) -> float | None:
        """How far the answer agrees with the reference's, or else with all sound experts fused."""
        served, standard = self.result.answer, self._standard
        if standard is None or self.result.abstained:
            return None
        if parts := self.route.config.plain_parser.parts:
            return parts.likeness(served["output"], standard)
        if chosen := self.outputs.get(served.get("chosen") or ""):
            return float(is_same(chosen.label or "", standard) or bool(chosen.agrees))
        low, high = served.get("interval") or (served["output"], served["output"])
        return float(low <= standard <= high)

    @property
    def is_comparison(self) -> bool:
        """Whether `agreement` says anything. On day zero, the reference only agrees with itself."""
        return self.route.bundle is not None and self.agreement is not None

    def agreement_of(self, name: str) -> float | None:
        """Return how far an expert's answer agrees with the same standard."""
        parser, output, standard = (
            self.route.config.plain_parser,
            self.outputs.get(name),
            self._standard,
        )
        if standard is None or output is None:
            return None
        answer: Any = parser.answer_of(output)
        if answer is None:
            return 0.0
        if parser.parts:
            return parser.parts.likeness(answer, standard)
        task = self.route.bundle and self.route.bundle.task
        if isinstance(task, RegressionTask):
            return float(np.exp(-2 * abs(answer - standard) / task.spread))
        return float(is_same(output.label or str(answer), standard) or bool(output.agrees))

    @cached_property
    def _standard(self) -> Any:
        if self.reference and self.reference not in self.degraded:
            output = self.outputs.get(self.reference)
            return self.route.config.plain_parser.answer_of(output) if output else None
        bundle = self.route.bundle
        if bundle is None:
            return None
        sound = np.array([[sample.expert not in self.degraded for sample in bundle.calls]])
        evidence = self.evidence(bundle).take(slice(None), sound)
        if not evidence.answerable.all():
            return None
        known = {k: self.outputs[n] for k, n in enumerate(bundle.columns) if evidence.seen[0, k]}
        fused = bundle.task.answer(bundle.folds.pooled.fuser(evidence)[0], known, bundle.columns)
        return self.outputs[fused["chosen"]].answer if "chosen" in fused else fused["output"]


class Expectations:
    """What a bundle's training rows lead one to expect. Of samples, only the first counts."""

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self._witnesses = bundle, Witnesses(bundle)
        self._columns = {name: bundle.columns.index(name) for name in bundle.names}
        rows = self._witnesses.rows
        self._counts = rows.examples.asked[:, list(self._columns.values())].sum(0)
        features = rows.examples.evidence.input_features
        self._usual = {
            ("shorter", "longer"): rows.lengths[rows.size > 0, 0],
            ("featureless", "unfamiliar"): np.linalg.norm(features, axis=1)[: features.size],
        }
        self._confirmed = lru_cache(256)(self._confirmed_in_training)

    def readings(self, audit: Audit) -> dict[Alarm, Reading]:
        said = self._witnesses.said(audit.evidence(self.bundle))
        scores = self._scores(audit)
        experts = self._agreeing(audit, said) if scores is None else self._judged(audit, scores)
        readings: dict[Alarm, Reading | None] = {}
        for name in audit.degraded:  # a later bundle may expect nothing of it, or not know it
            if (value := audit.agreement_of(name)) is not None:
                readings[Alarm("expert", name)] = Reading(value, np.nan)
        for name, reading in experts.items():
            # Of two that part, neither is to blame, unless the other is the reference.
            is_judged = audit.reference in experts.keys() - {name, *audit.degraded}
            if reading.others or is_judged or name in audit.degraded or scores is not None:
                readings[Alarm("expert", name)] = reading
        if self._knows_truth(audit):
            readings[Alarm("quality")] = self._as_promised(audit)
        else:
            sound = [reading for name, reading in experts.items() if name not in audit.degraded]
            readings[Alarm("quality")] = self._as_confirmed(audit, said)
            readings[Alarm("quality", "experts")] = _mean_of(sound)
        readings |= self._inputs(audit.result.state)
        return {alarm: reading for alarm, reading in readings.items() if reading}

    def _sound(self, audit: Audit) -> list[int]:
        answered = audit.outputs.keys() - audit.degraded
        return [column for name, column in self._columns.items() if name in answered]

    def _agreeing(self, audit: Audit, said: Said) -> dict[str, Reading]:
        """Read each expert's agreement with its witnesses."""
        readings, sound = {}, self._sound(audit)
        for name, column in self._columns.items():
            if name in audit.outputs and (witnesses := self._witnesses.of(column, sound)):
                by_kind = name not in audit.degraded
                readings[name] = self._witnesses.reading(said, column, witnesses, by_kind)
        return {name: reading for name, reading in readings.items() if reading}

    def _judged(self, audit: Audit, scores: Floats) -> dict[str, Reading]:
        """Read the judge's score of each expert, beside those of the others."""
        names, readings = np.array(self.bundle.names), {}
        sound = ~np.isin(names, list(audit.degraded))
        for name in self.bundle.names:
            others = self._scored(scores, sound & (names != name))
            readings[name] = self._scored(scores, names == name, others)
        return {name: reading for name, reading in readings.items() if reading}

    def _scores(self, audit: Audit) -> Floats | None:
        """[2, experts], from 0 to 1: the judge's now and in training, if it scored both."""
        task, outputs = self.bundle.task, map(audit.outputs.get, self.bundle.names)
        if not self.bundle.truth.is_model_labelled or not isinstance(task, GenerationTask):
            return None
        now = [o and (o.score if o.usable else task.worst) for o in outputs]
        if all(output.score is None for output in audit.outputs.values()):
            return None
        scores = np.array([now, [expert.solo_quality for expert in self.bundle.experts]], float)
        return ((scores - task.worst) / (task.best - task.worst)).clip(0, 1)

    def _scored(
        self, scores: Floats, whose: Bools, others: Reading | None = None
    ) -> Reading | None:
        if not (whose := whose & np.isfinite(scores[0])).any():
            return None
        value, expected = scores[:, whose].mean(1).tolist()
        return Reading(value, expected, error_of(expected, self._counts[whose].min()), others)

    def _knows_truth(self, audit: Audit) -> bool:
        training = self.bundle.training
        is_sound = (
            audit.reference == training["reference"] and audit.reference not in audit.degraded
        )
        return self.bundle.truth.name == "agreement" and is_sound

    def _as_promised(self, audit: Audit) -> Reading | None:
        """Read the answer's agreement with the reference, against its point's promise."""
        if audit.agreement is None or not _went_to_plan(audit.result):
            return None
        point = audit.result.state.terms.point
        return Reading(audit.agreement, point.quality, 2 * point.error + QUALITY_SLACK)

    def _as_confirmed(self, audit: Audit, said: Said) -> Reading | None:
        """Read the answer's agreement with the experts who had no part in it."""
        state, route = audit.result.state, audit.route
        asked = np.isin(np.arange(len(self.bundle.columns)), list(state.outputs))[None]
        sound = tuple(self._sound(audit))
        now = _confirmation(said, asked, sound)
        if not (len(now) and _went_to_plan(audit.result) and isinstance(route, TrainedRoute)):
            return None
        usual = self._confirmed(route.planning, state.terms.point, sound)
        if len(usual) < MIN_ROWS:
            return None
        expected = float(usual.mean())
        return Reading(now.item(), expected, error_of(expected, len(usual)) + QUALITY_SLACK)

    def _confirmed_in_training(
        self, resolver: PolicyResolver, point: Point, sound: Columns
    ) -> Floats:
        rows = resolver.cost_model.apply(self._witnesses.rows)
        (steps,) = self.bundle.folds.replay(rows, aims([point])).turns
        return _confirmation(self._witnesses.trained, steps > 0, sound)

    def _inputs(self, state: State) -> dict[Alarm, Reading]:
        now = (
            Size.of(state.request.input or "").input_bytes,
            float(np.linalg.norm(state.terms.input_features)),
        )
        readings = {}
        for ((low, high), usual), value in zip(self._usual.items(), now, strict=True):
            if len(usual) >= MIN_ROWS:
                least, most = np.quantile(usual, [0.05, 0.95]) * [1 / STRETCH, STRETCH]
                for name, is_usual in (low, value >= least), (high, value <= most):
                    readings[Alarm("inputs", name)] = Reading(float(is_usual), 0.95, UNUSUAL_SLACK)
        return readings


def _went_to_plan(result: Result) -> bool:
    """Return whether neither a limit nor `min_accuracy` has interfered."""
    is_free = result.decision.stop in ("confident", "all", "exhausted")
    return is_free and result.state.money_left == np.inf


def _confirmation(said: Said, asked: Bools, sound: Columns) -> Floats:
    """Return how far those who were asked agree with the sound others, where there are both."""
    others = said.evidence.seen & ~asked & np.isin(np.arange(asked.shape[1]), sound)
    agreement = said.agreement(said.speaker(asked), said.speaker(others))
    return agreement[others.any(1) & (asked & said.evidence.seen).any(1)]


def _mean_of(readings: Sequence[Reading]) -> Reading | None:
    """Return one reading of them all, and of the halves of their witnesses."""
    each = [*readings, *(reading.others for reading in readings if reading.others)]
    if not each:
        return None
    value, expected = np.mean([(r.value, r.expected) for r in each], axis=0).tolist()
    return Reading(value, expected, max(reading.error for reading in each))
