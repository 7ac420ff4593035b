"""`foe serve`: a gateway in this process, or several that share its port."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
from argparse import Namespace
from functools import partial
from multiprocessing.synchronize import Event
from threading import Thread

from pydantic import ValidationError
from uvicorn.config import STARTUP_FAILURE
from uvicorn.supervisors import Multiprocess

from foe_service.config.gateway_file import has_named_keys, is_gateway_file
from foe_service.core.errors import InputError, StoreError, describe
from foe_service.core.logs import log_to_stderr
from foe_service.data.sources import Source
from foe_service.rest.app import OFFERING, guarded_app
from foe_service.rest.asgi.callers import API_KEY
from foe_service.rest.asgi.middleware import Access, Middleware
from foe_service.rest.asgi.server import access_for, get_ready, listen, run_app, uvicorn_config
from foe_service.rest.examples import read_examples
from foe_service.rest.gateway import Gateway
from foe_service.rest.options import GatewayOptions

log = logging.getLogger(__name__)

HUNG_AFTER_S = 120  # loading a model can keep a process from answering its parent for a while


def serve(args: Namespace, examples: Source | None) -> int:
    try:
        options = GatewayOptions(**{k: getattr(args, k) for k in GatewayOptions.model_fields})
    except ValidationError as failure:
        raise InputError(describe(failure.errors()[0])) from None
    if examples and options.config and is_gateway_file(options.config):
        raise InputError(f"--examples: give each route its own `examples` in {options.config}")
    has_keys = has_named_keys(options.config)
    limits = options.max_body_mb, options.max_requests
    access = access_for(args.host, API_KEY, options.no_auth, *limits, has_keys)
    with listen(args.host, args.port) as listener:
        if args.processes == 1:
            run_app(_open(options, examples, access), listener, OFFERING)
            return 0
        has_served = multiprocessing.get_context("spawn").Event()
        app = partial(_open_child, options, examples, access, listener, args.log_format, has_served)
        config = uvicorn_config(
            app, factory=True, workers=args.processes, timeout_worker_healthcheck=HUNG_AFTER_S
        )
        Multiprocess(config, [listener]).run()
        return 0 if has_served.is_set() else 2


def _open(
    options: GatewayOptions, examples: Source | None, access: Access, shares_port: bool = False
) -> Middleware:
    """Open the gateway, and say what it will do."""
    gateway = Gateway.open(options)
    gateway.shares_port = shares_port
    for name, served in gateway.routes.items():
        if not (route := served.route):
            continue
        if examples:
            served.examples = read_examples(examples, route.config)
        say = partial(_say, name if gateway.file else None)
        if not route.users_pool:
            say(
                logging.WARNING,
                "No expert has a `kind` in a config, so only /v1/plan can answer; "
                "if the config is elsewhere, name it with -c",
            )
        if route.bundle is None:
            say(logging.INFO, f"There is no bundle, so every request goes to {route.baseline}")
        if gateway.recorder and not served.audit_share:
            say(
                logging.INFO,
                "Without --audit, no alarm is raised or cleared, and no row can be trained on",
            )
    if gateway.recorder:
        kept = "their accounts" if options.no_store_inputs else "their inputs and outputs"
        log.info(
            "Requests are stored in %s, with %s", gateway.recorder.writer.store.address.name, kept
        )
    return guarded_app(gateway, access)


def _say(route: str | None, level: int, message: str) -> None:
    log.log(level, "%s%s", f"{route}: " if route else "", message)


def _open_child(
    options: GatewayOptions,
    examples: Source | None,
    access: Access,
    listener: socket.socket,
    log_format: str,
    has_served: Event,
) -> Middleware:
    """Open the gateway in one of uvicorn's workers.

    A refused config or bundle ends them all, unless one has served: then this one is tried again.
    """
    log_to_stderr(as_json=log_format == "json")
    Thread(target=_stop_with_the_parent, daemon=True).start()
    try:
        app = _open(options, examples, access, shares_port=True)
    except Exception as error:
        log.error("%s", error, exc_info=not isinstance(error, InputError | StoreError))
        sys.exit(1 if has_served.is_set() else STARTUP_FAILURE)
    has_served.set()
    get_ready(listener, OFFERING)
    return app


def _stop_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.kill(os.getpid(), signal.SIGTERM)
