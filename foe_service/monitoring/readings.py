"""What one audit says of each expert, of the answer and of the input, beside what training saw."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from experts.core.meter import Size
from experts.core.parsing.answers import canonical
from experts.core.types import Output
from foe_service.bundle.bundle import Bundle
from foe_service.engine.request import Result, State
from foe_service.engine.route import Route
from foe_service.store.events import Alarm
from frugal.alarms import Reading
from fuser.arrays import Bools, Floats
from fuser.evidence import Evidence
from fuser.tasks.generation import GenerationTask
from fuser.tasks.parts import PartsTask
from fuser.tasks.regression import RegressionTask

MAX_ROWS, MIN_ROWS = 5000, 15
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
        served, standard = self.result.answer, self._standard()
        if standard is None or self.result.abstained:
            return None
        if parts := self.route.config.plain_parser.parts:
            return parts.likeness(served["output"], standard)
        if chosen := self.outputs.get(served.get("chosen") or ""):
            return float(
                canonical(chosen.label or "") == canonical(standard) or bool(chosen.agrees)
            )
        low, high = served.get("interval") or (served["output"], served["output"])
        return float(low <= standard <= high)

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
        self.bundle = bundle
        self._firsts = [k for k, sample in enumerate(bundle.calls) if sample.sample == 1]
        rows = bundle.trained.take(slice(MAX_ROWS))
        asked = rows.examples.asked[:, self._firsts].astype(float)
        self._counts = asked.T @ asked
        self._alike = self._likeness(rows.examples.evidence).sum(0) / self._counts.clip(min=1)
        features = rows.examples.evidence.input_features
        self._usual = {
            ("shorter", "longer"): rows.lengths[rows.size > 0, 0],
            ("featureless", "unfamiliar"): np.linalg.norm(features, axis=1)[: features.size],
        }

    def readings(self, audit: Audit) -> dict[Alarm, Reading]:
        names, likeness = self.bundle.names, self._likeness(audit.evidence(self.bundle))[0]
        asked = np.array([name in audit.outputs for name in names])
        sound = asked & [name not in audit.degraded for name in names]
        pairs = (self._counts >= MIN_ROWS) & ~np.eye(len(names), dtype=bool)
        readings: dict[Alarm, Reading | None] = {}
        scores = self._scores(audit)
        for k in np.flatnonzero(asked).tolist():
            own = np.arange(len(names)) == k
            rest = sound & ~own
            if scores is not None:
                reading = self._scored(scores, own, self._scored(scores, rest))
            else:
                others = self._agreeing(likeness, pairs & np.outer(rest, rest))
                reading = self._agreeing(likeness, pairs & np.outer(own, rest), others)
                # Of two that part, neither is to blame, unless the other is the reference.
                is_judged = audit.reference in np.array(names)[rest] or names[k] in audit.degraded
                reading = reading if others or is_judged else None
            readings[Alarm("expert", names[k])] = reading
        overall = self._agreeing(likeness, pairs & np.outer(sound, sound))
        if scores is not None:
            overall = self._scored(scores, sound)
        readings[Alarm("quality")] = self._served(audit) if self._knows_truth(audit) else overall
        readings |= self._inputs(audit.result.state)
        return {alarm: reading for alarm, reading in readings.items() if reading}

    def _likeness(self, evidence: Evidence) -> Floats:
        """[rows, experts, experts]: from 0 to 1, and 0 where either has no answer."""
        firsts, task = self._firsts, self.bundle.task
        if isinstance(task, GenerationTask):
            return evidence.weights[:, firsts][:, :, firsts].clip(0, 1)
        seen = evidence.seen[:, firsts]
        if isinstance(task, RegressionTask):
            values = task.stated(evidence)[:, firsts, 0]
            alike = np.exp(-2 * abs(values[:, :, None] - values[:, None]))
        elif isinstance(task, PartsTask):
            alike = task.likeness(evidence)[:, firsts][:, :, firsts]
        else:
            answers = evidence.answers[:, firsts, 0]
            alike = answers[:, :, None] == answers[:, None]
        return alike * 1.0 * seen[:, :, None] * seen[:, None]

    def _agreeing(
        self, likeness: Floats, pairs: Bools, others: Reading | None = None
    ) -> Reading | None:
        if not pairs.any():
            return None
        value, expected = float(likeness[pairs].mean()), float(self._alike[pairs].mean())
        return Reading(value, expected, _error(expected, self._counts[pairs].min()), others)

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
        return Reading(
            value, expected, _error(expected, np.diag(self._counts)[whose].min()), others
        )

    def _knows_truth(self, audit: Audit) -> bool:
        training = self.bundle.training
        is_sound = (
            audit.reference == training["reference"] and audit.reference not in audit.degraded
        )
        return self.bundle.truth.name == "agreement" and is_sound

    def _served(self, audit: Audit) -> Reading | None:
        """Read the answer against its point's promise, unless a limit or a fault interfered."""
        state = audit.result.state
        point = state.terms.point
        is_free = audit.result.decision.stop in ("confident", "all", "exhausted")
        if audit.agreement is None or not is_free or state.money_left < np.inf:
            return None
        return Reading(audit.agreement, point.quality, 2 * point.error + QUALITY_SLACK)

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


def _error(mean: float, rows: float) -> float:
    """Two standard errors, at most, of a mean of values from 0 to 1."""
    rows = max(rows, 1)
    return 2 * float(np.sqrt((mean * (1 - mean) + 1 / rows) / rows))
