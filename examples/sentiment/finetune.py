"""Fine-tune one small transformer for each domain of a labelled file, and lay out a project.

Each line of the file has an `input`, a `target` and a `domain`. The experts learn from one part of
it, and the rest becomes `examples.jsonl`: a fuser that learnt from the experts' own rows would
trust them too much.
"""

import argparse
import random
import sys
from collections import defaultdict
from pathlib import Path

import torch
import transformers
import yaml

from foe_service.core.errors import InputError
from foe_service.core.files import read_json_lines, write_json_lines

EXPERTS_SHARE = 0.65
BATCH = 16
LEARNING_RATE = 1e-4
MAX_TOKENS = 64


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


def finetune(base: str, rows: list[dict], labels: list[str], epochs: int, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, model_max_length=MAX_TOKENS)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, id2label=dict(enumerate(labels)), label2id={name: i for i, name in enumerate(labels)}
    )
    model.to("cuda" if torch.cuda.is_available() else "cpu").train()
    batches = [batch for _ in range(epochs) for batch in shuffled_batches(rows)]
    optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimiser, len(batches) // 10, len(batches)
    )
    for batch in batches:
        texts = [row["input"] for row in batch]
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        inputs["labels"] = torch.tensor([labels.index(row["target"]) for row in batch])
        model(**inputs.to(model.device)).loss.backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def shuffled_batches(rows: list[dict]) -> list[list[dict]]:
    """Texts of about one length share a batch, which halves the padding."""
    ordered = sorted(rows, key=lambda row: len(row["input"]) * random.uniform(0.7, 1.3))
    batches = [ordered[start : start + BATCH] for start in range(0, len(rows), BATCH)]
    random.shuffle(batches)
    return batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--base", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()
    transformers.set_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

    domains = read_domains(args.file)
    labels = sorted({row["target"] for rows in domains.values() for row in rows})
    examples, experts = [], {}
    for domain, rows in domains.items():
        random.shuffle(rows)
        cut = max(1, int(len(rows) * EXPERTS_SHARE))
        print(f"Fine-tuning on {cut} rows of {domain}", file=sys.stderr)
        finetune(args.base, rows[:cut], labels, args.epochs, args.output / "models" / domain)
        examples += rows[cut:]
        experts[domain] = {"kind": "transformers", "model": f"./models/{domain}"}
    config = {"task": "classify", "labels": labels, "experts": experts}
    (args.output / "foe.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    write_json_lines(args.output / "examples.jsonl", examples)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
