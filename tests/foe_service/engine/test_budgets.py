"""A budget holds for each key, and over a file, when the inputs are harder than in training."""

import json
import random
from statistics import mean

import httpx
import pytest

from tests.support import crowd
from tests.support.gateways import ask, gateway, headers
from tests.support.servers import serving

BUDGET = 1.5
TICKETS = [f"ticket {number}" for number in range(10_000, 14_000)]
HARD = [item for item in TICKETS if crowd.say("cheap", item)["confidence"] < 0.72]
EASY = [item for item in TICKETS if crowd.say("cheap", item)["confidence"] > 0.85]
KEYS = "keys:\n  hard: {key_env: HARD}\n  easy: {key_env: EASY}\n"


@pytest.fixture
def keyed(tmp_path, monkeypatch):
    monkeypatch.setenv("HARD", "h")
    monkeypatch.setenv("EASY", "e")
    path = crowd.write_config(tmp_path)
    path.write_text(path.read_text() + KEYS)
    return path


@pytest.mark.slow
def test_no_key_spends_what_another_has_saved_whatever_its_exact_budget(project, keyed):
    rng, costs = random.Random(0), []
    with gateway(bundle=project.bundle, config=keyed) as client:
        for hard, easy in zip(HARD[:600], EASY, strict=False):
            budget = BUDGET * rng.uniform(0.98, 1.02)
            costs.append(ask(client, hard, "h", budget=budget).json()["cost"])
            ask(client, easy, "e", budget=budget)
    assert len(costs) == 600
    assert mean(costs) == pytest.approx(BUDGET, rel=0.07)


@pytest.mark.slow
def test_a_budget_holds_across_processes(project, keyed, tmp_path):
    flags = "-c", keyed, "--processes", 2, "--store", tmp_path / "foe.db"
    with serving("serve", project.bundle, *flags) as url:
        anew = headers("h") | {"Connection": "close"}
        with httpx.Client(base_url=url, headers=anew, timeout=60) as client:
            bodies = ({"input": item, "budget": BUDGET} for item in HARD * 2)
            costs = [client.post("/v1/predict", json=body).json()["cost"] for body in bodies]
    assert mean(costs) == pytest.approx(BUDGET, rel=0.07)


def test_a_file_keeps_its_budget_and_gives_the_same_answers_each_time(project, foe, tmp_path):
    examples = crowd.write_lines(tmp_path / "hard.jsonl", [{"input": item} for item in HARD[:800]])

    def costs(*flags):
        ran = foe(
            "predict", project.bundle, examples, "-c", project.config, "--budget", BUDGET, *flags
        )
        return [json.loads(line)["cost"] for line in ran.stdout.splitlines()]

    steered = costs()
    assert 0.9 * BUDGET < mean(steered) <= 1.05 * BUDGET
    assert costs() == steered
    assert mean(costs("--no-steer")) > 1.3 * BUDGET
