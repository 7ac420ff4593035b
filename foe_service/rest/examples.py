"""Inputs to try a route on."""

from itertools import islice

from experts.core.types import Input
from foe_service.config.loader import Config
from foe_service.core.errors import InputError
from foe_service.core.inputs import check_input, made_up
from foe_service.data.records import read_records
from foe_service.data.sources import Source
from foe_service.engine.route import Route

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


def made_up_input(route: Route) -> Input:
    return made_up(route.training["input_kind"], route.config.settings.kind.sample)
