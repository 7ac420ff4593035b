"""Who may call a gateway, and how much each may spend."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

from experts.specs.urls import keys_in
from foe_service.config.gateway_file import GatewayFile
from foe_service.config.loader import Config
from foe_service.config.settings import Key
from foe_service.core.errors import InputError
from foe_service.rest.asgi.callers import API_KEY
from foe_service.store.limits import Cap


@dataclass(frozen=True)
class Keyring:
    """A gateway's named keys, and its limits."""

    names: Mapping[bytes, str] = field(default_factory=dict, repr=False)  # by secret
    keys: Mapping[str, Key] = field(default_factory=dict)
    overall: Cap | None = None

    @classmethod
    def of(cls, config: Config | GatewayFile, has_store: bool) -> Self:
        if (limit := config.limit) and not has_store:
            raise config.error(
                ("limit",), "the `limit` is kept in a store; serve with --store foe.db"
            )
        overall = Cap(None, limit.amount, limit.period) if limit else None
        return cls(_names(config, has_store), config.keys, overall)

    def cap_of(self, name: str) -> Cap | None:
        key = self.keys.get(name)
        return None if key is None or key.limit is None else Cap(name, key.limit, key.period)


def _names(config: Config | GatewayFile, has_store: bool) -> dict[bytes, str]:
    """Return the name of each secret."""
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
