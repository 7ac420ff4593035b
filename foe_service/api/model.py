"""A bundle and its experts, for use from Python."""

import asyncio
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from threading import Lock
from typing import Any, Unpack

from foe_service.bundle.bundle import Bundle
from foe_service.bundle.dataset import read_collected
from foe_service.config.loader import Config
from foe_service.core.aio import run_alone, run_shared
from foe_service.core.inputs import checked_inputs
from foe_service.core.policy import Policy, PolicyArguments
from foe_service.core.prediction import NoAnswerError, Prediction
from foe_service.data.records import Record, read_records
from foe_service.data.sources import Columns, Rows, Source
from foe_service.engine.engine import Engine
from foe_service.engine.files import FileRun
from foe_service.engine.trained import TrainedRoute
from foe_service.evaluation.cross_validation import cross_validate
from foe_service.evaluation.evaluate import evaluate
from foe_service.evaluation.report.page import check_report_path, write_report
from foe_service.evaluation.scores import Evaluation
from foe_service.pool.pool import start_replicas


class Model:
    """What `train` and `load` give. Experts are started by the first prediction that needs them.

    Any threads may share the plain methods. The async ones belong to one event loop at a time.
    """

    def __init__(
        self, bundle: Bundle, config: Config | None, cross_validated: Evaluation | None = None
    ) -> None:
        self._recorded = TrainedRoute(bundle, config, start=None)
        self._engines: dict[tuple[int, bool, bool], tuple[TrainedRoute, Engine]] = {}
        self._process = os.getpid()
        self._cross_validated = cross_validated
        self._starting = Lock()

    def predict(
        self, input: Any, *, id: str | None = None, **policy: Unpack[PolicyArguments]
    ) -> Prediction:
        """Raises NoAnswerError if no expert gives a usable output."""
        return _answered(*self._predictions(_source_of([input], id), policy))

    async def apredict(
        self, input: Any, *, id: str | None = None, **policy: Unpack[PolicyArguments]
    ) -> Prediction:
        return _answered(*await self._apredict(_source_of([input], id), policy))

    def predict_many(
        self, inputs: Iterable[Any], **policy: Unpack[PolicyArguments]
    ) -> list[Prediction]:
        """In order. An input that nobody answers has `output` None."""
        return list(self._predictions(_source_of(inputs), policy))

    async def apredict_many(
        self, inputs: Iterable[Any], **policy: Unpack[PolicyArguments]
    ) -> list[Prediction]:
        return await self._apredict(_source_of(inputs), policy)

    def predict_records(
        self,
        rows: Rows,
        *,
        columns: Columns | None = None,
        steer: bool = True,
        **policy: Unpack[PolicyArguments],
    ) -> Iterator[Prediction]:
        """A row with `outputs` is replayed from them, and any other goes to the experts."""
        return self._predictions(Source.of(rows, columns), policy, steer)

    def evaluate(
        self,
        records: Rows,
        *,
        columns: Columns | None = None,
        report: str | os.PathLike[str] | None = None,
        **policy: Unpack[PolicyArguments],
    ) -> Evaluation:
        """Quality and cost on records that it was not trained on. No expert is asked."""
        chosen = self._recorded.policy_for(Policy.of(**policy))
        if report is not None:
            check_report_path(Path(report))
        rows = read_collected(Source.of(records, columns), self._recorded.config)
        run = run_alone(evaluate(self._recorded, rows, chosen))
        if report is not None:
            write_report(run, Path(report))
        return run.evaluation

    def cross_validate(self) -> Evaluation:
        """Quality and cost as training measured them."""
        bundle, policy = self._recorded.bundle, self._recorded.config.policy
        return self._cross_validated or cross_validate(bundle, (), policy).evaluation

    def _predictions(
        self, source: Source, policy: PolicyArguments, steer: bool = False
    ) -> Iterator[Prediction]:
        chosen = self._recorded.policy_for(Policy.of(**policy))
        engine, records = self._prepare(source, chosen, is_async=False)
        run = FileRun(engine, records, chosen, steer)
        return (r.prediction() for group in run.groups() for r in run_shared(run.answer, group))

    async def _apredict(self, source: Source, policy: PolicyArguments) -> list[Prediction]:
        chosen = self._recorded.policy_for(Policy.of(**policy))
        # Starting the experts would hold up the caller's loop.
        engine, records = await asyncio.to_thread(self._prepare, source, chosen, is_async=True)
        results = await FileRun(engine, records, chosen, steer=False).answer_all()
        return [result.prediction() for result in results]

    def _prepare(
        self, source: Source, policy: Policy, is_async: bool
    ) -> tuple[Engine, list[Record]]:
        """Read and check the rows, and return them with an engine that can answer them all."""
        bundle, config = self._recorded.bundle, self._recorded.config
        records = list(read_records(source, config, targets=False))
        is_live = any(record.outputs is None for record in records)
        # Experts work on the loop that asks them, and on threads that a fork does not copy.
        key = os.getpid(), is_async, is_live
        with self._starting:
            if key not in self._engines:
                before = self._recorded if os.getpid() == self._process else None
                start = start_replicas if is_live else None
                route = TrainedRoute(bundle, config, start, before=before)
                self._engines[key] = route, Engine(route)
        route, engine = self._engines[key]
        route.check_records(records, policy)
        return engine, records


def _source_of(inputs: Iterable[Any], id: str | None = None) -> Source:
    rows = [{"input": item, "id": id} for item in checked_inputs(inputs)]
    return replace(Source.of(rows), reads_answers=False)


def _answered(prediction: Prediction) -> Prediction:
    if prediction.output is None and prediction.stop != "abstain":
        raise NoAnswerError(prediction)
    return prediction
