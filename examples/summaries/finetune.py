"""Fine-tune one small T5 for each domain of a file of summaries, and lay out a project.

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

EXPERTS_SHARE = 0.75
BATCH = 8
LEARNING_RATE = 5e-4
PREFIX = "summarize: "  # what T5 was pretrained to expect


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


def finetune(rows: list[dict], folder: Path, args: argparse.Namespace) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.base)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(args.base)
    model.to("cuda" if torch.cuda.is_available() else "cpu").train()

    def encode(texts: list[str], limit: int) -> transformers.BatchEncoding:
        options = {"padding": True, "truncation": True, "return_tensors": "pt"}
        return tokenizer(texts, max_length=limit, **options).to(model.device)

    batches = [batch for _ in range(args.epochs) for batch in shuffled_batches(rows)]
    optimiser = torch.optim.AdamW(model.parameters(), LEARNING_RATE, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(
        optimiser, len(batches) // 10, len(batches)
    )
    for batch in batches:
        inputs = encode([PREFIX + row["input"] for row in batch], args.max_input_tokens)
        targets = encode([row["target"] for row in batch], args.max_output_tokens)
        labels = targets.input_ids.masked_fill(targets.attention_mask == 0, -100)
        model(**inputs, labels=labels).loss.backward()
        optimiser.step()
        schedule.step()
        optimiser.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def shuffled_batches(rows: list[dict]) -> list[list[dict]]:
    """Texts of about one length share a batch, which saves padding."""
    ordered = sorted(rows, key=lambda row: len(row["input"]) * random.uniform(0.7, 1.3))
    batches = [ordered[start : start + BATCH] for start in range(0, len(rows), BATCH)]
    random.shuffle(batches)
    return batches


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FOLDER")
    parser.add_argument("--base", default="google-t5/t5-small")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--rows", type=int, help="use at most so many rows of each domain")
    parser.add_argument("--max-input-tokens", type=int, default=128)
    parser.add_argument("--max-output-tokens", type=int, default=32)
    args = parser.parse_args()
    transformers.set_seed(0)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()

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
    (args.output / "foe.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
    write_json_lines(args.output / "examples.jsonl", examples)


if __name__ == "__main__":
    try:
        main()
    except InputError as error:
        print(error, file=sys.stderr)
        sys.exit(2)
