"""With a bundle: who gets a chat with tools, and the form in which a label comes back."""

import json

import pytest
import yaml

from foe_service.config.loader import load_config
from tests.support import crowd
from tests.support.gateways import gateway
from tests.support.provider import completion, refused

TOOLS = [{"type": "function", "function": {"name": "add"}}]


def chat(client, text="Hi", **fields):
    body = {"model": "foe", "messages": [{"role": "user", "content": text}]} | fields
    return client.post("/v1/chat/completions", json=body)


def test_the_only_expert_that_takes_tools_gets_them_though_it_is_degraded(llm_project, provider):
    provider.says(completion("right"))
    with gateway(bundle=llm_project.bundle, config=llm_project.config) as client:
        engine = client.gateway.served(None).engine
        engine.route = engine.route.without(["medium"])
        note = chat(client, tools=TOOLS).json()["foe"]["note"]
    assert [(body["model"], body["tools"]) for body in provider.bodies] == [("medium", TOOLS)]
    assert "degraded, but needed here: medium" in note


def test_an_expert_that_refuses_tools_is_not_sent_them_again(llm_project, provider, tmp_path):
    config = yaml.safe_load(llm_project.config.read_text())
    for expert in config["experts"].values():
        del expert["supports"]
    (path := tmp_path / "foe.yaml").write_text(yaml.safe_dump(config))
    no_tools = refused(400, message="this model does not support tools")
    provider.does(lambda body: no_tools if body["model"] == "small" else completion("right"))
    with gateway(bundle=llm_project.bundle, config=path) as client:
        replies = [chat(client, tools=TOOLS, foe={"all": True}) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200] * 3
    assert sorted(body["model"] for body in provider.bodies if body["tools"] == TOOLS) == sorted(
        ["small", *["medium", "large"] * 3]
    )


def test_a_label_comes_in_the_form_that_the_reference_gives_it(foe, provider, tmp_path):
    def form(label):
        return json.dumps({"mood": label})

    expert = {"kind": "openai", "url": provider.url}
    experts = {
        "small": expert | {"model": "s", "prompt": "One word: {input}", "cost": {"per_call": 1}},
        "large": expert | {"model": "l", "cost": {"per_call": 20}},
    }
    config = {"task": "classify", "labels": ["glad", "sad"], "reference": "large", "student": False}
    (path := tmp_path / "foe.yaml").write_text(yaml.safe_dump(config | {"experts": experts}))
    labels = ["glad", "sad"] * 30
    rows = [
        {"input": f"row {n}", "outputs": {"small": {"text": label}, "large": {"text": form(label)}}}
        for n, label in enumerate(labels)
    ]
    records = crowd.write_lines(tmp_path / "records.jsonl", rows)
    assert foe("train", records, "-c", path, "-o", tmp_path / "bundle").status == 0
    provider.says(completion("Sad."))
    with gateway(bundle=tmp_path / "bundle", config=path) as client:
        reply = chat(client, foe={"max_cost": 1}).json()
    assert reply["foe"]["queried"] == ["small"]
    assert reply["choices"][0]["message"]["content"] == form("sad")


@pytest.mark.parametrize("left_out", [None, "temperature", "max_output_tokens", "logprobs"])
def test_writing_out_the_first_defaults_keeps_a_stored_fingerprint(tmp_path, left_out):
    settings = {"temperature": 0, "max_output_tokens": 1024, "logprobs": True}
    settings.pop(left_out, None)
    expert = {"kind": "openai", "url": "http://127.0.0.1:1/v1", "model": "m"} | settings
    (path := tmp_path / "foe.yaml").write_text(
        yaml.safe_dump({"task": "generate", "experts": {"a": expert}})
    )
    is_kept = load_config(path).experts["a"].fingerprint == "45236b30dc74"
    assert is_kept == (left_out is None)
