"""The alarms' error rates, on seeded audits, through the code that a gateway runs."""

import asyncio
import random

import pytest

from experts.core.types import Output
from foe_service.core.policy import Policy
from foe_service.data.records import Record
from foe_service.engine.engine import Engine
from foe_service.engine.files import FileRun
from foe_service.engine.trained import TrainedRoute
from foe_service.monitoring.readings import Audit, Expectations
from foe_service.store.events import Alarm
from frugal.alarms import Detector, Reading
from tests.support import crowd

pytestmark = pytest.mark.slow

AUDITS = 200  # of 2,000 requests, at --audit 0.1
TICKETS = [f"ticket {number}" for number in range(5000, 7500)]


def outputs_for(item, spoiled=()):
    outputs = {name: Output(**crowd.say(name, item)) for name in crowd.PRICES}
    guess = random.Random(f"guess {item}").choice
    return outputs | {name: Output(label=guess(crowd.LABELS), confidence=0.9) for name in spoiled}


@pytest.fixture(scope="module")
def read(bundle, config):
    expected = Expectations(bundle)
    engine = Engine(TrainedRoute(bundle, config, start=None))

    def readings(items, spoiled=(), degraded=()):
        records = [Record(input=item, outputs=outputs_for(item, spoiled)) for item in items]
        results = asyncio.run(FileRun(engine, records, Policy()).answer_all())
        pairs = zip(results, records, strict=True)
        audits = (Audit(engine.route, result, row.outputs, degraded) for result, row in pairs)
        return list(map(expected.readings, audits))

    return readings


@pytest.fixture(scope="module")
def healthy(read):
    return read(TICKETS)


def run(audits, tests=None):
    """The alarms in the order in which they were first raised, and the tests at the end."""
    raised, tests = {}, dict(tests or {})
    for readings in audits:
        for alarm, reading in readings.items():
            tests[alarm] = tests.get(alarm, Detector()).after(reading, len(readings))
            if tests[alarm].raised:
                raised[alarm] = None
    return list(raised), tests


def test_at_most_5_of_100_healthy_runs_raise_an_alarm(healthy):
    runs = (random.Random(seed).choices(healthy, k=2 * AUDITS) for seed in range(100))
    assert sum(bool(run(audits)[0]) for audits in runs) <= 5


@pytest.mark.parametrize("name", ["cheap", "dear"])
def test_a_spoiled_expert_is_caught_in_time_and_cleared_only_once_it_is_mended(read, healthy, name):
    alarm, caught = Alarm("expert", name), 0
    spoiled, mended = read(TICKETS[:800], [name]), read(TICKETS[:600], degraded=[name])
    for rng in map(random.Random, range(12)):
        raised, tests = run(rng.choices(healthy, k=100) + rng.choices(spoiled, k=AUDITS))
        if [each for each in raised if each.kind == "expert"] == [alarm]:
            still = run(rng.choices(spoiled, k=200), tests)[1]
            after = run(rng.choices(mended, k=300), still)[1]
            caught += still[alarm].raised and not after[alarm].raised
    assert caught >= 10


def test_harder_traffic_is_reported_and_blamed_on_no_expert(read):
    hard = read([item for item in TICKETS if crowd.row(item)[1] > 0.7])
    runs = [run(random.Random(seed).choices(hard, k=2 * AUDITS))[0] for seed in range(20)]
    assert sum({alarm.kind for alarm in raised} == {"quality"} for raised in runs) >= 17


def test_answers_that_get_worse_are_reported_whoever_is_to_blame(read):
    spoiled = read(TICKETS[:300], ["cheap", "twin"])
    assert Alarm("quality") in run(spoiled)[0]


def test_longer_inputs_are_reported(read):
    assert Alarm("inputs", "longer") in run(read([item * 3 for item in TICKETS[:30]]))[0]


@pytest.mark.parametrize("mean", [0.3, 0.9, 0.99])
def test_a_mean_that_holds_raises_no_alarm_however_long_it_is_watched(mean):
    def is_raised(seed):
        rng = random.Random(seed)
        audits = ({"it": Reading(rng.random() < mean - 0.02, mean)} for _ in range(1500))
        return bool(run(audits)[0])

    assert sum(map(is_raised, range(40))) <= 3


def test_the_fall_that_a_degraded_expert_caused_is_not_held_against_the_one_that_is_left():
    def audits(rng, agreement):
        """Of one expert of three: while a second is spoiled, and then beside the third alone."""
        for _ in range(60):
            spoiled = float(rng.random() < 0.25)
            yield {"it": Reading((1 + spoiled) / 2, 0.9, 0.02, Reading(spoiled, 0.85))}
        for _ in range(AUDITS):
            yield {"it": Reading(float(rng.random() < agreement), 0.93, 0.02)}

    def alarms(agreement):
        return sum(bool(run(audits(random.Random(seed), agreement))[0]) for seed in range(40))

    assert alarms(0.93) <= 2
    assert alarms(0.25) == 40
