"""What the chat routes remember for a while, because some clients count on it."""

import asyncio
import json
import time
from collections import OrderedDict
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, takewhile

from experts.chat import responses
from experts.chat.apis import MALFORMED, data_of
from experts.chat.common import OURS
from experts.core.chat import Json, Transcript
from foe_service.core.errors import InputError, StoreError
from foe_service.core.inputs import digest
from foe_service.engine.request import Result
from foe_service.monitoring.recorder import Recorder
from foe_service.store.histories import find_histories
from foe_service.store.writer import GATHER_S

REMEMBERED_S = 30  # clients' retries are over by then
MAX_REMEMBERED = 10_000
STORED_S = 30 * 86_400  # as long as OpenAI keeps a response
MAX_BYTES = 32_000_000
FORGOTTEN = (
    "an `item_reference` names an item that this server does not have: send whole items, "
    "as clients do with `store: false`"
)


@dataclass
class RecentFailures:
    """Paid failures, by a digest of the request: some clients repeat a 503 whatever it says."""

    _failures: dict[bytes, tuple[float, str]] = field(default_factory=dict)  # the oldest first

    def __bool__(self) -> bool:
        now = time.monotonic()
        for key in list(takewhile(lambda key: self._failures[key][0] <= now, self._failures)):
            del self._failures[key]
        return bool(self._failures)

    def add(self, key: bytes, message: str) -> None:
        self._failures.pop(key, None)
        if len(self._failures) < MAX_REMEMBERED:
            self._failures[key] = time.monotonic() + REMEMBERED_S, message

    def message_for(self, key: bytes) -> str | None:
        if not self or key not in self._failures:
            return None
        until, message = self._failures[key]
        return (
            f"{message}. That was a moment ago, and this repeat asked nobody and is free; "
            f"try again in {until - time.monotonic() + 0.5:.0f} s, or with another `foe.id`"
        )


@dataclass
class RecentItems:
    """The items of the responses that we wrote. Some clients send one back as its id alone.

    Each key has its own. Those that have gone unused longest are forgotten.
    """

    _items: OrderedDict[tuple[str, str], str] = field(default_factory=OrderedDict)
    _bytes: int = 0

    def add(self, key: str, item: Json) -> None:
        self._items[key, item["id"]] = text = json.dumps(item)
        self._bytes += len(text)
        while self._bytes > MAX_BYTES:
            self._bytes -= len(self._items.popitem(last=False)[1])

    def expanded(self, key: str, items: list[Json]) -> list[Json]:
        """Return the items, with each reference to one of these as that item."""
        whole, size = [], 0
        for item in items:
            place = key, str(item.get("id"))
            if responses.is_reference(item) and place in self._items:
                self._items.move_to_end(place)
                # An id is short, so the limit on a body's size is no limit on what it stands for.
                size += len(self._items[place])
                if size > MAX_BYTES:
                    raise InputError("the items that are referred to are too large", param="input")
                item = json.loads(self._items[place])
            elif responses.is_reference(item) and OURS in place[1]:
                raise InputError(FORGOTTEN, param="input")
            whole.append(item)
        return whole


@dataclass
class Owners:
    """Which key got each response that a provider has stored, and each of its items.

    All keys share the expert's key, so the provider would show one's text to another who names it.
    """

    recorder: Recorder | None
    _keys: OrderedDict[str, str] = field(default_factory=OrderedDict)  # by the digest of an id

    def note(self, key: str, result: Result) -> None:
        outputs = (attempt.output for attempt in result.state.attempts if attempt.output)
        for id in chain.from_iterable(_ids_in(o.transcript) for o in outputs if o.transcript):
            self._keys[name := _name_of(id)] = key
            if len(self._keys) > MAX_REMEMBERED:
                self._keys.popitem(last=False)
            if self.recorder:
                self.recorder.writer.file(name, key, True, STORED_S)

    async def check(self, key: str, body: Json) -> None:
        """Refuse a request that names what this key is not known to have got."""
        items = body["input"] if isinstance(body.get("input"), list) else []
        references = [item.get("id") for item in items if responses.is_reference(item)]
        named = {_name_of(id) for id in (body.get("previous_response_id"), *references) if id}
        # Thinking may be looked up by its id too, but may as well have come from elsewhere.
        thoughts = {_name_of(item.get("id")) for item in items if item.get("type") == "reasoning"}
        owners = await self._owners(named | thoughts)
        if named - owners.keys():  # another process may be about to store it
            await asyncio.sleep(2 * GATHER_S)
            owners = await self._owners(named | thoughts)
        if named - owners.keys() or set(owners.values()) - {key}:
            raise InputError("this key has no response or item of that id", param="input")

    async def _owners(self, names: set[str]) -> dict[str, str]:
        owners = {name: self._keys[name] for name in names if name in self._keys}
        if self.recorder and (unknown := names - owners.keys()):
            try:
                owners |= await self.recorder.read(partial(find_histories, unknown))
            except StoreError:  # its words name the store
                raise StoreError("the store is out of reach") from None
        return owners


def _name_of(id: object) -> str:
    return digest("stored response", id).hex()


def _ids_in(transcript: Transcript) -> list[str]:
    if transcript.api == responses.NAME:
        with suppress(*MALFORMED):
            closing = (responses.foe_place(data_of(e) or {}) for e in reversed(transcript.events))
            response = next(filter(None, closing), None) or json.loads(transcript.body)
            return [each["id"] for each in (response, *response["output"]) if "id" in each]
    return []
