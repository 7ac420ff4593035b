"""What a report advises is what `foe eval` then gives."""

import asyncio
import copy
import random
import re

import numpy as np
import pytest

import foe_service as api
from foe_service.bundle.dataset import read_collected
from foe_service.bundle.folder import load_bundle, save_bundle
from foe_service.config.loader import config_of
from foe_service.core.policy import Policy
from foe_service.data.sources import Source
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.cross_validation import cross_validate
from foe_service.evaluation.evaluate import evaluate
from foe_service.evaluation.report import page
from foe_service.evaluation.report.findings import Findings
from foe_service.evaluation.scores import Estimate, Z, errors_for_choice
from foe_service.training import pipeline
from tests.foe_service.evaluation.test_report import Page
from tests.support import bundle_fixtures as made_up
from tests.support import crowd

pytestmark = pytest.mark.slow

CONFIGS = [made_up.CLASSIFY, made_up.CHOOSE, made_up.REGRESS, made_up.GENERATE]
CONFIGS += [made_up.MULTILABEL, made_up.EXTRACT]


def rows(task, count, seed):
    """With a twin of `a` that costs far more, and so can go."""
    rng = random.Random(seed)
    made = [{"id": n} | made_up.record(rng, task, None) for n in range(count)]
    for row in made:
        row["outputs"]["twin"] = copy.deepcopy(row["outputs"]["a"])
    return made


def run_of(bundle, config, fresh, policy=None):
    records = read_collected(Source.of(fresh), config)
    return asyncio.run(evaluate(TrainedRoute(bundle, config), records, policy or Policy()))


def trained(config, made, fuser="vote", planner="knn"):
    return pipeline.train(config, read_collected(Source.of(made), config), fuser, planner, 0).bundle


@pytest.mark.parametrize("settings", CONFIGS, ids=lambda settings: settings["task"])
def test_each_set_of_experts_to_drop_changes_what_foe_eval_then_shows(settings, tmp_path):
    task, experts = settings["task"], settings["experts"] | {"twin": {"cost": {"per_call": 50}}}
    settings, fresh = settings | {"experts": experts}, rows(task, 300, 1)
    save_bundle(bundle := trained(config_of(settings), rows(task, 80, 0)), tmp_path)
    run = run_of(bundle, config_of(settings), fresh)
    dropping, before = Findings.of(run).dropping, run.evaluation.policy
    assert dropping.spare is dropping.tried[-1]
    for drop in dropping.tried:
        fewer = {name: spec for name, spec in experts.items() if name not in drop.experts}
        after = api.load(tmp_path, settings | {"experts": fewer}).evaluate(fresh).policy
        changes = after.quality - before.quality, after.cost - before.cost
        assert changes == pytest.approx((drop.quality.mean, drop.cost.mean), abs=1e-6)


@pytest.mark.parametrize("budget", [None, 0.7])
def test_training_says_whom_the_served_bundle_asks_and_its_tables_add_up(bundle, config, budget):
    policy = Policy.of(budget=budget)
    stated = Findings.of(cross_validate(bundle, policy=policy))
    found = Findings.of(run_of(bundle, config, crowd.records(2000, 5000), policy))
    assert stated.asked == pytest.approx(found.asked, abs=0.05)
    assert abs(stated.cost.mean - found.cost.mean) <= stated.cost.margin + found.cost.margin
    assert sum(stated.spend.values()) == pytest.approx(stated.cost.mean, rel=0.01)
    assert stated.spend == pytest.approx({n: s * crowd.PRICES[n] for n, s in stated.asked.items()})
    for path in stated.paths:
        assert path.goes_on or path.cost == pytest.approx(
            sum(crowd.PRICES[g.expert] for g in path.legs)
        )


def test_the_interval_of_the_best_of_many_equal_experts_holds_their_true_quality():
    names, held, plain = [f"e{number}" for number in range(30)], [], []
    for seed in range(40):
        right = np.random.default_rng(seed).random((len(names), 60)) < 0.6
        best = 1.0 * right[right.mean(1).argmax()]
        plain.append(Estimate.of_quality(best).low <= 0.6)
        held.append(Estimate.of_promise(best, errors_for_choice(1.0 * right)).low <= 0.6)
    assert np.mean(plain) < 0.7 < 0.9 <= np.mean(held)

    rng = random.Random(0)
    config = config_of({"task": "choose", "experts": {n: {"cost": {"per_call": 1}} for n in names}})
    made = [
        {"target": "A", "outputs": {n: {"label": "AB"[rng.random() < 0.4]} for n in names}}
        for _ in range(560)
    ]
    bundle = trained(config, made[:60], "single")
    stated, found = cross_validate(bundle).evaluation, run_of(bundle, config, made[60:]).evaluation
    lead = stated.baseline_score.quality - found.baseline_score.quality
    plain = stated.experts["e0"].error
    assert Z * plain < lead < Z * np.hypot(stated.baseline_score.error, found.baseline_score.error)


def test_the_budget_that_matches_the_best_expert_is_the_least_that_does(bundle, config):
    run = cross_validate(bundle)
    (line,) = (line for line in Findings.of(run).budgets if line.matches)
    enough = 0.995 * run.evaluation.baseline_score.quality
    quality_at = [run.curve.around(share * float(line.budget)).mean.quality for share in (0.85, 1)]
    assert quality_at[0] < enough + 0.002
    assert quality_at[1] > enough - 0.002
    found = run_of(bundle, config, crowd.records(2000, 5000), Policy.of(budget=float(line.budget)))
    assert found.evaluation.policy.quality == pytest.approx(line.quality.mean, abs=0.03)


def test_where_fusing_gains_nothing_the_whole_report_is_of_the_best_experts_price(tmp_path):
    experts = {"good": {"cost": {"per_call": 70}}, "poor": {"cost": {"per_call": 7}}}
    config, rng = config_of({"task": "choose", "experts": experts}), random.Random(0)
    made = [
        {
            "target": truth,
            "outputs": {"good": {"label": truth}, "poor": {"label": rng.choice("AB")}},
        }
        for truth in rng.choices("AB", k=100)
    ]
    api.train(made, tmp_path, {"task": "choose", "experts": experts}, fuser="single", planner="knn")
    report = Page(tmp_path / "report.html")
    assert ('Send "budget": 70,' in report.text, report.source.count("<h1>")) == (True, 1)
    assert ("Budget 70" in report.text, "Default policy" in report.text) == (True, False)
    found = run_of(load_bundle(tmp_path), config, made, Policy.of(budget=70))
    assert f"a cost of {found.evaluation.policy.cost:g} a request" in report.text


def test_the_saving_is_stated_in_money_and_a_configs_policy_is_the_setting(tmp_path):
    experts = {"good": {"cost": {"per_call": 0.07}}, "cheap": {"cost": {"per_call": 0.007}}}
    settings, rng = {"task": "choose", "currency": "EUR", "experts": experts}, random.Random(0)

    def row(truth, is_easy):
        cheap = {"label": truth if is_easy else rng.choice("AB"), "confidence": 0.5 + is_easy / 2}
        return {"target": truth, "outputs": {"good": {"label": truth}, "cheap": cheap}}

    made = [row(rng.choice("AB"), rng.random() < 0.7) for _ in range(1300)]
    model = api.train(made[:300], tmp_path, settings)
    text = Page(tmp_path / "report.html").text
    cost = re.search(r"Send no setting, .*? a cost of ([\d.]+)", text)[1]
    assert float(re.search(r"For a request\s*([\d.]+)", text)[1]) == pytest.approx(
        float(cost), rel=0.02
    )
    found = model.evaluate(made[300:])
    saved = 1000 * (found.baseline_score.cost - found.policy.cost)
    assert float(re.search(r"saves ([\d.]+) EUR", text)[1]) == pytest.approx(saved, rel=0.1)

    api.train(made[:300], tmp_path, settings | {"policy": {"budget": 0.01}}, fuser="vote")
    assert re.search(r"Send no setting, .*? a cost of 0.01\b", Page(tmp_path / "report.html").text)


@pytest.mark.parametrize("task", ["classify", "multilabel"])
def test_every_class_is_listed_and_one_that_fusing_harms_is_marked(task):
    """Two cheap experts never name the class `harmed`, and outvote the best one."""
    common, rng = [f"c{number}" for number in range(35)], random.Random(0)
    as_output = (
        (lambda label: {"label": label}) if task == "classify" else lambda x: {"labels": [x]}
    )

    def row(truth):
        said = {"best": truth} | dict.fromkeys("xy", "c0" if truth == "harmed" else truth)
        outputs = {name: as_output(label) for name, label in said.items()}
        target = truth if task == "classify" else [truth]
        return {"target": target, "domain": rng.choice("ab"), "outputs": outputs}

    experts = {name: {"cost": {"per_call": 1}} for name in ("best", "x", "y")}
    config = config_of({"task": task, "labels": [*common, "harmed", "rare"], "experts": experts})
    made = list(map(row, [*common * 4, *["harmed"] * 12, "rare"]))
    run = run_of(trained(config, made), config, made, Policy.of(all=True))
    findings = Findings.of(run)
    harmed, rare, *others = findings.classes
    assert (harmed.label, harmed.mark, harmed.baseline_recall) == ("harmed", "clearly worse", 1)
    assert harmed.score == run.evaluation.classes["harmed"]
    assert (rare.label, len(others), {line.mark for line in others}) == ("rare", 35, {""})
    assert "c34" in page.render(findings)
