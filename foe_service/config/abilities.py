"""Which experts a chat may go to, live and in `collect` alike."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from experts.core.calls import samples_of
from experts.core.chat import Json
from experts.core.errors import SetupError
from experts.core.parsing.fields import Fields
from experts.core.parsing.schemas import disallowed
from experts.core.types import Options
from experts.specs.base import Spec
from experts.specs.kinds import ChatSpec
from foe_service.config.loader import STUDENT, Config
from foe_service.core.errors import InputError

TOOLS_LEFT_OUT = "the tools were left out, since this task's answer is never a tool call"


class Able(NamedTuple):
    """Whom to ask, and what to send them."""

    calls: list[str]  # by name
    options: Options | None
    notes: tuple[str, ...] = ()


def able_experts(
    config: Config, names: Iterable[str], options: Options | None, has_form: bool = True
) -> Able:
    """Return those of the experts that can take all of the chat. Raises InputError if none can.

    `has_form` says that a label can be put in the form that the caller expects, whoever gave it.
    No sample is listed that would only repeat another.
    """
    specs = {name: config.experts[name] for name in names}
    student = specs.pop(STUDENT, None) if config.has_student else None  # it excuses no refusal
    notes: tuple[str, ...] = ()
    if options is not None:
        if not options.is_direct:
            options, notes = _for_the_task(config, options, has_form)
        specs = _speaking(specs, options)
        for need in (*sorted(options.needs), *sorted(options.prefers)):
            honouring = {name: specs[name] for name in specs if _honours(config, name, need)}
            if not honouring and need in options.needs:
                message = f"`{need}` cannot be honoured: none of the experts `supports` it"
                raise InputError(message, param=need)
            specs = honouring or specs
    is_barred = (
        student
        and options
        and (student.cannot_say(options) or not all(map(student.honours, options.needs)))
    )
    if student and not is_barred:
        specs[STUDENT] = student
    counts = {name: spec.samples if spec.varies(options) else 1 for name, spec in specs.items()}
    calls = [call.name for name, count in counts.items() for call in samples_of(name, count)]
    return Able(calls, options, notes)


def _speaking(specs: dict[str, Spec], options: Options) -> dict[str, Spec]:
    """Return the experts whose API can say all that the chat does."""
    obstacles = {name: spec.cannot_say(options) for name, spec in specs.items()}
    if specs and all(obstacles.values()):
        param, why = min(filter(None, obstacles.values()))
        raise InputError(f"no expert can take this `{param}`: {why}", param=param)
    return {name: spec for name, spec in specs.items() if not obstacles[name]}


def _honours(config: Config, name: str, need: str) -> bool:
    """Return whether an expert can meet a need, such as `tools`.

    One with no `supports` is taken to. But where another expert lists the need, the config speaks
    of it, and then only the reference is.
    """
    spec = config.experts[name]
    if not isinstance(spec, ChatSpec) or spec.supports is not None or name == config.reference:
        return spec.honours(need)
    others = (other for other in config.experts.values() if isinstance(other, ChatSpec))
    return not any(need in (other.supports or ()) for other in others)


def _for_the_task(
    config: Config, options: Options, has_form: bool
) -> tuple[Options, tuple[str, ...]]:
    """Fit a chat to a task whose answer is read out of a reply, and is not the reply itself."""
    if config.settings.takes_any_text:
        return options, ()
    notes: tuple[str, ...] = ()
    if options.features.get("tool_choice") not in (None, "auto", "none"):
        message = "`tools` that must be called need the task `generate`, with no `answer_pattern`"
        raise InputError(message, param="tools")
    if "tools" in options.needs:
        notes = (TOOLS_LEFT_OUT,)
    options = options.without("tools")
    if isinstance(fields := config.plain_parser.parts, Fields):
        _check_format(options.features.get("response_format"), fields)
        options = options.without("response_format")
    elif has_form and config.settings.kind.answer != "text":
        options = replace(options, needs=options.needs - {"response_format"})
    return options, notes


def _check_format(form: Json | None, fields: Fields) -> None:
    """Refuse a `response_format` that the fused answer may not fit."""
    if not form or form.get("type") == "json_object":
        return
    try:
        name = disallowed(fields.of_answers, form["json_schema"]["schema"])
        problem = name and f"differs from the schema that this model extracts, in {name!r:.80}"
    except SetupError as error:
        problem = str(error)
    except (KeyError, TypeError, AttributeError):
        problem = "should be `json_object`, or a `json_schema` with a valid `schema`"
    if problem:
        raise InputError(f"`response_format` {problem}", param="response_format")
