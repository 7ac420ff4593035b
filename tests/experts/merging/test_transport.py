"""Tiny random encoders, and copies of them whose neurons are shuffled or doubled."""

import copy
import itertools
import json
import re

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from experts.merging.transport.alignment import Matching, align, hard_plan, soft_plan

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
HEADS, WIDTH, INNER = 3, 12, 16
POLICIES = ["average", "scalar", "matrix", "single"]
families = pytest.mark.parametrize("family", ["bert", "vit"])
descriptions = pytest.mark.parametrize("by_activations", [False, True])


def encoder(family, seed, **changes):
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": HEADS}
    sizes |= {"num_hidden_layers": 2, "num_labels": 3} | changes
    if family == "bert":
        config = transformers.BertConfig(**sizes, vocab_size=len(WORDS), max_position_embeddings=16)
        model = transformers.BertForSequenceClassification(config)
    else:
        config = transformers.ViTConfig(**sizes, image_size=16, patch_size=2)
        model = transformers.ViTForImageClassification(config)
    torch.manual_seed(seed)
    for parameter in model.requires_grad_(False).parameters():
        parameter.normal_(std=0.5)  # biases and gains too, which would otherwise hide a wrong plan
    return model.eval()


def batch(family):
    torch.manual_seed(9)
    if family == "vit":
        return {"pixel_values": torch.randn(6, 3, 16, 16)}
    mask = torch.arange(10) < torch.randint(3, 11, (24, 1))
    return {"input_ids": torch.randint(5, len(WORDS), (24, 10)) * mask, "attention_mask": mask}


def logits(model):
    return model(**batch(model.config.model_type)).logits


def aligned(source, anchor, **matching):
    return align(source, anchor, Matching(**matching), [batch(source.config.model_type)])


def distance(model, other):
    pairs = zip(model.parameters(), other.parameters(), strict=True)
    return max(float((a - b).abs().max()) for a, b in pairs)


def rearranged(model, copies=1):
    """The same function, with its neurons in another order and `copies` of each."""
    torch.manual_seed(3)

    def order(count):
        return torch.randperm(count * copies) % count

    def by_heads(heads):
        return torch.cat([head * WIDTH // HEADS + order(WIDTH // HEADS) for head in heads])

    config = copy.deepcopy(model.config)
    config.hidden_size, config.intermediate_size = WIDTH * copies, INNER * copies
    stream, pooled, layers = order(WIDTH), order(WIDTH), []
    for _ in range(config.num_hidden_layers):
        heads = torch.randperm(HEADS)
        layers.append((by_heads(heads), by_heads(heads), order(INNER)))
    tensors = {}
    for name, tensor in model.state_dict().items():
        keys, values, inner = layers[int(found[0]) if (found := re.search(r"\d", name)) else 0]
        linears = {
            "query|key|q_proj|k_proj": (keys, stream),
            "value|v_proj": (values, stream),
            "attention.output.dense|o_proj": (stream, values),
            "intermediate|fc1": (inner, stream),
            "output.dense|fc2": (stream, inner),
            "pooler": (pooled, stream),
            "classifier": (torch.arange(3), pooled if config.model_type == "bert" else stream),
        }
        if parts := [orders for part, orders in linears.items() if re.search(part, name)]:
            rows, columns = parts[0]
            tensor = tensor[rows] if tensor.ndim == 1 else tensor[rows][:, columns] / copies
        else:
            tensor = tensor[stream] if "projection" in name else tensor[..., stream]
        tensors[name] = tensor / copies**0.5 if re.search("query|q_proj", name) else tensor
    result = type(model)(config).requires_grad_(False).eval()
    result.load_state_dict(tensors)
    torch.testing.assert_close(logits(result), logits(model), atol=1e-4, rtol=0)
    return result


def test_plans_worked_by_hand():
    cost = torch.tensor([[0.0, 1], [0.4, 0.6], [1, 0]], dtype=torch.float64)
    assert (6 * hard_plan(cost)).tolist() == [[2, 0], [1, 1], [0, 2]]
    stay = 0.5 / (1 + torch.e**-2)
    soft = soft_plan(1 - torch.eye(2, dtype=torch.float64), 0.5)
    assert soft.flatten().tolist() == pytest.approx([stay, 0.5 - stay, 0.5 - stay, stay])


@settings(max_examples=25)
@given(st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_plans_move_all_mass_and_the_hard_one_is_cheapest(rows, columns, seed):
    cost = torch.rand(rows, columns, generator=torch.manual_seed(seed), dtype=torch.float64)
    hard, soft = hard_plan(cost), soft_plan(cost, 0.1)
    for plan in (hard, soft):
        assert plan.min() >= 0
        assert plan.sum(1).tolist() == pytest.approx([1 / rows] * rows, abs=1e-3)
        assert plan.sum(0).tolist() == pytest.approx([1 / columns] * columns)
    assert (hard * cost).sum() <= (soft * cost).sum() + 1e-3


@families
@descriptions
def test_hard_alignment_undoes_a_shuffle(family, by_activations):
    anchor = encoder(family, 0)
    source = rearranged(anchor)
    assert distance(source, anchor) > 1
    for residual, keep_heads in itertools.product(POLICIES, [False, True]):
        how = {"by_activations": by_activations, "residual": residual, "keep_heads": keep_heads}
        assert distance(aligned(source, anchor, **how), anchor) < 1e-5, how


@families
@descriptions
def test_soft_alignment_converges_to_hard(family, by_activations):
    anchor = encoder(family, 0)
    source = rearranged(anchor)
    how = {"by_activations": by_activations, "residual": "single"}
    far, near, there = (
        distance(aligned(source, anchor, epsilon=epsilon, **how), anchor)
        for epsilon in (0.3, 0.06, 1e-4)
    )
    assert far > near > 1e-5 > there


@families
@descriptions
def test_whole_heads_and_one_residual_plan_keep_what_a_stranger_computes(family, by_activations):
    source, anchor = encoder(family, 1), encoder(family, 0)
    how = {"by_activations": by_activations, "residual": "single"}
    kept = aligned(source, anchor, keep_heads=True, **how)
    assert distance(kept, source) > 1
    torch.testing.assert_close(logits(kept), logits(source), atol=1e-4, rtol=0)
    assert (logits(aligned(source, anchor, **how)) - logits(source)).abs().max() > 0.01


@families
@descriptions
@pytest.mark.parametrize("keep_heads", [False, True])
def test_doubled_neurons_fold_back_and_single_ones_spread(family, by_activations, keep_heads):
    narrow = encoder(family, 0)
    wide = rearranged(narrow, copies=2)
    how = {"by_activations": by_activations, "keep_heads": keep_heads}
    assert distance(aligned(wide, narrow, **how), narrow) < 1e-5
    assert distance(aligned(narrow, wide, **how), wide) < 1e-5


@pytest.mark.parametrize("residual", POLICIES[:3])
def test_a_residual_policy_weighs_the_plans_by_the_anchors_activations(residual):
    """The source's tables are shuffled apart, and a gain shows how their plans were mixed."""
    anchor = encoder("bert", 0)
    source = copy.deepcopy(anchor)
    tables = anchor.bert.embeddings
    tables.position_embeddings.weight *= 3
    source.bert.embeddings.position_embeddings.weight.copy_(
        tables.position_embeddings.weight.roll(1, 1)
    )
    ids, mask = batch("bert").values()
    words = tables.word_embeddings.weight[ids[mask]].abs().mean(0)
    positions = tables.position_embeddings.weight[mask.nonzero()[:, 1]].abs().mean(0)
    share = {
        "average": 0.5,
        "scalar": words.mean() / (words.mean() + positions.mean()),
        "matrix": words / (words + positions),
    }[residual]
    gain = tables.LayerNorm.weight
    result = aligned(source, anchor, residual=residual).bert.embeddings.LayerNorm.weight
    torch.testing.assert_close(result, share * gain + (1 - share) * gain.roll(-1))


def save(model, folder, words=WORDS):
    model.save_pretrained(folder)
    if model.config.model_type == "vit":
        transformers.ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)
    else:
        vocabulary = {word: i for i, word in enumerate(words)}
        transformers.BertTokenizer(vocab=vocabulary).save_pretrained(folder)


def write_examples(folder, family):
    torch.manual_seed(5)
    inputs = [" ".join(WORDS[i] for i in torch.randint(5, 31, (n,))) for n in [*range(1, 13)] * 2]
    if family == "vit":
        inputs = [{"image": f"{i}.png"} for i in range(3)]
        for item in inputs:
            Image.fromarray(torch.randint(256, (16, 16, 3)).byte().numpy()).save(
                folder / item["image"]
            )
    (folder / "examples.jsonl").write_text("".join(f"{json.dumps({'input': i})}\n" for i in inputs))


def fuse(foe, folder, weights, examples=None, **parameters):
    models = [{"model": name, "parameters": {"weight": w}} for name, w in weights.items()]
    recipe = {"merge_method": "optimal_transport", "models": models, "parameters": parameters}
    (folder / "recipe.yaml").write_text(json.dumps(recipe | {"examples": examples}))
    return foe("merge", folder / "recipe.yaml", "-o", folder / "fused")


@families
@pytest.mark.parametrize(
    "cases",
    [
        [(0.3, "matrix", "activations")],
        pytest.param(
            list(itertools.product([0, 0.3, 0.5, 1], POLICIES, ["weights", "activations"])),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_hard_fusion_with_a_shuffled_copy_is_the_anchor(foe, tmp_path, family, cases):
    anchor = encoder(family, 0)
    save(anchor, tmp_path / "anchor")
    save(rearranged(anchor), tmp_path / "shuffled")
    write_examples(tmp_path, family)
    for alpha, residual, match_by in cases:
        how = {"alignment": "hard", "match_by": match_by, "residual": residual}
        ran = fuse(foe, tmp_path, {"anchor": alpha, "shuffled": 1 - alpha}, "examples.jsonl", **how)
        assert ran.status == 0, ran.stderr
        fused = type(anchor).from_pretrained(tmp_path / "fused").requires_grad_(False)
        assert distance(fused, anchor) < 1e-5, (alpha, how)


def test_models_of_any_width_are_each_aligned_to_the_first_and_averaged(foe, tmp_path):
    wide = encoder("bert", 2, hidden_size=14, num_attention_heads=2, intermediate_size=23)
    models = {"anchor": encoder("bert", 0), "same": encoder("bert", 1), "wide": wide}
    for name, model in models.items():
        save(model, tmp_path / name)
    assert fuse(foe, tmp_path, {"anchor": 2, "same": 1, "wide": 1}).status == 0
    anchor, *others = models.values()
    same, wide = (aligned(model, anchor, epsilon=0.06).state_dict() for model in others)
    mean = {n: (2 * tensor + same[n] + wide[n]) / 4 for n, tensor in anchor.state_dict().items()}
    fused = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "fused")
    torch.testing.assert_close(fused.state_dict(), mean)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "fused")("a").input_ids[1] == 5


@pytest.mark.parametrize(
    ("change", "parameters", "cause"),
    [
        ({"num_hidden_layers": 1}, {}, "`num_hidden_layers` is 2 in anchor, and 1 in other"),
        ({"num_labels": 2}, {}, "heads cannot be merged"),
        ({"is_decoder": True}, {}, "other is a decoder"),
        ({"num_attention_heads": 2}, {"keep_heads": True}, "set `keep_heads: false`"),
        ({}, {"residual": "matrix"}, "`residual: matrix` runs the models"),
        ("bare", {}, "other is no classifier"),
        ("roberta", {}, "other is a RobertaForSequenceClassification"),
        ("words", {}, "needs one vocabulary"),
    ],
)
def test_what_cannot_be_aligned_is_refused(foe, tmp_path, change, parameters, cause):
    save(encoder("bert", 0), tmp_path / "anchor")
    other = encoder("bert", 1, **(change if isinstance(change, dict) else {}))
    if change == "roberta":
        config = transformers.RobertaConfig(**other.config.to_diff_dict() | {"model_type": change})
        other = transformers.RobertaForSequenceClassification(config)
    words = [*WORDS[:-1], "odd"] if change == "words" else WORDS
    save(other.bert if change == "bare" else other, tmp_path / "other", words)
    ran = fuse(foe, tmp_path, {"anchor": 1, "other": 1}, **parameters)
    assert ran.status == 2
    assert cause in ran.stderr
    assert not (tmp_path / "fused").exists()
