"""Checking an input before any money is spent on it."""

import base64
import hashlib
import json
import mimetypes
import re
from pathlib import Path
from typing import Any

from experts.types import Input
from foe_service.errors import InputError, shorten

_DATA_URL = re.compile(r"data:[^,]*;base64,")
_FORMS = 'text, chat messages, a list of numbers or {"image": "data:…"}'


def check_input(value: Any, in_file: bool = False) -> Input:
    """An image may be a path only in a file: a request must not read the server's disk."""
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and set(value) == {"image"} and isinstance(value["image"], str):
        _check_image(value["image"], in_file)
    elif not isinstance(value, list) or not value:
        raise InputError(f"`input` should be {_FORMS}, not {shorten(value)}")
    elif isinstance(value[0], dict):
        for message in value:
            _check_message(message)
    else:
        for number in value:
            if type(number) not in (int, float) or not abs(number) <= 1e100:
                raise InputError(f"`input` holds {shorten(number)} where a finite number belongs")
    return value


def _check_message(message: Any) -> None:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"each chat message needs a `role`: {shorten(message)}")
    content = message.get("content")
    has_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if not has_parts and not isinstance(content, str | None):
        raise InputError(f"`content` should be text or a list of parts, not {shorten(content)}")


def _check_image(image: str, in_file: bool) -> None:
    if header := _DATA_URL.match(image):
        try:
            base64.b64decode(image[header.end() :], validate=True)
        except ValueError as error:
            raise InputError(f"the image's data is not valid base64: {error}") from None
    elif not in_file or image.startswith("data:"):
        raise InputError("an image should be a URL of the form data:image/png;base64,…")


def image_path(item: Input | None, folder: Path) -> Path | None:
    if isinstance(item, dict) and not item["image"].startswith("data:"):
        return folder / item["image"]
    return None


def embed_image(path: Path) -> Input:
    kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
    return {"image": f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"}


def digest(*values: Any) -> bytes:
    return hashlib.blake2b(json.dumps(values, sort_keys=True).encode(), digest_size=12).digest()
