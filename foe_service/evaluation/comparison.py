"""`foe compare`: single experts, ensembles, merges and bundles side by side, on the same records.

A row's cell is its `domain`, or `task/domain` if it has a `task`. A cell is held in if an expert's
`domain` names it, and is unseen otherwise. Each kind gets the mean of its cells' accuracies.
Single experts and ensembles take an expert's first sample, and a bundle those that it asks for.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from experts.core.meter import Size
from experts.local.merge_files import merge_seconds, weight_files
from experts.specs.kinds import TransformersSpec
from foe_service.bundle.bundle import Bundle
from foe_service.config.loader import Config
from foe_service.core.policy import Policy
from foe_service.core.text_table import aligned
from foe_service.data.records import Record
from foe_service.engine.engine import Engine
from foe_service.engine.files import FileRun
from foe_service.engine.trained import TrainedRoute
from foe_service.training.targets import labelled
from foe_service.training.truth import choose_truth, with_truth
from fuser.arrays import Bools, Floats
from fuser.ensembles import ensembles, mixture_weights


@dataclass(frozen=True)
class Line:
    """One method's figures."""

    method: str
    held_in: float | None
    unseen: float | None
    accuracy: float  # over all rows
    error: float  # its standard error
    calls: float
    cost: float
    weights_mb: float | None  # of all the models that it may ask
    merge_s: float | None

    def cells(self) -> list[str]:
        forms = ".1%", ".1%", ".1%", ".1%", ".2f", ".4g", ",.1f", ".1f"
        method, *figures = asdict(replace(self, error=1.96 * self.error)).values()
        pairs = zip(figures, forms, strict=True)
        return [method, *("" if figure is None else format(figure, form) for figure, form in pairs)]


@dataclass(frozen=True)
class Comparison:
    """Every method's figures, and the cells that they are split by."""

    held_in: list[str]
    unseen: list[str]
    lines: list[Line]
    metric: str  # "accuracy", or with no labels "agreement"

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def table(self) -> str:
        cells = f"{len(self.held_in)} held in", f"{len(self.unseen)} unseen"
        head = [
            "" if self.metric == "accuracy" else self.metric,
            *cells,
            "all rows",
            "± 95%",
            "calls",
            "cost",
            "weights MB",
            "merge s",
        ]
        return aligned([head, *(line.cells() for line in self.lines)])


async def compare(
    config: Config,
    records: Sequence[Record],
    bundles: Mapping[str, Bundle],
    budgets: Iterable[float],
) -> Comparison:
    """The weighted ensemble learns from the first bundle's rows, as its fuser did."""
    if config.settings.kind.answer != "label" or config.settings.kind.option_letters:
        raise config.error(("task",), "`compare` is for the task `classify`; use `foe eval`")
    engines = {title: _engine(bundle, config) for title, bundle in bundles.items()}
    truth = choose_truth(config, records)
    records = with_truth(truth, config, records)
    scorer = _Scorer(config, labelled(records, config, (), truth))
    probs, charges = scorer.recorded()
    names, labels = list(config.experts), np.array(config.settings.labels)

    def asking(method: str, said: Any, experts: list[int]) -> Line:
        answers = np.where(probs[:, experts].any((1, 2)), labels[said], None)
        cost = charges[:, experts].sum(1)
        return scorer.line(method, answers, [names[k] for k in experts], len(experts), cost)

    own = [k for k, name in enumerate(names) if name not in scorer.merges]
    merged = [k for k, name in enumerate(names) if name in scorer.merges]
    lines = [asking(f"expert {names[k]}", probs[:, k].argmax(1), [k]) for k in own]
    if len(own) > 1:
        weights = _weights(next(iter(bundles.values())), [names[k] for k in own])
        combined = ensembles(probs[:, own], weights).items()
        lines += [asking(f"{kind} ensemble", said, own) for kind, said in combined]
    lines += [asking(f"merge {names[k]}", probs[:, k].argmax(1), [k]) for k in merged]

    policies = {"FoE": Policy.of(all=True), "FrugalFoE": Policy.of()}
    policies |= {f"FrugalFoE, budget {budget:g}": Policy.of(budget=budget) for budget in budgets}
    for title, engine in engines.items():
        pool = list(engine.config.with_student(None).experts)
        for method, policy in policies.items():
            results = await FileRun(engine, records, policy).answer_all()
            said = [result.prediction() for result in results]
            answers, costs = [p.output for p in said], [p.cost for p in said]
            calls = [len(p.queried) for p in said]
            lines.append(scorer.line(f"{title}: {method}", answers, pool, calls, costs))
    return Comparison(
        list(scorer.held_in), list(scorer.unseen), lines, truth.name.split()[-1]
    )  # unweighted


def _engine(bundle: Bundle, config: Config) -> Engine:
    known = config.only(bundle.names)
    return Engine(TrainedRoute(bundle, known if known.experts else config, start=None))


def _weights(bundle: Bundle, names: Sequence[str]) -> Floats:
    """0 for an expert that the bundle does not know."""
    examples = bundle.measured.examples
    evidence, truth = examples.evidence, examples.truth
    backing = (evidence.weights * (evidence.answers == truth[:, None, None])).max(2)
    known = dict(zip(bundle.columns, backing.T, strict=True))
    return mixture_weights(np.stack([known.get(n, np.zeros(len(truth))) for n in names], axis=1))


class _Scorer:
    """Turns a method's answers into its line."""

    def __init__(self, config: Config, records: Sequence[Record]) -> None:
        self._config, self._records = config, records
        self._files = {
            name: weight_files(spec.model, config.folder)
            if isinstance(spec, TransformersSpec)
            else set()
            for name, spec in config.experts.items()
        }
        seconds = {name: merge_seconds(files) for name, files in self._files.items()}
        self.merges = {name: took for name, took in seconds.items() if took is not None}

        cells = np.array([_cell(record) for record in records])
        trained_on = {spec.domain or name for name, spec in config.experts.items()}
        masks = {str(cell): cells == cell for cell in np.unique(cells) if cell}
        self.held_in = {cell: rows for cell, rows in masks.items() if cell in trained_on}
        self.unseen = {cell: rows for cell, rows in masks.items() if cell not in trained_on}

    def recorded(self) -> tuple[Floats, Floats]:
        """[rows, experts, labels] probabilities, and [rows, experts] charges."""
        experts, labels = self._config.experts, self._config.settings.labels
        probs = np.zeros((len(self._records), len(experts), len(labels)), np.float32)
        charges = np.zeros(probs.shape[:2])
        for k, (name, spec) in enumerate(experts.items()):
            meter = spec.meter
            for row, record in enumerate(self._records):
                if record.outputs is None or name not in record.outputs:
                    raise record.error(f"this row has no output of {name}; run `foe collect` again")
                if (output := record.outputs[name]) and output.usable:
                    said = output.probs or {output.label or "": 1.0}
                    probs[row, k] = [said.get(label, 0) for label in labels]
                charges[row, k] = meter.charge(output, Size.of(record.input or "")).cost
        return probs, charges

    def line(self, method: str, answers: Any, experts: list[str], calls: Any, cost: Any) -> Line:
        right: Bools = np.array(
            [r.target == a for r, a in zip(self._records, answers, strict=True)]
        )
        files = [self._files[name] for name in experts]
        size = sum(path.stat().st_size for path in set().union(*files))
        merging = [self.merges[name] for name in experts if name in self.merges]
        return Line(
            method,
            _mean_of_cells(right, self.held_in),
            _mean_of_cells(right, self.unseen),
            float(right.mean()),
            float(right.std() / np.sqrt(len(right))),
            float(np.mean(calls)),
            float(np.mean(cost)),
            size / 1e6 if all(files) else None,
            sum(merging) if merging else None,
        )


def _cell(record: Record) -> str:
    parts = record.extra.get("task"), record.domain
    return "/".join(str(part) for part in parts if part is not None)


def _mean_of_cells(right: Bools, cells: Mapping[str, Bools]) -> float | None:
    return float(np.mean([right[rows].mean() for rows in cells.values()])) if cells else None
