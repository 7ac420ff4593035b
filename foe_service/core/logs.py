"""Logging to stderr: sentences for people, or a line of JSON for each event of a server."""

import json
import logging
import sys
import traceback
from contextlib import suppress
from datetime import UTC, datetime

_ACCESS_LOG = logging.getLogger("foe_service.access")


class JsonFormatter(logging.Formatter):
    """Writes a log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        from experts.core.types import REQUEST_ID  # which `foe spend` should not wait for

        event = {
            "time": _now(),
            "level": record.levelname.lower(),
            "message": record.getMessage().strip(),
        }
        if request_id := REQUEST_ID.get():
            event["request_id"] = request_id
        if model := getattr(record, "model", None):  # the route that it concerns
            event["model"] = model
        if record.exc_info and record.exc_info[0]:
            # Not the exception's words, which may quote an input.
            event["error"] = record.exc_info[0].__name__
            event["traceback"] = "".join(traceback.format_tb(record.exc_info[2]))
        return json.dumps(event)


def log_request(request_id: str, route: str, status: int, took_s: float) -> None:
    """Write a request's line of the access log.

    Going through `logging` would cost a gateway a tenth of its throughput. No part needs escaping.
    """
    if _ACCESS_LOG.isEnabledFor(logging.INFO):
        with suppress(OSError):  # a full or closed log fails no request
            sys.stderr.write(
                f'{{"time": "{_now()}", "level": "info", "message": "request", '
                f'"request_id": "{request_id}", "route": "{route}", "status": {status}, '
                f'"ms": {took_s * 1000:.1f}}}\n'
            )


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


def log_to_stderr(as_json: bool = False) -> None:
    handler = logging.StreamHandler()
    if as_json:
        handler.setFormatter(JsonFormatter())
    for name in ("foe_service", "experts", "uvicorn"):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.propagate = False
        logger.setLevel(logging.INFO)
    _ACCESS_LOG.disabled = not as_json
