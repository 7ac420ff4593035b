"""What a gateway has done since it started, as Prometheus metrics."""

from collections.abc import Iterable
from itertools import compress
from types import SimpleNamespace

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector, generate_latest

from foe_service.engine.request import Request
from foe_service.pool.pool import Pool
from foe_service.rest.counters import Counter, Seconds
from foe_service.store.writer import Writer


class Metrics:
    """The gateway's counters, gauges and histograms."""

    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            registry.register(made := Counter(f"foe_{name}", meaning, labels))
            return made

        def seconds(name: str, meaning: str, label: str) -> Seconds:
            registry.register(made := Seconds(f"foe_{name}", meaning, label))
            return made

        def gauge(name: str, meaning: str, *labels: str) -> Gauge:
            return Gauge(name, meaning, labels, "foe", registry=registry)

        self._requests = counter("requests", "HTTP requests.", "route", "status")
        self._request_s = seconds("request_seconds", "Time to answer a request.", "route")
        self._predictions = counter("predictions", "Inputs, by why asking stopped.", "stop")
        self._calls = counter("expert_calls", "Charged calls.", "expert", "outcome")
        self._capped = counter(
            "expert_capped_calls", "Charged calls under a lowered token cap.", "expert", "cap"
        )
        self._repeats = counter("expert_repeat_calls", "Charged samples after the first.", "expert")
        self._unrun = counter(
            "expert_calls_not_run", "Calls that never ran, and are free.", "expert"
        )
        self._probes = counter("expert_probes", "Calls made to test an expert.", "expert")
        self._call_s = seconds("expert_seconds", "Time that a charged call took.", "expert")
        self._spend = counter("spend", "What requests were charged.", "expert")
        self._probe_spend = counter("probe_spend", "What probes cost.", "expert")
        self._savings = counter("savings", "What asking everyone would have cost on top.")
        self._baseline = counter("baseline_spend", "What the reference alone would have cost.")
        self._audits = counter("audits", "Audits, by how they ended.", "outcome")
        self._audit_spend = counter("audit_spend", "What audits cost.", "expert")
        self._alarms = gauge("alarm", "1 for each alarm that stands.", "kind", "subject")
        self._store = {
            "up": gauge("store_up", "Whether the last write to the store succeeded.", "store"),
            "waiting": gauge("store_waiting", "Records not yet written.", "store"),
            "lost": gauge("store_lost", "Records dropped for want of room to wait.", "store"),
        }
        self._replicas = gauge("expert_replicas", "Configured replicas.", "expert")
        self._open = gauge(
            "breakers_open", "Replicas that their breaker keeps out of service.", "expert"
        )
        self._reloads = {
            what: counter(f"{what}_reloads", f"Changes to the {what}.", "outcome")
            for what in ("bundle", "config")
        }

    def served(self, route: str, status: int, took_s: float) -> None:
        self._requests.by[route, status] += 1
        self._request_s.observe(route, took_s)

    def predicted(self, request: Request, stop: str) -> None:
        self._predictions.by[(stop,)] += 1
        samples = request.resolver.bundle.samples
        for attempt in request.attempts:
            name, sample = samples[attempt.expert]
            if not attempt.ran:
                self._unrun.by[(name,)] += 1
                continue
            outcome = "cut_off" if attempt.cut else "failed" if attempt.failed else "ok"
            self._calls.by[name, outcome] += 1
            if attempt.token_cap:
                self._capped.by[name, attempt.token_cap] += 1
            if sample > 1:
                self._repeats.by[(name,)] += 1
            self._call_s.observe(name, attempt.took_s)
            self._spend.by[(name,)] += attempt.cost
        self._baseline.by[()] += request.baseline_cost
        if request.outputs:
            available = request.resolver.cost_model.available.tolist()
            prices = compress(request.estimate.expected.tolist(), available)
            self._savings.by[()] += max(sum(prices) - request.spent, 0)

    def reloaded(self, what: str, outcome: str) -> None:
        self._reloads[what].by[(outcome,)] += 1

    def probed(self, name: str, cost: float) -> None:
        self._probes.by[(name,)] += 1
        self._probe_spend.by[(name,)] += cost

    def audited(self, outcome: str) -> None:
        self._audits.by[(outcome,)] += 1

    def spent_on_audit(self, name: str, cost: float) -> None:
        self._audit_spend.by[(name,)] += cost

    def look_at_store(self, writer: Writer, alarms: Iterable[tuple[str, str]]) -> None:
        kind = writer.store.engine.dialect.name
        now = {"up": not writer.failure, "waiting": writer.waiting, "lost": writer.lost}
        for name, gauge in self._store.items():
            gauge.labels(kind).set(now[name])
        self._alarms.clear()
        for alarm in alarms:
            self._alarms.labels(*alarm).set(1)

    def text(self, process: int | None) -> bytes:
        """Processes that share a port are scraped by turns, so each has series of its own."""
        families = list(self.registry.collect())
        for sample in (s for family in families for s in family.samples) if process else ():
            sample.labels["process"] = str(process)
        return generate_latest(SimpleNamespace(collect=lambda: families))

    def look_at(self, pool: Pool) -> None:
        self._replicas.clear()
        self._open.clear()
        for name, replica_set in pool.items():
            self._replicas.labels(name).set(len(replica_set.replicas))
            self._open.labels(name).set(sum(r.health.is_down for r in replica_set.replicas))

    def spend_by_expert(self) -> dict[object, float]:
        return {name: total for (name,), total in self._spend.by.items()}

    def totals(self) -> dict[str, float]:
        spent = {"spend": self._spend, "probe_spend": self._probe_spend}
        spent["audit_spend"] = self._audit_spend
        totals = {name: counter.total for name, counter in spent.items()}
        saved = self._baseline.total - sum(totals.values())
        return {"predictions": self._predictions.total, **totals, "saved": saved}
