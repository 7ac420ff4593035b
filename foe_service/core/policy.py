"""What a caller asks of a request. The same names serve as JSON fields, flags and arguments."""

from functools import lru_cache
from operator import attrgetter
from typing import Annotated, Any, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from foe_service.core.errors import InputError, describe
from foe_service.core.inputs import plain

ROUNDING = 1 + 1e-13  # 0.1 and 0.2 fit within 0.3

Limit = Annotated[float | None, Field(ge=0, strict=True)]


class PolicyArguments(TypedDict, total=False):
    """A policy as keyword arguments, for type checkers."""

    max_cost: float | None
    budget: float | None
    tolerance: float | None
    min_accuracy: float | None
    deadline_ms: float | None
    all: bool
    explain: bool


class PolicyFields(BaseModel):
    """The fields of a policy, which request bodies have beside their own."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)

    max_cost: Limit = Field(None, description="This request never costs more.")
    budget: Limit = Field(None, description="Requests cost this much on average.")
    tolerance: Limit = Field(
        None, description="Spend the least that is certified to be this close to asking everyone."
    )
    min_accuracy: Annotated[float | None, Field(gt=0, lt=1, strict=True)] = Field(
        None, description="Answer only where at least this share of answers is certified right."
    )
    deadline_ms: Annotated[float | None, Field(gt=0, strict=True)] = Field(
        None, description="Answer by then with what has arrived."
    )
    all: bool = Field(False, description="Ask everyone.")
    explain: bool = Field(False, description="Show each step that the planner took.")

    @model_validator(mode="after")
    def _one_aim(self) -> Self:
        if (self.budget is not None) + (self.tolerance is not None) + self.all > 1:
            raise ValueError("`budget`, `tolerance` and `all` exclude each other: give one")
        return self

    def policy(self) -> "Policy":
        return _policy(*_VALUES(self))


class Policy(PolicyFields):
    """The limits and the aim of a request."""

    @classmethod
    def of(cls, **values: Any) -> Self:
        try:
            return cls(**plain(values))
        except ValidationError as failure:
            raise InputError(describe(failure.errors()[0], cls.model_fields)) from None


_VALUES = attrgetter(*Policy.model_fields)


@lru_cache(256)
def _policy(*values: Any) -> Policy:
    """Most requests repeat a policy."""
    return Policy(**dict(zip(Policy.model_fields, values, strict=True)))
