"""Print ROUGE-2 for each expert, the right-domain oracle, FoE and FrugalFoE, by domain."""

from statistics import fmean, stdev

from rouge_score.rouge_scorer import RougeScorer

from examples.specialists import open_results

Choices = list[tuple[str | None, int]]  # for each row, the expert that answers and the calls made


def rouge2_by_expert(record: dict) -> dict[str, float]:
    scorer = RougeScorer(["rouge2"], use_stemmer=True)
    return {
        name: 100 * scorer.score(record["target"], output["text"])["rouge2"].fmeasure
        for name, output in record["outputs"].items()
        if output
    }


def main() -> None:
    records, predict = open_results(__doc__)

    def served(**policy: object) -> list[tuple[str | None, int]]:
        return [(p.chosen, len(p.queried)) for p in predict(**policy)]

    homes = [record["domain"] for record in records]
    domains = sorted(set(homes))
    rouge = [rouge2_by_expert(record) for record in records]

    methods: dict[str, Choices] = {f"{name} expert": [(name, 1)] * len(homes) for name in domains}
    methods["Right-domain oracle"] = [(home, 1) for home in homes]
    methods["FoE (`--all`)"] = served(all=True)
    methods["FrugalFoE (default)"] = served()
    for budget in ("1", "1.5"):
        methods[f"FrugalFoE (`--budget {budget}`)"] = served(budget=float(budget))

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
