"""What passes between a gateway and a worker, as plain data that any transport can carry.

Outputs travel as the expert gave them. The gateway aligns them, so `label_map` applies once.
"""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from experts.core.errors import (
    BusyError,
    ExpertError,
    LateError,
    NotRunError,
    OutageError,
    SetupError,
)
from experts.core.types import Input, Options, Output

# How long a call may wait for its turn. A header, so that older workers can ignore it.
PATIENCE_HEADER = "X-Start-Within-Ms"

Results = Sequence[Output | ExpertError]


class _Options(BaseModel):
    """The `Options` that can travel."""

    model_config = ConfigDict(extra="forbid")

    sampling: dict[str, Any] = {}
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    features: dict[str, Any] = {}


class Call(BaseModel):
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


class _Error(BaseModel):
    """An `ExpertError` as data. Workers of the first release send no `fault` or `certain`."""

    kind: Literal["failed", "outage", "busy"]
    summary: str
    detail: str | None = None
    unread: bool = False
    wait_s: Annotated[float, Field(ge=0)] | None = None
    fault: str | None = None
    certain: bool | None = None
    late: bool = False

    def revive(self) -> ExpertError:
        if self.fault == NotRunError.fault:
            return NotRunError(self.summary, self.wait_s, self.detail)
        if self.kind == "busy":
            return BusyError(self.summary, self.wait_s, self.unread, self.detail, self.certain)
        kind = ExpertError if self.kind == "failed" else LateError if self.late else OutageError
        kind = SetupError if self.fault == SetupError.fault else kind
        return kind(self.summary, self.unread, self.detail, self.certain)


class _Answered(BaseModel):
    """The result for an input that got an output."""

    output: Output


class _Failed(BaseModel):
    """The result for one that did not."""

    error: _Error


class _Reply(BaseModel):
    """What a worker sends back."""

    fingerprint: Annotated[str, Field(pattern="^[0-9a-f]{12}$")]
    results: list[Annotated[_Answered | _Failed, Field(union_mode="left_to_right")]] = []
    error: _Error | None = None


def write_reply(fingerprint: str | None, outcome: Results | ExpertError) -> dict[str, Any]:
    """`outcome` is an error if the call failed as a whole."""
    if isinstance(outcome, ExpertError):
        return {"fingerprint": fingerprint} | _write(outcome)
    return {"fingerprint": fingerprint, "results": [_write(result) for result in outcome]}


def _write(result: Output | ExpertError) -> dict[str, Any]:
    if isinstance(result, Output):
        return {"output": result.to_json()}
    error = {"summary": result.summary, "detail": result.detail, "unread": result.unread}
    error |= {"fault": result.fault, "certain": result.certain}
    if isinstance(result, LateError):
        error["late"] = True
    if isinstance(result, BusyError):
        return {"error": {"kind": "busy", "wait_s": result.wait_s} | error}
    return {"error": {"kind": "failed" if result.fault == "input" else "outage"} | error}


def read_reply(data: Any, fingerprint: str | None, count: int) -> list[Output | ExpertError]:
    """The results for `count` inputs. Raises what the expert raised, or an OutageError."""
    try:
        reply = _Reply.model_validate(data)
    except ValidationError:
        raise OutageError("the reply is not a worker's; check `worker`") from None
    if reply.fingerprint != fingerprint:
        raise SetupError(
            f"the worker has other settings for it (fingerprint {reply.fingerprint}, here "
            f"{fingerprint}); start both from the same config"
        )
    if reply.error:
        raise reply.error.revive()
    if len(reply.results) != count:
        raise OutageError(f"the worker gave {len(reply.results)} results for {count} inputs")
    return [r.output if isinstance(r, _Answered) else r.error.revive() for r in reply.results]
