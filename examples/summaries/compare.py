"""Print ROUGE-2 for each expert, the right-domain oracle, FoE and FrugalFoE, by domain."""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev

from rouge_score.rouge_scorer import RougeScorer

from foe_service.core.files import read_json_lines

Choices = list[tuple[str | None, int]]  # for each row, the expert that answers and the calls made


def predict(folder: Path, records: Path, *policy: str) -> Choices:
    foe = Path(sys.executable).with_name("foe")
    command = [foe, "predict", folder / "bundle", records, "-c", folder / "foe.yaml", *policy]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return [(row.get("chosen"), len(row["queried"])) for row in map(json.loads, lines)]


def rouge2_by_expert(record: dict) -> dict[str, float]:
    scorer = RougeScorer(["rouge2"], use_stemmer=True)
    return {
        name: 100 * scorer.score(record["target"], output["text"])["rouge2"].fmeasure
        for name, output in record["outputs"].items()
        if output
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds foe.yaml and bundle")
    parser.add_argument("records", type=Path, help="collected on rows that nothing trained on")
    args = parser.parse_args()
    records = [record for _, record in read_json_lines(args.records)]
    homes = [record["domain"] for record in records]
    domains = sorted(set(homes))
    rouge = [rouge2_by_expert(record) for record in records]

    methods: dict[str, Choices] = {f"{name} expert": [(name, 1)] * len(homes) for name in domains}
    methods["Right-domain oracle"] = [(home, 1) for home in homes]
    methods["FoE (`--all`)"] = predict(args.folder, args.records, "--all")
    methods["FrugalFoE (default)"] = predict(args.folder, args.records)
    for budget in ("1", "1.5"):
        policy = ("--budget", budget)
        methods[f"FrugalFoE (`--budget {budget}`)"] = predict(args.folder, args.records, *policy)

    print("| | " + " | ".join(domains) + " | All rows | Right domain | Calls |")
    print("|---" + "|--:" * (len(domains) + 3) + "|")
    for name, choices in methods.items():
        chosen, calls = zip(*choices, strict=True)
        scores = [row.get(expert, 0) for row, expert in zip(rouge, chosen, strict=True)]
        cells = [
            f"{fmean(s for s, home in zip(scores, homes, strict=True) if home == domain):.1f}"
            for domain in domains
        ]
        cells.append(f"{fmean(scores):.1f} ± {1.96 * stdev(scores) / len(scores) ** 0.5:.1f}")
        cells.append(f"{fmean(c == home for c, home in zip(chosen, homes, strict=True)):.0%}")
        print(f"| {name} | " + " | ".join(cells) + f" | {fmean(calls):.2f} |")


if __name__ == "__main__":
    main()
