"""The bundle of day zero, which passes every request to the reference. It is never saved."""

from typing import cast

import numpy as np

from foe_service.bundle.bundle import Bundle, Profile, TrainingSummary
from foe_service.bundle.dataset import USAGE, Dataset
from foe_service.config.loader import Config
from frugal.calibration import Folds, OperatingPoints
from frugal.curve import Curve, Point
from frugal.forecasters.unplanned import Unplanned
from frugal.planner import EVERYONE, Forecaster, Planner
from fuser.fuser import Fuser
from fuser.input_encoder import InputEncoder
from fuser.scorers.simple import Vote
from fuser.tasks.base import Examples, Task
from fuser.tasks.verbatim import VerbatimTask


def untrained_bundle(config: Config) -> Bundle:
    if (name := config.reference) is None:
        raise config.error(
            ("reference",),
            "with no bundle, requests go to the reference: name the expert that you rely on today "
            "with `reference: NAME` or --reference, or name a bundle that `foe train` wrote",
        )
    if not (spec := config.experts[name]).kind:
        raise config.error(("experts", name), f"the reference {name} needs a `kind` to be asked")
    task = cast(Task, VerbatimTask(config.plain_parser))
    planner = Planner(Fuser(task, Vote(), np.zeros(0)), cast(Forecaster, Unplanned()))
    blank = Examples(task.encode([{}], np.zeros((1, 0))), np.zeros(1), np.zeros((1, 1), bool))
    rows = Dataset(
        blank, np.full((1, 1, len(USAGE)), np.nan), np.zeros(1), np.zeros((1, 2)), blank.asked
    )
    profile = Profile(name, spec.meter, spec.label_map, spec.domain, spec.fingerprint, None, 1.0)
    summary = TrainingSummary(
        seed=0,
        rows=0,
        labelled_rows=0,
        measured_rows=0,
        held_out_rows=0,
        unanswered_rows=0,
        quality="agreement",
        fuser="none",
        planner=Unplanned.name,
        reads_input=False,
        on_chats=False,
        input_kind=None,
        candidates={},
        reference=name,
        by_reference=True,
        trained_until=None,
    )
    curve = Curve((Point(EVERYONE, spec.cost.per_call, quality=1, calls=1, error=0),))
    settings = config.settings.model_dump(mode="json") | {"encoder": None}
    points = OperatingPoints(curve, np.zeros((1, 0)))
    encoder, folds = InputEncoder.blank(), Folds((planner,))
    return Bundle(settings, (profile,), summary, encoder, folds, rows, rows, rows, points)
