"""Named keys: their limits, and what each may see."""

import pytest

from tests.support.gateways import ask, gateway, headers, spend_in
from tests.support.servers import eventually

KEYS = "keys:\n  search: {key_env: SEARCH, limit: 12, period: day}\n  mail: {key_env: MAIL}\n"


@pytest.fixture(autouse=True)
def secrets(monkeypatch):
    for variable, secret in {"SEARCH": "s1,s2", "MAIL": "m", "FOE_API_KEY": "boss"}.items():
        monkeypatch.setenv(variable, secret)


def test_past_its_limit_a_key_is_refused_on_every_route_until_the_limit_is_raised(
    configured, store
):
    with gateway(config=(path := configured(KEYS)), store=store) as client:
        assert [ask(client, "a", key).status_code for key in (None, "x", "s1")] == [401, 401, 200]
        batch = {"json": {"inputs": ["a", "b"]}, "headers": headers("s2")}
        partly = client.post("/v1/predict/batch", **batch).json()["predictions"]
        assert [p.get("error", {}).get("status") for p in partly] == [None, 429]
        assert client.post("/v1/predict/batch", **batch).status_code == 429
        assert "limit of 12 a day" in ask(client, "a", "s1").json()["detail"]
        for stream in False, True:
            body = {"messages": [{"role": "user", "content": "a"}], "stream": stream}
            refused = client.post("/v1/chat/completions", json=body, headers=headers("s1"))
            error = refused.json()["error"]
            assert (refused.status_code, refused.headers["x-should-retry"]) == (429, "false")
            assert error["code"] == error["type"] == "insufficient_quota"
        assert [ask(client, "a", key).status_code for key in ("m", "boss")] == [200, 200]
        path.write_text(path.read_text().replace("limit: 12", "limit: 15"))
        eventually(lambda: ask(client, "a", "s1").status_code == 200)
    assert spend_in(store).keys == {"search": 15, "mail": 5, "default": 5}
    assert spend_in(store).requests == 5


def test_a_request_that_meets_the_limit_halfway_answers_with_what_it_has(
    configured, project, tmp_path
):
    config, store = configured(KEYS.replace("12", "2")), str(tmp_path / "foe.db")
    with gateway(bundle=project.bundle, config=config, store=store) as client:
        reply = ask(client, "a", "s1", all=True).json()
    assert (reply["stop"], reply["cost"], "dear" in reply["queried"]) == ("limit", 1.3, False)
    assert "has reached its limit" in reply["note"]


def test_a_key_sees_and_rates_only_its_own_traffic(configured, store):
    with gateway(config=configured(KEYS), store=store) as client:
        ids = [ask(client, "a", key).json()["request_id"] for key in ("s1", "m", "m")]

        def rate(key):
            body = {"request_id": ids[0], "score": 1}
            return client.post("/v1/feedback", json=body, headers=headers(key)).status_code

        def requests(key):
            return client.get("/v1/days", headers=headers(key)).json()["days"][0]["requests"]

        assert list(map(rate, ["m", "boss", "s2"])) == [404, 200, 200]
        assert list(map(requests, ["s1", "m", "boss"])) == [1, 2, 3]
        for key, sees_all in ("m", False), ("boss", True):
            assert ('"spend"' in client.get("/v1/experts", headers=headers(key)).text) == sees_all
            assert client.get("/metrics", headers=headers(key)).is_success == sees_all


def test_an_edit_revokes_a_key_but_never_opens_the_server(
    configured, tmp_path, monkeypatch, caplog
):
    monkeypatch.delenv("FOE_API_KEY")
    with gateway(config=configured(KEYS), store=str(tmp_path / "foe.db")) as client:
        configured("keys: {mail: {key_env: MAIL}}")
        eventually(lambda: client.get("/v1/bundle", headers=headers("s1")).status_code == 401)
        configured()
        eventually(lambda: "is refused" in caplog.text)
        assert ask(client, "a").status_code == 401
