"""`merge_method: auto`: try methods and settings, and keep what scores best on held-out rows.

Every candidate is an ordinary model that costs one call. Of those that tie, the first is kept,
so the simple ones go first.
"""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from experts.merging.learned.data import MergeData
from experts.merging.learned.methods import (
    average,
    average_of,
    choose_soup,
    fisher_rule,
    mats_rule,
    regmean_rule,
)
from experts.merging.learned.tuning import Tuning, adamerging_rule
from experts.merging.recipe import Job, Method
from experts.merging.sources import Rule

log = logging.getLogger(__name__)

_LAMBDAS = (0.1, 0.2, 0.3, 0.4, 0.6, 0.8, 1.0)
_TIES_LAMBDAS = (0.4, 0.7, 1.0, 1.3, 1.6)  # our TIES takes a mean where task arithmetic sums
_TIES_DENSITY = 0.2
_DARE_DENSITIES = (0.5, 0.1)
_OFF_DIAGONALS = (0.0, 0.5, 0.95, 1.0)
_ITERATIONS = (10, 30)
_STEPS, _LEARNING_RATE = 10, 0.01  # a taste of AdaMerging, whose 1,000 steps dwarf all the rest
_NEED_A_BASE = ["task_arithmetic", "ties", "dare_linear", "adamerging"]


@dataclass
class _Sweep:
    """The merges tried so far, and the best of them."""

    job: Job
    methods: Mapping[str, Method]
    data: MergeData
    tried: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, Any] = field(default_factory=lambda: {"score": -math.inf})
    rule: Rule = average

    def attempt(
        self,
        method: str,
        settings: dict[str, Any],
        rule: Rule | None = None,
        tensors: Mapping[str, Tensor] | None = None,
    ) -> float:
        """Score one merge. A caller that already has the rule's `tensors` may pass them."""
        rule = rule or self.rule_of(method, settings)
        score = self.data.score(tensors or rule, self.data.held_out)
        self.tried.append({"merge_method": method, "parameters": settings, "score": score})
        log.info("%s", _line(self.tried[-1]))
        if score > self.best["score"]:
            self.best, self.rule = self.tried[-1], rule
        return score

    def rule_of(self, name: str, settings: dict[str, Any]) -> Rule:
        rule = self.methods[name].run(self.job.with_method(self.methods[name], settings))
        assert rule
        return rule

    def best_lambda(
        self, method: str, settings: dict[str, Any], values: tuple[float, ...]
    ) -> float:
        """Try each `lambda`. These merges lie on a line from the base, so the method runs once."""
        sources = self.job.sources
        rule = self.rule_of(method, settings | {"lambda": 1.0})
        ends = {name: sources.merged(rule, name) for name in sources.names}

        def score(value: float) -> float:
            tensors = {}
            for name, end in ends.items():
                base = sources.base_tensor(name)
                tensors[name] = end if base is None else base.lerp_(end, value)
            return self.attempt(method, settings | {"lambda": value}, tensors=tensors)

        return max(values, key=score)

    def soup(self, members: list[int]) -> float:
        names = [self.job.sources.models[k].name for k in members]
        return self.attempt("greedy_soup", {"models": names}, average_of(members))


def auto(job: Job, methods: Mapping[str, Method]) -> Rule:
    data = MergeData.of(job, job.value("held_out"))
    count = len(job.sources.models)
    sweep = _Sweep(job, methods, data)
    rows = sum(map(len, data.held_out))
    measure = "accuracy" if job.sources.first.labels else "log-likelihood per token"
    log.info("The %s of each merge, on %d held-out rows:", measure, rows)
    sweep.attempt("linear", {})
    if count == 2:
        sweep.attempt("slerp", {})
    choose_soup(count, sweep.soup)
    if job.sources.base:
        scale = _with_base(sweep)
        skipped = []
    else:
        scale = 1 / count
        skipped = _NEED_A_BASE
        log.info("Skipping %s: the recipe has no `base_model`", ", ".join(skipped))
    sweep.attempt("fisher", {}, fisher_rule(data.fisher_information(False), normalize=False))
    for share in _OFF_DIAGONALS:
        sweep.attempt("regmean", {"off_diagonal": share}, regmean_rule(data, share))
    for iterations in _ITERATIONS:
        settings = {"iterations": iterations} | ({"lambda": scale} if job.sources.base else {})
        sweep.attempt("mats", settings, mats_rule(data, iterations, scale))
    log.info("Kept:\n%s", _line(sweep.best))
    job.note.update(
        chosen=sweep.best, measure=measure, held_out=rows, sweep=sweep.tried, skipped=skipped
    )
    return sweep.rule


def _with_base(sweep: _Sweep) -> float:
    """Try the methods that need a base, and return task arithmetic's best `lambda`."""
    data = sweep.data
    scale = sweep.best_lambda("task_arithmetic", {}, _LAMBDAS)
    sweep.best_lambda("ties", {"density": _TIES_DENSITY}, _TIES_LAMBDAS)
    for density in _DARE_DENSITIES:
        sweep.attempt("dare_linear", {"density": density, "lambda": scale})
    tuning = Tuning(data.fitting, data.held_out, _STEPS, _LEARNING_RATE, data.seed)
    rule, kept = adamerging_rule(data, scale, True, tuning)
    settings = {"lambda": scale, "steps": kept.step, "learning_rate": _LEARNING_RATE}
    sweep.attempt("adamerging", settings, rule)
    return scale


def _line(tried: Mapping[str, Any]) -> str:
    settings = ", ".join(f"{key}: {value}" for key, value in tried["parameters"].items())
    return f"{tried['score']:8.4f}  {tried['merge_method']:16} {settings}".rstrip()
