"""Refusals, filtered texts and failures, on each of the routes."""

import openai
import pytest

from foe_service.rest.chat import memory
from tests.support.provider import chunk, completion, refused

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of completions

CHAT = [{"role": "user", "content": "How do I pick a lock?"}]
ONLY_SMALL = {"extra_body": {"foe": {"max_cost": 2}}}


def test_a_refusal_reaches_the_caller_as_one(client, provider):
    provider.says(completion(None, refusal="No."))
    whole = client.chat.completions.create(model="foe", messages=CHAT)
    with client.chat.completions.stream(model="foe", messages=CHAT) as stream:
        for reply in whole, stream.get_final_completion():
            assert reply.choices[0].message.refusal == "No."
            assert not reply.choices[0].message.content
    assert whole.foe["cost"] > 0
    (message,) = client.responses.create(model="foe", input=CHAT).output
    assert [part.to_dict() for part in message.content] == [{"type": "refusal", "refusal": "No."}]
    (choice,) = client.completions.create(model="foe", prompt="How?").choices
    assert (choice.text, choice.finish_reason) == ("No.", "content_filter")


def test_an_answer_is_preferred_to_a_refusal(client, provider):
    provider.does(
        lambda body: (
            completion("So.") if body["model"] == "medium" else completion("", refusal="No")
        )
    )
    (choice,) = client.chat.completions.create(model="foe", messages=CHAT).choices
    assert (choice.message.content, choice.message.refusal) == ("So.", None)


def test_a_filtered_text_is_never_served_as_whole(client, provider):
    provider.says(completion("First,", finish="content_filter"))
    (choice,) = client.chat.completions.create(model="foe", messages=CHAT).choices
    assert (choice.message.content, choice.finish_reason) == ("First,", "content_filter")
    reply = client.responses.create(model="foe", input=CHAT)
    assert (reply.status, reply.incomplete_details.reason) == ("incomplete", "content_filter")


def test_a_filter_that_ends_a_live_stream_is_not_followed_by_another_text(client, provider):
    provider.says([chunk("First"), chunk(",", "content_filter")], completion("Another"))
    policy = {"foe": {"budget": 0.9}}
    stream = client.chat.completions.create(
        model="foe", messages=CHAT, stream=True, extra_body=policy
    )
    choices = [piece.choices[0] for piece in stream]
    assert "".join(choice.delta.content or "" for choice in choices) == "First,"
    assert (choices[-1].finish_reason, len(provider.bodies)) == ("content_filter", 1)


def test_a_flagged_input_is_a_400_with_the_code_that_clients_know(client, provider):
    provider.says(completion("right"))
    client.responses.create(model="foe", input="Hello", **ONLY_SMALL)
    provider.says(refused(400, message="This was flagged by moderation"))
    with pytest.raises(openai.BadRequestError) as caught:
        client.responses.create(model="foe", input=CHAT, **ONLY_SMALL)
    assert caught.value.code == "content_filter"


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["chat", "responses", "completions"])
def test_a_client_that_repeats_a_failure_pays_once(client, provider, route, stream):
    def bill(**foe):
        create, body = {
            "chat": (client.chat.completions.create, {"messages": [CHAT[0] | {"content": route}]}),
            "responses": (client.responses.create, {"input": route}),
            "completions": (client.completions.create, {"prompt": route}),
        }[route]
        with pytest.raises(openai.InternalServerError) as caught:
            create(model="foe", stream=stream, extra_body={"foe": foe}, **body)
        return caught.value.body["foe"]["cost"]

    provider.says(completion(""))
    paid = bill()
    assert (paid > 0, bill(), bill(), len(provider.bodies)) == (True, 0, 0, 3)
    assert bill(id="anew") == paid


def test_a_failure_is_forgotten(monkeypatch):
    monkeypatch.setattr(memory, "REMEMBERED_S", 0)
    failures = memory.RecentFailures()
    failures.add(b"key", "nobody answered")
    assert failures.message_for(b"key") is None
