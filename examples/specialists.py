"""What the sentiment and summaries examples share: training one expert for each domain."""

import argparse
import random
import sys
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
import yaml

import foe_service
from foe_service import InputError
from foe_service.core.files import read_json_lines, write_json_lines


def read_domains(path: Path) -> dict[str, list[dict]]:
    domains = defaultdict(list)
    for line, row in read_json_lines(path):
        for key in ("input", "target", "domain"):
            if not isinstance(row, dict) or not isinstance(row.get(key), str):
                raise InputError(f"{path}:{line}: `{key}` should be text")
        if not row["domain"].replace("-", "_").replace(" ", "_").isidentifier():
            raise InputError(f"{path}:{line}: the domain {row['domain']!r} cannot name a folder")
        domains[row["domain"]].append(row)
    if not domains:
        raise InputError(f"{path}: there are no examples in it")
    return dict(sorted(domains.items()))


def shuffled_batches(rows: list[dict], size: int, epochs: int) -> list[list[dict]]:
    """Texts of about one length share a batch, which saves padding."""
    batches = []
    for _ in range(epochs):
        ordered = sorted(rows, key=lambda row: len(row["input"]) * random.uniform(0.7, 1.3))
        epoch = [ordered[start : start + size] for start in range(0, len(rows), size)]
        random.shuffle(epoch)
        batches += epoch
    return batches


def fit(model: Any, batches: list[list[dict]], encode: Callable, learning_rate: float) -> None:
    """`encode` gives a batch's tensors, with its `labels`."""
    model.to("cuda" if torch.cuda.is_available() else "cpu").train()
    optimiser = torch.optim.AdamW(model.parameters(), learning_rate, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimiser, len(batches) // 10, len(batches)
    )
    for batch in batches:
        model(**encode(batch).to(model.device)).loss.backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()


def arguments(description: str | None, base: str, epochs: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("file", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--base", default=base)
    parser.add_argument("--epochs", type=int, default=epochs)
    return parser


def write_project(folder: Path, config: dict, examples: list[dict]) -> None:
    (folder / "foe.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    write_json_lines(folder / "examples.jsonl", examples)


def run(main: Callable[[], None]) -> None:
    transformers.set_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        main()
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


def open_results(description: str | None) -> tuple[list[dict], Callable]:
    """The records that the command line names, and a way to predict them under a policy."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("folder", type=Path, help="holds foe.yaml and bundle")
    parser.add_argument("records", type=Path, help="collected on rows that nothing trained on")
    args = parser.parse_args()
    model = foe_service.load(args.folder / "bundle", args.folder / "foe.yaml")
    records = [record for _, record in read_json_lines(args.records)]
    return records, lambda **policy: list(model.predict_records(args.records, **policy))
