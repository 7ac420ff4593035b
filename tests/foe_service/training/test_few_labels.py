"""Unlabelled rows beside labelled ones, and the sheet that `foe label` writes."""

import csv
import random
from statistics import fmean

import pytest

import foe_service
from foe_service.data.labels import AT_RANDOM, IN_DOUBT, fair_sample, with_labels
from foe_service.data.records import read_records
from foe_service.data.sources import Source
from tests.support import crowd

QUICKLY = "--fuser", "vote", "--planner", "knn"


def unlabelled(rows):
    return [row | {"target": None} for row in rows]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    crowd.write_config(tmp_path)
    crowd.write_lines(tmp_path / "records.jsonl", unlabelled(crowd.records(400)))
    return tmp_path


def read(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def fill(path, keep=None, **dialect):
    rows = [row | {"target": crowd.row(row["input"])[0].title()} for row in read(path)]
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, keep or list(rows[0]), extrasaction="ignore", **dialect)
        writer.writeheader()
        writer.writerows(rows)
    return rows


@pytest.mark.slow
def test_quality_is_reported_on_the_labelled_rows_alone(project, tmp_path):
    """With labels that are noise, any figure that the fuser's own labels touched would be high."""
    rng, rows = random.Random(0), crowd.records(900)
    noisy = [row | {"target": rng.choice(crowd.LABELS)} for row in rows[:200]]
    model = foe_service.train(
        noisy + unlabelled(rows[200:]), tmp_path, project.config, fuser="agreement"
    )
    evaluation = model.cross_validate()
    assert evaluation.rows == 200
    assert "also learnt from 700" in evaluation.table()
    assert max(score.quality for score in [evaluation.all, *evaluation.curve]) < 0.5


def test_a_sheet_goes_round_a_spreadsheet_and_only_its_random_rows_are_measured_on(
    folder, foe, config
):
    assert "foe label" in foe("train", "records.jsonl", "-o", "bundle").stderr
    assert foe("label", "records.jsonl", "-n", 80, "-o", "first.csv").status == 0
    first = fill(folder / "first.csv", delimiter=";")
    assert "may hold labels" in foe("label", "records.jsonl", "-o", "first.csv").stderr
    foe("label", "records.jsonl", "-n", 80, "-o", "second.csv", "--labels", "first.csv")
    second = fill(folder / "second.csv", keep=["row", "target", "picked"])
    assert len({row["id"] for row in first + second}) == 160

    def difficulty(how):
        return fmean(crowd.row(row["input"])[1] for row in first + second if row["picked"] == how)

    assert difficulty(IN_DOUBT) > difficulty(AT_RANDOM)
    sheets = [Source.of(name) for name in ("first.csv", "second.csv")]
    records = with_labels(list(read_records(Source.of("records.jsonl"), config)), sheets, config)
    known = [record for record in records if record.target]
    assert all(record.target == crowd.row(record.input)[0] for record in known)
    assert 80 <= sum(fair_sample(known)) < 120
    ran = foe(
        "train",
        "records.jsonl",
        "-o",
        "bundle",
        "--labels",
        "first.csv",
        "--labels",
        "second.csv",
        *QUICKLY,
    )
    assert f"measured on {sum(fair_sample(known))} labelled rows" in ran.stdout


@pytest.mark.parametrize(
    ("sheet", "words"),
    [
        ("id,target\n1,red\n9999,red\n", "sheet.csv:3: the records have no id 9999"),
        ("id,target\n1,mauve\n", "sheet.csv:2: target"),
        ("id,target\n1,red\n1,blue\n", "sheet.csv:3: this row has the target 'red' already"),
        ("row,target\nrow-0,red\n", "sheet.csv:2: `picked` should be"),
        ("ID,Target,Picked\n1,red,hard\n", "sheet.csv:2: `picked` should be"),
        ("id,target\n1,\n", "no row has a `target`"),
        (
            "id,target\n" + "".join(f"{n},{crowd.LABELS[n % 3]}\n" for n in range(9)),
            "too few labelled",
        ),
    ],
)
def test_a_bad_sheet_says_what_is_wrong(folder, foe, sheet, words):
    (folder / "sheet.csv").write_text(sheet)
    ran = foe("train", "records.jsonl", "-o", "bundle", "--labels", "sheet.csv")
    assert (ran.status, words in ran.stderr) == (2, True), ran.stderr


def test_a_users_text_stays_text_in_the_sheet(folder, foe):
    rows = [
        row | {"input": f"=1+{row['id']}", "id": f"00{row['id']}"}
        for row in unlabelled(crowd.records(5))
    ]
    foe("label", crowd.write_lines(folder / "odd.jsonl", rows), "-o", "sheet.csv")
    assert sorted(row["input"] for row in read(folder / "sheet.csv")) == [
        f"'=1+{n}" for n in range(5)
    ]
