"""The flags that several commands share, and the checks on their values."""

import argparse
import math
import sys
from pathlib import Path

from foe_service.core.constants import DEFAULT_STORE, MAX_REQUESTS, QUOTINGS


def add_columns(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("columns").add_argument
    for key, words in ("input", "an input in parts"), ("target", "a 0/1 column for each label"):
        help = f"The column of the {key}. Repeat it for {words}."
        add(f"--{key}-column", metavar="NAME", action="append", help=help)
    for key in ("id", "domain"):
        add(f"--{key}-column", metavar="NAME", help=f"The column of the {key}.")
    add("--system-column", metavar="NAME", help="The column of the system prompt, or '' for none.")
    add("--header", metavar="NAMES", help="A headerless table's columns, as in target,input.")
    add("--quoting", choices=QUOTINGS, help="Which quotes enclose a table's cells.")


def add_output(parser: argparse.ArgumentParser, metavar: str, help: str) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar=metavar, help=help)


def add_json(parser: argparse.ArgumentParser, help: str = "Print JSON.") -> None:
    parser.add_argument("--json", action="store_true", help=help)


def add_seed(parser: argparse.ArgumentParser) -> None:
    help = "The seed of every random choice (default: %(default)s)."
    parser.add_argument("--seed", type=seed, default=0, metavar="N", help=help)


def add_examples(parser: argparse.ArgumentParser) -> None:
    help = "Labelled rows with no outputs, to teach the student. Pass them each time."
    parser.add_argument("--examples", metavar="FILE", help=help)


def add_labels(parser: argparse.ArgumentParser) -> None:
    help = "A sheet from `foe label`, filled in. It may be repeated."
    parser.add_argument("--labels", action="append", default=[], metavar="FILE", help=help)


def add_reference(parser: argparse.ArgumentParser) -> None:
    help = "The expert that you rely on today, in place of the config's."
    parser.add_argument("--reference", metavar="NAME", help=help)


def add_no_steer(parser: argparse.ArgumentParser) -> None:
    help = "Do not steer the spend toward a budget."
    parser.add_argument("--no-steer", action="store_true", help=help)


def add_store(parser: argparse.ArgumentParser) -> None:
    help = "The store to read (default: %(default)s)."
    parser.add_argument("--store", default=DEFAULT_STORE, help=help)


def add_recording(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("store").add_argument
    add(
        "--store",
        help="Keep traffic, accounts and alarms in this file or postgresql:// database. "
        f"With no BUNDLE, the default is {DEFAULT_STORE}.",
    )
    add(
        "--audit",
        type=_share,
        default=0,
        metavar="SHARE",
        help="Ask every expert about this share of requests (default: %(default)s).",
    )
    add("--audit-max-spend", type=amount, metavar="N", help="The most that a day's audits spend.")
    add("--keep-days", type=_days, metavar="N", help="Delete traffic that is older.")
    add("--no-store-inputs", action="store_true", help="Keep no input, output or answer.")


def add_policy(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("policy").add_argument
    add("--max-cost", type=amount, metavar="N", help="The most that any row may cost.")
    add("--budget", type=amount, metavar="N", help="The most that rows may cost on average.")
    add(
        "--tolerance",
        type=amount,
        metavar="N",
        help="Stay this close to asking everyone, where 0.01 is one point.",
    )
    add(
        "--min-accuracy",
        type=_share,
        metavar="SHARE",
        help="Answer only where this share is right.",
    )
    add("--deadline-ms", type=amount, metavar="N", help="Answer each row by then.")
    add("--all", action="store_true", help="Ask every expert.")


def add_address(parser: argparse.ArgumentParser, port: int) -> None:
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="The address to listen on (default: %(default)s).")
    add("--port", type=int, default=port, help="The port, or 0 for any (default: %(default)s).")
    add("--no-auth", action="store_true", help="Allow a host beyond loopback with no key set.")


def add_server(parser: argparse.ArgumentParser, port: int, max_body_mb: int) -> None:
    add_address(parser, port)
    parser.add_argument(
        "--max-body-mb",
        type=amount,
        default=max_body_mb,
        metavar="N",
        help="A larger request gets 413 (default: %(default)s).",
    )
    parser.add_argument(
        "--max-requests",
        type=count,
        default=MAX_REQUESTS,
        metavar="N",
        help="With this many in flight, another gets 429 (default: %(default)s).",
    )
    parser.add_argument(
        "--log-format",
        choices=("json", "text"),
        default="text" if sys.stderr.isatty() else "json",
        help="The default is text on a terminal, and else json.",
    )


def number(text: str, least: float = -math.inf, most: float = math.inf, words: str = "") -> float:
    try:
        if math.isfinite(float(text)) and least <= float(text) <= most:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"should be a number{words}, not {text!r}")


def amount(text: str) -> float:
    return number(text, 0, words=" of 0 or more")


def _share(text: str) -> float:
    return number(text, 0, 1, " from 0 to 1")


def _days(text: str) -> float:
    return number(text, math.ulp(0), words=" of days above 0")


def count(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"should be a whole number of 1 or more, not {text!r}")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"should be a whole number from 0 to 2³², not {text!r}")
    return int(text)
