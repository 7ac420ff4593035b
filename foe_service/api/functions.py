"""The steps of a project, for Python and for the `foe` command alike."""

import math
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from foe_service.api.model import Model
from foe_service.bundle.dataset import read_collected
from foe_service.bundle.folder import check_destination, load_bundle, save_bundle
from foe_service.collection import collector
from foe_service.collection.run import Collected
from foe_service.config.loader import Config, config_of, load_config
from foe_service.core.errors import InputError
from foe_service.data.labels import with_labels
from foe_service.data.sources import Columns, Rows, Source
from foe_service.evaluation.cross_validation import cross_validate
from foe_service.evaluation.report.page import add_report
from foe_service.monitoring.examples import examples_in
from foe_service.monitoring.staleness import Staleness, spells_in
from foe_service.training import pipeline
from foe_service.training.student import read_examples
from foe_service.training.truth import choose_truth

Location = str | os.PathLike[str]
# The path of a `foe.yaml`, or a mapping with its keys, in which an expert may be a function.
Configuration = Location | Mapping[str, Any]


def collect(
    examples: Rows,
    output: Location,
    config: Configuration,
    *,
    columns: Columns | None = None,
    max_spend: float = math.inf,
    refresh: Collection[str] = (),
    retry_nulls: bool = False,
    logged_as: str | None = None,
    logged_models: Sequence[str] = (),
    whole_chat: bool = False,
    reference: str | None = None,
) -> Collected:
    """Ask every expert about every example that the records in `output` do not have yet."""
    if not max_spend >= 0:
        raise InputError(f"`max_spend` should be a number of 0 or more, not {max_spend}")
    if whole_chat and logged_as is not None:
        raise InputError("--whole-chat and --logged-as say different things of the last message")
    source = replace(Source.of(examples, columns), logged_as=logged_as, logged_models=logged_models)
    source = replace(source, reads_answers=False) if whole_chat else source
    config_ = _config(config).with_reference(reference)
    return collector.collect(config_, source, Path(output), max_spend, refresh, retry_nulls)


def train(
    records: Rows,
    output: Location,
    config: Configuration,
    *,
    columns: Columns | None = None,
    fuser: str | None = None,
    planner: str | None = None,
    seed: int = 0,
    reference: str | None = None,
    labels: Location | Sequence[Location] = (),
    examples: Rows | None = None,
) -> Model:
    """Learn a fuser and a planner, and write the bundle to the folder `output`.

    `examples` are labelled rows that no expert was asked about. They teach the student.
    """
    config_, folder = _config(config).with_reference(reference), Path(output)
    check_destination(folder)
    source = Source.of(records, columns)
    rows = read_collected(source, config_)
    sheets = [labels] if isinstance(labels, str | os.PathLike) else labels
    rows = with_labels(rows, map(Source.of, sheets), config_) if sheets else rows
    given = [] if examples is None else read_examples(Source.of(examples, columns), config_)
    truth = choose_truth(config_, rows)
    if source.store:
        given += examples_in(source, config_, truth, Staleness(config_, rows, spells_in(source)))
    trained = pipeline.train(config_, rows, fuser, planner, seed, truth, given)
    save_bundle(trained.bundle, folder)
    run = cross_validate(trained.bundle, trained.domains, config_.policy)
    add_report(trained, run, folder)
    return Model(trained.bundle, config_, run.evaluation)


def load(
    bundle: Location, config: Configuration | None = None, *, reference: str | None = None
) -> Model:
    """Without a config, the bundle's own prices hold, and only recorded outputs can be fused."""
    config_ = None if config is None else _config(config)
    loaded = load_bundle(Path(bundle))
    if reference is not None:
        config_ = (config_ or loaded.own_config()).with_reference(reference)
    return Model(loaded, config_)


def _config(config: Configuration) -> Config:
    return config_of(config) if isinstance(config, Mapping) else load_config(Path(config))
