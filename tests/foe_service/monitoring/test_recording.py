"""What a gateway stores: requests, audits and feedback, and for how long."""

import json
import re
import time
from pathlib import Path

import pytest

from foe_service.monitoring import recorder
from tests.support import crowd
from tests.support.gateways import ask, gateway, rows_in, spend_in
from tests.support.servers import eventually

EVERYONE = sum(crowd.PRICES.values())


def test_with_no_bundle_the_reference_answers_and_audits_are_charged_apart(configured, store):
    with gateway(config=configured(), store=store, audit=1) as client:
        replies = [ask(client, f"ticket {n}", id=str(n), budget=1).json() for n in range(20)]
    rows, spend = rows_in(store), spend_in(store)
    for reply, row in zip(replies, rows, strict=True):
        said = crowd.say("dear", row["input"])["probs"]
        assert reply["output"] == row["answer"] == max(said, key=said.get)
        assert (reply["queried"], reply["cost"], reply["bundle"]) == (["dear"], 5, None)
        assert (row["id"], row["caller_id"]) == (reply["request_id"], reply["id"])
        assert (row["audited"], set(row["outputs"])) == (True, set(crowd.PRICES))
        assert all(output["latency_ms"] >= 0 for output in row["outputs"].values())
    assert (spend.keys, spend.audits, spend.saved) == ({"default": 100}, 26, -26)
    assert spend.experts == {name: 20 * price for name, price in crowd.PRICES.items()}


def test_savings_are_against_the_reference_and_survive_a_restart(configured, project, store):
    costs = []
    for start in 0, 30:
        with gateway(bundle=project.bundle, config=configured(), store=store) as client:
            body = {"inputs": [f"ticket {start + n}" for n in range(30)], "budget": 1}
            batch = client.post("/v1/predict/batch", json=body, headers={"X-Request-ID": "same"})
            costs += [prediction["cost"] for prediction in batch.json()["predictions"]]
            live, served = (client.get(f"/v1/{route}").json() for route in ("experts", "bundle"))
    assert (live["saved"], live["saved_against"]) == (pytest.approx(150 - sum(costs[30:])), "dear")
    assert spend_in(store).saved == pytest.approx(300 - sum(costs))
    checksum = json.loads((project.bundle / "manifest.json").read_text())["sha256"]
    assert {row["bundle"] for row in rows_in(store)} == {checksum, served["checksum"]}
    assert len({row["id"] for row in rows_in(store)}) == 60


def test_audits_stay_under_their_cap_for_the_day_across_restarts(configured, store):
    for _ in range(2):
        with gateway(config=configured(), store=store, audit=1, audit_max_spend=10) as client:
            client.post("/v1/predict/batch", json={"inputs": list("abcdefghijklmnopqrst")})
    assert (spend_in(store).audits, spend_in(store).reserved) == (pytest.approx(7 * 1.3), {})
    assert sorted(len(row["outputs"]) for row in rows_in(store)) == [1] * 33 + [4] * 7


def test_no_reply_waits_for_an_audit_or_for_the_slots_that_audits_hold(project, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import crowd, threading\ngo, waiting = threading.Event(), []\n"
        "def dear(inputs):\n    if 'urgent' not in inputs:\n        waiting.append(1)\n"
        "        go.wait()\n    return crowd.dear(inputs)\n"
    )
    path = crowd.write_config(tmp_path)
    path.write_text(path.read_text().replace("crowd:dear", "slow:dear"))
    store = str(tmp_path / "foe.db")
    with gateway(bundle=project.bundle, config=path, store=store, audit=1) as client:
        import slow

        for number in range(12):
            assert ask(client, f"ticket {number}", max_cost=1).json()["output"]
        eventually(lambda: len(slow.waiting) == 3)
        assert "dear" not in ask(client, "urgent", all=True).json()["failed"]
        slow.go.set()
    assert all(row["audited"] for row in rows_in(store))


def test_the_latest_feedback_stands_in_the_record_and_in_the_days(configured, store):
    with gateway(config=configured(), store=store) as client:
        first, second = (ask(client, item).json() for item in ("a", "b"))

        def send(reply, **said):
            return client.post("/v1/feedback", json={"request_id": reply["request_id"], **said})

        assert send(first, score=0).status_code == 200
        assert send(first, target=first["output"].upper()).status_code == 200
        assert send(second, score=0.5).status_code == 200
        for said in {}, {"score": 2}, {"score": 1, "target": "red"}, {"target": "mauve"}:
            assert send(second, **said).status_code == 422
        assert "`target` is empty" in send(second, target=" ").json()["detail"]
        assert send({"request_id": "unknown"}, score=1).status_code == 404
        (day,) = client.get("/v1/days").json()["days"]
    assert (day["requests"], day["rated"], day["rating"]) == (2, 2, 0.75)
    said = [(row.get("target"), row.get("feedback_score")) for row in rows_in(store)]
    assert said == [(first["output"], None), (None, 0.5)]


def test_a_wrong_number_of_days_is_named(configured, tmp_path):
    with gateway(config=configured(), store=str(tmp_path / "foe.db")) as client:
        for last in "0", "many":
            reply = client.get("/v1/days", params={"last": last})
            assert (reply.status_code, reply.json()["detail"][:12]) == (422, "last: should")


def test_check_and_compare_read_a_store_by_its_url(configured, project, postgres, foe):
    config, store = configured(), postgres.new_database()
    with gateway(config=config, store=store, audit=1) as client:
        client.post("/v1/predict/batch", json={"inputs": list("abcdefghij")})
    assert foe("check", store, "-c", config).status == 0
    table = foe("compare", project.bundle, store, "-c", config).stdout
    assert re.match(r"agreement .*expert dear +100.0%", table, re.DOTALL)


def bytes_in(folder):
    return b"".join(path.read_bytes() for path in Path(folder).glob("foe.db*"))


def test_without_inputs_only_the_accounts_are_kept(configured, tmp_path, foe):
    store = str(tmp_path / "foe.db")
    with gateway(config=configured(), store=store, audit=1, no_store_inputs=True) as client:
        id = ask(client, "a private matter", id="a private id").json()["request_id"]
        refused = client.post("/v1/feedback", json={"request_id": id, "target": "green"})
        assert client.post("/v1/feedback", json={"request_id": id, "score": 1}).status_code == 200
    assert "--no-store-inputs" in refused.json()["detail"]
    assert not any(word in bytes_in(tmp_path) for word in (b"private", b"green", b"blue"))
    assert spend_in(store).total == pytest.approx(EVERYONE)
    assert "--no-store-inputs" in foe("export", store, "-o", tmp_path / "out.jsonl").stderr
    ran = foe("train", store, "-c", configured(), "-o", tmp_path / "bundle")
    assert (ran.status, "and without --no-store-inputs" in ran.stderr) == (2, True)


def test_old_traffic_is_deleted_and_its_spend_is_not(configured, store, tmp_path, monkeypatch):
    now = time.time()
    with gateway(config=configured(), store=store) as client:
        for age, item in (31, "long ago"), (29, "lately"):
            with monkeypatch.context() as then:
                then.setattr(time, "time", lambda age=age: now - age * recorder.DAY_S)
                ask(client, item)
    with gateway(config=configured(), store=store, keep_days=30):
        eventually(lambda: len(rows_in(store)) == 1)
        eventually(lambda: b"long ago" not in bytes_in(tmp_path))
    assert (rows_in(store)[0]["input"], spend_in(store).total) == ("lately", 10)


def test_a_store_that_is_down_refuses_only_a_key_with_a_limit_and_loses_nothing(
    configured, postgres, monkeypatch
):
    monkeypatch.setenv("FREE", "free")
    monkeypatch.setenv("HELD", "held")
    monkeypatch.setenv("FOE_API_KEY", "boss")
    keys = "keys: {free: {key_env: FREE}, held: {key_env: HELD, limit: 100}}"
    with gateway(config=configured(keys), store=(store := postgres.new_database())) as client:
        postgres.stop()
        try:
            assert [ask(client, "a", key).status_code for key in ("free", "held")] == [200, 503]
            metrics = client.get("/metrics", headers={"Authorization": "Bearer boss"}).text
        finally:
            postgres.start()
        eventually(lambda: ask(client, "b", "held").status_code == 200)
    assert 'foe_store_up{store="postgresql"} 0.0' in metrics
    assert [(row["input"], row["key"]) for row in rows_in(store)] == [("a", "free"), ("b", "held")]


@pytest.mark.parametrize(
    ("more", "flags", "words"),
    [
        ("", ["--reference", "deer"], "did you mean 'dear'"),
        ("", ["BUNDLE", "--audit", "0.1"], "--audit needs a store"),
        ("", ["BUNDLE", "--audit-max-spend", "0"], "--audit-max-spend needs a store"),
        ("", ["--keep-days", "0"], "--keep-days: should be a number of days above 0"),
        ("", ["--audit", "10"], "from 0 to 1"),
        ("", ["--store", "no/such/foe.db"], "No such file"),
        ("keys: {a: {key_env: UNSET_KEY}}", [], "is not set"),
        ("keys: {a: {key_env: HOME, limit: 1}}", ["BUNDLE"], "serve with --store"),
        ("keys: {a: {key_env: HOME}, b: {key_env: HOME}}", [], "the same secret"),
        ("keys: {a: {key_env: sk-secret}}", [], "not hold the key"),
        ("keys: {a: {key: sk-secret}}", [], "variable in `key_env`"),
        ("keys: {a: {key_env: $HOME}}", [], "with no $"),
        ("keys: {a: {key_env: '${UNSET_KEY:-secret}'}}", [], "its bare name"),
        ("keys: {a: {key_env: HOME, limit: }}", [], "`limit` needs an amount"),
        ("keys: {a: {key_env: HOME, period: day}}", [], "`limit` needs an amount"),
        ("keys: {a: {key_env: HOME, limit: 1, period: week}}", [], "'day', 'month' or 'total'"),
    ],
)
def test_what_cannot_be_served_says_why(configured, project, foe, monkeypatch, more, flags, words):
    monkeypatch.chdir(configured(more).parent)
    ran = foe("serve", "--port", 0, *(project.bundle if f == "BUNDLE" else f for f in flags))
    assert (ran.status, words in ran.stderr, "sk-secret" in ran.stderr) == (2, True, False)
