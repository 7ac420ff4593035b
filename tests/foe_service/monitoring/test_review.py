"""Review, through the console's endpoints and through a sheet."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from tests.support import crowd
from tests.support.gateways import gateway, rows_in
from tests.support.servers import eventually

pytestmark = pytest.mark.slow

COUNT = 600


@pytest.fixture(scope="module")
def audited(project, tmp_path_factory):
    """A store of audited requests that asked everyone, which beats the reference alone."""
    folder = tmp_path_factory.mktemp("audited")
    config = crowd.write_config(folder)
    config.write_text(f"{config.read_text()}reference: twin\n")
    with gateway(
        bundle=project.bundle, config=config, store=str(folder / "foe.db"), audit=1
    ) as client:
        inputs = [f"ticket {number}" for number in range(9000, 9000 + COUNT)]
        client.post("/v1/predict/batch", json={"inputs": inputs, "all": True})
        eventually(lambda: client.get("/v1/review").json()["audits"] == COUNT)
    return folder


@pytest.fixture
def folder(audited, tmp_path):
    return shutil.copytree(audited, tmp_path / "own")


def serving(project, folder):
    return gateway(bundle=project.bundle, config=folder / "foe.yaml", store=str(folder / "foe.db"))


def test_labels_on_the_queue_give_the_true_lead_and_a_cheaper_budget(project, folder):
    rows = rows_in(folder / "foe.db")
    leads = [
        (row["answer"] == (truth := crowd.row(row["input"])[0]))
        - (row["outputs"]["twin"]["label"] == truth)
        for row in rows
    ]
    with serving(project, folder) as client:
        first = client.get("/v1/review").json()
        assert (first["sureness"], first["reviewed"]) == (None, 0)
        assert first["disagreed"] == sum(r["answer"] != r["outputs"]["twin"]["label"] for r in rows)
        ids = [dispute["request_id"] for dispute in first["queue"]]
        assert client.get(f"/v1/review?after={ids[4]}").json()["queue"][0]["request_id"] == ids[5]
        for _ in range(3):
            for dispute in client.get("/v1/review").json()["queue"]:
                right = [a for a in dispute["answers"] if a == crowd.row(dispute["input"])[0]]
                body = {"request_id": dispute["request_id"], "right": right}
                assert client.post("/v1/review", json=body).is_success
        verdict, cheaper = client.get("/v1/review").json(), client.get("/v1/review/budgets").json()
        assert client.get("/v1/days").json()["days"][0]["rated"] == 0
    assert (verdict["reviewed"], verdict["sureness"] > 0.99) == (60, True)
    # The sample is drawn anew in each run, so the bound is one that chance does not reach.
    assert verdict["difference"] == pytest.approx(sum(leads) / COUNT, abs=5 * verdict["error"])
    assert cheaper["cheapest"] < 0.9 * cheaper["cost"]


def test_a_callers_correction_is_no_review_and_a_review_leaves_it_alone(project, folder):
    with serving(project, folder) as client:
        id = client.get("/v1/review").json()["queue"][0]["request_id"]
        client.post("/v1/feedback", json={"request_id": id, "score": 0.25})
        assert client.get("/v1/review").json()["queue"][0]["request_id"] == id
        assert (
            client.post("/v1/review", json={"request_id": id, "right": ["mauve"]}).status_code
            == 422
        )
        client.post("/v1/review", json={"request_id": id, "right": ["red"]})
        agreed = client.get("/v1/requests?disagreed=false").json()["requests"][0]["request_id"]
        assert (
            client.post("/v1/review", json={"request_id": agreed, "right": []}).status_code == 422
        )
    (row,) = (row for row in rows_in(folder / "foe.db") if row["id"] == id)
    assert (row["feedback_score"], row["target"], "picked" in row) == (0.25, "red", False)


def test_a_sheet_has_the_same_rows_and_its_labels_count_but_measure_no_training(
    project, folder, foe
):
    with serving(project, folder) as client:
        queue = client.get("/v1/review").json()["queue"]
    store, sheet, config = folder / "foe.db", folder / "sheet.csv", ("-c", folder / "foe.yaml")
    assert foe("label", store, "--review", "-n", 30, "-o", sheet, *config).status == 0
    with sheet.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    assert [[r["input"], r["answer 1"], r["answer 2"]] for r in rows[:20]] == [
        [dispute["input"], *dispute["answers"]] for dispute in queue
    ]

    def save(filled):
        with sheet.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0], delimiter=";")
            writer.writeheader()
            writer.writerows(row | cells for row, cells in zip(rows, filled, strict=False))

    truths = [crowd.row(row["input"])[0] for row in rows[:25]]
    choices = [
        {row["answer 1"]: "1", row["answer 2"]: "Answer 2"}.get(truth, "neither")
        for row, truth in zip(rows, truths, strict=False)
    ]
    review = "review", project.bundle, "--store", store, *config
    for cells, words in (
        ({"right": "3"}, "1, 2, both"),
        ({"right": "1", "target": "red"}, "not both"),
    ):
        save([{"right": "1"}, cells])
        assert words in foe(*review, "--labels", sheet).stderr
    assert json.loads(foe(*review, "--json").stdout)["reviewed"] == 0
    save({"right": choice} for choice in choices)
    by_choice = foe(*review, "--labels", sheet).stdout
    save({"target": truth.upper()} for truth in truths)
    assert "Of the 25 reviewed" in by_choice
    assert foe(*review, "--labels", sheet).stdout.splitlines()[:2] == by_choice.splitlines()[:2]
    assert (
        "a review's sheet"
        in foe("train", store, "--labels", sheet, "-o", folder / "x", *config).stderr
    )
    quickly = "--fuser", "vote", "--planner", "knn"
    trained = foe("train", store, "-o", folder / "new", *quickly, *config)
    assert ("agreement" in trained.stdout, "accuracy" in trained.stdout) == (True, False)


@pytest.mark.parametrize("misfit", [{"input": []}, {"outputs": {"twin": {"label": "mauve"}}}])
def test_a_stored_request_that_no_longer_fits_is_left_out_alone(project, folder, misfit):
    with serving(project, folder) as client:
        first, *others = (each["request_id"] for each in client.get("/v1/review").json()["queue"])
    with closing(sqlite3.connect(folder / "foe.db")) as store, store:
        patch = "UPDATE foe_requests SET record = json_patch(record, ?) WHERE id = ?"
        store.execute(patch, (json.dumps(misfit), first))
    with serving(project, folder) as client:
        assert [each["request_id"] for each in client.get("/v1/review").json()["queue"]] == others
