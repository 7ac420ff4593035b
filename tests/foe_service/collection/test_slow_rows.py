"""One row that always times out, in a batch with others."""

import httpx

import foe_service


def echo(inputs):
    if "row 7" in inputs:
        raise httpx.ReadTimeout("no reply")
    return [{"text": text} for text in inputs]


def test_its_batch_mates_get_their_answers(tmp_path):
    config = {"task": "generate", "experts": {"a": {"kind": "python", "call": f"{__name__}:echo"}}}
    rows = [{"input": f"row {number}"} for number in range(40)]
    tally = foe_service.collect(rows, tmp_path / "records.jsonl", config)
    assert (tally.answers["a"], tally.missing) == (39, 1)
