"""Saying the same in another way, to a provider that has refused the first.

A refusal is free. So a request first goes as it came, and is rewritten only when the provider's
words ask for it. A rewrite that succeeds is remembered for that expert, unless it loses something:
one caller's odd request must not change what every other caller's gets.
"""

import hashlib
import re
import string
from collections.abc import Callable
from typing import NamedTuple

from experts.chat import messages, responses
from experts.chat.common import BOOKKEEPING, without
from experts.core.chat import Json
from experts.core.types import PENALTIES, THINKING_KEYS, TOOL_SETTINGS

_UNKNOWN = (
    r"(?=.*(unsupported|not support|unknown|unrecognized|unexpected|extra|not (permitted|allowed)))"
)
NO_TOOLS = re.compile(
    r"not support (tools|tool (use|call)|function call)|support tool use|enable-auto-tool-choice"
    r"|(tools|tool (use|calling)|function calling) (is |are )?not (supported|enabled)|--jinja",
    re.IGNORECASE,
)
_ID_KEYS = ("id", "call_id", "tool_call_id", "tool_use_id")
_ID_LETTERS = string.ascii_letters + string.digits


class Dialect(NamedTuple):
    """One way to rewrite a request."""

    refusal: str  # a pattern for the words that call for it
    rewrite: Callable[[Json], Json]
    is_remembered: bool = True
    hint: str | None = None  # the caller's setting that it leaves out

    def mends(self, words: str, body: Json) -> bool:
        return bool(re.search(self.refusal, words, re.IGNORECASE)) and self.rewrite(body) != body


def _each_turn(change: Callable[[Json], Json]) -> Callable[[Json], Json]:
    def rewrite(body: Json) -> Json:
        key = "messages" if "messages" in body else "input"
        return (
            body | {key: list(map(change, body[key]))} if isinstance(body.get(key), list) else body
        )

    return rewrite


def _within(turn: Json, key: str, change: Callable[[Json], Json]) -> Json:
    """Change each entry of one of a turn's lists."""
    return turn | {key: list(map(change, turn[key]))} if isinstance(turn.get(key), list) else turn


def dropping(key: str, is_remembered: bool = True, words: str = "") -> Dialect:
    """Make the dialect that leaves out a field of the body."""
    return Dialect(words or rf"\b{key}\b", lambda body: without(body, key), is_remembered)


def _dropping_from_turns(key: str) -> Dialect:
    return Dialect(rf"^{_UNKNOWN}.*\b{key}\b", _each_turn(lambda turn: without(turn, key)))


def _renaming(old: str, new: str) -> Dialect:
    def rewrite(body: Json) -> Json:
        return without(body, old) | {new: body[old]} if old in body else body

    return Dialect(rf"^{_UNKNOWN}.*\b{old}\b", rewrite)


def _as_system(turn: Json) -> Json:
    return turn | {"role": "system"} if turn.get("role") == "developer" else turn


def _without_idle_penalties(body: Json) -> Json:
    return without(body, *(key for key in PENALTIES if not body.get(key)))


def _without_unusable_tools(body: Json) -> Json:
    is_unusable = body.get("tool_choice") in ("none", {"type": "none"}) or not body.get("tools")
    return without(body, *TOOL_SETTINGS) if is_unusable else body


def _short_id(id: str) -> str:
    """Return nine letters and digits, which every provider takes, and always the same for an id."""
    if re.fullmatch("[A-Za-z0-9]{9}", id):
        return id
    digest = hashlib.blake2b(id.encode(errors="replace"), digest_size=9).digest()
    return "".join(_ID_LETTERS[byte % len(_ID_LETTERS)] for byte in digest)


def _with_short_ids(turn: Json) -> Json:
    def shortened(holder: Json) -> Json:
        is_call = "function" in holder or holder.get("type") == "tool_use"
        keys = (key for key in _ID_KEYS if key in holder and (is_call or key != "id"))
        return holder | {key: _short_id(str(holder[key])) for key in keys}

    return _within(_within(shortened(turn), "tool_calls", shortened), "content", shortened)


def _signed(turn: Json) -> Json:
    """Give another model's calls the placeholder that Gemini documents for them."""
    signature = {"google": {"thought_signature": "skip_thought_signature_validator"}}
    calls = turn.get("tool_calls")
    if not calls or any(call.get("extra_content") for call in calls):
        return turn
    return _within(turn, "tool_calls", lambda call: call | {"extra_content": signature})


def _unsigned(turn: Json) -> Json:
    return _within(turn, "tool_calls", lambda call: without(call, "extra_content"))


def _with_thinking(turn: Json) -> Json:
    if not turn.get("tool_calls") or turn.get("reasoning_content") is not None:
        return turn
    return turn | {"reasoning_content": turn.get("reasoning") or ""}


def _without_cache_marks(turn: Json) -> Json:
    return _within(turn, "content", lambda part: without(part, "cache_control"))


def _without_thinking_blocks(body: Json) -> Json:
    return messages.without_thinking(body, lambda block: block["type"].endswith("thinking"))


def _without_reasoning_items(body: Json) -> Json:
    if not isinstance(body.get("input"), list):
        return body
    items = (item for item in body["input"] if item.get("type") != "reasoning")
    # A call that keeps its id is looked up, and refused for lacking the reasoning before it.
    return body | {"input": [i if responses.is_reference(i) else without(i, "id") for i in items]}


def _without_effort(body: Json) -> Json:
    output = without(body.get("output_config") or {}, "effort")
    return without(body, "output_config") | ({"output_config": output} if output else {})


def _with_a_budget(body: Json) -> Json:
    """Say an effort as the budget of tokens that older Claude models take."""
    if body.get("thinking") != {"type": "adaptive"}:
        return body
    effort = (body.get("output_config") or {}).get("effort", "high")
    budget = min(messages.BUDGETS.get(effort, messages.BUDGETS["high"]), body["max_tokens"] - 1)
    return _without_effort(body) | {"thinking": {"type": "enabled", "budget_tokens": budget}}


def _without_verbosity(body: Json) -> Json:
    text = {"text": without(body["text"], "verbosity")} if body.get("text") else {}
    return without(body, "verbosity") | text


_OF_ANY_API = (
    Dialect(r"\bdeveloper\b", _each_turn(_as_system)),
    Dialect(r"call.id|tool_calls\S*\.id|tool_use.id", _each_turn(_with_short_ids)),
    Dialect(NO_TOOLS.pattern, _without_unusable_tools),
)
# These keep the meaning, or mend a history that another expert wrote.
DIALECTS: dict[str, tuple[Dialect, ...]] = {
    "chat": (
        Dialect("penalty", _without_idle_penalties),
        _renaming("max_tokens", "max_completion_tokens"),
        _renaming("max_completion_tokens", "max_tokens"),
        Dialect("thought.signature", _each_turn(_signed)),
        Dialect(rf"^{_UNKNOWN}.*extra_content", _each_turn(_unsigned)),
        Dialect(
            r"^(?=.*(missing|passed back|required)).*reasoning_content", _each_turn(_with_thinking)
        ),
        *map(_dropping_from_turns, (*THINKING_KEYS, "annotations", "refusal")),
        *_OF_ANY_API,
    ),
    "responses": (
        Dialect("encrypted.content|Item with id .* not found", _without_reasoning_items, False),
        *_OF_ANY_API,
    ),
    "messages": (
        Dialect("signature", _without_thinking_blocks, False),
        # With thinking on, a turn of calls must begin with some, and another expert's has none.
        dropping("thinking", False, r"expected .thinking.|must start with a thinking block"),
        *_OF_ANY_API,
    ),
}
# These leave out what changes no answer. An expert that stands in for the caller's own gets them.
FOR_STAND_INS = (
    Dialect(rf"^{_UNKNOWN}.*cache_control", _each_turn(_without_cache_marks), False),
    *(dropping(key, False, rf"^{_UNKNOWN}.*\b{key}\b") for key in (*BOOKKEEPING, "metadata")),
)
EFFORT_AS_BUDGET = Dialect("adaptive", _with_a_budget)
# And these leave out a caller's hint, which means nothing to many models.
FOR_HINTS = {
    "reasoning_effort": (
        EFFORT_AS_BUDGET,
        Dialect(rf"^{_UNKNOWN}.*\beffort", _without_effort, False),
        dropping("reasoning_effort", False)._replace(hint="reasoning_effort"),
        dropping("reasoning", False),
        dropping("thinking", False, rf"^{_UNKNOWN}.*\bthinking\b"),
    ),
    "verbosity": (Dialect(r"\bverbosity\b", _without_verbosity, False),),
}
