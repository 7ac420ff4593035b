"""The kinds of expert that `foe.yaml` may name, each with the class of its settings."""

from collections.abc import Callable
from typing import Any, Literal

from pydantic import field_serializer

from experts.core.errors import Failure
from experts.specs.base import Spec
from experts.specs.remote import OipSpec, OpenAISpec, TeiSpec
from experts.specs.transformers import TransformersSpec


class PythonSpec(Spec):
    """A function of the user's."""

    identity = Spec.identity | {"call"}

    kind: Literal["python"]
    call: str | Callable[..., Any]  # a config made in Python may hold the function itself

    @field_serializer("call")
    def _by_name(self, call: str | Callable[..., Any]) -> str:
        named = call if hasattr(call, "__qualname__") else type(call)
        return call if isinstance(call, str) else f"{named.__module__}:{named.__qualname__}"

    def retry_in_s(self, failure: Failure, attempts: int) -> float | None:
        """Never repeat a call that may have run: the function may spend money on each."""
        return None if failure.billed else super().retry_in_s(failure, attempts)


KINDS: dict[str | None, type[Spec]] = {
    None: Spec,
    "oip": OipSpec,
    "openai": OpenAISpec,
    "python": PythonSpec,
    "tei": TeiSpec,
    "transformers": TransformersSpec,
}
