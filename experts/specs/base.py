"""The settings that every kind of expert has."""

import hashlib
import json
import random
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from experts.core.drafts import ANSWERS, has_drafts, with_drafts
from experts.core.errors import Failure
from experts.core.meter import USUAL_REPLY, Meter
from experts.core.parsing.parser import OutputParser
from experts.core.price import Price
from experts.core.types import PENALTIES, STRICT, Input, Options
from experts.specs.urls import Urls

MAX_SAMPLES = 32
MAX_WAIT_S = 60  # that a server may ask for before a retry
ABILITIES = ("tools", "response_format", "images")
TokenCap = Annotated[int, Field(ge=1, le=10**9)]
FIRST_WAIT_S = 0.5  # where a server names none; it doubles with each attempt


class Spec(BaseModel):
    """An expert without a `kind`, which exists only in records."""

    model_config = STRICT | ConfigDict(frozen=True, use_attribute_docstrings=True)
    # The settings that change what the expert answers.
    identity: ClassVar[set[str]] = {"kind", "label_map", "version", "reads"}
    takes_options: ClassVar[bool] = False
    takes_any_text: ClassVar[bool] = False
    takes_drafts: ClassVar[bool] = True

    kind: str | None = None
    """How it is called. With none, its outputs come from records or from `/v1/plan`'s caller."""
    cost: Price = Price()
    """Its price, in any unit that all experts share."""
    label_map: dict[str, str] = {}
    """Maps its labels to yours. Several may map to one."""
    version: str | None = None
    """Any name. Change it when the model changes behind the same settings."""
    domain: str | None = None
    """What it is the expert for, under `metric: domain` and in `foe compare`. Unset, its name."""
    timeout_s: Annotated[float, Field(gt=0)] = 60
    """How long a call may be silent, for each of its inputs."""
    batch_size: Annotated[int, Field(ge=1)] = 32
    """How many inputs go in one call or batch.

    That is a call of `foe collect`, a joined request to a server, or a batch of a `transformers`
    model. If it is unset, a text classifier on a GPU takes up to 1,024 in a batch.
    """
    concurrency: Annotated[int, Field(ge=1, le=1024)] | None = None
    """How many calls may run at once on each replica. Unset, `foe collect` makes 4, a plain
    function gets 4 threads, and a server allows 256, or a quarter of `max_queue` if that is more.
    """
    breaker_failures: Annotated[int, Field(ge=1)] = 5
    """How many failures in a row take a replica out of service."""
    breaker_wait_s: Annotated[float, Field(gt=0, le=3600)] = 2
    """How long until it is first tried again."""
    ping_s: Annotated[float, Field(ge=0)] = 2
    """The time between free health checks while it is idle, or 0 for none."""
    max_output_tokens: TokenCap | None = USUAL_REPLY
    """The cap on a reply's tokens, for which money is reserved."""
    samples: Annotated[int, Field(ge=1, le=MAX_SAMPLES)] = 1
    """How many times it may be asked about one input, up to 32.

    Its answers must vary, so a language model needs a temperature above 0. A `python` function is
    given the same input again, perhaps in the same list, and should draw anew each time.
    """
    reads: tuple[str, ...] = ()
    """The experts whose outputs it is given."""
    cut_off: bool | None = None
    """Whether the planner may lower its token cap. Unset, it may if output tokens have a price."""
    worker: Urls = ()
    """The address of the `foe worker` that hosts it, or of several."""
    retries: Annotated[int, Field(ge=0, le=10)] = 2
    """How many times a failed call may be retried."""
    max_queue: Annotated[int, Field(ge=1)] = 256
    """How many of its inputs a worker holds, including those that are running."""
    warm_up: str | None = None
    """A text that it can answer, for a worker's warm-up and for probes."""

    _price_entry: str | None = None

    @field_validator("worker")
    @classmethod
    def _can_be_hosted(cls, urls: tuple[str, ...], info: ValidationInfo) -> tuple[str, ...]:
        if urls and info.data.get("kind") is None:
            raise ValueError("needs a `kind` beside it, and that kind's settings")
        return urls

    @model_validator(mode="after")
    def _can_be_asked_so(self) -> Self:
        if self.cut_off and self.kind and not self.takes_options:
            raise ValueError(f"`cut_off` needs a token cap, which the kind `{self.kind}` lacks")
        if self.reads and not self.takes_drafts:
            raise ValueError(f"`reads` needs a prompt, which the kind `{self.kind}` lacks")
        if self.reads and (getattr(self, "prompt", None) or "").count(ANSWERS) > 1:
            raise ValueError(f"`prompt` should have {ANSWERS} only once")
        if self.samples > 1 and not self.varies():
            fix = "set `temperature` above 0" if self.takes_options else "leave it out"
            raise ValueError(f"`samples` would pay for the same answer again; {fix}")
        return self

    @property
    def price_entry(self) -> str | None:
        """The catalogue's entry that its `cost` comes from, if it does."""
        return self._price_entry

    def priced(self, cost: Price, entry: str) -> Self:
        spec = self.model_copy(update={"cost": cost})
        spec._price_entry = entry
        return spec

    @property
    def may_be_cut_off(self) -> bool:
        """Whether the planner may lower its cap on output tokens."""
        if self.cut_off is not None:
            return self.cut_off
        return bool(self.cost.per_million_output_tokens) and (self.takes_options or not self.kind)

    def varies(self, options: Options | None = None) -> bool:
        """Whether asking it again may give another answer."""
        return True

    @property
    def fingerprint(self) -> str | None:
        if self.kind is None:
            return None
        return hashlib.sha256(json.dumps(self._marks(), sort_keys=True).encode()).hexdigest()[:12]

    def _marks(self) -> dict[str, Any]:
        """Defaults are left out, so that a setting added later changes no stored fingerprint."""
        return self.model_dump(include=self.identity, exclude_defaults=True)

    @property
    def meter(self) -> Meter:
        meter = Meter.of(self.cost, self.max_output_tokens, getattr(self, "prompt", None))
        return replace(meter, takes_options=self.takes_options)

    @property
    def max_concurrency(self) -> int:
        """How many batches `collect` asks at once, and how many threads a plain function gets."""
        return self.concurrency or 4

    def as_probe(self, item: Input, parser: OutputParser) -> Input:
        """Return an input that is in no request, with made-up drafts if it is a reader."""
        if not self.reads or has_drafts(item):
            return item
        return with_drafts(item, dict.fromkeys(self.reads, parser.made_up_output))

    def honours(self, need: str) -> bool:
        """Return whether a chat that needs this, such as `tools`, may be sent to it."""
        return need in PENALTIES  # sampling settings mean nothing to an expert that does not sample

    def cannot_say(self, options: Options) -> tuple[str, str] | None:
        """Return a field of the chat that cannot be put to this expert, and why."""
        return options.original.untranslatable if options.original else None

    def retry_in_s(self, failure: Failure, attempts: int) -> float | None:
        """Return how long to wait before asking again, or None to let the failure stand."""
        if not failure.retry or attempts > self.retries:
            return None
        if failure.wait_s is None:
            # Calls that were turned away together should not come back together.
            return FIRST_WAIT_S * 2 ** (attempts - 1) * random.uniform(1, 1.25)
        return failure.wait_s if failure.wait_s <= min(self.timeout_s, MAX_WAIT_S) else None
