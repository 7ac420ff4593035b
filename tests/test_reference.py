"""The reference says what the code does. `make docs` rewrites it."""

import pytest
from pydantic import create_model

from docs import generate
from experts.specs.base import Spec
from foe_service.cli.arguments import make_parser


def test_the_pages_are_as_the_code_has_them():
    for page, text in generate.pages().items():
        assert page.read_text("utf-8") == text, f"{page.name} is out of date; run `make docs`"


def test_a_flag_needs_a_description():
    parser = make_parser()
    parser._actions[-1].choices["train"].add_argument("--bare")
    with pytest.raises(ValueError, match="foe train: bare has no description"):
        generate.commands(parser)


def test_a_key_needs_a_description():
    with pytest.raises(ValueError, match="bare has no description"):
        generate.keys(create_model("NewSpec", __base__=Spec, bare=(int, 0)), Spec)


def test_every_command_prints_its_help():
    for command in make_parser()._actions[-1].choices.values():
        assert "%(" not in command.format_help()
