"""Which stored outputs still tell what an expert would say today."""

import logging
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from foe_service.bundle.bundle import Truth
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.data.judging import judge_fingerprints, judge_mark
from foe_service.data.records import Record
from foe_service.data.sources import Source
from foe_service.data.traffic import served_at
from foe_service.store.database import Store
from foe_service.store.events import raised_alarms, read_events
from foe_service.store.requests import moment

log = logging.getLogger(__name__)

MIN_CURRENT = 150  # rows, from which an expert can be learnt afresh
ALARM_DELAY = 150  # audits before its alarm, on which an expert may have been bad already
MAX_EVENTS = 10_000


class Spell(NamedTuple):
    """A time in which an expert was degraded. Both ends are as in `served_at`."""

    expert: str
    raised: str
    cleared: str | None


def spells_in(source: Source) -> list[Spell]:
    """Return those of a store, past and present."""
    assert source.store
    with Store.open(source.store) as store, store.reading() as connection:
        alarms = raised_alarms(connection, source.route).items()
        events = read_events(connection, source.route, 0, MAX_EVENTS)
    spells = [Spell(a.subject, moment(r.time), None) for a, r in alarms if a.kind == "expert"]
    raised: dict[str, str] = {}
    for event in reversed(events):
        if event["kind"] == "alarm":
            raised.setdefault(event["subject"], moment(event["time"]))
        elif event["kind"] == "cleared" and (since := raised.pop(event["subject"], None)):
            spells.append(Spell(event["subject"], since, moment(event["time"])))
    return spells


def degraded_in(spells: Sequence[Spell]) -> set[str]:
    return {spell.expert for spell in spells if spell.cleared is None}


class Staleness:
    """Tells the outputs from before an expert changed or went bad, or from a past bad spell."""

    def __init__(self, config: Config, traffic: Sequence[Record], spells: Sequence[Spell]) -> None:
        self._config, times = config, sorted(filter(None, map(served_at, traffic)))
        self.degraded = degraded_in(spells) & config.experts.keys()
        self._periods: dict[str, list[tuple[str, str]]] = defaultdict(list)
        for name, raised, cleared in spells:
            if cleared is None:
                self._periods[name].append(("", raised))
            elif times:
                began = times[max(bisect_left(times, raised) - ALARM_DELAY, 0)]
                self._periods[name].append((began, cleared))

    def is_fit_to_test(self, row: Record) -> bool:
        """A degraded expert's earlier outputs do not matter, since callers go without it."""
        return not any(
            self.is_stale(row, n)
            for n in self._config.only(self._config.experts.keys() - self.degraded).experts
        )

    def removed(self, truth: Truth, rows: list[Record]) -> tuple[Config, list[Record]]:
        """Return what to train on, without stale outputs and an earlier judge's rows."""
        config = self._config
        if truth.by_reference and config.reference in self.degraded:
            raise InputError(
                f"the reference {config.reference} is degraded, so its answers cannot stand in for "
                "labels; wait for audits to clear it, or name another with --reference"
            )
        if judges := judge_fingerprints(config):
            judged = [row for row in rows if _judges_of(row, config) <= judges]
            rows = judged if len(judged) >= MIN_CURRENT else rows
        for name in self._config.experts:
            stale = [self.is_stale(row, name) for row in rows]
            current = stale.count(False)
            if current < MIN_CURRENT and name in self.degraded:
                message = "%s is degraded, and is left out: only %d rows are newer, and it needs %d"
                log.warning(message, name, current, MIN_CURRENT)
                config = config.only(config.experts.keys() - {name})
            elif MIN_CURRENT <= current < len(rows):
                log.warning(
                    "%s is learnt from the %d rows on which it was as it is now", name, current
                )
                own = {sample for sample, call in config.calls.items() if call.expert == name}
                rows = [
                    _without(r, own) if is_so else r for r, is_so in zip(rows, stale, strict=True)
                ]
        return config, rows

    def is_stale(self, row: Record, name: str) -> bool:
        then, now = row.fingerprints.get(name), self._config.experts[name].fingerprint
        time = served_at(row) or ""
        is_in_period = any(start <= time < end for start, end in self._periods[name])
        has_stale_draft = any(self.is_stale(row, d) for d in self._config.experts[name].reads)
        return is_in_period or has_stale_draft or bool(then and now and then != now)


def _judges_of(row: Record, config: Config) -> set[str]:
    return set(filter(None, (row.fingerprints.get(judge_mark(name)) for name in config.calls)))


def _without(row: Record, names: set[str]) -> Record:
    outputs = {name: output for name, output in (row.outputs or {}).items() if name not in names}
    marks = {name: mark for name, mark in row.fingerprints.items() if name not in names}
    return replace(row, outputs=outputs, fingerprints=marks)
