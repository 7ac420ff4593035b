"""Mistakes that matter more."""

import random

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, precision_score, recall_score

import foe_service
from foe_service import InputError
from foe_service.config.loader import config_of
from tests.support import taggers

pytestmark = pytest.mark.slow

EXPERTS = {"cheap": {"cost": {"per_call": 1}}, "dear": {"cost": {"per_call": 10}}}
CONFIG = {"task": "classify", "labels": ["fine", "fraud"], "experts": EXPERTS}


def payments(count, seed):
    """One in ten is fraud. `cheap` gives the true chance of that, and `dear` is seldom wrong."""
    rng, rows = random.Random(seed), []
    for number in range(count):
        risk = rng.choice([0.002] * 5 + [0.1] * 4 + [0.6])
        is_fraud = rng.random() < risk
        outputs = {"cheap": {"probs": {"fine": 1 - risk, "fraud": risk}}}
        outputs["dear"] = {"label": CONFIG["labels"][is_fraud ^ (rng.random() < 0.02)]}
        rows.append({"id": number, "target": CONFIG["labels"][is_fraud], "outputs": outputs})
    return rows


NEW = payments(1500, seed=1)
TRUTH = np.array([row["target"] for row in NEW])


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    def train(weights):
        folder = tmp_path_factory.mktemp("weights")
        config = CONFIG | {"class_weights": weights}
        return foe_service.train(payments(1500, seed=0), folder, config, fuser="gate"), folder

    return {"plain": train(None), "heavy": train({"fraud": 20}), "balanced": train("balanced")}


def test_a_heavy_class_is_said_more_readily_and_probs_stay_true(trained):
    model, _ = trained["heavy"]
    doubtful = next(row for row in NEW if row["outputs"]["cheap"]["probs"]["fraud"] == 0.1)
    (prediction,) = model.predict_records([doubtful], max_cost=1)
    assert (prediction.output, prediction.confidence) == ("fraud", prediction.probs["fraud"])
    assert prediction.probs["fraud"] == pytest.approx(0.1, abs=0.05)


def test_a_heavy_class_gets_more_of_the_calls(tmp_path):
    """`cheap` confuses a with b, and c with d, equally often. Only a is heavy."""
    rng, twin = random.Random(0), dict(zip("abcd", "badc", strict=True))
    rows = [
        {
            "id": n,
            "target": t,
            "outputs": {
                "cheap": {"label": twin[t] if rng.random() < 0.2 else t},
                "dear": {"label": t},
            },
        }
        for n, t in enumerate(rng.choices("abcd", k=2000))
    ]
    config = CONFIG | {"labels": list("abcd"), "class_weights": {"a": 20}}
    model = foe_service.train(rows[:1200], tmp_path, config, fuser="gate")
    predictions = list(model.predict_records(rows[1200:], budget=5))
    calls = {label: [] for label in "abcd"}
    for row, prediction in zip(rows[1200:], predictions, strict=True):
        calls[row["target"]].append(len(prediction.queried))
    assert np.mean(calls["a"]) > np.mean(calls["c"] + calls["d"]) + 0.2
    assert model.evaluate(rows[1200:], budget=5).classes["a"].recall > 0.97


@pytest.mark.parametrize("name", ["heavy", "balanced"])
def test_eval_names_the_measure_and_gives_its_exact_value(trained, name):
    model, folder = trained[name]
    said = np.array([p.output for p in model.predict_records(NEW, budget=3)])
    evaluation = model.evaluate(NEW, budget=3)
    weighted = np.average(said == TRUTH, weights=np.where(TRUTH == "fraud", 20, 1))
    expected = weighted if name == "heavy" else balanced_accuracy_score(TRUTH, said)
    assert evaluation.policy.quality == pytest.approx(expected)
    fraud = evaluation.to_json()["classes"]["fraud"]
    assert fraud["recall"] == recall_score(TRUTH, said, pos_label="fraud")
    assert fraud["precision"] == precision_score(TRUTH, said, pos_label="fraud")
    assert (
        fraud["recall"] > trained["plain"][0].evaluate(NEW, budget=3).classes["fraud"].recall + 0.1
    )
    for text in evaluation.table(), (folder / "report.html").read_text():
        assert f"{'weighted' if name == 'heavy' else name} accuracy" in text
        assert "recall" in text.lower()


def test_tolerance_is_in_the_weighted_measure_and_min_accuracy_is_not(trained):
    model, _ = trained["heavy"]
    within = model.evaluate(NEW, tolerance=0.2)
    assert within.policy.quality > within.all.quality - 0.2
    assert within.policy.cost < within.all.cost
    sure = [
        (p.output, t)
        for p, t in zip(model.predict_records(NEW, min_accuracy=0.9), TRUTH, strict=True)
    ]
    assert np.mean([said == truth for said, truth in sure if said]) > 0.9


def test_a_heavy_label_among_several_is_missed_less(tmp_path):
    rows = [taggers.record(number) for number in range(700)]
    label, scores = taggers.LABELS[-1], []
    for weights in None, {label: 20}:
        config = {"task": "multilabel", "labels": taggers.LABELS, "class_weights": weights}
        config["experts"] = {name: {} for name in rows[0]["outputs"]}
        model = foe_service.train(rows[:400], tmp_path, config, fuser="parts")
        scores.append(model.evaluate(rows[400:], all=True).classes[label])
    plain, heavy = scores
    assert (heavy.recall > plain.recall, heavy.precision < plain.precision) == (True, True)


@pytest.mark.parametrize(
    ("settings", "error"),
    [
        ({"class_weights": {"frod": 2}}, "'frod' is not in `labels`"),
        *(({"class_weights": {"fraud": w}}, "positive number") for w in (0, -1, "x", float("nan"))),
        ({"class_weights": "auto"}, "should be `balanced`"),
        ({"class_weights": "balanced", "task": "choose"}, "for the tasks `classify` and"),
    ],
)
def test_wrong_weights_are_refused(settings, error):
    with pytest.raises(InputError, match=error):
        config_of(CONFIG | settings)


def test_a_bundle_is_not_served_under_other_weights(trained):
    with pytest.raises(InputError, match="`class_weights` is None, and the bundle was trained"):
        foe_service.load(trained["heavy"][1], CONFIG)


@pytest.mark.parametrize("fuser", ["single", "vote"])
def test_a_simple_fuser_does_not_give_a_rare_heavy_class_to_every_row(fuser, tmp_path):
    rng, labels, rows = random.Random(0), ["fine", "fraud"], []
    for target in rng.choices(labels, [95, 5], k=600):
        said = labels[(target == "fraud") ^ (rng.random() < 0.15)]
        rows.append({"target": target, "outputs": {"cheap": {"label": said}}})
    config = CONFIG | {"experts": {"cheap": {}}, "class_weights": {"fraud": 10}}
    model = foe_service.train(rows, tmp_path, config, fuser=fuser, planner="knn")
    said = model.predict_records([{"outputs": {"cheap": {"label": label}}} for label in labels])
    assert [prediction.output for prediction in said] == labels
