"""Who is calling, as the middleware tells the routes, and the secrets of a config's named keys."""

import secrets
from contextvars import ContextVar

from experts.specs.urls import keys_in
from foe_service.config.loader import Config
from foe_service.config.settings import UNNAMED
from foe_service.core.errors import InputError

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


def named_keys(config: Config, has_store: bool) -> dict[bytes, str]:
    """The name of each secret."""
    owners = dict.fromkeys(keys_in(API_KEY, InputError), API_KEY)
    for name, key in config.keys.items():
        if key.limit is not None and not has_store:
            message = f"the limit of the key {name!r} is kept in a store; serve with --store foe.db"
            raise config.error(("keys", name, "limit"), message)
        if not (own := keys_in(key.key_env, InputError)):
            message = (
                f"the key {name!r} has no secret: the variable in its `key_env` is not set; "
                "write its bare name, with no ${…}, and export it"
            )
            raise config.error(("keys", name, "key_env"), message)
        for secret in own:
            if (owner := owners.setdefault(secret, name)) != name:
                message = f"the key {name!r} has the same secret as {owner}; give each its own"
                raise config.error(("keys", name, "key_env"), message)
    return {secret.encode(): name for secret, name in owners.items() if name in config.keys}
