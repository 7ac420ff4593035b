"""Print each expert, their ensemble, the right-domain oracle, FoE and FrugalFoE, by domain."""

import argparse
import json
import subprocess
import sys
from collections import Counter
from pathlib import Path
from statistics import fmean

from foe_service.core.files import read_json_lines


def favourite(record: dict, experts: list[str]) -> str | None:
    """The label with the highest mean probability among these experts."""
    total: Counter[str] = Counter()
    for name in experts:
        total.update((record["outputs"].get(name) or {}).get("probs", {}))
    return max(total, key=total.__getitem__, default=None)


def predict(folder: Path, records: Path, *policy: str) -> list[tuple[str | None, int]]:
    foe = Path(sys.executable).with_name("foe")
    command = [foe, "predict", folder / "bundle", records, "-c", folder / "foe.yaml", *policy]
    lines = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()
    return [(row["output"], len(row["queried"])) for row in map(json.loads, lines)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds foe.yaml and bundle")
    parser.add_argument("records", type=Path, help="collected on rows that nothing trained on")
    args = parser.parse_args()
    records = [record for _, record in read_json_lines(args.records)]
    domains = sorted({record["domain"] for record in records})

    methods = {f"{name} expert": [(favourite(r, [name]), 1) for r in records] for name in domains}
    methods["Ensemble (mean probability)"] = [
        (favourite(r, domains), len(domains)) for r in records
    ]
    methods["Right-domain oracle"] = [(favourite(r, [r["domain"]]), 1) for r in records]
    methods["FoE (`--all`)"] = predict(args.folder, args.records, "--all")
    for budget in ("1", "1.5", "2"):
        policy = ("--budget", budget)
        methods[f"FrugalFoE (`--budget {budget}`)"] = predict(args.folder, args.records, *policy)

    print("| | " + " | ".join(domains) + " | All rows | Calls |")
    print("|---" + "|--:" * (len(domains) + 2) + "|")
    for name, answers in methods.items():
        marks = [
            (r["domain"], r["target"] == a) for r, (a, _) in zip(records, answers, strict=True)
        ]
        cells = [fmean(right for d, right in marks if d == domain) for domain in domains]
        cells.append(fmean(right for _, right in marks))
        calls = fmean(calls for _, calls in answers)
        print(f"| {name} | " + " | ".join(f"{100 * c:.1f}" for c in cells) + f" | {calls:.2f} |")


if __name__ == "__main__":
    main()
