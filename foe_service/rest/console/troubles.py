"""What is wrong just now, why, and what to do about it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from foe_service.engine.route import Route
from foe_service.pool.pool import ReplicaSet
from foe_service.rest.console.next_step import check_command, refresh_command
from foe_service.rest.gateway import Gateway
from foe_service.rest.served import ServedRoute
from foe_service.store.events import Alarm, Raised

_ADVICE = {
    "expert": "Requests do without it until audits show that it has recovered. Look at its model "
    "and its provider. If it has changed for good, refresh the bundle.",
    "failing": "Try it, and mend its settings.",
    "quality": "Review some disagreements to see whether answers are really worse. Raise the "
    "budget meanwhile, and refresh the bundle once there are new audits.",
    "inputs": "Look at the latest requests. If they are here to stay, refresh the bundle.",
}


class Trouble(NamedTuple):
    """One thing that is wrong. Only its title is fit for every caller to see."""

    route: str | None
    title: str
    detail: str
    advice: str
    command: str | None = None
    since: float | None = None

    def for_any_key(self) -> dict[str, Any]:
        return {"route": self.route, "title": self.title, "since": self.since}


def gateway_troubles(
    gateway: Gateway, has_read_store: bool, left: float | None
) -> Iterator[Trouble]:
    if gateway.refusal:
        advice = "The last good one is still served. Mend the file, and it is taken up."
        yield Trouble(None, "The gateway file was refused", gateway.refusal, advice)
    if gateway.recorder and not has_read_store:
        cause = gateway.recorder.writer.failure or "It cannot be read."
        advice = "Records wait in memory until it is back. Requests under a limit get 503."
        yield Trouble(None, "The store is out of reach", cause, advice)
    is_limited = left == 0 or (
        left is not None and gateway.recorder and gateway.recorder.is_limited
    )
    if is_limited and (cap := gateway.keyring.overall):
        detail = f"{left:g} of {cap.amount:g} is left, and a request that may cost more gets 429."
        advice = f"Raise `limit` in {gateway.options.config}, or wait for it to reset."
        yield Trouble(None, "The overall limit is reached", detail, advice)


def route_troubles(gateway: Gateway, served: ServedRoute) -> Iterator[Trouble]:
    route = served.route
    for what, cause in served.refusals.items():
        title = f"The new {what} was refused" if route else "The route cannot be loaded"
        meanwhile = "The last good one is still served." if route else "Its requests get 503."
        yield Trouble(served.name, title, cause, f"{meanwhile} Mend it, and it is taken up.")
    for expert in route.started.values() if route else ():
        if expert.is_down or not expert.alive:
            yield _down(served, expert)
    for alarm, raised in served.auditor.alarms.items() if served.auditor else ():
        is_failing = alarm.kind == "failing" or not (route and route.bundle)
        command = check_command(served) if is_failing else refresh_command(gateway, served)
        title, figures = alarm.message(), _figures(alarm, raised, route)
        yield Trouble(served.name, title, figures, _ADVICE[alarm.kind], command, raised.time)


def _down(served: ServedRoute, expert: ReplicaSet) -> Trouble:
    title = f"The expert {expert.name} is down"
    if not expert.alive:
        return Trouble(served.name, title, "Its model has died.", "Restart the gateway.")
    causes = dict.fromkeys(replica.health.cause for replica in expert.replicas)
    advice = "It is tried again by itself, and any others answer meanwhile. This tries it now."
    return Trouble(
        served.name, title, f"Its last failure: {'; '.join(causes)}", advice, check_command(served)
    )


def _figures(alarm: Alarm, raised: Raised, route: Route | None) -> str:
    if alarm.kind == "failing":
        return f"It has answered about {raised.now:.0%} of its recent audits."
    if alarm.kind == "inputs":
        before, now = 1 - raised.before, 1 - raised.now
        return f"{before:.0%} of inputs were so in training, and about {now:.0%} are now."
    measure = "Its agreement with the others" if alarm.kind == "expert" else "Agreement"
    if alarm.subject and route and route.bundle and route.bundle.truth.is_model_labelled:
        measure = "The judge's score"
    return (
        f"{measure} was {raised.before:.0%} before, and is about {raised.now:.0%} in recent audits."
    )
