"""What the store costs a gateway, and what it takes to read a large one.

These tables measure what the store costs a gateway, and what it takes to read a large one. This
part needs PostgreSQL's programs, the `dev` extra, and about 3 GB of temporary space.

- The aim is that a store costs under 20% of the throughput. The experts are instant, so the
  gateway's own work is all that is timed. Nothing is audited.
- The gateways take turns, as turns.py describes. A turn has 6,400 requests, and lasts until all are
  written. That last wait counts as the store's cost, so shorter turns show a higher one.
- Both databases flush to disk, and PostgreSQL shares the cores with the gateway and the load.
- Every gateway demands a named key. Where the key has a limit, a call waits until its reservation
  is committed.
- The month of traffic is written straight into the tables. It has four keys and inputs of 200
  bytes, and a tenth of it is audited.
- The aim is that `foe spend` and `/v1/days` take about a second. Each figure is the median of five.
  A command's time includes starting Python, with its bytecode cached.
- `foe export` writes every request. Training reads only the audited ones, and at most the newest
  50,000. Its columns cover reading them, and not fitting.
"""

import json
import re
import statistics
import sys
import time
import timeit
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import httpx
import uvloop

from benchmarks.performance.databases import DATABASES, NewStore
from benchmarks.performance.month import fill
from benchmarks.performance.servers import CONNECTIONS, Server, serving
from benchmarks.performance.turns import in_turns
from benchmarks.recorded import live_config
from benchmarks.sets import FOE, bundle_folder, measured, records, table
from foe_service.config.loader import load_config
from foe_service.core.files import read_json_lines

REQUESTS_A_ROUND, ROUNDS = 6400, 8
REPEATS = 5
SIZES = (10_000, 1_000_000)
KEY = "for-the-benchmark"
NEVER_REACHED = 1e12
# What `foe train` does before it fits anything.
READ_ROWS = """
import sys
from pathlib import Path
from foe_service.bundle.dataset import read_collected
from foe_service.config.loader import load_config
from foe_service.data.sources import Source
print(len(read_collected(Source.of(sys.argv[1]), load_config(Path(sys.argv[2])))))
"""
SERVING = ["Store", "Requests a second", "Share", "By round", "CPU µs a request", "Share by CPU"]
READING = ["Store", "Requests", "`foe spend` s", "Its CPU s", "`/v1/days` s", "Export CPU s"]
READING += ["Export MB", "Training rows", "Reading them, CPU s", "Reading them, MB"]


def run(data: Path) -> str:
    faces = data / "faces"
    with ExitStack() as stack:
        databases = {name: stack.enter_context(start()) for name, start in DATABASES.items()}
        throughputs = _throughputs(faces, databases)
        reading = [
            [name, f"{size:,}", *_reading(faces, new_store(), size)]
            for name, new_store in databases.items()
            for size in SIZES
        ]
    return "\n\n".join(
        [
            f"Instant experts on `faces` at `budget` 10, over {CONNECTIONS} connections:",
            table(SERVING, throughputs),
            "Reading a month of traffic, in seconds and in peak memory:",
            table(READING, reading),
        ]
    )


def _throughputs(folder: Path, databases: Mapping[str, NewStore]) -> list[list[str]]:
    free, limited = _with_key(folder, None), _with_key(folder, NEVER_REACHED)
    flags = {"None": [free]}
    for suffix, config in ("", free), (", and a key with a limit", limited):
        flags |= {name + suffix: [config, "--store", new()] for name, new in databases.items()}
    serve, rows = [FOE, "serve", bundle_folder(folder), "-c"], len(records(folder, "test"))
    bodies = [{"input": str(n % rows), "budget": 10} for n in range(ROUNDS * REQUESTS_A_ROUND)]
    with ExitStack() as stack:
        servers = {
            name: stack.enter_context(serving([*serve, *own], {"OWN_KEY": KEY}))
            for name, own in flags.items()
        }
        idle_s = {name: _cpu_s(server) for name, server in servers.items()}
        posts = {name: partial(_post, server) for name, server in servers.items()}
        timed = in_turns(posts, bodies, REQUESTS_A_ROUND)
        cpu_s = {name: _cpu_s(server) - idle_s[name] for name, server in servers.items()}
    return [
        [
            *(name, f"{own.rate:,.0f}", *own.against(timed["None"], ".0%")),
            *(f"{cpu_s[name] / len(bodies) * 1e6:.0f}", f"{cpu_s['None'] / cpu_s[name]:.0%}"),
        ]
        for name, own in timed.items()
    ]


def _cpu_s(server: Server) -> float:
    with server.awake(), _client(server) as client:
        (used,) = re.findall(r"^process_cpu_seconds_total (.*)", _get(client, "/metrics"), re.M)
    return float(used)


def _with_key(folder: Path, limit: float | None) -> Path:
    config = live_config(folder).path
    keyed = config.with_name("limited.yaml" if limit else "unlimited.yaml")
    own = f", limit: {limit:.0f}" if limit else ""
    keyed.write_text(f"{config.read_text()}keys:\n  own: {{key_env: OWN_KEY{own}}}\n")
    return keyed


def _post(server: Server, bodies: Sequence[dict]) -> list[bytes]:
    """A turn lasts until all is written, so that no work is put off until the clock has stopped."""
    replies = uvloop.run(server.post("/v1/predict", bodies, KEY))
    with server.awake(), _client(server) as client:
        while re.search(r"^foe_store_waiting\S* [1-9]", page := _get(client, "/metrics"), re.M):
            if re.search(r"^foe_store_(up\S* 0|lost\S* [1-9])", page, re.M):
                raise RuntimeError("the store has failed, so its cost cannot be measured")
            time.sleep(0.01)
    return replies


def _reading(folder: Path, store: str, size: int) -> list[str]:
    print(f"Filling a store with {size:,} requests", file=sys.stderr)
    config = load_config(folder / "foe.yaml")
    outputs = [row["outputs"] for _, row in read_json_lines(folder / "test.jsonl.gz")]
    fill(store, size, outputs, {name: spec.cost.per_call for name, spec in config.experts.items()})

    spends = [measured([FOE, "spend", "--store", store, "--json"]) for _ in range(REPEATS)]
    assert json.loads(spends[0].output)["requests"] == size
    serve = [FOE, "serve", bundle_folder(folder), "-c", config.path, "--store", store]
    with serving(serve, {"FOE_API_KEY": KEY}) as server, server.awake(), _client(server) as client:
        days_s = timeit.repeat(partial(_get, client, "/v1/days"), number=1, repeat=REPEATS)
    with TemporaryDirectory() as scratch:
        export = measured([FOE, "export", store, "-o", Path(scratch, "records.jsonl")])
    read = measured([sys.executable, "-c", READ_ROWS, store, config.path])
    return [
        f"{statistics.median(spend.seconds for spend in spends):.2f}",
        f"{statistics.median(spend.cpu_s for spend in spends):.2f}",
        f"{statistics.median(days_s):.3f}",
        *(f"{export.cpu_s:.1f}", f"{export.peak_gb * 1024:.0f}"),
        *(f"{int(read.output):,}", f"{read.cpu_s:.1f}", f"{read.peak_gb * 1024:.0f}"),
    ]


def _client(server: Server) -> httpx.Client:
    url, headers = f"http://127.0.0.1:{server.port}", {"Authorization": f"Bearer {KEY}"}
    return httpx.Client(base_url=url, headers=headers, timeout=60, trust_env=False)


def _get(client: httpx.Client, path: str) -> str:
    return client.get(path).raise_for_status().text
