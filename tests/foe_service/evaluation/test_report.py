"""The report's findings on pools whose right answers are known, and the page that shows them."""

import asyncio
import json
import math
import random
import re
import shutil
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest

import foe_service as api
from foe_service.bundle.dataset import read_collected
from foe_service.config.loader import config_of
from foe_service.core.policy import Policy
from foe_service.data.sources import Source
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.cross_validation import cross_validate
from foe_service.evaluation.evaluate import evaluate
from foe_service.evaluation.report import page
from foe_service.evaluation.report.breakdowns import learning_curve, reliability
from foe_service.evaluation.report.findings import Findings
from foe_service.evaluation.report.units import budget
from foe_service.training import pipeline
from frugal.curve import aims
from fuser.fuser import CrossFit, Fuser
from fuser.scorers.neighbours import Neighbours
from fuser.tasks.base import Examples
from tests.support import crowd

LABELS = list("abcde")
ODD_NAMES = ["<script>alert(1)</script>", "$x_{$", "_hidden", "专家", "long" * 50]
QUICKLY = {"fuser": "vote", "planner": "knn"}


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = set(), ""
        self.source = path.read_text(encoding="utf-8")
        self.feed(re.sub(r"(?s)<style>.*?</style>", "", self.source))
        self.text = " ".join(self.text.split())

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def pool(prices, **settings):
    return settings | {"experts": {n: {"cost": {"per_call": p}} for n, p in prices.items()}}


def labelled_rows(count, **knows):
    """Each expert is right with the chance that its function of the domain gives, and says so."""
    rng = random.Random(0)
    for _ in range(count):
        truth, domain = rng.choice(LABELS), rng.choice(["law", "art"])
        outputs = {
            name: {"label": truth if rng.random() < chance(domain) else rng.choice(LABELS)}
            | {"confidence": chance(domain)}
            for name, chance in knows.items()
        }
        yield {"target": truth, "domain": domain, "outputs": outputs}


def findings_of(rows, prices, fuser):
    config = config_of(pool(prices, task="classify", labels=LABELS))
    trained = pipeline.train(config, read_collected(Source.of(rows), config), fuser, "knn", 0)
    return Findings.of(cross_validate(trained.bundle, trained.domains))


@pytest.fixture(scope="module")
def specialists():
    """One knows law, and has a twin; one knows art; and one guesses."""
    knows = {
        "lawyer": lambda domain: float(domain == "law"),
        "twin": lambda domain: float(domain == "law"),
        "artist": lambda domain: float(domain == "art"),
        "guesser": lambda domain: 0.0,
    }
    rows = list(labelled_rows(390, **knows))
    return findings_of(rows, dict.fromkeys(knows, 1) | {"guesser": 3}, "agreement")


def test_specialists_are_worth_fusing_and_each_leads_its_domain(specialists):
    assert specialists.verdict.kind == "better"
    assert specialists.verdict.gain.mean == pytest.approx(0.4, abs=0.08)
    assert specialists.oracle.mean == 1
    art, law = specialists.skills.groups
    assert (art.name, art.leader, art.experts["artist"]) == ("art", "artist", 1)
    assert law.experts["lawyer"] == 1
    assert law.experts["artist"] < 0.35


def test_a_guesser_can_go_and_so_can_either_twin_but_never_both(specialists):
    together = specialists.dropping.spare
    assert set(together.experts) in ({"guesser", "lawyer"}, {"guesser", "twin"})
    assert together.price == 4


def test_it_says_so_where_one_expert_is_all_there_is_to_it():
    rows = list(labelled_rows(200, good=lambda _: 0.9, guesser=lambda _: 0.0))
    findings = findings_of(rows, {"good": 1, "guesser": 1}, "single")
    assert (findings.verdict.kind, findings.verdict.sole_expert) == ("no help", "good")
    assert "Fusion doesn't help here" in page.render(findings)


def test_a_recommended_budget_can_be_typed_in_and_covers_the_cost():
    typed = {0.123: "0.13", 1.23e-5: "0.000013", 0.1 + 0.2: "0.3", 1234: "1300", 0: "0"}
    assert {cost: budget(cost) for cost in typed} == typed


def test_the_curve_is_the_one_that_budgets_are_met_from(bundle):
    frontier = bundle.operating_points.curve.frontier
    shown = cross_validate(bundle).evaluation.curve
    assert [(p.cost, p.quality) for p in shown] == [(p.cost, p.quality) for p in frontier]


def test_the_headline_compares_on_the_rows_that_have_the_best_experts_output(tmp_path):
    knows = {"best": lambda _: 0.9, "other": lambda _: 0.3}
    config = pool({"best": 2, "other": 1}, task="classify", labels=LABELS)
    model = api.train(list(labelled_rows(100, **knows)), tmp_path / "bundle", config, **QUICKLY)
    easy = [{"target": "a", "outputs": {name: {"label": "a"} for name in knows}}] * 30
    hard = [{"target": "a", "outputs": {"other": {"label": "b"}}}] * 30
    model.evaluate(easy + hard, all=True, report=tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert "100.0% accuracy is within noise of the best single expert's 100.0%" in text
    assert "on the 30 that have that expert's output; on all, the policy has 50.0%" in text


def test_unanimous_rows_agree_most_even_when_they_are_nearly_all():
    rows = [
        {"target": "A", "outputs": {n: {"label": "AB"[n == "z" and i < 10]} for n in "xyz"}}
        for i in range(60)
    ]
    config = config_of(pool(dict.fromkeys("xyz", 1), task="choose"))
    trained = pipeline.train(config, read_collected(Source.of(rows), config), "vote", "knn", 0)
    groups = Findings.of(cross_validate(trained.bundle)).skills.groups
    assert {group.name: group.rows for group in groups} == {"Agree least": 10, "Agree most": 50}


@pytest.mark.parametrize(("rows_won", "kind"), [(3, "no help"), (60, "better")])
def test_a_gain_within_noise_is_no_help(bundle, rows_won, kind):
    run = cross_validate(bundle)
    examples = run.rows.examples
    alone = bundle.task.alone(examples.evidence, bundle.names.index("dear"))
    quality = bundle.task.quality(alone, examples.truth)
    quality[np.flatnonzero(quality == 0)[:rows_won]] = 1
    run = replace(
        run,
        answers=replace(run.answers, quality=quality),
        usage=cross_validate(bundle, policy=Policy.of(all=True)).usage,
    )
    assert Findings.of(run).verdict.kind == kind


def test_replayed_paths_are_those_of_the_request_loop(bundle, config):
    records = read_collected(Source.of(crowd.records(150, start=5000)), config)
    run = asyncio.run(evaluate(TrainedRoute(bundle, config), records, Policy()))
    point = run.curve.default
    turns = run.folds.replay(run.rows, aims([point])).turns
    assert len(set(run.usage.paths)) > 2
    for route, row in zip(run.usage.paths, turns[0], strict=True):
        assert row.tolist() == [route.index(k) + 1 if k in route else 0 for k in range(4)]
    for path in Findings.of(run).paths:
        price = sum(crowd.PRICES[leg.expert] for leg in path.legs)
        assert path.goes_on or path.cost == pytest.approx(price)


def test_training_judges_out_of_fold_and_finds_false_confidence(bundle):
    run = cross_validate(bundle)
    answers = run.answers
    assert (bundle.task.quality(answers.belief, run.rows.examples.truth) == answers.quality).all()
    assert reliability(run).miss < 0.04
    coin = np.arange(len(run.rows)) % 2.0
    fooled = reliability(replace(run, answers=replace(answers, quality=coin)))
    assert fooled.claimed > fooled.actual.high
    assert fooled.miss > 0.3


@pytest.mark.parametrize("learnable", [True, False])
def test_more_rows_help_only_where_there_is_more_to_learn(bundle, learnable):
    """The truth is a table of 81 entries, one for each four labels; or it is noise."""
    rng = np.random.default_rng(0)
    said = rng.integers(3, size=(1200, 4))
    truth = rng.integers(3, size=(3, 3, 3, 3))[tuple(said.T)]
    truth = truth if learnable else rng.permutation(truth)
    rows = [{"target": "red", "outputs": {}} for _ in said]
    for row, labels in zip(rows, said, strict=True):
        row["outputs"] = {
            n: {"label": crowd.LABELS[k]} for n, k in zip(bundle.names, labels, strict=True)
        }
    records = read_collected(Source.of(rows), bundle.own_config())
    outputs = [dict(enumerate(record.outputs.values())) for record in records]
    evidence = bundle.task.encode(outputs, np.zeros((len(rows), 0)))
    examples, task = Examples(evidence, truth, evidence.seen), bundle.task
    others = (examples.take(np.arange(len(rows)) % 4 != fold) for fold in range(4))
    fusers = tuple(Fuser(task, Neighbours.fit(task, own, rng), np.zeros(0)) for own in others)
    learning = learning_curve(CrossFit(examples, fusers), 0)
    assert list(learning.quality) == [225, 450, 900]
    assert (learning.gains[-1].low > 0) == learnable


def odd_output(task, truth, rng):
    if task == "regress":
        return {"value": truth + rng.gauss(0, 1)}
    if task == "generate":
        return {"text": f"SECRET {rng.randrange(3)}", "score": rng.random()}
    return {"label": truth if rng.random() < 0.6 else rng.choice("AB")}


@pytest.mark.parametrize("task", ["classify", "choose", "regress", "generate"])
def test_odd_names_gaps_and_free_experts_make_a_page_of_plain_text(task, tmp_path):
    rng, rows = random.Random(0), []
    for number in range(40):
        truth = rng.gauss(0, 2) if task == "regress" else rng.choice("AB")
        outputs = {n: odd_output(task, truth, rng) for n in rng.sample(ODD_NAMES, 4)}
        row = {"input": "SECRET", "target": truth, "domain": ODD_NAMES[number % 2]}
        rows.append(row | {"outputs": outputs, "fingerprints": {"judge:_hidden": "1"}})
    settings = {"labels": ["A", "B"]} if task == "classify" else {}
    config = pool(dict.fromkeys(ODD_NAMES, 0), task=task, **settings)
    api.train(rows, tmp_path, config, **QUICKLY)
    report = Page(tmp_path / "report.html")
    assert all(name in report.text for name in ODD_NAMES)
    assert "svg" in report.tags
    assert not report.tags & {"script", "link", "img"}
    assert not re.search(rf"SECRET|://|\bnan\b|{re.escape(str(tmp_path))}", report.source)
    assert ("model-labelled" in report.text) == (task == "generate")


def test_one_expert_is_nothing_to_fuse_and_the_bytes_repeat(tmp_path):
    rows = list(labelled_rows(20, only=lambda _: 0.8))
    config = pool({"only": 1}, task="classify", labels=LABELS)
    for name in "ab":
        api.train(rows, tmp_path / name, config, **QUICKLY)
    first, second = (Page(tmp_path / name / "report.html") for name in "ab")
    assert "there is only one expert" in first.text
    assert first.source == second.source


def test_a_failure_to_draw_keeps_the_bundle_and_no_stale_report(
    project, foe, tmp_path, monkeypatch
):
    folder = shutil.copytree(project.bundle, tmp_path / "bundle")
    assert "Rows fitted on" in Page(folder / "report.html").text
    records = crowd.write_lines(tmp_path / "few.jsonl", crowd.records(20))
    monkeypatch.setattr(page, "render", lambda findings: math.sqrt(-1))
    options = ["--fuser", "vote", "--planner", "knn"]
    ran = foe("train", records, "-c", project.config, "-o", folder, *options)
    assert ran.status == 0
    assert "report could not be written" in ran.stderr
    assert api.load(folder).cross_validate().rows == 20
    assert not (folder / "report.html").exists()


def test_eval_reports_the_policy_that_it_was_given(project, foe, tmp_path):
    records = crowd.write_lines(tmp_path / "fresh.jsonl", crowd.records(1000, start=5000))
    path = tmp_path / "report.html"
    ran = foe("eval", project.bundle, records, "--budget", 0.1, "--json", "--report", path)
    quality = json.loads(ran.stdout)["policy"]["quality"]
    assert f"gives up quality to save money: {quality:.1%} accuracy" in Page(path).text
    assert "at 2% of the best single expert's cost" in Page(path).text


def test_a_handful_of_rows_gets_no_verdict(project, tmp_path):
    api.load(project.bundle).evaluate(crowd.records(3), report=tmp_path / "report.html")
    assert "Too few rows" in Page(tmp_path / "report.html").text


@pytest.mark.parametrize("name", [".", "missing/report.html", "records.jsonl"])
def test_eval_checks_the_destination_before_it_reads_the_records(project, foe, tmp_path, name):
    (records := tmp_path / "records.jsonl").write_text("not JSON")
    ran = foe("eval", project.bundle, records, "--report", tmp_path / name)
    assert ran.status == 2
    assert re.search("a folder|would replace", ran.stderr)
    assert records.read_text() == "not JSON"
