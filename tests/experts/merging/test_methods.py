"""Each method without data, against numbers worked out by hand."""

import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from experts.merging.arithmetic import keep_largest
from tests.support.tiny_models import SMALL, TOKENS, Workdir, assert_same, llama, tuned

MODEL = llama()
NORM = "model.norm.weight"
# The base is (1, 1, 1, 1), so the changes are (4, -2, 1, 0), (2, 3, -1, 0) and (-1, 1.5, 0, 2).
VALUES = {"base": [1, 1, 1, 1], "a": [5, -1, 2, 1], "b": [3, 4, 0, 1], "c": [0, 2.5, 1, 3]}
WEIGHTED = [("a", {"weight": 2}), "b", "c"]


@pytest.fixture
def workdir(tmp_path, foe):
    return Workdir(tmp_path, foe)


def save(workdir, **values):
    for name, value in values.items():
        MODEL.model.norm.weight.data = torch.tensor(value, dtype=torch.float32)
        workdir.save(**{name: MODEL})


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    workdir = Workdir(tmp_path_factory.mktemp("family"), None)
    save(workdir, **VALUES)
    return workdir.folder


@pytest.mark.parametrize(
    ("method", "models", "parameters", "expected"),
    [
        ("linear", "ab", {}, [4, 1.5, 1, 1]),
        ("linear", WEIGHTED, {}, [3.25, 1.125, 1.25, 1.5]),
        ("linear", WEIGHTED, {"normalize": False}, [13, 4.5, 5, 6]),
        ("linear", ["base", "a"], {"weight": 3}, [3, 0, 1.5, 1]),
        ("task_arithmetic", "abc", {}, [6, 3.5, 1, 3]),
        ("task_arithmetic", ["base", *WEIGHTED], {"lambda": 0.5}, [5.5, 1.25, 1.5, 2]),
        ("task_arithmetic", WEIGHTED, {"normalize": True}, [3.25, 1.125, 1.25, 1.5]),
        # The third vote is tied, and goes to the positive change.
        ("ties", "abc", {}, [4, 3.25, 2, 3]),
        # Trimmed: (4, -2, 0, 0), (2, 3, 0, 0) and (0, 1.5, 0, 2).
        ("ties", "abc", {"density": 0.5, "normalize": False, "lambda": 2}, [13, 10, 1, 5]),
        ("ties", [("a", {"weight": 3}), "b", "c"], {"density": 0.5}, [4.5, -1, 1, 3]),
        ("ties", "a", {"density": 0.25, "rescale": True}, [8, 1, 1, 1]),
        ("dare_linear", "abc", {}, [6, 3.5, 1, 3]),
        ("dare_linear", "abc", {"density": 0}, [1, 1, 1, 1]),
        ("dare_ties", "abc", {}, [7, 5.5, 2, 3]),
        ("expo", "a", {}, [5.4, -1.2, 2.1, 1]),
        ("expo", "ab", {"alpha": 2}, [10, 2.5, 1, 1]),
        ("passthrough", "a", {"scale": 2}, [10, -2, 4, 2]),
    ],
)
def test_a_small_case(family, foe, method, models, parameters, expected):
    merged = Workdir(family, foe).merge(method, *models, base_model="base", parameters=parameters)
    assert merged[NORM].tolist() == pytest.approx(expected)


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([2, 0, 0, 0], [0, 4, 0, 0], [3**0.5, 2, 0, 0]),  # sin 60° and sin 30°
        ([3, 0, 0, 0], [6, 0, 0, 0], [4, 0, 0, 0]),
        ([3, 0, 0, 0], [-3, 0, 0, 0], [1, 0, 0, 0]),
        ([0, 0, 0, 0], [3, 6, 0, 0], [1, 2, 0, 0]),
    ],
)
def test_slerp_starts_from_the_base_and_is_linear_where_there_is_no_angle(workdir, a, b, expected):
    save(workdir, a=a, b=b)
    merged = workdir.merge("slerp", "b", "a", base_model="a", parameters={"t": 1 / 3})
    assert merged[NORM].tolist() == pytest.approx(expected)


def test_dare_drops_at_random_for_each_model_and_tensor_and_restores_the_norm(workdir):
    base = llama(vocab_size=1000)
    workdir.save(base=base, a=tuned(base, 1))
    start, end = workdir.weights("base"), workdir.weights("a")
    keys = {"base_model": "base", "parameters": {"density": 0.3}}
    merged, masks = workdir.merge("dare_linear", "a", **keys), []
    for name in ("lm_head.weight", "model.embed_tokens.weight"):
        change, kept = (end[name] - start[name]), merged[name] != start[name]
        scale = change.abs().sum() / change[kept].abs().sum()
        assert_same(merged[name], start[name] + change * kept * scale)
        assert kept.float().mean() == pytest.approx(0.3, abs=0.03)
        masks.append(kept)
    assert (masks[0] & masks[1]).float().mean() == pytest.approx(0.3**2, abs=0.03)
    assert_same(workdir.merge("dare_linear", "a", **keys), merged)
    twice = workdir.merge("dare_ties", "a", "a", **keys)["lm_head.weight"]
    assert (twice != start["lm_head.weight"]).float().mean() == pytest.approx(0.51, abs=0.03)


@given(st.lists(st.integers(-3, 3), min_size=1, max_size=30), st.floats(0, 1))
def test_trimming_keeps_exactly_its_share_also_among_equals(entries, density):
    vector, count = torch.tensor(entries, dtype=torch.float32), int(density * len(entries))
    keep_largest(vector, density, ())
    largest = sorted(map(abs, entries), reverse=True)[:count] + [0] * (len(entries) - count)
    assert sorted(vector.abs().tolist(), reverse=True) == largest
    assert all(kept in (0, entry) for kept, entry in zip(vector.tolist(), entries, strict=True))


def test_trimming_a_large_tensor_counts_its_equals_as_a_whole():
    keep_largest(vector := torch.ones(400_000), 0.25, ())
    assert vector.sum() == 100_000


def test_gradients_filters_and_scopes(workdir):
    workdir.save(a=tuned(llama(num_hidden_layers=5), 1))
    own = {"scale": [{"filter": "mlp", "value": 7}, {"filter": "mpl", "value": 0}]}
    shared = {"scale": [{"filter": "q_proj", "value": 9}, {"filter": "*", "value": [1, 3, 2]}]}
    ran = workdir.run("passthrough", ("a", own), parameters=shared)
    assert "'mpl' is in no tensor's name" in ran.stderr
    merged, a = workdir.weights("out"), workdir.weights("a")
    expected = {f"model.layers.{i}.input_layernorm": x for i, x in enumerate([1, 2, 3, 2.5, 2])}
    expected |= {"model.embed_tokens": 1, "model.norm": 1, "lm_head": 1}
    expected |= {"model.layers.1.mlp.up_proj": 7, "model.layers.1.self_attn.q_proj": 9}
    for module, scale in expected.items():
        assert_same(merged[f"{module}.weight"], scale * a[f"{module}.weight"])


def slices(*parts):
    return [{"sources": [{"model": m, "layer_range": span} for m, *span in part]} for part in parts]


def test_depth_upscaling_gives_a_model_that_generates_with_its_cache(workdir):
    kinds = ["full_attention", "sliding_attention", "sliding_attention"]
    settings = {"num_key_value_heads": 2, "use_sliding_window": True, "sliding_window": 2}
    config = transformers.Qwen2Config(**SMALL, **settings, num_hidden_layers=3, layer_types=kinds)
    a, b = (tuned(transformers.Qwen2ForCausalLM(config), seed) for seed in (1, 2))
    workdir.save(a=a, b=b)
    workdir.merge("passthrough", slices=slices([("a", 0, 2)], [("b", 0, 3)]))
    deep = workdir.loaded()
    assert deep.config.layer_types == kinds[:2] + kinds
    sources = [a.model.embed_tokens, *a.model.layers[:2], *b.model.layers, b.lm_head]
    parts = [deep.model.embed_tokens, *deep.model.layers, deep.lm_head]
    assert_same([part.state_dict() for part in parts], [part.state_dict() for part in sources])
    cached, plain = (deep.generate(TOKENS, max_new_tokens=3, use_cache=c) for c in (True, False))
    assert torch.equal(cached, plain)


def test_slices_merge_other_layers_and_a_gradient_runs_through_each(workdir):
    workdir.save(a=tuned(llama(num_hidden_layers=3), 1), b=tuned(llama(num_hidden_layers=3), 2))
    parts = slices([("a", 0, 2), ("b", 1, 3)], [("b", 0, 2), ("a", 1, 3)])
    parts[1]["sources"][0]["parameters"] = {"weight": [0, 3]}
    merged, a, b = workdir.merge("linear", slices=parts), workdir.weights("a"), workdir.weights("b")
    up = "model.layers.{}.mlp.up_proj.weight".format
    assert_same(merged[up(0)], (a[up(0)] + b[up(1)]) / 2)
    assert_same(merged[up(2)], a[up(1)])
    assert_same(merged[up(3)], (3 * b[up(1)] + a[up(2)]) / 4)
    assert_same(merged[NORM], a[NORM])


def test_slices_that_do_not_fit_are_refused(workdir):
    t5 = transformers.T5Config(vocab_size=8, d_model=4, d_kv=2, d_ff=4, num_layers=1, num_heads=2)
    workdir.save(
        a=llama(num_hidden_layers=3), wide=llama(intermediate_size=8), t5=transformers.T5Model(t5)
    )
    for parts, message in [
        ([[("a", 1, 4)]], "[1, 4] goes past the 3 layers of a"),
        ([[("a", 0, 1)], [("wide", 0, 1)]], "model.layers.1.mlp.gate_proj.weight"),
        ([[("t5", 0, 1)]], "needs one stack of like layers"),
    ]:
        assert message in workdir.refusal("passthrough", slices=slices(*parts))
