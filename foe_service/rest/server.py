"""Running the app."""

import logging
import socket

import uvicorn

from foe_service.errors import InputError
from foe_service.rest.app import create_app
from foe_service.service import Service

log = logging.getLogger(__name__)


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError) as error:
        raise InputError(f"cannot listen on {host}:{port}: {error}; try another --port") from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve(service: Service, listener: socket.socket) -> None:
    config = uvicorn.Config(create_app(service), log_level="warning", access_log=False)
    log.info("Serving on %s, with the API's reference at /docs", url_of(listener))
    uvicorn.Server(config).run([listener])
