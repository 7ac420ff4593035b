"""The one reader of answers: those of experts, of targets and of the judge.

It takes off only what cannot be part of an answer. Where a text could mean two things, it reads
neither, and `answer_pattern` has to say which.
"""

import json
import re
from collections.abc import Iterable, Mapping
from decimal import Decimal
from typing import Any, Protocol

from experts.core.parsing import words
from experts.core.parsing.amounts import Amount, amount_of, narrow
from experts.core.types import Output

MAX_JSON = 200_000  # characters; a longer text is compared as it stands
MAX_DIGITS = 28  # beyond these, `Decimal` rounds

_CALLS = '{"tool_calls": ['
_FENCE = re.compile(r"```\w*+(.*)```", re.DOTALL)
_QUOTES = " \t\r\n*\"'`$\u201c\u201d\u2018\u2019„«»「」『』¿¡\u00a0\u3000"
# As other scripts write them too. A `%`, a `#` or a dash is part of an answer.
_STOPS = ".,:;!?…。、\uff0e\uff0c\uff1a\uff1b\uff01\uff1f\u060c\u061b\u061f\u06d4\u0964"
_BRACKETS = ("()", "[]", "\uff08\uff09", "【】")
# How a worked answer ends. Four hashes before a word are a heading in Markdown.
_WORKED = re.compile(r"#### *(?=[-+$€£¥.]*\d[^\s]*$)")
_BOXED = re.compile(r"\\boxed\{((?:[^{}]|\{[^{}]*\})*)\}[\s$.\\\])]*$")
_IN_WORDS = re.compile(r"\s*\\(?:text|textbf|mathrm)\{([^{}]*)\}\s*")
_NAMED = re.compile(
    rf"(?:^|(?<=[.!?] )|(?<=。))[ #*]*+(?:{words.BEFORE_ANSWER})*+"
    rf"(?:{words.ANSWER})(?:(?:{words.IS})[*:\uff1a]*|\** ?[:\uff1a]\**)\s*",
    re.IGNORECASE | re.MULTILINE,
)
_POLITE_ENDING = re.compile(rf"(?:{words.POLITE_ENDING})[。.]?$")
_ONE_LINE = re.compile(r".+(?=\n\s*\n[#* ]*(?:Explanation|Reason))")
_OPTION = re.compile(
    r"[\s*]*(?:(?i:option) |选项 ?)?\(?(\w)(?:[).]\**(?=\s)|:\**(?=\s+\w\w)|[).:]?\**$)"
)
_OPTION_MARK = re.compile(
    r"\(?(?<![A-Za-z])([A-Z])[、.)](?=[\u3040-\u9fff])"
)  # no space follows it
_FURTHER_OPTION = re.compile(r"(?<=\s)\(?([A-Za-z])\)|(?<=\s)([A-Z])\.(?= )")


def final_answer(text: str) -> tuple[int, str]:
    """Find what a text gives as its answer, or else all of it, and where that starts."""
    text = text.rstrip()
    if boxed := _BOXED.search(text, max(text.rfind("\\boxed"), 0)):
        boxed = _IN_WORDS.fullmatch(text, *boxed.span(1)) or boxed
        return boxed.start(1), boxed[1]
    if worked := _WORKED.search(text, text.rfind("\n") + 1):
        return worked.end(), text[worked.end() :]
    named = [found.end() for found in _NAMED.finditer(text)]
    if named and "\n" not in text[named[-1] :]:
        return named[-1], _POLITE_ENDING.sub("", text[named[-1] :])
    if len(named) == 1 and (paragraph := _ONE_LINE.match(text, named[0])):
        return named[0], paragraph[0]  # an explanation follows
    return 0, text


def is_worked(text: str) -> bool:
    return bool(_WORKED.search(text.rstrip().rpartition("\n")[2]))


def bare(answer: str) -> str:
    """Strip the quotes, emphasis, brackets and punctuation around an answer."""
    answer = answer.lstrip(_QUOTES).rstrip(_QUOTES + _STOPS)
    inner = answer[1:-1]
    if answer[:1] + answer[-1:] in _BRACKETS and set(inner).isdisjoint("".join(_BRACKETS) + ","):
        return bare(inner)  # with a comma, they tell an open interval from a closed one
    return answer


def amount_in(text: str, is_copied: bool = False) -> Amount | None:
    answer = final_answer(text)[1]
    if answer.count("$") == 1:  # it is no LaTeX, so `bare` must leave it
        answer = answer.replace("$", "\uff04")
    amount = amount_of(bare(answer), is_copied)
    is_in_brackets = answer.strip(_QUOTES).startswith("(")  # in accounts, that is a minus
    return None if amount and is_in_brackets and (is_copied or amount.currency) else amount


def number_in(text: str, is_copied: bool = False) -> Decimal | None:
    return amount.number if (amount := amount_in(text, is_copied)) else None


def option_in(text: str) -> str | None:
    """The letter of "B) Kidney". A list of options has none, nor has "A good guess" or "A: B"."""
    first, *others = _OPTION_MARK.sub(r" \1. ", narrow(text.strip())).split("\n")
    if not (opening := _OPTION.match(first)):
        return None
    letters = {found[1] for line in others if (found := _OPTION.match(line))}
    letters |= {found[1] or found[2] for found in _FURTHER_OPTION.finditer(first, opening.end())}
    return opening[1] if letters <= {opening[1]} else None


def field_in(text: str) -> str:
    """Return the `label`, `answer` or only field of a JSON object. Leave any other text."""
    said = json_in(text)
    if not isinstance(said, dict):
        return text
    only = next(iter(said.values())) if len(said) == 1 else ""
    return str(said.get("label", said.get("answer", only)))


def json_in(text: str) -> Any:
    """Parse a text that is a JSON object or list, in a code fence or not. Otherwise None."""
    text = text.strip()
    if len(text) > MAX_JSON or not text.startswith(("{", "[", "```")):
        return None
    try:
        fenced = _FENCE.fullmatch(text)
        value = json.loads(fenced[1] if fenced else text, parse_float=_plain_number)
    except (ValueError, RecursionError):
        return None
    return value if isinstance(value, dict | list) else None


def _plain_number(text: str) -> float:
    return int(number) if (number := float(text)).is_integer() else number


def spelt(value: Any) -> str:
    return json.dumps(value, sort_keys=True, ensure_ascii=False)


def spelt_calls(calls: Iterable[Mapping[str, Any]]) -> str:
    """Tool calls as a text: their names and parsed arguments, in no order and without their ids."""
    each = []
    for call in calls:
        said = call.get("function") or call.get("custom")
        said = said if isinstance(said, dict) else {}
        given = said.get("arguments", said.get("input")) or {}
        parsed = json_in(given if isinstance(given, str) else spelt(given))
        arguments = spelt(given if parsed is None else parsed)
        each.append(f'{{"name": {spelt(said.get("name"))}, "arguments": {arguments}}}')
    return f"{_CALLS}{', '.join(sorted(each))}]}}"


def is_call(answer: str) -> bool:
    return answer.startswith(_CALLS)


def canonical(answer: str) -> str:
    """Normalise an answer, so that `$1,250.00` equals `1250`, and `**Paris.**` equals `paris`."""
    if (value := json_in(answer)) is not None:
        if is_call(answer):
            return spelt(value)  # to a tool, case matters
        answer = spelt(value)
    if (number := number_in(answer)) is not None and len(number.as_tuple().digits) < MAX_DIGITS:
        return f"{number.normalize() + 0:f}"
    answer = final_answer(answer)[1] if value is None else answer
    return " ".join((bare(answer) or answer).casefold().split())


def is_same(one: str, other: str) -> bool:
    """Return whether two answers are equal. `$5` equals `5`, but not `€5`."""
    return canonical(one) == canonical(other) and len(currencies_in([one, other])) < 2


def currencies_in(answers: Iterable[str]) -> set[str]:
    return {amount.currency for amount in map(amount_in, answers) if amount and amount.currency}


class Parts(Protocol):
    """Reads and compares answers with several parts, such as labels or fields, as plain JSON."""

    def prepare(self, said: Any) -> Any:
        """Expand any short form that a file or a function gives into an output's keys."""

    def read(self, output: Output, text: str | None) -> Output | None:
        """Parse an output, or return None if it says nothing that this task could read.

        `text` is the part of its words that holds the answer.
        """

    def target(self, given: Any) -> Any:
        """Read a target. Raises SetupError if it cannot be one."""

    def whole(self, output: Output) -> Any:
        """Return the answer that one parsed output gives alone, or None if it is not enough."""

    def shortfall(self, outputs: list[Output]) -> str | None:
        """Say why these usable outputs together make no answer, or return None if they do."""

    def likeness(self, one: Any, other: Any) -> float:
        """Score one answer from 0 to 1, taking the other as right."""
