"""Running an app: the gateway's or a worker's."""

import gc
import logging
import signal
import socket
from dataclasses import replace
from typing import Any

import uvicorn

from experts.specs.urls import is_loopback
from foe_service.core.constants import GATEWAY_BODY_MB, MAX_REQUESTS
from foe_service.core.errors import InputError
from foe_service.rest.asgi.middleware import Access, Middleware

log = logging.getLogger(__name__)

DRAIN_S = 30
# Longer than clients and load balancers keep an idle connection, so that it is they who close it.
KEEP_ALIVE_S = 75
# Before garbage is looked for. At Python's 700, requests in flight are searched again and again.
NEW_OBJECTS = 50_000


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {error}; try another --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def access_for(
    host: str,
    variable: str,
    no_auth: bool,
    max_body_mb: float = GATEWAY_BODY_MB,
    max_requests: int = MAX_REQUESTS,
    has_named_keys: bool = False,
) -> Access:
    """Who may call a server on this host. Other machines need a key, unless that is waived."""
    access = Access.of(variable, max_body_mb, max_requests)
    access = replace(access, is_public=no_auth or is_loopback(host), is_local=not no_auth)
    if not (access.keys or has_named_keys or access.is_public):
        raise InputError(
            f"other machines can reach --host {host}: set a key in {variable}, or pass --no-auth "
            "to let anyone call"
        )
    return access


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def uvicorn_config(app: Any, **settings: Any) -> uvicorn.Config:
    return uvicorn.Config(
        app,
        interface="asgi3",
        ws="none",
        proxy_headers=False,
        log_config=None,
        log_level="warning",
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=DRAIN_S,
        **settings,
    )


def get_ready(listener: socket.socket, offering: str) -> None:
    """Tune this process for serving, and say where it serves."""
    gc.set_threshold(NEW_OBJECTS)
    log.info("Serving on %s, with %s", url_of(listener), offering)


def run_app(app: Middleware, listener: socket.socket, offering: str) -> None:
    """Serve until a signal comes, and then until the requests in flight are answered."""
    server = uvicorn.Server(uvicorn_config(app))
    # Having drained, uvicorn raises the signal again, and a clean stop would look like a kill.
    signal.signal(signal.SIGTERM, server.handle_exit)
    get_ready(listener, offering)
    server.run([listener])
