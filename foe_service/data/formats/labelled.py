"""Labels as Label Studio, fastText and tables with a column for each label hold them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from experts.core.parsing.answers import canonical
from experts.core.parsing.parser import OutputParser
from experts.core.parsing.words import BOOLEANS
from foe_service.core.errors import InputError, shorten
from foe_service.core.files import filled_lines
from foe_service.data.chats import Row, parsed
from foe_service.data.tables.layout import find

TAG = "__label__"
_FLAGS = BOOLEANS | {"1": True, "x": True, "0": False}


def is_fasttext(path: Path) -> bool:
    if not path.is_file():  # looking into a pipe would use up its first rows
        return False
    _, line = next(filled_lines(path), (0, ""))
    return line.lstrip()[:1] not in "[{" and any(word.startswith(TAG) for word in line.split())


def read_fasttext(path: Path) -> Iterator[tuple[int, Row]]:
    """The tags open or end each line."""
    for number, line in filled_lines(path):
        text, tags = line.strip(), []
        while text.startswith(TAG):
            tag, text = (*text.split(maxsplit=1), "")[:2]
            tags.append(tag)
        while text and (last := text.rsplit(maxsplit=1)[-1]).startswith(TAG):
            text = text.removesuffix(last).rstrip()
            tags.append(last)
        if TAG in text:
            raise InputError(f"{path}:{number}: a {TAG} is within the text; move it to the start")
        yield number, {"input": text or None, "target": [t.removeprefix(TAG) for t in tags] or None}


def from_label_studio(row: Row) -> Row:
    """Give each question of an exported task a key of its name. An only one is the target."""
    if not (isinstance(row.get("data"), dict) and isinstance(row.get("annotations"), list)):
        return row
    try:
        made = [each for each in row["annotations"] if not each.get("was_cancelled")]
        made = [each for each in made if each.get("ground_truth")] or made
        answers = [_answers(each["result"]) for each in made]
    except (LookupError, TypeError, AttributeError):
        return row
    if any(answer != answers[0] for answer in answers):
        raise InputError("its annotations disagree; mark one as the ground truth, or delete one")
    own = answers[0] if answers else {}
    if len(own) == 1:
        own |= {"target": next(iter(own.values()))}
    if len(row["data"]) == 1:
        own |= {"input": next(iter(row["data"].values()))}
    return own | row


def _answers(results: list[Row]) -> dict[str, list[Any]]:
    """Return all that was chosen or written for each question."""
    answers: dict[str, list[Any]] = defaultdict(list)
    for result in results:
        value = result["value"][{"textarea": "text"}.get(result["type"], result["type"])]
        answers[result["from_name"]] += value if isinstance(value, list) else [value]
    return {name: sorted(set(values)) for name, values in answers.items()}


def flagged(cells: Mapping[str, Any]) -> list[str] | None:
    """Return the labels whose cells hold a 1, or None if all are empty.

    An empty cell is a 0 only in a row that writes none.
    """
    given = {name: str(cell).strip() for name, cell in cells.items() if cell is not None}
    flags = {name: _FLAGS.get(canonical(text)) for name, text in given.items() if text}
    for name in cells if flags else ():
        if flags.get(name, None if False in flags.values() else False) is None:
            raise InputError(f"the column {name!r} should hold 0 or 1, not {shorten(cells[name])}")
    return [name for name, is_set in flags.items() if is_set] if flags else None


def with_plain_target(row: Row, parser: OutputParser) -> Row:
    """Return the row with its target as the task has it."""
    target, task = row.get("target"), parser.task
    if "target" not in row and task.answer == "labels":
        columns = {label: find(label, row) for label in parser.labels.names}
        if None not in columns.values():
            target = flagged({label: row[name or ""] for label, name in columns.items()})
    if task.has_labels and isinstance(cell := parsed(target), dict) and "choices" in cell:
        target = cell["choices"]
    if task.has_labels and str(target).startswith(TAG) and not parser.labels.find(str(target)):
        target = [tag.strip() for tag in str(target).split(TAG)[1:]]
    if not parser.parts and isinstance(target, list) and len(target) == 1:
        (target,) = target
    return row if target is row.get("target") else row | {"target": target}
