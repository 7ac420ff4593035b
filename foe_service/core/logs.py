"""Logging to stderr: sentences for people, or a line of JSON for each event of a server."""

import json
import logging
import traceback
from datetime import UTC, datetime

ACCESS_LOG = "foe_service.access"


class JsonFormatter(logging.Formatter):
    """Writes a log record as one line of JSON."""

    def format(self, record: logging.LogRecord) -> str:
        from experts.core.types import REQUEST_ID

        event = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "message": record.getMessage().strip(),
        }
        if request_id := REQUEST_ID.get():
            event["request_id"] = request_id
        if record.exc_info and record.exc_info[0]:
            # Not the exception's words, which may quote an input.
            event["error"] = record.exc_info[0].__name__
            event["traceback"] = "".join(traceback.format_tb(record.exc_info[2]))
        return json.dumps(event | getattr(record, "fields", {}))


def log_to_stderr(as_json: bool = False) -> None:
    handler = logging.StreamHandler()
    if as_json:
        handler.setFormatter(JsonFormatter())
    for name in ("foe_service", "experts", "uvicorn"):
        log = logging.getLogger(name)
        log.handlers, log.propagate = [handler], False
        log.setLevel(logging.INFO)
    logging.getLogger(ACCESS_LOG).disabled = not as_json
