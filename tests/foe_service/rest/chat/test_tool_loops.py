"""The official clients run a tool loop in each API, against an expert of each API."""

import json
from contextlib import ExitStack

import anthropic
import openai
import pytest

from tests.support import strict_providers as strict
from tests.support.chats import chat_server

QUESTION = {"role": "user", "content": "What is 2 + 3?"}
SCHEMA = {"type": "object", "properties": {"a": {"type": "number"}, "b": {"type": "number"}}}
ADD = {"name": "add", "description": "Add two numbers."}


class ChatAgent:
    def __init__(self):
        self.turns = [{"role": "system", "content": "Be brief."}, QUESTION]

    def step(self, url, stream):
        """Take one turn, answer any call in it, and return the reply's text."""
        tools = [{"type": "function", "function": ADD | {"parameters": SCHEMA}}]
        request = {"model": "foe", "messages": self.turns, "tools": tools}
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            if stream:
                with client.chat.completions.stream(**request) as events:
                    reply = events.get_final_completion()
            else:
                reply = client.chat.completions.create(**request)
        message = reply.choices[0].message
        self.turns.append(message.model_dump(exclude_none=True))
        for call in message.tool_calls or ():
            result = add(json.loads(call.function.arguments))
            self.turns.append({"role": "tool", "tool_call_id": call.id, "content": result})
        return message.content


class ResponsesAgent:
    def __init__(self):
        self.turns = [QUESTION]

    def step(self, url, stream):
        tools = [{"type": "function", "parameters": SCHEMA, "strict": False} | ADD]
        request = {"model": "foe", "instructions": "Be brief.", "input": self.turns, "tools": tools}
        with openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
            if stream:
                with client.responses.stream(**request) as events:
                    reply = events.get_final_response()
            else:
                reply = client.responses.create(**request)
        for item in reply.output:
            self.turns.append(item.model_dump(exclude_none=True))
            if item.type == "function_call":
                result = {"call_id": item.call_id, "output": add(json.loads(item.arguments))}
                self.turns.append({"type": "function_call_output"} | result)
        return reply.output_text


class MessagesAgent:
    def __init__(self):
        self.turns = [QUESTION]

    def step(self, url, stream):
        request = {"model": "foe", "max_tokens": 2000, "system": "Be brief."}
        request |= {"messages": self.turns, "tools": [ADD | {"input_schema": SCHEMA}]}
        with anthropic.Anthropic(base_url=url, api_key="none", max_retries=0) as client:
            if stream:
                with client.messages.stream(**request) as events:
                    reply = events.get_final_message()
            else:
                reply = client.messages.create(**request)
        self.turns.append({"role": "assistant", "content": reply.content})
        for call in (block for block in reply.content if block.type == "tool_use"):
            result = {"type": "tool_result", "tool_use_id": call.id, "content": add(call.input)}
            self.turns.append({"role": "user", "content": [result]})
        return "".join(block.text for block in reply.content if block.type == "text")


AGENTS = {"chat": ChatAgent, "responses": ResponsesAgent, "messages": MessagesAgent}


def add(arguments):
    return str(arguments["a"] + arguments["b"])


@pytest.fixture(scope="module")
def gateways(provider, tmp_path_factory):
    """The address of a gateway for each API that its one expert speaks."""
    with ExitStack() as stack:
        urls = {}
        for api in AGENTS:
            urls[api] = stack.enter_context(
                chat_server(tmp_path_factory.mktemp(api), provider, api)
            )
        yield urls


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("second", AGENTS)
@pytest.mark.parametrize("first", AGENTS)
@pytest.mark.parametrize("caller", AGENTS)
def test_a_tool_loop_ends_in_the_answer_whoever_takes_each_turn(
    gateways, provider, caller, first, second, stream
):
    provider.does(strict.respond)
    agent = AGENTS[caller]()
    assert not agent.step(gateways[first], stream)
    assert agent.step(gateways[second], stream) == "".join(strict.ANSWER)
    last = provider.bodies[-1]
    assert provider.last[0] == strict.PATHS[second]
    assert all(words in json.dumps(last) for words in ("Be brief.", "2 + 3", '"5"', "Add two"))
    if first == second:
        assert strict.MODELS[second].read(last).is_signed
