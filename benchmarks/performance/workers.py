"""Texts a second from `foe worker`, beside `transformers.pipeline` and LitServe, in one run.

- The machine's speed drifts. So the contenders take turns at the same 512 sentences (8,192 on a
  GPU), for three rounds. A server is suspended when it is not its turn. "By round" is the range of
  the ratio over those rounds.
- `transformers.pipeline` gets a round's sentences as one list, with no HTTP. Six batch sizes are
  tried on a sample, and the best two on all sentences. The better of those is shown. The last row
  sorts the list by length first, as a batch job could.
- `foe worker` is asked through the gateway's client, which joins calls, with 64 texts in flight, or
  1,024 on a GPU. Its row for one text in each call, and LitServe, have 64 connections. The load
  generator is on the same cores.
- `foe worker` has its default settings, except for `precision`.
- LitServe runs the pipeline in one process. Its batch size is the sample's best, or 2 if that is
  larger.
- "Same labels" is the share of labels that equal the pipeline's.
"""

import gzip
import json
import statistics
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import torch
import transformers
import uvloop

from benchmarks.performance.servers import CONNECTIONS, Jobs, Server, concurrently, serving
from benchmarks.performance.turns import Contender, Timed, in_turns
from benchmarks.sets import FOE, SCRATCH, table
from experts.core.types import Output
from foe_service.config.loader import Config, load_config
from foe_service.pool.pool import start_replicas

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
GPU = torch.cuda.is_available()
ROUNDS = 3
IN_FLIGHT = 1024 if GPU else CONNECTIONS  # texts, through the gateway's client
TEXTS_A_ROUND = 8 * IN_FLIGHT  # or starting and draining would count for much
BATCH_SIZES = (1, 8, 32, 64, 128, 256) if GPU else (1, 2, 4, 8, 16, 32)
SORTED_BATCH = 128 if GPU else 16
PRECISIONS = ("float32", "bfloat16", "float16") if GPU else ("float32", "int8")
CALLS_A_ROUND = 3200
INSTANT = "async def predict(inputs):\n    return [{'label': 'POSITIVE'} for _ in inputs]\n"


def sentences(data: Path, split: str = "test") -> list[str]:
    with gzip.open(data / "sentiment" / f"{split}.jsonl.gz") as file:
        return [json.loads(line)["input"] for line in file]


def run(data: Path) -> str:
    texts = list(islice(cycle(sentences(data)), ROUNDS * TEXTS_A_ROUND))
    timed = _servers(texts)
    base = next(iter(timed.values()))
    servers = [
        [name, f"{each.rate:,.1f}", *each.against(base, ".2f"), f"{_share_equal(each, base):.1%}"]
        for name, each in timed.items()
    ]
    timed = _clients()
    raw = next(iter(timed.values()))
    clients = [[name, f"{t.rate:,.0f}", *t.against(raw, ".0%")] for name, t in timed.items()]
    device = torch.cuda.get_device_name() if GPU else f"{torch.get_num_threads()} CPU threads"
    return "\n\n".join(
        [
            f"{len(texts):,} sentences, on {device}:",
            table(["Server", "Texts a second", "Ratio", "By round", "Same labels"], servers),
            f"An instant expert on a worker, with {CONNECTIONS} calls in flight:",
            table(["Client", "Calls a second", "Share", "By round"], clients),
        ]
    )


def _share_equal(one: Timed, other: Timed) -> float:
    return statistics.fmean(a == b for a, b in zip(one.answers, other.answers, strict=True))


def _servers(texts: list[str]) -> dict[str, Timed]:
    """The pipeline first. It runs at its two best batch sizes, and the slower is left out."""
    pipeline = transformers.pipeline("text-classification", MODEL, device="cuda" if GPU else "cpu")
    sizes = {size: partial(_pipeline_labels, pipeline, size) for size in BATCH_SIZES}
    tried = in_turns(sizes, texts[: 6 * max(sizes)], max(sizes))
    best, second, *_ = sorted(sizes, key=lambda size: -tried[size].rate)
    plain = {f"`transformers.pipeline`, batches of {size}": sizes[size] for size in (second, best)}
    others: dict[str, Contender] = {}
    with ExitStack() as stack:
        for precision in PRECISIONS:
            settings = f"kind: transformers, model: {MODEL}, precision: {precision}"
            worker = stack.enter_context(_worker(settings))
            remote = _remote(settings, worker)
            others[f"`foe worker`, {precision}"] = partial(_gateway_labels, worker, remote)
            if precision == PRECISIONS[0]:
                name = f"`foe worker`, {precision}, one text in each call"
                others[name] = partial(_worker_labels, worker)
        size = max(best, 2)
        command = [sys.executable, "-m", "benchmarks.performance.litserver", MODEL, str(size)]
        litserve = stack.enter_context(serving(command))
        others[f"LitServe, batches of {size}"] = partial(_litserve_labels, litserve)
        name = f"The pipeline on a sorted list, batches of {SORTED_BATCH}"
        others[name] = partial(_sorted_labels, pipeline)
        timed = in_turns(plain | others, texts, TEXTS_A_ROUND)
    del timed[min(plain, key=lambda name: timed[name].rate)]
    return timed


def _pipeline_labels(pipeline: Callable, size: int, texts: Sequence[str]) -> list[str]:
    return [result["label"] for result in pipeline(texts, batch_size=size)]


def _sorted_labels(pipeline: Callable, texts: Sequence[str]) -> list[str]:
    ordered = sorted(texts, key=len)
    labels = dict(zip(ordered, _pipeline_labels(pipeline, SORTED_BATCH, ordered), strict=True))
    return [labels[text] for text in texts]


def _litserve_labels(server: Server, texts: Sequence[str]) -> list[str]:
    return [json.loads(reply)["label"] for reply in _ask(server, texts)]


def _worker_labels(server: Server, texts: Sequence[str]) -> list[str]:
    probs = [json.loads(reply)["results"][0]["output"]["probs"] for reply in _ask(server, texts)]
    return [max(each, key=each.get) for each in probs]


def _ask(server: Server, texts: Sequence[str]) -> list[bytes]:
    return uvloop.run(server.post("/v1/ask", [{"expert": "it", "inputs": [t]} for t in texts]))


def _clients() -> dict[str, Timed]:
    settings = "kind: python, call: 'instant:predict'"
    with _worker(settings) as server:
        remote = _remote(settings, server)
        clients = {
            "Raw sockets": partial(_ask, server),
            "The gateway's client": partial(_ask_as_gateway, server, remote),
        }
        return in_turns(clients, [str(n) for n in range(ROUNDS * CALLS_A_ROUND)], CALLS_A_ROUND)


def _gateway_labels(server: Server, config: Config, texts: Sequence[str]) -> list[str]:
    return [output.answer for output in _ask_as_gateway(server, config, texts, IN_FLIGHT)]


def _remote(settings: str, server: Server) -> Config:
    return load_config(_config(f"{settings}, worker: 'http://127.0.0.1:{server.port}'"))


def _ask_as_gateway(
    server: Server, config: Config, texts: Sequence[str], in_flight: int = CONNECTIONS
) -> list[Output]:
    (client,) = start_replicas(config, "it")

    async def caller(jobs: Jobs, replies: list) -> None:
        for i, text in jobs:
            (replies[i],) = await client.ask([text])
            assert isinstance(replies[i], Output), replies[i]

    with server.awake():
        return uvloop.run(concurrently(caller, texts, in_flight))


def _worker(settings: str) -> AbstractContextManager[Server]:
    return serving([FOE, "worker", "--expert", "it", "-c", _config(settings)])


def _config(settings: str) -> Path:
    path = Path(SCRATCH.name, "foe.yaml")
    path.with_name("instant.py").write_text(INSTANT)
    path.write_text(f"task: classify\nlabels: [NEGATIVE, POSITIVE]\nexperts:\n  it: {{{settings}}}")
    return path
