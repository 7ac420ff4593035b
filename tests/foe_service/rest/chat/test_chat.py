from threading import Event

import httpx
import openai
import pytest
from fastapi.testclient import TestClient

from foe_service.engine.trained import TrainedRoute
from foe_service.rest.app import create_app
from foe_service.rest.options import GatewayOptions
from tests.support import llms
from tests.support.gateways import gateway_of
from tests.support.provider import chunk, completion, used
from tests.support.servers import unstamped

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "content": [{"type": "text", "text": 'What is "{x}"?'}]},
]
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]
CALLS = [{"id": "c1", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}]
ONLY_SMALL = {"max_cost": 2}


def chat(client, foe=None, **settings):
    body = {"model": "foe", "messages": CHAT} | settings
    extra = {key: body.pop(key) for key in body.keys() & {"max_cost"}}
    return client.chat.completions.create(**body, extra_body={"foe": foe} | extra)


def text_of(chunks):
    return "".join(c.choices[0].delta.content or "" for c in chunks if c.choices)


def test_the_one_model_answers_as_foe_and_under_its_aliases(client, provider):
    provider.says(completion("right") | {"model": "the provider's"})
    names = [model.id for model in client.models.list()]
    assert names == ["foe", "maker/big-1"]
    for name in names:
        assert client.models.retrieve(name).id == name
        assert chat(client, model=name).model == "the provider's"
        assert client.responses.create(model=name, input="Hi").model == name
    with pytest.raises(openai.NotFoundError, match="under `aliases`"):
        chat(client, model="other")


def test_a_reply_has_its_own_usage_and_names_the_sum_its_cost_and_its_experts(client, provider):
    provider.says(completion("right", finish="length"))
    reply = chat(
        client,
        {"all": True},
        temperature=0.3,
        presence_penalty=1,
        stop=["x"],
        max_tokens=7,
        n=1,
        user="u",
    )
    (choice,) = reply.choices
    assert (choice.message.content, choice.finish_reason) == ("right", "length")
    assert reply.usage.to_dict() == used(10, 2)
    assert reply.foe["usage"] == {
        "input_tokens": 30,
        "output_tokens": 6,
        "cached_input_tokens": 0,
        "cache_write_tokens": 0,
    }
    assert reply.foe["queried"] == list(llms.PRICES)
    assert reply.foe["cost"] == pytest.approx(sum(llms.bill(name, 10, 2) for name in llms.PRICES))
    for body in provider.bodies:
        assert (body["temperature"], body["stop"], body["max_tokens"]) == (0.3, ["x"], 7)
        assert body["messages"] == [
            *CHAT[:3],
            {"role": "user", "content": 'Answer: What is "{x}"?'},
        ]


def test_a_fused_answer_is_streamed_once_it_is_chosen(client, provider):
    provider.says(completion("right"))
    chunks = list(chat(client, {"all": True}, stream=True, stream_options={"include_usage": True}))
    assert (text_of(chunks), chunks[-2].choices[0].finish_reason) == ("right", "stop")
    assert (chunks[-1].choices, chunks[-1].usage.to_dict()) == ([], used(10, 2))
    assert chunks[-1].foe["usage"]["input_tokens"] == 30


@pytest.mark.parametrize("policy", [ONLY_SMALL, {"budget": 0.9}])
def test_a_last_expert_is_streamed_as_it_writes(client, provider, policy):
    seen = Event()

    def write(body):
        yield chunk("ri")
        yield chunk("ght" if seen.wait(20) else "diculous", "stop", usage=used(10, 2))

    provider.does(write)
    chunks = []
    for piece in chat(client, policy, stream=True):
        if text_of(chunks := [*chunks, piece]):
            seen.set()
    assert text_of(chunks) == "right"
    assert (len(chunks[-1].foe["queried"]), chunks[-1].usage.to_dict()) == (1, used(10, 2))


@pytest.mark.parametrize(
    ("ending", "words"), [([{"error": {"message": "down"}}], "down"), ([], "broke off")]
)
def test_a_stream_that_breaks_off_ends_in_an_error_with_the_bill(client, provider, ending, words):
    provider.says([chunk("ri"), *ending])
    with pytest.raises(openai.APIError, match=words) as caught:
        list(chat(client, {"budget": 0.9}, stream=True))
    assert len(provider.bodies) == len(caught.value.body["foe"]["failed"]) == 1


@pytest.mark.parametrize("stream", [False, True])
def test_no_answer_is_not_retried_by_the_client(client, provider, stream):
    provider.says(completion(""))
    with pytest.raises(openai.InternalServerError) as caught:
        chat(client, stream=stream)
    assert len(provider.bodies) == len(caught.value.body["foe"]["queried"]) == 3


def test_tools_reach_only_who_declares_them_and_calls_come_back_intact(client, provider):
    provider.says(completion(None, finish="tool_calls", tool_calls=CALLS))
    (choice,) = chat(client, {"all": True}, tools=TOOLS, tool_choice="required").choices
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    assert [call.to_dict() for call in choice.message.tool_calls] == CALLS
    (body,) = provider.bodies
    assert (body["model"], body["tools"], body["tool_choice"]) == ("medium", TOOLS, "required")
    calls = [
        c
        for piece in chat(client, tools=TOOLS, stream=True)
        for c in piece.choices[0].delta.tool_calls or ()
    ]
    assert [call.to_dict() for call in calls] == [CALLS[0] | {"index": 0}]


def test_a_response_format_reaches_only_who_declares_it(client, provider):
    provider.says(completion("{}"))
    assert chat(client, response_format={"type": "json_object"}).foe["queried"] == ["medium"]
    assert provider.bodies[0]["response_format"] == {"type": "json_object"}


def part(kind):
    pixel = "data:image/gif;base64,R0lGODlhAQABAAAAACwAAAAAAQABAAACAUQAOw=="
    return [{"role": "user", "content": [{"type": kind, kind: {"url": pixel}}]}]


@pytest.mark.parametrize(
    ("settings", "status", "name"),
    [
        ({"n": 0}, 400, "n: "),
        ({"max_tokens": "many"}, 400, "max_tokens"),
        ({"max_cost": 1}, 400, "put it in the `foe` object"),
        ({"messages": [{"role": "user", "content": ""}] * 20_001}, 400, "20,000 messages"),
        ({"messages": part("image_url")}, 400, "`images`"),
        ({"messages": [{"content": "hi"}]}, 400, "`role`"),
        ({"foe": {"max_cots": 1}}, 400, "did you mean 'max_cost'"),
        ({"foe": {"max_cost": 0.01}, "stream": True}, 422, "the least that would do"),
        ({"foe": ONLY_SMALL, "tools": TOOLS}, 422, "`max_cost`"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, provider, settings, status, name):
    provider.says()
    with pytest.raises(openai.APIStatusError) as caught:
        chat(client, **settings)
    error = caught.value
    assert (error.status_code, error.type, provider.bodies) == (status, "invalid_request_error", [])
    assert name in error.body["message"]


def test_for_a_class_task_the_content_is_the_label(project, bundle, config):
    with TestClient(
        create_app(gateway_of(TrainedRoute(bundle, config), GatewayOptions(bundle=project.bundle)))
    ) as http:
        body = {"model": "foe", "messages": CHAT}
        reply = http.post("/v1/chat/completions", json=body).json()
        predicted = http.post("/v1/predict", json={"input": CHAT}).json()
        offered = http.post("/v1/chat/completions", json=(body := body | {"tools": TOOLS})).json()
        refusal = http.post("/v1/chat/completions", json=body | {"tool_choice": "required"}).json()
    output = reply["choices"][0]["message"]["content"]
    assert reply["foe"].pop("usage")["output_tokens"] == 0
    assert unstamped(reply["foe"]) | {"output": output} == unstamped(predicted)
    assert offered["choices"] == reply["choices"]
    assert "the tools were left out" in offered["foe"]["note"]
    assert refusal["error"]["param"] == "tools"


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"n": 2}, "`n`"),
        ({"logprobs": True}, "`logprobs`"),
        ({"temperature": 3}, "temperature"),
        ({"messages": part("input_audio")}, "input_audio"),
        ({"a_new_field": 1}, "`a_new_field`"),
    ],
)
def test_what_only_a_chat_model_can_take_is_relayed_or_else_refused_by_name(
    client, provider, project, bundle, config, settings, name
):
    body = {"model": "foe", "messages": CHAT} | settings
    provider.says(completion("right"))
    assert httpx.post(f"{client.base_url}chat/completions", json=body).status_code == 200
    assert settings.keys() <= provider.bodies[0].keys()
    functions = gateway_of(TrainedRoute(bundle, config), GatewayOptions(bundle=project.bundle))
    with TestClient(create_app(functions)) as http:
        refusal = http.post("/v1/chat/completions", json=body)
    assert (refusal.status_code, name in refusal.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_is_answered_as_one_user_message(client, provider, stream):
    provider.says(completion("right"))
    settings = {"max_tokens": 9, "n": 1, "echo": False, "best_of": 1, "stream": stream}
    reply = client.completions.create(model="foe", prompt=["Two and two?"], **settings)
    choices = [piece.choices[0] for piece in (reply if stream else [reply])]
    assert ("".join(c.text for c in choices), choices[-1].finish_reason) == ("right", "stop")
    assert provider.bodies[0]["messages"] == [{"role": "user", "content": "Answer: Two and two?"}]
    assert provider.bodies[0]["max_tokens"] == 9


@pytest.mark.parametrize(
    "given",
    [{"prompt": ["a", "b"]}, {"prompt": [7]}, {"echo": True}, {"suffix": "."}, {"tools": TOOLS}],
)
def test_what_a_completion_cannot_honour_is_refused_by_name(client, given):
    with pytest.raises(openai.BadRequestError) as caught:
        client.completions.create(model="foe", prompt="a", extra_body=given)
    assert [caught.value.param] == list(given)
