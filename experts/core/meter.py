"""What a call can cost at most, and what it did cost.

No tokenizer is at hand for a remote model, so a prompt is bounded by its bytes: no tokenizer in use
makes more than one token of a byte.
"""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Self

from experts.core.errors import Failure
from experts.core.prompts import PLACEHOLDER, media_in, messages_for
from experts.core.types import Input, Options, Output, Price

CHAT_TOKENS = 64  # for what a server's chat template adds, such as a default system message
MESSAGE_TOKENS = 8  # for each message's role and markers
MEDIA_TOKENS = 50_000  # for each image: the costliest providers count tens of thousands
NUMBER_BYTES = 26  # the longest float in JSON, with its comma
FEATURE_TOKENS = 512  # for the instructions that a server wraps tools or a schema in
BYTES_PER_TOKEN = 4  # usually, in English
MEDIA_BYTES = 4000  # the text that an image usually costs as much as


def size_of(item: Input, options: Options | None = None) -> int:
    """The most tokens that an input makes, before any prompt template."""
    if isinstance(item, list) and item and not isinstance(item[0], dict):
        return MESSAGE_TOKENS + NUMBER_BYTES * len(item)
    size = 0
    for message in messages_for(None, item):
        content = message.get("content")
        parts = content if isinstance(content, list) else [{"text": content}]
        others = (value for key, value in message.items() if key not in ("role", "content"))
        size += sum(map(_bytes, [*(part.get("text") for part in parts), *others]))
        size += MESSAGE_TOKENS + MEDIA_TOKENS * len(media_in(message))
    if options and options.features:
        size += FEATURE_TOKENS + _bytes(options.features)
    return size


def lengths_of(item: Input, options: Options | None = None) -> tuple[int, int]:
    """The bytes of an input, and of its tools and format, without the padding for a worst case."""
    media = sum(len(media_in(message)) for message in messages_for(None, item))
    features = _bytes(options.features) if options and options.features else 0
    return size_of(item) - media * (MEDIA_TOKENS - MEDIA_BYTES), features


def _bytes(value: Any) -> int:
    text = value if isinstance(value, str) else json.dumps(value)
    return len(text.encode(errors="surrogatepass"))


@dataclass(frozen=True)
class Meter:
    """One expert's price, with the bounds on its tokens. A `size` may also be an array of sizes."""

    price: Price
    max_output_tokens: int
    prompt_bytes: int = 0
    copies: int = 1  # how often the prompt holds the input
    takes_options: bool = field(default=False, compare=False)  # a caller can lower its cap

    @classmethod
    def of(cls, price: Price, max_output_tokens: int, prompt: str | None) -> Self:
        if prompt is None:
            return cls(price, max_output_tokens)
        return cls(price, max_output_tokens, _bytes(prompt), max(prompt.count(PLACEHOLDER), 1))

    def under(self, options: Options | None) -> Self:
        """For a caller who may have asked for a shorter reply."""
        if options is None or not self.takes_options:
            return self
        return self.capped(options.max_output_tokens)

    def capped(self, token_cap: int | None) -> Self:
        if token_cap is None or token_cap >= self.max_output_tokens:
            return self
        return replace(self, max_output_tokens=token_cap)

    def cut_at(self, output: Output, token_cap: int, size: int) -> Output:
        """A recorded output, with the usage that it would have had under a lower cap."""
        if (written := output.output_tokens or 0) <= token_cap:
            return output
        bound = self.max_input_tokens(size) if self.price.by_token else 0
        read = bound if output.input_tokens is None else output.input_tokens
        return replace(
            output,
            truncated=True,
            output_tokens=token_cap,
            cost=output.cost and output.cost * self.share_paid(read, written, token_cap),
            latency_ms=output.latency_ms and output.latency_ms * token_cap / written,
        )

    def share_paid(self, read: Any, written: Any, token_cap: Any) -> Any:
        """Of a call's charge, had it been cut off at the cap. For counts, or for arrays of them."""
        if self.price.by_token:
            return self.price.of(read, token_cap) / (self.price.of(read, written) + 1e-300)
        return (read + token_cap) / (read + written)

    def max_input_tokens(self, size: Any) -> Any:
        return CHAT_TOKENS + self.prompt_bytes + self.copies * size

    def worst(self, size: Any) -> Any:
        """What to reserve before a call."""
        return self.price.of(self.max_input_tokens(size), self.max_output_tokens)

    def charge(self, result: Output | Exception | None, size: int) -> float:
        """An output that reports its cost is believed. Tokens not reported count at their bound."""
        if isinstance(result, Failure) and not result.billed:
            return 0.0
        if not isinstance(result, Output):
            return self.worst(size)
        if result.cost is not None:
            return result.cost
        if not self.price.by_token:
            return self.price.per_call
        read, written = result.input_tokens, result.output_tokens
        return self.price.of(
            self.max_input_tokens(size) if read is None else read,
            self.max_output_tokens if written is None else written,
            min(result.cached_input_tokens or 0, read or 0),
        )

    def exceeded_by(self, output: Output, size: int) -> str | None:
        """How reported usage broke the bounds that reservations rest on, if it did."""
        if (output.output_tokens or 0) > self.max_output_tokens:
            return f"wrote {output.output_tokens} tokens, over its cap of {self.max_output_tokens}"
        if (output.input_tokens or 0) > (most := self.max_input_tokens(size)):
            return f"counted {output.input_tokens} input tokens, over the {most} reserved"
        return None
