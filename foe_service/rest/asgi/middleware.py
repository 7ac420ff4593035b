"""What stands before the gateway's routes and a worker's: keys, limits, ids and the access log.

A request is refused as early as can be: by its headers before any of its body is read, and by its
body before that is parsed. The work for a client that hangs up is cancelled.
"""

import asyncio
import hmac
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from experts.core.types import REQUEST_ID, TRACE_HEADERS
from experts.specs.urls import keys_in
from foe_service.config.settings import UNNAMED
from foe_service.core.errors import InputError
from foe_service.core.logs import log_request
from foe_service.rest import page
from foe_service.rest.asgi.callers import (
    CONVERSATION,
    KEY_NAME,
    MAX_CONVERSATION,
    UNUSED_IDS,
    new_id,
)
from foe_service.rest.asgi.direct import BODY
from foe_service.rest.asgi.problems import error_reply

MB = 1_000_000
MAX_DEPTH = 64
BODY_WITHIN_S = 30
HUNG_UP = 499  # as nginx logs it
PROBES = ("/healthz", "/readyz")
WATCHED = (*PROBES, "/metrics")
OPEN = {"/docs", "/openapi.json", *PROBES, *page.FILES}

_ID = re.compile(rb"[\w.:-]{1,128}")
_TRACE = {
    "traceparent": rb"[\da-f]{2}-[\da-f]{32}-[\da-f]{16}-[\da-f]{2}",
    "tracestate": rb"[ -~]{1,512}",
}
_LOCAL = re.compile(rb"(?i)(https?://)?(([\w-]+\.)*localhost|127(\.\d+){3}|\[::1\])(:\d+)?")
_FORWARDED = {b"forwarded", b"x-forwarded-for", b"x-forwarded-host", b"x-real-ip", b"via"}
_NO_STRUCTURE = bytes(set(range(256)) - set(b'[]{}"'))
_NESTING = np.array([(byte in b"[{") - (byte in b"]}") for byte in range(256)], np.int8)


@dataclass(frozen=True)
class Access:
    """Who may call a server, and its limits."""

    keys: tuple[bytes, ...] = field(repr=False)
    max_body_mb: float
    max_requests: int
    # A gateway's named keys, which change with its config.
    named: Callable[[], Mapping[bytes, str]] = field(default=dict, repr=False)
    is_public: bool = True  # anyone may call if there is no key
    is_local: bool = False  # but then only a user of this machine

    @classmethod
    def of(cls, variable: str, max_body_mb: float, max_requests: int) -> Self:
        """With the keys in an environment variable."""
        return cls(tuple(map(str.encode, keys_in(variable, InputError))), max_body_mb, max_requests)

    def name_of(self, authorization: bytes) -> str | None:
        """The name of the caller's key, or None if it is not admitted."""
        if not (named := self.named()) and not self.keys:
            return UNNAMED if self.is_public else None
        known = {**dict.fromkeys(self.keys, UNNAMED), **named}
        scheme, _, given = authorization.partition(b" ")
        names = [name for key, name in known.items() if hmac.compare_digest(given.strip(), key)]
        return names[0] if names and scheme.lower() == b"bearer" else None

    def shuts_out(self, headers: Mapping[bytes, bytes]) -> bool:
        """Return whether a request came through a proxy or from a web site, with no key to ask for.

        Both can reach loopback. A site does so through a browser, under its own `Host` or `Origin`.
        """
        if not self.is_local or self.keys or self.named():
            return False
        places = (headers[name] for name in (b"host", b"origin") if name in headers)
        return not (_FORWARDED.isdisjoint(headers) and all(map(_LOCAL.fullmatch, places)))


@dataclass
class Middleware:
    """Admits or refuses each request, and logs it."""

    app: ASGIApp
    access: Access
    observe: Callable[[str, int, float], None] | None = None  # route, status, seconds
    in_flight: int = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        started, headers = time.monotonic(), dict(scope["headers"])
        given = headers.get(b"x-request-id", b"")
        UNUSED_IDS.set(ours := [] if given and _ID.fullmatch(given) else [new_id()])
        REQUEST_ID.set(ours[0] if ours else given.decode())
        TRACE_HEADERS.set(_trace_in(headers) if b"traceparent" in headers else ())
        reply = _Reply(send)
        try:
            self._check_headers(scope["path"], headers)
            await self._serve(scope, receive, reply)
        except HTTPException as refusal:
            refused = error_reply(scope, refusal.status_code, refusal.detail, refusal.headers)
            await refused(scope, receive, reply)
        except ClientDisconnect:
            reply.status = HUNG_UP
        finally:
            self._report(scope, reply.status, time.monotonic() - started)

    def _check_headers(self, path: str, headers: dict[bytes, bytes]) -> None:
        name = self.access.name_of(headers.get(b"authorization", b""))
        if name is None and b"x-api-key" in headers:  # as Anthropic's clients send it
            name = self.access.name_of(b"Bearer " + headers[b"x-api-key"])
        KEY_NAME.set(name or "")
        if path not in OPEN and not name:
            detail = "send a valid key in the header `Authorization: Bearer KEY`"
            raise HTTPException(401, detail, {"WWW-Authenticate": "Bearer"})
        if path not in PROBES and self.access.shuts_out(headers):
            detail = "with no key, this server answers only its own machine, and no proxy or site"
            raise HTTPException(403, f"{detail}; set a key, or start it with --no-auth")
        conversation = headers.get(b"x-foe-conversation")
        CONVERSATION.set(conversation.decode(errors="replace") if conversation else None)
        if conversation and len(conversation) > MAX_CONVERSATION:
            raise HTTPException(400, f"X-Foe-Conversation is longer than {MAX_CONVERSATION} bytes")
        self._check_size(int(headers.get(b"content-length", 0)))
        # A busy server is not a dead one, and is most worth watching.
        if self.in_flight >= self.access.max_requests and path not in WATCHED:
            detail = f"{self.access.max_requests} requests are in flight, which is the limit"
            raise HTTPException(429, detail, {"Retry-After": "1"})

    def _check_size(self, size: int) -> None:
        if size > self.access.max_body_mb * MB:
            raise HTTPException(
                413, f"the body is over the limit of {self.access.max_body_mb:g} MB"
            )

    async def _serve(self, scope: Scope, receive: Receive, reply: "_Reply") -> None:
        if scope["path"] in OPEN:  # their bodies are never read, so a stranger can hold no slot
            return await self.app(scope, receive, reply)
        self.in_flight += 1
        try:
            async with asyncio.timeout(BODY_WITHIN_S) as timeout:
                scope[BODY] = await self._read(receive)
                timeout.reschedule(None)
                await self._run(scope, receive, reply, timeout)
        except TimeoutError:
            if not timeout.expired():
                raise
            if BODY in scope:
                raise ClientDisconnect from None
            raise HTTPException(408, f"the body took over {BODY_WITHIN_S} s to arrive") from None
        finally:
            self.in_flight -= 1

    async def _read(self, receive: Receive) -> bytes:
        body, more = bytearray(), True
        while more:
            if (message := await receive())["type"] == "http.disconnect":
                raise ClientDisconnect
            body += message.get("body", b"")
            more = message.get("more_body", False)
            self._check_size(len(body))
        if nests_deeper(whole := bytes(body), MAX_DEPTH):
            raise HTTPException(400, f"the JSON is nested deeper than the limit of {MAX_DEPTH}")
        return whole

    async def _run(
        self, scope: Scope, receive: Receive, reply: "_Reply", timeout: asyncio.Timeout
    ) -> None:
        """Run the app, and end its work through `timeout` if the client hangs up."""
        unread: list[Message] = [{"type": "http.request", "body": scope[BODY]}]

        async def watch() -> Message:
            message = await receive()  # a hang-up is all that can follow the body
            if not reply.over:
                timeout.reschedule(0)
            return message

        async def replay() -> Message:
            return unread.pop() if unread else await asyncio.shield(hang_up)

        hang_up = asyncio.Task(watch())
        try:
            await self.app(scope, replay, reply)
        finally:
            if not reply.over:  # or else the server ends it
                reply.over = True
                hang_up.cancel()

    def _report(self, scope: Scope, status: int, took_s: float) -> None:
        # The route, not the path: a caller can put anything in a path.
        route = getattr(scope.get("route"), "path", "other")
        if self.observe:
            self.observe(route, status, took_s)
        if route not in WATCHED:
            log_request(REQUEST_ID.get(), route, status, took_s)


@dataclass(slots=True)
class _Reply:
    """Sends a reply with its request id, and notes its status."""

    send: Send
    status: int = HUNG_UP
    over: bool = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message["headers"], (b"x-request-id", REQUEST_ID.get().encode())]
        else:
            self.over = not message.get("more_body")
        await self.send(message)


def _trace_in(headers: Mapping[bytes, bytes]) -> tuple[tuple[str, str], ...]:
    """Return the headers of W3C's trace context that are well formed."""
    found = (
        (name, re.fullmatch(form, headers.get(name.encode(), b""))) for name, form in _TRACE.items()
    )
    return tuple((name, match[0].decode()) for name, match in found if match)


def nests_deeper(body: bytes, limit: int) -> bool:
    """Whether JSON has more than so many levels, without the recursion of parsing it."""
    if body.count(b"[") + body.count(b"{") <= limit:
        return False
    unescaped = body.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in body else body
    codes = np.frombuffer(unescaped.translate(None, _NO_STRUCTURE), np.uint8)
    in_string = np.logical_xor.accumulate(codes == ord('"'))
    return bool(_NESTING[codes[~in_string]].cumsum(dtype=np.int32).max(initial=0) > limit)
