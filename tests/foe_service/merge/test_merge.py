"""`foe merge`: its recipes, its examples, and the folder that it writes."""

import json
import resource
import weakref
from dataclasses import replace

import pytest

from experts.local.merge_files import merge_seconds
from experts.merging import checkpoint
from experts.merging.methods import METHODS
from experts.merging.recipe import Example
from experts.merging.writing import atomic_folder
from foe_service.merge.recipe import read_recipe
from tests.support.manual import blocks
from tests.support.tiny_models import Workdir, bert, llama

MODELS = "models: [{model: a}, {model: b}]\n"
LINEAR = f"merge_method: linear\n{MODELS}"
TIES = f"merge_method: ties\nbase_model: c\n{MODELS}"
SLICES = "merge_method: linear\nslices:\n"
SOURCE = "{model: a, layer_range: [0, 2]}"


@pytest.fixture
def workdir(tmp_path, foe):
    return Workdir(tmp_path, foe)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("", ":1: expected the keys `merge_method`"),
        (MODELS, "the key 'merge_method' is missing"),
        (f"{MODELS}merge_method: della", ":2: unknown merge_method 'della'"),
        (f"{MODELS}merge_method: ties", ":2: ties needs a `base_model`"),
        ("merge_method: linear", "either `models` or `slices`"),
        (f"{LINEAR}slices: [sources: [{SOURCE}]]", ":3: a recipe needs either"),
        (f"{LINEAR}modules: {{}}", ":3: unknown key 'modules'"),
        (f"{LINEAR}tokenizer:\n  tokens: {{}}", ":4: tokenizer: unknown key 'tokens'"),
        (f"{LINEAR}tokenizer_source: z", ":3: the tokenizer's source should be"),
        (f"{LINEAR}tokenizer_source: a\ntokenizer: {{}}", "not both"),
        (f"{LINEAR}chat_template: chatml", ":3: `chat_template` should be `auto` or"),
        (f"{LINEAR}dtype: int8", ":3: dtype: should be 'float32'"),
        (f"{LINEAR}examples: rows.csv", ":3: linear does not use `examples`"),
        (f"{LINEAR}parameters:\n  density: 1", ":4: linear has no parameter 'density'"),
        (f"{LINEAR}base_model: c\nparameters: {{weight: 1}}", ":3: mergekit would average"),
        (f"{TIES}parameters: {{lamda: 1}}", "did you mean 'lambda'?"),
        (f"{TIES}parameters: {{density: 20}}", ":4: parameters.density: should be less than"),
        (f"{TIES}parameters: {{weight: nan}}", "parameters.weight: should be a finite number"),
        (f"{TIES}parameters: {{weight: []}}", "parameters.weight: should be a valid number"),
        (f"{TIES}parameters: {{normalize: [1, 0]}}", "normalize: should be one value"),
        (f"{TIES}parameters:\n  weight:\n  - filtre: mlp", ":6: parameters.weight.0: unknown key"),
        (
            f"{TIES}parameters: {{weight: [filter: mlp]}}",
            "weight.0.value: should be a valid number",
        ),
        ("merge_method: slerp\nmodels:\n- model: a\n  parameters: {t: 1}", ":4: `t` holds for all"),
        (f"merge_method: slerp\nbase_model: c\n{MODELS}", ":3: slerp takes 2 models"),
        (f"merge_method: passthrough\n{MODELS}", "takes one model at a time"),
        ("merge_method: ties\nbase_model: ./a\nmodels: [model: a]", "a model beside the base"),
        (f"{SLICES}- sources: [{{model: a, layer_range: [2, 2]}}]", ":3: `layer_range` is"),
        (f"{SLICES}- sources: [{SOURCE}, {SOURCE.replace('2', '3')}]", "same number of layers"),
        (f"{SLICES}- sources: [{SOURCE}, {SOURCE}]\n- sources: [{SOURCE}]", "of `sources`"),
    ],
)
def test_a_bad_recipe_is_refused_with_its_line(tmp_path, foe, recipe, message):
    (path := tmp_path / "recipe.yaml").write_text(recipe)
    ran = foe("merge", path, "-o", tmp_path / "out")
    assert ran.status == 2
    assert ran.stderr.startswith(f"foe: {path}:")
    assert message in ran.stderr


def test_the_manuals_recipes_are_valid(tmp_path):
    shown = blocks("docs/guides/merging.md", "yaml") + blocks("docs/reference/recipes.md", "yaml")
    recipes = [block for block in shown if block.startswith("merge_method:")]
    assert len(recipes) > 2
    for recipe in recipes:
        (tmp_path / "recipe.yaml").write_text(recipe)
        assert read_recipe(tmp_path / "recipe.yaml").recipe.models


def add_method(monkeypatch, before, **needs):
    """`linear` under the name `own`, with a step before it."""
    linear = METHODS["linear"]

    def run(job):
        before(job)
        return linear.run(job)

    monkeypatch.setitem(METHODS, "own", replace(linear, run=run, **needs))


def test_examples_reach_a_method_as_plain_values(workdir, monkeypatch):
    jobs = []
    add_method(monkeypatch, jobs.append, examples="labelled")
    workdir.save(a=bert(), b=bert())
    files = {"all.csv": "fine,Positive", "b.csv": "dull,negative", "odd.csv": "x,mixed"}
    for name, row in (files | {"bare.csv": "x,neutral\ny,", "empty.csv": ""}).items():
        (workdir.folder / name).write_text(f"text,mood\n{row}")
    flags = ["--input-column", "text", "--target-column", "mood", "--examples"]
    models = [{"model": "a"}, {"model": "b", "examples": "b.csv"}]
    workdir.merge("own", models=models, flags=[*flags, workdir.folder / "all.csv"])
    assert jobs[0].examples == [[Example("fine", "positive")], [Example("dull", "negative")]]
    assert "own needs labelled examples" in workdir.refusal("own", models=models)
    for name, message in {
        "odd.csv": "odd.csv:2: target: the label 'mixed'",
        "bare.csv": "bare.csv:3: this row has no `target`",
        "empty.csv": "empty.csv: there are no examples",
    }.items():
        assert message in workdir.refusal("own", "a", "b", examples=name, flags=flags[:-1])


def test_the_note_says_how_and_names_no_path(workdir):
    workdir.save(a=llama(), b=llama())
    workdir.merge("ties", str(workdir.folder / "a"), base_model=str(workdir.folder / "b"))
    note = json.loads((workdir.out / "merge.json").read_text())
    assert (note["merge_method"], note["models"], note["base_model"]) == ("ties", ["a"], "b")
    assert merge_seconds([workdir.out / "model.safetensors"]) == note["seconds"]
    assert not any(bytes(workdir.folder) in file.read_bytes() for file in workdir.out.iterdir())


def test_only_an_older_merge_is_ever_replaced(workdir):
    workdir.save(a=llama(), b=llama())
    workdir.out.mkdir()
    assert not workdir.merge("linear", "a")["lm_head.weight"].equal(
        workdir.merge("linear", "b")["lm_head.weight"]
    )
    assert "holds an input of this merge" in workdir.refusal("linear", "a", "out")
    (workdir.out / "README.md").write_text("mine")
    assert "holds README.md, which no merge wrote" in workdir.refusal("linear", "a")
    workdir.out = workdir.folder / "a"
    assert "which no merge wrote" in workdir.refusal("linear", "a", "b")
    workdir.out = workdir.folder / "a/config.json"
    assert "is a file" in workdir.refusal("linear", "b")


def test_the_working_directory_is_not_swapped_from_under_the_shell(workdir, monkeypatch):
    workdir.out.mkdir()
    monkeypatch.chdir(workdir.out)
    assert "name a folder inside it" in workdir.refusal("linear", "a")


def test_a_file_that_comes_during_the_merge_is_kept(workdir, monkeypatch):
    add_method(monkeypatch, lambda job: (workdir.out / "mine.txt").touch())
    workdir.save(a=llama())
    workdir.out.mkdir()
    assert "holds mine.txt" in workdir.run("own", "a").stderr
    assert [file.name for file in workdir.out.iterdir()] == ["mine.txt"]


def test_ctrl_c_leaves_the_older_merge(workdir, monkeypatch):
    workdir.save(a=llama(), b=llama())
    workdir.merge("linear", "a")
    before, read = workdir.files(), checkpoint._read

    def interrupted(path, key):
        if "mlp" in key:
            raise KeyboardInterrupt
        return read(path, key)

    monkeypatch.setattr(checkpoint, "_read", interrupted)
    assert workdir.run("linear", "a", "b").status == 130
    assert workdir.files() == before


def test_a_write_that_fails_leaves_nothing(workdir):
    workdir.save(a=llama(vocab_size=10_000))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        message = workdir.refusal("linear", "a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write: File too large" in message


def test_a_running_merge_is_left_alone_and_a_killed_one_cleared(workdir):
    workdir.save(a=llama())
    with atomic_folder(workdir.out):
        assert "another merge is writing" in workdir.refusal("linear", "a")
    (left := workdir.folder / ".out.partial/draft").mkdir(parents=True)
    (left / "stale.bin").touch()
    workdir.merge("linear", "a")
    assert not left.parent.exists()
    assert not (workdir.out / "stale.bin").exists()


@pytest.mark.parametrize("method", ["linear", "task_arithmetic", "ties", "dare_ties", "expo"])
def test_at_most_two_tensors_that_were_read_are_alive_at_once(workdir, monkeypatch, method):
    workdir.save(a=llama(), base=llama())
    read, seen, alive = checkpoint._read, [], []

    def counted(path, key):
        seen.append(weakref.ref(tensor := read(path, key)))
        alive.append(sum(each() is not None for each in seen))
        return tensor

    monkeypatch.setattr(checkpoint, "_read", counted)
    workdir.merge(method, *"a" * 6, base_model="base")
    assert max(alive) <= 2
