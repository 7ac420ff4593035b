"""Multi-label, regression, pair and zero-shot models, compared with transformers' pipelines."""

import asyncio
import json

import pytest
import transformers

from foe_service.config.loader import load_config
from foe_service.core.errors import InputError
from foe_service.core.inputs import check_input, checked_inputs
from foe_service.pool.pool import start_pool
from tests.experts.local.classifiers.test_classifier import tokenizer, trained_looking

TEXTS = ["good film good", "bad", "film bad bad good film"]
PAIRS = [
    {"text": "good film", "text_pair": "bad"},
    {"text_pair": "good film", "text": "bad"},
    {"text": "film"},
    {"text": "film " * 20, "text_pair": "bad good " * 10},
]
TAGS = ["good", "bad", "film"]
NLI = ["contradiction", "neutral", "ENTAILMENT"]
MULTI = "multi_label_classification"
ZERO_SHOT = {"hypothesis_template": "film {}"}


class Folder:
    def __init__(self, path):
        self.path = path

    def save(self, names, family="Bert", **settings):
        ids = {"id2label": dict(enumerate(names)), "label2id": {n: i for i, n in enumerate(names)}}
        self.model = trained_looking(family, **ids, initializer_range=0.5, **settings)
        self.tokenizer = tokenizer(model_max_length=16)
        if family != "Bert":
            self.tokenizer.model_input_names = ["input_ids", "attention_mask"]
        self.model.save_pretrained(self.path / "model")
        self.tokenizer.save_pretrained(self.path / "model")

    def write_config(self, task="classify", labels=TAGS, **settings):
        experts = {"tiny": {"kind": "transformers", "model": "./model", **settings}}
        config = {"task": task, "experts": experts} | ({"labels": labels} if labels else {})
        (path := self.path / "foe.yaml").write_text(json.dumps(config))
        return path

    def ask(self, inputs, **settings):
        expert = start_pool(load_config(self.write_config(**settings)), ["tiny"])["tiny"]
        return asyncio.run(expert.ask(inputs))

    def tag(self, inputs, **settings):
        return self.ask(inputs, task="multilabel", **settings)

    def scores(self, inputs, **settings):
        run = transformers.pipeline("text-classification", self.model, tokenizer=self.tokenizer)
        rows = [run([item], top_k=None, truncation=True, **settings)[0] for item in inputs]
        return [{each["label"]: each["score"] for each in row} for row in rows]

    def entailed(self, inputs, labels=TAGS, **settings):
        run = transformers.pipeline(
            "zero-shot-classification", self.model, tokenizer=self.tokenizer
        )
        rows = run(inputs, labels, **ZERO_SHOT, **settings)
        return [dict(zip(row["labels"], row["scores"], strict=True)) for row in rows]


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path)


def assert_probs(outputs, expected, within=1e-4):
    assert [o.probs for o in outputs] == [pytest.approx(row, abs=within) for row in expected]


def test_a_multi_label_model_gives_sigmoids(folder, caplog):
    folder.save(TAGS, problem_type=MULTI)
    expected = folder.scores(TEXTS)
    assert_probs(outputs := folder.tag(TEXTS), expected)
    assert [o.labels for o in outputs] == [[t for t in TAGS if p[t] >= 0.5] for p in expected]
    assert "multi-label" not in caplog.text
    assert_probs(folder.ask(TEXTS), expected)
    assert "is a multi-label model" in caplog.text
    joined = folder.ask(TEXTS, labels=["good", "bad"], label_map={"film": "bad"})
    assert_probs(joined, [{"good": p["good"], "bad": max(p["bad"], p["film"])} for p in expected])


def test_a_model_that_does_not_say_it_is_multi_label_is_warned_of(folder, caplog):
    folder.save(TAGS)
    assert_probs(folder.tag(TEXTS), folder.scores(TEXTS))
    assert "is read with a softmax" in caplog.text


def test_a_text_that_no_tag_fits_is_still_an_output(folder):
    folder.save(TAGS, problem_type=MULTI)
    folder.model.classifier.bias.data -= 40
    folder.model.save_pretrained(folder.path / "model")
    (output,) = folder.ask(["good"])
    assert output.probs == pytest.approx(folder.scores(["good"])[0], rel=1e-3, abs=0)


@pytest.mark.parametrize(
    ("problem", "function"), [("regression", None), (MULTI, None), (None, "none")]
)
def test_a_regression_head_gives_its_number(folder, problem, function):
    folder.save(["stars"], problem_type=problem)
    expected = [row["stars"] for row in folder.scores(TEXTS, function_to_apply=function)]
    outputs = folder.ask(TEXTS, task="regress", labels=None)
    assert [output.value for output in outputs] == pytest.approx(expected, abs=1e-4)


def test_one_logit_decides_between_two_labels(folder):
    folder.save(["LABEL_0"])
    outputs = folder.ask(TEXTS, labels=["bad", "good"], label_map={"LABEL_0": "good"})
    chances = [row["LABEL_0"] for row in folder.scores(TEXTS)]
    assert_probs(outputs, [{"good": p, "bad": 1 - p} for p in chances])


@pytest.mark.parametrize(
    ("family", "precision", "within"),
    [
        ("Bert", "float32", 1e-4),
        ("DistilBert", "float32", 1e-4),
        ("Bert", "bfloat16", 0.03),
        pytest.param("Bert", "int8", 0.03, marks=pytest.mark.slow),
    ],
)
def test_pairs_on_each_fast_path_and_beside_single_texts(folder, family, precision, within):
    folder.save(TAGS, family)
    inputs = [pair if len(pair) == 2 else pair["text"] for pair in PAIRS]
    outputs = folder.ask(inputs, precision=precision)
    assert_probs(outputs, folder.scores(PAIRS), within)
    assert [output.input_truncated for output in outputs] == [None, None, None, True]


def test_a_list_of_two_texts_is_a_pair(folder, foe):
    folder.save(TAGS)
    (rows := folder.path / "rows.jsonl").write_text('{"input": ["good film", "bad"]}')
    out = folder.path / "records.jsonl"
    assert foe("collect", rows, "-c", folder.write_config(), "-o", out).status == 0
    probs = json.loads(out.read_text())["outputs"]["tiny"]["probs"]
    assert probs == pytest.approx(folder.scores(PAIRS[:1])[0], abs=1e-4)
    assert checked_inputs([("good film", "bad")]) == PAIRS[:1]
    with pytest.raises(InputError, match="should be a pair, and this one has 3"):
        check_input(TEXTS)


BART = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "eos_token_id": 3, "init_std": 0.5}
BART |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
BART |= {f"{side}_ffn_dim": 8 for side in ("encoder", "decoder")}


@pytest.mark.parametrize(
    ("family", "classes", "config", "settings"),
    [
        ("Bert", NLI, {}, {}),
        ("Bert", ["entailment", "not_entailment"], {}, {"max_batch_tokens": 20}),
        ("Bart", NLI, BART, {}),
        ("Llama", NLI, {"pad_token_id": None}, {}),  # which cannot be padded
    ],
)
def test_zero_shot(folder, family, classes, config, settings):
    folder.save(classes, family, **config)
    texts = [*TEXTS, "good bad " * 20]
    *outputs, numbers = folder.ask([*texts, [1.0]], **ZERO_SHOT, **settings)
    assert_probs(outputs, folder.entailed(texts))
    assert [output.input_truncated for output in outputs] == [None, None, None, True]
    assert "needs text" in str(numbers)
    tags = folder.tag(texts, **ZERO_SHOT, **settings)
    assert_probs(tags, folder.entailed(texts, multi_label=True))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "config"), [("Bert", {}), ("Bart", BART)])
def test_zero_shot_words_its_labels_by_the_label_map_also_in_int8(folder, family, config):
    folder.save(NLI, family, **config)
    settings = {"labels": ["yes", "bad"], "label_map": {"good good film": "yes"}} | ZERO_SHOT
    rows = folder.entailed(TEXTS, ["good good film", "bad"])
    expected = [{"yes": row["good good film"], "bad": row["bad"]} for row in rows]
    assert_probs(folder.ask(TEXTS, **settings), expected)
    assert_probs(folder.ask(TEXTS, **settings, precision="int8"), expected, 0.03)


@pytest.mark.parametrize(
    ("classes", "problem", "settings", "message"),
    [
        (TAGS, None, {"task": "regress", "labels": None}, "needs one score, and .* gives 3"),
        (TAGS, "regression", {}, "is a regression model"),
        (["good"], None, {}, "exactly two `labels`"),
        (NLI, None, {}, "set `hypothesis_template`"),
        (TAGS, None, ZERO_SHOT, "needs an NLI model"),
        (NLI, None, {"hypothesis_template": "film"}, "where the label goes"),
        (NLI, None, ZERO_SHOT | {"task": "choose", "labels": None}, "needs named labels"),
        (NLI, None, ZERO_SHOT | {"max_input_tokens": 5}, "leaves no room"),
    ],
)
def test_a_head_that_does_not_fit_stops_the_start(folder, classes, problem, settings, message):
    folder.save(classes, problem_type=problem)
    with pytest.raises(InputError, match=message):
        folder.ask([], **settings)
