"""What a gateway serves, shows and hears while something is wrong."""

import pytest

from foe_service.monitoring import auditor
from foe_service.rest.served import ServedRoute
from tests.support import crowd
from tests.support.chats import write_chat_config
from tests.support.deployed import raise_alarm
from tests.support.gateways import ask, gateway, headers, rows_in
from tests.support.provider import completion, refused
from tests.support.servers import eventually
from tests.support.strict_providers import respond

pytestmark = pytest.mark.slow


def alarms_of(client):
    return [(a["kind"], a["subject"]) for a in client.get("/v1/days").json()["alarms"]]


def test_the_curve_and_the_budgets_go_without_a_degraded_expert(configured, project, tmp_path):
    store = str(tmp_path / "foe.db")
    with gateway(bundle=project.bundle, config=configured(), store=store) as client:
        assert client.get("/v1/bundle").json()["curve"][0]["cost"] == pytest.approx(0.1)
        raise_alarm(store, "cheap")
        eventually(lambda: client.get("/v1/bundle").json()["degraded"] == ["cheap"])
        served = client.get("/v1/bundle").json()
        poor, capped = ask(client, "a", budget=0.1).json(), ask(client, "a", max_cost=0.1).json()
        careful = ask(client, "a", max_cost=0.1, min_accuracy=0.5).json()
        assert ask(client, "a", budget=0.01).status_code == 422
    assert (served["curve"][0]["cost"], served["everyone"]["cost"]) == pytest.approx((0.2, 6.2))
    assert (poor["queried"], "over budget" in poor["note"]) == (["twin"], True)
    assert (capped["queried"], "needed here" in capped["note"]) == (["cheap"], True)
    assert (careful["stop"], "nothing is certified" in careful["note"]) == ("abstain", True)


def test_an_alarm_clears_though_the_bundle_no_longer_has_its_expert(configured, foe, tmp_path):
    (tmp_path / "fewer").mkdir()
    fewer = crowd.write_config(tmp_path / "fewer", {"twin": 0.2, "dear": 5})
    records = crowd.write_lines(tmp_path / "records.jsonl", crowd.records(200))
    quickly = "--fuser", "vote", "--planner", "knn"
    assert foe("train", records, "-c", fewer, "-o", tmp_path / "bundle", *quickly).status == 0
    store = str(tmp_path / "foe.db")
    with gateway(bundle=tmp_path / "bundle", config=configured(), store=store, audit=1) as client:
        raise_alarm(store, "cheap")
        eventually(lambda: ("expert", "cheap") in alarms_of(client))
        items = (item for n in range(999) if crowd.row(item := f"ticket {n}")[1] < 0.3)
        client.post("/v1/predict/batch", json={"inputs": list(items)})
        eventually(lambda: ("expert", "cheap") not in alarms_of(client))


def test_an_expert_that_fails_every_audit_on_day_zero_is_reported(configured, tmp_path):
    with gateway(config=configured(), store=str(tmp_path / "foe.db"), audit=1) as client:
        for number in range(20):
            ask(client, f"break twin {number}")
        assert eventually(lambda: alarms_of(client)) == [("failing", "twin")]


def test_waiting_audits_are_bounded_in_bytes(configured, tmp_path, monkeypatch):
    monkeypatch.setattr(auditor, "MAX_WAITING_BYTES", 250_000)
    (tmp_path / "held.py").write_text(
        "import crowd, threading\ngo = threading.Event()\n"
        "def twin(inputs):\n    go.wait(60 * (len(inputs[0]) > 999))\n"
        "    return crowd.twin(inputs)\n"
    )
    (config := configured()).write_text(config.read_text().replace("crowd:twin", "held:twin"))
    with gateway(config=config, store=(store := str(tmp_path / "foe.db")), audit=1) as client:
        for number in range(8):
            ask(client, str(number) * 100_000)
        __import__("held").go.set()
    assert [row["audited"] for row in rows_in(store)] == [True] * 3 + [False] * 5


def test_a_background_task_that_dies_is_logged_and_fails_readiness(
    configured, tmp_path, monkeypatch, caplog
):
    async def die(self):
        raise RuntimeError("a bug")

    monkeypatch.setattr(ServedRoute, "_watch_files", die)
    monkeypatch.setattr("foe_service.rest.gateway.log.handlers", [caplog.handler])
    with gateway(config=configured(), store=str(tmp_path / "foe.db")) as client:
        eventually(lambda: client.get("/readyz").status_code == 503)
    assert "a bug" in caplog.text


def test_a_gateway_is_not_ready_while_every_expert_is_down(provider, tmp_path):
    provider.says(completion("Hello"), refused(500))
    config = write_chat_config(tmp_path, provider, retries=0)
    with gateway(config=config, store=str(tmp_path / "foe.db")) as client:
        assert (ask(client, "b").status_code, client.get("/readyz").status_code) == (200, 200)
        eventually(
            lambda: ask(client, "a") and "every expert is down" in client.get("/readyz").text
        )
        provider.says(completion("Hello"))
        eventually(lambda: client.get("/readyz").status_code == 200)


def test_no_key_continues_anothers_stored_response(provider, tmp_path, monkeypatch):
    monkeypatch.setenv("A", "a")
    monkeypatch.setenv("B", "b")
    provider.does(respond)
    keys = {"keys": {name: {"key_env": name} for name in "AB"}}
    config = write_chat_config(tmp_path, provider, "responses", top=keys)

    def send(client, key, **more):
        body = {"model": "foe", "input": "Hello"} | more
        return client.post("/v1/responses", json=body, headers=headers(key))

    for stream in False, True:
        store = str(tmp_path / f"{stream}.db")
        with gateway(config=config, store=store) as client:
            send(client, "a", stream=stream)
        with gateway(config=config, store=store) as client:
            statuses = [
                send(client, key, previous_response_id="resp_1").status_code for key in "ba"
            ]
            statuses.append(send(client, "a", previous_response_id="resp_unknown").status_code)
        assert statuses == [400, 200, 400]


def test_what_is_written_from_a_store_is_as_private_as_it(configured, foe, tmp_path):
    config, store = configured(), tmp_path / "foe.db"
    with gateway(config=config, store=str(store), audit=1) as client:
        ask(client, "my salary")
    export, records, sheet = (tmp_path / name for name in ("a.jsonl", "b.jsonl", "c.csv"))
    export.touch(0o644)
    foe("export", store, "-o", export)
    foe("collect", store, "-c", config, "-o", records)
    foe("label", store, "-c", config, "-o", sheet)
    assert [path.stat().st_mode & 0o777 for path in (store, export, records, sheet)] == [0o600] * 4
