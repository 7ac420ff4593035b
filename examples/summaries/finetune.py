"""Fine-tune one small T5 for each domain of a file of summaries, and lay out a project.

Each line of the file has an `input`, a `target` and a `domain`. The experts learn from one part of
it, and the rest becomes `examples.jsonl`: a fuser that learnt from the experts' own rows would
trust them too much.
"""

import argparse
import random
import sys
from functools import partial
from pathlib import Path

import transformers

from examples.specialists import arguments, fit, read_domains, run, shuffled_batches, write_project

EXPERTS_SHARE = 0.75
BATCH = 8
LEARNING_RATE = 5e-4
PREFIX = "summarize: "  # what T5 was pretrained to expect


def finetune(rows: list[dict], folder: Path, args: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.base)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.base)

    def encode(batch: list[dict]) -> transformers.BatchEncoding:
        tokenize = partial(tokenizer, padding=True, truncation=True, return_tensors="pt")
        inputs = tokenize(
            [PREFIX + row["input"] for row in batch], max_length=args.max_input_tokens
        )
        targets = tokenize([row["target"] for row in batch], max_length=args.max_output_tokens)
        inputs["labels"] = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
        return inputs

    fit(model, shuffled_batches(rows, BATCH, args.epochs), encode, LEARNING_RATE)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def main() -> None:
    parser = arguments(__doc__, "google-t5/t5-small", epochs=2)
    parser.add_argument("--rows", type=int, help="use at most so many rows of each domain")
    parser.add_argument("--max-input-tokens", type=int, default=128)
    parser.add_argument("--max-output-tokens", type=int, default=32)
    args = parser.parse_args()

    examples, experts = [], {}
    for domain, rows in read_domains(args.file).items():
        rows = random.sample(rows, len(rows))[: args.rows]
        cut = max(1, int(len(rows) * EXPERTS_SHARE))
        print(f"Fine-tuning on {cut} rows of {domain}", file=sys.stderr)
        finetune(rows[:cut], args.output / "models" / domain, args)
        examples += rows[cut:]
        experts[domain] = {
            "kind": "transformers",
            "model": f"./models/{domain}",
            "prompt": PREFIX + "{input}",
            "max_input_tokens": args.max_input_tokens,
            "max_output_tokens": args.max_output_tokens,
            "embedding": True,
        }
    # Without the input, the fuser has to tell the domain from what the experts give.
    config = {"task": "generate", "metric": "domain", "read_input": False, "experts": experts}
    write_project(args.output, config, examples)


if __name__ == "__main__":
    run(main)
