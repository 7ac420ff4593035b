"""Things to try: inputs for the page, and requests for OpenAPI at this bundle's prices."""

from itertools import islice
from typing import Any

from fastapi import Body

from experts.core.types import Input
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.core.inputs import check_input, made_up
from foe_service.data.records import read_records
from foe_service.data.sources import Source
from foe_service.engine.route import Route
from foe_service.rest.gateway import Gateway

MAX_EXAMPLES = 24


def read_examples(source: Source, config: Config) -> list[Input]:
    """A file's first inputs, as a request would carry them. Nothing else of a row is kept."""
    inputs = []
    for row in islice(read_records(source, config, targets=False), MAX_EXAMPLES):
        row.require_input()
        try:
            inputs.append(check_input(row.load_input()))
        except InputError as error:
            raise row.error(str(error)) from None
    if not inputs:
        raise InputError(f"{source.path}: there are no examples in it")
    return inputs


def offered_inputs(gateway: Gateway) -> list[Input]:
    return list(gateway.examples) or [_made_up(gateway.route)]


def _made_up(route: Route) -> Input:
    return made_up(route.training["input_kind"], route.config.settings.kind.sample)


def example_bodies(gateway: Gateway) -> tuple[Any, Any, Any]:
    """For /v1/predict, /v1/predict/batch and /v1/plan. They are public, and so made up."""
    route = gateway.route
    item = _made_up(route)
    budget = float(f"{1.5 * route.curve().default.cost:.2g}")
    said = route.config.plain_parser.made_up_output.to_json()
    expert = next(name for name in route.profiles if name in route.config.experts)
    has_caps = any(profile.token_caps for profile in route.profiles.values())
    caps: dict[str, Any] = {"token_caps": {}} if has_caps else {}
    return (
        _body(
            budget={"input": item, "budget": budget},
            everyone={"input": item, "id": "7", "all": True, "explain": True},
        ),
        _body(budget={"inputs": [item, item], "budget": budget}),
        _body(start={"outputs": {}} | caps, later={"outputs": {expert: said}} | caps),
    )


def _body(**examples: Any) -> Any:
    return Body(openapi_examples={name: {"value": value} for name, value in examples.items()})
