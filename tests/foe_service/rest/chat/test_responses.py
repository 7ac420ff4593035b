import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

from foe_service.rest.chat import memory
from tests.support.provider import chunk, completion, used

ONLY_SMALL = {"extra_body": {"foe": {"max_cost": 2}}}


def events_of(client, **body):
    """Each is checked against the client's own types, which by itself it does not do."""
    events = list(client.responses.create(model="foe", input="Hello", stream=True, **body))
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event.to_dict())
    assert [event.sequence_number for event in events] == list(range(len(events)))
    return events


def test_a_request_reaches_the_experts_as_a_chat(client, provider):
    provider.says(completion("right", reasoning_content="Hm."))
    first = client.responses.create(model="maker/big-1", input="Hello", **ONLY_SMALL)
    Response.model_validate(first.to_dict())
    assert (first.output_text, first.status, first.model) == ("right", "completed", "maker/big-1")
    assert (first.usage.total_tokens, first.foe["queried"]) == (12, ["small"])
    client.responses.create(
        model="foe",
        instructions="Be brief.",
        input=[
            {"role": "developer", "content": "Be kind."},
            *first.output,
            {"type": "reasoning", "summary": [], "encrypted_content": "eyJ.of.another.server"},
            {"role": "user", "content": [{"type": "input_text", "text": "Again"}]},
        ],
        max_output_tokens=7,
        top_p=0.5,
        reasoning={"effort": "low", "summary": "auto"},
        store=False,
        include=["reasoning.encrypted_content"],
    )
    body = provider.bodies[1]
    assert body["messages"] == [
        {"role": "system", "content": "Be brief."},
        {"role": "system", "content": "Be kind."},
        {"role": "assistant", "content": "right"},
        {"role": "user", "content": "Answer: Again"},
    ]
    assert (body["max_tokens"], body["top_p"], body["reasoning_effort"]) == (7, 0.5, "low")


def test_a_schema_reaches_who_supports_it_and_the_reply_parses(client, provider):
    class Sum(BaseModel):
        total: int

    provider.says(completion('{"total": 4}'))
    reply = client.responses.parse(model="foe", input="2 + 2", text_format=Sum)
    assert (reply.output_parsed, reply.text.format.type) == (Sum(total=4), "json_schema")
    (body,) = provider.bodies
    assert body["response_format"]["json_schema"]["schema"]["required"] == ["total"]


@pytest.mark.parametrize(("finish", "status"), [("stop", "completed"), ("length", "incomplete")])
def test_text_is_streamed_as_it_is_written(client, provider, finish, status):
    provider.says([chunk("<think>Hm.</think>ri"), chunk("ght", finish, usage=used(10, 2))])
    events = events_of(client, **ONLY_SMALL)
    assert [e.delta for e in events if e.type == "response.output_text.delta"] == ["ri", "ght"]
    last = events[-1].response
    assert (events[-1].type, last.output_text) == (f"response.{status}", "right")
    assert last.output == [e.item for e in events if e.type == "response.output_item.done"]
    assert last.output[0].content[0].text == "Hm."


def test_the_events_of_calls_and_refusals_have_the_clients_types(client, provider):
    call = {"id": "c1", "type": "function", "function": {"name": "now", "arguments": ""}}
    provider.says(completion(None, tool_calls=[call]), completion(None, refusal="No."))
    called = events_of(client, tools=[{"type": "function", "name": "now"}])
    assert called[-1].response.output[0].arguments == "{}"
    assert "response.refusal.done" in [event.type for event in events_of(client)]


def test_a_stream_that_breaks_off_raises_in_the_client(client, provider):
    provider.says([chunk("ri"), {"error": {"message": "down"}}])
    with pytest.raises(openai.APIError, match="broke off") as caught:
        events_of(client, **ONLY_SMALL)
    assert caught.value.body["foe"]["queried"] == ["small"]


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"previous_response_id": "resp_1"}, "`previous_response_id`: it is not supported"),
        ({"conversation": "conv_1"}, "`conversation`: it is not supported"),
        ({"store": True}, "`store`: it is not supported"),
        ({"background": True}, "`background` is not supported, since"),
        ({"prompt": {"id": "pmpt_1"}}, "`prompt`: it is not supported"),
        ({"truncation": "auto"}, "`truncation`: it is not supported"),
        ({"tools": [{"type": "web_search"}]}, "'web_search' is not supported"),
        ({"temperature": 3}, "temperature"),
        ({"input": []}, "at least one"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "`store: false`"),
        ({"input": [{"type": "web_search_call"}]}, "'web_search_call' is not supported"),
        ({"input": [{"type": "function_call", "name": "a"}]}, "input.0: the key 'arguments'"),
        ({"input": [{"role": "user", "content": 7}]}, "input.0: this item is malformed"),
        ({"input": [{"role": 7, "content": "a"}]}, "input.0: this item is malformed"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(client, provider, given, words):
    provider.says()
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(model="foe", input="Hello", extra_body=given)
    assert ([caught.value.param], provider.bodies) == (list(given), [])
    assert words in caught.value.body["message"]


def test_no_response_is_stored_and_with_store_false_no_item(client, provider):
    provider.says(completion("right"))
    reply = client.responses.create(model="foe", input="Hello", store=False)
    with pytest.raises(openai.NotFoundError, match="stores no response"):
        client.responses.retrieve(reply.id)
    with pytest.raises(openai.BadRequestError, match="item_reference"):
        client.responses.create(model="foe", input=[{"id": reply.output[0].id}])


def test_the_items_that_have_gone_unused_longest_are_forgotten(monkeypatch):
    monkeypatch.setattr(memory, "MAX_BYTES", 2 * len('{"id": "a", "role": "r"}'))
    items = memory.RecentItems()
    for id in "abc":
        items.add("mine", {"id": id, "role": "r"})
        items.expanded("mine", [{"id": "a"}])
    known = ["role" in item for item in items.expanded("mine", [{"id": id} for id in "abc"])]
    assert known == [True, False, True]
    assert items.expanded("another key", [{"id": "a"}]) == [{"id": "a"}]
