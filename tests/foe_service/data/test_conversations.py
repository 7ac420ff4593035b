"""Which rows belong to one conversation."""

import numpy as np
import pytest

from foe_service.data.conversations import turns_of
from foe_service.data.records import Record
from frugal.conversations import NONE
from tests.support import agents
from tests.support.traffic import says

FIRST = [says("system", "Be brief."), says("user", "Hi")]
SECOND = [*FIRST, says("assistant", "Hello"), says("user", "And?")]
THIRD = [*SECOND, says("assistant", "No more"), says("user", "Bye")]


def groups(turns):
    return [turns.conversation.tolist().index(each) for each in turns.conversation]


def test_a_chat_follows_the_one_that_it_continues_in_any_order():
    other = [FIRST[0], says("user", "Ho")]
    turns = turns_of([Record(input=chat) for chat in (THIRD, other, FIRST, SECOND)])
    assert turns.previous.tolist() == [3, NONE, NONE, 2]
    assert groups(turns) == [0, 1, 0, 0]


def test_a_moved_cache_mark_does_not_part_a_conversation():
    part = {"type": "text", "text": "Hi", "cache_control": {"type": "ephemeral"}}
    marked = [FIRST[0], says("user", [part])]
    assert turns_of([Record(input=marked), Record(input=SECOND)]).previous.tolist() == [NONE, 0]


def test_a_name_joins_rows_but_only_under_one_key():
    extras = [{"conversation": "a", "key": key, "audited": True} for key in ("x", "x", "y")]
    records = [Record(input=f"row {n}", extra=extra) for n, extra in enumerate(extras)]
    assert groups(turns_of(records)) == [0, 0, 2]


def test_turns_that_are_alike_count_as_one_draw():
    turns = turns_of([Record(input=chat) for seed in range(200) for chat in agents.turns(seed)])
    values = np.random.default_rng(0).random(len(turns.number))[turns.conversation]
    assert turns.widening(values) == pytest.approx(np.sqrt(len(values) / 200), rel=0.1)
    drawn = turns.conversation[turns.independent()]
    assert 100 < len(drawn) == len(set(drawn))
