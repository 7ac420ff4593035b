"""Upcycled models, loaded by plain transformers and compared with the dense ones."""

import json

import pytest
import torch
import transformers
import yaml

from experts.merging import routers
from tests.experts.merging.test_rules import factors, save_adapter
from tests.support import crowd
from tests.support.tiny_models import LABELS, Bench, assert_same, bert, tokenizer, tuned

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
def bench(tmp_path, foe, monkeypatch):
    monkeypatch.setattr(routers, "_BLOCK", 100)  # so that tiny tensors are in several blocks too
    return Bench(tmp_path, foe)


def save_family(bench, base):
    models = {"base": base} | {name: tuned(base, seed) for seed, name in enumerate("abc", 1)}
    bench.save(**{name: (model, tokenizer(WORDS)) for name, model in models.items()})
    return models


def with_examples(bench, names="abc"):
    for name in names:
        crowd.write_lines(bench.folder / f"{name}.jsonl", [{"input": t} for t in PROMPTS[name]])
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
def test_copies_of_one_model_give_its_logits(bench, kind, settings, twin):
    bench.save(a=(model := dense(kind, **settings)))
    bench.merge("upcycle", "a", "a", "a", **RANDOM)
    sparse = bench.loaded()
    assert type(sparse).__name__ == twin
    torch.testing.assert_close(sparse(TOKENS)[0], model(TOKENS)[0], atol=1e-4, rtol=0)


def test_mlps_are_each_models_own_and_the_rest_is_the_bases(bench):
    save_family(bench, dense())
    bench.save(base=dense(**SCALED))
    merged = bench.merge("upcycle", "a", "base", "b", base_model="base", dtype="bfloat16", **RANDOM)
    for k, name in enumerate(["a", "base", "b"]):
        own = bench.weights(name)["model.layers.1.mlp.up_proj.weight"].bfloat16()
        assert merged[f"model.layers.1.block_sparse_moe.experts.{k}.w3.weight"].equal(own)
    shared = {n: t.bfloat16() for n, t in bench.weights("base").items() if ".mlp." not in n}
    assert_same({name: merged[name] for name in shared}, shared)
    config = bench.config("out")
    assert (config["dtype"], config["rope_parameters"]) == ("bfloat16", *SCALED.values())


def test_what_no_base_gives_is_the_models_mean(bench):
    save_family(bench, dense("LlamaForSequenceClassification", id2label=dict(enumerate(LABELS))))
    bench.save(base=dense())
    a, b = bench.weights("a"), bench.weights("b")
    for name, keys in {"score.weight": {"base_model": "base"}, "model.norm.weight": {}}.items():
        merged = bench.merge("upcycle", "a", "b", **keys, **RANDOM)
        assert_same(merged[name], (a[name] + b[name]) / 2)


def test_an_adapter_becomes_an_expert(bench):
    bench.save(base=dense())
    tensors, product = factors(module := "model.layers.0.mlp.up_proj", 2, 16, 24)
    save_adapter(bench, "a", tensors)
    merged = bench.merge("upcycle", "a", "base", base_model="base", **RANDOM)
    expected = bench.weights("base")[f"{module}.weight"] + 3 * product
    assert_same(merged["model.layers.0.block_sparse_moe.experts.0.w3.weight"], expected)


def test_a_token_that_a_fine_tune_added_keeps_its_row(bench):
    save_family(bench, dense())
    bench.save(b=(dense(vocab_size=17), tokenizer([*WORDS, "new"])))
    merged = bench.merge("upcycle", models=with_examples(bench), base_model="base")
    name = "model.embed_tokens.weight"
    rows = [bench.weights("base")[name], bench.weights("b")[name][16:]]
    assert_same(merged[name], torch.cat(rows))
    assert bench.loaded().config.vocab_size == 17


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("LlamaForCausalLM", SCALED), ("Qwen2ForCausalLM", WINDOW | {"max_window_layers": 1})],
)
def test_routers_are_fitted_to_what_they_read_in_the_result(bench, monkeypatch, kind, settings):
    save_family(bench, dense(kind, **settings, num_hidden_layers=3))
    fit, fitted, read = routers._fit, [], []
    monkeypatch.setattr(routers, "_fit", lambda p, x: (fitted.append((p, x)), fit(p, x))[1])
    bench.merge("upcycle", models=with_examples(bench), base_model="base")
    sparse, (prompts, inputs) = bench.loaded(), fitted[-1]
    sparse.model.layers[-1].mlp.register_forward_pre_hook(lambda _, x: read.append(x[0][0]))
    for row in (row for each in prompts for row in each.rows):
        sparse(torch.tensor([row]))
    torch.testing.assert_close(torch.cat(read), torch.cat(inputs), atol=1e-4, rtol=0)


def test_mergekits_config_sends_prompts_to_their_own_experts(bench, foe):
    save_family(bench, dense(initializer_range=0.1))
    experts = [{"source_model": name, "positive_prompts": own} for name, own in PROMPTS.items()]

    def logits(*texts, **keys):
        recipe = {"base_model": "base", "experts": experts, "experts_per_token": 1} | keys
        (path := bench.folder / "moe.yaml").write_text(yaml.safe_dump(recipe))
        assert foe("merge", path, "-o", bench.out).status == 0
        sparse = bench.loaded()
        found = (sparse(ids(text), output_router_logits=True).router_logits for text in texts)
        return torch.stack([torch.cat(each).log_softmax(1).mean(0) for each in found])

    before = logits("b d c a", "f h g", "i l k")
    assert before.argmax(1).tolist() == [0, 1, 2]
    assert json.loads((bench.out / "merge.json").read_text())["routed_to_own"] > 0.8
    experts[0]["negative_prompts"] = ["f h g"]
    assert logits("f h g")[0, 0] < before[1, 0]


def test_a_random_router_follows_the_seed(bench):
    bench.save(a=dense())
    first, again, other = (
        bench.merge("upcycle", "a", "a", parameters={"gate_mode": "random", "seed": seed})[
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
def test_a_model_without_a_twin_is_refused(bench, model, message):
    bench.save(a=model())
    assert message in bench.refusal("upcycle", "a", "a", **RANDOM)


def test_a_recipe_that_cannot_work_is_refused(bench):
    save_family(bench, dense())
    models = with_examples(bench)
    assert "needs at least 2 models" in bench.refusal("upcycle", "a", **RANDOM)
    assert "b has no prompts" in bench.refusal("upcycle", models=[models[0], {"model": "b"}])
    assert "have the same prompts" in bench.refusal("upcycle", "a", "b", examples="a.jsonl")
    assert "reads no prompts" in bench.refusal("upcycle", models=models, **RANDOM)
    bench.save(b=dense(hidden_act="gelu"))
    assert "`hidden_act` is silu in a" in bench.refusal("upcycle", "a", "b", **RANDOM)


@pytest.mark.parametrize(
    "head", [pytest.param("CausalLM", marks=pytest.mark.slow), "SequenceClassification"]
)
def test_it_is_hosted_and_compared_with_output_fusion(bench, foe, monkeypatch, head):
    monkeypatch.chdir(bench.folder)
    save_family(bench, dense(f"LlamaFor{head}", id2label=dict(enumerate(LABELS))))
    bench.merge("upcycle", models=with_examples(bench, "ab"), base_model="base")
    experts = {name: {"kind": "transformers", "model": f"./{name}"} for name in ("a", "b", "out")}
    config = {"task": "classify", "labels": LABELS, "experts": experts, "read_input": False}
    (bench.folder / "foe.yaml").write_text(json.dumps(config))
    rows = [{"input": f"{x} {y}", "target": t} for x in "abcd" for y in "efg" for t in LABELS[:2]]
    crowd.write_lines(bench.folder / "rows.jsonl", rows)
    assert foe("collect", "rows.jsonl", "-o", "r.jsonl").status == 0
    assert foe("train", "r.jsonl", "-o", "f", "--fuser", "vote", "--planner", "knn").status == 0
    lines = json.loads(foe("compare", "f", "r.jsonl", "--json").stdout)["lines"]
    lines = {line["method"]: line for line in lines}
    assert (lines["merge out"]["calls"], lines["f: FoE"]["calls"]) == (1, 3)
    assert lines["expert a"]["weights_mb"] < lines["merge out"]["weights_mb"]
    experts["out"]["precision"] = "int8"
    (bench.folder / "foe.yaml").write_text(json.dumps(config))
    refused = foe("check")
    assert refused.status != 0
    assert "`precision: int8`" in refused.stdout + refused.stderr
