"""A caller's word on an answer: the right one, or a score."""

import asyncio
import json
from functools import partial
from typing import Any

from experts.core.parsing.answers import is_same
from foe_service.config.loader import Config
from foe_service.core.errors import InputError, StoreError
from foe_service.core.prediction import Answer
from foe_service.data.labels import BY_THE_USER
from foe_service.data.targets import read_target
from foe_service.store.requests import find_request, set_feedback
from foe_service.store.writer import GATHER_S, Change, Writer

STORE_WITHIN_S = 5
TRIES = 8  # another process may not have written the request yet


async def give_feedback(
    writer: Writer,
    config: Config,
    id: str,
    key: str,
    target: Any,
    score: float | None,
    at_random: bool,
) -> bool:
    """Whether this key has such a request. The feedback is committed when this returns."""
    truth = None if target is None else read_target(target, config.plain_parser)
    for _ in range(TRIES):
        if row := await _ask(
            writer, lambda transaction: find_request(transaction.connection, id, key)
        ):
            break
        await asyncio.sleep(GATHER_S)
    else:
        return False
    feedback: dict[str, Any] = {"feedback_score": score}
    if truth is not None:
        if row.record is None:
            raise InputError(
                "this request was served with --no-store-inputs, so there is no answer to compare "
                "a `target` with; send a `score`"
            )
        feedback = {"target": truth} | ({"picked": BY_THE_USER} if at_random else {})
        score = _rating(json.loads(row.record)["answer"], truth, config)
    await _ask(writer, partial(set_feedback, id, key, feedback, score))
    return True


async def _ask(writer: Writer, question: Change) -> Any:
    try:
        async with asyncio.timeout(STORE_WITHIN_S):
            return await asyncio.wrap_future(writer.ask(question))
    except (TimeoutError, StoreError):
        raise StoreError("the store is out of reach; send this feedback again later") from None


def _rating(answer: Any, truth: Answer, config: Config) -> float | None:
    """Numbers are hardly ever equal, so they get none."""
    if parts := config.plain_parser.parts:  # a bundle of another task may have answered
        return parts.likeness(answer, truth) if type(answer) is type(truth) else 0.0
    if not isinstance(truth, str):
        return None
    if config.settings.kind.answer == "label" or answer is None:
        return float(answer == truth)
    read = config.plain_parser.answer_in_target
    return float(is_same(read(answer), read(truth)))
