"""The `foe` command's arguments. This module imports nothing heavy, so that `--help` is instant."""

import argparse
import math
from importlib.metadata import version
from pathlib import Path

from experts.core.tasks import TASKS
from foe_service.cli import flags
from foe_service.core.constants import GATEWAY_BODY_MB, WORKER_BODY_MB

ROWS = ("examples", "records", "file", "store")  # each may be a store's URL, which is no path
READ_A_STORE = (
    "collect",
    "label",
    "train",
    "eval",
    "predict",
    "refresh",
    "review",
    "spend",
    "export",
    "compare",
)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "foe", description="Ask only the models a request needs, and fuse their answers."
    )
    parser.add_argument("--version", action="version", version=f"foe {version('foe-service')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, help: str, *paths: str, config: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=help, description=help, allow_abbrev=False)
        for path in paths:
            sub.add_argument(path, type=str if path in ROWS else Path, metavar=path.upper())
        if name in READ_A_STORE:
            sub.add_argument("--route", metavar="NAME", help="where the store has several")
        if config:
            sub.add_argument("-c", "--config", type=Path, help="default: ./foe.yaml")
        return sub

    init = command("init", "Write a commented config for a task.")
    init.add_argument("--task", choices=TASKS, default="classify", help="default: classify")

    check = command("check", "Ask each expert about one input, and show what comes back.")
    source = check.add_mutually_exclusive_group()
    source.add_argument(
        "examples", nargs="?", metavar="EXAMPLES", help="use this file's first input"
    )
    source.add_argument("--input", metavar="TEXT", help="default: a short text that suits the task")
    flags.add_columns(check)

    collect = command("collect", "Ask every expert about every example.", "examples")
    flags.add_columns(collect)
    collect.add_argument("-o", "--output", type=Path, required=True, metavar="RECORDS")
    collect.add_argument(
        "--max-spend", type=flags.amount, default=math.inf, help="spend at most this in this run"
    )
    collect.add_argument(
        "--refresh", action="append", default=[], metavar="NAME", help="ask this expert again"
    )
    collect.add_argument(
        "--retry-nulls", action="store_true", help="ask again wherever a failure was recorded"
    )
    collect.add_argument(
        "--logged-as", metavar="NAME", help="the expert that wrote each chat's last message"
    )
    collect.add_argument(
        "--logged-model",
        action="append",
        default=[],
        metavar="MODEL",
        help="it wrote only those of rows with this `model`; may be repeated",
    )
    collect.add_argument(
        "--whole-chat", action="store_true", help="a chat's last message is part of the input"
    )
    flags.add_reference(collect)

    label = command("label", "Pick the rows most worth labelling, for a spreadsheet.", "records")
    label.add_argument("-n", type=flags.count, default=100, metavar="ROWS", help="default: 100")
    label.add_argument("-o", "--output", type=Path, required=True, metavar="CSV")
    label.add_argument(
        "--review", action="store_true", help="of a store: only disagreements with the reference"
    )
    label.add_argument("--seed", type=flags.seed, default=0)
    flags.add_labels(label)
    flags.add_columns(label)

    train = command("train", "Learn a fuser and a planner from records.", "records")
    train.add_argument("-o", "--output", type=Path, required=True, metavar="BUNDLE")
    train.add_argument(
        "--fuser",
        metavar="NAME",
        help="single, vote, linear, agreement, confusion, gate, mlp, neighbours or parts; "
        "default: the best",
    )
    train.add_argument("--planner", metavar="NAME", help="lookahead (the default) or knn")
    train.add_argument("--seed", type=flags.seed, default=0)
    flags.add_labels(train)
    flags.add_examples(train)
    flags.add_reference(train)
    flags.add_columns(train)

    evaluate = command("eval", "Measure quality and cost on records.", "bundle", "records")
    evaluate.add_argument("--json", action="store_true", help="add each expert and the whole curve")
    evaluate.add_argument("--report", type=Path, metavar="FILE", help="also write a report in HTML")
    evaluate.add_argument(
        "--fail-below",
        type=flags.number,
        metavar="QUALITY",
        help="exit with 1 below this, such as 0.95",
    )
    flags.add_reference(evaluate)
    flags.add_policy(evaluate)
    flags.add_columns(evaluate)

    predict = command("predict", "Print a prediction for each row of a file.", "bundle", "file")
    flags.add_policy(predict)
    predict.add_argument("--explain", action="store_true", help="show the planner's steps")
    predict.add_argument(
        "--no-steer", action="store_true", help="don't steer the file's spend toward a budget"
    )
    flags.add_columns(predict)

    serve = command(
        "serve", "Serve a bundle, or a gateway file's routes. With neither, ask the reference."
    )
    serve.add_argument("bundle", nargs="?", type=Path, metavar="BUNDLE")
    serve.add_argument("--processes", type=flags.count, default=1, metavar="N", help="default: 1")
    flags.add_reference(serve)
    flags.add_server(serve, port=8000, max_body_mb=GATEWAY_BODY_MB)
    serve.add_argument(
        "--max-cost", type=flags.amount, help="no request costs more, whatever it asks"
    )
    serve.add_argument(
        "--no-steer", action="store_true", help="don't steer the realised spend toward a budget"
    )
    serve.add_argument(
        "--examples", type=Path, metavar="FILE", help="the console offers this file's first inputs"
    )
    flags.add_recording(serve)
    flags.add_columns(serve)

    refresh = command("refresh", "Train on a store, and replace the bundle if better.", "bundle")
    flags.add_store(refresh)
    refresh.add_argument("--records", metavar="FILE", help="train on these records too")
    flags.add_labels(refresh)
    flags.add_examples(refresh)
    refresh.add_argument("--seed", type=flags.seed, help="default: the bundle's")
    refresh.add_argument("--json", action="store_true")
    flags.add_reference(refresh)
    flags.add_policy(refresh)
    flags.add_columns(refresh)

    review = command("review", "Say whether a bundle is as accurate as the reference.", "bundle")
    flags.add_store(review)
    flags.add_labels(review)
    flags.add_reference(review)
    review.add_argument("--json", action="store_true")

    command("rollback", "Put the previous bundle back.", "bundle", config=False)

    spend = command(
        "spend", "Show what was spent and saved, by route, key and expert.", config=False
    )
    flags.add_store(spend)
    spend.add_argument("--month", metavar="YYYY-MM", help="default: all time")
    spend.add_argument(
        "--release", action="store_true", help="first free what killed processes left reserved"
    )
    spend.add_argument("--json", action="store_true")

    export = command("export", "Write a store's requests as records.", "store", config=False)
    export.add_argument("-o", "--output", type=Path, required=True, metavar="RECORDS")
    export.add_argument("--audited", action="store_true", help="only those with every output")

    worker = command("worker", "Host experts for a gateway to call.")
    worker.add_argument(
        "--expert",
        action="append",
        default=[],
        metavar="NAME",
        help="may be repeated; default: all",
    )
    flags.add_server(worker, port=8001, max_body_mb=WORKER_BODY_MB)

    merge = command("merge", "Merge the weights of several models.", "recipe", config=False)
    merge.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    merge.add_argument(
        "--examples", type=Path, metavar="FILE", help="in place of the recipe's own `examples`"
    )
    flags.add_columns(merge)

    compare = command("compare", "Put experts, ensembles, merges and bundles side by side.")
    compare.add_argument("bundles", nargs="+", type=Path, metavar="BUNDLE")
    compare.add_argument("records", metavar="RECORDS")
    compare.add_argument(
        "--budget",
        type=flags.amount,
        action="append",
        default=[],
        help="add a line; may be repeated",
    )
    compare.add_argument("--json", action="store_true")
    flags.add_columns(compare)

    demo = command("demo", "Train and serve experts on handwritten digits.", config=False)
    flags.add_address(demo, port=8000)
    demo.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="keep its files here")
    demo.add_argument("--no-serve", action="store_true", help="stop after training")
    return parser
