"""A review by spreadsheet: `foe label --review` writes its queue, and `foe review` reads it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from experts.core.types import as_name
from foe_service.bundle.folder import load_bundle
from foe_service.config.loader import Config
from foe_service.core.constants import DEFAULT_ROUTE
from foe_service.core.errors import InputError, shorten
from foe_service.core.files import private
from foe_service.data.labels import as_cell, input_cell, key_of
from foe_service.data.sources import Source
from foe_service.data.tables import delimited
from foe_service.data.tables.layout import fold
from foe_service.data.targets import read_target
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.scores import Z
from foe_service.monitoring.review import MIN_LABELLED, Review, disputes_in
from foe_service.store.accounts import check_route, read_routes
from foe_service.store.database import Store
from foe_service.store.events import last_bundles
from foe_service.store.reviews import Audits, set_review

COLUMNS = ["input", "answer 1", "answer 2", "right", "target", "row"]
CHOICES = {"1": [0], "2": [1], "both": [0, 1], "b": [0, 1], "neither": [], "n": []}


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
    lines = (
        [
            input_cell(each.row, output.parent),
            *map(as_cell, each.answers),
            None,
            None,
            key_of(each.row),
        ]
        for each in disputes
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    with private(output):
        delimited.write(output, COLUMNS, lines)
    return len(disputes)


def review(
    bundle: Path, config: Config, source: Source, sheets: Sequence[Source]
) -> dict[str, Any]:
    """Store the labels of these sheets, and return the verdicts."""
    with _opened(source) as (store, name):
        own = Review(store, name, TrainedRoute(load_bundle(bundle), config, start=None))
        if sheets:
            disputes = disputes_in(own.audits, own.route.config, own.audits.disagreed())
            by_key = {key_of(each.row): (each.row.id or "", each.answers) for each in disputes}
            labels = [label for sheet in sheets for label in _labels_in(sheet, by_key, config)]
            with store.writing() as connection:
                for id, right in labels:
                    set_review(connection, id, right)
        return own.verdict() | own.budgets()


def _labels_in(
    sheet: Source, disputes: Mapping[str, tuple[str, list[Any]]], config: Config
) -> Iterator[tuple[str, list[Any]]]:
    """Yield the id and the right answers of each row that is filled in."""
    for line, row in replace(sheet, only_labels=True).rows(config, targets=True):
        cells = {fold(name): cell for name, cell in row.items()}
        try:
            if (key := str(cells.get("row")).strip().lower()) not in disputes:
                raise InputError("its `row` is none of this bundle's stored disagreements")
            id, answers = disputes[key]
            if (right := _right(cells, answers, config)) is not None:
                yield id, right
        except InputError as error:
            raise InputError(f"{sheet.path}:{line}: {error}") from None


def _right(cells: Mapping[str, Any], answers: list[Any], config: Config) -> list[Any] | None:
    choice, target = (as_name(cells.get(name)) for name in ("right", "target"))
    if choice is not None and target is not None:
        raise InputError("fill in `right` or `target`, and not both")
    if choice is not None:
        if (places := _places(choice)) is None:
            raise InputError(f"`right` should be 1, 2, both or neither, not {shorten(choice)}")
        return [answers[place] for place in places]
    if target is None:
        return None
    truth = read_target(target, config.plain_parser)
    is_text = config.settings.kind.answer == "text"
    if is_text and _places(target) is not None and truth not in answers:
        raise InputError(
            f"to pick an answer, put {target!r} under `right`; `target` is for another"
        )
    return [truth]


def _places(choice: Any) -> list[int] | None:
    return CHOICES.get(str(choice).lower().removeprefix("answer").strip())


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
    lead = f"{100 * own['difference']:+.1f} ± {100 * Z * own['error']:.1f} points"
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
