"""What a worker tells Prometheus."""

from collections.abc import Mapping
from functools import partial

from fastapi import Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    ProcessCollector,
    generate_latest,
)

from experts.host import Host

BUCKETS_S = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class WorkerMetrics:
    """A worker's counters, gauges and histograms."""

    def __init__(self, hosts: Mapping[str, Host]) -> None:
        self._registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, labelnames=["expert"], registry=registry)
        gauge = partial(Gauge, labelnames=["expert"], registry=registry)
        inputs = counter("foe_worker_inputs", "Inputs that got a result")
        failures = counter("foe_worker_failures", "Inputs whose result was an error")
        refusals = counter("foe_worker_refusals", "Inputs turned away with 429 or 503")
        latency = Histogram(
            "foe_worker_latency_seconds",
            "The time of a call, its wait included",
            ["expert"],
            registry=registry,
            buckets=BUCKETS_S,
        )
        self._inputs, self._failures, self._refusals = (
            {name: family.labels(name) for name in hosts} for family in (inputs, failures, refusals)
        )
        self._latency = {name: latency.labels(name) for name in hosts}
        depth = gauge("foe_worker_queue_depth", "Inputs taken and not yet answered")
        for name, host in hosts.items():
            depth.labels(name).set_function(partial(getattr, host, "waiting"))

    def answered(self, name: str, inputs: int, failures: int, latency_s: float) -> None:
        self._inputs[name].inc(inputs)
        self._failures[name].inc(failures)
        self._latency[name].observe(latency_s)

    def refused(self, name: str, inputs: int) -> None:
        self._refusals[name].inc(inputs)

    async def page(self) -> Response:
        return Response(generate_latest(self._registry), media_type=CONTENT_TYPE_LATEST)
