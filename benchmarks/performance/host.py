"""The CPU time that a worker's host spends on each text, beside that of `transformers.pipeline`.

The model is so thin that its arithmetic is nearly free, as it is on a GPU. In bfloat16 it takes the
GPU's path through the code. Each contender warms up on other sentences, since torch compiles a
kernel for each new shape. None meets a timed sentence twice, which would flatter the word cache.
The machine's speed drifts, so they take turns, and all of it is tried again with new workers.
"""

import json
import random
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
import torch
import transformers
import uvloop

import foe_service
from benchmarks.performance.servers import Server, serving
from benchmarks.performance.turns import Timed
from benchmarks.performance.workers import MODEL, sentences
from benchmarks.sets import FOE, SCRATCH, table

TRIALS, ROUNDS, WARM_UP_ROUNDS = 4, 5, 3
TEXTS_A_ROUND, IN_FLIGHT = 2048, 200
BATCH_SIZES = (32, 64, 128, 256)
LABELS = ["NEGATIVE", "POSITIVE"]
SETTINGS = "precision: bfloat16, batch_size: 256, max_batch_tokens: 16384, device: cpu"
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # idle threads spin, which would count as work


def run(data: Path) -> str:
    """Keep every process on one core. A busy hyperthread beside the worker would slow it alone."""
    this = psutil.Process()
    cores = this.cpu_affinity()
    this.cpu_affinity(cores[:1])
    try:
        trials = [_trial(data) for _ in range(TRIALS)]
    finally:
        this.cpu_affinity(cores)
    timed = {name: Timed([trial[name] for trial in trials]) for name in trials[0]}
    plain = [name for name in timed if "pipeline" in name]
    best = min(plain, key=lambda name: sum(timed[name].seconds))
    texts = TRIALS * ROUNDS * TEXTS_A_ROUND
    lines = [
        [name, f"{1e6 * sum(each.seconds) / texts:.0f}", *each.against(timed[best], ".2f")]
        for name, each in timed.items()
        if name == best or name not in plain
    ]
    return table(["Server", "µs of CPU a text", "Speed", "By trial"], lines)


def _trial(data: Path) -> dict[str, float]:
    """Return each contender's seconds of CPU time."""
    torch.set_num_threads(1)
    folder = Path(SCRATCH.name, "host")
    _save_thin_model(folder / "model")
    pipeline = transformers.pipeline(
        "text-classification", str(folder / "model"), device="cpu", dtype=torch.bfloat16
    )
    with ExitStack() as stack:
        command = [FOE, "worker", "--expert", "it", "-c", _config(folder, None)]
        for_collect = stack.enter_context(serving(command, ONE_THREAD))
        for_gateway = stack.enter_context(serving(command, ONE_THREAD))
        config = _config(folder, for_gateway)
        with for_gateway.awake():
            gateway = stack.enter_context(serving([FOE, "serve", _bundle(config), "-c", config]))
        plain = {
            f"`transformers.pipeline`, batches of {n}": partial(_in_pipeline, pipeline, n)
            for n in BATCH_SIZES
        }
        ours = {
            "`foe worker`, under `foe collect`": partial(
                _in_worker, for_collect, partial(_collect, _config(folder, for_collect))
            ),
            f"`foe worker`, behind a gateway with {IN_FLIGHT} requests in flight": partial(
                _in_worker, for_gateway, partial(_predict, gateway)
            ),
        }
        return _cpu_seconds(plain | ours, data)


def _cpu_seconds(
    contenders: Mapping[str, Callable[[Sequence[str]], float]], data: Path
) -> dict[str, float]:
    rng = random.Random(0)
    for _ in range(WARM_UP_ROUNDS):
        texts = rng.sample(sentences(data), TEXTS_A_ROUND)
        for contender in contenders.values():
            contender(texts)
    timed = rng.sample(sentences(data, "train"), ROUNDS * TEXTS_A_ROUND)
    seconds = dict.fromkeys(contenders, 0.0)
    for turn in range(ROUNDS):
        for name, contender in contenders.items():
            seconds[name] += contender(timed[turn::ROUNDS])
    return seconds


def _save_thin_model(folder: Path) -> None:
    config = transformers.AutoConfig.from_pretrained(MODEL, dim=8, hidden_dim=8, n_heads=1)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder)


def _config(folder: Path, worker: Server | None) -> Path:
    at = f", worker: 'http://127.0.0.1:{worker.port}'" if worker else ""
    path = folder / (f"via-{worker.port}.yaml" if worker else "worker.yaml")
    expert = f"{{kind: transformers, model: ./model, {SETTINGS}{at}}}"
    path.write_text(
        f"task: classify\nlabels: {LABELS}\nread_input: false\nexperts:\n  it: {expert}"
    )
    return path


def _bundle(config: Path) -> Path:
    rows = [{"target": each, "outputs": {"it": {"label": each}}} for each in LABELS * 20]
    foe_service.train(rows, bundle := config.with_suffix(""), config, fuser="single")
    return bundle


def _in_pipeline(pipeline: Callable, size: int, texts: Sequence[str]) -> float:
    started = time.process_time()
    pipeline(texts, batch_size=size)
    return time.process_time() - started


def _in_worker(
    worker: Server, send: Callable[[Sequence[str]], None], texts: Sequence[str]
) -> float:
    process = psutil.Process(worker.group)
    with worker.awake():
        started = sum(process.cpu_times()[:2])
        send(texts)
        return sum(process.cpu_times()[:2]) - started


def _collect(config: Path, texts: Sequence[str]) -> None:
    examples, records = config.with_name("examples.jsonl"), config.with_name("records.jsonl")
    rows = ({"id": number, "input": text} for number, text in enumerate(texts))
    examples.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    records.unlink(missing_ok=True)
    command = [FOE, "collect", examples, "-c", config, "-o", records]
    subprocess.run(command, check=True, capture_output=True)


def _predict(gateway: Server, texts: Sequence[str]) -> None:
    uvloop.run(gateway.post("/v1/predict", [{"input": text} for text in texts], None, IN_FLIGHT))
