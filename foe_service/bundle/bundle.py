"""A bundle: all that training learnt."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self, TypedDict

from experts.core.calls import CallTable, samples_of
from experts.core.meter import Meter
from experts.specs.base import Spec
from foe_service.bundle.dataset import Dataset, queries_in, with_guesses
from foe_service.bundle.pricing import CostModel
from foe_service.bundle.reply_form import ReplyForm
from foe_service.config.loader import Config
from foe_service.config.settings import Settings
from foe_service.core.inputs import InputKind
from foe_service.data.records import Record
from frugal.calibration import Folds, LabelledRows, OperatingPoints
from frugal.conversations import NONE
from fuser.arrays import Array, Floats
from fuser.input_encoder import InputEncoder
from fuser.input_measures import Embed
from fuser.roster import Roster
from fuser.student import Student, StudentSummary
from fuser.tasks.base import Task
from fuser.tasks.classification import ClassificationTask
from fuser.tasks.multilabel import MultilabelTask
from fuser.tasks.regression import RegressionTask

# Rows are held out for certificates only where they are enough to certify something.
HELD_OUT_SHARE, MIN_HELD_OUT = 0.15, 60
MODEL_LABELLED = "model-labelled score"


@dataclass(frozen=True)
class Profile:
    """An expert as training knew it."""

    name: str
    meter: Meter
    label_map: dict[str, str]
    domain: str | None
    fingerprint: str | None
    latency_ms: float | None  # what nine in ten recorded calls stayed within
    solo_quality: float  # its mean quality alone
    samples: int = 1
    token_caps: tuple[int, ...] = ()  # those that the planner may set
    reads: tuple[str, ...] = ()

    def changed(self, fingerprint: str | None) -> bool:
        return None not in (fingerprint, self.fingerprint) and fingerprint != self.fingerprint


def calls_of(experts: Sequence[Profile]) -> CallTable:
    calls = [call for expert in experts for call in samples_of(expert.name, expert.samples)]
    token_caps = {expert.name: expert.token_caps for expert in experts}
    return CallTable(calls, token_caps, {expert.name: expert.reads for expert in experts})


@dataclass(frozen=True)
class Truth:
    """What counts as a right answer. Training chooses it once, and the bundle keeps it."""

    by_reference: bool  # the reference's answer does; if not, labels or scores do
    metric: str | None  # what texts are measured by, for `generate`
    name: str  # of the quality that results, as reports show it

    @property
    def is_model_labelled(self) -> bool:
        return self.name == MODEL_LABELLED

    def applied_to(self, config: Config) -> Config:
        return replace(config, settings=config.settings.model_copy(update={"metric": self.metric}))


class TrainingSummary(TypedDict):
    """How a bundle was trained, as it is stored and as /v1/bundle shows it."""

    seed: int
    rows: int
    labelled_rows: int  # the first of those
    measured_rows: int  # the first of those again, which were picked at random
    held_out_rows: int
    unanswered_rows: int  # left out, since no expert answered
    quality: str  # the name of its measure
    fuser: str
    planner: str
    reads_input: bool
    on_chats: bool
    input_kind: InputKind | None
    candidates: dict[str, float]  # each fuser's loss
    reference: str | None
    by_reference: bool  # quality is agreement with it
    judge: str | None  # the fingerprint of the one that scored the rows
    trained_until: str | None  # when the newest row that came from a store was served
    student: StudentSummary | None


def untrained_summary(reference: str) -> TrainingSummary:
    """Return what /v1/bundle shows of training where there has been none."""
    return TrainingSummary(
        seed=0,
        rows=0,
        labelled_rows=0,
        measured_rows=0,
        held_out_rows=0,
        unanswered_rows=0,
        quality="agreement",
        fuser="none",
        planner="none",
        reads_input=False,
        on_chats=False,
        input_kind=None,
        candidates={},
        reference=reference,
        by_reference=True,
        judge=None,
        trained_until=None,
        student=None,
    )


def labels_of(training: TrainingSummary, task: Task) -> LabelledRows:
    """The ideal is the reference's own quality, where quality is agreement with it."""
    ideal = float(not isinstance(task, RegressionTask)) if training["by_reference"] else None
    return LabelledRows(training["measured_rows"], training["labelled_rows"], ideal)


class _Remembered(Spec):
    """An expert with the bounds on its tokens, but not the prompt that they came from."""

    known: Meter

    @property
    def meter(self) -> Meter:
        return self.known


@dataclass(frozen=True)
class Bundle:
    """The fitted models, with the rows and the curve that price them."""

    settings: dict[str, Any]
    experts: tuple[Profile, ...]
    training: TrainingSummary
    input_encoder: InputEncoder
    folds: Folds
    # Encoded rows, kept so that the curve can be measured again for other prices.
    trained: Dataset
    held_out: Dataset
    costliest: Dataset  # of all the records, those that `max_cost` must allow for
    operating_points: OperatingPoints  # at the prices in `experts`
    reply_form: ReplyForm | None = None  # the reference's usual words around an answer
    student: Student | None = None  # the last of its experts
    # Of its arrays, if it was read from a folder.
    checksum: str | None = field(default=None, metadata={"derived": True})

    @property
    def truth(self) -> Truth:
        training = self.training
        return Truth(training["by_reference"], self.settings["metric"], training["quality"])

    @cached_property
    def names(self) -> list[str]:
        return [expert.name for expert in self.experts]

    @property
    def users_experts(self) -> tuple[Profile, ...]:
        """All but the student."""
        return self.experts[:-1] if self.student else self.experts

    @property
    def single_experts(self) -> list[Profile]:
        """Those that could answer every request alone, and so can be compared with."""
        return [expert for expert in self.users_experts if not expert.reads]

    @property
    def probes(self) -> Floats:
        """What its sentence encoder makes of the `PROBES`. Empty if it needs none."""
        return (
            self.student.probes
            if self.student and self.student.probes.size
            else self.input_encoder.probes
        )

    @cached_property
    def calls(self) -> CallTable:
        return calls_of(self.experts)

    @property
    def columns(self) -> list[str]:
        """The name of each column of the arrays."""
        return self.calls.names

    @cached_property
    def roster(self) -> Roster:
        return self.trained.examples.evidence.roster

    @cached_property
    def task(self) -> Task:
        return self.folds.task

    @cached_property
    def continuing(self) -> float:
        """The share of the trained rows that continue another."""
        return float((self.trained.turns.previous != NONE).mean())

    @property
    def measured(self) -> Dataset:
        """The trained rows that quality is measured on."""
        return self.trained.take(slice(self.training["measured_rows"]))

    def own_config(self) -> Config:
        """The config it was trained with, as far as replay needs one."""
        experts = {
            e.name: _Remembered(
                known=e.meter,
                cost=e.meter.price,
                label_map=e.label_map,
                domain=e.domain,
                max_output_tokens=e.meter.longest,
                samples=e.samples,
                reads=e.reads,
                cut_off=bool(e.token_caps),
            )
            for e in self.users_experts
        }
        settings = Settings(**{k: v for k, v in self.settings.items() if v != []})
        return self.completing(Config(settings, experts, reference=self.training["reference"]))

    def completing(self, config: Config) -> Config:
        """Return the config with the student, and with the reference if it names none."""
        if not config.reference and self.training["reference"] in config.experts:
            config = config.with_reference(self.training["reference"])
        return config.with_student(self.student.version if self.student else None)

    def judging(self, truth: Array) -> Self:
        """Return it with class weights that give the exact weighted measure on these rows."""
        task = self.task
        if not (isinstance(task, ClassificationTask | MultilabelTask) and task.weights):
            return self
        return self.with_task(replace(task, weights=task.weights.on(task.counts(truth))))

    def with_task(self, task: Task) -> Self:
        planners = (replace(p, fuser=replace(p.fuser, task=task)) for p in self.folds.planners)
        return replace(self, folds=Folds(tuple(planners)))

    def cost_model(self, config: Config) -> CostModel:
        return CostModel.of(config.experts, list(self.calls), self.trained, self.costliest)

    def encode(self, records: Sequence[Record], embed: Embed | None = None) -> Dataset:
        """Of records that have been `labelled`."""
        if self.student:
            records = with_guesses(records, self.student(list(queries_in(records)), embed))
        dataset = Dataset.encode(records, self.columns, self.task).under(self.roster)
        if not self.training["reads_input"]:
            return dataset
        return dataset.reading(self.input_encoder(queries_in(records), embed))
