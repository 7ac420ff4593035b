"""Telling the user of replies that hold no answer, and why."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterable

from experts.core.parsing.answers import is_worked, number_in
from experts.core.types import OUT_OF_TOKENS, Output
from foe_service.config.loader import Config
from foe_service.core.errors import shorten
from foe_service.data.records import Record

log = logging.getLogger(__name__)

MAX_EXAMPLES = 3
_POINT_TO_IT = "have its `prompt` ask for that alone, or say where it is with `answer_pattern`"


def why_unread(output: Output) -> str:
    """With the remedy."""
    if output.why_no_answer == OUT_OF_TOKENS:
        fix = "raise its `max_output_tokens`, or lower its `reasoning_effort`"
        return f"{output.why_no_answer}; {fix}"
    if output.why_no_answer or not (output.text or "").strip():
        return output.why_no_answer or "no answer can be read from an empty reply"
    if output.truncated:
        return "its text was cut off before any answer; raise its `max_output_tokens`"
    return f"no answer can be read from its text; {_POINT_TO_IT}"


def report_unread(records: Iterable[Record], config: Config) -> None:
    """For each expert and cause, the share of its replies, with the first few."""
    replies = Counter[str]()
    unread: dict[tuple[str, str], list[str]] = defaultdict(list)
    for record in records:
        for name, output in (record.outputs or {}).items():
            if output is None or name not in config.calls:
                continue
            replies[expert := config.calls[name].expert] += 1
            output = output if output.usable else config.parsers[name].align(output)
            if cause := _cause(output, record, config):
                said = (output.refusal or output.text or "").strip()
                example = f"line {record.line}" + f" {shorten(said)}" * bool(said)
                unread[expert, cause].append(example)
    for (expert, cause), examples in unread.items():
        log.warning(
            "%s gave no answer in %d of %d replies (%.3g%%): %s. For example: %s",
            *(expert, len(examples), replies[expert], 100 * len(examples) / replies[expert]),
            *(cause, ", ".join(examples[:MAX_EXAMPLES])),
        )


def _cause(output: Output, record: Record, config: Config) -> str | None:
    """A whole text is usable as it is, but can never equal a number."""
    if not output.usable:
        return why_unread(output)
    settings, target = config.settings, record.target
    if not settings.takes_any_text or not isinstance(target, str):
        return None
    by_default = settings.metric is None and output.score is None and is_worked(target)
    is_exact = by_default or settings.metric == "exact_match"
    if is_exact and number_in(target) is not None and number_in(output.text or "") is None:
        return f"no number can be read from its text, which counts as wrong; {_POINT_TO_IT}"
    return None
