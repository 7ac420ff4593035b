"""What a route's operator should do next, in plain words and with the command."""

import shlex
from datetime import datetime
from typing import NamedTuple, Self

from sqlalchemy import Connection

from foe_service.core.constants import DEFAULT_STORE
from foe_service.engine.route import Route
from foe_service.monitoring.auditor import SKIPPED
from foe_service.monitoring.review import MIN_LABELLED, why_no_review
from foe_service.rest.gateway import Gateway
from foe_service.rest.served import ServedRoute
from foe_service.store.address import Address
from foe_service.store.events import last_bundles
from foe_service.store.requests import count_audits
from foe_service.store.reviews import count_reviews

# Training takes 20 rows, but with so few it finds little that is safe to save.
ENOUGH_TO_TRAIN = 300
ENOUGH_TO_REFRESH = 300  # audits that the bundle has not seen; an alarm halves it


class Progress(NamedTuple):
    """What the store says of a route."""

    since: float | None  # when it took up the bundle that it serves
    audits: int  # that are new to that bundle
    disagreed: int
    reviewed: int

    @classmethod
    def read(cls, connection: Connection, served: ServedRoute) -> Self:
        if not (route := served.route):
            return cls(None, 0, 0, 0)
        checksum, until = route.checksum or "", route.training["trained_until"]
        taken = last_bundles(connection, served.name, 1)
        since = taken[0].time if taken and taken[0].checksum == checksum else None
        trained_at = datetime.fromisoformat(until).timestamp() + 1e-6 if until else 0
        audits = count_audits(connection, served.name, trained_at)
        return cls(since, audits, *count_reviews(connection, served.name, checksum))


class Step(NamedTuple):
    """Something to do. If it waits for audits, it counts them."""

    text: str
    command: str | None = None
    audits: int | None = None
    needed: int | None = None


def next_step(gateway: Gateway, served: ServedRoute, progress: Progress | None) -> Step | None:
    if not (route := served.route) or not route.users_pool:
        return None
    if gateway.recorder is None:
        text = "Nothing is stored, so quality is not watched. Restart with a store and audits."
        return Step(text, _serve_command(gateway, "--store", DEFAULT_STORE, "--audit", "0.05"))
    if progress is None:
        return None
    if route.bundle:
        return _with_a_bundle(gateway, served, route, progress)
    counts = progress.audits, ENOUGH_TO_TRAIN
    if progress.audits >= ENOUGH_TO_TRAIN and not gateway.options.no_store_inputs:
        return Step(_how_to_train(gateway, served), train_command(gateway, served), *counts)
    stored = (
        f"{progress.audits:,} of the {ENOUGH_TO_TRAIN} audits that a first bundle needs are stored."
    )
    if obstacle := _why_no_audits(gateway, served, route):
        return Step(f"{stored} {obstacle.text}", obstacle.command, *counts)
    requests = round((ENOUGH_TO_TRAIN - progress.audits) / served.audit_share)
    return Step(
        f"{stored} The rest will come with about {requests:,} more requests.", None, *counts
    )


def _with_a_bundle(gateway: Gateway, served: ServedRoute, route: Route, progress: Progress) -> Step:
    is_alarmed = bool(served.auditor and served.auditor.alarms)
    needed = ENOUGH_TO_REFRESH // (2 if is_alarmed else 1)
    unreviewed = progress.disagreed - progress.reviewed
    is_due = progress.audits >= needed and not gateway.options.no_store_inputs
    wants_review = unreviewed and progress.reviewed < MIN_LABELLED and not why_no_review(route)
    if wants_review and not (is_alarmed or gateway.options.no_store_inputs):
        text = (
            f"The bundle and the reference have disagreed on {progress.disagreed:,} of the audits."
        )
        return Step(f"{text} Say under Review who was right, to learn if it is as accurate.")
    if is_due:
        text = f"{progress.audits:,} audits are new to this bundle. A refresh trains on them, "
        return Step(
            f"{text}and replaces it only with a better one.", refresh_command(gateway, served)
        )
    if obstacle := _why_no_audits(gateway, served, route):
        return obstacle
    text = f"Nothing for now. A refresh is worth trying at {needed} new audits"
    return Step(f"{text}, and there are {progress.audits:,}.", None, progress.audits, needed)


def _why_no_audits(gateway: Gateway, served: ServedRoute, route: Route) -> Step | None:
    if gateway.options.no_store_inputs:
        return Step("With --no-store-inputs, no audit can be trained on. Restart without it.")
    live = sum(bool(spec.kind) for spec in route.config.experts.values())
    if live < 2 and not route.config.wants_student:
        return Step(
            f"There is no other expert to compare. Add one with a `kind` to {route.config.path}."
        )
    if not served.audit_share and gateway.file:
        return Step(f"No audits will come. Give this route `audit: 0.1` in {gateway.file}.")
    if not served.audit_share:
        return Step(
            "No audits will come. Restart with --audit.", _serve_command(gateway, "--audit", "0.1")
        )
    if served.auditor and served.auditor.skipped:
        return Step(f"{SKIPPED[served.auditor.skipped]}.")
    return None


def _how_to_train(gateway: Gateway, served: ServedRoute) -> str:
    text = "There are enough audits. Train the first bundle"
    if served.entry.bundle:
        return f"{text}, and the gateway will take it up by itself."
    if gateway.file:
        return f"{text}, and then name its folder as this route's `bundle` in {gateway.file}."
    return f"{text}, and then restart with its folder, as in `foe serve bundle`."


def train_command(gateway: Gateway, served: ServedRoute) -> str:
    config = served.entry.config
    folder = served.entry.bundle or (config.with_name("bundle") if config else "bundle")
    return _command("train", _store(gateway), "-o", folder, *_project(gateway, served))


def refresh_command(gateway: Gateway, served: ServedRoute) -> str:
    return _command(
        "refresh", served.entry.bundle, "--store", _store(gateway), *_project(gateway, served)
    )


def check_command(served: ServedRoute) -> str:
    return _command("check", "-c", served.entry.config)


def _serve_command(gateway: Gateway, *more: str) -> str:
    """Return how to serve the same files, with more flags. The user adds any others."""
    options = gateway.options
    config = ("-c", options.config) if options.config else ()
    store = ("--store", _store(gateway)) if options.store else ()
    return _command("serve", *filter(None, [options.bundle]), *config, *store, *more)


def _project(gateway: Gateway, served: ServedRoute) -> list[object]:
    flags: list[object] = ["-c", served.entry.config]
    if gateway.options.reference:
        flags += ["--reference", gateway.options.reference]
    return [*flags, "--route", served.name] if gateway.file else flags


def _store(gateway: Gateway) -> str:
    return Address.of(gateway.options.store or "").argument


def _command(*words: object) -> str:
    return shlex.join(["foe", *map(str, words)])
