"""What the console reads: requests, keys, next steps and troubles, and who may see which."""

import json
import shlex
from dataclasses import replace

import pytest

from foe_service.core.aio import AT_ONCE
from foe_service.rest.console import next_step
from tests.support import crowd
from tests.support.deployed import raise_alarm
from tests.support.gateways import ask, gateway, headers, spend_in
from tests.support.routes import KEYS, SECRETS, project_in, write_gateway
from tests.support.servers import eventually


@pytest.fixture
def keyed(tmp_path, project, monkeypatch):
    for variable, secret in SECRETS.items():
        monkeypatch.setenv(variable, secret)
    routes = {
        "tickets": project_in(tmp_path / "tickets", project.bundle) | {"audit": 1},
        "new": project_in(tmp_path / "new"),
    }
    return write_gateway(tmp_path, routes, keys=KEYS, limit={"amount": 98765})


def get(client, path, key="boss", **parameters):
    return client.get(f"/v1/{path}", params=parameters, headers=headers(key))


def listed(client, key="boss", **parameters):
    ids, before = [], {}
    while True:
        page = get(client, "requests", key, limit=7, **parameters, **before).json()
        ids += [request["request_id"] for request in page["requests"]]
        if not (before := page["next"] and {"before": page["next"]}):
            return ids


def test_each_filter_lists_its_requests_newest_first(keyed, store):
    odd = "nul \0 and é"
    with gateway(config=keyed, store=store) as client:
        sent = []
        for number in range(40):
            about = {"model": "new" if number % 5 == 0 else "tickets", "budget": 0.1}
            about |= {"conversation": odd} if number % 7 == 0 else {}
            key, item = "m" if number % 3 else "s", f"ticket {number}"
            reply = ask(client, item, key, **about).json()
            is_same = reply["output"] == _label(crowd.say("dear", item))
            sent.insert(0, reply | about | {"key": key, "disagreed": not is_same})
        eventually(
            lambda: sum(r["audited"] for r in get(client, "requests").json()["requests"]) == 32
        )

        def those(test):
            ids = [request["request_id"] for request in sent if test(request)]
            assert ids
            return ids

        assert listed(client) == those(bool)
        assert listed(client, route="new") == those(lambda r: r["model"] == "new")
        assert listed(client, "s") == those(lambda r: r["key"] == "s")
        assert client.get("/v1/requests?key=search", headers=headers("m")).json()["requests"] == []
        mail = client.get("/v1/requests?key=mail&route=new", headers=headers("boss")).json()
        assert [r["request_id"] for r in mail["requests"]] == those(
            lambda r: r["key"] == "m" and r["model"] == "new"
        )
        assert listed(client, conversation=odd) == those(lambda r: "conversation" in r)
        assert listed(client, disagreed=True) == those(lambda r: r["disagreed"])
        assert listed(client, max_confidence=0.7) == those(lambda r: (r["confidence"] or 1) <= 0.7)
        for bad in {"limit": 0}, {"before": "nobody"}, {"route": "\0"}, {"rout": "new"}:
            assert get(client, "requests", **bad).status_code == 422


def _label(said):
    return max(said["probs"], key=said["probs"].get)


def test_a_request_opens_with_each_calls_output_and_cost_and_its_feedback(keyed, tmp_path):
    item = "break twin <b>"
    with gateway(config=keyed, store=str(tmp_path / "foe.db")) as client:
        id = ask(client, "a", "m", model="tickets", budget=0.1).json()["request_id"]
        client.post(
            "/v1/feedback", json={"request_id": id, "target": "red"}, headers=headers("boss")
        )
        eventually(lambda: get(client, f"requests/{id}").json()["audited"])
        opened = get(client, f"requests/{id}", "m").json()
        assert (opened["input"], opened["feedback"]) == ("a", {"target": "red"})
        calls = {
            c["expert"]: (c["cost"], c.get("audit"), bool(c["output"])) for c in opened["calls"]
        }
        assert calls == {n: (cost, n != "cheap" or None, True) for n, cost in crowd.PRICES.items()}
        assert get(client, f"requests/{id}", "s").status_code == 404

        id = ask(client, item, "m", model="tickets", all=True).json()["request_id"]
        calls = get(client, f"requests/{id}").json()["calls"]
        failed = next(call for call in calls if call["outcome"] == "failed")
        assert (failed["expert"], failed["output"], "<b>" in failed["error"]) == (
            "twin",
            None,
            False,
        )


def test_a_named_key_sees_nothing_that_moves_with_anothers_spend(keyed, tmp_path):
    paths = "routes", "experts", "days", "keys", "requests", "review?route=tickets", "../metrics"
    with gateway(config=keyed, store=str(tmp_path / "foe.db")) as client:

        def seen():
            replies = [client.get(f"/v1/{path}", headers=headers("s")).json() for path in paths]
            for expert in replies[1]["experts"]:
                del expert["latency_ms"]
            return replies

        ask(client, "a", "s", model="new")
        before = seen()
        for number in range(10):
            ask(client, f"ticket {number}", "m", model="tickets")
        eventually(lambda: get(client, "days").json()["days"][0]["audited"] == 10)
        assert seen() == before
        assert "98765" not in json.dumps(before)
        (own,) = before[3]["keys"]
        assert (own["name"], own["spent"], own["left"], own["resets"][-3:]) == (
            "search",
            5,
            95,
            "-01",
        )


def test_the_figures_agree_with_each_other_and_with_foe_spend(keyed, store):
    with gateway(config=keyed, store=store) as client:
        client.gateway.shares_port = True
        for number in range(12):
            ask(
                client,
                f"ticket {number}",
                "sm"[number % 2],
                model=["new", "tickets"][number % 3 > 0],
            )
        eventually(lambda: sum(day["audited"] for day in get(client, "days").json()["days"]) == 8)
        eventually(lambda: not spend_in(store).reserved)
        routes, keys, experts = (get(client, path).json() for path in ("routes", "keys", "experts"))
        days = get(client, "days", route="tickets").json()["days"]
    spend = spend_in(store)
    assert {route["name"]: route["recent"]["spend"] for route in routes["routes"]} == spend.routes
    assert (routes["recent"]["saved"], keys["overall"]["spent"]) == (spend.saved, spend.total)
    assert {key["name"]: key["spent"] for key in keys["keys"] if key["spent"]} == spend.keys
    assert sum(day["spend"] for day in days) == pytest.approx(spend.routes["tickets"])
    assert sum(e["spend"] for e in experts["experts"]) == pytest.approx(spend.total - spend.audits)
    assert experts["saved"] == pytest.approx(spend.saved)


def test_a_repeated_input_is_audited_and_counts_once(keyed, tmp_path):
    with gateway(config=keyed, store=str(tmp_path / "foe.db")) as client:
        for _ in range(5):
            ask(client, "a", "m", model="tickets", all=True)
        eventually(lambda: all(r["audited"] for r in get(client, "requests").json()["requests"]))
        assert get(client, "review", route="tickets").json()["audits"] == 1


def test_a_key_that_is_revoked_during_a_batch_spends_no_more(keyed, tmp_path, monkeypatch):
    with gateway(config=keyed, store=(store := str(tmp_path / "foe.db"))) as client:
        finished, served = client.gateway.recorder.finished, client.gateway

        def revoking(*arguments):
            served.keyring = replace(served.keyring, keys={"search": served.keyring.keys["search"]})
            finished(*arguments)

        monkeypatch.setattr(served.recorder, "finished", revoking)
        body = {"model": "new", "inputs": ["a"] * 200}
        predictions = client.post("/v1/predict/batch", json=body, headers=headers("m")).json()
    assert "revoked" in predictions["predictions"][-1]["error"]["detail"]
    assert spend_in(store).requests == AT_ONCE


def step_of(client):
    return client.get("/v1/routes").json()["routes"][0]["next_step"]


def test_day_zero_counts_its_audits_and_gives_a_command_that_trains(
    tmp_path, store, foe, monkeypatch
):
    monkeypatch.setattr(next_step, "ENOUGH_TO_TRAIN", 30)
    monkeypatch.setenv("PGPASSWORD", "any")
    entry = project_in(folder := tmp_path / "my project") | {
        "bundle": "my project/bundle",
        "audit": 1,
    }
    (folder / "bundle").mkdir()
    with gateway(config=write_gateway(tmp_path, {"new": entry}), store=store) as client:
        assert "0 of the 30 audits" in step_of(client)["text"]
        for number in range(30):
            ask(client, f"ticket {number}")
        command = eventually(lambda: step_of(client)["command"])
        assert client.get("/v1/days").json()["days"][0]["agreement"] is None
        assert foe(*shlex.split(command)[1:], "--fuser", "vote", "--planner", "knn").status == 0
        assert eventually(lambda: client.get("/v1/routes").json()["routes"][0]["bundle"])
        assert step_of(client)["audits"] == 0


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "No audits will come"),
        ({"audit": 1, "no_store_inputs": True}, "--no-store-inputs"),
        ({"audit": 1, "audit_max_spend": 0.5}, "--audit-max-spend"),
    ],
)
def test_day_zero_says_why_no_audits_come(tmp_path, options, words):
    project_in(tmp_path)
    with gateway(config=tmp_path / "foe.yaml", store=str(tmp_path / "foe.db"), **options) as client:
        ask(client, "a")
        assert eventually(lambda: words in step_of(client)["text"])


def test_an_alarm_has_its_figures_and_troubles_only_its_own_route(keyed, tmp_path):
    with gateway(config=keyed, store=(store := str(tmp_path / "foe.db"))) as client:
        raise_alarm(store, "cheap", route="new")
        (trouble,) = eventually(lambda: get(client, "routes").json()["troubles"])
        assert trouble["route"] == "new"
        assert "was 90% before, and is about 32%" in trouble["detail"]
        assert "cheap" in ask(client, "a", "m", model="tickets", all=True).json()["queried"]
        (told,) = get(client, "routes", "m").json()["troubles"]
        assert told.keys() == {"route", "title", "since"}
