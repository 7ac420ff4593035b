"""Reading an input as the text, the image or the chat messages that a model needs."""

import base64
import io
from typing import TYPE_CHECKING, TypeGuard

from experts.core.drafts import ANSWERS, INSTRUCTION
from experts.core.types import Input

if TYPE_CHECKING:
    from PIL.Image import Image

import json
from typing import Any

PLACEHOLDER = "{input}"


def is_chat(item: Input | None) -> bool:
    return isinstance(item, list) and bool(item) and isinstance(item[0], dict)


def is_image(item: Input | None) -> TypeGuard[dict[str, str]]:
    return isinstance(item, dict) and "image" in item


def parts_of(item: Input | None) -> dict[str, str]:
    """The named texts of an input that has several, such as a premise and a hypothesis."""
    return item if isinstance(item, dict) and "image" not in item else {}


def as_pair(first: str, second: str) -> dict[str, str]:
    """Under the names that transformers gives them."""
    return {"text": first, "text_pair": second}


def pair_of(item: Input) -> list[str] | None:
    """What a classifier reads: one text, or the two of a pair."""
    if (parts := parts_of(item)).keys() == {"text", "text_pair"}:
        return [parts["text"], parts["text_pair"]]
    if len(parts) == 2:
        return list(parts.values())
    return None if (text := text_of(item)) is None else [text]


def text_of(item: Input | None) -> str | None:
    """The text itself, or that of all its parts or chat messages. None for any other input."""
    if isinstance(item, str):
        return item
    if parts := parts_of(item):
        return "\n".join(
            name + (":\n" if "\n" in text else ": ") + text for name, text in parts.items()
        )
    if item is None or not is_chat(item):
        return None
    texts = []
    for message in item:
        content = message.get("content") if isinstance(message, dict) else None
        pieces = content if isinstance(content, list) else [{"text": content}]
        texts += [part.get("text") for part in pieces if isinstance(part, dict)]
    return "\n".join(text for text in texts if isinstance(text, str))


def image_of(item: Input) -> "Image":
    from PIL import Image, ImageOps

    if not is_image(item):
        raise ValueError('this model needs an input of the form {"image": "data:…"}')
    image = Image.open(io.BytesIO(base64.b64decode(item["image"].partition(",")[2])))
    return ImageOps.exif_transpose(image).convert("RGB")


def messages_for(
    template: str | None, item: Input, drafts: str | None = None
) -> list[dict[str, Any]]:
    """Return the input as messages that any chat template can read."""
    return with_prompt(template, list(map(_plain, as_messages(item))), drafts=drafts)


def with_prompt(
    template: str | None,
    messages: list[dict[str, Any]],
    text_type: str = "text",
    drafts: str | None = None,
) -> list[dict[str, Any]]:
    """Wrap the user's last message in the template. A tool's result is not one."""
    if drafts is not None:
        template = _with_places(template or PLACEHOLDER, is_reader=True)
        if not any(map(_is_asking, messages)):
            messages = [*messages, {"role": "user", "content": ""}]
    asking = [i for i, message in enumerate(messages) if _is_asking(message)] if template else []
    if not (template and asking):
        return messages
    last = asking[-1]
    wrapped = _wrapped(_with_places(template), messages[last], text_type, drafts)
    return [*messages[:last], wrapped, *messages[last + 1 :]]


def _is_asking(message: dict[str, Any]) -> bool:
    is_result = any(part.get("type") == "tool_result" for part in media_in(message))
    return message.get("role") == "user" and not is_result


def as_messages(item: Input) -> list[dict[str, Any]]:
    if is_image(item):
        image = {"type": "image_url", "image_url": {"url": item["image"]}}
        return [{"role": "user", "content": [image]}]
    if isinstance(item, str | dict):
        return [{"role": "user", "content": text_of(item)}]
    chat = [message for message in item if isinstance(message, dict)]
    return chat or [{"role": "user", "content": json.dumps(item)}]


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """Join parts that are all text into one string."""
    if isinstance(message.get("content"), list) and not media_in(message):
        return message | {"content": text_of([message])}
    return message


def _with_places(template: str, is_reader: bool = False) -> str:
    """Add the place for the input, and for a reader's drafts, if the template lacks it."""
    if PLACEHOLDER not in template:
        template += f"\n\n{PLACEHOLDER}"
    return f"{template}\n\n{INSTRUCTION}" if is_reader and ANSWERS not in template else template


def _wrapped(
    template: str, message: dict[str, Any], text_type: str, drafts: str | None
) -> dict[str, Any]:
    # Not str.format: every other brace, in the template, the input or a draft, is text.
    question = text_of([message]) or ""
    pieces = [template] if drafts is None else template.split(ANSWERS)
    text = (drafts or "").join(piece.replace(PLACEHOLDER, question) for piece in pieces)
    parts = message["content"] if isinstance(message.get("content"), list) else []
    marks = {
        key: part[key]
        for part in parts
        if "text" in part
        for key in part.keys() & {"cache_control"}
    }
    content = [{"type": text_type, "text": text} | marks, *media_in(message)]
    return message | {"content": content if marks or len(content) > 1 else text}


def has_media(item: Input | None) -> bool:
    return item is not None and any(map(media_in, as_messages(item)))


def media_in(message: dict[str, Any]) -> list[dict[str, Any]]:
    """The parts of its content that are not text."""
    content = message.get("content")
    return [part for part in content if "text" not in part] if isinstance(content, list) else []
