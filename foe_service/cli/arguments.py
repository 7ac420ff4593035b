"""The `foe` command's arguments. This module imports nothing heavy, so that `--help` is instant.

`make docs` copies the descriptions into docs/reference/commands.md.
"""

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
PATHS = {
    "bundle": "The folder that `foe train` wrote.",
    "examples": "A file of inputs, with any targets, or a store.",
    "file": "A file of examples or records, or a store.",
    "recipe": "The YAML file that says what to merge, and how.",
    "records": "A file of the experts' outputs, or a store.",
    "store": "A gateway's store: a file, or postgresql://…",
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "foe", description="Ask only the models a request needs, and fuse their answers."
    )
    parser.add_argument("--version", action="version", version=f"foe {version('foe-service')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, help: str, *paths: str, more: str = "", config: bool = True
    ) -> argparse.ArgumentParser:
        description = f"{help} {more}".strip()
        sub = commands.add_parser(name, help=help, description=description, allow_abbrev=False)
        for path in paths:
            kind = str if path in ROWS else Path
            sub.add_argument(path, type=kind, metavar=path.upper(), help=PATHS[path])
        if config:
            words = "The config, which is otherwise ./foe.yaml."
            sub.add_argument("-c", "--config", type=Path, metavar="FILE", help=words)
        if name in READ_A_STORE:
            words = "The route to read, of a store that has several."
            sub.add_argument("--route", metavar="NAME", help=words)
        return sub

    init = command("init", "Write a commented config.", more="It never overwrites a file.")
    init.add_argument(
        "--task", choices=TASKS, default="classify", help="The task (default: %(default)s)."
    )

    check = command(
        "check",
        "Ask each expert about one input, and show what comes back.",
        more="You pay for these calls. The input is the first in EXAMPLES, or else a built-in "
        "text. It exits with 1 if anything is wrong.",
    )
    source = check.add_mutually_exclusive_group()
    source.add_argument("examples", nargs="?", metavar="EXAMPLES", help=PATHS["examples"])
    source.add_argument("--input", metavar="TEXT", help="Ask about this text.")
    flags.add_columns(check)

    collect = command(
        "collect",
        "Ask every expert about every example.",
        "examples",
        more="It asks only for what RECORDS lacks.",
    )
    flags.add_columns(collect)
    flags.add_output(collect, "RECORDS", "The file to write. Its name gives its format.")
    collect.add_argument(
        "--max-spend",
        type=flags.amount,
        default=math.inf,
        metavar="N",
        help="The most that this run spends.",
    )
    collect.add_argument(
        "--refresh",
        action="append",
        default=[],
        metavar="NAME",
        help="Ask this expert, or `judge`, again. It may be repeated.",
    )
    collect.add_argument(
        "--retry-nulls",
        action="store_true",
        help="Ask again wherever an output is null, or the judge gave no score.",
    )
    collect.add_argument(
        "--logged-as",
        metavar="NAME",
        help="Take each chat's last reply as this expert's output, and not as the target.",
    )
    collect.add_argument(
        "--logged-model",
        action="append",
        default=[],
        metavar="MODEL",
        help="Apply --logged-as only to rows with this `model`. It may be repeated.",
    )
    collect.add_argument(
        "--whole-chat", action="store_true", help="Take a chat's last message as part of the input."
    )
    flags.add_reference(collect)

    label = command("label", "Pick the rows most worth labelling, for a spreadsheet.", "records")
    flags.add_output(label, "CSV", "The new .csv or .tsv file to write.")
    label.add_argument(
        "-n",
        type=flags.count,
        default=100,
        metavar="ROWS",
        help="How many to pick (default: %(default)s).",
    )
    label.add_argument(
        "--review",
        action="store_true",
        help="Pick a store's disagreements with the reference, for `foe review`.",
    )
    flags.add_seed(label)
    flags.add_labels(label)
    flags.add_columns(label)

    train = command(
        "train",
        "Learn whom to ask and how to fuse, and write a report.",
        "records",
        more="It needs at least 20 rows.",
    )
    flags.add_output(train, "BUNDLE", "The folder to write.")
    train.add_argument(
        "--fuser",
        metavar="NAME",
        help="One of single, vote, linear, agreement, confusion, gate, mlp, neighbours and parts. "
        "The default is the best by cross-validation.",
    )
    train.add_argument("--planner", metavar="NAME", help="Either lookahead, the default, or knn.")
    flags.add_seed(train)
    flags.add_labels(train)
    flags.add_examples(train)
    flags.add_reference(train)
    flags.add_columns(train)

    evaluate = command(
        "eval", "Replay records under a policy, and print quality and cost.", "bundle", "records"
    )
    flags.add_json(evaluate, "Print JSON, which adds each expert and the whole curve.")
    evaluate.add_argument("--report", type=Path, metavar="FILE", help="Also write an HTML report.")
    evaluate.add_argument(
        "--fail-below",
        type=flags.number,
        metavar="QUALITY",
        help="Exit with 1 below this, such as 0.95. For `regress`, Pearson's r counts.",
    )
    flags.add_reference(evaluate)
    flags.add_policy(evaluate)
    flags.add_columns(evaluate)

    predict = command(
        "predict",
        "Print a prediction for each row of a file, in order.",
        "bundle",
        "file",
        more="A row with `outputs` is replayed, and any other goes to the live experts.",
    )
    flags.add_policy(predict)
    predict.add_argument("--explain", action="store_true", help="Add the planner's steps.")
    flags.add_no_steer(predict)
    flags.add_columns(predict)

    serve = command(
        "serve",
        "Serve a bundle, or a gateway file's routes.",
        more="With neither, it passes traffic to the reference.",
    )
    serve.add_argument("bundle", nargs="?", type=Path, metavar="BUNDLE", help=PATHS["bundle"])
    serve.add_argument(
        "--processes",
        type=flags.count,
        default=1,
        metavar="N",
        help="How many share the port (default: %(default)s).",
    )
    flags.add_reference(serve)
    flags.add_server(serve, port=8000, max_body_mb=GATEWAY_BODY_MB)
    serve.add_argument(
        "--max-cost", type=flags.amount, metavar="N", help="A ceiling on what any input costs."
    )
    flags.add_no_steer(serve)
    serve.add_argument(
        "--examples", type=Path, metavar="FILE", help="The console offers this file's first inputs."
    )
    flags.add_recording(serve)
    flags.add_columns(serve)

    refresh = command(
        "refresh", "Train on a store, and replace the bundle if the new one is better.", "bundle"
    )
    flags.add_store(refresh)
    refresh.add_argument("--records", metavar="FILE", help="Train on these records too.")
    flags.add_labels(refresh)
    flags.add_examples(refresh)
    refresh.add_argument(
        "--seed", type=flags.seed, metavar="N", help="A seed in place of the bundle's."
    )
    flags.add_json(
        refresh, "Print `replaced`, `why`, `policies`, `rows`, and the `old` and `new` scores."
    )
    flags.add_reference(refresh)
    flags.add_policy(refresh)
    flags.add_columns(refresh)

    review = command("review", "Say whether a bundle is as accurate as the reference.", "bundle")
    flags.add_store(review)
    flags.add_labels(review)
    flags.add_reference(review)
    flags.add_json(review)

    command("rollback", "Swap the bundle with the one that it replaced.", "bundle", config=False)

    spend = command(
        "spend", "Show what was spent and saved, by route, key and expert.", config=False
    )
    flags.add_store(spend)
    spend.add_argument("--month", metavar="YYYY-MM", help="Show only this month.")
    spend.add_argument(
        "--release", action="store_true", help="First free what killed processes left reserved."
    )
    flags.add_json(spend)

    export = command("export", "Write a store's requests as records.", "store", config=False)
    flags.add_output(export, "RECORDS", "The JSON Lines file to write.")
    export.add_argument("--audited", action="store_true", help="Write only the audited ones.")

    worker = command("worker", "Host every expert that has a `kind`, for a gateway to call.")
    worker.add_argument(
        "--expert",
        action="append",
        default=[],
        metavar="NAME",
        help="Host only this one. It may be repeated. The judge is hosted only if named.",
    )
    flags.add_server(worker, port=8001, max_body_mb=WORKER_BODY_MB)

    merge = command("merge", "Merge the weights of several models.", "recipe", config=False)
    flags.add_output(merge, "FOLDER", "Where to write the merged model.")
    merge.add_argument(
        "--examples", type=Path, metavar="FILE", help="Replace the recipe's top-level `examples`."
    )
    flags.add_columns(merge)

    compare = command(
        "compare",
        "Put experts, ensembles, merges and bundles side by side.",
        more="With no labels, the figures are agreement with the reference.",
    )
    compare.add_argument("bundles", nargs="+", type=Path, metavar="BUNDLE", help=PATHS["bundle"])
    compare.add_argument("records", metavar="RECORDS", help=PATHS["records"])
    compare.add_argument(
        "--budget",
        type=flags.amount,
        action="append",
        default=[],
        metavar="N",
        help="Add a line for each bundle at this budget. It may be repeated.",
    )
    flags.add_json(compare)
    flags.add_columns(compare)

    demo = command("demo", "Train and serve experts on handwritten digits.", config=False)
    flags.add_address(demo, port=8000)
    demo.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="FOLDER",
        help="Keep its files in this new or empty folder.",
    )
    demo.add_argument("--no-serve", action="store_true", help="Stop after training.")
    return parser
