"""The flags that several commands share, and the checks on their values."""

import argparse
import math
import sys

from foe_service.core.constants import DEFAULT_STORE, MAX_REQUESTS, QUOTINGS


def add_columns(parser: argparse.ArgumentParser) -> None:
    columns = parser.add_argument_group("columns", "Where the file has its own names for them.")
    for key in ("input", "target"):
        columns.add_argument(
            f"--{key}-column", metavar="NAME", action="append", help="may be repeated"
        )
    for key in ("id", "domain", "system"):
        columns.add_argument(f"--{key}-column", metavar="NAME")
    columns.add_argument("--header", metavar="NAMES", help="for a table with none: target,input")
    columns.add_argument("--quoting", choices=QUOTINGS, help="which quotes enclose its cells")


def add_examples(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--examples", metavar="FILE", help="labelled rows with no outputs, to teach the student"
    )


def add_labels(parser: argparse.ArgumentParser) -> None:
    words = "a sheet from `foe label`, filled in; may be repeated"
    parser.add_argument("--labels", action="append", default=[], metavar="FILE", help=words)


def add_reference(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reference", metavar="NAME", help="the expert that you rely on today")


def add_store(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--store", default=DEFAULT_STORE, help="default: %(default)s")


def add_recording(parser: argparse.ArgumentParser) -> None:
    store = parser.add_argument_group("store")
    store.add_argument(
        "--store", help=f"a file, or postgresql://…; with no bundle, {DEFAULT_STORE}"
    )
    store.add_argument(
        "--audit",
        type=_share,
        default=0,
        metavar="SHARE",
        help="of requests, to ask everyone about",
    )
    store.add_argument("--audit-max-spend", type=amount, metavar="AMOUNT", help="for each day")
    store.add_argument("--keep-days", type=_days, metavar="N", help="delete older traffic")
    store.add_argument("--no-store-inputs", action="store_true", help="keep only the accounts")


def add_policy(parser: argparse.ArgumentParser) -> None:
    policy = parser.add_argument_group("policy")
    policy.add_argument("--max-cost", type=amount, help="no row costs more")
    policy.add_argument("--budget", type=amount, help="rows cost this much on average")
    policy.add_argument(
        "--tolerance", type=amount, help="stay within this of asking everyone (0.01 is one point)"
    )
    policy.add_argument("--min-accuracy", type=_share, help="answer only where this share is right")
    policy.add_argument("--deadline-ms", type=amount, help="answer each row by then")
    policy.add_argument("--all", action="store_true", help="ask everyone")


def add_address(parser: argparse.ArgumentParser, port: int) -> None:
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=port, help=f"default: {port}; 0 takes any")
    parser.add_argument(
        "--no-auth", action="store_true", help="allow a host beyond loopback though no key is set"
    )


def add_server(parser: argparse.ArgumentParser, port: int, max_body_mb: int) -> None:
    add_address(parser, port)
    parser.add_argument(
        "--max-body-mb", type=amount, default=max_body_mb, help=f"default: {max_body_mb}"
    )
    parser.add_argument(
        "--max-requests", type=count, default=MAX_REQUESTS, help="in flight; default: %(default)s"
    )
    parser.add_argument(
        "--log-format",
        choices=("json", "text"),
        default="text" if sys.stderr.isatty() else "json",
        help="default: text on a terminal, else json",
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
