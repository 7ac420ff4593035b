"""`foe refresh`: train on the store, and replace the bundle only with one that does better."""

import logging
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from foe_service.bundle.bundle import Bundle, Truth
from foe_service.bundle.dataset import read_collected
from foe_service.bundle.folder import checksum_in, is_empty, load_bundle, save_bundle
from foe_service.config.loader import Config
from foe_service.core.aio import run_alone
from foe_service.core.errors import InputError
from foe_service.core.policy import Policy
from foe_service.data.labels import fair_sample, with_labels
from foe_service.data.records import Record
from foe_service.data.sources import Source
from foe_service.data.traffic import served_at
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.cross_validation import cross_validate
from foe_service.evaluation.evaluate import evaluate
from foe_service.evaluation.report.page import add_report
from foe_service.evaluation.runs import EvaluationRun
from foe_service.evaluation.scores import Evaluation
from foe_service.monitoring.examples import examples_in
from foe_service.monitoring.staleness import Staleness, degraded_in, spells_in
from foe_service.monitoring.verdicts import Trial, policies_of
from foe_service.training import pipeline
from foe_service.training.student import new_among, read_examples
from foe_service.training.truth import choose_truth, is_labelled, needs_no_label, with_truth

log = logging.getLogger(__name__)

TEST_SHARE, MIN_TEST, MAX_TEST = 0.2, 30, 2000
TITLES = {"old": "old bundle", "served": "old bundle, as served", "new": "new bundle"}


@dataclass(frozen=True)
class Refreshed:
    """What became of the bundle, and how the old and the new did under the policy that decided."""

    replaced: bool
    why: str
    old: Evaluation | None = None
    new: Evaluation | None = None
    served: Evaluation | None = None  # the old one without its degraded experts, if it has any
    policies: Sequence[Policy] = ()  # all that were compared

    def to_json(self) -> dict[str, Any]:
        scores = {key: (e := getattr(self, key)) and e.policy.to_json() for key in TITLES}
        policies = [policy.model_dump(exclude_defaults=True) for policy in self.policies]
        outcome = {"replaced": self.replaced, "why": self.why, "policies": policies}
        return outcome | {"rows": self.new.rows if self.new else 0} | scores

    def text(self) -> str:
        verdict = f"{'Replaced' if self.replaced else 'Kept'} the bundle: {self.why}."
        if not (self.old and self.new):
            return verdict
        lines = {title: e.policy for key, title in TITLES.items() if (e := getattr(self, key))}
        return f"On the newest {self.new.rows} rows:\n{self.new.table(lines)}\n{verdict}"


@dataclass(frozen=True)
class Refresh:
    """One run of `foe refresh`."""

    folder: Path
    config: Config
    store: Source
    records: Source | None = None  # to train on too
    labels: Sequence[Source] = ()  # sheets from `foe label`
    policy: Policy | None = None  # in place of those of the traffic
    seed: int | None = None  # in place of the old bundle's
    examples: Source | None = None  # for the student

    def run(self) -> Refreshed:
        """Stop if another is running. Each would replace the bundle, and lose the other's."""
        if not self.folder.is_dir():
            raise InputError(f"{self.folder}: there is no such folder; name the bundle to refresh")
        try:
            lock = FileLock(self.folder / ".refresh.lock", blocking=False).acquire()
        except Timeout:
            return Refreshed(False, "another refresh of it is running")
        with lock:
            return (
                self._first() if is_empty(self.folder) else self._replace(load_bundle(self.folder))
            )

    def _first(self) -> Refreshed:
        traffic, given = self._read(self.config)
        truth = choose_truth(self.config, rows := traffic + given)
        staleness = Staleness(self.config, traffic, spells_in(self.store))
        known = staleness.removed(truth, rows)
        examples = self._given_examples() + examples_in(self.store, self.config, truth, staleness)
        self._save(pipeline.train(*known, None, None, self.seed or 0, truth, examples))
        return Refreshed(True, "there was none yet")

    def _replace(self, old: Bundle) -> Refreshed:
        config = TrainedRoute(old, self.config, start=None).config.with_student(None)
        traffic, given = self._read(config)
        staleness = Staleness(config, traffic, spells := spells_in(self.store))
        truth = _truth_of(old, config, traffic + given)
        trained_until = old.training["trained_until"] or ""
        fair = list(filter(staleness.is_fit_to_test, _fair(truth, config, traffic)))
        count = min(max(int(len(fair) * TEST_SHARE), MIN_TEST), MAX_TEST)
        newest = sorted((row for row in fair if _time(row) > trained_until), key=_time)[-count:]
        if len(newest) < MIN_TEST:
            return Refreshed(False, _too_few(truth, len(newest)))

        earlier = [row for row in traffic if _time(row) < _time(newest[0])]
        known = staleness.removed(truth, earlier + given)
        seed = old.training["seed"] if self.seed is None else self.seed
        stored = examples_in(self.store, config, truth, staleness)
        examples = new_among(self._given_examples(), newest)
        examples += [row for row in stored if _time(row) < _time(newest[0])]
        methods = _named_fuser(old), old.training["planner"]
        trained = pipeline.train(*known, *methods, seed, truth, examples)
        fresh = [row for row in traffic if _time(row) > trained_until][-MAX_TEST:]
        policies = [self.policy] if self.policy else policies_of(fresh)
        contest = _Contest(config, truth, newest, degraded_in(spells))
        outcome = contest.judge(old, trained.bundle, policies)
        if outcome.replaced and checksum_in(self.folder) != old.checksum:
            return Refreshed(False, "it was replaced while this refresh ran")
        if outcome.replaced:
            self._save(trained)
        return outcome

    def _read(self, config: Config) -> tuple[list[Record], list[Record]]:
        """Return the store's fair rows, and the other records."""
        traffic = read_collected(self.store, config)
        ids = {record.id for record in traffic}
        given = read_collected(self.records, config) if self.records else []
        rows = with_labels(
            traffic + [row for row in given if row.id not in ids], self.labels, config
        )
        return rows[: len(traffic)], rows[len(traffic) :]

    def _given_examples(self) -> list[Record]:
        return read_examples(self.examples, self.config) if self.examples else []

    def _save(self, trained: pipeline.Training) -> None:
        save_bundle(trained.bundle, self.folder)
        add_report(
            trained,
            cross_validate(trained.bundle, trained.domains, self.config.policy),
            self.folder,
        )


def _time(row: Record) -> str:
    return served_at(row) or ""


def _truth_of(old: Bundle, config: Config, rows: Sequence[Record]) -> Truth:
    """Return the old bundle's kind of truth, under any metric that the config names."""
    if old.truth.by_reference and config.reference is None:
        raise InputError(
            f"the bundle agrees with {old.training['reference']}, which the config no longer "
            "lists; name another with --reference"
        )
    if config.settings.metric or (old.truth.by_reference and old.truth.metric):
        return choose_truth(config, rows, old.truth.by_reference)
    return old.truth


def _fair(truth: Truth, config: Config, traffic: list[Record]) -> list[Record]:
    """Return the rows that two bundles can be compared on."""
    if not (truth.by_reference or needs_no_label(truth.applied_to(config))):
        traffic = [row for row in traffic if is_labelled(row, config)]
        return list(compress(traffic, fair_sample(traffic)))
    judged = {row.id for row in with_truth(truth, config, traffic)}
    return [row for row in traffic if row.id in judged]


def _too_few(truth: Truth, count: int) -> str:
    if truth.by_reference:
        return f"only {count} audited requests are new to it, and a test needs {MIN_TEST}"
    return (
        f"it was trained on labels, and only {count} audited requests that are new to it have a "
        f"fair one, where a test needs {MIN_TEST}; pick some with `foe label`, and pass --labels"
    )


def _named_fuser(bundle: Bundle) -> str | None:
    """Return the fuser that its training was told to use. Then no other was a candidate."""
    tried = {name.removesuffix("+input") for name in bundle.training["candidates"]}
    return tried.pop() if len(tried) == 1 else None


@dataclass(frozen=True)
class _Contest:
    """The rows on which two bundles are compared."""

    config: Config
    truth: Truth
    rows: list[Record]
    degraded: Collection[str]

    def judge(self, old: Bundle, new: Bundle, policies: Sequence[Policy]) -> Refreshed:
        """Replace the old bundle if the new one is better for some callers, and worse for none.

        Almost any bundle beats one that trusts a degraded expert. So harm is measured against what
        callers get today, which is without that expert.
        """
        before, after = (TrainedRoute(each, self.config, start=None) for each in (old, new))
        sound, detour = before.config.experts.keys() - self.degraded, None
        if any(e.name in sound for e in old.users_experts) and set(self.degraded) & set(old.names):
            detour = TrainedRoute(old, before.config.only(sound), start=None)
        outcomes = []
        for policy in policies:
            if not (was := self._tested(before, policy)):
                continue
            if not (now := self._tested(after, policy)):
                return Refreshed(False, f"the new one cannot serve {was.evaluation.policy_name}")
            served = self._tested(detour, policy) if detour else None
            today = Trial(policy, served or was, now)
            benefit = today.benefit or Trial(policy, was, now).benefit
            scores = was.evaluation, now.evaluation, served.evaluation if served else None
            why = today.harm or benefit or "is not clearly better"
            under = f" under {now.evaluation.policy_name}" * (policy != Policy.of())
            outcomes.append(
                Refreshed(bool(benefit), f"the new one {why}{under}", *scores, policies)
            )
            if today.harm:
                return replace(outcomes[-1], replaced=False)
        if not outcomes:
            raise InputError("the bundle can serve none of the policies to compare under")
        return max(outcomes, key=lambda outcome: outcome.replaced)

    def _tested(self, route: TrainedRoute, policy: Policy) -> EvaluationRun | None:
        """Replay the rows. None if the bundle refuses the policy."""
        try:
            route.resolver.check_input(policy, "", live=False)
        except InputError:
            return None
        try:
            route.check_records(self.rows, policy)
        except InputError:  # they include other callers' inputs, too long for this one's cap
            policy = policy.model_copy(update={"max_cost": None})
        try:
            return run_alone(evaluate(route, self.rows, policy, self.truth))
        except InputError as error:
            if error.param in ("tolerance", "min_accuracy"):
                return None
            raise
