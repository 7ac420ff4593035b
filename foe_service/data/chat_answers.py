"""The assistant message that ends a chat: a target, or the output of the expert that wrote it."""

from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from experts.chat import completions
from experts.chat.apis import MALFORMED
from experts.chat.completions import read_usage
from experts.core.chat import Reply
from experts.core.inputs import is_chat
from experts.core.meter import BYTES_PER_TOKEN
from experts.core.parsing.answers import spelt_calls
from experts.core.parsing.parser import OutputParser
from experts.core.parsing.thinking import split_thinking
from experts.core.types import Output
from foe_service.core.errors import InputError, describe, shorten
from foe_service.core.inputs import check_input
from foe_service.core.prediction import Answer
from foe_service.data.chats import Row, Warn, parsed
from foe_service.data.sources import Source
from foe_service.data.targets import read_target

SET_ASIDE = "logged_answer"
_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
SHOWN = "its experts were shown the assistant message that ends it; collect into a new file"


def with_answer_apart(row: Row, source: Source, parser: OutputParser, warn: Warn) -> Row:
    """The same row, if its chat ends in no answer."""
    chat: Any = row.get("input")
    logged_as = source.logged_as
    if not is_chat(chat):
        return row
    check_input(chat, in_file=True)
    *question, answer = chat
    if answer["role"] not in _ROLES:
        role = shorten(answer["role"])
        warn(f"its last message has the role {role}, not `assistant`, so the experts are shown it")
    if answer["role"] != "assistant":
        return row
    if not question or question[-1]["role"] == "assistant":
        warn("its last assistant message follows no question, so it is taken as part of one")
        return row
    output = _output_of(answer)
    if logged_as is None and parser.task.answer != "text" and _as_target(output, parser) is None:
        # A conversation may itself be what is classified or scored.
        kind = f"answer to `{parser.task.name}`" if parser.parts else parser.task.answer
        if not row.get("fingerprints"):
            warn(f"its last assistant message is no {kind}, so it is taken as part of the question")
        return row
    if row.get("fingerprints"):
        warn(SHOWN)
        return row
    _check_all_read(answer)
    # Only a fine-tuning file has `weight`, where 0 marks an answer that is not to be learnt.
    row = row | {"input": [{k: v for k, v in m.items() if k != "weight"} for m in question]}
    if source.logged_models and str(row.get("model")) not in source.logged_models:
        return _set_aside(row, answer)
    if logged_as is not None:
        return _with_output(row, logged_as, _with_usage(output, row, warn))
    if row.get("target") is None and output.text and answer.get("weight") != 0:
        return row | {"target": output.text}
    if output.text and row.get("target") == output.text:
        return row
    warn(
        f"its last assistant message is not the `target`, and is kept as `{SET_ASIDE}`; "
        "if an expert wrote it, pass --logged-as NAME to `foe collect`"
    )
    return _set_aside(row, answer)


def _set_aside(row: Row, answer: Row) -> Row:
    if row.get(SET_ASIDE) is not None:
        raise InputError(f"the key `{SET_ASIDE}` is in the way of its last message; rename it")
    return row | {SET_ASIDE: answer}


def _as_target(output: Output, parser: OutputParser) -> Answer | None:
    try:
        return read_target(output.text or "", parser)
    except InputError:
        return None


def _output_of(answer: Row) -> Output:
    try:
        message = Reply(completions.read_message(answer))
    except MALFORMED:
        raise InputError(
            "its last message has a `content` or `tool_calls` of the wrong type"
        ) from None
    tagged, text = split_thinking(message.text)
    output = Output(
        text=text, reasoning=message.thinking or tagged, refusal=message.refusal or None
    )
    output = replace(output, truncated=True) if answer.get("truncated") else output
    calls = answer.get("tool_calls")
    if not calls:
        return output
    said = {"content": text or None, "tool_calls": calls}
    return replace(output, text=spelt_calls(calls), message=said)


def _check_all_read(answer: Row) -> None:
    parts = answer["content"] if isinstance(answer.get("content"), list) else []
    unread = [part.get("type") for part in parts if part.get("type") not in ("text", "thinking")]
    for kind in unread + [key for key in ("function_call", "audio") if answer.get(key)]:
        raise InputError(
            f"its last message holds {shorten(kind)}, which cannot be read as an answer; "
            "write it as text in `content`, or as `tool_calls`"
        )
    for call in answer.get("tool_calls") or ():
        said = call.get("function") or call.get("custom")
        if not isinstance(said, dict) or not said.get("name"):
            raise InputError("a tool call in its last message has no `function` with a `name`")


def _with_output(row: Row, name: str, output: Output) -> Row:
    if not isinstance(outputs := row.get("outputs") or {}, dict):
        return row
    if outputs.get(name) is not None:
        raise InputError(f"both `outputs` and its last message give {name}'s answer; delete one")
    return row | {"outputs": outputs | {name: output.to_json()}}


def _with_usage(output: Output, row: Row, warn: Warn) -> Output:
    try:
        usage = read_usage(parsed(row.get("usage")) or {})
        read, written = usage.input_tokens, usage.output_tokens
        if read and written is not None and (written or not output.text):  # 0 is no count
            return replace(output, **usage._asdict())
    except ValidationError as failure:
        raise InputError(f"usage: {describe(failure.errors()[0])}") from None
    warn(
        f"it has no `usage` with `prompt_tokens` and `completion_tokens`, so they are "
        f"estimated at {BYTES_PER_TOKEN} bytes each, which leaves out any hidden thinking"
    )
    return replace(output, cost=usage.cost)
