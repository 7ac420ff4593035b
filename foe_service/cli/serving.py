"""`foe serve`: a gateway in this process, or several that share its port."""

import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from argparse import Namespace
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from threading import Thread
from typing import TYPE_CHECKING

from pydantic import ValidationError

from foe_service.cli.errors import reporting_errors
from foe_service.config.loader import load_config
from foe_service.core.errors import InputError, describe
from foe_service.rest.asgi.callers import API_KEY
from foe_service.rest.asgi.middleware import Access
from foe_service.rest.asgi.server import access_for, listen
from foe_service.rest.options import GatewayOptions

if TYPE_CHECKING:
    from foe_service.data.sources import Source

log = logging.getLogger(__name__)

RESTART_AFTER_S = 1


def serve(args: Namespace, examples: "Source | None") -> int:
    try:
        options = GatewayOptions(**{k: getattr(args, k) for k in GatewayOptions.model_fields})
    except ValidationError as failure:
        raise InputError(describe(failure.errors()[0])) from None
    has_keys = bool(options.config and load_config(options.config).keys)
    limits = options.max_body_mb, options.max_requests
    access = access_for(args.host, API_KEY, options.no_auth, *limits, has_keys)
    with listen(args.host, args.port) as listener:
        if args.processes > 1:
            return _supervise(args, (options, examples, listener, access))
        _serve_here(options, examples, listener, access)
    return 0


def _serve_here(
    options: GatewayOptions,
    examples: "Source | None",
    listener: socket.socket,
    access: Access,
    process: int | None = None,
) -> None:
    from foe_service.rest import app
    from foe_service.rest.examples import read_examples
    from foe_service.rest.gateway import Gateway

    gateway = Gateway.open(options)
    runtime, gateway.process = gateway.engine.runtime, process
    gateway.examples = read_examples(examples, runtime.config) if examples else []
    if not runtime.pool:
        log.warning("No expert has a `kind` in a config, so only /v1/plan can answer")
    if not runtime.bundle.is_trained:
        log.info("There is no bundle, so every request goes to %s", runtime.config.reference)
    if gateway.recorder:
        kept = "their accounts" if options.no_store_inputs else "their inputs and outputs"
        log.info("Requests are stored in %s, with %s", gateway.recorder.store_name, kept)
        if not options.audit:
            log.info("Without --audit, no alarm is raised or cleared, and no row can be trained on")
    app.serve(gateway, listener, access)


def _child(log_format: str, *terms: object) -> None:
    def stop_with_the_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os.kill(os.getpid(), signal.SIGTERM)

    os.setpgrp()  # a second Ctrl-C, beside the parent's signal, would cut the draining short
    Thread(target=stop_with_the_parent, daemon=True).start()
    sys.exit(reporting_errors(lambda: _serve_here(*terms), log_format))  # type: ignore[arg-type]


def _supervise(args: Namespace, terms: tuple[object, ...]) -> int:
    """A process that dies is replaced. One that refuses its config or its bundle ends them all."""
    context, stopping, status = multiprocessing.get_context("spawn"), False, 0
    children: dict[int, BaseProcess] = {}

    def start(number: int) -> None:
        children[number] = context.Process(target=_child, args=(args.log_format, *terms, number))
        children[number].start()

    def stop(*_: object) -> None:
        nonlocal stopping
        stopping = True
        for child in children.values():
            child.terminate()

    for number in range(1, args.processes + 1):
        start(number)
    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    replaced = set[int]()
    while children:
        ended = wait([child.sentinel for child in children.values()])
        for number in [n for n, child in children.items() if child.sentinel in ended]:
            (child := children.pop(number)).join()
            if stopping:
                continue
            if (child.exitcode or 0) > 0 and number not in replaced:
                status = child.exitcode or 0
                stop()
                continue
            log.error("Process %d has ended with status %s; replacing it", number, child.exitcode)
            replaced.add(number)
            time.sleep(RESTART_AFTER_S)
            if not stopping:
                start(number)
    return status
