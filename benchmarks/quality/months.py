"""Months of drift, biased feedback and failing experts, with `foe refresh` run every day.

A real gateway serves each day's traffic into a store. The world knows the true answers, so every
refresh and every promise can be checked on thousands of fresh tickets.

A change is what a replacement did to the true accuracy under a policy, in points, on 3,000 fresh
tickets. `tolerance` is left out of that, since it asks to trade quality for money. Promises are
checked likewise, on each day with no spoiled or failing expert.
"""

import asyncio
import logging
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import yaml
from fastapi.testclient import TestClient

import foe_service
from benchmarks.quality import world
from benchmarks.sets import table
from foe_service.bundle.folder import load_bundle
from foe_service.config.loader import load_config
from foe_service.core.policy import Policy
from foe_service.data.records import read_records
from foe_service.data.sources import Source
from foe_service.engine.engine import Engine
from foe_service.engine.files import FileRun
from foe_service.engine.trained import TrainedRoute
from foe_service.monitoring.refresh import Refresh
from foe_service.monitoring.staleness import degraded_in, spells_in
from foe_service.rest.app import create_app
from foe_service.rest.gateway import Gateway
from foe_service.rest.options import GatewayOptions

DAYS, FIRST_ROWS, CHECKED_ROWS = 90, 1500, 3000
POLICIES = {
    "default": {},
    "budget": {"budget": 1},
    "tolerance": {"tolerance": 0.05},
    "min_accuracy": {"min_accuracy": 0.95},
}
REQUESTS, AUDIT = 60, 0.25  # a day, under each policy
CORRECTED = 0.5  # of the wrong answers
LABELLED = 0.5  # of all the answers, at random, where the bundle is trained on labels
OVERSPEND = 1.05


@dataclass
class Outcome:
    """What one run has shown."""

    replaced: int = 0
    changes: list[float] = field(default_factory=list)  # in true accuracy, by refresh and policy
    # Whether each was broken, on each day with no spoiled or failing expert.
    broken: dict[str, list[bool]] = field(default_factory=dict)
    degraded: list[str] = field(default_factory=list)  # by day, with commas between
    first_cost: float = 0.0  # under the default policy
    last_cost: float = 0.0


@dataclass
class Months:
    """One run, in an empty folder."""

    folder: Path
    has_labels: bool
    days: int
    requests: int = REQUESTS

    def __post_init__(self) -> None:
        experts = {
            name: {
                "kind": "python",
                "call": f"{world.__name__}:{name}",
                "cost": {"per_call": price},
            }
            for name, price in world.PRICES.items()
        }
        settings = {"task": "classify", "labels": world.TOPICS, "read_input": False}
        path = self.folder / "foe.yaml"
        path.write_text(yaml.safe_dump(settings | {"reference": "large", "experts": experts}))
        self._config, self._bundle = load_config(path), self.folder / "bundle"
        self._store, self._rng = Source.of(self.folder / "foe.db"), random.Random(0)

    def run(self) -> Outcome:
        random.seed(0)  # the gateway draws its audits from it
        first = _recorded(0, "first", FIRST_ROWS, self.has_labels)
        foe_service.train(first, self._bundle, self._config.path, fuser="agreement")
        outcome = Outcome()
        for time in np.arange(self.days) / self.days:
            self._serve(time)
            before = after = self._true_scores(time)
            if Refresh(self._bundle, self._config, self._store, Source.of(first)).run().replaced:
                after, outcome.replaced = self._true_scores(time), outcome.replaced + 1
                # A `tolerance` asks to give up quality for money, so only its promise is checked.
                compared = POLICIES.keys() - {"tolerance"}
                outcome.changes += [after[name].right - before[name].right for name in compared]
            for name, is_broken in _broken(after).items() if not world.is_upset(time) else ():
                outcome.broken.setdefault(name, []).append(is_broken)
            outcome.degraded.append(",".join(degraded_in(spells_in(self._store))))
            outcome.first_cost = outcome.first_cost or before["default"].cost
            outcome.last_cost = after["default"].cost
        return outcome

    def _serve(self, time: float) -> None:
        paths = {
            "bundle": self._bundle,
            "config": self._config.path,
            "store": str(self._store.path),
        }
        with TestClient(create_app(Gateway.open(GatewayOptions(audit=AUDIT, **paths)))) as client:
            for name, policy in POLICIES.items():
                items = [world.ticket(time, f"{name} {n}") for n in range(self.requests)]
                reply = client.post("/v1/predict/batch", json={"inputs": items} | policy)
                for item, said in zip(items, reply.json()["predictions"], strict=True):
                    self._give_feedback(client, said, world.topic_of(item))

    def _give_feedback(self, client: TestClient, said: dict, topic: str) -> None:
        at_random = self.has_labels and self._rng.random() < LABELLED
        if at_random or (said["output"] != topic and self._rng.random() < CORRECTED):
            body = {"request_id": said["request_id"], "target": topic, "at_random": at_random}
            client.post("/v1/feedback", json=body).raise_for_status()

    def _true_scores(self, time: float) -> dict[str, "Scores"]:
        """Replay fresh tickets under each policy, without the degraded experts."""
        sound = self._config.only(world.PRICES.keys() - degraded_in(spells_in(self._store)))
        engine = Engine(TrainedRoute(load_bundle(self._bundle), sound, start=None))
        rows = list(read_records(Source.of(_recorded(time, "new", CHECKED_ROWS, True)), sound))
        topics = np.array([row.target for row in rows])
        standard = (
            topics if self.has_labels else [world.say("large", r.input)["label"] for r in rows]
        )
        scores = {}
        for name, policy in (POLICIES | {"all": {"all": True}}).items():
            results = asyncio.run(FileRun(engine, rows, Policy.of(**policy)).answer_all())
            said = np.array([result.answer["output"] or "" for result in results])
            kept = (said == standard)[said != ""] if name == "min_accuracy" else said == standard
            cost = np.mean([result.cost for result in results])
            scores[name] = Scores((said == topics).mean(), kept.mean() if len(kept) else 1, cost)
        return scores


@dataclass(frozen=True)
class Scores:
    """One policy's, on fresh tickets."""

    right: float  # the share that is answered, and truly right
    quality: float  # by the bundle's own measure, which its promises are about
    cost: float


def _recorded(time: float, name: str, count: int, has_labels: bool) -> list[dict]:
    return [
        {"input": item, "outputs": {expert: world.say(expert, item) for expert in world.PRICES}}
        | ({"target": world.topic_of(item)} if has_labels else {})
        for item in (world.ticket(time, f"{name} {number}") for number in range(count))
    ]


def _broken(scores: dict[str, Scores]) -> dict[str, bool]:
    limits = {name: policy[name] for name, policy in POLICIES.items() if policy}
    return {
        "budget": scores["budget"].cost > OVERSPEND * limits["budget"],
        "tolerance": scores["tolerance"].quality < scores["all"].quality - limits["tolerance"],
        "min_accuracy": scores["min_accuracy"].quality < limits["min_accuracy"],
    }


def _line(has_labels: bool) -> list[str]:
    logging.disable(logging.WARNING)
    with TemporaryDirectory() as folder:
        outcome = Months(Path(folder), has_labels, DAYS).run()
    changes = [f"{100 * pick(outcome.changes, default=0):+.1f}" for pick in (min, max)]
    broken = [f"{sum(days)} of {len(days)}" for days in outcome.broken.values()]
    degraded = sum("small" in names for names in outcome.degraded)
    others = sum(names not in ("", "small") for names in outcome.degraded)
    costs = f"{outcome.first_cost:.2f}, {outcome.last_cost:.2f}"
    truth = "Labels" if has_labels else "The reference"
    return [truth, str(outcome.replaced), *changes, *broken, f"{degraded}, {others}", costs]


def run(data: Path) -> str:
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        lines = list(pool.map(_line, [False, True]))
    header = ["Trained on", "Replaced", "Worst change", "Best change"]
    header += [f"`{name}` broken" for name, policy in POLICIES.items() if policy]
    return table([*header, "Days degraded: `small`, another", "Cost: first day, last"], lines)
