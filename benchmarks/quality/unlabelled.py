"""How right is a bundle that saw no label, and learnt only to agree with the reference?"""

import asyncio
from pathlib import Path

import yaml

from benchmarks.quality.catalogue import OVERSPEND, UNLABELLED, Unlabelled
from benchmarks.quality.contest.intervals import Bootstrap, Result
from benchmarks.quality.contest.units import UNITS
from benchmarks.quality.targets import MET, mean_cost, verdict
from benchmarks.sets import SCRATCH, records, table, train
from foe_service.bundle.bundle import Bundle
from foe_service.core.files import read_json_lines, write_json_lines
from foe_service.core.policy import Policy
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.evaluate import evaluate

PERCENT = UNITS["accuracy"]
HEADER = ["Set", "Reference", "Its accuracy", "Budget", "Floor"]
HEADER += ["Accuracy", "Agreement", "Mean cost", "Verdict"]


def run(data: Path) -> str:
    lines = [_line(data / name, entry) for name, entry in UNLABELLED.items()]
    met = sum(line[-1] == MET for line in lines)
    return f"{met} of {len(lines)} floors are met.\n\n{table(HEADER, lines)}"


def without_labels(folder: Path, reference: str, copy: Path) -> Path:
    """A copy of the set that names the reference, and has no target and no score."""

    def stripped(row: dict) -> dict:
        for output in filter(None, row["outputs"].values()):
            output.pop("score", None)
        return {key: value for key, value in row.items() if key != "target"}

    copy.mkdir(exist_ok=True)
    config = yaml.safe_load((folder / "foe.yaml").read_text()) | {"reference": reference}
    (copy / "foe.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    for name in ("train.jsonl.gz", "test.jsonl.gz"):
        write_json_lines(copy / name, (stripped(row) for _, row in read_json_lines(folder / name)))
    return copy


def _line(folder: Path, entry: Unlabelled) -> list[str]:
    blind = without_labels(folder, entry.reference, Path(SCRATCH.name, f"{folder.name}-unlabelled"))
    bundle = train(blind).bundle
    accuracy, reference = _on_test(bundle, folder, entry)
    agreement, _ = _on_test(bundle, blind, entry)
    cost_limit = entry.budget * (1 + OVERSPEND)
    return [
        folder.name,
        entry.reference,
        PERCENT.at_cost(reference),
        f"{entry.budget:g}",
        f"{entry.floor:.1f}",
        PERCENT.with_margin(accuracy.quality),
        PERCENT.with_margin(agreement.quality),
        mean_cost(accuracy),
        verdict(accuracy, entry.floor / PERCENT.scale, cost_limit),
    ]


def _on_test(bundle: Bundle, folder: Path, entry: Unlabelled) -> tuple[Result, Result]:
    """The bundle and the reference alone, as `foe eval` judges them: by the labels, if any."""
    engine, policy = Engine(TrainedRoute(bundle)), Policy.of(budget=entry.budget)
    ran = asyncio.run(evaluate(engine.route, records(folder, "test"), policy))
    examples, column = ran.rows.examples, bundle.columns.index(entry.reference)
    alone = bundle.task.quality(bundle.task.alone(examples.evidence, column), examples.truth)
    mean = Bootstrap([str(row) for row in range(len(examples))]).mean
    return (
        Result(mean(ran.answers.quality), mean(ran.answers.cost)),
        Result(mean(alone), mean(ran.rows.charge[:, column])),
    )
