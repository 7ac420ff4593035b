"""Measure what reading drafts does for `editor`, on 80 questions whose answers are known."""

import json
import random
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import yaml

import foe_service

CAPITALS = (
    "Peru Lima, Japan Tokyo, Egypt Cairo, Kenya Nairobi, Canada Ottawa, Greece Athens, "
    "Cuba Havana, Norway Oslo, Poland Warsaw, Ghana Accra, Nepal Kathmandu, Chile Santiago, "
    "Iran Tehran, Latvia Riga, Morocco Rabat, Turkey Ankara, Senegal Dakar, Ecuador Quito, "
    "Vietnam Hanoi, Australia Canberra"
)

rng, rows = random.Random(0), []
for country, city in map(str.split, CAPITALS.split(",")):
    a, b = rng.randrange(11, 50), rng.randrange(2, 10)
    rows += [
        {"input": f"What is the capital of {country}?", "target": city},
        {"input": f"{city} is the capital of which country?", "target": country},
        {"input": f"What is {a} plus {a + b}?", "target": str(2 * a + b)},
        {"input": f"A box holds {b} pens. How many are in {a} boxes?", "target": str(a * b)},
    ]

listed = yaml.safe_load(Path(__file__).with_name("foe.yaml").read_text())["experts"]
experts = {name: listed[name] for name in ("smol", "flan", "editor")}
experts["editor's model alone"] = experts["editor"] | {"reads": [], "prompt": None}
with TemporaryDirectory() as folder:
    foe_service.collect(
        rows, path := Path(folder, "r.jsonl"), {"task": "generate", "experts": experts}
    )
    records = [json.loads(line) for line in path.read_text().splitlines()]

read = [record for record in records if "editor" in record["outputs"]]
print(f"On the {len(read)} questions whose drafts were whole, the right answer is in:")
for name in experts:
    right = sum(bool(re.search(rf"\b{r['target']}\b", r["outputs"][name]["text"])) for r in read)
    print(f"{right:4} replies of {name}")
