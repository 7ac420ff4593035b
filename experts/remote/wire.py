"""What passes between a gateway and a worker, as plain data that any transport can carry.

Outputs travel as the expert gave them. The gateway aligns them, so `label_map` applies once.
"""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from experts.core.errors import Failure, Fault
from experts.core.expert import Outcome
from experts.core.types import Input, Options, Output

PATIENCE_HEADER = "X-Start-Within-Ms"  # how long a call may wait for its turn


class _Options(BaseModel):
    """The `Options` that can travel."""

    model_config = ConfigDict(extra="forbid")

    sampling: dict[str, Any] = {}
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    features: dict[str, Any] = {}


class CallBody(BaseModel):
    """What a gateway sends."""

    model_config = ConfigDict(extra="forbid")

    expert: str
    inputs: Annotated[list[Any], Field(min_length=1)]  # checked one by one, so that one fails alone
    options: _Options | None = None

    @property
    def chat_options(self) -> Options | None:
        return Options(**dict(self.options)) if self.options else None


def write_call(name: str, inputs: Sequence[Input], options: Options | None) -> dict[str, Any]:
    call: dict[str, Any] = {"expert": name, "inputs": list(inputs)}
    if options is not None:
        call["options"] = {key: getattr(options, key) for key in _Options.model_fields}
    return call


class _Answered(BaseModel):
    """The result for an input that got an output."""

    output: Output


class _Failed(BaseModel):
    """The result for one that did not."""

    error: Failure


class _Reply(BaseModel):
    """What a worker sends back."""

    fingerprint: Annotated[str, Field(pattern="^[0-9a-f]{12}$")]
    results: list[Annotated[_Answered | _Failed, Field(union_mode="left_to_right")]] = []
    error: Failure | None = None


def write_reply(fingerprint: str | None, outcome: Sequence[Outcome] | Failure) -> dict[str, Any]:
    """`outcome` is an error if the call failed as a whole."""
    if isinstance(outcome, Failure):
        return {"fingerprint": fingerprint} | _write(outcome)
    return {"fingerprint": fingerprint, "results": [_write(result) for result in outcome]}


def _write(outcome: Outcome) -> dict[str, Any]:
    return (
        {"output": outcome.to_json()} if isinstance(outcome, Output) else {"error": vars(outcome)}
    )


def read_reply(data: Any, fingerprint: str | None, count: int) -> list[Outcome]:
    """Return the outcomes for `count` inputs. Raises a Failure if the whole call failed."""
    try:
        reply = _Reply.model_validate(data)
    except ValidationError:
        raise Failure(Fault.OUTAGE, "the reply is not a worker's; check `worker`") from None
    if reply.fingerprint != fingerprint:
        raise Failure(
            Fault.SETUP,
            f"the worker has other settings for it (fingerprint {reply.fingerprint}, here "
            f"{fingerprint}); start both from the same config",
        )
    if reply.error:
        raise reply.error
    if len(reply.results) != count:
        raise Failure(
            Fault.OUTAGE, f"the worker gave {len(reply.results)} results for {count} inputs"
        )
    return [r.output if isinstance(r, _Answered) else r.error for r in reply.results]
