"""Reading a row's right answer, as an expert's reply is read."""

import re
from typing import Any

from pydantic import TypeAdapter, ValidationError

from experts.core.errors import SetupError
from experts.core.parsing.answers import number_in
from experts.core.parsing.parser import OutputParser
from experts.core.types import Number, as_name
from foe_service.core.errors import InputError, shorten
from foe_service.core.prediction import Answer

_NUMBER: TypeAdapter[float] = TypeAdapter(Number)
_ACCOUNTING = re.compile(r"\W*\([^()]*\)\W*")  # a spreadsheet's way to write a negative number


def target_number(text: str) -> float | None:
    number = None if _ACCOUNTING.fullmatch(text) else number_in(text)
    return None if number is None else float(number)


def read_target(given: Any, parser: OutputParser) -> Answer:
    """A text stays whole, since the judge reads its working too."""
    if parser.parts:
        try:
            answer = parser.answer_in_target(given) if isinstance(given, str) else given
            return parser.parts.target(answer)
        except SetupError as error:
            raise InputError(f"target: {error}") from None
    if not isinstance(target := as_name(given), str):
        raise InputError(f"`target` should be text or a finite number, not {shorten(target)}")
    if parser.task.answer == "text":
        return target
    answer = parser.answer_in_target(target)
    try:
        if parser.task.answer == "number":
            number = target_number(answer)
            return _NUMBER.validate_python(answer if number is None else number)
        fix = "write targets as those names, or add this one to them"
        found = parser.labels.find(target) or parser.label_in(answer)
        return found or parser.labels.match(target, fix)
    except ValidationError:
        raise InputError(f"`target` should be a number, not {shorten(target)}") from None
    except SetupError as error:
        raise InputError(f"target: {error}") from None
