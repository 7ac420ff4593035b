"""The training job: records in, a bundle out."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from experts.core.inputs import is_chat
from foe_service.bundle.bundle import Bundle, Profile, TrainingSummary, Truth, labels_of
from foe_service.bundle.compatibility import load_encoder, name_to_keep
from foe_service.bundle.dataset import Dataset, queries_in, telling_fingerprint, usable
from foe_service.bundle.pricing import CostModel
from foe_service.bundle.reply_form import ReplyForm
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.core.inputs import common_kind
from foe_service.data.abilities import able_for
from foe_service.data.judging import judge_fingerprints, judge_mark
from foe_service.data.records import Record
from foe_service.data.traffic import served_at
from foe_service.training.roster import check_samples, roster_of
from foe_service.training.rows import Split, split, uneven_gaps, with_stand_ins
from foe_service.training.student import fit_student
from foe_service.training.targets import (
    check_fuser_suits,
    fit_task,
    labelled,
)
from foe_service.training.truth import choose_truth, split_by_truth
from frugal.calibration import Folds, OperatingPoints
from frugal.curve import Curve, lifts
from frugal.forecasters.knn import Knn
from frugal.forecasters.lookahead import Lookahead
from frugal.planner import Forecaster, Planner
from fuser.arrays import Array, Bools, Floats
from fuser.evidence import Evidence
from fuser.fuser import CrossFit
from fuser.input_encoder import InputEncoder, fit_input_encoder
from fuser.input_measures import Embed, remembering
from fuser.network import one_thread_each
from fuser.scorers.simple import qualities_alone, solo_qualities
from fuser.selection import FOLDS, SCORERS, choose_fuser, self_train
from fuser.student import Student, Taught
from fuser.tasks.base import Task

log = logging.getLogger(__name__)

# The rows that a bundle keeps for measuring curves are bounded by the work of replaying them.
REPLAY_WORK, MIN_KEPT, MAX_KEPT = 6e10, 300, 30_000
# The planners that `--planner` names. They differ only in how they forecast loss.
FORECASTERS: dict[str, type[Forecaster]] = {kind.name: kind for kind in (Lookahead, Knn)}


@dataclass(frozen=True)
class Training:
    """A bundle, and what its report needs that a bundle does not keep."""

    bundle: Bundle
    crossfit: CrossFit  # with the rows that quality is measured on
    domains: list[str | None]  # of those of them that are in `bundle.trained`
    taught_truth: Array  # of every row that was fitted on: its label, its feedback or the fuser's

    @property
    def curve(self) -> Curve:
        return self.bundle.operating_points.curve


@dataclass(frozen=True)
class Encoded:
    """Records as arrays, the rows to fit on before the held-out ones."""

    config: Config
    rows: Split
    task: Task
    prices: Floats  # [calls, levels]: the mean charge
    input_encoder: InputEncoder
    dataset: Dataset
    taught_truth: Array  # of each row, with what feedback says in its place
    is_corrected: Bools  # where it does


def train(
    config: Config,
    records: Sequence[Record],
    fuser: str | None,
    planner: str | None,
    seed: int,
    truth: Truth | None = None,
    examples: Sequence[Record] = (),
) -> Training:
    """Train with the user's experts, and then with a student too. Return the better bundle."""
    _check_choice("fuser", fuser, SCORERS)
    _check_choice("planner", planner, FORECASTERS)
    check_fuser_suits(config, fuser)
    truth = truth or choose_truth(config, records)
    config = truth.applied_to(config).with_student(None)
    rows = rows_of(config, truth, records, seed)
    job = _Job(
        truth, fuser, planner or Lookahead.name, seed, records, remembering(load_encoder(config))
    )
    training = plain = job.run(config, rows)
    if config.wants_student:
        terms = plain.bundle.task, rows, plain.taught_truth, examples, seed, job.embed
        if found := fit_student(config, *terms):
            taught, rows = found
            log.info(
                "Training again, with a student that has learnt from %d rows",
                taught.summary["rows"],
            )
            training = job.run(config.with_student(taught.student.version), rows, taught)
            if not lifts(training.curve, plain.curve, _blind_quality(plain)):
                training = plain
    if not training.bundle.student and not all(map(served_at, examples)):
        log.warning("A student did not help in cross-validation, so the examples are not used")
    if config.settings.encoder and not training.bundle.probes.size:
        log.warning("The `encoder` did not help in cross-validation, so the bundle goes without it")
    return training


@dataclass(frozen=True)
class _Job:
    """What stays the same, with a student or without."""

    truth: Truth
    fuser: str | None
    planner: str
    seed: int
    records: Sequence[Record]
    embed: Embed | None

    def run(self, config: Config, rows: Split, taught: Taught | None = None) -> Training:
        encoded = encode(config, self.truth, rows, self.seed, self.embed)
        with one_thread_each():
            crossfit, losses = fit_fuser(encoded, self.fuser, self.seed)
            folds = fit_planner(encoded, crossfit, self.planner, self.seed)
        summary = TrainingSummary(
            seed=self.seed,
            rows=len(rows.fitting),
            labelled_rows=len(rows.labelled),
            measured_rows=rows.measured,
            held_out_rows=len(rows.held_out),
            unanswered_rows=rows.unanswered,
            quality=self.truth.name,
            fuser=crossfit.fusers[0].scorer.name,
            planner=folds.pooled.forecaster.name,
            reads_input=bool(crossfit.examples.evidence.input_features.size),
            on_chats=any(is_chat(record.input) for record in self.records),
            input_kind=common_kind(record.input for record in self.records),
            candidates=losses,
            reference=config.reference,
            by_reference=self.truth.by_reference,
            judge=_fingerprint_of_judge(config, self.records),
            trained_until=max(filter(None, map(served_at, self.records)), default=None),
            student=taught.summary if taught else None,
        )
        return assemble(encoded, crossfit, folds, summary, taught.student if taught else None)


def rows_of(config: Config, truth: Truth, records: Sequence[Record], seed: int) -> Split:
    """Give the records their truth, and split them by their use."""
    records, unlabelled = split_by_truth(truth, config, records)
    check_samples(config, records)
    return split(config, labelled(records, config, list(config.calls), truth), unlabelled, seed)


def encode(
    config: Config, truth: Truth, parts: Split, seed: int, embed: Embed | None = None
) -> Encoded:
    names = list(config.calls)
    known, rows = parts.labelled, [*parts.fitting, *parts.held_out]
    task = fit_task(config, known, [usable(record, names) for record in known])
    dataset = Dataset.encode(rows, names, task).where_able(able_for(config, rows))
    if (uneven := uneven_gaps(task, dataset.take(slice(len(known))))).any():
        filled = with_stand_ins(rows, names, dataset.missing & uneven, seed)
        dataset = replace(Dataset.encode(filled, names, task), missing=dataset.missing)
    dataset = dataset.under(roster_of(config, dataset.take(slice(len(parts.fitting)))))
    encoder = InputEncoder.blank()
    if config.settings.read_input:
        quality = qualities_alone(task, dataset.examples.take(slice(len(known))))
        encoder, features = fit_input_encoder(queries_in(rows), quality, seed, embed)
        dataset = dataset.reading(features)
    taught_truth = dataset.examples.truth.copy()
    is_corrected = np.array([bool(row.taught) for row in rows])
    if is_corrected.any():
        taught = labelled([row.taught for row in rows if row.taught], config, names, truth)
        targets, outputs = [row.target for row in taught], [usable(row, names) for row in taught]
        taught_truth[is_corrected] = task.truth(targets, outputs)
    compact = dataset.changed(Evidence.compact)
    prices = CostModel.of(config.experts, list(config.calls.values()), compact, compact).means
    return Encoded(config, parts, task, prices, encoder, compact, taught_truth, is_corrected)


def fit_fuser(encoded: Encoded, name: str | None, seed: int) -> tuple[CrossFit, dict[str, float]]:
    log.info(
        "Choosing the fuser by cross-validation on %d rows", rows := len(encoded.rows.labelled)
    )
    examples = replace(encoded.dataset.examples, truth=encoded.taught_truth)
    crossfit, losses = choose_fuser(
        encoded.task, examples.take(slice(rows)), seed, name, encoded.prices[:, 0]
    )
    if unlabelled := len(encoded.rows.unlabelled):
        log.info("Learning from %d unlabelled rows", unlabelled)
        is_known = encoded.is_corrected[: rows + unlabelled] | (np.arange(rows + unlabelled) < rows)
        crossfit = self_train(crossfit, examples.take(slice(len(is_known))), is_known, seed, name)
    return crossfit, losses


def fit_planner(encoded: Encoded, crossfit: CrossFit, name: str, seed: int) -> Folds:
    log.info("Training the planner for the fuser %r", crossfit.fusers[0].scorer.name)
    forecasters = FORECASTERS[name].fit_folds(crossfit, encoded.prices, seed)
    return Folds(tuple(map(Planner, crossfit.fusers, forecasters)))


def assemble(
    encoded: Encoded,
    crossfit: CrossFit,
    folds: Folds,
    summary: TrainingSummary,
    student: Student | None,
) -> Training:
    log.info("Measuring the cost-quality curve")
    config, fitting, measured = encoded.config, encoded.rows.fitting, encoded.rows.measured
    encoder, dataset = encoded.input_encoder, encoded.dataset
    if not summary["reads_input"]:
        encoder, dataset = InputEncoder.blank(), dataset.changed(Evidence.without_input_features)
    taught_truth, truth = crossfit.examples.truth, crossfit.examples.truth.copy()
    truth[:measured] = dataset.examples.truth[:measured]  # feedback has taught, and does no more
    crossfit = replace(crossfit, examples=replace(crossfit.examples, truth=truth))
    most, costliest = _rows_to_keep(dataset, folds), dataset.costliest()
    kept = np.arange(min(most, len(fitting)) // FOLDS * FOLDS)
    trained = dataset.take(kept)
    trained = replace(trained, examples=replace(trained.examples, truth=truth[kept]))
    held_out = dataset.take(np.arange(len(fitting), len(dataset))[:most])
    crossfit = replace(crossfit, examples=crossfit.examples.take(slice(measured)))
    priced = CostModel.of(config.experts, list(config.calls.values()), trained, costliest).apply
    labels = labels_of(summary, folds.task)
    points = OperatingPoints.measure(folds, priced(trained), priced(held_out), labels)
    profiles = _profiles(config, fitting, crossfit)
    needs_encoder = encoder.probes.size or (student and student.probes.size)
    settings = config.settings.model_dump(mode="json")
    settings["encoder"] = name_to_keep(config) if needs_encoder else None
    form = None
    if config.reference and config.settings.kind.answer != "text":
        form = ReplyForm.fit((row.outputs or {}).get(config.reference) for row in fitting)
    bundle = Bundle(
        settings,
        profiles,
        summary,
        encoder,
        folds,
        trained,
        held_out,
        costliest,
        points,
        form,
        student,
    )
    return Training(
        bundle, crossfit, [fitting[row].domain for row in kept[:measured]], taught_truth
    )


def _blind_quality(training: Training) -> float:
    """Return the quality of giving every row the same answer."""
    task, examples = training.crossfit.task, training.crossfit.examples
    scores = task.consensus(examples.truth[None]).repeat(len(examples), axis=0)
    belief = task.believe(scores, examples.evidence, np.zeros(0))
    return float(task.quality(belief, examples.truth).mean())


def _fingerprint_of_judge(config: Config, records: Sequence[Record]) -> str | None:
    names = list(map(judge_mark, config.calls))
    marks = [record.fingerprints.get(name) for record in records for name in names]
    return telling_fingerprint(
        marks, min(judge_fingerprints(config).intersection(marks), default=None)
    )


def _check_choice(what: str, name: str | None, known: Mapping[str, Any]) -> None:
    if name is not None and name not in known:
        raise InputError(f"no {what} is called {name!r}: there are {', '.join(known)}")


def _rows_to_keep(dataset: Dataset, folds: Folds) -> int:
    """The most trained or held-out rows that curves are measured on."""
    evidence, first = dataset.examples.evidence, folds.planners[0]
    work = (first.forecaster.work(first.fuser) + 30 * evidence.numbers_per_row) * evidence.experts
    return int(np.clip(REPLAY_WORK / work, MIN_KEPT, MAX_KEPT))


def _profiles(config: Config, records: Sequence[Record], crossfit: CrossFit) -> tuple[Profile, ...]:
    qualities = solo_qualities(crossfit.task, crossfit.examples).tolist()
    solo_quality = dict(zip(config.calls, qualities, strict=True))
    caps = crossfit.examples.evidence.roster.token_caps or [()] * len(config.experts)
    each = zip(config.experts, caps, strict=True)
    return tuple(_profile(config, records, name, solo_quality[name], own) for name, own in each)


def _profile(
    config: Config, records: Sequence[Record], name: str, quality: float, caps: tuple[int, ...]
) -> Profile:
    spec = config.experts[name]
    outputs = ((record.outputs or {}).get(name) for record in records)
    latencies = [o.latency_ms for o in outputs if o and o.latency_ms is not None]
    return Profile(
        name=name,
        meter=spec.meter,
        label_map=spec.label_map,
        domain=spec.domain,
        fingerprint=telling_fingerprint(
            (row.fingerprints.get(name) for row in records), spec.fingerprint
        ),
        latency_ms=float(np.quantile(latencies, 0.9)) if latencies else None,
        solo_quality=quality,
        samples=spec.samples,
        token_caps=caps,
        reads=spec.reads,
    )
