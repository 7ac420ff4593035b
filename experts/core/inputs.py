"""Reading an input as the text or the image that a model needs."""

import base64
import io
from typing import TYPE_CHECKING

from experts.core.types import Input

if TYPE_CHECKING:
    from PIL.Image import Image


def is_chat(item: Input | None) -> bool:
    return isinstance(item, list) and bool(item) and isinstance(item[0], dict)


def text_of(item: Input | None) -> str | None:
    """The text itself, or the text of all chat messages. None for any other input."""
    if isinstance(item, str):
        return item
    if item is None or not is_chat(item):
        return None
    texts = []
    for message in item:
        content = message.get("content") if isinstance(message, dict) else None
        parts = content if isinstance(content, list) else [{"text": content}]
        texts += [part.get("text") for part in parts if isinstance(part, dict)]
    return "\n".join(text for text in texts if isinstance(text, str))


def image_of(item: Input) -> "Image":
    from PIL import Image, ImageOps

    if not isinstance(item, dict):
        raise ValueError('this model needs an input of the form {"image": "data:…"}')
    image = Image.open(io.BytesIO(base64.b64decode(item["image"].partition(",")[2])))
    return ImageOps.exif_transpose(image).convert("RGB")
