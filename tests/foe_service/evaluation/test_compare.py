import json

import numpy as np
import pytest

from experts.local.merge_files import write_note
from fuser.ensembles import ensembles, mixture_weights
from tests.support import crowd


def test_each_ensemble_on_a_case_where_they_all_differ():
    probs = np.array([[[0.7, 0.3, 0], [0, 0.55, 0.45], [0, 0.4, 0.6]]])
    said = ensembles(probs, weights=np.array([0, 0.1, 0.9]))
    assert {kind: label for kind, (label,) in said.items()} == {
        "max": 0,
        "simple": 1,
        "weighted": 2,
    }


def test_weights_are_the_shares_of_rows_that_only_one_expert_gets_right():
    backing = np.repeat([[1, 0, 0], [0, 1, 0]], [30, 10], axis=0)
    assert mixture_weights(backing) == pytest.approx([0.75, 0.25, 0], abs=1e-4)


@pytest.fixture
def study(tmp_path, monkeypatch):
    """`cheap` is the expert for one of three cells, and `soup` a merge that is always right."""
    monkeypatch.chdir(tmp_path)
    config = crowd.write_config(tmp_path)
    text = config.read_text().replace("  cheap:\n", "  cheap:\n    domain: sorting/even\n")
    config.write_text(text + "  soup: {kind: transformers, model: ./soup}\n")
    (tmp_path / "soup").mkdir()
    (tmp_path / "soup/model.safetensors").write_bytes(bytes(200_000))
    write_note(tmp_path / "soup", "linear", 1.5)
    rows = crowd.records(120, start=7000)
    for i, row in enumerate(rows):
        row |= {"task": "sorting", "domain": "even" if i % 2 == 0 else "rare" if i < 20 else "odd"}
        row["outputs"]["soup"] = {"label": row["target"]}
    return rows


def test_cells_are_kept_apart_and_bundles_do_as_they_predict(foe, project, study, tmp_path):
    path = crowd.write_lines(tmp_path / "records.jsonl", study)
    report = json.loads(foe("compare", project.bundle, path, "--budget", 1, "--json").stdout)
    assert (report["held_in"], report["unseen"]) == (
        ["sorting/even"],
        ["sorting/odd", "sorting/rare"],
    )
    lines = {line.pop("method").rpartition(": ")[2]: line for line in report["lines"]}

    def accuracy(domain):
        rows = [row for row in study if row["domain"] == domain]
        return np.mean([row["outputs"]["twin"]["label"] == row["target"] for row in rows])

    twin, soup = lines["expert twin"], lines["merge soup"]
    unseen = (accuracy("odd") + accuracy("rare")) / 2
    assert (twin["held_in"], twin["unseen"]) == pytest.approx((accuracy("even"), unseen))
    assert (twin["weights_mb"], twin["merge_s"]) == (None, None)
    assert (soup["accuracy"], soup["calls"], soup["weights_mb"], soup["merge_s"]) == (
        1,
        1,
        0.2,
        1.5,
    )
    assert {lines[f"{kind} ensemble"]["calls"] for kind in ("simple", "weighted", "max")} == {4}
    evaluated = json.loads(foe("eval", project.bundle, path, "--budget", 1, "--json").stdout)
    assert lines["FoE"]["accuracy"] == pytest.approx(evaluated["all"]["quality"])
    frugal, policy = lines["FrugalFoE, budget 1"], evaluated["policy"]
    assert (frugal["accuracy"], frugal["cost"]) == pytest.approx(
        (policy["quality"], policy["cost"])
    )
    assert "1 held in  2 unseen" in foe("compare", project.bundle, path).stdout


def test_an_expert_that_was_not_collected_is_named(foe, project, study, tmp_path):
    del study[2]["outputs"]["soup"]
    ran = foe("compare", project.bundle, crowd.write_lines(tmp_path / "records.jsonl", study))
    assert (ran.status, ran.stdout) == (2, "")
    assert "records.jsonl:3: this row has no output of soup" in ran.stderr


def test_samples_count_for_the_bundle_alone(foe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    experts = {"guesser": {"samples": 3}, "knower": None}
    config = {"task": "classify", "labels": crowd.LABELS, "experts": experts}
    (tmp_path / "foe.yaml").write_text(json.dumps(config))
    guesses = {name: {"label": "red"} for name in ("guesser", "guesser#2", "guesser#3")}
    rows = [
        r | {"outputs": guesses | {"knower": {"label": r["target"]}}} for r in crowd.examples(60)
    ]
    path = crowd.write_lines(tmp_path / "records.jsonl", rows)
    assert foe("train", path, "-o", "b", "--fuser", "vote", "--planner", "knn").status == 0
    lines = json.loads(foe("compare", "b", path, "--json").stdout)["lines"]
    lines = {line["method"]: line for line in lines}
    assert [method for method in lines if "expert" in method] == ["expert guesser", "expert knower"]
    assert (lines["weighted ensemble"]["accuracy"], lines["weighted ensemble"]["cost"]) == (1, 2)
    assert lines["b: FoE"]["calls"] == 4
