"""Traces, as a collector on loopback receives them from OpenTelemetry's own exporter."""

from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from foe_service.core.errors import InputError
from tests.support import llms
from tests.support.gateways import gateway
from tests.support.provider import completion, refused

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HEADERS = {"traceparent": f"00-{TRACE}-{PARENT}-01", "tracestate": "maker=7"}
CHAT = {"messages": [{"role": "user", "content": "my secret"}], "foe": {"all": True}}


@pytest.fixture
def collected(monkeypatch):
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            bodies.append(self.rfile.read(int(self.headers["Content-Length"])))
            self.send_response(200)
            self.end_headers()

    bodies = []
    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield bodies
        server.shutdown()


def attributes(span):
    return {a.key: getattr(a.value, a.value.WhichOneof("value")) for a in span.attributes}


def test_a_request_and_each_call_have_a_span_with_cost_and_no_text(
    collected, llm_project, provider
):
    said = completion("their secret", usage=(17, 5))
    provider.does(
        lambda body: refused(400, message="a secret") if body["model"] == "small" else said
    )
    with gateway(bundle=llm_project.bundle, config=llm_project.config) as client:
        foe = client.post("/v1/chat/completions", json=CHAT, headers=HEADERS).json()["foe"]
        passed_on = provider.last[1]["traceparent"]
    assert b"secret" not in b"".join(collected)
    (resource,) = ExportTraceServiceRequest.FromString(b"".join(collected)).resource_spans
    assert attributes(resource.resource)["service.name"] == "foe-service"
    spans = {span.name: span for span in resource.scope_spans[0].spans}
    request = spans.pop("chat foe")
    assert (request.trace_id.hex(), request.parent_span_id.hex()) == (TRACE, PARENT)
    assert attributes(request)["foe.cost"] == pytest.approx(foe["cost"])
    assert attributes(request)["foe.request_id"] == foe["request_id"]
    assert {span.parent_span_id for span in spans.values()} == {request.span_id}
    assert passed_on in {f"00-{TRACE}-{span.span_id.hex()}-01" for span in spans.values()}
    assert "error.type" in attributes(spans["chat small"])
    assert attributes(spans["chat large"]) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "openai",
        "gen_ai.request.model": "large",
        "gen_ai.usage.input_tokens": 17,
        "gen_ai.usage.output_tokens": 5,
        "foe.expert": "large",
        "foe.cost": pytest.approx(llms.bill("large", 17, 5)),
    }


@pytest.mark.parametrize("given", [HEADERS, {"traceparent": "nonsense"}])
def test_without_an_exporter_a_sound_trace_context_is_passed_on_as_it_came(
    llm_project, provider, given
):
    provider.says(completion("right"))
    with gateway(bundle=llm_project.bundle, config=llm_project.config) as client:
        client.post("/v1/chat/completions", json=CHAT, headers=given)
    got = {name: value for name, value in provider.last[1].items() if name.lower() in HEADERS}
    assert got == (HEADERS if given is HEADERS else {})


def test_an_exporter_that_is_not_installed_is_named(llm_project, monkeypatch):
    monkeypatch.setenv("OTEL_TRACES_EXPORTER", "zipkin_json")
    with pytest.raises(InputError, match="install opentelemetry-exporter-zipkin-json"):
        gateway(bundle=llm_project.bundle).__enter__()
