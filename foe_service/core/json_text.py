"""JSON for what every request writes, where the standard library takes five times as long."""

import json
from typing import Any

from pydantic_core import PydanticSerializationError, to_json


def json_text(value: Any) -> str:
    """In ASCII, which any client can read and any database can hold."""
    try:
        return to_json(value, ensure_ascii=True).decode()
    except PydanticSerializationError:  # half a surrogate pair, which is a user's text too
        return json.dumps(value)
