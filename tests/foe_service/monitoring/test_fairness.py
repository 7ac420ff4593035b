"""Only rows and labels that were taken whatever the answer measure, certify or decide."""

import pytest

import foe_service
from foe_service.core.errors import InputError
from tests.support import crowd
from tests.support.gateways import gateway, rows_in, spend_in

pytestmark = pytest.mark.slow

QUICKLY = {"fuser": "agreement", "planner": "knn"}


def served(rows, **about):
    """The rows as `foe export` gives them, with no feedback."""
    stamp = {"served_at": "2026-12-01T00:00:00+00:00", "key": "a", "audited": True}
    return [row | {"target": None} | stamp | about for row in rows]


def corrected(rows, expert):
    """With the right answer wherever this expert's is wrong."""

    def target(row):
        truth, said = crowd.row(row["input"])[0], row["outputs"][expert]
        return (
            None
            if truth == (said.get("label") or max(said["probs"], key=said["probs"].get))
            else truth
        )

    return [row | {"target": target(row)} for row in rows]


def test_corrections_alone_neither_train_nor_measure(project, tmp_path):
    rows = corrected(served(crowd.records(300, 5000)), "cheap")
    with pytest.raises(InputError, match=r"no fair sample.*foe label"):
        foe_service.train(rows, tmp_path, project.config)
    with pytest.raises(InputError, match="no fair sample"):
        foe_service.load(project.bundle).evaluate(rows)


def test_corrections_teach_where_the_reference_errs_and_agreement_stays_what_it_was(tmp_path):
    def row(number):
        outputs = {"a": {"label": "yes"}, "b": {"label": "yes" if number % 5 else "no"}}
        outputs = outputs if number % 2 else {name: {"label": "no"} for name in outputs}
        return {"input": str(number), "outputs": outputs}

    rows = served(map(row, range(400)))
    for each in rows[5::10]:  # where the two differ, callers say that `b` is right
        each["target"] = "no"
    config = {"task": "classify", "labels": ["yes", "no"], "experts": {"a": {}, "b": {}}}
    config |= {"reference": "a", "read_input": False}
    model = foe_service.train(rows, tmp_path, config)
    assert next(model.predict_records([row(5)], all=True)).output == "no"
    evaluation = model.cross_validate()
    assert (evaluation.metric, evaluation.experts["a"].quality) == ("agreement", 1)
    assert evaluation.all.quality == pytest.approx(0.9, abs=0.03)


@pytest.mark.parametrize(("about", "count"), [({}, 200), ({"picked": "by the user"}, 50)])
def test_labels_on_every_request_or_on_a_random_share_are_fair(project, about, count):
    rows = served(crowd.records(220, 5000))
    for row in rows[:200][:: 200 // count]:
        row |= {"target": crowd.row(row["input"])[0]} | about
    evaluation = foe_service.load(project.bundle).evaluate(rows)
    assert (evaluation.metric, evaluation.rows) == ("accuracy", count)


def test_a_run_of_corrections_is_no_fair_sample(project):
    rows = served(crowd.records(200, 5000))
    for row in rows[100:130]:
        row["target"] = "red"
    evaluation = foe_service.load(project.bundle, reference="dear").evaluate(rows)
    assert (evaluation.metric, evaluation.rows) == ("agreement", 200)


def test_rows_picked_in_doubt_do_not_measure(project, tmp_path):
    rows = [row | {"picked": "in doubt"} for row in crowd.records(500, 5000)]
    with pytest.raises(InputError, match="only 0 labelled rows were picked at random"):
        foe_service.train(rows, tmp_path, project.config)
    assert foe_service.load(project.bundle).evaluate(rows + crowd.records(40)).rows == 40


def test_requests_that_were_not_audited_count_only_as_far_as_they_were_completed(project):
    def planned(row):
        is_hard = crowd.row(row["input"])[1] > 0.3
        return row if is_hard else row | {"outputs": {"cheap": row["outputs"]["cheap"]}}

    model = foe_service.load(project.bundle, reference="dear")
    rows = served(crowd.records(300, 5000), audited=False)
    with pytest.raises(InputError, match=r"not audited.*foe collect"):
        model.evaluate(list(map(planned, rows)))
    assert 100 <= model.evaluate(rows[:100] + list(map(planned, rows[100:]))).rows < 130


def test_a_keys_repeated_input_counts_once(project):
    rows = served(crowd.records(50, 5000))
    repeats = [rows[0] | {"id": f"again {number}"} for number in range(400)]
    other_key = rows[0] | {"id": "other", "key": "b"}
    model = foe_service.load(project.bundle, reference="dear")
    assert model.evaluate([*rows, *repeats, other_key]).rows == 51


def test_a_repeated_input_raises_no_alarm(configured, project, tmp_path):
    def answers(item):
        return [
            crowd.say(name, item)["label"] == crowd.row(item)[0]
            for name in ("cheap", "twin", "reds")
        ]

    item = next(i for i in map("ticket {}".format, range(999)) if answers(i) == [False, True, True])
    options = {"bundle": project.bundle, "config": configured(), "store": str(tmp_path / "foe.db")}
    with gateway(**options, audit=1) as client:
        client.post("/v1/predict/batch", json={"inputs": [item] * 300})
    with gateway(**options) as client:
        days = client.get("/v1/days").json()
    assert (days["alarms"], days["days"][0]["audited"]) == ([], 1)


def test_near_their_cap_audits_are_of_easy_and_hard_requests_alike(configured, project, tmp_path):
    store = str(tmp_path / "foe.db")
    options = {"bundle": project.bundle, "config": configured(), "audit_max_spend": 304}
    with gateway(**options, store=store, audit=1) as client:
        client.post("/v1/predict/batch", json={"inputs": [f"ticket {n}" for n in range(400)]})
    audited = [row["audited"] for row in rows_in(store)]
    assert audited == sorted(audited, reverse=True)
    assert 304 - 6.3 < spend_in(store).audits <= 304


def test_a_changed_expert_voids_the_certificates(configured, foe, tmp_path):
    rows = crowd.write_lines(tmp_path / "examples.jsonl", crowd.examples(700))
    config, records = configured(), tmp_path / "records.jsonl"
    foe_service.collect(rows, records, config)
    foe_service.train(records, tmp_path / "bundle", config, **QUICKLY)

    def predictions():
        model = foe_service.load(tmp_path / "bundle", config)
        return model.predict("ticket 1", tolerance=0.3), model.predict("ticket 1", min_accuracy=0.6)

    assert [each.note for each in predictions()] == [None, None]
    config.write_text(config.read_text().replace("crowd:twin", "crowd:twin\n    version: 2"))
    tolerant, careful = predictions()
    assert (len(tolerant.queried), careful.stop) == (4, "abstain")
    assert all("twin changed after training" in each.note for each in (tolerant, careful))
