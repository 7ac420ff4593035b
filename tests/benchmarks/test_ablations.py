import json
import random

import pytest

from benchmarks.quality.ablations import MECHANISMS, encode
from foe_service.bundle.dataset import read_collected
from foe_service.config.loader import load_config
from foe_service.data.sources import Source
from tests.support.bundle_fixtures import CALLS, judged_record


def mechanisms_in_use(config, records):
    encoded = encode(config, records, seed=0)
    task, roster = encoded.task, encoded.dataset.examples.evidence.roster
    learnt = {
        "Cues": task.cues.names,
        "A reply's wording": "wording" in task.cues.names,
        "Key terms": task.key_terms,
        "Token caps": roster.token_caps,
        "Samples": roster.samples,
    }
    return {name for name, is_used in learnt.items() if is_used}


@pytest.mark.parametrize("name", MECHANISMS)
def test_an_ablation_removes_its_own_mechanism_and_then_restores_it(name, tmp_path):
    rng = random.Random(0)
    rows = [judged_record(rng, "generate", lambda *_: "Who was it?") for _ in range(300)]
    (tmp_path / "records.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "foe.yaml").write_text(json.dumps(CALLS))
    config = load_config(tmp_path / "foe.yaml")
    records = read_collected(Source(tmp_path / "records.jsonl"), config)
    removed = {name, "A reply's wording"} if name == "Cues" else {name}

    with MECHANISMS[name].removed(config) as changed:
        assert mechanisms_in_use(changed, records) == set(MECHANISMS) - removed
    assert mechanisms_in_use(config, records) == set(MECHANISMS)
