"""What planning and serving cost in time, as ratios within one run."""

import statistics
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import uvloop
from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.performance.servers import CONNECTIONS, Server, serving
from benchmarks.performance.turns import Timed, in_turns
from benchmarks.quality.catalogue import SETS
from benchmarks.recorded import live_config
from benchmarks.sets import FOE, bundle_folder, bundle_of, records, table
from foe_service.bundle.bundle import Bundle
from foe_service.core.policy import Policy
from foe_service.data.records import Record
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute

REQUESTS_A_ROUND, TURNS = 3200, 15  # of the servers
ROUNDS = 3
TIMED = ("faces", "gsm8k", "mmlu-pro", "cifar100")

echo = FastAPI()


class Echo(BaseModel):
    """The body that the bare route takes."""

    input: str
    budget: float


@echo.post("/v1/predict")
async def answer(body: Echo) -> Echo:
    return body


@echo.get("/readyz")
async def readyz() -> None:
    pass


def run(data: Path) -> str:
    faces = data / "faces"
    uvicorn = [sys.executable, "-m", "uvicorn", "--no-access-log", "--log-level", "warning"]
    serve = [FOE, "serve", bundle_folder(faces), "-c"]
    timed = _throughputs(
        {
            "Bare FastAPI echo route": [*uvicorn, "benchmarks.performance.speed:echo"],
            "`/v1/predict`, async experts": [*serve, live_config(faces).path],
            "`/v1/predict`, experts on threads": [*serve, live_config(faces, True).path],
        }
    )
    bare = next(iter(timed.values()))
    servers = [[name, f"{t.rate:,.0f}", *t.against(bare, ".0%")] for name, t in timed.items()]
    each = [_request_time(data / name, SETS[name].budgets[1]) for name in TIMED]
    return "\n\n".join(
        [
            "One request at a time, through the loop:",
            table(["Set", "Experts", "Budget", "Calls", "Request ms"], each),
            f"Instant experts on `faces` at `budget` 10, over {CONNECTIONS} connections:",
            table(["Server", "Requests a second", "Share", "By round"], servers),
        ]
    )


def _request_time(folder: Path, budget: float) -> list[str]:
    bundle = bundle_of(folder)
    request_ms, calls = time_requests(bundle, records(folder, "test")[:500], budget)
    return [folder.name, str(len(bundle.names)), f"{budget:g}", f"{calls:.1f}", f"{request_ms:.2f}"]


def time_requests(bundle: Bundle, rows: list[Record], budget: float) -> tuple[float, float]:
    """Milliseconds and calls for each request, replayed so that experts take no time."""
    engine, policy = Engine(TrainedRoute(bundle)), Policy(budget=budget)

    async def timed() -> tuple[float, float]:
        started = time.perf_counter()
        replies = [(await engine.predict_record(row, policy)).to_json() for row in rows]
        elapsed_ms = (time.perf_counter() - started) * 1000
        return elapsed_ms / len(rows), statistics.fmean(len(r["queried"]) for r in replies)

    return statistics.median_low(uvloop.run(timed()) for _ in range(ROUNDS))


def _throughputs(commands: dict[str, list]) -> dict[str, Timed]:
    bodies = [{"input": str(n % 4000), "budget": 10} for n in range(TURNS * REQUESTS_A_ROUND)]
    with ExitStack() as stack:
        servers = {name: stack.enter_context(serving(each)) for name, each in commands.items()}
        posts = {name: partial(_post, server) for name, server in servers.items()}
        return in_turns(posts, bodies, REQUESTS_A_ROUND)


def _post(server: Server, bodies: Sequence[dict]) -> list[bytes]:
    return uvloop.run(server.post("/v1/predict", bodies))
