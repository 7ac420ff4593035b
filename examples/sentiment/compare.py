"""Print each expert, their ensemble, the right-domain oracle, FoE and FrugalFoE, by domain."""

from collections import Counter
from statistics import fmean

from examples.specialists import open_results


def favourite(record: dict, experts: list[str]) -> str | None:
    """The label with the highest mean probability among these experts."""
    total: Counter[str] = Counter()
    for name in experts:
        total.update((record["outputs"].get(name) or {}).get("probs", {}))
    return max(total, key=total.__getitem__, default=None)


def main() -> None:
    records, predict = open_results(__doc__)

    def served(**policy: object) -> list[tuple[str | None, int]]:
        return [(p.output, len(p.queried)) for p in predict(**policy)]

    domains = sorted({record["domain"] for record in records})

    methods = {f"{name} expert": [(favourite(r, [name]), 1) for r in records] for name in domains}
    methods["Ensemble (mean probability)"] = [
        (favourite(r, domains), len(domains)) for r in records
    ]
    methods["Right-domain oracle"] = [(favourite(r, [r["domain"]]), 1) for r in records]
    methods["FoE (`--all`)"] = served(all=True)
    for budget in ("1", "1.5", "2"):
        methods[f"FrugalFoE (`--budget {budget}`)"] = served(budget=float(budget))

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
