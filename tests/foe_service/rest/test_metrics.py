from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

import foe_service
from foe_service.bundle.folder import load_bundle
from foe_service.config.loader import config_of
from foe_service.engine.trained import TrainedRoute
from foe_service.rest.app import create_app
from foe_service.rest.options import GatewayOptions
from tests.support import verbose_model
from tests.support.gateways import gateway_of
from tests.support.provider import completion


def test_samples_count_under_their_expert_and_a_cut_is_no_failure(provider, tmp_path):
    live = {"kind": "openai", "url": provider.url, "model": "m", "temperature": 1}
    config = verbose_model.config(**live, breaker_failures=1)
    foe_service.train(verbose_model.records(300), tmp_path, config, fuser="agreement")
    provider.says(completion("", (35, 15), "length"), completion("Yes.", (35, 7)))
    route = TrainedRoute(load_bundle(tmp_path), config_of(config))
    gateway = gateway_of(route, GatewayOptions(bundle=tmp_path))
    least = route.resolver.curve.frontier[0].cost
    with TestClient(create_app(gateway)) as client:
        said = client.post("/v1/predict", json={"input": "Well?", "budget": least}).json()
        (expert,) = client.get("/v1/experts").json()["experts"]
        families = text_string_to_metric_families(client.get("/metrics").text)
    counts = {(s.name, *sorted(s.labels.values())): s.value for f in families for s in f.samples}
    calls, capped = len(said["queried"]), list(said["token_caps"].values()).count(15)
    assert counts["foe_expert_calls_total", "chat", "cut_off"] == 1
    assert counts["foe_expert_calls_total", "chat", "ok"] == calls - 1
    assert counts["foe_expert_repeat_calls_total", "chat"] == calls - 1
    assert counts["foe_expert_capped_calls_total", "15", "chat"] == capped
    assert (expert["samples"], expert["token_caps"][-1]) == (3, 15)
    assert (expert["status"], expert["calls"], expert["failures"]) == ("ok", calls, 0)
