"""Targets are read as replies are, and the replies that cannot be read are reported."""

import pytest

from foe_service.config.loader import load_config
from foe_service.data.records import read_records
from foe_service.data.sources import Source
from foe_service.training.text_metrics import load_metric
from foe_service.training.truth import choose_truth
from tests.support import crowd
from tests.support.provider import completion


@pytest.fixture
def collect(foe, provider, tmp_path, monkeypatch):
    """Asks one chat model, which gives these replies, and returns what `foe collect` said."""
    monkeypatch.chdir(tmp_path)

    def collect(task, target, *replies):
        expert = f"{{kind: openai, url: '{provider.url}', model: m}}"
        (tmp_path / "foe.yaml").write_text(f"task: {task}\nexperts:\n  llm: {expert}\n")
        rows = [{"input": str(i), "target": target} for i in range(len(replies))]
        provider.does(lambda body: replies[int(body["messages"][0]["content"])])
        examples = crowd.write_lines(tmp_path / "examples.jsonl", rows)
        return foe("collect", examples, "-o", "records.jsonl").stderr

    return collect


def qualities(folder):
    config = load_config(folder / "foe.yaml")
    records = list(read_records(Source(folder / "records.jsonl"), config))
    metric = load_metric(choose_truth(config, records).metric, config)
    return [metric("llm", record.outputs["llm"], record) for record in records]


def test_each_cause_has_its_share_and_examples(collect, foe):
    spent = completion("<think>Hm", finish="length")
    said = collect("choose", "C", completion("C) Oslo"), completion("Oslo, surely"), spent, spent)
    unread, capped = (line for line in said.splitlines() if "gave no answer in" in line)
    assert all(part in unread for part in ("1 of 4", "25%", "`answer_pattern`", "Oslo, surely"))
    assert all(part in capped for part in ("50%", "`max_output_tokens`", "line 3, line 4"))
    checked = foe("check", "--input", "2")
    assert checked.status
    assert "cap on thinking" in checked.stdout


def test_a_worked_target_is_compared_by_its_number(collect, tmp_path):
    texts = "$81.00", "Nine nines. The answer is 81.", "9 * 9 = 81\n#### 80", "She has 81 or so"
    said = collect("generate", "9 * 9 = 81\n#### 81", *map(completion, texts))
    assert qualities(tmp_path) == [1, 1, 0, 0]
    assert "1 of 4 replies (25%): no number can be read" in said


@pytest.mark.parametrize("target", ["what is love", "The title is what is love"])
def test_a_pattern_reads_a_target_but_spoils_no_short_one(collect, tmp_path, target):
    replies = completion("It is what is love"), completion("It is help")
    collect("generate\nanswer_pattern: 'is (.*)'", target, *replies)
    assert qualities(tmp_path) == [1, 0]
