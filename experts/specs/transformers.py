"""The settings of the `transformers` kind."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, JsonValue, field_validator

from experts.core.types import Options
from experts.specs.base import Spec

Variables = dict[str, JsonValue]


class TransformersSpec(Spec):
    """A model that `transformers` loads in this process."""

    # The settings that only a language model has.
    prompting: ClassVar[set[str]] = {"prompt", "max_output_tokens", "temperature", "embedding"}
    prompting |= {"reasoning_effort", "extra_body"}
    identity = Spec.identity | {"model", "max_input_tokens", "precision"} | prompting
    identity |= {"hypothesis_template"}

    takes_options = True

    kind: Literal["transformers"]
    model: str
    device: str = "auto"
    # Not half precision on a GPU by default: an expert would answer differently where it is moved.
    precision: Literal["float32", "bfloat16", "float16", "int8"] = "float32"
    max_batch_tokens: Annotated[int, Field(ge=1)] | None = None
    max_input_tokens: Annotated[int, Field(ge=1)] | None = None
    hypothesis_template: str | None = None  # makes an NLI model a zero-shot classifier
    prompt: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] = 256
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    embedding: bool = False
    reasoning_effort: str | None = None
    # As vLLM takes them, so that an expert moves between the two kinds unchanged.
    extra_body: dict[Literal["chat_template_kwargs"], Variables] = Field(default_factory=dict)

    @field_validator("hypothesis_template")
    @classmethod
    def _has_a_gap(cls, template: str | None) -> str | None:
        if template is not None and "{}" not in template:
            raise ValueError('should have {} where the label goes, as in "This example is {}."')
        return template

    def honours(self, need: str) -> bool:
        return False  # its sampling has no penalties

    def varies(self, options: Options | None = None) -> bool:
        return (options or Options()).temperature(self.temperature) > 0
