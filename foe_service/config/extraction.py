"""What the task `extract` adds to a config: a schema's own file, and telling the experts of it."""

import json
from typing import Any

from experts.core.inputs import PLACEHOLDER
from experts.core.parsing.schemas import Schema
from experts.specs.base import Spec
from experts.specs.kinds import ChatSpec, OpenAISpec
from foe_service.config.yaml_reader import YamlReader
from foe_service.core.errors import InputError
from foe_service.core.files import parse_json

SCHEMA = "{schema}"
DEFAULT_PROMPT = (
    "Extract the fields of this JSON Schema from the text below. "
    f"Reply with one JSON object, and nothing else.\n\n{SCHEMA}\n\n{PLACEHOLDER}"
)


def read_schema(document: YamlReader, given: Any) -> Any:
    """The schema itself, where the config names its file."""
    if not isinstance(given, str):
        return given
    path = document.path.parent / given
    try:
        return parse_json(path.read_text("utf-8-sig"))
    except OSError as error:
        problem = error.strerror
    except UnicodeError:
        problem = "not text in UTF-8; save it as UTF-8"
    except InputError as error:
        line = getattr(error.__cause__, "lineno", None)
        problem = f"{error} of line {line}" if line else str(error)
    raise document.error(("schema",), f"schema: {path}: {problem}")


def with_schema(schema: Schema | None, spec: Spec) -> Spec:
    """Return the spec with the schema in its prompt, where its fingerprint and meter count it."""
    if schema is None or "prompt" not in type(spec).model_fields:
        return spec
    prompt = getattr(spec, "prompt", None) or DEFAULT_PROMPT
    update: dict[str, Any] = {
        "prompt": prompt.replace(SCHEMA, json.dumps(schema, ensure_ascii=False))
    }
    if (
        isinstance(spec, OpenAISpec)
        and spec.api == "chat"
        and "response_format" in (spec.supports or ())
    ):
        form = {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}
        update["extra_body"] = {"response_format": form} | spec.extra_body
    return spec.rewritten(update) if isinstance(spec, ChatSpec) else spec.model_copy(update=update)
