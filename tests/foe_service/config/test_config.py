import pytest

from experts.core.calls import Call
from foe_service.config.loader import load_config
from foe_service.core.errors import InputError

GOOD = """\
task: classify
labels: [negative, positive]
experts:
  rules:
    kind: python
    call: my_rules:predict
    cost: {per_call: 0.01}
  recorded:
"""


@pytest.fixture
def load(tmp_path):
    def load(text):
        (tmp_path / "foe.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "foe.yaml")

    return load


def test_an_expert_needs_no_settings(load):
    rules, recorded = load(GOOD).experts.values()
    assert (rules.kind, rules.cost.per_call) == ("python", 0.01)
    assert (recorded.kind, recorded.cost.per_call) == (None, 1)


@pytest.mark.parametrize("text", ["\ufeff" + GOOD, GOOD.replace("\n", "\r\n"), "---\n" + GOOD])
def test_as_editors_save_it(load, text):
    assert load(text).experts == load(GOOD).experts


def test_labels_stay_as_typed(load):
    config = load(GOOD.replace("negative, positive", "no, 007, 1.10, null, 12:30"))
    assert config.settings.labels == ("no", "007", "1.10", "null", "12:30")


def test_environment_variables(load, monkeypatch):
    monkeypatch.setenv("PRICE", "1e-3")
    rules = load(GOOD.replace("0.01}", "'${PRICE}'}\n    version: ${NOT_SET:-}")).experts["rules"]
    assert (rules.cost.per_call, rules.version) == (0.001, None)


@pytest.mark.parametrize("sources", ["*base", "[*base, {version: 9}]"])
def test_merge_keys(load, sources):
    extra = f"  a: &base {{version: 1, timeout_s: 2}}\n  b: {{<<: {sources}, timeout_s: 3}}"
    spec = load(GOOD + extra).experts["b"]
    assert (spec.version, spec.timeout_s) == ("1", 3)


@pytest.mark.parametrize(
    ("setting", "changes"),
    [
        ("version: 2", True),
        ("label_map: {a: positive}", True),
        ("batch_size: 2", False),
        ("samples: 3", False),
    ],
)
def test_the_fingerprint_follows_what_changes_answers(load, setting, changes):
    changed = load(GOOD.replace("cost: {per_call: 0.01}", setting))
    assert (
        changed.experts["rules"].fingerprint != load(GOOD).experts["rules"].fingerprint
    ) is changes


@pytest.mark.parametrize(
    ("old", "new", "line", "cause"),
    [
        (GOOD, "", 1, "expected the keys"),
        ("task: classify\n", "", 1, "the key 'task' is missing"),
        ("labels", "lables", 2, "unknown key 'lables'; did you mean 'labels'?"),
        ("[negative, positive]", "negative, positive", 2, "labels: should be a list"),
        ("[negative, positive]", "[positive]", 2, "labels: should have at least 2 items"),
        ("[negative, positive]", "\n- a\n- b\n- a", 5, "'a' is listed twice"),
        ("experts", "expert", 3, "did you mean 'experts'?"),
        ("python", "pyhton", 5, "did you mean 'python'?"),
        ("kind", "knid", 5, "did you mean 'kind'?"),
        ("    kind: python\n", "", 5, "`call` needs `kind: python`"),
        ("    call", "\tcall", 6, "not valid YAML"),
        ("my_rules:predict", "${NOT_SET}", 6, "NOT_SET is not set"),
        ("per_call", "percall", 7, "did you mean 'per_call'?"),
        ("{per_call: 0.01}", "0.01", 7, "should be of the form {per_call: 1}"),
        ("0.01", "-1", 7, "greater than or equal to 0"),
        ("0.01", "NaN", 7, "finite number"),
        ("cost: {per_call: 0.01}", "label_map: {A: positve}", 7, "did you mean 'positive'?"),
        ("  recorded", "  rules", 8, "'rules' appears twice"),
        ("  recorded", "    recorded", 8, "unknown key 'recorded'"),
    ],
)
def test_a_mistake_is_named_with_its_line(load, old, new, line, cause):
    with pytest.raises(InputError, match=rf"foe\.yaml:{line}: ") as caught:
        load(GOOD.replace(old, new))
    assert cause in str(caught.value)


CHAT = "kind: openai, url: 'http://127.0.0.1:1', model: m"
LOCAL = "kind: transformers, model: m"
BY_TOKEN = "cost: {per_million_output_tokens: 2}"


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("a: {samples: 0}", "greater than or equal to 1"),
        ("a: {samples: 33}", "less than or equal to 32"),
        ("a: {samples: 1.5}", "integer"),
        ("a: {sample: 2}", "did you mean 'samples'?"),
        (
            f"a: {{{CHAT}, temperature: 0, samples: 2}}",
            "the same answer again; set `temperature` above 0",
        ),
        (f"a: {{{LOCAL}, samples: 2}}", "the same answer again; set `temperature` above 0"),
        ("a: {kind: tei, url: 'http://127.0.0.1:1', samples: 2}", "again; leave it out"),
        (f"a: {{{LOCAL}, temperature: 3}}", "less than or equal to 2"),
        ("a: {temperature: 1}", "`temperature` needs `kind: anthropic or openai or transformers`"),
        ("a: {cut_off: 4000}", "boolean"),
        ("a: {kind: python, call: 'm:f', cut_off: true}", "which the kind `python` lacks"),
        ("'a#2':\n  a: {samples: 2}", "'a#2' is the name of a sample of 'a'"),
    ],
)
def test_samples_and_caps_that_cannot_work_are_refused(load, entry, cause):
    with pytest.raises(InputError, match=r"foe\.yaml:9: ") as caught:
        load(f"{GOOD}  {entry}\n")
    assert cause in str(caught.value)


def test_the_judge_takes_no_samples(load):
    with pytest.raises(InputError, match=r"yaml:3: `samples` has no meaning for the judge"):
        load("task: generate\nexperts: {a: }\njudge: {kind: python, call: 'm:f', samples: 2}")


@pytest.mark.parametrize("how", ["temperature: 0.7", "sampling: false"])
def test_samples_are_named_in_order(load, how):
    config = load(f"{GOOD}  a: {{{CHAT}, {how}, samples: 3}}\n  'a#4':\n")
    assert list(config.calls) == ["rules", "recorded", "a", "a#2", "a#3", "a#4"]
    assert [config.calls[name] for name in ("a#3", "a#4")] == [Call("a", 3), Call("a#4")]


@pytest.mark.parametrize(
    ("settings", "may"),
    [
        (f"{CHAT}, {BY_TOKEN}", True),
        (f"{LOCAL}, {BY_TOKEN}", True),
        (BY_TOKEN, True),
        (f"{CHAT}, {BY_TOKEN}, cut_off: false", False),
        (CHAT, False),
        (f"{CHAT}, cut_off: true", True),
        (f"kind: python, call: 'm:f', {BY_TOKEN}", False),
    ],
)
def test_a_cap_may_be_lowered_where_that_can_save(load, settings, may):
    assert (
        load(f"task: generate\nexperts:\n  a: {{{settings}}}\n").experts["a"].may_be_cut_off is may
    )


def test_another_encoding_is_refused(load):
    with pytest.raises(InputError, match="UTF-8"):
        load(GOOD.replace("negative", "négatif").encode("cp1252"))


def test_extra_body_keeps_the_types_that_json_would_give_it(tmp_path):
    body = "{a: false, b: 'false', c: [1, -0.5, null, off], d: '', e: {f: 007, g: null}}"
    expert = f"{{kind: openai, url: 'http://127.0.0.1:1/v1', model: m, extra_body: {body}}}"
    (path := tmp_path / "foe.yaml").write_text(f"task: generate\nexperts: {{a: {expert}}}")
    assert load_config(path).experts["a"].extra_body == {
        "a": False,
        "b": "false",
        "c": [1, -0.5, None, "off"],
        "d": "",
        "e": {"f": "007", "g": None},
    }
