import json
from pathlib import Path

import pytest

from experts.core.types import Output
from foe_service.config.loader import load_config
from foe_service.core.errors import InputError
from foe_service.data.judging import PROMPT, judge_config, judged
from tests.support.provider import completion

MODELS = """
import json
from pathlib import Path

HERE = Path(__file__).parent

def short(inputs):
    return [{"text": text} for text in inputs]

def long(inputs):
    return [{"text": text + (HERE / "ending").read_text()} for text in inputs]

def judge(cases):
    (case,) = map(json.loads, cases)
    if (HERE / "stop").exists() and case["question"] == "q3":
        raise KeyboardInterrupt
    with (HERE / "cases").open("a") as seen:
        print(cases[0], file=seen)
    return [{"text": "Hard to say" if case["question"] == "?" else f"{len(case['answer'])}/10"}]
"""
EXPERTS = """
experts:
  short: {kind: python, call: 'judged.py:short', cost: {per_call: 1}}
  long: {kind: python, call: 'judged.py:long', cost: {per_call: 1}}
"""
JUDGE = "judge: {kind: python, call: 'judged.py:judge', batch_size: 1, concurrency: 1, %s}"


def lines(name):
    return [json.loads(line) for line in Path(name).read_text().splitlines()]


def scores():
    return [{n: o.get("score") for n, o in row["outputs"].items()} for row in lines("r.jsonl")]


def configure(judge=JUDGE % "cost: {per_call: 4}", task="generate"):
    Path("foe.yaml").write_text(f"task: {task}{EXPERTS}{judge}")


@pytest.fixture
def collect(foe, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("judged.py").write_text(MODELS)
    Path("ending").write_text("!")
    configure()

    def run(*flags, rows=tuple({"input": f"q{i}"} for i in range(10))):
        Path("e.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return foe("collect", "e.jsonl", "-o", "r.jsonl", *flags)

    return run


def test_each_text_is_scored_once_and_marked(collect):
    assert "for 100 into" in collect().stderr
    assert "for 0 into" in collect().stderr
    assert scores() == [{"short": 2, "long": 3}] * 10
    assert set(lines("r.jsonl")[0]["fingerprints"]) == {
        "short",
        "long",
        "judge:short",
        "judge:long",
    }
    assert not Path("r.jsonl.journal").exists()


def test_a_case_keeps_texts_as_they_are_and_equal_answers_share_it(collect):
    Path("ending").write_text("")
    text = '{input} {0} ", "answer": "\n'
    collect(rows=[{"input": text, "target": "t"}])
    assert lines("cases") == [{"question": text, "reference": "t", "answer": text}]
    assert scores() == [{"short": len(text), "long": len(text)}]


def test_a_cap_buys_whole_judged_rows_and_a_rerun_goes_on(collect):
    ran = collect("--max-spend", 70)
    assert (ran.status, "for 70 into" in ran.stderr) == (0, True)
    assert scores() == [{"short": 2, "long": 3}] * 7 + [{}] * 3
    assert "for 30 into" in collect().stderr


def test_an_interrupted_run_pays_for_no_score_twice(collect):
    Path("stop").touch()
    assert collect().status == 130
    Path("stop").unlink()
    assert collect().status == 0
    assert scores() == [{"short": 2, "long": 3}] * 10
    assert len(lines("cases")) == 20


def test_a_refreshed_text_is_scored_again(collect):
    collect()
    Path("ending").write_text("!!")
    assert "for 50 into" in collect("--refresh", "long").stderr
    assert scores() == [{"short": 2, "long": 4}] * 10


def test_a_changed_judge_is_reported_and_can_be_refreshed_in_parts(collect):
    collect()
    configure(JUDGE % "version: 2")
    assert "judge has changed since 20" in collect().stderr
    assert "judge has changed since 15" in collect("--refresh", "judge", "--max-spend", 5).stderr
    assert "changed" not in collect("--refresh", "judge").stderr
    assert len(lines("cases")) == 40


def test_a_hosted_judge_keeps_to_the_cap_and_stays_out_of_the_bundle(collect, foe, provider):
    provider.does(lambda body: completion("9" if "!" in body["messages"][0]["content"] else "2"))
    price = "cost: {per_million_input_tokens: 1000, per_million_output_tokens: 1000}"
    configure(f"judge: {{kind: openai, url: '{provider.url}', model: the-judge, {price}}}")
    rows = [{"input": f"{{input}} {i}"} for i in range(20)]
    collect("--max-spend", 15, rows=rows)
    asked = sum(map(len, scores()))
    assert 0 < asked + 0.012 * len(provider.bodies) <= 15
    assert len(provider.bodies) >= asked - 2

    assert collect(rows=rows).status == 0
    assert scores() == [{"short": 2, "long": 9}] * 20
    assert len(provider.bodies) == 40
    assert '{"question": "{input} 0", ' in provider.bodies[0]["messages"][0]["content"]
    ran = foe("train", "r.jsonl", "-o", "bundle", "--fuser", "single", "--planner", "knn")
    assert "model-labelled" in ran.stdout
    manifest = Path("bundle/manifest.json").read_text()
    assert provider.url not in manifest
    assert "the-judge" not in manifest


def test_scores_from_elsewhere_stay_and_a_reply_without_one_is_paid_once(collect):
    rows = [{"input": "?", "outputs": {"short": {"text": "mine", "score": -1}}}]
    assert "judge gave nothing usable for 1" in collect(rows=rows).stderr
    assert "for 0 into" in collect(rows=rows).stderr
    assert scores() == [{"short": -1, "long": None}]
    assert "judge:short" not in lines("r.jsonl")[0]["fingerprints"]


@pytest.mark.usefixtures("collect")
@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("10", 10),
        ("**7.5**/10", 7.5),
        ("8.", 8),
        ("It names 2 cities.\nScore: 4 out of 10", 4),
        ("On a scale from 0 to 10, it is fine", None),
        ("1984 is right", None),
        ("-3", None),
    ],
)
def test_reading_a_reply_to_the_default_prompt(reply, score):
    configure("judge: {kind: transformers, model: any}")
    config = judge_config(load_config(Path("foe.yaml")), agreement=False)
    assert config.experts["judge"].prompt == PROMPT
    assert config.parsers["judge"].align(Output(text=reply)).value == score


@pytest.mark.usefixtures("collect")
@pytest.mark.parametrize("score", [-2.5, 1e-05, 85])
def test_a_function_may_use_any_scale(score):
    parser = judge_config(load_config(Path("foe.yaml")), agreement=False).parsers["judge"]
    assert parser.align(Output(label=score)).value == score


@pytest.mark.usefixtures("collect")
@pytest.mark.parametrize(
    ("judge", "task", "cause"),
    [
        (JUDGE % "", "regress", "no meaning for the task `regress`"),
        ("judge: {cost: {per_call: 1}}", "generate", "needs a `kind`"),
        ("judge: large", "generate", "judge should hold settings"),
        ("  judge: {}\n" + JUDGE % "", "generate", "no expert may have that name"),
    ],
)
def test_a_judge_that_makes_no_sense(judge, task, cause):
    configure(judge, task)
    with pytest.raises(InputError, match=rf"foe\.yaml:5: .*{cause}"):
        load_config(Path("foe.yaml"))


@pytest.mark.usefixtures("collect")
@pytest.mark.parametrize(
    ("prompt", "highest", "agreeing"),
    [
        ("{input} From 1 to 5?", 1, [3, 4]),
        ("{input}", 9, []),
        ("{input} 1 for yes", 1, [1, 2, 3, 4]),
    ],
)
def test_a_verdict_is_read_on_the_judges_own_scale(prompt, highest, agreeing):
    configure(f"judge: {{kind: transformers, model: any, prompt: '{prompt}'}}")
    judge = load_config(Path("foe.yaml")).judge
    verdicts = [judged(Output(text="a"), value, judge, True, highest) for value in range(5)]
    assert [value for value, output in enumerate(verdicts) if output.agrees] == agreeing
