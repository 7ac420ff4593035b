"""What a report advises is what `foe eval` then gives."""

import asyncio
import copy
import random
from dataclasses import replace

import pytest

import foe_service as api
from foe_service.bundle.dataset import read_collected
from foe_service.bundle.folder import load_bundle
from foe_service.config.loader import config_of
from foe_service.core.policy import Policy
from foe_service.data.sources import Source
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.evaluate import evaluate
from foe_service.evaluation.report import page
from foe_service.evaluation.report.advice import advised
from foe_service.evaluation.report.findings import Findings
from foe_service.training import pipeline
from tests.support import bundle_fixtures as made_up

CONFIGS = [made_up.CLASSIFY, made_up.CHOOSE, made_up.REGRESS, made_up.GENERATE]
CONFIGS += [made_up.MULTILABEL, made_up.EXTRACT]


def rows(task, count, seed):
    """With a twin of `a` that costs far more, and so can go."""
    rng = random.Random(seed)
    made = [{"id": n} | made_up.record(rng, task, None) for n in range(count)]
    for row in made:
        row["outputs"]["twin"] = copy.deepcopy(row["outputs"]["a"])
    return made


def run_of(bundle, config, fresh):
    records = read_collected(Source.of(fresh), config)
    return asyncio.run(evaluate(TrainedRoute(bundle, config), records, Policy()))


@pytest.mark.parametrize("settings", CONFIGS, ids=lambda settings: settings["task"])
def test_the_headline_and_the_experts_to_drop_give_what_was_promised(settings, tmp_path):
    task, experts = settings["task"], settings["experts"] | {"twin": {"cost": {"per_call": 50}}}
    settings, fresh = settings | {"experts": experts}, rows(task, 600, 1)
    model = api.train(rows(task, 80, 0), tmp_path, settings, fuser="vote", planner="knn")
    run = run_of(load_bundle(tmp_path), config_of(settings), fresh)
    findings = Findings.of(run)

    for advice in findings.advice, advised(run, default_gains=False):
        policy = {"budget": float(advice.budget)} if advice.budget else {}
        got = model.evaluate(fresh, **policy).policy
        assert (got.quality, got.cost) == pytest.approx((advice.quality.mean, advice.cost.mean))

    drop, before = findings.dropping.together, run.evaluation.policy
    fewer = {name: spec for name, spec in experts.items() if name not in drop.experts}
    after = api.load(tmp_path, settings | {"experts": fewer}).evaluate(fresh).policy
    changes = after.quality - before.quality, after.cost - before.cost
    assert changes == pytest.approx((drop.quality.mean, drop.cost.mean), abs=1e-6)


def test_where_fusing_gains_nothing_it_advises_the_best_experts_price():
    experts = {"good": {"cost": {"per_call": 70}}, "poor": {"cost": {"per_call": 7}}}
    config, rng = config_of({"task": "choose", "experts": experts}), random.Random(0)
    made = [
        {
            "target": truth,
            "outputs": {"good": {"label": truth}, "poor": {"label": rng.choice("AB")}},
        }
        for truth in rng.choices("AB", k=100)
    ]
    bundle = pipeline.train(
        config, read_collected(Source.of(made), config), "single", "knn", 0
    ).bundle
    findings = Findings.of(run_of(bundle, config, made))
    assert '<code>"budget": 70</code>' in page.render(findings).partition("</h1>")[0]
    assert "Send" not in page.render(replace(findings, advice=None)).partition("</h1>")[0]
