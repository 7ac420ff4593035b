"""A row that is a chat request: its messages, and the settings beside them."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from pydantic import ValidationError

from experts.chat.common import IDLE
from experts.core.inputs import has_media, is_chat
from experts.core.types import TOOL_SETTINGS, Input, Options
from foe_service.core.chat import ChatSettings, without_idle
from foe_service.core.errors import InputError
from foe_service.core.files import parse_json

Row = dict[str, Any]
Warn = Callable[[str], None]

# Beside a plain input, a key such as `temperature` or `seed` is the user's own.
_OF_ANY_ROW = (*TOOL_SETTINGS, "response_format")
_UNSENT = (IDLE.keys() - {"store", "service_tier", "background", "truncation"}) | {
    *("functions", "function_call", "audio", "prediction", "web_search_options"),
    *("extra_body", "chat_template_kwargs"),
}


def parsed(value: Any) -> Any:
    """Tables and many published sets keep lists and objects as JSON in a text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(InputError):
            return parse_json(value.strip())
    return value


def is_record(row: Row) -> bool:
    """Return whether experts have been asked about the row, whose question is then settled."""
    return row.get("outputs") is not None


def with_chat_as_input(row: Row) -> Row:
    if row.get("input") is not None or (messages := parsed(row.get("messages"))) is None:
        return row
    if not is_chat(messages) or not all(isinstance(m, dict) and "role" in m for m in messages):
        if is_record(row):  # a record needs no input, so the key is the user's own
            return row
        raise InputError("`messages` should be a list in JSON, with a `role` in each message")
    others = {key: value for key, value in row.items() if key != "messages"}
    return others | {"input": list(map(_without_nulls, messages))}


def _without_nulls(message: Row) -> Row:
    """In a set that has been a table, each message has the keys of all the others."""
    return {key: value for key, value in message.items() if value is not None or key == "content"}


def options_of(row: Row, item: Input | None, warn: Warn) -> Options | None:
    """What a row's own keys ask of the experts. None if that is nothing."""
    keys = ChatSettings.model_fields if is_chat(item) else _OF_ANY_ROW
    given = {key: parsed(row[key]) for key in keys if key in row}
    if not isinstance(given.get("stop", []), list):
        given["stop"] = row["stop"]  # it may be the text `{}`
    if is_chat(item):
        for key in sorted(without_idle(row, IDLE).keys() & _UNSENT):
            warn(f"`{key}` is not supported, so it is kept in the row and not sent to the experts")
    elif not given:
        return None
    try:
        settings = ChatSettings.model_validate(given)
    except ValidationError as failure:
        for error in failure.errors():
            if given.pop(key := str(error["loc"][0]), None) is not None:
                warn(
                    f"`{key}` would be refused in a request, so it is not sent to the experts; "
                    "mend it, or rename the key if it is your own"
                )
        settings = ChatSettings.model_validate(given)
    options = settings.options()
    if is_chat(item) and has_media(item):
        options = replace(options, prefers=options.prefers | {"images"})
    return None if options == Options() else options
