"""What the gateway adds to a streamed chat: time to its first token, and CPU time.

A gateway with no bundle, and with a store, stands before a mock provider of chat completions. Each
chat has a tool and one message for each KB, and is streamed over a connection that stays open. The
times are medians. Chats to `/v1/messages` are translated both ways. The aim is to add at most 5 ms
to the first token of a relayed chat of 100 KB.
"""

import asyncio
import json
import statistics
import sys
import time
from collections.abc import AsyncIterator
from contextlib import ExitStack
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
import yaml
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

from benchmarks.performance.servers import Server, serving
from benchmarks.sets import FOE, table

REQUESTS = {10: 400, 100: 200, 1000: 40}  # for each size of chat, in KB
TURN = "The function reads the file and returns its rows. " * 20
TOOL = {"type": "object", "properties": {"path": {"type": "string"}}}
WORDS = [{"choices": [{"index": 0, "delta": {"content": "word "}}]}] * 20
END = {"choices": [{"index": 0, "delta": {}, "finish_reason": "stop"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 1000, "completion_tokens": 20}}
FIRST, *REST = (f"data: {json.dumps(chunk)}\n\n" for chunk in [*WORDS, END, USAGE])
PAUSE_S = 0.01  # after the first token

provider = FastAPI()


@provider.post("/v1/chat/completions")
async def complete(request: Request) -> Response:
    await request.body()
    return StreamingResponse(_written(), media_type="text/event-stream")


async def _written() -> AsyncIterator[str]:
    yield FIRST
    await asyncio.sleep(PAUSE_S)
    yield "".join([*REST, "data: [DONE]\n\n"])


@provider.get("/readyz")
async def readyz() -> None:
    pass


def run(data: Path) -> str:
    uvicorn = [sys.executable, "-m", "uvicorn", "--no-access-log", f"{__name__}:provider"]
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        direct = stack.enter_context(serving(uvicorn))
        stack.enter_context(direct.awake())
        serve = [FOE, "serve", "-c", _write_config(folder, direct), "--store", folder / "foe.db"]
        gateway = stack.enter_context(serving(serve))
        stack.enter_context(gateway.awake())
        rows = [
            _measure(direct, gateway, path, size)
            for path in ("/v1/chat/completions", "/v1/messages")
            for size in REQUESTS
        ]
    columns = ["Caller's route", "Chat", "Direct ms", "Added ms", "Gateway's CPU ms"]
    return table(columns, rows)


def _write_config(folder: Path, direct: Server) -> Path:
    expert = {"kind": "openai", "url": f"http://127.0.0.1:{direct.port}/v1", "model": "any"}
    expert["cost"] = {"per_million_input_tokens": 3, "per_million_output_tokens": 15}
    config = {"task": "generate", "reference": "large", "experts": {"large": expert}}
    (path := folder / "foe.yaml").write_text(yaml.safe_dump(config))
    return path


def _measure(direct: Server, gateway: Server, path: str, size_kb: int) -> list[str]:
    """Send each chat both ways in turn. The gateway's CPU time includes storing the request."""
    process, count = psutil.Process(gateway.group), REQUESTS[size_kb]
    to_provider, to_gateway = (HTTPConnection("127.0.0.1", each.port) for each in (direct, gateway))
    _first_token_ms(to_gateway, path, _chat(path, size_kb, -1))
    cpu_before_s = sum(process.cpu_times()[:2])
    bare, through = [], []
    for number in range(count):
        body = _chat(path, size_kb, number)
        bare.append(_first_token_ms(to_provider, "/v1/chat/completions", body))
        through.append(_first_token_ms(to_gateway, path, body))
        time.sleep(size_kb / 20_000)  # for the store, as a real model's reply would leave time
    cpu_ms = (sum(process.cpu_times()[:2]) - cpu_before_s) * 1000 / count
    to_provider.close()
    to_gateway.close()
    direct_ms = statistics.median(bare)
    added_ms = statistics.median(through) - direct_ms
    return [f"`{path}`", f"{size_kb:,} KB", *(f"{ms:.1f}" for ms in (direct_ms, added_ms, cpu_ms))]


def _chat(path: str, size_kb: int, number: int) -> bytes:
    """Return a chat with a tool, and one message for each KB."""
    roles = ["assistant", "user"] * (size_kb // 2)
    turns = [{"role": role, "content": f"{number} {TURN}"} for role in roles]
    tool = {"type": "function", "function": {"name": "read", "parameters": TOOL}}
    if path == "/v1/messages":
        tool = {"name": "read", "input_schema": TOOL}
    body = {"model": "foe", "stream": True, "max_tokens": 4000, "tools": [tool]}
    return json.dumps(body | {"messages": turns}).encode()


def _first_token_ms(connection: HTTPConnection, path: str, body: bytes) -> float:
    started = time.perf_counter()
    connection.request("POST", path, body, {"Content-Type": "application/json"})
    with connection.getresponse() as reply:
        next(line for line in reply if b"word " in line)
        took_ms = (time.perf_counter() - started) * 1000
        reply.read()
    return took_ms
