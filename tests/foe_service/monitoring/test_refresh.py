"""`foe refresh` and `foe rollback`. The main guide's test has them under a running gateway."""

import asyncio
import json
import shutil

import pytest
from filelock import FileLock

from foe_service.bundle.dataset import read_collected
from foe_service.bundle.folder import load_bundle
from foe_service.core.policy import Policy
from foe_service.data.sources import Source
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.evaluate import evaluate
from foe_service.monitoring.verdicts import Trial
from tests.support import crowd
from tests.support.gateways import gateway, rows_in
from tests.support.manual import ROOT

pytestmark = pytest.mark.slow

DEAR_TWINS = "experts:\n" + "\n".join(f"  {n}: {{kind: python, call: 'crowd:dear'}}" for n in "xyz")


def audit(config, store, start, count, bundle=None, **policy):
    with gateway(bundle=bundle, config=config, store=store, audit=1) as client:
        inputs = [f"ticket {number}" for number in range(start, start + count)]
        client.post("/v1/predict/batch", json={"inputs": inputs} | policy)


def test_a_bundle_is_replaced_only_by_a_better_one_on_rows_new_to_both(
    configured, foe, monkeypatch
):
    monkeypatch.chdir((config := configured()).parent)
    audit(config, "foe.db", 0, 150)
    assert foe("train", "foe.db", "-o", "bundle", "--fuser", "vote", "--planner", "knn").status == 0
    first = load_bundle(config.parent / "bundle").checksum
    assert "only 0 audited requests are new" in foe("refresh", "bundle").stdout
    assert "has no previous bundle" in foe("rollback", "bundle").stderr
    assert "no such folder" in foe("rollback", "bundel").stderr

    config.write_text(config.read_text().replace("experts:", DEAR_TWINS))
    audit(config, "foe.db", 150, 450)
    outcome = json.loads(foe("refresh", "bundle", "--all", "--json").stdout)
    assert (outcome["replaced"], outcome["rows"]) == (
        True,
        120,
    )  # the vote now follows the reference
    assert outcome["new"]["quality"] > outcome["old"]["quality"]
    new = load_bundle(config.parent / "bundle")
    assert new.training["rows"] + new.training["held_out_rows"] == 480
    assert (new.training["fuser"], new.training["planner"]) == ("vote", "knn")

    assert "Kept the bundle" in foe("refresh", "bundle", "--all").stdout
    for checksum in first, new.checksum:
        assert f"Put {checksum[:12]} back" in foe("rollback", "bundle").stderr
        assert load_bundle(config.parent / "bundle").checksum == checksum
        assert (config.parent / "bundle/report.html").exists()


def test_a_damaged_bundle_can_be_rolled_back_and_a_damaged_predecessor_cannot_be_put_back(
    project, tmp_path, foe
):
    folder = shutil.copytree(project.bundle, tmp_path / "bundle")
    old = min(ROOT.glob("tests/fixtures/v1/*/bundle"))
    shutil.copytree(old, folder / "previous")
    (folder / "manifest.json").write_text("{")
    assert foe("rollback", folder).status == 0
    assert load_bundle(folder).checksum == load_bundle(old).checksum
    min(folder.glob("previous/arrays-*")).write_text("cut")
    assert "damaged" in foe("rollback", folder).stderr
    assert load_bundle(folder).checksum == load_bundle(old).checksum


@pytest.mark.parametrize(("misled", "replaced"), [(True, False), (False, True)])
def test_under_an_alarm_the_new_bundle_must_hold_up_against_the_old_as_it_is_served(
    tmp_path, foe, monkeypatch, misled, replaced
):
    """Almost any bundle beats one that trusts a spoiled expert, but no gateway serves that one."""
    monkeypatch.chdir(folder := shutil.copytree(ROOT / "examples/first-month", tmp_path / "month"))
    audit(config := folder / "foe.yaml", "foe.db", 0, 400)
    assert foe("train", "foe.db", "-o", "bundle", "--fuser", "agreement").status == 0
    first, rows = load_bundle(folder / "bundle").checksum, rows_in("foe.db")

    (folder / "spoil-small").touch()
    audit(config, "foe.db", 400, 600, bundle=folder / "bundle")
    # Outdated labels, by which `medium` is never wrong.
    outdated = [
        {"id": f"old {n}", "outputs": row["outputs"], "target": row["outputs"]["medium"]["label"]}
        for n, row in enumerate(rows * 6)
    ]
    records = ["--records", crowd.write_lines(folder / "old.jsonl", outdated)] if misled else []
    outcome = json.loads(foe("refresh", "bundle", "--json", *records).stdout)
    assert outcome["old"]["quality"] < outcome["new"]["quality"] - 0.1
    assert outcome["served"]["quality"] > 0.97
    assert outcome["replaced"] == replaced
    assert (load_bundle(folder / "bundle").checksum != first) == replaced


def test_a_bundle_that_does_not_know_the_reference_can_be_compared_and_refreshed(
    tmp_path, foe, monkeypatch
):
    monkeypatch.chdir(folder := shutil.copytree(ROOT / "examples/first-month", tmp_path / "month"))
    lines = (config := folder / "foe.yaml").read_text().splitlines()
    earlier = [line for line in lines if "large" not in line] + ["reference: medium"]
    (folder / "earlier.yaml").write_text("\n".join(earlier))
    audit(folder / "earlier.yaml", "earlier.db", 0, 150)
    quick = "--fuser", "vote", "--planner", "knn"
    assert foe("train", "earlier.db", "-c", "earlier.yaml", "-o", "bundle", *quick).status == 0

    audit(config, "foe.db", 150, 200)
    assert "bundle: FoE" in foe("compare", "bundle", "foe.db").stdout
    outcome = json.loads(foe("refresh", "bundle", "--all", "--json").stdout)
    assert outcome["rows"] == 40
    assert outcome["old"]["cost"] == pytest.approx(1.1)
    assert outcome["new"]["cost"] == pytest.approx(11.1)


def test_corrections_do_not_decide_a_refresh_and_a_sheet_of_labels_does(
    configured, project, foe, monkeypatch
):
    monkeypatch.chdir((config := configured()).parent)
    folder = shutil.copytree(project.bundle, config.parent / "bundle")
    with gateway(bundle=folder, config=config, store="foe.db", audit=1) as client:
        items = [f"ticket {number}" for number in range(5000, 5300)]
        body = {"inputs": items, "budget": 0.1}
        for item, said in zip(
            items, client.post("/v1/predict/batch", json=body).json()["predictions"], strict=True
        ):
            if said["output"] != (truth := crowd.row(item)[0]):
                client.post(
                    "/v1/feedback", json={"request_id": said["request_id"], "target": truth}
                )
    assert (
        "only 0 audited requests that are new to it have a fair one"
        in foe("refresh", folder).stdout
    )

    lines = [f"{row['id']},{crowd.row(row['input'])[0]}\n" for row in rows_in("foe.db")[::3]]
    (sheet := config.parent / "labels.csv").write_text(
        "".join(["id,target\n", "deleted,red\n", *lines])
    )
    outcome = json.loads(foe("refresh", folder, "--labels", sheet, "--json").stdout)
    assert (outcome["replaced"], outcome["rows"], outcome["policies"]) == (
        False,
        30,
        [{"budget": 0.1}],
    )


def test_a_bundle_that_would_lose_a_certificate_that_callers_use_is_kept(
    configured, foe, monkeypatch
):
    monkeypatch.chdir((config := configured()).parent)
    rows = [row | {"target": None} for row in crowd.records(1000)]
    quickly = "--fuser", "agreement", "--planner", "knn"
    assert (
        foe(
            "train", crowd.write_lines(config.parent / "rows.jsonl", rows), "-o", "bundle", *quickly
        ).status
        == 0
    )
    audit(config, "foe.db", 5000, 250, bundle=config.parent / "bundle", min_accuracy=0.7)
    outcome = json.loads(foe("refresh", "bundle", "--json").stdout)
    assert (outcome["replaced"], outcome["new"]["answered"]) == (False, 0)
    assert outcome["why"] == "the new one may have a lower quality under min_accuracy 0.7"


def test_a_policy_that_neither_bundle_can_certify_is_no_harm(project, bundle):
    route, policy = TrainedRoute(bundle, start=None), Policy(min_accuracy=0.9999)
    rows = read_collected(Source.of(crowd.records(50, 5000)), route.config)
    run = asyncio.run(evaluate(route, rows, policy))
    trial = Trial(policy, run, run)
    assert (run.evaluation.policy.answered, trial.harm, trial.benefit) == (0, None, None)


def test_a_second_refresh_stops_while_one_is_running(configured, foe, tmp_path):
    (folder := tmp_path / "bundle").mkdir()
    with FileLock(folder / ".refresh.lock"):
        ran = foe("refresh", folder, "-c", configured(), "--store", tmp_path / "foe.db")
    assert (ran.status, ran.stdout) == (0, "Kept the bundle: another refresh of it is running.\n")


def test_stored_rows_with_a_label_that_has_gone_are_left_out(configured, foe, monkeypatch):
    monkeypatch.chdir((config := configured()).parent)
    audit(config, "foe.db", 0, 10)
    renamed = config.read_text().replace("blue]", "navy]")
    config.write_text(renamed.replace("    cost:", "    label_map: {blue: navy}\n    cost:"))
    audit(config, "foe.db", 10, 60)
    foe("export", "foe.db", "-o", "export.jsonl")
    for rows in "foe.db", "export.jsonl":
        ran = foe("train", rows, "-o", "bundle", "--fuser", "vote", "--planner", "knn")
        assert "10 stored requests no longer fit the config" in ran.stderr
        assert load_bundle(config.parent / "bundle").training["rows"] == 60
