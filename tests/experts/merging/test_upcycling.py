"""Upcycled models, loaded by plain transformers and compared with the dense ones."""

import json

import pytest
import torch
import transformers
import yaml

from experts.merging import routers
from tests.experts.merging.test_rules import factors, save_adapter
from tests.support import crowd
from tests.support.tiny_models import LABELS, Workdir, assert_same, bert, tokenizer, tuned

WORDS = [*"abcdefghijkl", *LABELS]
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "vocab_size": 16}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
TOKENS = torch.tensor([[1, 2, 3, 9, 4, 12, 7]])
WINDOW = {"use_sliding_window": True, "sliding_window": 3}
SCALED = {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}}
RANDOM = {"parameters": {"gate_mode": "random"}}
PROMPTS = {"a": ["a b c", "c a d b", "d d a"], "b": ["e f g h", "h e", "g f e"], "c": ["i j k l"]}


def dense(kind="LlamaForCausalLM", **settings):
    kind = getattr(transformers, kind)
    return tuned(kind(kind.config_class(**SIZES | settings)), 0)


@pytest.fixture
def workdir(tmp_path, foe, monkeypatch):
    monkeypatch.setattr(routers, "_BLOCK", 100)  # so that tiny tensors are in several blocks too
    return Workdir(tmp_path, foe)


def save_family(workdir, base):
    models = {"base": base} | {name: tuned(base, seed) for seed, name in enumerate("abc", 1)}
    workdir.save(**{name: (model, tokenizer(WORDS)) for name, model in models.items()})
    return models


def with_examples(workdir, names="abc"):
    for name in names:
        crowd.write_lines(workdir.folder / f"{name}.jsonl", [{"input": t} for t in PROMPTS[name]])
    return [{"model": name, "examples": f"{name}.jsonl"} for name in names]


def ids(text):
    return torch.tensor([[1 + WORDS.index(word) for word in text.split()]])


@pytest.mark.parametrize(
    ("kind", "settings", "twin"),
    [
        ("LlamaForCausalLM", SCALED | {"tie_word_embeddings": True}, "MixtralForCausalLM"),
        ("MistralForCausalLM", {"sliding_window": 3, "head_dim": 8}, "MixtralForCausalLM"),
        ("Qwen2ForCausalLM", WINDOW | {"max_window_layers": 1}, "Qwen2MoeForCausalLM"),
        ("Qwen2Model", {}, "Qwen2MoeModel"),
        ("Qwen3ForCausalLM", WINDOW | {"head_dim": 8}, "Qwen3MoeForCausalLM"),
        ("Qwen3ForCausalLM", WINDOW | {"max_window_layers": 0}, "Qwen3MoeForCausalLM"),
        ("LlamaForSequenceClassification", {"num_labels": 3}, "MixtralForSequenceClassification"),
    ],
)
def test_copies_of_one_model_give_its_logits(workdir, kind, settings, twin):
    workdir.save(a=(model := dense(kind, **settings)))
    workdir.merge("upcycle", "a", "a", "a", **RANDOM)
    sparse = workdir.loaded()
    assert type(sparse).__name__ == twin
    torch.testing.assert_close(sparse(TOKENS)[0], model(TOKENS)[0], atol=1e-4, rtol=0)


def test_mlps_are_each_models_own_and_the_rest_is_the_bases(workdir):
    save_family(workdir, dense())
    workdir.save(base=dense(**SCALED))
    merged = workdir.merge(
        "upcycle", "a", "base", "b", base_model="base", dtype="bfloat16", **RANDOM
    )
    for k, name in enumerate(["a", "base", "b"]):
        own = workdir.weights(name)["model.layers.1.mlp.up_proj.weight"].bfloat16()
        assert merged[f"model.layers.1.block_sparse_moe.experts.{k}.w3.weight"].equal(own)
    shared = {n: t.bfloat16() for n, t in workdir.weights("base").items() if ".mlp." not in n}
    assert_same({name: merged[name] for name in shared}, shared)
    config = workdir.config("out")
    assert (config["dtype"], config["rope_parameters"]) == ("bfloat16", *SCALED.values())


def test_what_no_base_gives_is_the_models_mean(workdir):
    save_family(workdir, dense("LlamaForSequenceClassification", id2label=dict(enumerate(LABELS))))
    workdir.save(base=dense())
    a, b = workdir.weights("a"), workdir.weights("b")
    for name, keys in {"score.weight": {"base_model": "base"}, "model.norm.weight": {}}.items():
        merged = workdir.merge("upcycle", "a", "b", **keys, **RANDOM)
        assert_same(merged[name], (a[name] + b[name]) / 2)


def test_an_adapter_becomes_an_expert(workdir):
    workdir.save(base=dense())
    tensors, product = factors(module := "model.layers.0.mlp.up_proj", 2, 16, 24)
    save_adapter(workdir, "a", tensors)
    merged = workdir.merge("upcycle", "a", "base", base_model="base", **RANDOM)
    expected = workdir.weights("base")[f"{module}.weight"] + 3 * product
    assert_same(merged["model.layers.0.block_sparse_moe.experts.0.w3.weight"], expected)


def test_a_token_that_a_fine_tune_added_keeps_its_row(workdir):
    save_family(workdir, dense())
    workdir.save(b=(dense(vocab_size=17), tokenizer([*WORDS, "new"])))
    merged = workdir.merge("upcycle", models=with_examples(workdir), base_model="base")
    name = "model.embed_tokens.weight"
    rows = [workdir.weights("base")[name], workdir.weights("b")[name][16:]]
    assert_same(merged[name], torch.cat(rows))
    assert workdir.loaded().config.vocab_size == 17


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("LlamaForCausalLM", SCALED), ("Qwen2ForCausalLM", WINDOW | {"max_window_layers": 1})],
)
def test_routers_are_fitted_to_what_they_read_in_the_result(workdir, monkeypatch, kind, settings):
    save_family(workdir, dense(kind, **settings, num_hidden_layers=3))
    fit, fitted, read = routers._fit, [], []

    def recorded_fit(prompts, inputs):
        fitted.append((prompts, inputs))
        return fit(prompts, inputs)

    monkeypatch.setattr(routers, "_fit", recorded_fit)
    workdir.merge("upcycle", models=with_examples(workdir), base_model="base")
    sparse, (prompts, inputs) = workdir.loaded(), fitted[-1]
    sparse.model.layers[-1].mlp.register_forward_pre_hook(lambda _, x: read.append(x[0][0]))
    for row in (row for each in prompts for row in each.rows):
        sparse(torch.tensor([row]))
    torch.testing.assert_close(torch.cat(read), torch.cat(inputs), atol=1e-4, rtol=0)


def test_mergekits_config_sends_prompts_to_their_own_experts(workdir, foe):
    save_family(workdir, dense(initializer_range=0.1))
    experts = [{"source_model": name, "positive_prompts": own} for name, own in PROMPTS.items()]

    def logits(*texts, **keys):
        recipe = {"base_model": "base", "experts": experts, "experts_per_token": 1} | keys
        (path := workdir.folder / "moe.yaml").write_text(yaml.safe_dump(recipe))
        assert foe("merge", path, "-o", workdir.out).status == 0
        sparse = workdir.loaded()
        found = (sparse(ids(text), output_router_logits=True).router_logits for text in texts)
        return torch.stack([torch.cat(each).log_softmax(1).mean(0) for each in found])

    before = logits("b d c a", "f h g", "i l k")
    assert before.argmax(1).tolist() == [0, 1, 2]
    assert json.loads((workdir.out / "merge.json").read_text())["routed_to_own"] > 0.8
    experts[0]["negative_prompts"] = ["f h g"]
    assert logits("f h g")[0, 0] < before[1, 0]


def test_a_random_router_follows_the_seed(workdir):
    workdir.save(a=dense())
    first, again, other = (
        workdir.merge("upcycle", "a", "a", parameters={"gate_mode": "random", "seed": seed})[
            "model.layers.0.block_sparse_moe.gate.weight"
        ]
        for seed in (0, 0, 1)
    )
    assert first.equal(again)
    assert not first.equal(other)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (bert, "the family `bert`, and upcycle takes only"),
        (lambda: dense(attention_bias=True), "cannot become a Mixtral, which has no `attention_bi"),
        (lambda: dense("Qwen3ForCausalLM", **WINDOW, max_window_layers=1), "all have a sliding"),
    ],
)
def test_a_model_without_a_twin_is_refused(workdir, model, message):
    workdir.save(a=model())
    assert message in workdir.refusal("upcycle", "a", "a", **RANDOM)


def test_a_recipe_that_cannot_work_is_refused(workdir):
    save_family(workdir, dense())
    models = with_examples(workdir)
    assert "needs at least 2 models" in workdir.refusal("upcycle", "a", **RANDOM)
    assert "b has no prompts" in workdir.refusal("upcycle", models=[models[0], {"model": "b"}])
    assert "have the same prompts" in workdir.refusal("upcycle", "a", "b", examples="a.jsonl")
    assert "reads no prompts" in workdir.refusal("upcycle", models=models, **RANDOM)
    workdir.save(b=dense(hidden_act="gelu"))
    assert "`hidden_act` is silu in a" in workdir.refusal("upcycle", "a", "b", **RANDOM)


@pytest.mark.parametrize(
    "head", [pytest.param("CausalLM", marks=pytest.mark.slow), "SequenceClassification"]
)
def test_it_is_hosted_and_compared_with_output_fusion(workdir, foe, monkeypatch, head):
    monkeypatch.chdir(workdir.folder)
    save_family(workdir, dense(f"LlamaFor{head}", id2label=dict(enumerate(LABELS))))
    workdir.merge("upcycle", models=with_examples(workdir, "ab"), base_model="base")
    experts = {name: {"kind": "transformers", "model": f"./{name}"} for name in ("a", "b", "out")}
    config = {"task": "classify", "labels": LABELS, "experts": experts, "read_input": False}
    (workdir.folder / "foe.yaml").write_text(json.dumps(config))
    rows = [{"input": f"{x} {y}", "target": t} for x in "abcd" for y in "efg" for t in LABELS[:2]]
    crowd.write_lines(workdir.folder / "rows.jsonl", rows)
    assert foe("collect", "rows.jsonl", "-o", "r.jsonl").status == 0
    assert foe("train", "r.jsonl", "-o", "f", "--fuser", "vote", "--planner", "knn").status == 0
    lines = json.loads(foe("compare", "f", "r.jsonl", "--json").stdout)["lines"]
    lines = {line["method"]: line for line in lines}
    assert (lines["merge out"]["calls"], lines["f: FoE"]["calls"]) == (1, 3)
    assert lines["expert a"]["weights_mb"] < lines["merge out"]["weights_mb"]
    experts["out"]["precision"] = "int8"
    (workdir.folder / "foe.yaml").write_text(json.dumps(config))
    refused = foe("check")
    assert refused.status != 0
    assert "`precision: int8`" in refused.stdout + refused.stderr
