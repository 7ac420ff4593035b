"""Telling which chats continue each other, by digests of their messages."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from experts.core.inputs import as_messages, is_chat
from experts.core.types import Input
from foe_service.data.records import Record
from frugal.conversations import NONE, Turns


class Prefixes(NamedTuple):
    """The digests of a chat, and of each request that it may have begun as."""

    whole: str
    earlier: list[str]  # up to each reply of the assistant's, the latest first
    last_reply: int  # the place of that reply among the messages


def prefixes_of(item: Input, key: str) -> Prefixes:
    """Digest a chat. The same messages under another key are another conversation."""
    running = hashlib.sha256(_spelt(key))
    earlier, last_reply, role = [], 0, "assistant"
    for place, message in enumerate(as_messages(item)):
        before, role = role, message.get("role", "")
        if role == "assistant" != before:
            earlier.append(running.hexdigest()[:32])
            last_reply = place
        running.update(_spelt(_as_cached(message)))
    return Prefixes(running.hexdigest()[:32], earlier[::-1], last_reply)


def _as_cached(message: dict[str, Any]) -> str:
    """Return what a provider reads of a message. Clients move their cache marks with each turn."""
    content = message.get("content")
    if isinstance(content, list):
        parts = [{k: v for k, v in part.items() if k != "cache_control"} for part in content]
        is_text = len(parts) == 1 and parts[0].keys() == {"type", "text"}
        content = parts[0]["text"] if is_text else json.dumps(parts, sort_keys=True)
    others = message.keys() - {"role", "content", "cache_control"}
    more = json.dumps({key: message[key] for key in others}, sort_keys=True) if others else ""
    return f"{message.get('role')}:{len(more)}:{more}{content or ''}"


def _spelt(text: str) -> bytes:
    return f"{len(text)}:{text}".encode(errors="surrogatepass")


def turns_of(records: Sequence[Record]) -> Turns:
    """Link the rows that share a `conversation`, and those whose messages continue another's."""
    from scipy.cluster.hierarchy import DisjointSet

    turns = Turns.apart(len(records))
    names = [_named(record) for record in records]
    has_replies = any(_has_reply(record.input) for record in records)
    if not (has_replies or any(names)):
        return turns
    groups = DisjointSet(range(len(records)))
    first_named: dict[tuple[str, str], int] = {}
    for row, name in enumerate(names):
        if name:
            groups.merge(row, first_named.setdefault(name, row))
    prefixes = [prefixes_of(r.input or "", _key_of(r)) for r in records] if has_replies else []
    # Of equal chats, a turn follows the last one before it, or else the first one after it.
    row_of = {own.whole: row for row, own in reversed(list(enumerate(prefixes)))}
    row_of_named = {(own.whole, names[row]): row for row, own in enumerate(prefixes) if names[row]}
    for row, own in enumerate(prefixes):
        row_of[own.whole], turns.is_opening[row] = row, not own.earlier
        for skipped, digest in enumerate(own.earlier):
            before = row_of_named.get((digest, names[row]), row_of.get(digest, NONE))
            if before == NONE:
                continue
            if not (names[row] and names[before]):
                groups.merge(row, before)
            if not skipped:
                turns.follows[row] = before
                turns.gap_s[row] = np.fmax(_time_of(records[row]) - _time_of(records[before]), 0)
            break
    turns.conversation[:] = [groups[row] for row in range(len(records))]
    return turns


def in_conversations(turns: Turns) -> list[list[int]]:
    """Return each conversation's rows, the earlier turns first."""
    rows: dict[int, list[int]] = {group: [] for group in turns.conversation.tolist()}
    for row in np.concatenate(turns.waves).tolist():
        rows[turns.conversation[row]].append(row)
    return list(rows.values())


def previous_turns(records: Mapping[str, Record]) -> dict[str, str]:
    """Return the key of the turn just before each record that has one."""
    keys, previous = list(records), turns_of(list(records.values())).previous.tolist()
    return {key: keys[row] for key, row in zip(keys, previous, strict=True) if row != NONE}


def _has_reply(item: Input | None) -> bool:
    chat = as_messages(item) if item and is_chat(item) else []
    return any(message.get("role") == "assistant" for message in chat)


def _named(record: Record) -> tuple[str, str] | None:
    """Some files have a key `conversation` of their own, which holds messages and names nothing."""
    name = record.extra.get("conversation")
    return (_key_of(record), str(name)) if isinstance(name, str | int) and name != "" else None


def _key_of(record: Record) -> str:
    """Return the name of the key that sent it, if the row came from a store."""
    return str(record.extra.get("key")) if "audited" in record.extra else ""


def _time_of(record: Record) -> float:
    with suppress(KeyError, TypeError, ValueError):
        moment = datetime.fromisoformat(record.extra["served_at"])
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return np.nan
