"""Who is calling, as the middleware tells the routes."""

import secrets
from contextvars import ContextVar

from foe_service.config.settings import UNNAMED

API_KEY = "FOE_API_KEY"

KEY_NAME = ContextVar("key_name", default=UNNAMED)
CONVERSATION: ContextVar[str | None] = ContextVar("conversation", default=None)
MAX_CONVERSATION = 256  # characters of its name
# The id in the logs is also the first prediction's, unless the caller chose it and may reuse it.
UNUSED_IDS: ContextVar[list[str]] = ContextVar("unused_ids")

_drawn: list[str] = []


def new_id() -> str:
    """Drawn a hundred at a time, since each draw is a system call."""
    if not _drawn:
        _drawn.extend(secrets.token_bytes(1000).hex(" ", 10).split())
    return _drawn.pop()


def next_request_id() -> str:
    return unused.pop() if (unused := UNUSED_IDS.get(None)) else new_id()


def own_key() -> str | None:
    """Return the name of the key that may see only its own traffic. None for the operator."""
    return None if (name := KEY_NAME.get()) == UNNAMED else name
