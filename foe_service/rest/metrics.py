"""What a server has done since it started, as Prometheus metrics."""

import math
from collections.abc import Callable, Iterable
from functools import cache
from itertools import compress
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    Metric,
    ProcessCollector,
    disable_created_metrics,
    generate_latest,
)

if TYPE_CHECKING:  # a worker needs none of these
    from foe_service.engine.request import State
    from foe_service.pool.pool import Pool
    from foe_service.store.writer import Writer

SECONDS = (0.001, 0.002, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)


class Registry(CollectorRegistry):
    """Makes metrics whose names begin with `foe_`.

    A counter or a histogram comes as a function from labels to their series. It remembers each
    series, since looking one up costs more than counting in it.
    """

    def __init__(self, with_process: bool = True) -> None:
        super().__init__()
        if with_process:
            ProcessCollector(registry=self)
        disable_created_metrics()

    def counter(self, name: str, meaning: str, *labels: str) -> Callable[..., Counter]:
        counter = Counter(name, meaning, labels, "foe", registry=self)
        return cache(counter.labels) if labels else lambda: counter

    def seconds(self, name: str, meaning: str, label: str) -> Callable[[str], Histogram]:
        histogram = Histogram(name, meaning, [label], "foe", registry=self, buckets=SECONDS)
        return cache(histogram.labels)

    def gauge(self, name: str, meaning: str, *labels: str) -> Gauge:
        return Gauge(name, meaning, labels, "foe", registry=self)

    def samples(self, name: str) -> list[Any]:
        """Return each series of a counter, with its labels and its value."""
        families = self.restricted_registry([f"foe_{name}_total"]).collect()
        return [sample for family in families for sample in family.samples]

    def labelled(self, **labels: str) -> list[Metric]:
        """Return the metrics, with these labels added to every series."""
        families = list(self.collect())
        for family in families:
            for sample in family.samples:
                sample.labels.update(labels)
        return families


def exposition(families: Iterable[Metric]) -> bytes:
    """Return the page that Prometheus reads. Metrics of one name are joined."""
    joined: dict[str, Metric] = {}
    for family in families:
        if (first := joined.setdefault(family.name, family)) is not family:
            first.samples += family.samples
    return generate_latest(SimpleNamespace(collect=joined.values))


class GatewayMetrics:
    """Those of the server and its store."""

    def __init__(self) -> None:
        self.registry = Registry()
        counter, seconds, gauge = self.registry.counter, self.registry.seconds, self.registry.gauge
        self._requests = counter("requests", "HTTP requests.", "route", "status")
        self._request_s = seconds("request_seconds", "Time to answer a request.", "route")
        self.reloads = counter("config_reloads", "Changes to the config.", "outcome")
        self._store_up = gauge("store_up", "Whether the store's last write succeeded.", "store")
        self._waiting = gauge("store_waiting", "Records not yet written.", "store")
        self._lost = gauge("store_lost", "Records dropped for want of room to wait.", "store")

    def served(self, route: str, status: int, took_s: float) -> None:
        self._requests(route, status).inc()
        self._request_s(route).observe(took_s)

    def look_at(self, writer: "Writer") -> None:
        kind = writer.store.engine.dialect.name
        self._store_up.labels(kind).set(not writer.failure)
        self._waiting.labels(kind).set(writer.waiting)
        self._lost.labels(kind).set(writer.lost)


class RouteMetrics:
    """Those of one route's requests, experts and audits."""

    def __init__(self) -> None:
        self.registry = Registry(with_process=False)
        counter, seconds, gauge = self.registry.counter, self.registry.seconds, self.registry.gauge
        self._predictions = counter("predictions", "Inputs, by why asking stopped.", "stop")
        self._calls = counter("expert_calls", "Charged calls.", "expert", "outcome")
        self._capped = counter(
            "expert_capped_calls", "Charged calls under a lowered token cap.", "expert", "cap"
        )
        self._repeats = counter("expert_repeat_calls", "Charged samples after the first.", "expert")
        self._not_run = counter("expert_calls_not_run", "Free calls, which never ran.", "expert")
        self._probes = counter("expert_probes", "Calls made to test an expert.", "expert")
        self._call_s = seconds("expert_seconds", "Time that a charged call took.", "expert")
        self._spend = counter("spend", "What requests were charged.", "expert")
        self._probe_spend = counter("probe_spend", "What probes cost.", "expert")
        self._savings = counter("savings", "What asking everyone would have cost on top.")
        self._baseline = counter("baseline_spend", "What the reference alone would have cost.")
        self._audits = counter("audits", "Audits, by how they ended.", "outcome")
        self._audit_spend = counter("audit_spend", "What audits cost.", "expert")
        self._reloads = {
            what: counter(f"{what}_reloads", f"Changes to the {what}.", "outcome")
            for what in ("bundle", "config")
        }
        self._alarms = gauge("alarm", "1 for each alarm that stands.", "kind", "subject")
        self._up = gauge("route_up", "Whether the route has been loaded.")
        self._replicas = gauge("expert_replicas", "Configured replicas.", "expert")
        self._open = gauge("breakers_open", "Replicas that are out of service.", "expert")

    def predicted(self, state: "State", stop: str, baseline: str) -> None:
        self._predictions(stop).inc()
        for attempt in state.attempts:
            name, sample, token_cap = attempt.call
            if not attempt.ran:
                self._not_run(name).inc()
                continue
            self._calls(name, attempt.outcome).inc()
            if token_cap:
                self._capped(name, token_cap).inc()
            if sample > 1:
                self._repeats(name).inc()
            self._call_s(name).observe(attempt.took_s)
            self._spend(name).inc(attempt.cost)
        self._baseline().inc(state.baseline_cost(baseline))
        if state.outputs:
            prices = compress(state.terms.estimate.expected.tolist(), state.terms.able.tolist())
            self._savings().inc(max(sum(prices) - state.spent, 0))

    def reloaded(self, what: str, outcome: str) -> None:
        self._reloads[what](outcome).inc()

    def probed(self, name: str, cost: float) -> None:
        self._probes(name).inc()
        self._probe_spend(name).inc(cost)

    def audited(self, outcome: str) -> None:
        self._audits(outcome).inc()

    def spent_on_audit(self, name: str, cost: float) -> None:
        self._audit_spend(name).inc(cost)

    def look_at(self, pool: "Pool | None", alarms: Iterable[tuple[str, str]] = ()) -> None:
        """Set the gauges. A route that could not be loaded has no `pool`."""
        self._up.set(pool is not None)
        self._alarms.clear()
        for alarm in alarms:
            self._alarms.labels(*alarm).set(1)
        self._replicas.clear()
        self._open.clear()
        for name, replica_set in (pool or {}).items():
            self._replicas.labels(name).set(len(replica_set.replicas))
            self._open.labels(name).set(sum(r.health.is_down for r in replica_set.replicas))

    def spend_by_expert(self) -> dict[str, float]:
        return {sample.labels["expert"]: sample.value for sample in self.registry.samples("spend")}

    def totals(self) -> dict[str, float]:
        def total(name: str) -> float:
            return math.fsum(sample.value for sample in self.registry.samples(name))

        spent = {name: total(name) for name in ("spend", "probe_spend", "audit_spend")}
        saved = total("baseline_spend") - sum(spent.values())
        return {"predictions": total("predictions"), **spent, "saved": saved}
