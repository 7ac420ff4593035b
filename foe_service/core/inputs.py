"""Checking an input before any money is spent on it: its form, and its kind against training's."""

import base64
import hashlib
import io
import json
import mimetypes
import re
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypedDict

from experts.core.inputs import as_pair, is_chat, is_image, parts_of, text_of
from experts.core.types import Input
from foe_service.core.errors import InputError, Unquoted, shorten

MAX_PIXELS = 25_000_000
MAX_PARTS = 20_000
_LISTS_OF_PARTS = ("content", "tool_calls", "output")
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")

_DATA_URL = re.compile(r"data:[^,]*;base64,")
_SORTED = json.JSONEncoder(sort_keys=True)
_FORMS = (
    "text, chat messages, a list of numbers, a pair of texts, several texts by name "
    'or {"image": "data:…"}'
)
GREY_PIXEL = (
    "data:image/png;base64,"
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNoAAAAggCBd81ytgAAAABJRU5ErkJggg=="
)


def check_input(value: Any, in_file: bool = False) -> Input:
    """Only a file may name a path or a URL: a request must not have anything read or fetched.

    A pair of texts comes back with names, so that nothing further on meets a list of texts.
    """
    if isinstance(value, str):
        return value
    if isinstance(value, dict) and set(value) == {"image"} and isinstance(value["image"], str):
        _check_image(value["image"], in_file)
    elif len(parts := parts_of(value)) > 1:
        for text in parts.values():
            if not isinstance(text, str):
                raise InputError(f"a part of `input` should be text, not {_shown(text, in_file)}")
    elif not isinstance(value, list) or not value:
        found = "an empty list" if value == [] else _shown(value, in_file)
        raise InputError(f"`input` should be {_FORMS}, not {found}")
    elif isinstance(value[0], dict):
        check_length(value, "input")
        for message in value:
            _check_message(message, in_file)
    elif all(isinstance(text, str) for text in value):
        if len(value) != 2:
            raise InputError(
                f"a list of texts in `input` should be a pair, and this one has {len(value)}; "
                "give one text by itself, or more as an object with a name for each"
            )
        return as_pair(*value)
    else:
        for number in value:
            if type(number) not in (int, float) or not abs(number) <= 1e100:
                found = _shown(number, in_file)
                raise InputError(f"`input` holds {found} where a finite number belongs")
    return value


def check_length(messages: list[Any], param: str) -> None:
    """Refuse a chat with so many messages and parts that reading them would hold a server up."""
    count = len(messages)
    if count <= MAX_PARTS:
        lists = (m.get(key) for m in messages if isinstance(m, dict) for key in _LISTS_OF_PARTS)
        count += sum(len(each) for each in lists if isinstance(each, list))
    if count > MAX_PARTS:
        message = f"`{param}` has over {MAX_PARTS:,} messages and parts, which is the limit"
        raise InputError(message, param=param)


def _shown(value: Any, in_file: bool) -> str:
    return shorten(value if in_file else Unquoted(value))


def _check_message(message: Any, in_file: bool) -> None:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise InputError(f"each chat message needs a `role`: {_shown(message, in_file)} has none")
    content = message.get("content")
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        for part in () if in_file else content:
            _check_part(part)
    elif not isinstance(content, str | None):
        found = _shown(content, in_file)
        raise InputError(f"`content` should be text or a list of parts, not {found}")


def _check_part(part: dict[str, Any]) -> None:
    """An expert's server would fetch what a part points to, from inside the operator's network."""
    kind, media = part.get("type", "text"), part.keys() - {"type", "text", "cache_control"}
    if kind == "image_url" and media == {"image_url"} and "text" not in part:
        image = part["image_url"]
        _check_image(str(image.get("url") if isinstance(image, dict) else image), in_file=False)
    elif kind != "text" or media or not isinstance(part.get("text"), str):
        raise InputError(
            f"this part of type {shorten(kind)} is not supported: send `text` or `image_url`"
        )


def _check_image(image: str, in_file: bool) -> None:
    if header := _DATA_URL.match(image):
        try:
            data = base64.b64decode(image[header.end() :], validate=True)
        except ValueError as error:
            raise InputError(f"the image's data is not valid base64: {error}") from None
        if not in_file:
            _check_pixels(data)
    elif not in_file or image.startswith("data:"):
        raise InputError("an image should be a URL of the form data:image/png;base64,…")


def _check_pixels(data: bytes) -> None:
    """From the header alone: a few kilobytes can unpack to gigabytes."""
    from PIL import Image

    try:
        with warnings.catch_warnings(action="ignore"):
            width, height = Image.open(io.BytesIO(data), formats=IMAGE_FORMATS).size
    except Image.DecompressionBombError:
        width = height = MAX_PIXELS
    except (OSError, ValueError):
        raise InputError(f"the image is not one of {', '.join(IMAGE_FORMATS)}") from None
    if width * height > MAX_PIXELS:
        raise InputError(f"the image is over the limit of {MAX_PIXELS:,} pixels")


def plain(value: Any) -> Any:
    """A Python caller's arrays, tuples and NumPy numbers, as JSON would have given them."""
    if hasattr(value, "tolist"):
        # An array of objects, such as a chat from Parquet, may hold more arrays.
        return plain(value.tolist()) if getattr(value, "dtype", 0) == "O" else value.tolist()
    if isinstance(value, Mapping):
        return {key: plain(inner) for key, inner in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def checked_inputs(inputs: Iterable[Any]) -> list[Input]:
    """A Python caller's, as a server would check them, before any is paid for."""
    items = listed(inputs)
    for i, item in enumerate(items):
        try:
            items[i] = check_input(item)
        except InputError as error:
            raise InputError(f"inputs[{i}]: {error}" if len(items) > 1 else str(error)) from None
    return items


def listed(items: Iterable[Any]) -> list[Any]:
    """Iterating over a text, a mapping or a table would give its letters, keys or column names."""
    if isinstance(items, str | Mapping) or hasattr(items, "columns"):
        raise InputError(
            f"expected a list with one item for each row, not a {type(items).__name__}"
        )
    return plain(list(items))


def image_path(item: Input | None, folder: Path) -> Path | None:
    if is_image(item) and not item["image"].startswith("data:"):
        return folder / item["image"]
    return None


def embed_image(path: Path) -> Input:
    kind = mimetypes.guess_type(path)[0] or "application/octet-stream"
    return {"image": f"data:{kind};base64,{base64.b64encode(path.read_bytes()).decode()}"}


def digest(*values: Any) -> bytes:
    return hashlib.blake2b(_SORTED.encode(values).encode(), digest_size=12).digest()


class InputKind(TypedDict):
    """Chats and texts in several parts are text too."""

    name: Literal["text", "image", "numbers"]
    length: int | None  # of a list of numbers, if it is always the same


def common_kind(inputs: Iterable[Input | None]) -> InputKind | None:
    """None if they differ, or if any is unknown."""
    kinds = [None if item is None else _kind_of(item) for item in inputs]
    if not (first := kinds[0]) or any(not kind or kind["name"] != first["name"] for kind in kinds):
        return None
    return first if all(kind == first for kind in kinds) else {**first, "length": None}


def check_kind(item: Input, trained: InputKind | None) -> None:
    if trained is None or (trained["name"] == "image" and is_chat(item)):  # which may hold one
        return
    given = _kind_of(item)
    if given["name"] != trained["name"] or trained["length"] not in (None, given["length"]):
        raise InputError(
            f"`input` should be {_in_words(trained)}, as in training, and not {_in_words(given)}",
            param="input",
        )


def made_up(trained: InputKind | None, text: str) -> Input:
    """An input to show the form, since a bundle keeps no real one."""
    if trained is None or trained["name"] == "text":
        return text
    if trained["name"] == "image":
        return {"image": GREY_PIXEL}
    return [0.0] * (trained["length"] or 1)


def _kind_of(item: Input) -> InputKind:
    if is_image(item):
        return {"name": "image", "length": None}
    if text_of(item) is None:
        return {"name": "numbers", "length": len(item)}
    return {"name": "text", "length": None}


def _in_words(kind: InputKind) -> str:
    if kind["name"] == "numbers":
        return f"a list of {kind['length']} numbers" if kind["length"] else "a list of numbers"
    return "text" if kind["name"] == "text" else 'an image, as {"image": "data:…"}'
