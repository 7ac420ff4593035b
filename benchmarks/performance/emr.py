"""Eight fine-tunes served from one EMR pack, beside the eight themselves, in one run.

Eight fine-tunes of `sentence-transformers/all-MiniLM-L6-v2` are served in two ways: as separate
copies, and from one EMR pack. Each way has a process of its own, with the same default settings, in
float32.

- Each expert is fine-tuned for one epoch on 400 rows from one domain of `DATA/sentiment`. There are
  five domains, so three of them have two experts, which share no row. The fine-tunes are kept in
  `~/.cache/foe-benchmarks`.
- Each expert answers up to 200 test sentences of its own domain in batches. It then answers 20 of
  them one at a time, with the experts taking turns.
- Memory is the growth of the resident set, as Linux counts it, from after the imports to after the
  last answer. Besides weights, it includes each expert's tokenizer and working memory. A copy also
  holds its linear layers a second time, in a faster layout. That is why the copies take more memory
  than their files.
"""

import asyncio
import json
import random
import re
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
import yaml

from benchmarks.sets import FOE, SCRATCH, table
from examples.sentiment.finetune import finetune, read_domains
from experts.local.merge_files import weight_files
from foe_service.config.loader import load_config
from foe_service.pool.pool import start_pool

BASE = "sentence-transformers/all-MiniLM-L6-v2"
LABELS = ["negative", "neutral", "positive"]
EXPERTS = 8
TRAINING_ROWS = 400
TEST_ROWS = 200
TIMED_ROWS = 20
CACHE = Path.home() / ".cache" / "foe-benchmarks" / "emr"

Questions = dict[str, list[dict]]  # by expert


class Served(NamedTuple):
    """The measurements of one way to host the experts."""

    files_mb: float
    resident_mb: float
    private_mb: float  # the part that is not mapped from files
    alone_ms: float
    texts_a_second: float
    labels: list[str]


def run(data: Path) -> str:
    folders, questions = _finetunes(data / "sentiment")
    return compare(folders, questions)


def compare(folders: list[Path], questions: Questions) -> str:
    recipe, pack = Path(SCRATCH.name, "emr.yaml"), Path(SCRATCH.name, "pack")
    models = [{"model": str(folder)} for folder in folders]
    recipe.write_text(json.dumps({"merge_method": "emr", "base_model": BASE, "models": models}))
    subprocess.run([FOE, "merge", recipe, "-o", pack], check=True, stdout=sys.stderr)
    copies = _in_new_process(folders, questions)
    packed = _in_new_process([pack / folder.name for folder in folders], questions)
    targets = [row["target"] for rows in questions.values() for row in rows]
    measures = {
        "Weight files, MB": (copies.files_mb, packed.files_mb),
        "Resident memory above the imports, MB": (copies.resident_mb, packed.resident_mb),
        "Of that, not mapped from files, MB": (copies.private_mb, packed.private_mb),
        "One text, median ms": (copies.alone_ms, packed.alone_ms),
        "Texts a second, in batches": (copies.texts_a_second, packed.texts_a_second),
        "Accuracy, %": tuple(_percent_equal(each.labels, targets) for each in (copies, packed)),
    }
    rows = [[name, f"{a:,.1f}", f"{b:,.1f}", f"{b / a:.2f}"] for name, (a, b) in measures.items()]
    return "\n\n".join(
        [
            f"{len(folders)} experts and {len(targets):,} sentences, "
            f"on {torch.get_num_threads()} CPU threads:",
            table(["", "Copies", "EMR", "Ratio"], rows),
            f"The two give the same label to {_percent_equal(copies.labels, packed.labels):.1f}%.",
        ]
    )


def _percent_equal(said: list[str], labels: list[str]) -> float:
    return 100 * statistics.fmean(a == b for a, b in zip(said, labels, strict=True))


def _finetunes(data: Path) -> tuple[list[Path], Questions]:
    """The domains take turns, largest first, and no two experts share a row."""
    train, test = read_domains(data / "train.jsonl.gz"), read_domains(data / "test.jsonl.gz")
    for rows in [*train.values(), *test.values()]:
        random.Random(0).shuffle(rows)
    domains = sorted(train, key=lambda domain: -len(train[domain]))
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folders, questions = [], {}
    for i, domain in enumerate(islice(cycle(domains), EXPERTS)):
        turn = i // len(domains)
        folder = CACHE / f"{TRAINING_ROWS}-rows" / f"{domain}{turn + 1}"
        if not folder.is_dir():
            print(f"Fine-tuning {folder}", file=sys.stderr)
            transformers.set_seed(i)
            rows = train[domain][turn * TRAINING_ROWS :][:TRAINING_ROWS]
            finetune(BASE, rows, LABELS, 1, draft := folder.with_name("draft"))
            draft.rename(folder)
        folders.append(folder)
        questions[folder.name] = test[domain][turn * TEST_ROWS :][:TEST_ROWS]
    return folders, questions


def _in_new_process(folders: list[Path], questions: Questions) -> Served:
    settings = {"kind": "transformers", "device": "cpu"}
    experts = {folder.name: settings | {"model": str(folder)} for folder in folders}
    config = Path(SCRATCH.name, "emr-foe.yaml")
    config.write_text(yaml.safe_dump({"task": "classify", "labels": LABELS, "experts": experts}))
    with ProcessPoolExecutor(1, get_context("spawn")) as process:
        return process.submit(_serve, config, questions).result()


def _serve(path: Path, questions: Questions) -> Served:
    import experts.transformer  # noqa: F401
    import transformers.models.auto.modeling_auto
    import transformers.models.auto.tokenization_auto
    import transformers.models.bert.modeling_bert  # noqa: F401

    config, before = load_config(path), _memory_mb()
    pool = start_pool(config, list(questions))
    alone_ms, labels, batched_s = [], [], 0.0

    async def ask() -> None:
        nonlocal batched_s
        for name, rows in questions.items():
            texts, started = [row["input"] for row in rows], time.perf_counter()
            labels.extend(max(it.probs, key=it.probs.get) for it in await pool[name].ask(texts))
            batched_s += time.perf_counter() - started
        for i in range(TIMED_ROWS):  # the experts take turns, so none keeps the CPU's cache warm
            for name, rows in questions.items():
                started = time.perf_counter()
                await pool[name].ask([rows[i]["input"]])
                alone_ms.append(1000 * (time.perf_counter() - started))

    asyncio.run(ask())
    resident, private = (now - then for now, then in zip(_memory_mb(), before, strict=True))
    files = set().union(
        *(weight_files(spec.model, path.parent) for spec in config.experts.values())
    )
    files_mb = sum(file.stat().st_size for file in files) / 1e6
    rate = len(labels) / batched_s
    return Served(files_mb, resident, private, statistics.median(alone_ms), rate, labels)


def _memory_mb() -> list[float]:
    status = Path("/proc/self/status").read_text()
    return [int(kb) * 1024 / 1e6 for kb in re.findall(r"(?:VmRSS|RssAnon):\s+(\d+)", status)]
