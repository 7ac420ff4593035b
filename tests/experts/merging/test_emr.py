"""Packs of tiny models, compared with models that the published formulas build whole."""

import asyncio
import copy
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from experts.local import emr
from experts.local.emr import factors_for, rebuild
from experts.local.loading import load_model
from experts.local.merge_files import weight_files
from experts.merging.emr import Election, pack_bits
from foe_service.cli.main import main
from foe_service.config.loader import load_config
from foe_service.core.errors import InputError
from foe_service.pool.pool import start_pool
from tests.support.servers import PATIENCE_S, Server, eventually

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
TEXTS = ["good film", "bad", "film bad bad good", ""]
TINY = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}
TINY |= {"intermediate_size": 20, "initializer_range": 0.5}
TEXT = TINY | {"vocab_size": len(WORDS), "max_position_embeddings": 16, "pad_token_id": 0}
LABELS = {"films": ["bad", "good"], "poems": ["good", "plain", "bad"], "tweets": ["bad", "good"]}
CLASSIFIER = transformers.AutoModelForSequenceClassification
CPU = torch.device("cpu")


def tokenizer(words=WORDS):
    return transformers.BertTokenizer(vocab={word: i for i, word in enumerate(words)})


def tuned(model):
    model = copy.deepcopy(model).requires_grad_(False).eval()
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    return model


def materialised(folder, models):
    """Elect, mask and rescale on the saved tensors, which leaves each model its own head."""
    base, *files = (load_file(folder / name / "model.safetensors") for name in ["base", *models])
    base = {key if key in files[0] else f"bert.{key}": tensor for key, tensor in base.items()}
    body = [key for key in base if not key.startswith(("classifier", "lm_head"))]
    deltas = {key: torch.stack([file[key] - base[key] for file in files]) for key in body}
    masked, built = {}, {}
    for key, delta in deltas.items():
        sign = torch.where(delta.mean(0) > 0, 1, -1)
        masked[key] = (sign * delta > 0) * sign * (sign * delta).clamp(min=0).amax(0)
    for k, (name, model) in enumerate(models.items()):
        wanted, kept = (sum(t[k].abs().mean() for t in each.values()) for each in (deltas, masked))
        tensors = files[k] | {key: base[key] + wanted / kept * masked[key][k] for key in body}
        built[name] = type(model).from_pretrained(None, config=model.config, state_dict=tensors)
    return built


def write_recipe(folder, names):
    recipe = {"merge_method": "emr", "base_model": "base", "models": [{"model": n} for n in names]}
    (folder / "recipe.yaml").write_text(json.dumps(recipe))
    return ["merge", str(folder / "recipe.yaml"), "-o", str(folder / "pack")]


def pack(folder, base, models):
    for name, model in {"base": base, **models}.items():
        model.save_pretrained(folder / name)
    assert main(write_recipe(folder, models)) == 0


def write_config(folder, experts, **more):
    specs = {n: {"kind": "transformers", "model": str(path), **more} for n, path in experts.items()}
    config = {"task": "classify", "labels": ["bad", "plain", "good"], "experts": specs}
    (folder / "foe.yaml").write_text(json.dumps(config))
    return folder / "foe.yaml"


@pytest.fixture(scope="module")
def berts(tmp_path_factory):
    """Their folder, and the model that each expert should be. The base is a bare encoder."""
    folder = tmp_path_factory.mktemp("emr")
    torch.manual_seed(0)
    base, models = transformers.BertModel(transformers.BertConfig(**TEXT)), {}
    for name, labels in LABELS.items():
        config = transformers.BertConfig(**TEXT, id2label=dict(enumerate(labels)))
        models[name] = transformers.BertForSequenceClassification(config).eval()
        models[name].bert = tuned(base)
        tokenizer().save_pretrained(folder / name)
    pack(folder, base, models)
    return folder, materialised(folder, models)


def expected(model, text):
    probs = model(**tokenizer()(text, return_tensors="pt")).logits.softmax(-1)[0].tolist()
    return pytest.approx(dict(zip(model.config.id2label.values(), probs, strict=True)), abs=1e-4)


def test_a_case_worked_by_hand():
    election = Election(3)
    unified, masks = election.elect(torch.tensor([[4.0, -2, 1, 0], [2, 3, -1, 0], [-1, 1, 0, 2]]))
    assert unified.tolist() == [4, 3, -1, 2]
    assert [f"{int(mask):08b}" for mask in masks] == ["10000000", "11100000", "01010000"]
    assert election.scales == pytest.approx([1.75, 0.75, 0.8])


def test_a_model_that_keeps_nothing_has_no_scale():
    election = Election(3)
    election.elect(torch.tensor([[2.0, 2], [-1, -1], [0, 0]]))
    assert election.scales == [1, 0, 0]


@settings(max_examples=25)
@given(st.lists(st.integers(1, 19), min_size=1, max_size=3), st.floats(0, 4))
def test_any_shape_is_rebuilt_from_its_bits(shape, scale):
    torch.manual_seed(0)
    base, unified, mask = torch.randn(shape), torch.randn(shape), torch.rand(shape) < 0.5
    rebuilt = rebuild(base, unified, pack_bits(mask), factors_for(scale))
    torch.testing.assert_close(rebuilt, base + scale * mask * unified)


def test_a_pack_of_one_is_the_fine_tune(berts, tmp_path):
    for name in ("base", "poems"):
        (tmp_path / name).symlink_to(berts[0] / name)
    assert main(write_recipe(tmp_path, ["poems"])) == 0
    model = load_model(CLASSIFIER, str(tmp_path / "pack/poems"), CPU, "float32")
    tensors = tokenizer()(TEXTS, padding=True, return_tensors="pt")
    original = CLASSIFIER.from_pretrained(tmp_path / "poems")
    torch.testing.assert_close(model(**tensors).logits, original(**tensors).logits)


def test_a_pool_serves_each_expert_with_its_own_labels(berts, tmp_path):
    folder, models = berts
    config = load_config(write_config(tmp_path, {name: folder / "pack" / name for name in models}))
    for name, expert in start_pool(config, list(models)).items():
        outputs = asyncio.run(expert.ask(TEXTS))
        assert [output.probs for output in outputs] == [expected(models[name], t) for t in TEXTS]


@pytest.mark.slow
def test_a_worker_answers_concurrent_requests_to_different_experts(berts, tmp_path):
    folder, models = berts
    config = write_config(tmp_path, {name: folder / "pack" / name for name in models})
    calls = [(name, text) for text in TEXTS for name in models] * 20
    with (
        Server("worker", "-c", config) as server,
        httpx.Client(base_url=server.url, timeout=PATIENCE_S, trust_env=False) as http,
        ThreadPoolExecutor(12) as callers,
    ):
        eventually(lambda: http.get("/readyz").is_success)
        bodies = ({"expert": name, "inputs": [text]} for name, text in calls)
        replies = list(callers.map(lambda body: http.post("/v1/ask", json=body).json(), bodies))
    said = [reply["results"][0]["output"]["probs"] for reply in replies]
    assert said == [expected(models[name], text) for name, text in calls]


def test_experts_share_their_weights_and_run_side_by_side(berts):
    """Without the turns that models take on a CPU, which would hide a race."""
    folder, models = berts
    hosted = {
        name: emr.load_packed(CLASSIFIER, folder / "pack" / name, CPU, torch.float32)[0]
        for name in models
    }
    bodies = [{tensor.data_ptr() for tensor in it.bert.parameters()} for it in hosted.values()]
    assert bodies[0] == bodies[1] == bodies[2]
    tensors, names = tokenizer()(TEXTS, padding=True, return_tensors="pt"), list(models) * 15
    with ThreadPoolExecutor(6) as threads:
        logits = list(threads.map(lambda name: hosted[name](**tensors).logits, names))
    right = {name: model(**tensors).logits for name, model in models.items()}
    torch.testing.assert_close(logits, [right[name] for name in names], atol=1e-4, rtol=0)


def test_only_the_rows_looked_up_are_rebuilt(berts):
    folder, models = berts
    model = load_model(CLASSIFIER, str(folder / "pack/films"), CPU, "bfloat16")
    table, ids = model.get_input_embeddings(), torch.tensor([[5, 7, 5]])
    table.parametrizations.weight[0].register_forward_hook(lambda *_: pytest.fail("the whole"))
    rows = models["films"].get_input_embeddings()(ids).bfloat16()
    torch.testing.assert_close(table(ids), rows, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        # Renamed on loading; tied, with an embedding of its own kind; fused on loading.
        ("ViTForImageClassification", TINY | {"image_size": 8, "patch_size": 4}),
        ("GemmaForCausalLM", TEXT | {"num_key_value_heads": 1, "head_dim": 6}),
        ("MixtralForCausalLM", TEXT | {"num_key_value_heads": 1, "num_local_experts": 2}),
    ],
)
def test_other_architectures(tmp_path, kind, sizes):
    torch.manual_seed(0)
    base = getattr(transformers, kind)(getattr(transformers, kind).config_class(**sizes))
    models = {"a": tuned(base), "b": tuned(base), "c": tuned(base)}
    loader, inputs = transformers.AutoModelForImageClassification, torch.randn(2, 3, 8, 8)
    if base.can_generate():
        loader, inputs = transformers.AutoModelForCausalLM, torch.tensor([[5, 6, 7]])
        models["b"].generation_config.eos_token_id = 4
    pack(tmp_path, base, models)
    hosted = load_model(loader, str(tmp_path / "pack/b"), CPU, "float32")
    right = materialised(tmp_path, models)["b"]
    torch.testing.assert_close(hosted(inputs).logits, right(inputs).logits, atol=1e-4, rtol=0)
    if base.can_generate():
        assert hosted.generation_config.eos_token_id == 4
        right.generation_config.eos_token_id = 4
        written = [it.generate(inputs, max_new_tokens=3).tolist() for it in (hosted, right)]
        assert written[0] == written[1]


def test_plain_transformers_refuses_a_pack(berts):
    with pytest.raises(OSError, match=r"model\.safetensors"):
        CLASSIFIER.from_pretrained(berts[0] / "pack/films")


@pytest.mark.parametrize(
    ("model", "precision", "cause"),
    [
        ("pack/films", "int8", "would copy the weights"),
        ("moved", "float32", "keep it in the folder that `foe merge` wrote"),
        ("pack/poems", "float32", "emr.json is damaged"),
        ("pack", "float32", "is a pack; name one of its experts: films, poems, tweets"),
    ],
)
def test_what_cannot_be_served_is_refused(berts, tmp_path, model, precision, cause):
    shutil.copytree(berts[0] / "pack", tmp_path / "pack")
    shutil.copytree(tmp_path / "pack/films", tmp_path / "moved")
    (tmp_path / "pack/poems/emr.json").write_text('{"format": 2}')
    config = load_config(write_config(tmp_path, {"it": f"./{model}"}, precision=precision))
    with pytest.raises(InputError, match=cause):
        start_pool(config, ["it"])


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ("new/films", "would both become the expert films"),
        ("odd", "needs one vocabulary"),
        ("bare", "bare is no classifier"),
    ],
)
def test_what_cannot_be_packed_is_refused(foe, berts, tmp_path, other, cause):
    for name in ("base", "films"):
        (tmp_path / name).symlink_to(berts[0] / name)
    shutil.copytree(berts[0] / ("base" if other == "bare" else "tweets"), tmp_path / other)
    tokenizer([*WORDS[:-1], "odd"]).save_pretrained(tmp_path / other)
    ran = foe(*write_recipe(tmp_path, ["films", other]))
    assert ran.status == 2
    assert cause in ran.stderr
    assert not (tmp_path / "pack").exists()


def test_weight_files(berts, tmp_path, monkeypatch):
    def files(model):
        return weight_files(model, berts[0])

    assert files("./films") == {berts[0] / "films/model.safetensors"}
    films, poems = files("./pack/films"), files("pack/poems")
    assert {path.name.split("-")[0] for path in films & poems} == {"base", "unified"}
    assert {path.name for path in films - poems} == {"masks.safetensors", "own.safetensors"}

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    assert files("someone/films") == files("./missing") == set()
    shutil.copytree(
        berts[0] / "films", cached := tmp_path / "models--someone--films/snapshots/main"
    )
    assert files("someone/films") == {cached / "model.safetensors"}


def test_weight_files_need_no_torch(berts):
    code = (
        "import sys, pathlib; from experts.local.merge_files import weight_files;"
        "files = weight_files('pack/films', pathlib.Path());"
        "print(len(files), 'torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=berts[0]).split() == [
        b"4",
        b"False",
    ]
