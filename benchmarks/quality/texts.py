"""What is learnt from the texts: the student, and routing by the prompt, beside their rivals."""

import json
import os
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
import yaml

from benchmarks.quality.catalogue import OVERSPEND
from benchmarks.quality.contest.intervals import Bootstrap, Result
from benchmarks.quality.contest.units import UNITS
from benchmarks.quality.targets import mean_cost, verdict
from benchmarks.quality.unlabelled import without_labels
from benchmarks.sets import BUNDLES, FOE, SCRATCH, measured, records, table
from experts.local.sentences import load_sentence_encoder
from foe_service.bundle.dataset import queries_in
from foe_service.bundle.folder import load_bundle
from foe_service.core.aio import run_alone
from foe_service.core.files import write_json_lines
from foe_service.core.policy import Policy
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.evaluate import evaluate
from foe_service.evaluation.runs import EvaluationRun
from frugal.curve import aims

PERCENT = UNITS["accuracy"]
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
TRACER_TARGETS, TOLERANCES = (0.95, 0.9), (0.05, 0.1)
PUBLISHED_APGR = {"routellm-mmlu": 0.603, "routellm-gsm8k": 0.622}


@dataclass
class Variant:
    """A set under some settings, with the accuracy that it should reach at each budget."""

    title: str
    folder: Path
    floors: dict[float, float]
    goals: dict[float, float] = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    flags: tuple = ()
    source: Path | None = None  # to train on, if not the set itself

    @cached_property
    def route(self) -> TrainedRoute:
        source, bundle = self.source or self.folder, BUNDLES / self.title.replace(" ", "-")
        config = yaml.safe_load((source / "foe.yaml").read_text()) | self.settings
        (path := Path(SCRATCH.name, f"{bundle.name}.yaml")).write_text(json.dumps(config))
        if not bundle.exists():
            measured(
                [FOE, "train", source / "train.jsonl.gz", "-c", path, "-o", bundle, *self.flags]
            )
        return TrainedRoute(load_bundle(bundle), start=None)

    def run(self, folder: Path | None = None, **policy: float) -> EvaluationRun:
        rows = records(folder or self.folder, "test")
        return run_alone(evaluate(self.route, rows, Policy.of(**policy)))

    def lines(self) -> list[list[str]]:
        lines = []
        for budget in sorted(self.floors | self.goals):
            run = self.run(budget=budget)
            result, best = (
                _result(run.answers.quality, run.answers.cost),
                run.evaluation.baseline_score,
            )
            wanted = self.floors.get(budget) or self.goals[budget]
            lines.append(
                [
                    self.title,
                    f"{100 * best.quality:.1f} at {best.cost:.3g}",
                    f"{budget:g}",
                    f"{'floor' if budget in self.floors else 'goal'} {wanted}",
                    PERCENT.with_margin(result.quality),
                    mean_cost(result),
                    verdict(result, wanted / PERCENT.scale, budget * (1 + OVERSPEND)),
                ]
            )
        return lines


def run(data: Path) -> str:
    banking, encoder = data / "banking", {"encoder": ENCODER}
    blind = without_labels(banking, "gpt-4", Path(SCRATCH.name, "banking-unlabelled"))
    examples = "--examples", banking / "examples.jsonl.gz"
    variants = [
        Variant(
            "banking with encoder and examples", banking, {0.1: 92.0}, {0.5: 94}, encoder, examples
        ),
        words := Variant("banking", banking, {0.5: 86.3, 2: 87.5}),
        Variant("banking with encoder", banking, {0.1: 88.0, 2: 89.3}, {0.5: 91}, encoder),
        unlabelled := Variant(
            "banking with encoder and no labels", banking, {1: 82.0}, {}, encoder, source=blind
        ),
        Variant("routellm-mmlu", data / "routellm-mmlu", {0.25: 72.8, 0.5: 76.2}),
        Variant("routellm-gsm8k", data / "routellm-gsm8k", {0.25: 72.5, 0.5: 79.0}),
        Variant("bfcl", data / "bfcl", {0.0003: 88.0}),
    ]
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(Variant.route.func, variants))
    header = ["Set", "Best single expert", "Budget", "Target", "Quality", "Mean cost", "Verdict"]
    routers = [_apgr_line(variant) for variant in variants if variant.title in PUBLISHED_APGR]
    return "\n\n".join(
        [
            table(header, [line for variant in variants for line in variant.lines()]),
            f"On words, the student takes {_microseconds(words):.0f} µs for a text of `banking`.",
            table(["Set", "Our APGR", "RouteLLM's best"], routers),
            table(
                ["Method", "Asked for", "Agreement", "Mean cost"], _beside_tracer(unlabelled, blind)
            ),
        ]
    )


def _result(quality: np.ndarray, cost: np.ndarray) -> Result:
    mean = Bootstrap([str(row) for row in range(len(quality))]).mean
    return Result(mean(quality), mean(cost))


def _microseconds(variant: Variant) -> float:
    queries, started = list(queries_in(records(variant.folder, "test"))), time.process_time()
    for query in queries:
        variant.route.bundle.student([query])
    return 1e6 * (time.process_time() - started) / len(queries)


def _apgr_line(variant: Variant) -> list[str]:
    """The area under the share of the gap that is recovered, over the share of GPT-4's calls."""
    run = variant.run()
    weak, strong = (run.evaluation.experts[name].quality for name in ("mixtral", "gpt-4"))
    outcomes = run.folds.replay(run.rows, aims(run.curve.frontier))
    shares = (outcomes.turns[:, :, run.bundle.columns.index("gpt-4")] > 0).mean(1)
    points = sorted([(0, weak), *zip(shares, outcomes.quality.mean(1), strict=True), (1, strong)])
    calls, quality = np.array(points).T
    apgr = np.trapezoid((quality - weak) / (strong - weak), calls)
    return [variant.title, f"{apgr:.3f}", f"{PUBLISHED_APGR[variant.title]:.3f}"]


def _beside_tracer(variant: Variant, blind: Path) -> list[list[str]]:
    """Both learn GPT-4's answers to the same rows, from the same vectors."""
    folder, embed = Path(SCRATCH.name, "tracer"), load_sentence_encoder(ENCODER, Path())
    folder.mkdir(exist_ok=True)
    train, test = (records(blind, split) for split in ("train", "test"))
    traces = ({"input": row.input, "teacher": row.outputs["gpt-4"].label} for row in train)
    write_json_lines(folder / "traces.jsonl", traces)
    for name, rows in ("train", train), ("test", test):
        np.save(folder / name, embed([row.input for row in rows]))
    script = Path(__file__).with_name("tracer_run.py")
    command = [os.environ["TRACER_PYTHON"], script, folder, *map(str, TRACER_TARGETS)]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    price, results = variant.route.config.experts["gpt-4"].cost.per_call, {}
    for target, labels in zip(TRACER_TARGETS, map(json.loads, printed), strict=True):
        pairs = zip(labels, test, strict=True)
        agrees = np.array([label in (None, row.outputs["gpt-4"].label) for label, row in pairs])
        cost = price * np.array([label is None for label in labels])
        results["TRACER 0.3.3", f"{target:.0%} agreement"] = _result(1.0 * agrees, cost)
    for tolerance in TOLERANCES:
        answers = variant.run(blind, tolerance=tolerance).answers
        results["foe-service", f"`tolerance` {tolerance}"] = _result(answers.quality, answers.cost)
    return [[*key, PERCENT.with_margin(r.quality), mean_cost(r)] for key, r in results.items()]
