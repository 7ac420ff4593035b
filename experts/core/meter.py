"""What a call can cost at most, and what it did cost.

No tokenizer is at hand for a remote model, so a prompt is bounded by its bytes: no tokenizer in use
makes more than one token of a byte.
"""

import json
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from pydantic import model_validator
from pydantic.dataclasses import dataclass as checked_dataclass

from experts.core.chat import Usage
from experts.core.errors import Failure
from experts.core.inputs import PLACEHOLDER, as_messages, media_in
from experts.core.types import STRICT, Amount, Input, Options, Output

CHAT_TOKENS = 64  # for what a server's chat template adds, such as a default system message
MESSAGE_TOKENS = 8  # for each message's role and markers
MEDIA_TOKENS = 50_000  # for each image: the costliest providers count tens of thousands
NUMBER_BYTES = 26  # the longest float in JSON, with its comma
FEATURE_TOKENS = 512  # for the instructions that a server wraps tools or a schema in
BYTES_PER_TOKEN = 4  # usually, in English
USUAL_REPLY = 1024  # the tokens that a limit must afford, for an expert with no cap to be planned
LONGEST_REPLY = 128_000  # the tokens that such an expert is taken to write at most
SHORTEST_CAP = 16  # the least that every API takes
MEDIA_BYTES = 4000  # the text that an image usually costs as much as


class Size(NamedTuple):
    """How large an input is, before any prompt template."""

    most_tokens: int
    input_bytes: int  # with no worst-case padding
    feature_bytes: int  # of its tools and its format

    @classmethod
    def of(cls, item: Input, options: Options | None = None) -> Self:
        if isinstance(item, list) and item and not isinstance(item[0], dict):
            length, media = MESSAGE_TOKENS + NUMBER_BYTES * len(item), 0
        else:
            lengths, counts = zip(*map(_measure_message, as_messages(item)), strict=True)
            length, media = sum(lengths), sum(counts)
        features = _bytes(options.features) if options and options.features else 0
        most = length + MEDIA_TOKENS * media + (features and FEATURE_TOKENS + features)
        return cls(most, length + MEDIA_BYTES * media, features)

    @property
    def likely_tokens(self) -> float:
        return (self.input_bytes + self.feature_bytes) / BYTES_PER_TOKEN


def size_of(item: Input, options: Options | None = None) -> int:
    """Return the most tokens that an input makes, before any prompt template."""
    return Size.of(item, options).most_tokens


def _measure_message(message: dict[str, Any]) -> tuple[int, int]:
    """Return the bytes of a message's texts, and the number of its other parts."""
    length, media = MESSAGE_TOKENS, 0
    for key, value in message.items():
        if key == "content" and isinstance(value, list):
            media = len(media_in(message))
            length += sum(_bytes(part.get("text")) + 1 for part in value) - 1
        elif key != "role":
            length += _bytes(value)
    return length, media


def _bytes(value: Any) -> int:
    text = value if isinstance(value, str) else json.dumps(value)
    return len(text) if text.isascii() else len(text.encode(errors="surrogatepass"))


@checked_dataclass(frozen=True, config=STRICT)
class Price:
    """What a call costs, in any one unit."""

    per_call: Amount = 1.0
    per_million_input_tokens: Amount | None = None
    per_million_output_tokens: Amount | None = None
    per_million_cached_input_tokens: Amount | None = None  # without it, they cost as other input

    @model_validator(mode="after")
    def _cache_is_cheaper(self) -> Self:
        """A reservation counts every token at the full price."""
        if (self.per_million_cached_input_tokens or 0) > (self.per_million_input_tokens or 0):
            raise ValueError(
                "`per_million_cached_input_tokens` should be at most `per_million_input_tokens`"
            )
        return self

    @model_validator(mode="before")
    @classmethod
    def _tokens_replace_the_call(cls, data: Any) -> Any:
        """With a token price, `per_call` is 0 unless it is given."""
        given = None if getattr(data, "args", ()) else getattr(data, "kwargs", data)
        if isinstance(given, dict) and any(price is not None for price in given.values()):
            given = {"per_call": 0} | given
            return given if isinstance(data, dict) else type(data)((), given)
        return data

    @property
    def by_token(self) -> bool:
        return bool(self.per_million_input_tokens or self.per_million_output_tokens)

    def of(self, input_tokens: Any, output_tokens: Any, cached_tokens: Any = 0) -> Any:
        """For counts, or for arrays of them. The cached tokens are among the input's."""
        full, cached = self.per_million_input_tokens or 0, self.per_million_cached_input_tokens
        reading = input_tokens * full - cached_tokens * (0 if cached is None else full - cached)
        writing = output_tokens * (self.per_million_output_tokens or 0)
        return self.per_call + (reading + writing) / 1e6

    def to_json(self) -> dict[str, float]:
        return {name: price for name, price in vars(self).items() if price is not None}


@dataclass(frozen=True)
class Meter:
    """One expert's price, with the bounds on its tokens. A `size` may also be an array of sizes."""

    price: Price
    max_output_tokens: int
    prompt_bytes: int = 0
    copies: int = 1  # how often the prompt holds the input
    takes_options: bool = field(default=False, compare=False)  # a caller can lower its cap
    # With no cap of its own, it may write this much. A limit then sets the largest cap that it
    # affords, and `max_output_tokens` is only what a plan sets aside.
    ceiling: int | None = field(default=None, compare=False)
    choices: int = field(default=1, metadata={"derived": True})
    hidden_tokens: int = field(default=0, metadata={"derived": True})

    @classmethod
    def of(cls, price: Price, max_output_tokens: int | None, prompt: str | None) -> Self:
        meter = cls(price, max_output_tokens or USUAL_REPLY)
        if max_output_tokens is None:
            meter = replace(meter, ceiling=LONGEST_REPLY)
        if prompt is None:
            return meter
        return replace(meter, prompt_bytes=_bytes(prompt), copies=max(prompt.count(PLACEHOLDER), 1))

    @property
    def longest(self) -> int:
        """The most tokens that one reply can have."""
        return self.ceiling or self.max_output_tokens

    def under(self, options: Options | None) -> Self:
        """Return the meter for a caller who may have asked for a shorter reply, or for several."""
        if options is None or not self.takes_options:
            return self
        meter, cap = self, options.max_output_tokens
        if options.choices > 1 or options.hidden_tokens:
            meter = replace(self, choices=options.choices, hidden_tokens=options.hidden_tokens)
        if self.ceiling and cap and cap > self.max_output_tokens:
            return replace(meter, ceiling=cap)
        return meter.capped(cap)

    def capped(self, token_cap: int | None) -> Self:
        if token_cap is None or token_cap >= self.longest:
            return self
        return replace(self, max_output_tokens=token_cap, ceiling=None)

    def cut_at(self, output: Output, token_cap: int, size: int) -> Output:
        """Return a longer recorded output with the usage that it would have had under this cap."""
        share = token_cap / (output.output_tokens or token_cap)
        return replace(
            output,
            truncated=True,
            output_tokens=token_cap,
            cost=output.cost and float(self.costs(output.usage, size, token_cap)),
            latency_ms=output.latency_ms and output.latency_ms * share,
        )

    def max_input_tokens(self, size: Any) -> Any:
        return CHAT_TOKENS + self.prompt_bytes + self.copies * size + self.hidden_tokens

    def worst(self, size: Any, tokens: Any = None) -> Any:
        """Return the most that a call can cost, if it writes `max_output_tokens` or that many."""
        tokens = self.max_output_tokens if tokens is None else tokens
        return self.price.of(self.max_input_tokens(size), self.choices * tokens)

    def least(self, size: int) -> float:
        """Return the least money under which a call can be made at all."""
        return self.worst(size, SHORTEST_CAP if self.ceiling else None)

    def largest_cap(self, money: float, size: int) -> int:
        """Return the most output tokens that this much pays for."""
        per_token = self.choices * (self.price.per_million_output_tokens or 0) / 1e6
        if not per_token:
            return self.longest
        return min(int((money - self.worst(size, 0)) / per_token + 1e-6), self.longest)

    def charge(self, result: Output | Failure | None, size: int, written: int = 0) -> float:
        """Return what one call costs. None stands for a call that was given up.

        `written` is how many characters of the reply had come, in case no usage has.
        """
        if isinstance(result, Failure) and not result.billed:
            return 0.0
        usage = Usage() if result is None else result.usage
        if usage.cost is None and not self.price.by_token:
            return self.price.per_call
        if self.ceiling and usage.output_tokens is None:
            tokens = min(max(written // BYTES_PER_TOKEN, self.max_output_tokens), self.ceiling)
            usage = usage._replace(output_tokens=self.choices * tokens)
        return float(self.costs(usage, size))

    def costs(self, usage: Any, size: Any, token_cap: Any = math.inf) -> Any:
        """Return what calls cost, or would have cost had they been cut off at `token_cap`.

        `usage` is a `Usage`, or an array whose first axis is one. A reported cost is believed.
        Tokens that are not reported count at their bound.
        """
        import numpy as np

        cost, read, written, cached = np.asarray(usage, float)
        cached = np.nan_to_num(np.minimum(cached, read))
        is_cut = written > token_cap
        bound = self.max_input_tokens(size) - self.hidden_tokens if self.price.by_token else 0
        read = np.where(np.isnan(read), bound, read)
        written = np.where(
            np.isnan(written), self.choices * np.minimum(self.max_output_tokens, token_cap), written
        )
        kept = np.minimum(written, token_cap)
        written = written.clip(min=1)
        if self.price.by_token:
            share = self.price.of(read, kept) / (self.price.of(read, written) + 1e-300)
        else:
            share = (read + kept) / (read + written)
        reported = cost * np.where(is_cut, share, 1)
        return np.where(np.isnan(cost), self.price.of(read, kept, cached), reported)

    def exceeded_by(self, output: Output, size: int) -> str | None:
        """Say how the reported usage broke the bounds that reservations rest on, if it did."""
        if (output.output_tokens or 0) > self.choices * self.longest:
            return f"wrote {output.output_tokens} tokens, over its cap of {self.longest}"
        most = self.max_input_tokens(size)
        if (output.input_tokens or 0) > most:
            return f"counted {output.input_tokens} input tokens, over the {most} reserved"
        return None
