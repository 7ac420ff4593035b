"""`make docs`: rewrite the reference's flags, keys and endpoints from the code.

A page marks a region with `<!-- generated:NAME -->` and `<!-- end -->`, and `regions` fills it.
Only a description's first paragraph is shown, so finer points can follow it in the code.
"""

import inspect
import json
import re
import textwrap
from argparse import Action, ArgumentParser
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, get_type_hints
from unittest.mock import Mock

from fastapi import Request
from fastapi.routing import APIRoute

from experts.core.price import Price
from experts.specs.base import Spec
from experts.specs.kinds import KINDS, ChatSpec, RemoteSpec
from foe_service.cli.arguments import make_parser
from foe_service.config.gateway_file import RouteEntry
from foe_service.config.loader import OTHER_KEYS
from foe_service.config.settings import Key, OverallLimit, Settings
from foe_service.core.policy import PolicyFields
from foe_service.core.prediction import Prediction
from foe_service.rest.app import create_app
from foe_service.rest.page import FILES
from foe_service.rest.schemas import PredictBody, Routed

PAGES = [Path(__file__).parent / f"reference/{name}.md" for name in ("commands", "config", "rest")]
REGION = re.compile(r"(<!-- generated:(\S+) -->\n).*?(<!-- end -->)", re.DOTALL)


def summary(name: str, description: str | None) -> str:
    if not description:
        raise ValueError(f"{name} has no description in the code")
    return " ".join(description.split("\n\n")[0].split())


def wrapped(text: str, indent: str = "") -> str:
    return textwrap.fill(
        text, 110, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


def item(name: str, description: str | None, note: str = "") -> str:
    return wrapped(f"- `{name}`{note}: {summary(name, description)}", "  ")


def listed(names: Collection[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def commands(parser: ArgumentParser) -> dict[str, str]:
    """Flags with the same name and help are one flag, which is shown once."""
    parsers = next(action.choices for action in parser._actions if action.dest == "command")
    uses = defaultdict[tuple[str, str], dict[str, Action]](dict)
    for name, command in parsers.items():
        for action in command._actions:
            help = summary(f"foe {name}: {action.dest}", action.help)
            if action.option_strings and action.dest != "help":
                uses[action.dest, help][name] = action
    by_takers = defaultdict[tuple[str, ...], list[str]](list)
    for actions in uses.values():
        by_takers[tuple(actions)].append(flag(actions))

    shared, own = [], []
    for takers, flags in sorted(by_takers.items(), key=lambda group: -len(group[0])):
        if len(takers) > 1:
            others = [name for name in parsers if name not in takers]
            whom = f"all but {listed(others)}" if len(others) < len(takers) / 2 else listed(takers)
            shared += [wrapped(f"For {whom}:"), "\n".join(flags)]
    for name, command in parsers.items():
        about = wrapped(summary(name, command.description))
        own += [f"### `{usage(command)}`", about, "\n".join(by_takers[name,])]
    return {"shared-flags": "\n\n".join(shared), "commands": "\n\n".join(filter(None, own))}


def flag(actions: dict[str, Action]) -> str:
    """Its default may differ between the commands that take it."""
    first = next(iter(actions.values()))
    value = "|".join(first.choices) if first.choices else first.metavar or first.dest.upper()
    name = "/".join(first.option_strings) + ("" if first.nargs == 0 else f" {value}")
    others = (f"{a.default} for `{n}`" for n, a in actions.items() if a.default != first.default)
    return item(name, first.help % {"default": ", or ".join([str(first.default), *others])})


def usage(command: ArgumentParser) -> str:
    forms = {None: "{}", "?": "[{}]", "+": "{}…"}
    paths = [forms[a.nargs].format(a.metavar) for a in command._actions if not a.option_strings]
    needed = [a for a in command._actions if a.option_strings and a.required]
    return " ".join([command.prog, *paths, *(f"{a.option_strings[0]} {a.metavar}" for a in needed)])


def keys(model: Any, base: Any = None) -> str:
    """List a model's keys. Of those that `base` describes, give only a default that differs."""
    inherited, items, changed = base.model_fields if base else {}, [], []
    for name, field in model.__pydantic_fields__.items():
        default = default_of(field)
        if (name == "kind" and base) or (name, model) == ("api", ChatSpec):
            continue  # these only tell the kinds apart
        if name not in inherited or field.description not in (None, inherited[name].description):
            note = " (required)" if field.is_required() else default and f" (default {default})"
            items.append(item(field.alias or name, field.description, note))
        elif default != default_of(inherited[name]):
            changed.append(f"`{name}` is {default or 'unset'}")
    if changed:
        items.append(wrapped(f"- By default, {'; '.join(changed)}.", "  "))
    return "\n".join(items)


def default_of(field: Any) -> str:
    """As YAML, or empty if there is none to speak of."""
    value = None if field.is_required() else field.get_default(call_default_factory=True)
    if value in (None, (), {}) or isinstance(value, Price):
        return ""
    value = value[0] if isinstance(value, tuple) else value  # one URL
    return f"`{value if isinstance(value, str) else json.dumps(value).removesuffix('.0')}`"


def fields(model: Any, but: Collection[str] = ()) -> str:
    own = {name: field for name, field in model.model_fields.items() if name not in but}
    return "\n".join(item(name, field.description) for name, field in own.items())


def endpoints() -> Iterator[str]:
    """From the app itself, since its OpenAPI leaves some out."""
    for route in create_app(Mock()).routes:
        if isinstance(route, APIRoute) and route.path not in FILES:
            name = f"{'/'.join(sorted(route.methods))} {route.path_format}"
            takes = listed(list(taken(route)))
            yield item(name, route.description, takes and f" ({takes})")


def taken(route: APIRoute) -> Iterator[str]:
    """The names in its query or its body, but for `model` and a policy."""
    hints = get_type_hints(route.endpoint)
    for name in inspect.signature(route.endpoint).parameters:
        if hints[name] is not Request and name not in route.param_convertors:
            names = getattr(hints[name], "model_fields", [name])
            yield from (each for each in names if each not in Routed.model_fields)


def regions() -> dict[str, str]:
    kinds = {name: spec for name, spec in KINDS.items() if name}
    families = kinds | {"servers": RemoteSpec, "chat-servers": ChatSpec}
    return {
        **commands(make_parser()),
        "top-level": "\n".join([keys(Settings), *(item(*key) for key in OTHER_KEYS.items())]),
        "every-expert": keys(Spec),
        **{name: text for name, spec in families.items() if (text := keys(spec, spec.__base__))},
        "cost": keys(Price),
        "keys": keys(Key),
        "limit": keys(OverallLimit),
        "policy": fields(PolicyFields),
        "route": keys(RouteEntry),
        "endpoints": "\n".join(endpoints()),
        "request": fields(PredictBody, but=PolicyFields.model_fields),
        "prediction": fields(Prediction),
    }


def pages() -> dict[Path, str]:
    """Return each page as it should be."""
    left = regions()
    filled = {
        page: REGION.sub(lambda m: f"{m[1]}{left.pop(m[2])}\n{m[3]}", page.read_text("utf-8"))
        for page in PAGES
    }
    if left:
        raise ValueError(f"no page has a region for {listed(left)}")
    return filled


if __name__ == "__main__":
    for page, text in pages().items():
        page.write_text(text, "utf-8")
