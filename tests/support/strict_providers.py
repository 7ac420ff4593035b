"""A chat model in each API that thinks, calls a tool and answers. It is as strict as a real one.

It shares no code with our codecs. A request must fit the official client's types, and its history
must be one that this provider could have written: its own signatures, and a result for each call.
"""

import json
import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from anthropic.types.message_create_params import MessageCreateParamsBase
from openai.types.chat.completion_create_params import CompletionCreateParamsBase
from openai.types.responses.response_create_params import ResponseCreateParamsBase
from pydantic import TypeAdapter, ValidationError

from tests.support.provider import Said, refused, used

SIGNATURE = "signed+by/the=provider"
THOUGHT = "I should add."
ARGUMENTS = ['{"a": 2,', ' "b": 3}']
ANSWER = ["It is ", "5 \N{PARTY POPPER}"]
KINDS = {
    "chat": {"kind": "openai"},
    "responses": {"kind": "openai", "api": "responses"},
    "messages": {"kind": "anthropic"},
}
PATHS = {"chat": "/v1/chat/completions", "responses": "/v1/responses", "messages": "/v1/messages"}


class Refused(Exception):
    pass


class Turn(NamedTuple):
    """What a provider has made of a request."""

    calls: list[str]  # the ids of the calls in its history
    results: list[str]  # and of those that were answered
    is_signed: bool  # the provider's own thinking came back


def require(condition, message):
    if not condition:
        raise Refused(message)


@cache
def _adapter(params):
    return TypeAdapter(params)


def _read_all(value):
    """Pydantic checks an `Iterable` only as it is read."""
    for each in value.values() if isinstance(value, dict) else value:
        if isinstance(each, dict | list | Iterator):
            _read_all(each)


def check_types(params, body):
    for key in body.keys() - params.__annotations__.keys() - {"stream"}:
        raise Refused(f"Unknown parameter: '{key}'.")
    try:
        _read_all(_adapter(params).validate_python(body))
    except ValidationError as error:
        raise Refused(f"Invalid request: {error.errors()[0]}") from None


def event(name, **data):
    return f"event: {name}\ndata: {json.dumps({'type': name} | data)}"


class Chat:
    """As Mistral is with call ids, and as Groq is with another model's thinking."""

    def read(self, body):
        check_types(CompletionCreateParamsBase, body)
        turns = body["messages"]
        for key in {key for turn in turns for key in turn} & {"reasoning_details", "annotations"}:
            raise Refused(f"messages: property '{key}' is unsupported")
        calls = [call["id"] for turn in turns for call in turn.get("tool_calls") or ()]
        for id in calls:
            require(re.fullmatch("[A-Za-z0-9]{9}", id), f"Tool call id was {id} but must be short")
        results = [turn["tool_call_id"] for turn in turns if turn["role"] == "tool"]
        return Turn(calls, results, any(turn.get("reasoning_content") == THOUGHT for turn in turns))

    def whole(self, calls):
        function = {"name": "add", "arguments": "".join(ARGUMENTS)}
        call = {"id": "abcDEF123", "type": "function", "function": function}
        said = {"content": None, "reasoning_content": THOUGHT, "tool_calls": [call]}
        message = {"role": "assistant"} | (said if calls else {"content": "".join(ANSWER)})
        choice = {"message": message, "finish_reason": "tool_calls" if calls else "stop"}
        return self._body("chat.completion", [choice]) | {"usage": used(10, 2)}

    def stream(self, calls):
        deltas = [{"content": text} for text in ANSWER]
        if calls:
            call = {"index": 0, "id": "abcDEF123", "type": "function", "function": {"name": "add"}}
            more = ({"index": 0, "function": {"arguments": text}} for text in ARGUMENTS)
            deltas = [{"reasoning_content": THOUGHT}, *({"tool_calls": [c]} for c in (call, *more))]
        for delta in [{"role": "assistant"}, *deltas]:
            yield self._body("chat.completion.chunk", [{"delta": delta, "finish_reason": None}])
        end = {"delta": {}, "finish_reason": "tool_calls" if calls else "stop"}
        yield self._body("chat.completion.chunk", [end])
        yield self._body("chat.completion.chunk", []) | {"usage": used(10, 2)}
        yield "data: [DONE]"

    def _body(self, kind, choices):
        choices = [{"index": 0} | choice for choice in choices]
        return {"id": "c1", "object": kind, "created": 1, "model": "m", "choices": choices}


class Responses:
    def read(self, body):
        check_types(ResponseCreateParamsBase, body)
        items = [] if isinstance(body["input"], str) else body["input"]
        for id in {item["id"] for item in items if "id" in item} - {"rs_1", "fc_1", "msg_1"}:
            raise Refused(f"Item with id '{id}' not found.")
        signatures = {item.get("encrypted_content") for item in items if "summary" in item}
        require(signatures <= {SIGNATURE}, "The encrypted content could not be verified.")
        calls = [item["call_id"] for item in items if item.get("type") == "function_call"]
        results = [item["call_id"] for item in items if item.get("type") == "function_call_output"]
        return Turn(calls, results, bool(signatures))

    def whole(self, calls):
        summary = [{"type": "summary_text", "text": THOUGHT}]
        thinking = {"type": "reasoning", "id": "rs_1", "summary": summary}
        call = {"type": "function_call", "id": "fc_1", "call_id": "call_1", "name": "add"}
        text = {"type": "output_text", "text": "".join(ANSWER), "annotations": []}
        message = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
        output = [message | {"content": [text]}]
        if calls:
            thinking["encrypted_content"] = SIGNATURE
            output = [thinking, call | {"arguments": "".join(ARGUMENTS)}]
        usage = {"input_tokens": 10, "output_tokens": 2, "total_tokens": 12}
        usage["input_tokens_details"] = {"cached_tokens": 0, "cache_write_tokens": 0}
        usage["output_tokens_details"] = {"reasoning_tokens": 0}
        head = {"id": "resp_1", "object": "response", "created_at": 1, "model": "m", "tools": []}
        head |= {"parallel_tool_calls": True, "tool_choice": "auto"}
        return head | {"status": "completed", "output": output, "usage": usage}

    def stream(self, calls):
        for number, (name, data) in enumerate(self._events(self.whole(calls))):
            yield event(f"response.{name}", sequence_number=number, **data)

    def _events(self, response):
        yield "created", {"response": response | {"status": "in_progress", "output": []}}
        for index, item in enumerate(response["output"]):
            place = {"output_index": index, "item_id": item["id"]}
            empty = {k: type(item[k])() for k in item.keys() & {"summary", "arguments", "content"}}
            yield "output_item.added", place | {"item": item | empty}
            if item["type"] == "message":
                place |= {"content_index": 0, "logprobs": []}
                yield "content_part.added", place | {"part": item["content"][0] | {"text": ""}}
            name, texts = {
                "reasoning": ("reasoning_summary_text", [THOUGHT]),
                "function_call": ("function_call_arguments", ARGUMENTS),
                "message": ("output_text", ANSWER),
            }[item["type"]]
            for text in texts:
                yield f"{name}.delta", place | {"delta": text, "summary_index": 0}
            yield "output_item.done", place | {"item": item}
        yield "completed", {"response": response}


class Messages:
    def read(self, body):
        check_types(MessageCreateParamsBase, body)
        roles = [turn["role"] for turn in body["messages"]]
        require(set(roles[::2]) == {"user"} and "user" not in roles[1::2], "roles must alternate")
        contents = [turn["content"] for turn in body["messages"]]
        blocks = [block for content in contents if isinstance(content, list) for block in content]
        require(all(b.get("text", "x").strip() for b in blocks), "text blocks must be non-empty")
        signatures = {block["signature"] for block in blocks if block["type"] == "thinking"}
        require(signatures <= {SIGNATURE}, "Invalid `signature` in `thinking` block")
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        require(all(re.fullmatch(r"[\w-]+", id) for id in calls), "tool_use.id: bad pattern")
        results = [block["tool_use_id"] for block in blocks if block["type"] == "tool_result"]
        return Turn(calls, results, bool(signatures))

    def whole(self, calls):
        thinking = {"type": "thinking", "thinking": THOUGHT, "signature": SIGNATURE}
        call = {"type": "tool_use", "id": "toolu_1", "name": "add", "input": {"a": 2, "b": 3}}
        head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "m"}
        return head | {
            "content": [thinking, call] if calls else [{"type": "text", "text": "".join(ANSWER)}],
            "stop_reason": "tool_use" if calls else "end_turn",
            "usage": {"input_tokens": 10, "output_tokens": 2},
        }

    def stream(self, calls):
        message = self.whole(calls)
        yield event("message_start", message=message | {"content": [], "stop_reason": None})
        for index, block in enumerate(message["content"]):
            written = block.keys() & {"thinking", "signature", "input", "text"}
            empty = {key: type(block[key])() for key in written}
            yield event("content_block_start", index=index, content_block=block | empty)
            for delta in self._deltas(block["type"]):
                yield event("content_block_delta", index=index, delta=delta)
            yield event("content_block_stop", index=index)
        end = {"stop_reason": message["stop_reason"]}
        yield event("message_delta", delta=end, usage={"output_tokens": 2})
        yield event("message_stop")

    def _deltas(self, kind):
        if kind == "text":
            return [{"type": "text_delta", "text": text} for text in ANSWER]
        if kind == "tool_use":
            return [{"type": "input_json_delta", "partial_json": text} for text in ARGUMENTS]
        signature = {"type": "signature_delta", "signature": SIGNATURE}
        return [{"type": "thinking_delta", "thinking": THOUGHT}, signature]


MODELS = {"chat": Chat(), "responses": Responses(), "messages": Messages()}


def respond(body):
    """Answer as the model that the body names, which is named after its API."""
    model = MODELS[body["model"]]
    try:
        turn = model.read(body)
        require(turn.calls == turn.results, "every call of a tool needs its result")
    except Refused as refusal:
        return refused(400, message=str(refusal))
    calls = bool(body.get("tools")) and not turn.results
    return Said(model.stream(calls) if body.get("stream") else model.whole(calls))
