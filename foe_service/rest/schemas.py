"""The bodies of requests and replies, as OpenAPI shows them."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, SkipValidation

from experts.core.types import Amount, Input, Name, Output
from foe_service.core.policy import PolicyFields
from foe_service.core.prediction import EXAMPLE, Prediction
from foe_service.rest.asgi.callers import MAX_CONVERSATION

MAX_INPUTS = 1000

# `check_input` does the checking, for files and requests alike.
AnyInput = Annotated[
    SkipValidation[Input | tuple[str, str]],
    Field(
        description='Text, chat messages, numbers, a pair, texts by name or {"image": "data:…"}.'
    ),
]
Id = Annotated[Name | None, Field(description="It is echoed, and seeds a budget's draw.")]
Conversation = Annotated[
    Annotated[Name, Field(max_length=MAX_CONVERSATION)] | None,
    Field(description="The conversation that this is a turn of."),
]


class Routed(PolicyFields):
    """A policy, and where the request goes."""

    model: str | None = Field(None, description="A route, one of its aliases, or ROUTE/EXPERT.")


class PredictBody(Routed):
    """One input, and a policy."""

    input: AnyInput
    id: Id = None
    conversation: Conversation = None


class BatchBody(Routed):
    """Many inputs, and one policy for each of them."""

    inputs: Annotated[list[AnyInput], Field(max_length=MAX_INPUTS)]
    ids: Annotated[list[Id] | None, Field(max_length=MAX_INPUTS)] = None


class PlanBody(Routed):
    """The outputs so far, and a policy."""

    outputs: dict[str, SkipValidation[Output | None]] = Field(
        {}, description="What each expert has said so far; null if it failed."
    )
    token_caps: dict[str, Annotated[int, Field(ge=1, le=10**9)]] | None = Field(
        None, description="The caps that those were asked under. Send {} at first to be given any."
    )
    replaced_cost: Amount = Field(0, description="As in the last reply, if it had one.")
    input: AnyInput | None = None
    id: Id = None


class Problem(BaseModel):
    """RFC 9457 problem details."""

    model_config = ConfigDict(extra="allow")

    type: str = "about:blank"
    title: str
    status: int
    detail: str


class Predictions(BaseModel):
    """One prediction for each input, in order."""

    predictions: list[Prediction]


class PlanReply(Prediction):
    """The answer so far, and whom to ask next."""

    model_config = ConfigDict(json_schema_extra={"examples": [EXAMPLE | {"next": []}]})

    next: list[str] = Field(description="Whom to ask now; empty when done.")
    replaced_cost: float | None = Field(
        None, description="What the cut-off calls that are asked again cost. Send it back."
    )
