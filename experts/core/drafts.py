"""What a reader is asked: the input, together with the drafts that other experts have given.

That is `{"input": …, "answers": {name: output}}`, with each output as records have it. A `python`
expert gets just that. A model with a prompt gets the drafts as JSON, in place of `{answers}`.
"""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from experts.core.types import Input, Output

ANSWERS = "{answers}"
INSTRUCTION = f"Other models have answered, and may be wrong:\n{ANSWERS}\n\nGive the best answer."


def is_draft(output: Output | None) -> bool:
    """Return whether a reader may be asked about this output."""
    return output is not None and output.usable and not output.truncated


def with_drafts(item: Input, drafts: Mapping[str, Output]) -> Any:
    answers = {name: output.to_json() for name, output in drafts.items()}
    for said in answers.values():
        said.pop("latency_ms", None)  # which a record has, and a live call not yet
    return {"input": item, "answers": answers}


def has_drafts(item: Any) -> bool:
    """An input in several parts may have these two names too, but its parts are texts."""
    return isinstance(item, dict) and "input" in item and isinstance(item.get("answers"), dict)


class Unpacked(NamedTuple):
    """A reader's input, or any other."""

    input: Input
    quoted: str | None  # its drafts as JSON, so that none can pass for a part of the prompt

    @classmethod
    def of(cls, item: Any) -> "Unpacked":
        if not has_drafts(item):
            return cls(item, None)
        said = {name: _said(Output(**output)) for name, output in item["answers"].items()}
        return cls(item["input"], json.dumps(said, ensure_ascii=False, indent=1))


def _said(output: Output) -> Any:
    return output.text or output.answer
