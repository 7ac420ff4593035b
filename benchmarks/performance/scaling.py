"""How training and requests grow with rows, experts and classes, on generated records.

This shows how time and memory grow with rows, experts and classes. The records are generated, and
requests have a `budget` of 3. With 1,000 classes, every output lists all 1,000 probabilities. These
training times leave out the report.
"""

from pathlib import Path

import numpy as np
import yaml

from benchmarks.performance.speed import time_requests
from benchmarks.sets import SCRATCH, records, table, train
from foe_service.core.files import write_json_lines

# Rows, experts, classes, and how many probabilities an output lists.
CASES = [(10_000, 8, 10, 1), (100_000, 8, 10, 1), (5_000, 100, 10, 1), (5_000, 3, 1000, 1000)]
NEIGHBOURS = ("--fuser", "neighbours")


def run(data: Path) -> str:
    folders = [_generate(*case) for case in CASES]
    runs = [(case, folder, ()) for case, folder in zip(CASES, folders, strict=True)]
    runs += [(case, folder, NEIGHBOURS) for case, folder, _ in runs[:2]]
    lines = []
    for (rows, experts, classes, _), folder, flags in runs:
        trained = train(folder, *flags)
        request_ms, calls = time_requests(trained.bundle, records(folder, "test"), budget=3)
        fuser = f"`{trained.bundle.training['fuser']}`{' (forced)' if flags else ''}"
        sizes = [f"{rows:,}", str(experts), f"{classes:,}", fuser]
        costs = [f"{trained.seconds:.0f}", f"{trained.peak_gb:.2f}", f"{request_ms:.2f}"]
        lines.append([*sizes, *costs, f"{calls:.1f}"])
    header = ["Rows", "Experts", "Classes", "Fuser", "Training s", "Peak GB", "Request ms", "Calls"]
    return table(header, lines)


def _generate(rows: int, experts: int, classes: int, listed: int) -> Path:
    """Each expert is good at about a third of the classes."""
    folder = Path(SCRATCH.name, f"generated-{rows}-{experts}-{classes}")
    folder.mkdir()
    rng = np.random.default_rng(0)
    labels, names = [f"c{i}" for i in range(classes)], [f"e{k}" for k in range(experts)]
    skill = np.where(rng.random((classes, experts)) < 0.35, 2.0, 0.5) + np.log(classes) / 2

    def output(probs):
        if listed == 1:
            return {"label": labels[probs.argmax()], "confidence": probs.max()}
        return {"probs": dict(zip(labels, probs.tolist(), strict=True))}

    def record():
        truth, scores = rng.integers(classes), rng.normal(size=(experts, classes))
        scores[:, truth] += skill[truth] * rng.uniform(0.4, 1.2)
        probs = (np.exp(2 * scores) / np.exp(2 * scores).sum(1, keepdims=True)).round(5)
        return {
            "target": labels[truth],
            "outputs": dict(zip(names, map(output, probs), strict=True)),
        }

    config = {"task": "classify", "labels": labels, "experts": dict.fromkeys(names)}
    (folder / "foe.yaml").write_text(yaml.safe_dump(config))
    write_json_lines(folder / "train.jsonl.gz", (record() for _ in range(rows)))
    write_json_lines(folder / "test.jsonl.gz", (record() for _ in range(300)))
    return folder
