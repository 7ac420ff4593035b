"""`foe check`: ask each expert about one input, and say what came back or what is wrong."""

import json
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, replace
from itertools import chain

from experts.core.calls import Call
from experts.core.drafts import is_draft, with_drafts
from experts.core.errors import Failure
from experts.core.expert import Outcome
from experts.core.meter import Size
from experts.core.types import Input, Options, Output
from foe_service.config.abilities import able_experts
from foe_service.config.loader import JUDGE, Config
from foe_service.core.errors import InputError
from foe_service.data.judging import case_of, judge_config, judges_agreement
from foe_service.data.records import Record, read_records
from foe_service.data.sources import Source
from foe_service.data.unread import why_unread
from foe_service.pool.pool import ReplicaSet, start_pool

MAX_PROBS = 5


@dataclass(frozen=True)
class Finding:
    """How one expert did."""

    name: str
    state: str  # ok, failed, skipped or price
    detail: str
    output: Output | None = None


def sample(text: str | None, config: Config) -> Record:
    return Record(input=config.settings.kind.sample if text is None else text)


def first_example(source: Source, config: Config) -> Record:
    for row in read_records(source, config):
        row.require_input()
        return row
    raise InputError(f"{source.path}: there are no examples in it")


async def check(config: Config, row: Record) -> AsyncIterator[Finding]:
    """One at a time, so that no expert's latency includes another's work."""
    if not config.judge and not any(spec.kind for spec in config.experts.values()):
        raise config.error(("experts",), "no expert has a `kind`, so there is nobody to ask")
    live = [name for name, spec in config.experts.items() if spec.kind]
    able, options, _ = able_experts(config, live, row.options if live else None)
    said: dict[str, Output] = {}
    for name in chain(*config.stages):
        item, reads = row.load_input() or "", config.experts[name].reads
        if name in live and name not in able:
            yield Finding(name, "skipped", "this example has what its `supports` does not list")
        elif lacking := [draft for draft in reads if not is_draft(said.get(draft))]:
            yield Finding(
                name, "skipped", f"it reads {', '.join(lacking)}, which gave no whole answer"
            )
        else:
            item = with_drafts(item, {draft: said[draft] for draft in reads}) if reads else item
            async for finding in _check(config, name, item, options):
                yield finding
                said |= {finding.name: finding.output} if finding.output else {}
    answer = next(filter(None, (output.text for output in said.values())), None)
    if config.judge:
        agreement, answer = judges_agreement(config, [row]), answer or "I don't know."
        case = case_of(row, answer, answer if agreement else row.target)
        async for finding in _check(judge_config(config, agreement), JUDGE, case):
            yield finding


async def _check(
    config: Config, name: str, item: Input, options: Options | None = None
) -> AsyncIterator[Finding]:
    """A second sample shows whether asking again changes anything; a cache would prevent that."""
    if config.experts[name].kind is None:
        yield Finding(name, "skipped", "it has no `kind`, so it exists only in records")
        return
    try:
        replica_set = start_pool(config, [name])[name]
    except InputError as error:
        yield Finding(name, "failed", str(error))
        return
    spec = replica_set.spec
    if spec.price_entry:
        listed = f"the catalogue's {spec.price_entry}, in {config.settings.currency}"
        yield Finding(name, "price", f"{listed}: {json.dumps(spec.cost.to_json())}")
    yield (first := await _ask(replica_set, name, item, options))
    if first.output and replica_set.spec.samples > 1:
        again = Call(name, 2)
        second = await _ask(replica_set, again.name, item, again.options(options))
        if second.output and _said(second.output) == _said(first.output):
            hint = "the same as the first sample; try a more open question, or turn off any cache"
            second = replace(second, detail=f"{second.detail}  {hint}")
        yield second


def _said(output: Output) -> tuple[object, ...]:
    return output.text, output.answer, output.probs


async def _ask(replica_set: ReplicaSet, name: str, item: Input, options: Options | None) -> Finding:
    started = time.monotonic()
    result: Outcome
    try:
        (result,) = await replica_set.ask([item], options)
    except Failure as error:
        result = error
    took = f"{(time.monotonic() - started) * 1000:.0f} ms"
    if not isinstance(result, Output):
        return Finding(
            name,
            "failed",
            f"{took}  {result}  [fault: {'' if result.certain else 'probably '}{result.fault}]",
        )
    cost = replica_set.spec.meter.under(options).charge(result, Size.of(item, options)).cost
    detail = f"{took}  cost {cost:.6g}  {_brief(result)}"
    if not result.usable:
        return Finding(name, "failed", f"{detail}  {why_unread(result)}")
    if (parts := replica_set.parser.parts) and (shortfall := parts.shortfall([result])):
        detail += f"  {shortfall}"
    return Finding(name, "ok", detail, result)


def _brief(output: Output) -> str:
    said = output.to_json()
    if output.embedding:
        said["embedding"] = f"{len(output.embedding)} numbers"
    if output.reasoning:
        said["reasoning"] = f"{len(output.reasoning)} characters"
    if output.probs:
        likeliest = sorted(output.probs.items(), key=lambda pair: -pair[1])[:MAX_PROBS]
        said["probs"] = {label: round(p, 3) for label, p in likeliest}
    if output.derived and (output.labels is not None or output.fields is not None):
        said["read as"] = output.answer
    return json.dumps(said, ensure_ascii=False)
