"""Quality against cost: the table that `train` ends with, and `foe eval`."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

from foe_service.bundle import Bundle
from foe_service.dataset import Dataset
from foe_service.policy import Policy
from foe_service.records import Record
from foe_service.service import Service, in_order
from frugal.calibration import curve_of
from frugal.curve import Point
from frugal.replay import Priced, replay
from fuser.arrays import Floats, chunks
from fuser.simple import Vote
from fuser.task import Task


@dataclass(frozen=True)
class Score:
    quality: float
    error: float  # the standard error of `quality`
    cost: float
    calls: float

    @classmethod
    def of_rows(cls, quality: Floats, cost: Floats, calls: Any) -> Self:
        error = quality.std() / np.sqrt(len(quality))
        return cls(float(quality.mean()), float(error), float(cost.mean()), float(np.mean(calls)))

    @classmethod
    def of_point(cls, point: Point) -> Self:
        return cls(point.quality, point.error, point.cost, point.calls)


@dataclass(frozen=True)
class Evaluation:
    rows: int
    metric: str
    experts: dict[str, Score]  # each alone, on the rows where it was asked
    best_expert: str  # the one that training favours
    vote: Score
    all: Score
    policy: Score
    policy_name: str
    curve: list[Score]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def table(self) -> str:
        lines = {
            f"best single expert ({self.best_expert})": self.experts[self.best_expert],
            "vote": self.vote,
            "everyone fused": self.all,
            self.policy_name: self.policy,
        }
        width = max(map(len, lines))
        rows = [
            f"{name:{width}}  {s.quality:8.1%} ± {1.96 * s.error:5.1%}"
            f"  {s.cost:9.4g}  {s.calls:5.2f}"
            for name, s in lines.items()
        ]
        return "\n".join(
            [f"{'':{width}}  {self.metric:>8}   {'95%':>5}  {'cost':>9}  calls", *rows]
        )


def cross_validated(bundle: Bundle) -> Evaluation:
    """As training measured it: each row is answered by models that did not train on it."""
    curve = bundle.calibration.curve
    rows = bundle.tariff(bundle.own_config()).apply(bundle.trained)
    return _evaluation(bundle, rows, curve.points, "default policy", Score.of_point(curve.default))


async def evaluate(service: Service, records: Sequence[Record], policy: Policy) -> Evaluation:
    bundle, offer, task = service.bundle, service.offer, service.bundle.task
    rows = offer.tariff.apply(Dataset.encode(records, bundle.names, task, bundle.sketch))
    if not rows.examples.asked.any():
        raise records[0].error(f"no row has an output of {', '.join(bundle.names)}")
    predictions = [p async for p in in_order(service.predict_record(r, policy) for r in records)]
    quality = task.quality(np.stack([p.decision.belief for p in predictions]), rows.examples.truth)
    score = Score.of_rows(
        np.where([p.answered for p in predictions], quality, task.worst),
        np.array([p.cost for p in predictions]),
        [len(p.request.attempts) for p in predictions],
    )
    rates = np.array([point.rate for point in offer.curve.points])
    points = curve_of(rates, replay(bundle.folds.pooled, rows, rates)).points
    given = policy.model_dump(exclude_defaults=True)
    name = ", ".join(k if v is True else f"{k} {v:g}" for k, v in given.items()) or "default policy"
    return _evaluation(bundle, rows, points, name, score)


def _evaluation(
    bundle: Bundle, rows: Priced, points: Sequence[Point], policy_name: str, policy: Score
) -> Evaluation:
    task, examples = bundle.task, rows.examples
    experts = {}
    for k, asked in enumerate(examples.asked.T):
        if asked.any():
            quality = task.quality(task.alone(examples.evidence, k), examples.truth)
            experts[bundle.names[k]] = Score.of_rows(quality[asked], rows.charge[asked, k], 1)
    best = max((e for e in bundle.experts if e.name in experts), key=lambda expert: expert.merit)
    return Evaluation(
        rows=len(rows),
        metric="accuracy",
        experts=experts,
        best_expert=best.name,
        vote=_vote(task, rows),
        all=Score.of_point(points[-1]),
        policy=policy,
        policy_name=policy_name,
        curve=[Score.of_point(point) for point in points],
    )


def _vote(task: Task, rows: Priced) -> Score:
    examples = rows.examples
    parts = map(examples.take, chunks(len(rows), examples.evidence.numbers_per_row))
    quality = [task.quality(Vote().scores(task, part.evidence), part.truth) for part in parts]
    cost = (rows.charge * examples.asked).sum(1)
    return Score.of_rows(np.concatenate(quality), cost, examples.asked.sum(1))
