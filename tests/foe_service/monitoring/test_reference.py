"""Learning with no labels, by agreement with the reference."""

import json
import random

import pytest

import foe_service
from tests.support import crowd
from tests.support.gateways import ask, gateway, rows_in

pytestmark = pytest.mark.slow


def unlabelled(count, start=0):
    return [row | {"target": None} for row in crowd.records(count, start)]


@pytest.fixture(scope="module")
def trained(project, tmp_path_factory):
    folder = tmp_path_factory.mktemp("agreeing")
    foe_service.train(unlabelled(1200), folder, project.config, reference="dear", fuser="agreement")
    return folder


def test_agreement_is_never_called_accuracy_and_a_tolerance_certifies_it(trained):
    model, fresh = foe_service.load(trained), unlabelled(800, 5000)
    loose = model.evaluate(fresh, tolerance=0.15)
    assert (loose.metric, loose.experts["dear"].quality) == ("agreement", 1)
    assert loose.policy.quality >= 0.85
    assert loose.policy.cost < 0.9 * crowd.PRICES["dear"]
    assert "reference (dear)" in loose.table()
    assert "accuracy" not in (trained / "report.html").read_text().replace("min_accuracy", "")
    (strict,) = model.predict_records(fresh[:1], tolerance=0.0001)
    assert strict.queried == ["dear"]
    assert strict.note.startswith("asking the reference: too few rows")
    assert model.evaluate(crowd.records(100, 5000)).metric == "accuracy"


def test_eval_fails_below_a_quality(trained, tmp_path, foe):
    rows = crowd.write_lines(tmp_path / "rows.jsonl", crowd.records(300, 5000))
    ran = [foe("eval", trained, rows, "--fail-below", least) for least in (0.7, 0.999, 95)]
    assert [each.status for each in ran] == [0, 1, 2]
    assert "default policy" in ran[1].stdout
    assert "below 0.999" in ran[1].stderr


def test_without_labels_or_a_reference_training_says_what_to_give(project, tmp_path):
    with pytest.raises(ValueError, match="name a `reference`"):
        foe_service.train(unlabelled(50), tmp_path, project.config)


def test_traffic_that_was_not_audited_can_be_completed_and_is_not_paid_for_again(
    configured, tmp_path, foe
):
    store, config, records = str(tmp_path / "foe.db"), configured(), tmp_path / "records.csv"
    with gateway(config=config, store=store) as client:
        client.post("/v1/predict/batch", json={"inputs": [f"ticket {n}" for n in range(80)]})
    quickly = "-c", config, "-o", tmp_path / "bundle", "--fuser", "vote", "--planner", "knn"
    assert "foe collect" in foe("train", store, *quickly).stderr
    assert "240 answers for 104 " in foe("collect", store, "-c", config, "-o", records).stderr
    assert "on 80 rows" in foe("train", records, *quickly).stderr


def test_an_export_trains_as_its_store_does(configured, project, store, tmp_path, foe):
    config, records = configured(), tmp_path / "records.jsonl.gz"
    with gateway(bundle=project.bundle, config=config, store=store, audit=0.4) as client:
        body = {"inputs": [f"ticket {n}" for n in range(200)], "budget": 1}
        client.post("/v1/predict/batch", json=body)
    assert "Wrote 200 records" in foe("export", store, "-o", records).stderr
    ran = [foe("eval", project.bundle, rows, "-c", config, "--json") for rows in (store, records)]
    assert ran[0].stdout == ran[1].stdout
    assert json.loads(ran[0].stdout)["rows"] == sum(row["audited"] for row in rows_in(store))
    assert "were not audited" in ran[1].stderr


WRITERS = """
import json
cases = []
def big(inputs):
    return [{"text": f"The answer to {item} is a long one"} for item in inputs]
def small(inputs):
    said = "The answer to {} is a long one", "It is long, the answer to {}", "No idea about {}"
    return [{"text": said[int(item) % 3].format(item)} for item in inputs]
def judge(inputs):
    cases.extend(map(json.loads, inputs))
    return [{"value": "long" in json.loads(case)["answer"] and 1 or 0} for case in inputs]
"""


@pytest.mark.parametrize("way", ["collect", "audit"])
def test_the_judge_says_whether_texts_that_differ_agree(tmp_path, way):
    (tmp_path / f"writers_{way}.py").write_text(WRITERS)
    experts = {
        n: {"kind": "python", "call": f"writers_{way}:{n}"} for n in ("big", "small", "judge")
    }
    settings = {"task": "generate", "reference": "big", "judge": experts.pop("judge")}
    (config := tmp_path / "foe.yaml").write_text(json.dumps(settings | {"experts": experts}))
    if way == "collect":
        foe_service.collect(
            [{"input": str(n)} for n in range(60)], rows := tmp_path / "r.csv", config
        )
    else:
        with gateway(config=config, store=(rows := str(tmp_path / "foe.db")), audit=1) as client:
            assert all(ask(client, str(n)).json()["chosen"] == "big" for n in range(60))
    cases = __import__(f"writers_{way}").cases
    assert (len(cases), all("long one" in case["reference"] for case in cases)) == (40, True)
    model = foe_service.train(rows, tmp_path / "bundle", config, fuser="single", planner="knn")
    evaluation = model.evaluate(rows)
    assert (evaluation.metric, evaluation.experts["small"].quality) == ("agreement", 2 / 3)


def test_a_number_is_compared_with_the_references(tmp_path):
    rng = random.Random(0)
    values = [(rng.gauss(500, 100), rng.gauss(0, 10)) for _ in range(100)]
    rows = [{"outputs": {"big": {"value": v}, "small": {"value": v + e}}} for v, e in values]
    config = {"task": "regress", "reference": "big", "experts": {"big": {}, "small": {}}}
    evaluation = foe_service.train(rows, tmp_path, config, fuser="single").cross_validate()
    assert evaluation.metric == "RMSE from the reference"
    assert evaluation.experts["small"].measures["rmse"] == pytest.approx(10, rel=0.25)


def test_a_label_overrules_the_reference_but_a_score_changes_no_measure(trained):
    def row(**feedback):
        outputs = {name: {"label": "red" if name == "dear" else "blue"} for name in crowd.PRICES}
        return {"outputs": outputs, **feedback}

    scored = [{"answer": "blue", "feedback_score": 1}, {"answer": "red", "feedback_score": 0}]
    rows = [row(**more) for more in [{"target": "blue"}, *scored, {"degraded": ["dear"]}, {}]]
    evaluation = foe_service.load(trained).evaluate(rows)
    assert (evaluation.rows, evaluation.experts["dear"].quality) == (4, 0.75)
