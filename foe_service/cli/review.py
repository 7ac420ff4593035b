"""A review by spreadsheet: `foe label --review` writes its queue, and `foe review` reads it."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from foe_service.bundle.folder import load_bundle
from foe_service.config.loader import Config
from foe_service.core.constants import DEFAULT_ROUTE
from foe_service.core.errors import InputError
from foe_service.core.files import private
from foe_service.data.labels import IN_REVIEW, with_labels, write_sheet
from foe_service.data.sources import Source
from foe_service.engine.trained import TrainedRoute
from foe_service.monitoring.review import MIN_LABELLED, Review, disputes_in
from foe_service.store.accounts import check_route, read_routes
from foe_service.store.database import Store
from foe_service.store.events import last_bundles
from foe_service.store.reviews import Audits, set_review

log = logging.getLogger(__name__)


def write_queue(source: Source, config: Config, count: int, output: Path) -> int:
    """Write the next disagreements of the bundle that was last served. Returns how many."""
    if config.reference is None:
        raise InputError("a review needs a `reference` in the config")
    with _opened(source) as (store, name):
        with store.reading() as connection:
            served = last_bundles(connection, name, 1)
        audits = Audits(store, name, served[0].checksum if served else "")
        disputes = list(disputes_in(audits, config, audits.queue(count)))
    if not disputes:
        raise InputError(f"{source.path}: no disagreement with the reference waits for a review")
    with private(output):
        write_sheet(output, [(d.row, IN_REVIEW) for d in disputes], [d.answers for d in disputes])
    return len(disputes)


def review(
    bundle: Path, config: Config, source: Source, sheets: Sequence[Source]
) -> dict[str, Any]:
    """Store the labels of these sheets, and return the verdicts."""
    with _opened(source) as (store, name):
        own = Review(store, name, TrainedRoute(load_bundle(bundle), config, start=None))
        if sheets:
            disputes = disputes_in(own.audits, own.route.config, own.audits.disagreed())
            rows = with_labels([replace(d.row, input=None) for d in disputes], sheets, config)
            with store.writing() as connection:
                for row in (row for row in rows if row.correction is not None):
                    set_review(connection, row.id or "", [row.correction])
        return own.verdict() | own.budgets()


def in_words(verdict: dict[str, Any]) -> str:
    counts = (
        "The bundle and the reference disagreed on {disagreed:,} of {audits:,} audits. Of the "
        "{reviewed:,} reviewed, the bundle won {bundle_right:,} and lost {reference_right:,}."
    ).format(**verdict)
    if verdict["sureness"] is None:
        return f"{counts}\nIt takes {MIN_LABELLED} to say more; get some with `foe label --review`."
    lines = [counts, f"As served, at {verdict['cost']:.3g} a request: {_compared(verdict)}"]
    lines += [f"With a budget of {own['budget']:g}: {_compared(own)}" for own in verdict["budgets"]]
    return "\n".join(lines)


def _compared(own: dict[str, Any]) -> str:
    lead = f"{100 * own['difference']:+.1f} ± {196 * own['error']:.1f} points"
    return f"{lead}, and {min(own['sureness'], 0.99):.0%} sure to be at most one point behind."


@contextmanager
def _opened(source: Source) -> Iterator[tuple[Store, str]]:
    """Open the store, and give it with the name of the route."""
    if source.store is None:
        raise InputError(f"{source.path}: a review is of a gateway's store, such as foe.db")
    with Store.open(source.store) as store:
        with store.reading() as connection:
            check_route(connection, source.store.name, source.route, alone=True)
            name = source.route or next(iter(read_routes(connection)), DEFAULT_ROUTE)
        yield store, name
