"""Records: an example, and what each expert said about it."""

import logging
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from experts.core.calls import Call
from experts.core.errors import SetupError
from experts.core.parsing.parser import OutputParser
from experts.core.types import Input, Options, Output, as_name
from foe_service.config.loader import STUDENT, Config
from foe_service.core.errors import InputError, describe, shorten, suggestion
from foe_service.core.inputs import check_input, embed_image, image_path
from foe_service.data.chat_answers import with_answer_apart
from foe_service.data.chats import Row, is_record, options_of, with_chat_as_input
from foe_service.data.formats.labelled import with_plain_target
from foe_service.data.formats.logs import as_chat_completion
from foe_service.data.formats.prompts import with_whole_question
from foe_service.data.sources import Source
from foe_service.data.tables.layout import KEYS, listing
from foe_service.data.targets import read_target

log = logging.getLogger(__name__)

_OUTPUT = TypeAdapter(Output)


@dataclass(slots=True)
class Record:
    """One row, and where it was read."""

    id: str | None = None
    input: Input | None = None
    target: Any = None
    domain: str | None = None
    # None: an example. An absent name was not asked; a null output was, and gave nothing usable.
    outputs: dict[str, Output | None] | None = None
    fingerprints: dict[str, str] = field(default_factory=dict)
    extra: dict[str, Any] = field(default_factory=dict)  # the user's own keys, kept as they are
    path: Path = Path()
    line: int = 0
    options: Options | None = None  # what `extra` asks of the experts
    uncut: "Record | None" = None  # the row as written, if an answer was taken from its chat
    correction: Any = None  # a target that may teach but not measure, since it is no fair label
    taught: "Record | None" = None  # the row as a correction has it, if that is to be learnt

    def error(self, message: str) -> InputError:
        return InputError(f"{self.path}:{self.line}: {message}")

    def hint(self, key: str) -> str:
        """For a key that this row lacks, and may hold under another name."""
        if not self.extra:
            return ""
        return f"; if it is one of {listing(self.extra)}, name that with --{key}-column"

    def require_input(self) -> None:
        if self.input is None:
            raise self.error(
                f"this row has no `input` to ask the experts about{self.hint('input')}"
            )
        if (image := image_path(self.input, self.path.parent)) and not image.is_file():
            raise self.error(f"the image {image} does not exist")

    def load_input(self) -> Input | None:
        """The input as experts get it. Replay needs no image, so one that is gone is no input."""
        if image := image_path(self.input, self.path.parent):
            return embed_image(image) if image.is_file() else None
        return self.input

    def input_from(self, folder: Path) -> Input | None:
        """The input as a file in `folder` would give it."""
        image = image_path(self.input, self.path.parent)
        return {"image": os.path.relpath(image, folder)} if image else self.input

    def to_json(self, folder: Path) -> dict[str, Any]:
        outputs = {name: o and o.to_json() for name, o in (self.outputs or {}).items()}
        values = (self.id, self.input_from(folder), self.target, self.domain)
        own = zip(KEYS, (*values, outputs, self.fingerprints or None), strict=True)
        return {key: value for key, value in own if value is not None} | self.extra


def read_records(
    source: Source, config: Config, targets: bool = True, align: bool = True
) -> Iterator[Record]:
    """Checked records. Without `targets`, those are not even looked at.

    Records that will be written again need their outputs as they stand, without `align`: a
    `label_map` such as {0: 1, 1: 2} must not be applied twice.
    """
    path = source.path
    first_lines: dict[str, int] = {}
    said: set[str] = set()
    rows, outdated = 0, list[InputError]()

    def warn(message: str) -> None:
        """Once, at the first row that it is true of."""
        if message not in said:
            said.add(message)
            log.warning("%s:%d: %s", path, line, message)

    def read(data: dict[str, Any]) -> Record:
        record = Record(path=path, line=line)
        _fill(record, data, config, targets)
        record.options = options_of(record.extra, record.input, warn)
        if record.outputs and not align:
            record.outputs = parse_outputs(data["outputs"], config.parsers, align=False)
        return record

    for line, data in source.rows(config, targets):
        try:
            if not isinstance(data, dict):
                raise InputError(
                    f"expected an object with `input` or `outputs`, not {shorten(data)}"
                )
            apart = data = data if source.store else _in_our_form(data, source, config, targets)
            if source.reads_answers:
                apart = with_answer_apart(data, source, config.plain_parser, warn)
            record = read(apart)
            record.uncut = None if apart is data else read(data)
        except InputError as error:
            failure = InputError(f"{path}:{line}: {error}")
            if not _is_outdated(source, data, config):
                raise failure from None
            outdated.append(failure)
            continue
        if record.id is not None and first_lines.setdefault(record.id, line) != line:
            raise record.error(f"the id {record.id!r} is also on line {first_lines[record.id]}")
        for name in sorted((record.outputs or {}).keys() - config.calls.keys() - {STUDENT}):
            warn(f"{name!r} is {_strange(name, config)}, and is not used")
        rows += 1
        yield record
    if outdated and not rows:
        raise outdated[0]
    if outdated:
        message = "%d stored requests no longer fit the config, and are left out, such as %s"
        log.warning(message, len(outdated), outdated[0])


def _in_our_form(row: Row, source: Source, config: Config, targets: bool) -> Row:
    """Map a row of another tool's file onto a record's keys."""
    if not is_record(row):
        row = with_whole_question(as_chat_completion(row), source.columns, source.system_column)
    if targets and not row.get("fingerprints"):
        row = with_plain_target(row, config.plain_parser)
    return with_chat_as_input(row)


def _is_outdated(source: Source, data: Any, config: Config) -> bool:
    """Return whether a bad row was sound when a gateway stored it, under an earlier config."""
    if source.store:
        return True
    if isinstance(data, dict) and data.keys() >= {"served_at", "audited"}:
        try:
            _fill(Record(), data, config, targets=False)
        except InputError as error:
            return str(error).startswith("outputs")
    return False


def _strange(name: str, config: Config) -> str:
    if spec := config.experts.get(expert := Call.named(name).expert):
        return f"beyond the `samples: {spec.samples}` of {expert}"
    return "not a configured expert"


def _fill(record: Record, data: dict[str, Any], config: Config, targets: bool) -> None:
    record.extra = {key: value for key, value in data.items() if key not in KEYS}
    for key in record.extra:
        # Short keys, such as `idx` and `uid`, are near to `id` without being slips.
        if hint := suggestion(key, KEYS - data.keys(), cutoff=0.8 if len(key) > 3 else 1):
            fix = "If not, rename it, or name it with a flag such as --target-column"
            raise InputError(f"unknown key {key!r}{hint} {fix}")
    record.id, record.domain = _name(data, "id"), _name(data, "domain")
    if data.get("input") is not None:
        record.input = check_input(data["input"], in_file=True)
    if targets and (target := data.get("target")) is not None:
        record.target = read_target(target, config.plain_parser)
    record.fingerprints = {name: str(mark) for name, mark in _object(data, "fingerprints").items()}
    if data.get("outputs") is not None:
        # What `collect` wrote has a fingerprint, and its labels are mapped already. Texts are not.
        parsers = config.parsers
        outputs = _object(data, "outputs")
        for name in parsers.keys() & record.fingerprints.keys() & outputs.keys():
            if isinstance(outputs[name], dict) and outputs[name].keys() & {
                "label",
                "labels",
                "probs",
            }:
                parsers = parsers | {name: config.plain_parser}
        record.outputs = parse_outputs(outputs, parsers)


def parse_outputs(
    data: Mapping[str, Any], parsers: Mapping[str, OutputParser], align: bool = True
) -> dict[str, Output | None]:
    outputs: dict[str, Output | None] = {}
    for name, value in data.items():
        try:
            # Any parser will do for an expert that the config has dropped.
            parser = parsers.get(name) or next(iter(parsers.values()))
            output = None if value is None else _OUTPUT.validate_python(parser.prepare(value))
            outputs[name] = parser.align(output) if output and align and name in parsers else output
        except ValidationError as failure:
            error = failure.errors()[0]
            error["loc"] = ("outputs", name, *error["loc"])
            raise InputError(describe(error, Output.__dataclass_fields__)) from None
        except SetupError as error:
            raise InputError(f"outputs.{name}: {error}") from None
    return outputs


def _name(data: dict[str, Any], key: str) -> str | None:
    name = as_name(data.get(key))
    if not isinstance(name, str | None):
        raise InputError(f"`{key}` should be text or a finite number, not {shorten(name)}")
    return name


def _object(data: dict[str, Any], key: str) -> dict[str, Any]:
    value = data.get(key)
    if not isinstance(value, dict | None):
        raise InputError(f"`{key}` should be an object keyed by expert, not {shorten(value)}")
    return value or {}
