"""How a gateway is run: the flags of `foe serve`, which are also the `args` under Ray."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import BaseModel, Field, model_validator

from experts.core.types import STRICT, Amount
from foe_service.core.constants import DEFAULT_STORE, GATEWAY_BODY_MB, MAX_REQUESTS


class GatewayOptions(BaseModel):
    """Each is described by its flag, in foe_service/cli."""

    model_config = STRICT

    bundle: Path | None = None
    config: Path | None = None
    reference: str | None = None
    max_cost: Amount | None = None
    no_steer: bool = False
    no_auth: bool = False
    max_body_mb: Amount = GATEWAY_BODY_MB
    max_requests: Annotated[int, Field(ge=1)] = MAX_REQUESTS
    store: str | None = Field(default=None, repr=False)
    audit: Annotated[float, Field(ge=0, le=1)] = 0
    audit_max_spend: Amount | None = None
    keep_days: Annotated[float, Field(gt=0, le=10**6)] | None = None
    no_store_inputs: bool = False

    @model_validator(mode="after")
    def _has_a_store_if_needed(self) -> Self:
        if self.bundle is None and self.store is None:
            self.store = DEFAULT_STORE
        for name in ("audit", "audit_max_spend", "keep_days", "no_store_inputs"):
            if getattr(self, name) != type(self).model_fields[name].default and self.store is None:
                flag = name.replace("_", "-")
                raise ValueError(f"--{flag} needs a store; add --store {DEFAULT_STORE}")
        return self
