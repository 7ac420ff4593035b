"""What a caller asks of a request. The same names serve as JSON fields, flags and arguments."""

from functools import lru_cache
from operator import attrgetter
from typing import Annotated, Any, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from foe_service.core.constants import ROUNDING
from foe_service.core.errors import InputError, describe
from foe_service.core.inputs import plain

Bound = Annotated[float | None, Field(ge=0, strict=True)]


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

    max_cost: Bound = Field(None, description="The most that the request may cost.")
    budget: Bound = Field(None, description="The most that requests may cost on average.")
    tolerance: Bound = Field(
        None, description="Spend the least that is certified to be this close to asking everyone."
    )
    min_accuracy: Annotated[float | None, Field(gt=0, lt=1, strict=True)] = Field(
        None, description="Answer only where at least this share of answers is certified right."
    )
    deadline_ms: Annotated[float | None, Field(gt=0, strict=True)] = Field(
        None, description="Answer by then with what has arrived."
    )
    all: bool = Field(False, description="Ask every expert.")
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

    def or_else(self, default: "Policy | None") -> "Policy":
        """Return it as it is if it has an aim, and else the default under its own limits."""
        if default is None or self.all or self.budget is not None or self.tolerance is not None:
            return self
        return default.model_copy(update=self.model_dump(exclude_defaults=True))

    @property
    def aim(self) -> "Policy":
        """The same with no limits."""
        return Policy.of(budget=self.budget, tolerance=self.tolerance, all=self.all)

    @property
    def name(self) -> str:
        given = self.model_dump(exclude_defaults=True).items()
        return ", ".join(k if v is True else f"{k} {v:g}" for k, v in given) or "default policy"


_VALUES = attrgetter(*Policy.model_fields)


@lru_cache(256)
def _policy(*values: Any) -> Policy:
    """Most requests repeat a policy."""
    return Policy(**dict(zip(Policy.model_fields, values, strict=True)))


def check_affords(name: str, given: float | None, least: float) -> None:
    """Refuse a `max_cost` or a `budget` that is below the cheapest call."""
    if given is not None and given * ROUNDING < least:
        raise InputError(
            f"`{name}` is {given:.12g}, which affords no expert; "
            f"the least that would do is {least:.12g}",
            param=name,
        )


def under_ceiling(
    max_cost: float | None, ceiling: float | None, least: float
) -> tuple[float | None, tuple[str, ...]]:
    """Return the lower of a caller's cap and the server's, with a note if the caller's gave way.

    The ceiling limits a request and leaves its aim alone: it is no invitation to spend.
    """
    if ceiling is None or (max_cost is not None and max_cost <= ceiling):
        return max_cost, ()
    note = f"`max_cost` is at most {ceiling:.12g} on this server"
    if ceiling * ROUNDING < least:
        raise InputError(
            f"{note}, which affords no expert for this input; "
            f"the least that would do is {least:.12g}",
            param="max_cost",
        )
    return ceiling, () if max_cost is None else (note,)
