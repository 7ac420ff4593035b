"""The methods that learn from examples, each against a small case worked out another way."""

import asyncio
import copy
import json
from itertools import product

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from experts.core.errors import SetupError
from experts.local.classifiers.classifier import TextEncoder, load_classifier
from experts.local.language_model import LanguageModel
from experts.local.wemoe import add_routers, mlp_parameters
from experts.merging.checkpoint import open_checkpoint
from experts.merging.learned import tuning
from experts.merging.learned.batches import batches, for_classifier, for_language_model, score
from experts.merging.learned.data import MergeData, fisher_information, gram_matrices
from experts.merging.learned.methods import choose_soup, solve_mats, solve_regmean
from experts.merging.learned.tuning import Tuning, adamerge, tune
from foe_service.core.errors import InputError
from tests.experts.local.classifiers.test_classifier import (
    TEXT,
    TINY,
    WORDS,
    data_url,
    start,
    tokenizer,
)
from tests.support.crowd import write_lines

LABELS = ["negative", "positive"]
NAMES = dict(enumerate(LABELS))
TEXTS = ["good", "bad film", "good film good good", "film bad bad", "bad good", "film"]


def bert(seed=0, **settings):
    torch.manual_seed(seed)
    config = TEXT | {"initializer_range": 0.5, "id2label": NAMES} | settings
    return transformers.BertForSequenceClassification(transformers.BertConfig(**config)).eval()


def gpt2():
    torch.manual_seed(0)
    ends = {"bos_token_id": 2, "eos_token_id": 3, "initializer_range": 0.5}
    config = transformers.GPT2Config(
        vocab_size=len(WORDS), n_positions=16, n_embd=8, n_layer=1, n_head=2, **ends
    )
    return transformers.GPT2LMHeadModel(config).eval()


def nudged(model, seed, size=0.2):
    """Stands in for a fine-tune."""
    model, draws = copy.deepcopy(model), torch.Generator().manual_seed(seed)
    for parameter in model.parameters():
        parameter.data += size * torch.randn(parameter.shape, generator=draws)
    return model


def rows_of(texts, targets=None):
    encode = for_classifier(TextEncoder(tokenizer(), 16), LABELS)
    return list(map(encode, texts, targets or [None] * len(texts)))


def alone(model, text, **settings):
    return model(tokenizer()(text, return_tensors="pt").input_ids, **settings)


def task_vectors(base, models, names):
    return {
        name: torch.stack([m.get_parameter(name) - base.get_parameter(name) for m in models]).data
        for name in names
    }


def test_a_soup_admits_only_what_scores_strictly_higher():
    scores = {(0,): 6, (1,): 8, (2,): 7, (3,): 5, (1, 2): 8, (1, 0): 9, (1, 0, 3): 4}
    asked = []
    assert choose_soup(4, lambda soup: asked.append(soup) or scores[tuple(soup)]) == [1, 0]
    assert len(asked) == 2 * 4 - 1


def regression_case(seed):
    """Two layers of 3×5 and their inputs, of which the last is always 0."""
    draws = np.random.default_rng(seed)
    weights = [draws.normal(size=(3, 5)) for _ in range(2)]
    inputs = [draws.normal(size=(count, 5)) * [1, 2, 1, 3, 0] for count in (9, 20)]
    inputs = [x / np.sqrt(len(x)) for x in inputs]
    outputs = np.vstack([x @ w.T for x, w in zip(inputs, weights, strict=True)])
    best = np.linalg.lstsq(np.vstack(inputs)[:, :4], outputs)[0].T
    return [torch.tensor(w) for w in weights], [torch.tensor(x.T @ x) for x in inputs], best


@pytest.mark.parametrize("seed", range(3))
def test_regmean_and_mats_find_least_squares_and_leave_dead_inputs_alone(seed):
    weights, matrices, best = regression_case(seed)
    merged = solve_regmean(sum(weights) / 2, weights, matrices, off_diagonal=1)
    assert merged[:, :4].numpy() == pytest.approx(best, abs=2e-4)
    assert merged[:, 4].numpy() == pytest.approx((weights[0] + weights[1])[:, 4].numpy() / 2)
    merged = solve_mats(torch.full((3, 5), 7.0), weights, matrices, iterations=100)
    assert merged[:, :4].numpy() == pytest.approx(best, abs=1e-6)
    assert merged[:, 4].tolist() == [7, 7, 7]


def test_regmean_and_mats_by_hand():
    weights = [torch.tensor([[1.0, 0]]), torch.tensor([[0.0, 2]])]
    matrices = [torch.tensor([[2.0, 2], [2, 2]]), torch.eye(2)]
    # W·[[3, 1], [1, 3]] = (2, 1) + (0, 2)
    assert solve_regmean(sum(weights) / 2, weights, matrices, 0.5)[0].tolist() == pytest.approx(
        [3 / 8, 7 / 8], abs=1e-4
    )
    # R = (2, 4) and R·A = (14, 16), so a = 20 / 92.
    one_step = solve_mats(torch.zeros(1, 2), weights, matrices, iterations=1)
    assert one_step[0].tolist() == pytest.approx([10 / 23, 20 / 23])
    never_excited = solve_regmean(sum(weights) / 2, weights, [torch.zeros(2, 2)] * 2, 1)
    assert never_excited.tolist() == [[0.5, 1]]


def test_a_gram_matrix_is_of_real_tokens_only():
    model = bert()
    found = gram_matrices(model, rows_of(TEXTS))
    states = [alone(model, text, output_hidden_states=True).hidden_states for text in TEXTS]
    for name, rows in [
        ("bert.encoder.layer.0.attention.self.key", [each[0][0] for each in states]),
        ("bert.pooler.dense", [each[-1][:, 0] for each in states]),
    ]:
        x = torch.cat(rows).detach().numpy()
        assert found[name].numpy() == pytest.approx(x.T @ x / len(x), abs=1e-5)


@torch.no_grad()
def slope(function, tensor, index, step=1e-5):
    tensor[index] += step
    above = function()
    tensor[index] -= 2 * step
    below = function()
    tensor[index] += step
    return float(above - below) / (2 * step)


@pytest.mark.parametrize(
    ("name", "index"),
    [("bert.embeddings.word_embeddings.weight", (5, 3)), ("bert.pooler.dense.weight", (1, 2))],
)
def test_fisher_squares_each_examples_gradient(name, index):
    model, targets = bert().double(), [1, 0, 0, 1, 1, 0]
    slopes = [
        slope(
            lambda text=text, y=y: alone(model, text).logits.log_softmax(-1)[0, y],
            model.get_parameter(name),
            index,
        )
        for text, y in zip(TEXTS, targets, strict=True)
    ]
    rows = rows_of(TEXTS, [LABELS[y] for y in targets])
    found = fisher_information(model, rows, True, torch.Generator())
    assert float(found[name][index]) == pytest.approx(np.square(slopes).mean(), rel=1e-5)


def test_true_fisher_draws_its_targets_from_the_model():
    model = bert()
    model.classifier.weight.data.zero_()
    model.classifier.bias.data = torch.tensor([0.8, 0.2]).log()
    found = fisher_information(model, rows_of(["good"]) * 150, False, torch.manual_seed(0))
    # p(1 − p), where always the likelier class gives 0.04, and a fair coin 0.34.
    assert float(found["classifier.bias"][0]) == pytest.approx(0.16, abs=0.05)


def test_a_language_model_is_scored_on_the_target_or_else_on_the_input():
    model, reader = gpt2(), tokenizer()
    encode = for_language_model(LanguageModel(model, reader))
    rows = [encode("film", "good bad"), encode("bad", None)]
    assert len(list(batches(model, rows))) == 1
    reply = model(torch.tensor([[2, 7, 3, 5]])).logits[0].log_softmax(-1)[[2, 3], [5, 6]]
    whole = model(torch.tensor([[2, 6]])).logits[0].log_softmax(-1)[[0, 1], [6, 3]]
    assert score(model, [rows]) == pytest.approx(torch.cat([reply, whole]).mean().item(), abs=1e-5)


@pytest.mark.parametrize("layer_wise", [True, False])
def test_adamerging_follows_the_slope_of_entropy(layer_wise):
    base = bert().double()
    names = ["bert.pooler.dense.weight", "bert.embeddings.word_embeddings.weight"]
    vectors = task_vectors(base, [nudged(base, 1), nudged(base, 2)], names)
    point = torch.full((2 if layer_wise else 1, 2), 0.3, dtype=torch.float64)

    def merged():
        model = copy.deepcopy(base)
        for name, (a, b) in zip(names, point.expand(2, 2), strict=True):
            model.get_parameter(name).data += a * vectors[name][0] + b * vectors[name][1]
        return model

    def entropy():
        model = merged()
        each = [torch.special.entr(alone(model, t).logits.softmax(-1)).sum() for t in TEXTS]
        return sum(each[:2]) / 2 + sum(each[2:]) / 4

    slopes = np.reshape([slope(entropy, point, i) for i in np.ndindex(point.shape)], point.shape)
    answers = [LABELS[alone(merged(), text).logits.argmax()] for text in TEXTS]
    rows = rows_of(TEXTS, answers)
    one_step = Tuning([rows[:2], rows[2:]], [rows], steps=1, learning_rate=1e-3, seed=0)
    found, kept = adamerge(merged(), vectors, 0.3, layer_wise, one_step)
    assert kept.step == 1
    assert found.grad.numpy() == pytest.approx(slopes, abs=1e-6)
    assert found.numpy() == pytest.approx(0.3 - 1e-3 * np.sign(slopes), abs=1e-6)  # Adam's first


def test_tuning_that_collapses_onto_one_class_is_undone():
    model = bert()
    margins = torch.cat([alone(model, text).logits.data.diff()[0] for text in TEXTS])
    model.classifier.bias.data[1] -= margins.sort().values[:2].mean()  # one text is negative
    rows = rows_of(TEXTS, [LABELS[alone(model, text).logits.argmax()] for text in TEXTS])
    vectors = {"classifier.bias": torch.tensor([[0.0, 1]])}
    found, kept = adamerge(model, vectors, 0.0, False, Tuning([rows], [rows], 10, 1.0, 0))
    assert (found.tolist(), kept.step, score(model, [rows])) == ([[0]], 0, 1)


def test_each_input_gets_the_mlp_that_its_router_mixes():
    base = bert()
    names = mlp_parameters(base)
    assert len(names) == 4
    vectors = task_vectors(base, [nudged(base, 1), nudged(base, 2)], names)
    routed = copy.deepcopy(base)
    (router,) = add_routers(routed, vectors)
    for parameter in router.parameters():
        parameter.data.normal_(std=0.5)
    w1, b1, w2, b2 = (parameter.detach().numpy() for parameter in router.parameters())
    texts, read = TEXTS * 2, []
    together = routed(**tokenizer()(texts, padding=True, return_tensors="pt")).logits
    base.bert.encoder.layer[0].attention.output.register_forward_hook(
        lambda _, __, states: read.append(states[0].detach().numpy())
    )
    for text, logits in zip(texts, together, strict=True):
        unrouted = alone(base, text).logits[0].tolist()
        a, b = (np.maximum(read[-1] @ w1.T + b1, 0) @ w2.T + b2).mean(0)
        dense = copy.deepcopy(base)
        for name in names:
            dense.get_parameter(name).data += a * vectors[name][0] + b * vectors[name][1]
        assert logits.tolist() == pytest.approx(alone(dense, text).logits[0].tolist(), abs=1e-4)
        assert logits.tolist() != pytest.approx(unrouted, abs=1e-4)


class Family:
    """A base and two fine-tunes, saved, with a file of examples for each fine-tune."""

    def __init__(self, folder, base, reader, inputs, targets):
        self.folder, self.inputs = folder, inputs
        self.base, self.models = base, [nudged(base, 1), nudged(base, 2)]
        for name, model in zip(["base", "a", "b"], [base, *self.models], strict=True):
            model.save_pretrained(folder / name)
            reader.save_pretrained(folder / name)
        rows = [{"input": x, "target": y} for x, y in zip(inputs, targets, strict=True)]
        write_lines(folder / "a.jsonl", rows[::2])
        write_lines(folder / "b.jsonl", rows[1::2])

    def recipe(self, method, parameters=None, base="base", examples=("a.jsonl", "b.jsonl")):
        models = [{"model": m, "examples": str(e)} for m, e in zip("ab", examples, strict=True)]
        recipe = {"merge_method": method, "models": models, "parameters": parameters}
        (self.folder / "recipe.yaml").write_text(json.dumps(recipe | {"base_model": base}))
        return self.folder / "recipe.yaml"


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    inputs = [" ".join(words) for n in (1, 2, 3) for words in product(WORDS[5:], repeat=n)]
    teacher = nudged(bert(), 1)
    margins = np.array([alone(teacher, text).logits.diff().item() for text in inputs])
    targets = [LABELS[int(margin > np.median(margins))] for margin in margins]
    base = bert()
    base.classifier.bias.data[1] -= np.median(margins)
    return Family(tmp_path_factory.mktemp("texts"), base, tokenizer(), inputs, targets)


@pytest.fixture(scope="module")
def writers(tmp_path_factory):
    targets = ["good", "bad film", None, None, "film", "good"]
    return Family(tmp_path_factory.mktemp("writers"), gpt2(), tokenizer(), TEXTS, targets)


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    torch.manual_seed(0)
    config = transformers.ViTConfig(**TINY, image_size=8, patch_size=4, id2label=NAMES)
    return Family(
        tmp_path_factory.mktemp("images"),
        transformers.ViTForImageClassification(config).eval(),
        transformers.ViTImageProcessorPil(size={"height": 8, "width": 8}),
        [data_url(Image.new("RGB", (9, 9), c)) for c in ("red", "blue", "black", "white")],
        [None] * 4,
    )


@pytest.fixture
def merge(foe, tmp_path):
    """Gives the result as plain transformers loads it, its note, and what was printed."""

    def run(family, *arguments, **settings):
        ran = foe("merge", family.recipe(*arguments, **settings), "-o", tmp_path / "model")
        assert ran.status == 0, ran.stderr
        model = type(family.base).from_pretrained(tmp_path / "model")
        return model, json.loads((tmp_path / "model/merge.json").read_text()), ran.stderr

    return run


def weights_of(name, *models):
    return [model.get_parameter(name).detach().double().numpy() for model in models]


@pytest.mark.parametrize(
    ("method", "parameters"), [("regmean", {"off_diagonal": 1}), ("mats", {"iterations": 100})]
)
def test_gpt2s_layers_are_solved_in_their_own_layout(merge, writers, method, parameters):
    merged, *_ = merge(writers, method, parameters, base=None)
    name, inputs, outputs = "transformer.h.0.attn.c_proj", [], []
    texts = [["good", "good film good good", "bad good"], ["bad film", "film bad bad", "film"]]
    replies = [[[5], [], [7]], [[6, 7], [], [5]]]
    for model, own, own_replies in zip(writers.models, texts, replies, strict=True):
        read, layer = [], model.get_submodule(name)
        with layer.register_forward_pre_hook(lambda _, x, read=read: read.append(x[0][0].data)):
            for text, reply in zip(own, own_replies, strict=True):
                model(torch.tensor([(tokenizer()(text).input_ids + reply)[:-1]]))
        x = torch.cat(read).double().numpy()
        inputs.append(x / np.sqrt(len(x)))
        outputs.append(inputs[-1] @ layer.weight.detach().numpy())
    best = np.linalg.lstsq(np.vstack(inputs), np.vstack(outputs))[0]
    assert weights_of(f"{name}.weight", merged)[0] == pytest.approx(best, abs=5e-3)
    for averaged in (f"{name}.bias", "transformer.wte.weight"):
        found, a, b = weights_of(averaged, merged, *writers.models)
        assert found == pytest.approx((a + b) / 2, abs=1e-6)
    assert merged.lm_head.weight is merged.transformer.wte.weight


@pytest.mark.parametrize("normalize", [False, True])
def test_fisher_weighs_each_entry_by_its_models_information(merge, texts, normalize):
    merged, *_ = merge(texts, "fisher", {"empirical": True, "normalize": normalize})
    name, shares = "bert.embeddings.position_embeddings.weight", []
    for model, file in zip(texts.models, ["a.jsonl", "b.jsonl"], strict=True):
        rows, squares = list(map(json.loads, (texts.folder / file).read_text().splitlines())), []
        for row in rows:
            loss = alone(
                model, row["input"], labels=torch.tensor([LABELS.index(row["target"])])
            ).loss
            squares.append([g.numpy() ** 2 for g in torch.autograd.grad(loss, model.parameters())])
        means = [np.mean(each, 0) for each in zip(*squares, strict=True)]
        norm = np.sqrt(sum(np.square(each).sum() for each in means)) + 1e-6 if normalize else 1
        shares.append((means[1] + 1e-6) / norm)
    found, *given = weights_of(name, merged, *texts.models)
    assert found == pytest.approx(np.average(given, 0, shares), abs=1e-4)


def test_a_soup_is_of_the_model_that_is_always_right(merge, texts):
    merged, note, _ = merge(texts, "greedy_soup", base=None)
    assert note["soup"] == ["a"]
    assert torch.equal(merged.classifier.weight, texts.models[0].classifier.weight)


@pytest.mark.parametrize("family", ["images", "writers"])
@pytest.mark.parametrize("method", ["fisher", "regmean", "adamerging"])
def test_images_and_language_models_merge_the_same_each_time(merge, request, family, method):
    family = request.getfixturevalue(family)
    parameters = {"steps": 2, "learning_rate": 0.01} if method == "adamerging" else None
    first, again = (merge(family, method, parameters)[0].state_dict() for _ in range(2))
    torch.testing.assert_close(first, again, rtol=0, atol=0)
    name = next(name for name in first if name.endswith(("fc1.weight", "c_fc.weight")))
    a, b = weights_of(name, *family.models)
    assert first[name].numpy() != pytest.approx((a + b) / 2, abs=1e-3)


def test_adamerging_writes_a_point_among_the_task_vectors(merge, texts):
    merged, note, _ = merge(texts, "adamerging", {"steps": 1, "lambda": 0.5, "held_out": 2})
    assert note["kept"]["step"] == 1
    found, base, a, b = weights_of("bert.pooler.dense.weight", merged, texts.base, *texts.models)
    vectors = np.stack([a - base, b - base]).reshape(2, -1).T
    coefficients = np.linalg.lstsq(vectors, (found - base).flatten())[0]
    assert abs(coefficients - 0.5) == pytest.approx([1e-3, 1e-3], abs=1e-5)


@pytest.mark.parametrize("family", ["texts", "images"])
def test_a_routed_merge_is_served_and_is_task_arithmetic_elsewhere(
    merge, request, tmp_path, family, monkeypatch
):
    family, tuned = request.getfixturevalue(family), []
    monkeypatch.setattr(tuning, "tune", lambda *given: tuned.append(given[0]) or tune(*given))
    plain, *_ = merge(family, "wemoe", {"steps": 3, "learning_rate": 0.01})
    for name, _ in plain.named_parameters():
        found, base, a, b = weights_of(name, plain, family.base, *family.models)
        assert found == pytest.approx(base + 0.3 * (a + b - 2 * base), abs=1e-5)
    assert len({file.stat().st_mode for file in (tmp_path / "model").iterdir()}) == 1
    with pytest.raises(SetupError, match="no one set of weights"):
        open_checkpoint("routed", tmp_path / "model")

    inputs = family.inputs[::-1][::3]
    encoder = load_classifier(str(tmp_path / "model"), torch.device("cpu"), "float32", None).encoder

    def answers(model):
        return [model(**encoder.batch([x])[0]).logits.softmax(-1)[0, 1].item() for x in inputs]

    served = [output.probs["positive"] for output in asyncio.run(start(tmp_path, "").ask(inputs))]
    assert served == pytest.approx(answers(tuned[0]), abs=1e-5)
    assert served != pytest.approx(answers(plain), abs=1e-5)
    with pytest.raises(InputError, match="int8` needs fixed weights"):
        start(tmp_path, "precision: int8")
    (tmp_path / "model/routers.safetensors").unlink()
    with pytest.raises(InputError, match=r"routers\.safetensors"):
        start(tmp_path, "")


@pytest.mark.parametrize("base", ["base", None])
def test_auto_writes_the_best_of_its_sweep(merge, texts, monkeypatch, base):
    splits, of = [], MergeData.of
    monkeypatch.setattr(MergeData, "of", lambda *given: splits.append(of(*given)) or splits[-1])
    merged, note, printed = merge(texts, "auto", base=base, examples=["a.jsonl", "a.jsonl"])
    (data,) = splits
    (fitting,), (held_out,) = data.fitting, data.held_out
    assert len({tuple(row.tensors["input_ids"].tolist()) for row in [*fitting, *held_out]}) == 20
    assert (len(fitting), note["held_out"]) == (10, 10)
    scores = [each["score"] for each in note["sweep"]]
    assert min(scores) < max(scores) == note["chosen"]["score"] == score(merged, [held_out])
    tried = {each["merge_method"] for each in note["sweep"]}
    with_base = {"task_arithmetic", "ties", "dare_linear", "adamerging"}
    assert tried | set(note["skipped"]) == with_base | {
        *("linear", "slerp", "greedy_soup", "fisher", "regmean", "mats")
    }
    assert set(note["skipped"]) == (set() if base else with_base)
    assert ("no `base_model`" in printed) == (not base)
    assert "off_diagonal: 0.95" in printed


@pytest.mark.parametrize(
    ("family", "method", "parameters", "rows", "words"),
    [
        ("writers", "wemoe", None, ["good", "bad"], "is for classifiers"),
        ("texts", "fisher", {"empirical": True}, ["good"], "needs a `target`"),
        ("texts", "adamerging", None, ["good", "good"], "too few different examples"),
        ("texts", "regmean", None, [[1.0]], "needs text"),
        ("images", "regmean", None, ["good"], "cannot use the example 'good'"),
    ],
)
def test_what_cannot_work_is_refused(
    foe, request, tmp_path, family, method, parameters, rows, words
):
    file = write_lines(tmp_path / "rows.jsonl", [{"input": row} for row in rows])
    recipe = request.getfixturevalue(family).recipe(method, parameters, examples=[file, file])
    ran = foe("merge", recipe, "-o", tmp_path / "model")
    assert (ran.status, words in ran.stderr) == (2, True), ran.stderr
    assert list(tmp_path.iterdir()) == [file]


def test_examples_are_refused_for_a_model_that_predicts_nothing(foe, tmp_path):
    family = Family(tmp_path, bert().bert, tokenizer(), TEXTS, [None] * 6)
    ran = foe("merge", family.recipe("regmean"), "-o", tmp_path / "model")
    assert (ran.status, "(BertModel) is neither" in ran.stderr) == (2, True)
