"""A caller's word on an answer: the right one, or a score."""

import json
from functools import partial
from typing import Any

from sqlalchemy import Row

from experts.core.parsing.answers import is_same
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.core.prediction import Answer
from foe_service.data.labels import BY_THE_USER
from foe_service.data.targets import read_target
from foe_service.monitoring.recorder import Recorder
from foe_service.store.requests import set_feedback


async def give_feedback(
    recorder: Recorder,
    row: Row[Any],
    config: Config | None,
    target: Any,
    score: float | None,
    at_random: bool,
) -> None:
    """Store feedback on a request. `config` is that of its route, if that is still served."""
    feedback: dict[str, Any] = {"feedback_score": score}
    if target is not None:
        if config is None:
            raise InputError("this request's route is not served, so it takes only a `score`")
        truth = read_target(target, config.plain_parser)
        if row.record is None:
            raise InputError(
                "this request was served with --no-store-inputs, so there is no answer to compare "
                "a `target` with; send a `score`"
            )
        feedback = {"target": truth} | ({"picked": BY_THE_USER} if at_random else {})
        score = rating_of(json.loads(row.record)["answer"], truth, config)
    await recorder.commit(partial(set_feedback, row.id, feedback, score))


def rating_of(answer: Any, truth: Answer, config: Config) -> float | None:
    """Return how right an answer is, from 0 to 1. Numbers are hardly ever equal, and get none."""
    if parts := config.plain_parser.parts:  # a bundle of another task may have answered
        return parts.likeness(answer, truth) if type(answer) is type(truth) else 0.0
    if not isinstance(truth, str):
        return None
    if config.settings.kind.answer == "label" or answer is None:
        return float(answer == truth)
    read = config.plain_parser.answer_in_target
    return float(is_same(read(answer), read(truth)))
