"""Fine-tune one small transformer for each domain of a labelled file, and lay out a project.

Each line of the file has an `input`, a `target` and a `domain`. The experts learn from one part of
it, and the rest becomes `examples.jsonl`: a fuser that learnt from the experts' own rows would
trust them too much.
"""

import random
import sys
from pathlib import Path

import torch
import transformers

from examples.specialists import arguments, fit, read_domains, run, shuffled_batches, write_project

EXPERTS_SHARE = 0.65
BATCH = 16
LEARNING_RATE = 1e-4
MAX_TOKENS = 64


def finetune(base: str, rows: list[dict], labels: list[str], epochs: int, folder: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(base, model_max_length=MAX_TOKENS)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        base, id2label=dict(enumerate(labels)), label2id={name: i for i, name in enumerate(labels)}
    )

    def encode(batch: list[dict]) -> transformers.BatchEncoding:
        texts = [row["input"] for row in batch]
        inputs = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        inputs["labels"] = torch.tensor([labels.index(row["target"]) for row in batch])
        return inputs

    fit(model, shuffled_batches(rows, BATCH, epochs), encode, LEARNING_RATE)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    parser = arguments(__doc__, "sentence-transformers/all-MiniLM-L6-v2", epochs=3)
    args = parser.parse_args()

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
    write_project(args.output, config, examples)


if __name__ == "__main__":
    run(main)
