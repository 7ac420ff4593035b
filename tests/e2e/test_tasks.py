"""`choose`, `regress` and `generate`, each from records to predictions."""

import json
import random

import numpy as np
import pytest

from experts.core.errors import SetupError
from experts.core.parsing.answers import canonical
from experts.core.types import Output
from foe_service.config.settings import Settings
from tests.support import crowd

pytestmark = pytest.mark.slow

SKILLS = {"small": 0.55, "twin": 0.55, "third": 0.55, "large": 0.85}
PRICED = {name: {"cost": {"per_call": 10 if name == "large" else 1}} for name in SKILLS}


@pytest.fixture
def run(foe, tmp_path):
    """Train on the rows that `make` gives, and return a way to run commands on 300 more."""

    def train(config, make, rows=300, *flags):
        rng, path = random.Random(0), tmp_path / "foe.yaml"
        path.write_text(json.dumps(config))
        made = [{"id": number} | make(rng) for number in range(rows + 300)]
        known = crowd.write_lines(tmp_path / "train.jsonl", made[:rows])
        trained = foe("train", known, "-c", path, "-o", tmp_path / "bundle", *flags)
        assert trained.status == 0, trained.stderr

        def command(name, *flags, rows=made[rows:]):
            unseen = crowd.write_lines(tmp_path / "test.jsonl", rows)
            ran = foe(name, tmp_path / "bundle", unseen, "-c", path, *flags)
            return [json.loads(line) for line in ran.stdout.splitlines()] or ran.stderr

        return command, made[rows:]

    return train


def test_choose_trusts_agreement_and_never_gives_a_letter_that_nobody_gave(run):
    def make(rng):
        options = "ABCDEFGH"[: rng.randint(3, 8)]
        target = rng.choice(options)
        said = {n: target if rng.random() < s else rng.choice(options) for n, s in SKILLS.items()}
        outputs = {name: {"text": f"The answer is ({letter})."} for name, letter in said.items()}
        if rng.random() < 0.1:
            outputs["small"] = {"text": "I cannot tell."}
        return {"target": target, "outputs": outputs}

    config = {"task": "choose", "answer_pattern": r"answer is \((\w)\)", "experts": PRICED}
    command, rows = run(config, make)
    for prediction, row in zip(command("predict", "--all"), rows, strict=True):
        assert f"({prediction['output']})" in str(row["outputs"])
        assert prediction["failed"] == ["small"] * ("cannot" in row["outputs"]["small"]["text"])
        assert prediction["cost"] == 13
    (evaluation,) = command("eval", "--json", "--budget", 6)
    assert evaluation["policy"]["quality"] > evaluation["experts"]["large"]["quality"] - 0.02


def test_short_answers_are_fused_and_the_whole_text_is_returned(run):
    def make(rng):
        target = rng.randint(1000, 9999)
        said = {n: target if rng.random() < s else rng.randint(0, 999) for n, s in SKILLS.items()}
        forms = {"small": "{}", "twin": "${:,}", "third": "{}.0", "large": "{}."}
        texts = {n: f"{n} thinks.\nFinal answer: {forms[n].format(a)}" for n, a in said.items()}
        return {"target": target, "outputs": {name: {"text": t} for name, t in texts.items()}}

    config = {"task": "generate", "answer_pattern": "Final answer: (.+)$", "experts": PRICED}
    command, rows = run(config, make)
    predictions = command("predict", "--budget", 7)
    for prediction, row in zip(predictions, rows, strict=True):
        assert prediction["chosen"] in prediction["queried"]
        assert prediction["output"] == row["outputs"][prediction["chosen"]]["text"]
    (evaluation,) = command("eval", "--json", "--budget", 7)
    assert evaluation["metric"] == "exact_match"
    assert evaluation["policy"]["quality"] > evaluation["experts"]["large"]["quality"]

    # Neither a text that was never asked for, nor a score or a target, changes a decision.
    for prediction, row in zip(predictions, rows, strict=True):
        asked = [row["outputs"][name] | {"score": 9} for name in prediction["queried"]]
        row["outputs"] = dict.fromkeys(SKILLS, asked[0]) | dict(
            zip(prediction["queried"], asked, strict=True)
        )
        row["target"] = "0"
    assert command("predict", "--budget", 7, rows=rows) == predictions


def by_domain(rng, embed):
    domain = rng.choice(["law", "birds"])
    words = {"law": "court tax ruling appeal", "birds": "gull nest wing tern"}[domain].split()
    outputs = {name: {"text": f"A summary by {name}."} for name in ("law", "birds")}
    for name, output in outputs.items() if embed else ():
        output["embedding"] = [rng.gauss(3 * (i < 4 and name == domain), 1) for i in range(20)]
    row = {"domain": domain, "target": f"A summary by {domain}.", "outputs": outputs}
    return row | {"input": " ".join(rng.choices(words, k=5))}


@pytest.mark.parametrize("fuser", ["mlp", "agreement"])
def test_hidden_states_and_domain_labels_alone_tell_whom_to_trust(run, fuser):
    config = {"task": "generate", "read_input": False, "experts": {"law": None, "birds": None}}
    config["metric"] = "domain"
    command, rows = run(config, lambda rng: by_domain(rng, embed=True), 200, "--fuser", fuser)
    chosen = [prediction["chosen"] for prediction in command("predict", "--all")]
    assert np.mean([name == row["domain"] for name, row in zip(chosen, rows, strict=True)]) > 0.97


@pytest.mark.parametrize(
    ("metric", "embed"), [("rouge2", True), ("chrf", False), ("mine:same", False)]
)
def test_one_call_routes_by_the_input_even_where_outputs_tell_all(run, tmp_path, metric, embed):
    (tmp_path / "mine.py").write_text("def same(text, record): return text == record['target']")
    config = {"task": "generate", "metric": metric, "experts": {"law": None, "birds": None}}
    command, rows = run(config, lambda rng: by_domain(rng, embed), 200)
    predictions = command("predict", "--budget", 1)
    assert [p["queried"] for p in predictions] == [[row["domain"]] for row in rows]


def test_regress_fuses_scales_and_its_interval_covers(run):
    def make(rng):
        target = rng.gauss(50, 10)
        scales = {"small": 0.01, "twin": -3, "third": 1000, "large": 1}
        noise = {name: rng.gauss(0, 3 if name == "large" else 10) for name in scales}
        said = {name: {"value": scale * (target + noise[name])} for name, scale in scales.items()}
        return {"target": target, "outputs": said}

    command, rows = run({"task": "regress", "experts": PRICED}, make, 2000, "--fuser", "linear")
    (cheap,) = command("eval", "--json", "--max-cost", 3)
    # The best that three such experts allow is 5, and all four 2.6.
    assert cheap["policy"]["rmse"] < 6
    assert cheap["all"]["rmse"] < 3.1
    assert min(cheap["all"]["pearson"], cheap["all"]["spearman"]) > 0.93
    widths = []
    for policy in (["--max-cost", 1], ["--all"]):
        low, high = np.array([p["interval"] for p in command("predict", *policy)]).T
        targets = [row["target"] for row in rows]
        # 300 rows measure it with a standard error of 0.017.
        assert np.mean((low <= targets) & (targets <= high)) == pytest.approx(0.9, abs=0.08)
        widths.append(np.mean(high - low))
    assert widths[0] > 1.5 * widths[1]
    assert "needs `loss_range`" in command("predict", "--tolerance", 1)


@pytest.mark.parametrize(
    ("settings", "row", "message"),
    [
        ({"task": "regress"}, {"target": "high", "outputs": {}}, "`target` should be a number"),
        ({"task": "regress"}, {"target": "nan", "outputs": {}}, "`target` should be a number"),
        ({"task": "generate"}, {"outputs": {"a": {"value": 1}}}, "an output needs `text`"),
        ({"task": "generate"}, {"outputs": {"a": {"text": "x"}}}, "nothing to learn from"),
        ({"task": "generate", "metric": "chrf"}, {"outputs": {"a": {"text": "x"}}}, "no `target`"),
        ({"task": "generate", "metric": "rogue2"}, {}, "did you mean 'rouge2'"),
        ({"task": "generate", "answer_pattern": "is .+"}, {}, "needs a group"),
        ({"task": "regress", "labels": ["a", "b"]}, {}, "`labels` has no meaning"),
    ],
)
def test_what_does_not_fit_the_task_is_refused(foe, tmp_path, settings, row, message):
    (tmp_path / "foe.yaml").write_text(json.dumps(settings | {"experts": {"a": None}}))
    records = crowd.write_lines(tmp_path / "records.jsonl", [row])
    ran = foe("train", records, "-c", tmp_path / "foe.yaml", "-o", tmp_path / "bundle")
    assert ran.status == 2
    assert ":1: " in ran.stderr
    assert message in ran.stderr


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("$1,250.00", "1250", True),
        ("**Paris.**", "paris", True),
        (".5", "0.50", True),
        ("-0", "0", True),
        ("1,25", "125", False),
        ("1.5", "15", False),
        ("-3", "3", False),
        ("100", "1", False),
    ],
)
def test_short_answers_are_compared_by_meaning(one, other, same):
    assert (canonical(one) == canonical(other)) == same


def test_a_text_is_read_as_its_task_needs():
    def read(text, **settings):
        return Settings(**settings).parser({}).align(Output(text=text))

    assert read(" **Yes.**", task="classify", labels=["yes", "no"]).label == "yes"
    assert not read("Perhaps", task="classify", labels=["yes", "no"]).usable
    assert read("Rating: 0", task="regress", answer_pattern=r"Rating: (\S+)").value == 0
    assert not read("Quite good", task="regress").usable
    assert read("is 3? No, is 4", task="generate", answer_pattern=r"is (\d)").label == "4"
    assert not read(" \n", task="generate").usable
    with pytest.raises(SetupError, match="'high' is not a number"):
        Settings(task="regress").parser({}).align(Output(label="high"))


@pytest.mark.parametrize(
    ("said", "again"),
    [({"label": "B"}, "B"), ({"text": "(A) is tempting, but the answer is B"}, "B")],
)
def test_records_keep_what_was_said_so_that_another_pattern_reads_it_afresh(said, again):
    first = Settings(task="choose", answer_pattern=r"\((\w)\)").parser({})
    second = Settings(task="choose", answer_pattern=r"answer is (\w)").parser({})
    stored = first.align(Output(**said)).to_json()
    assert stored == said
    assert second.align(Output(**stored)).label == again
