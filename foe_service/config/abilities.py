"""Which experts a chat request may go to, live and in `collect` alike."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from experts.core.calls import samples_of
from experts.core.errors import SetupError
from experts.core.parsing.fields import Fields
from experts.core.parsing.schemas import disallowed
from experts.core.types import Options
from foe_service.config.loader import Config
from foe_service.core.errors import InputError


class Able(NamedTuple):
    """Whom to ask, and what to send them."""

    samples: list[str]
    options: Options | None


def able_experts(config: Config, names: Iterable[str], options: Options | None) -> Able:
    """Of these experts, those that honour all that it needs. No sample would repeat another."""
    specs = {name: config.experts[name] for name in names}
    if options is not None:
        if isinstance(fields := config.plain_parser.parts, Fields):
            options = _without_format(options, fields)
        if not config.settings.takes_any_text:
            for need in sorted(options.needs & options.features.keys()):
                message = f"`{need}` needs the task `generate`, with no `answer_pattern`"
                raise InputError(message, param=need)
            options = options.without_tools()
        for need in (*sorted(options.needs), *sorted(options.prefers)):
            honouring = {name: spec for name, spec in specs.items() if spec.honours(need)}
            if not honouring and need in options.needs:
                message = f"`{need}` cannot be honoured: none of the experts `supports` it"
                raise InputError(message, param=need)
            specs = honouring or specs
        if not any(spec.honours("tools") for spec in specs.values()):
            options = options.without_tools()
    counts = {name: spec.samples if spec.varies(options) else 1 for name, spec in specs.items()}
    return Able([s.name for name, n in counts.items() for s in samples_of(name, n)], options)


def _without_format(options: Options, fields: Fields) -> Options:
    """The fused answer honours it, whichever experts do. They have been told of the schema."""
    features = dict(options.features)
    form = features.pop("response_format", None)
    if form and form.get("type") != "json_object":
        try:
            name = disallowed(fields.of_answers, form["json_schema"]["schema"])
            problem = name and f"differs from the schema that this model extracts, in {name!r:.80}"
        except SetupError as error:
            problem = str(error)
        except (KeyError, TypeError, AttributeError):
            problem = "should be `json_object`, or a `json_schema` with a valid `schema`"
        if problem:
            raise InputError(f"`response_format` {problem}", param="response_format")
    return replace(options, features=features, needs=options.needs - {"response_format"})
