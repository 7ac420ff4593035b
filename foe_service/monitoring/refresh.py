"""`foe refresh`: train on the store, and replace the bundle only with one that does better."""

import logging
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from foe_service.bundle.bundle import Bundle, Truth
from foe_service.bundle.dataset import read_collected
from foe_service.bundle.folder import is_empty, load_bundle, save_bundle
from foe_service.config.loader import Config
from foe_service.core.aio import run_alone
from foe_service.core.errors import InputError
from foe_service.core.policy import Policy
from foe_service.data.records import Record
from foe_service.data.sources import Source
from foe_service.data.traffic import served_at
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.evaluate import EvaluationRun, cross_validate, evaluate
from foe_service.evaluation.report.page import add_report
from foe_service.evaluation.scores import Evaluation
from foe_service.store.database import Store
from foe_service.store.events import raised_alarms
from foe_service.store.requests import moment
from foe_service.training import pipeline
from foe_service.training.truth import choose_truth, is_labelled, with_truth
from frugal.curve import DEFAULT_SLACK
from fuser.arrays import Floats

log = logging.getLogger(__name__)

TEST_SHARE, MIN_TEST, MAX_TEST = 0.2, 30, 2000
CLEAR_LEAD = 2  # standard errors of the paired difference
CHEAPER = 0.95
MIN_SINCE_ALARM = 150  # rows, from which a degraded expert can be learnt afresh
TITLES = {"old": "old bundle", "served": "old bundle, as served", "new": "new bundle"}


@dataclass(frozen=True)
class Refreshed:
    """What became of the bundle, and how the old and the new did on the newest rows."""

    replaced: bool
    why: str
    old: Evaluation | None = None
    new: Evaluation | None = None
    served: Evaluation | None = None  # the old one without its degraded experts, if it has any

    def to_json(self) -> dict[str, Any]:
        scores = {key: (e := getattr(self, key)) and e.policy.to_json() for key in TITLES}
        rows = self.new.rows if self.new else 0
        return {"replaced": self.replaced, "why": self.why, "rows": rows} | scores

    def text(self) -> str:
        verdict = f"{'Replaced' if self.replaced else 'Kept'} the bundle: {self.why}."
        if not (self.old and self.new):
            return verdict
        lines = {title: e.policy for key, title in TITLES.items() if (e := getattr(self, key))}
        return f"On the newest {self.new.rows} rows:\n{self.new.table(lines)}\n{verdict}"


def refresh(
    folder: Path, config: Config, store: Source, records: Source | None, policy: Policy, seed: int
) -> Refreshed:
    old = None if is_empty(folder) else load_bundle(folder)
    config = TrainedRoute(old, config, start=None).config if old else config
    degraded = _degraded(store, config)
    traffic = read_collected(store, config)
    ids = {record.id for record in traffic}
    given = [r for r in read_collected(records, config) if r.id not in ids] if records else []

    by_reference = old.truth.by_reference and config.reference is not None if old else None
    has_labels = any(is_labelled(row, config) for row in traffic)
    may_agree = config.reference is not None if by_reference is None else by_reference
    if not (has_labels or may_agree or config.settings.metric):
        raise InputError(
            f"{store.path}: no audited request has a `target` or a `score` to learn from; send "
            "them as feedback, or name a `reference` and run `foe train` to agree with it"
        )
    truth = choose_truth(config, traffic, by_reference)
    judged = {row.id for row in with_truth(truth, config, traffic)}
    rows = [row for row in traffic if row.id in judged]
    newest = _newest(rows, old) if old else []
    rows += given
    if old and len(newest) < MIN_TEST:
        why = f"only {len(newest)} audited requests are new to it, and a test needs {MIN_TEST}"
        return Refreshed(False, why)
    held = {record.id for record in newest}
    known = [record for record in rows if record.id not in held]
    planner = old.training["planner"] if old else None
    trained = pipeline.train(
        *_without_stale(config, truth, known, degraded), None, planner, seed, truth
    )
    outcome = Refreshed(True, "there was none yet")
    if old:
        before, after = (_tested(b, config, truth, newest, policy) for b in (old, trained.bundle))
        outcome = _compare(before, after, _as_served(old, config, truth, newest, policy, degraded))
    if outcome.replaced:
        save_bundle(trained.bundle, folder)
        add_report(trained, cross_validate(trained.bundle, trained.domains), folder)
    return outcome


def _degraded(source: Source, config: Config) -> dict[str, str]:
    """Each degraded expert, and since when."""
    assert source.store
    with Store.open(source.store) as store, store.reading() as connection:
        alarms = raised_alarms(connection).items()
    since = {alarm.subject: moment(time) for alarm, time in alarms if alarm.kind == "expert"}
    return {name: since[name] for name in config.experts if name in since}


def _newest(rows: Sequence[Record], old: Bundle) -> list[Record]:
    """The rows to compare on, which the old bundle has not trained on either."""
    traffic = sorted(rows, key=lambda row: served_at(row) or "")
    fresh = [r for r in traffic if (served_at(r) or "") > (old.training["trained_until"] or "")]
    return fresh[-min(max(int(len(traffic) * TEST_SHARE), MIN_TEST), MAX_TEST) :]


def _without_stale(
    config: Config, truth: Truth, rows: list[Record], degraded: Mapping[str, str]
) -> tuple[Config, list[Record]]:
    """What a degraded expert said before its alarm would teach a trust that it has lost."""
    for name, since in degraded.items():
        if name == config.reference and truth.by_reference:
            raise InputError(
                f"the reference {name} is degraded, so its answers cannot stand in for labels; "
                "wait for audits to clear it, or name another with --reference"
            )
        own = {sample for sample, of in config.calls.items() if of.expert == name}
        stale = {id(row) for row in rows if (served_at(row) or "") < since}
        if (recent := len(rows) - len(stale)) < MIN_SINCE_ALARM:
            message = (
                "%s is degraded, and is left out: only %d training rows are newer than its alarm, "
                "and it needs %d"
            )
            log.warning(message, name, recent, MIN_SINCE_ALARM)
            config = config.only(config.experts.keys() - {name})
            continue
        log.warning(
            "%s is degraded, so it is learnt from the %d rows since its alarm", name, recent
        )
        rows = [_without(row, own) if id(row) in stale else row for row in rows]
    return config, rows


def _without(row: Record, names: set[str]) -> Record:
    return replace(row, outputs={n: o for n, o in (row.outputs or {}).items() if n not in names})


def _tested(
    bundle: Bundle, config: Config, truth: Truth, rows: list[Record], policy: Policy
) -> EvaluationRun:
    route = TrainedRoute(bundle, config.only(bundle.names), start=None)
    return run_alone(evaluate(route, rows, policy, truth))


def _as_served(
    old: Bundle,
    config: Config,
    truth: Truth,
    rows: list[Record],
    policy: Policy,
    degraded: Collection[str],
) -> EvaluationRun | None:
    """Without its degraded experts. A gateway keeps them where the policy cannot do without."""
    if any(name in degraded for name in old.names):
        with suppress(InputError):
            return _tested(old, config.only(config.experts.keys() - degraded), truth, rows, policy)
    return None


def _compare(old: EvaluationRun, new: EvaluationRun, served: EvaluationRun | None) -> Refreshed:
    """Better is a clearly higher quality, or a clearly lower cost at about the same quality.

    Almost anything is better than a bundle that trusts a degraded expert. So the new one must also
    not be clearly worse than what callers get today.
    """
    if any(len(run.rows) != len(new.rows) for run in (old, served or old)):
        raise InputError("the two bundles cannot be judged on the same rows; use `foe train`")
    gain, saving = new.answers.quality - old.answers.quality, old.answers.cost - new.answers.cost
    is_as_good = _above_floor(new, old).mean() >= 0
    is_cheaper = new.answers.cost.mean() < CHEAPER * old.answers.cost.mean()
    standard_errors = new.rows.turns.standard_errors
    replaced, why = False, "the new one is not clearly better"
    if served and standard_errors(_above_floor(new, served)) < -CLEAR_LEAD:
        why = "the new one is worse than the old one as it is served, without what is degraded"
    elif standard_errors(gain) > CLEAR_LEAD:
        replaced, why = True, "the new one has a higher quality"
    elif is_as_good and is_cheaper and standard_errors(saving) > CLEAR_LEAD:
        replaced, why = True, "the new one is as good, and cheaper"
    as_served = served.evaluation if served else None
    return Refreshed(replaced, why, old.evaluation, new.evaluation, as_served)


def _above_floor(new: EvaluationRun, old: EvaluationRun) -> Floats:
    """For each row: how far the new quality is above the least that is as good as the old."""
    slack = DEFAULT_SLACK * abs(old.answers.quality.mean())
    return new.answers.quality - old.answers.quality + slack
