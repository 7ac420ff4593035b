"""What a call can cost at most, and what it did cost.

No tokenizer is at hand for a remote model, so a prompt is bounded by its bytes: no tokenizer in use
makes more than one token of a byte.
"""

import json
import math
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self, cast

from experts.core.chat import Usage
from experts.core.drafts import INSTRUCTION, Unpacked, has_drafts
from experts.core.errors import Failure
from experts.core.inputs import PLACEHOLDER, as_messages, media_in
from experts.core.price import Price
from experts.core.types import Input, Options, Output

CHAT_TOKENS = 64  # for what a server's chat template adds, such as a default system message
MESSAGE_TOKENS = 8  # for each message's role and markers
MEDIA_TOKENS = 50_000  # for each image: the costliest providers count tens of thousands
NUMBER_BYTES = 26  # the longest float in JSON, with its comma
FEATURE_TOKENS = 512  # for the instructions that a server wraps tools or a schema in
BYTES_PER_TOKEN = 4  # usually, in English
USUAL_REPLY = 1024  # the tokens that a limit must afford, for an expert with no cap to be planned
LONGEST_REPLY = 128_000  # the tokens that such an expert is taken to write at most
LIKELY_REPLY = 256  # the tokens that it is taken to write, until it has written anything
SHORTEST_CAP = 16  # the least that every API takes
MEDIA_BYTES = 4000  # the text that an image usually costs as much as


class Size(NamedTuple):
    """How large an input is, before any prompt template."""

    most_tokens: int
    input_bytes: float  # with no worst-case padding
    feature_bytes: int  # of its tools and its format

    @classmethod
    def of(cls, item: Input, options: Options | None = None) -> Self:
        if has_drafts(item):
            item, quoted = Unpacked.of(item)
            return cls.of(item, options).with_drafts(quoted or "")
        if isinstance(item, list) and item and not isinstance(item[0], dict):
            length, media = MESSAGE_TOKENS + NUMBER_BYTES * len(item), 0
        else:
            lengths, counts = zip(*map(_measure_message, as_messages(item)), strict=True)
            length, media = sum(lengths), sum(counts)
        features = _bytes(options.features) if options and options.features else 0
        most = length + MEDIA_TOKENS * media + (features and FEATURE_TOKENS + features)
        return cls(most, length + MEDIA_BYTES * media, features)

    def with_drafts(self, quoted: str) -> Self:
        added = _bytes(quoted)
        most = self.most_tokens + added + len(INSTRUCTION) + MESSAGE_TOKENS
        return self._replace(most_tokens=most, input_bytes=self.input_bytes + added)

    @property
    def length(self) -> float:
        return self.input_bytes + self.feature_bytes

    @property
    def likely_tokens(self) -> float:
        return self.length / BYTES_PER_TOKEN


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


class Charge(NamedTuple):
    """What a call is booked at."""

    cost: float
    is_estimated: bool = False  # its tokens were not reported


@dataclass(frozen=True)
class Meter:
    """One expert's price, with the bounds on its tokens. A `bound` may also be an array of them."""

    price: Price
    max_output_tokens: int
    prompt_bytes: int = 0
    copies: int = 1  # how often the prompt holds the input
    takes_options: bool = field(default=False, compare=False)  # a caller can lower its cap
    # With no cap of its own, it may write this much. A limit then sets the largest cap that it
    # affords, and `max_output_tokens` is only what a plan sets aside.
    ceiling: int | None = field(default=None, compare=False)
    choices: int = field(default=1, metadata={"derived": True})
    # The input's tokens beyond its size's bound, or below it where a provider has counted some.
    hidden_tokens: int = field(default=0, metadata={"derived": True})
    draft_tokens: int = field(default=0, metadata={"derived": True})  # for drafts not yet written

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

    def cut_at(self, output: Output, token_cap: int, size: Size) -> Output:
        """Return a longer recorded output with the usage that it would have had under this cap."""
        share = token_cap / (output.output_tokens or token_cap)
        usage = self.completed(output.usage, size.likely_tokens, output.bytes_written)
        return replace(
            output,
            truncated=True,
            output_tokens=token_cap,
            cost=output.cost and float(self.costs(usage, token_cap)),
            latency_ms=output.latency_ms and output.latency_ms * share,
        )

    def max_input_tokens(self, bound: Any) -> Any:
        """Return the most tokens that a call reads, given its input's `most_tokens`."""
        added = CHAT_TOKENS + self.prompt_bytes + self.hidden_tokens + self.draft_tokens
        return added + self.copies * bound

    def likely_input_tokens(self, tokens: Any) -> Any:
        """Likewise, the likely number, given the input's `likely_tokens`."""
        return self.prompt_bytes / BYTES_PER_TOKEN + self.copies * tokens

    def worst(self, bound: Any, tokens: Any = None) -> Any:
        """Return the most that a call can cost, if it writes `max_output_tokens` or that many."""
        tokens = self.max_output_tokens if tokens is None else tokens
        return self.price.at_most(self.max_input_tokens(bound), self.choices * tokens)

    def least(self, bound: int) -> float:
        """Return the least money under which a call can be made at all."""
        return self.worst(bound, SHORTEST_CAP if self.ceiling else None)

    def largest_cap(self, money: float, bound: int) -> int:
        """Return the most output tokens that this much pays for."""
        reading = self.worst(bound, 0)
        writing = self.worst(bound, self.longest) - reading
        if not writing:
            return self.longest
        return min(int((money - reading) / writing * self.longest + 1e-6), self.longest)

    def charge(self, result: Output | Failure | None, size: Size, written: float = 0) -> Charge:
        """Return what one call costs. None stands for a call that gave nothing, or was given up.

        `written` is the bytes of a reply that did not become an output.
        """
        if isinstance(result, Failure) and not result.billed:
            return Charge(0.0)
        usage = Usage() if result is None else result.usage
        if usage.cost is not None or not self.price.by_token:
            return Charge(self.price.per_call if usage.cost is None else usage.cost)
        is_estimated = usage.input_tokens is None or usage.output_tokens is None
        if is_estimated and isinstance(result, Output):
            written = result.bytes_written
        cost = self.costs(self.completed(usage, size.likely_tokens, written))
        return Charge(float(cost), is_estimated)

    def completed(self, usage: Any, likely_tokens: Any, written: Any) -> Usage:
        """Return a usage, with an estimate in the place of each count that was not reported.

        `usage` may be an array whose first axis is one. `written` is the reply's bytes, and NaN
        stands for as many as it may write.
        """
        import numpy as np

        cost, read, wrote, *parts = np.asarray(usage, float)
        read = np.where(np.isnan(read), self.likely_input_tokens(likely_tokens), read)
        most = np.where(np.isnan(written), self.max_output_tokens, self.longest)
        guess = self.choices * np.fmin(np.ceil(written / BYTES_PER_TOKEN), most)
        cached = np.minimum(np.fmax(parts[0], 0), read)
        stored = np.minimum(np.fmax(parts[1], 0), read - cached)
        long = np.minimum(np.fmax(parts[2], 0), stored)
        counts: Any = read, np.where(np.isnan(wrote), guess, wrote), cached, stored, long
        return Usage(cost, *counts)

    def costs(self, completed: Usage, token_cap: Any = math.inf) -> Any:
        """Return what calls cost, or would have cost had they been cut off at `token_cap`.

        A reported cost is believed.
        """
        import numpy as np

        cost, read, written, *parts = cast(Any, completed)
        kept = np.minimum(written, token_cap)
        if self.price.by_token:
            share = self.price.of(read, kept) / (self.price.of(read, written) + 1e-300)
        else:
            share = (read + kept) / (read + written + 1e-300)
        reported = cost * np.where(written > token_cap, share, 1)
        return np.where(np.isnan(cost), self.price.of(read, kept, *parts), reported)

    def exceeded_by(self, output: Output, bound: int) -> str | None:
        """Say how the reported usage broke a reservation's bounds, and what to check, if it did."""
        if (output.output_tokens or 0) > self.choices * self.longest:
            return (
                f"wrote {output.output_tokens} tokens, over its cap of {self.longest}; check its "
                "`max_output_tokens` and, for the `openai` kind, try the other `max_tokens_field`"
            )
        most = self.max_input_tokens(bound)
        if (output.input_tokens or 0) > most:
            return (
                f"counted {output.input_tokens} input tokens, over the {most} reserved; "
                "check whether its server adds a prompt of its own"
            )
        return None
