"""A server in a process of its own, and load for it."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import httpx

CONNECTIONS = 64
PATIENCE_S = 180

Jobs = Iterator[tuple[int, Any]]


@dataclass(frozen=True)
class Server:
    """A running server."""

    port: int
    group: int  # of its processes

    @contextmanager
    def awake(self) -> Iterator[None]:
        """It is suspended at other times, since an idle LitServe polls and would slow the rest."""
        os.killpg(self.group, signal.SIGCONT)
        yield
        os.killpg(self.group, signal.SIGSTOP)

    async def post(
        self,
        path: str,
        bodies: Sequence[dict],
        key: str | None = None,
        in_flight: int = CONNECTIONS,
    ) -> list[bytes]:
        """Over raw sockets, because an HTTP library would be slower than some of the servers."""

        async def caller(jobs: Jobs, replies: list) -> None:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port)
            for i, job in jobs:
                body = json.dumps(job)
                head = "Host: localhost\r\nContent-Type: application/json"
                head += f"\r\nContent-Length: {len(body)}"
                head += f"\r\nAuthorization: Bearer {key}" if key else ""
                writer.write(f"POST {path} HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
                reply = await reader.readuntil(b"\r\n\r\n")
                assert reply.startswith(b"HTTP/1.1 200"), reply
                length = int(reply.split(b"content-length: ")[1].split()[0])
                replies[i] = await reader.readexactly(length)
            writer.close()

        with self.awake():
            return await concurrently(caller, bodies, in_flight)


async def concurrently(
    caller: Callable[[Jobs, list], Awaitable[None]], work: Sequence, callers: int = CONNECTIONS
) -> list:
    """Each caller takes one job, and the next when it has the answer."""
    jobs, replies = enumerate(work), [None] * len(work)
    async with asyncio.timeout(PATIENCE_S):
        await asyncio.gather(*(caller(jobs, replies) for _ in range(callers)))
    return replies


@contextmanager
def serving(
    command: list, variables: Mapping[str, str] | None = None, cwd: Path | None = None
) -> Iterator[Server]:
    """The command must take `--port` and answer `/readyz`."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command, env = [*command, "--port", str(port)], {**os.environ, **(variables or {})}
    with (
        TemporaryFile("w+") as log,
        subprocess.Popen(
            command, cwd=cwd, env=env, stdout=log, stderr=log, process_group=0
        ) as process,
    ):
        try:
            until = time.monotonic() + PATIENCE_S
            while not _is_ready(port):
                if process.poll() is not None or time.monotonic() > until:
                    log.seek(0)
                    raise RuntimeError(f"{command} did not start:\n{log.read()}")
                time.sleep(0.5)
            os.killpg(process.pid, signal.SIGSTOP)
            yield Server(port, process.pid)
        finally:
            with suppress(ProcessLookupError):  # LitServe's children would outlive it
                os.killpg(process.pid, signal.SIGKILL)


def _is_ready(port: int) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"http://127.0.0.1:{port}/readyz", trust_env=False).is_success
    return False
