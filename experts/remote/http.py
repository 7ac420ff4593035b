"""The HTTP client under every remote expert.

A call is one attempt: retries are the caller's, who knows what may be spent. The caller also bounds
its time, and cancelling a call closes its connection, which tells the server to stop.
"""

import asyncio
import io
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import SplitResult, urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from experts.core.chat import json_bytes
from experts.core.errors import Failure, Fault
from experts.core.types import TRACE_HEADERS
from experts.remote.errors import ErrorReply
from experts.specs.urls import is_loopback

MAX_REPLY_BYTES = 64 * 2**20
CONNECT_S = 5
# Many servers close a connection after 5 idle seconds. A call sent at that moment would be lost,
# with no way to know that it went unread, so we let go first.
IDLE_S = 4

Keeper = AsyncGenerator[aiohttp.ClientSession, None]
_sessions: dict[asyncio.AbstractEventLoop, tuple[aiohttp.ClientSession, Keeper]] = {}


class Endpoint:
    """One URL, with its key, its headers and its proxy."""

    def __init__(self, url: str, key: str | None, headers: Mapping[str, str] | None = None) -> None:
        parts = urlsplit(url)
        self._url = url
        self.secrets = tuple(filter(None, [key, *(headers or {}).values()]))
        self._has_answered = False
        self._proxy = _proxy_for(parts)
        self._headers = {"Content-Type": "application/json"}
        if key and "@" not in parts.netloc:  # a password in the address takes the same header
            self._headers["Authorization"] = f"Bearer {key}"
        self._headers |= {name.title(): value for name, value in (headers or {}).items()}

    async def call(self, body: Any = None, headers: Mapping[str, str] | None = None) -> bytes:
        async with self.open(body, headers) as response:
            return await whole(response)

    async def answers(self, is_health_route: bool = True) -> bool:
        """Whether a server is there. One that lacks the route, or wants another key, is.

        A proxy may give 502 for ever on a route that is not meant for this, so there it counts only
        once the route has answered.
        """
        try:
            async with self.open(method="GET" if is_health_route else "HEAD") as response:
                await whole(response)
        except ErrorReply as refusal:
            if refusal.status in (502, 503, 504):
                return not (is_health_route or self._has_answered)
        except Failure as error:
            return error.billed  # so the connection was made
        self._has_answered = True
        return True

    @asynccontextmanager
    async def open(
        self, body: Any = None, headers: Mapping[str, str] | None = None, method: str = "GET"
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """POST the body, or use `method` without one. Raises ErrorReply unless it gets a 2xx."""
        session = await _session()
        try:
            async with session.request(
                method if body is None else "POST",
                self._url,
                data=None if body is None else io.BytesIO(_encoded(body)),
                headers={**dict(TRACE_HEADERS.get()), **self._headers, **(headers or {})},
                proxy=self._proxy,
                allow_redirects=False,  # the input and the key go where the config says, only
            ) as response:
                if not 200 <= response.status < 300:
                    said = await whole(response)
                    raise ErrorReply(response.status, response.headers, said, self.secrets)
                yield response
        # The library's own messages may quote the address or a header, so only its type is shown.
        except (
            aiohttp.ClientConnectorError,
            aiohttp.ConnectionTimeoutError,
            aiohttp.ClientHttpProxyError,
            aiohttp.InvalidURL,
        ) as error:
            raise Failure(
                Fault.OUTAGE, f"cannot connect ({type(error).__name__})", billed=False, retry=True
            ) from None
        except (aiohttp.ClientConnectionError, aiohttp.ClientPayloadError) as error:
            raise Failure(
                Fault.OUTAGE, f"the connection broke ({type(error).__name__})", retry=True
            ) from None
        except (aiohttp.ClientError, aiohttp.http.HttpProcessingError):
            raise Failure(Fault.OUTAGE, "the reply is not HTTP; check the address") from None


async def chunks(response: aiohttp.ClientResponse) -> AsyncIterator[bytes]:
    size = 0
    async for chunk in response.content.iter_any():
        if (size := size + len(chunk)) > MAX_REPLY_BYTES:
            raise Failure(Fault.OUTAGE, f"the reply is larger than {MAX_REPLY_BYTES // 2**20} MiB")
        yield chunk


async def whole(response: aiohttp.ClientResponse) -> bytes:
    return b"".join([chunk async for chunk in chunks(response)])


def _encoded(body: Any) -> bytes:
    return body if isinstance(body, bytes) else json_bytes(body)


def _proxy_for(url: SplitResult) -> str | None:
    """Looked up once: the library would do so on a thread for each call."""
    host = url.hostname or ""
    if is_loopback(host) or proxy_bypass(url.netloc.rpartition("@")[2]):
        return None
    proxies = getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    return f"http://{proxy}" if proxy and "://" not in proxy else proxy


async def _session() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        keeper = _keep(loop)
        _sessions[loop] = await anext(keeper), keeper
    return _sessions[loop][0]


async def _keep(loop: asyncio.AbstractEventLoop) -> Keeper:
    """Connections belong to an event loop, which closes its generators as it ends."""
    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=IDLE_S),
        timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_S),
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        try:
            yield session
        finally:
            del _sessions[loop]
