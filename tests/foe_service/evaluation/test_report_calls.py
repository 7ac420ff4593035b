"""What the report says of samples and token caps, against what the request loop does."""

import asyncio

import numpy as np
import pytest

from foe_service.bundle.dataset import read_collected
from foe_service.config.loader import config_of
from foe_service.core.policy import Policy
from foe_service.data.sources import Source
from foe_service.engine.engine import Engine
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.cross_validation import cross_validate
from foe_service.evaluation.evaluate import evaluate
from foe_service.evaluation.report import page
from foe_service.evaluation.report.calls import Leg
from foe_service.evaluation.report.findings import Findings
from foe_service.evaluation.report.page import write_report
from foe_service.training import pipeline
from tests.foe_service.evaluation.test_report import Page
from tests.support import verbose_model

pytestmark = pytest.mark.slow


def with_a_guesser(rows):
    said = {"guesser": {"text": "Hm."}, "guesser#2": {"text": "Er."}}
    return [row | {"outputs": said | row["outputs"]} for row in rows]


@pytest.fixture(scope="module")
def engine():
    given = verbose_model.config()
    given["experts"] = {"guesser": {"samples": 2, "cost": {"per_call": 9}}} | given["experts"]
    config = config_of(given)
    records = read_collected(Source.of(with_a_guesser(verbose_model.records(300))), config)
    return Engine(
        TrainedRoute(pipeline.train(config, records, "agreement", None, 0).bundle, config)
    )


def judged(engine, **policy):
    """The run, and each row with its prediction."""
    rows = read_collected(Source.of(with_a_guesser(verbose_model.records(150, 1))), engine.config)

    async def both(policy):
        said = [(row, (await engine.predict_record(row, policy)).prediction()) for row in rows]
        return await evaluate(engine.route, rows, policy), said

    return asyncio.run(both(Policy.of(**policy)))


def test_an_expert_appears_once_and_goes_with_all_its_samples(engine):
    findings = Findings.of(cross_validate(engine.route.bundle))
    assert list(findings.asked) == findings.skills.experts == ["chat", "guesser"]
    assert (findings.dropping.spare.experts, findings.dropping.spare.price) == (["guesser"], 18)
    assert "chat#" not in page.render(findings)


def test_its_figures_are_those_of_the_predictions(engine, tmp_path):
    run, said = judged(engine, budget=2.5)
    findings, predictions = Findings.of(run), [prediction for _, prediction in said]
    capping, uses = findings.capping, findings.capping.uses
    assert capping.lowered == np.mean([bool(p.token_caps) for p in predictions]) > 0.9
    assert capping.cut == np.mean([bool(p.failed) for p in predictions]) > 0.2
    for use in uses:
        written = [
            row.outputs[name].output_tokens
            for row, prediction in said
            for name, cap in (prediction.token_caps or {}).items()
            if cap == use.token_cap
        ]
        spared = np.clip(np.array(written) - use.token_cap, 0, None)
        assert use.cut == np.mean(spared > 0)
        assert use.saving == pytest.approx(verbose_model.bill(0, spared.sum()) / len(said))
    commonest = max(uses, key=lambda use: use.share)
    assert (commonest.token_cap, commonest.lost_quality) == (15, 0)

    times = np.array([sum(name.startswith("chat") for name in p.queried) for p in predictions])
    chat = findings.samples[0]
    assert (chat.once, chat.again, chat.most) == (np.mean(times == 1), np.mean(times > 1), 3)
    assert (Leg("chat", 15, 2),) in [path.legs for path in findings.paths]
    write_report(run, tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert "chat ×2 ≤15 tokens" in text
    assert f"cuts off a call on {capping.cut:.0%}" in text


def test_asking_everyone_takes_every_sample(engine):
    findings = Findings.of(judged(engine, all=True)[0])
    assert [(use.again, use.most) for use in findings.samples] == [(1, 3), (1, 2)]


def test_a_lone_expert_with_samples_has_something_to_fuse():
    config = config_of(verbose_model.config(cut_off=False))
    records = read_collected(Source.of(verbose_model.records(300)), config)
    run = cross_validate(pipeline.train(config, records, "agreement", "knn", 0).bundle)
    findings = Findings.of(run)
    assert (findings.verdict.kind, findings.capping) == ("better", None)
    assert "Fusion helps" in page.render(findings)
