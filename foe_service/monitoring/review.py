"""Review: a person says who was right where a bundle and the reference disagreed.

That tells whether the bundle is as accurate as the reference. Cheaper budgets are replayed on the
same audits. Where one of them parts from an answer that those two share, it counts as wrong.
"""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import ROUND_CEILING, Context
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from foe_service.config.loader import STUDENT, Config
from foe_service.core.aio import run_alone
from foe_service.core.errors import InputError
from foe_service.core.policy import Policy
from foe_service.data.records import Record, read_records
from foe_service.data.sources import Source
from foe_service.engine.engine import Engine
from foe_service.engine.route import Route
from foe_service.engine.trained import TrainedRoute
from foe_service.monitoring.feedback import rating_of
from foe_service.monitoring.readings import Audit
from foe_service.store.database import Store
from foe_service.store.requests import PAGE
from foe_service.store.reviews import Audits
from frugal.parity import MARGIN, Parity

SURE = 0.95
MIN_LABELLED = 10  # before anything is said of the disagreements
MAX_AGREED, MAX_BUDGETS = 2000, 4
CHEAPER = 0.9  # of what is spent now, at most


class Dispute(NamedTuple):
    """A request to review."""

    row: Record
    served: Any
    reference: Any

    @property
    def answers(self) -> list[Any]:
        """Both, in an order that does not tell whose each is."""
        is_swapped = (self.row.id or "")[-1:] in "01234567"
        return [self.reference, self.served] if is_swapped else [self.served, self.reference]


class _Replayed(NamedTuple):
    """What a budget would have answered."""

    answer: Any
    agreement: float  # with the reference


def why_no_review(route: Route) -> str | None:
    if route.bundle is None:
        return "there is no bundle yet, so every answer is the reference's"
    if route.config.reference is None:
        return "there is no reference to compare with; name one with `reference` in the config"
    if route.config.settings.kind.answer == "number":
        return "numbers are never simply right or wrong; compare them on labels, with `foe eval`"
    return None


class Review:
    """That of one route's bundle. It remembers what it has replayed."""

    def __init__(self, store: Store, name: str, route: Route) -> None:
        if cause := why_no_review(route):
            raise InputError(f"there is nothing to review: {cause}")
        assert route.bundle
        self.route = TrainedRoute(route.bundle, route.config, start=None, before=route)
        self.audits = Audits(store, name, route.checksum or "")
        self._disputes: dict[str, tuple[Any, Any]] = {}  # the two answers of reviewed requests
        self._replayed: dict[float, dict[str, _Replayed]] = {}  # by budget and request

    def queue(self, most: int, after: str = "") -> list[Dispute]:
        return list(disputes_in(self.audits, self.route.config, self.audits.queue(most, after)))

    def verdict(self) -> dict[str, Any]:
        """Return the counts so far, and how the served answers compare."""
        reviewed, disputed, agreed = self._reviewed(), *map(self.audits.count, (True, False))
        leads = [self._lead(self._disputes[id][0], id, right) for id, right in reviewed.items()]
        return {
            "audits": disputed + agreed,
            "disagreed": disputed,
            "reviewed": len(leads),
            "bundle_right": sum(lead > 0 for lead in leads),
            "reference_right": sum(lead < 0 for lead in leads),
            "margin": MARGIN,
            **self._comparison(disputed, agreed, leads),
        }

    def budgets(self) -> dict[str, Any]:
        """Compare cheaper budgets, from the dearest down to the first that is not sure to do."""
        reviewed, disputed, agreed = self._reviewed(), *map(self.audits.count, (True, False))
        sample, cost = self.audits.agreed(MAX_AGREED), self.audits.mean_cost()
        tried, cheapest = [], None
        for budget in self._cheaper_than(cost):
            said = self._replay(budget, [*reviewed, *sample])
            leads = [
                0 if said[id].agreement == 1 else self._lead(said[id].answer, id, right)
                for id, right in reviewed.items()
                if id in said
            ]
            others = [said[id].agreement - 1 for id in sample if id in said]
            tried.append({"budget": budget} | self._comparison(disputed, agreed, leads, others))
            if (tried[-1]["sureness"] or 0) < SURE:
                break
            cheapest = budget
        return {"cost": cost, "budgets": tried, "cheapest": cheapest}

    def _comparison(
        self, disputed: int, agreed: int, leads: list[float], others: Sequence[float] = ()
    ) -> dict[str, Any]:
        if not disputed + agreed or len(leads) < min(MIN_LABELLED, disputed):
            return dict.fromkeys(["difference", "error", "sureness"])
        independent = max(1 - self.route.bundle.continuing, 0.01)
        parity = Parity.of(disputed, agreed, leads, others, independent)
        return parity._asdict() | {"sureness": parity.sureness}

    def _reviewed(self) -> dict[str, list[Any]]:
        """Return the right answers of each reviewed request that can still be read."""
        reviewed = self.audits.reviewed()
        new = [id for id in reviewed if id not in self._disputes]
        for row, served, reference in disputes_in(self.audits, self.route.config, new):
            self._disputes[row.id or ""] = served, reference
        return {id: right for id, right in reviewed.items() if id in self._disputes}

    def _lead(self, answer: Any, id: str, right: list[Any]) -> float:
        """Return how much more right an answer is than the reference's."""
        config, reference = self.route.config, self._disputes[id][1]
        own, theirs = (
            max((rating_of(each, truth, config) or 0 for truth in right), default=0)
            for each in (answer, reference)
        )
        return own - theirs

    def _cheaper_than(self, cost: float) -> list[float]:
        """Return a few of the curve's budgets, rounded up to two digits, the dearest first."""
        rounded = Context(2, ROUND_CEILING).create_decimal
        budgets = {float(rounded(f"{point.cost:.12g}")) for point in self.route.curve().frontier}
        cheaper = sorted((budget for budget in budgets if budget < CHEAPER * cost), reverse=True)
        places = np.linspace(0, len(cheaper) - 1, min(len(cheaper), MAX_BUDGETS)).round()
        return [cheaper[int(place)] for place in places]

    def _replay(self, budget: float, ids: Sequence[str]) -> dict[str, _Replayed]:
        known, engine = self._replayed.setdefault(budget, {}), Engine(self.route)

        async def replay(row: Record) -> None:
            result = await engine.predict_record(row, Policy.of(budget=budget))
            outputs = {name: output for name, output in (row.outputs or {}).items() if output}
            outputs |= {STUDENT: guess.output} if (guess := result.state.terms.guess) else {}
            agreement = Audit(self.route, result, outputs, ()).agreement if result.answered else 0
            known[row.id or ""] = _Replayed(result.answer["output"], agreement or 0)

        async def replay_all() -> None:
            for page in _pages(
                self.audits, self.route.config, [id for id in ids if id not in known]
            ):
                await asyncio.gather(*map(replay, page))

        run_alone(replay_all())
        return known


def disputes_in(audits: Audits, config: Config, ids: Sequence[str]) -> Iterator[Dispute]:
    is_text = config.settings.kind.answer == "text"
    for row in chain.from_iterable(_pages(audits, config, ids)):
        if said := (row.outputs or {}).get(config.reference or ""):
            reference = said.text if is_text else config.plain_parser.answer_of(said)
            yield Dispute(row, row.extra["answer"], reference)


def _pages(audits: Audits, config: Config, ids: Sequence[str]) -> Iterator[list[Record]]:
    """Yield the requests that still fit the config. The log says how many do not."""
    stored = Source.of_store(audits.store.address)
    for start in range(0, len(ids), PAGE):
        rows = replace(stored, given=audits.records(ids[start : start + PAGE]))
        with suppress(InputError):  # if none does
            yield list(read_records(rows, config, targets=False))
