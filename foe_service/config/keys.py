"""The `keys` of `foe.yaml`: who may call a gateway, and what each may spend."""

import re
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from experts.core.types import Amount
from foe_service.config.yaml_reader import YamlReader

UNNAMED = "default"  # the name of callers with a key from FOE_API_KEY, or with none

Period = Literal["day", "month", "total"]


class Key(BaseModel):
    """One named key. Its secret stays in the environment."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    key_env: str = Field(repr=False)
    limit: Amount | None = None
    period: Period = "month"

    @model_validator(mode="after")
    def _names_a_variable(self) -> Self:
        if not re.fullmatch(r"[A-Za-z_]\w*", self.key_env):  # it may be the secret, so is not shown
            raise ValueError(
                "`key_env` should name an environment variable, with no $, and not hold the key"
            )
        return self


def read_keys(document: YamlReader, listed: Any) -> dict[str, Key]:
    listed = listed or {}
    if not isinstance(listed, dict) or not all(isinstance(v, dict) for v in listed.values()):
        message = "`keys` should map names to settings, such as search: {key_env: SEARCH_KEY}"
        raise document.error(("keys",), message)
    for name, entry in listed.items():
        if name == UNNAMED or not re.fullmatch(r"\w[\w.@-]{0,63}", name):
            message = f"a key's name is up to 64 letters, digits, . @ - or _, and not {UNNAMED!r}"
            raise document.error(("keys", name), message)
        if "key" in entry:
            message = "a secret stays out of the config; name its environment variable in `key_env`"
            raise document.error(("keys", name, "key"), message)
        if entry.get("limit") is None and entry.keys() & {"limit", "period"}:
            message = "`limit` needs an amount; for no limit, leave it and `period` out"
            raise document.error(("keys", name), message)
    return {name: document.validate(Key, entry, ("keys", name)) for name, entry in listed.items()}
