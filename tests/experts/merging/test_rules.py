"""What holds for every merge: precision, ties, buffers, heads, vocabularies, adapters, names."""

import json
import os

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import save_file

from experts.local.classifiers.classifier import load_classifier
from experts.merging.recipe import Piece, Recipe
from experts.merging.run import open_sources
from foe_service.merge.recipe import read_recipe
from tests.support.tiny_models import (
    LABELS,
    SMALL,
    TOKENS,
    Workdir,
    assert_same,
    bert,
    llama,
    tokenizer,
    tuned,
)

T5 = {"vocab_size": 8, "d_model": 4, "d_kv": 2, "d_ff": 4, "num_layers": 1, "num_heads": 2}
NORM, HEAD, EMBEDDINGS = "model.norm.weight", "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture
def workdir(tmp_path, foe):
    return Workdir(tmp_path, foe)


def filled(model, value, dtype):
    model.model.norm.weight.data.fill_(value)
    return model.to(dtype)


def test_half_precision_is_merged_in_float32_and_an_overflow_is_refused(workdir):
    workdir.save(a=filled(llama(), 60_000, torch.half), b=filled(llama(), 60_000, torch.half))
    for method in ("linear", "slerp"):
        assert_same(
            workdir.merge(method, "a", "b")[NORM], torch.full([4], 60_000, dtype=torch.half)
        )
    summed = {"parameters": {"normalize": False}}
    assert f"{NORM} is too large for torch.float16" in workdir.refusal("linear", "a", "b", **summed)
    assert workdir.merge("linear", "a", "b", out_dtype="float32", **summed)[NORM][0] == 120_000


@pytest.mark.parametrize(
    ("keys", "dtype"),
    [
        ({}, "float32"),
        ({"dtype": "bfloat16"}, "bfloat16"),
        ({"dtype": "float32", "out_dtype": "float16"}, "float16"),
    ],
)
def test_mixed_half_precisions_and_the_requested_dtype(workdir, keys, dtype):
    workdir.save(a=filled(llama(), 1 + 2**-10, torch.half), b=filled(llama(), 3, torch.bfloat16))
    merged = workdir.merge("linear", "a", "b", **keys)
    assert {tensor.dtype for tensor in merged.values()} == {getattr(torch, dtype)}
    assert merged[NORM][0] == torch.tensor(2 + 2**-11).to(getattr(torch, dtype))
    assert workdir.config("out")["dtype"] == dtype


@pytest.mark.parametrize("method", ["linear", "slerp", "ties", "dare_ties"])
@pytest.mark.parametrize("value", [float("nan"), -float("inf")])
def test_what_is_not_finite_is_refused(workdir, method, value):
    workdir.save(a=llama(), b=filled(llama(), value, torch.float32))
    parameters = {"density": 0.1} if "ties" in method else {}
    message = workdir.refusal(method, "a", "b", base_model="a", parameters=parameters)
    assert f"{NORM} would hold NaN or infinity" in message


def test_quantised_and_unreadable_models_are_refused(workdir):
    gptq = llama(quantization_config={"quant_method": "gptq", "bits": 4})
    workdir.save(
        a=llama(), gptq=gptq, int8=llama(), fp8=llama(), cut=llama(), pickled=llama().config
    )
    for name, dtype in {"int8": torch.int8, "fp8": torch.float8_e4m3fn}.items():
        workdir.rewrite(name, workdir.weights(name) | {HEAD: torch.ones(8, 4).to(dtype)})
    (workdir.folder / "model.gguf").write_bytes(b"GGUF")
    (workdir.folder / "pickled/pytorch_model.bin").touch()
    cut = workdir.folder / "cut/model.safetensors"
    cut.write_bytes(cut.read_bytes()[:-10])
    for name in ("gptq", "int8", "fp8", "model.gguf"):
        assert "is quantised" in workdir.refusal("linear", "a", name)
    assert "call `save_pretrained`" in workdir.refusal("linear", "a", "pickled")
    assert "name the model's folder" in workdir.refusal("linear", "a/model.safetensors")
    assert "cannot load cut" in workdir.refusal("linear", "a", "cut")
    assert "absent does not exist" in workdir.refusal("linear", "a", "./absent")


def test_a_tied_head_is_stored_once_even_if_a_model_has_a_copy(workdir):
    workdir.save(a=llama(tie_word_embeddings=True), b=llama(tie_word_embeddings=True))
    a, b = workdir.weights("a"), workdir.weights("b")
    workdir.rewrite("a", a | {HEAD: a[EMBEDDINGS].clone()})
    assert workdir.merge("linear", "a", "b").keys() == b.keys() - {HEAD}
    model = workdir.loaded()
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert_same(model.lm_head.weight, (a[EMBEDDINGS] + b[EMBEDDINGS]) / 2)


@pytest.mark.parametrize("order", [("tied", "untied"), ("untied", "tied")])
def test_one_untied_model_unties_the_result(workdir, order):
    workdir.save(tied=llama(tie_word_embeddings=True), untied=llama())
    tied, untied = workdir.weights("tied"), workdir.weights("untied")
    workdir.merge("linear", *order)
    model = workdir.loaded()
    assert not model.config.tie_word_embeddings
    assert_same(model.lm_head.weight, (tied[EMBEDDINGS] + untied[HEAD]) / 2)
    assert_same(model.model.embed_tokens.weight, (tied[EMBEDDINGS] + untied[EMBEDDINGS]) / 2)


def test_an_untied_t5_still_says_so(workdir):
    workdir.save(a=transformers.T5ForConditionalGeneration(transformers.T5Config(**T5)))
    workdir.rewrite("a", workdir.weights("a") | {HEAD: torch.randn(8, 4)})
    untied = workdir.config("a") | {"tie_word_embeddings": False}
    (workdir.folder / "a/config.json").write_text(json.dumps(untied))
    assert_same(workdir.merge("linear", "a", "a"), workdir.weights("a"))
    assert workdir.config("out")["tie_word_embeddings"] is False


def test_counters_are_copied_and_batchnorm_statistics_averaged(workdir):
    config = transformers.ResNetConfig(embedding_size=2, hidden_sizes=[4], depths=[1])
    for name, variance, count in [("base", 9, 5), ("a", 1, 6), ("b", 3, 7)]:
        model = transformers.ResNetForImageClassification(config)
        norm = model.resnet.embedder.embedder.normalization
        norm.running_var.fill_(variance), norm.num_batches_tracked.fill_(count)
        workdir.save(**{name: (model, transformers.ConvNextImageProcessorPil())})
    norm = "resnet.embedder.embedder.normalization"
    for method, keys, count in [("task_arithmetic", {"base_model": "base"}, 5), ("linear", {}, 6)]:
        merged = workdir.merge(method, "a", "b", **keys)
        assert merged[f"{norm}.running_var"].tolist() == [2, 2]
        assert_same(merged[f"{norm}.num_batches_tracked"], torch.tensor(count))
    classifier = load_classifier(str(workdir.out), torch.device("cpu"), "float32", None)
    assert (
        classifier.logits(classifier.encoder.batch([classifier.encoder.sample()])[0])
        .isfinite()
        .all()
    )


def test_classifiers_on_a_bare_encoder_with_their_labels_in_another_order(workdir):
    start = bert(hidden_size=3, num_attention_heads=1)  # as wide as the labels are many
    a, b, order = tuned(start, 1), tuned(start, 2), [2, 0, 1]
    workdir.save(base=start.bert, a=(a, tokenizer("xyz")), b=b)
    ours, theirs, base = workdir.weights("a"), workdir.weights("b"), start.state_dict()
    b.config.id2label = {i: LABELS[k].upper() for i, k in enumerate(order)}
    for parameter in b.classifier.parameters():
        parameter.data = parameter.data[order]
    workdir.save(b=b)
    legacy = {k.replace("Norm.weight", "Norm.gamma"): v for k, v in workdir.weights("base").items()}
    workdir.rewrite("base", legacy | {"embeddings.position_ids": torch.arange(4)})

    merged = workdir.merge("task_arithmetic", "a", "b", base_model="base")
    sums = {name: ours[name] + theirs[name] for name in ours}
    assert_same(merged, {n: x / 2 if "classifier" in n else x - base[n] for n, x in sums.items()})
    classifier = load_classifier(str(workdir.out), torch.device("cpu"), "float32", None)
    assert (classifier.labels, classifier.logits(classifier.encoder.batch(["x y"])[0]).shape) == (
        LABELS,
        (1, 3),
    )


def test_a_bare_encoder_among_classifiers_takes_their_head(workdir):
    workdir.save(base=bert("BertModel"), a=bert(), b=bert())
    base, a, b = map(workdir.weights, ("base", "a", "b"))
    expected = {f"bert.{n}": (x + a[f"bert.{n}"] + b[f"bert.{n}"]) / 3 for n, x in base.items()}
    expected |= {n: (a[n] + b[n]) / 2 for n in a.keys() - expected.keys()}
    assert_same(workdir.merge("linear", "base", "a", "b"), expected)
    workdir.merge("slerp", "a", base_model="base")
    assert_same(workdir.loaded().classifier.weight, a["classifier.weight"])


def test_a_base_with_a_head_for_another_task_lends_only_its_encoder(workdir):
    workdir.save(masked=bert("BertForMaskedLM"), other=bert(labels="pqr"), a=bert(), b=bert())
    mean = workdir.merge("linear", "a", "b")["classifier.weight"]
    for base in ("masked", "other"):
        assert_same(workdir.merge("ties", "a", "b", base_model=base)["classifier.weight"], mean)


@pytest.mark.parametrize("labels", ["pqr", "pq"])
def test_heads_with_other_labels_are_never_mixed(workdir, labels):
    workdir.save(a=bert(), b=bert(labels=labels))
    assert "b has the labels (p, q" in workdir.refusal("linear", "a", "b")
    headless = ("b", {"weight": [{"filter": "classifier", "value": 0}]})
    merged, a, b = (
        workdir.merge("linear", "a", headless),
        workdir.weights("a"),
        workdir.weights("b"),
    )
    assert_same(merged, {n: x if "classifier" in n else (x + b[n]) / 2 for n, x in a.items()})


def test_labels_without_names_get_a_warning(workdir):
    workdir.save(a=bert(labels=["LABEL_0", "LABEL_1"]), b=bert(labels=["LABEL_0", "LABEL_1"]))
    assert "labels have no names" in workdir.run("linear", "a", "b").stderr


def test_other_mismatches_are_refused_by_name(workdir):
    workdir.save(a=llama(), wide=llama(intermediate_size=8), deep=llama(num_hidden_layers=2))
    workdir.save(large=llama(vocab_size=9), heads=llama(num_attention_heads=1))
    for other, message in {
        "wide": "layers.0.mlp.gate_proj.weight has the shape [6, 4] in a, and [8, 4] in wide",
        "deep": "deep has model.layers.1.self_attn.q_proj.weight, and a has not",
        "large": f"{EMBEDDINGS} has the shape [8, 4] in a, and [9, 4] in large",
        "heads": "`num_attention_heads` is 2 in a, and 1 in heads",
    }.items():
        assert message in workdir.refusal("linear", "a", other)
        assert message in workdir.refusal("ties", "a", base_model=other)


def numbered(words, rows):
    """A model whose row for each token holds one number."""
    model = llama(vocab_size=len(rows))
    for table in (model.lm_head, model.model.embed_tokens):
        table.weight.data[:] = torch.tensor(rows)[:, None]
    return model, tokenizer(words)


def rows_by_token(workdir):
    model = workdir.loaded()
    assert_same(model.lm_head.weight, model.model.embed_tokens.weight)
    tokens = transformers.AutoTokenizer.from_pretrained(workdir.out).get_vocab()
    names = {i: token for token, i in tokens.items()}
    return {
        names.get(i, i): round(row[0], 4) for i, row in enumerate(model.lm_head.weight.tolist())
    }


def test_rows_are_matched_by_token_and_filled_from_the_base_or_the_mean(workdir):
    workdir.save(base=numbered("xy", [0, 10, 20]), a=numbered("xyp", [0, 11, 21, 30]))
    workdir.save(b=numbered("qpx", [0, 40, 34, 13]))
    workdir.merge("task_arithmetic", "a", "b", base_model="base")
    assert rows_by_token(workdir) == {"?": 0, "x": 14, "y": 21, "p": 32, "q": 40}
    workdir.merge("linear", "a", "b", base_model="base")
    assert rows_by_token(workdir) == {"?": 0, "x": 12, "y": 20.5, "p": 32, "q": 40}
    workdir.merge("linear", "a", "b", tokenizer={"source": "b", "pad_to_multiple_of": 5})
    assert rows_by_token(workdir) == {"?": 0, "q": 40, "p": 32, "x": 12, 4: 21}
    workdir.merge("linear", "a", "b", base_model="base", tokenizer_source="base")
    assert rows_by_token(workdir) == {"?": 0, "x": 12, "y": 20.5}


def test_padding_rows_are_kept(workdir):
    workdir.save(a=numbered("x", [0, 1, 2, 3, 4]), b=numbered("xp", [0, 3, 50, 7, 8]))
    workdir.merge("linear", "a", "b", tokenizer_source="union")
    assert rows_by_token(workdir) == {"?": 0, "x": 2, "p": 50, 3: 5, 4: 6}


@pytest.mark.parametrize(
    ("template", "expected"), [(None, "{{1}}"), ("auto", "{{2}}"), ("{{3}}",) * 2]
)
def test_the_chat_template(workdir, template, expected):
    for name, own in {"a": "{{1}}", "b": "{{2}}", "c": "{{2}}"}.items():
        workdir.save(**{name: (llama(), tokenizer("x", own))})
    workdir.merge("linear", *"abc", chat_template=template)
    assert transformers.AutoTokenizer.from_pretrained(workdir.out).chat_template == expected
    assert (workdir.out / "generation_config.json").exists()


def save_adapter(workdir, name, tensors, **settings):
    (folder := workdir.folder / name).mkdir()
    settings = {"peft_type": "LORA", "lora_alpha": 6, "base_model_name_or_path": "base"} | settings
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    named = {f"base_model.model.{key}": tensor for key, tensor in tensors.items()}
    save_file(named, folder / "adapter_model.safetensors")


def factors(module, rank, inputs, outputs):
    a, b = torch.randn(rank, inputs), torch.randn(outputs, rank)
    return {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}, b @ a


def test_lora_products_are_merged_in_gpt2s_layout(workdir):
    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=2, n_positions=4)
    workdir.save(base=transformers.GPT2LMHeadModel(config))
    module = "transformer.h.0.attn.c_proj"  # square, so that no shape gives a mistake away
    (a, product_a), (b, product_b) = factors(module, 2, 4, 4), factors(module, 4, 4, 4)
    save_adapter(workdir, "a", a, fan_in_fan_out=True)
    save_adapter(workdir, "b", b, fan_in_fan_out=True, use_rslora=True, alpha_pattern={"c_proj": 8})
    expected = workdir.weights("base")
    expected[f"{module}.weight"] += (6 / 2 * product_a + 8 / 2 * product_b).T / 2
    assert_same(workdir.merge("linear", "a", "base+b"), expected)


def test_an_adapter_on_a_tied_head_or_with_grown_embeddings(workdir):
    workdir.save(base=llama(tie_word_embeddings=True))
    tensors, product = factors("lm_head", 2, 4, 8)
    save_adapter(workdir, "a", tensors)
    base = workdir.weights("base")
    assert_same(workdir.merge("linear", "a"), base | {HEAD: base[EMBEDDINGS] + 3 * product})
    assert not workdir.loaded().config.tie_word_embeddings
    grown = torch.randn(10, 4)
    save_adapter(workdir, "b", {EMBEDDINGS: grown, HEAD: grown.clone()})
    assert_same(workdir.merge("linear", "b"), base | {EMBEDDINGS: grown})
    assert workdir.loaded().config.vocab_size == 10


def test_an_adapter_brings_its_classifier_and_other_kinds_are_refused(workdir):
    workdir.save(base=bert("BertModel", labels="ab"))
    module = "bert.encoder.layer.0.intermediate.dense"
    tensors, product = factors(module, 2, 4, 6)
    head = {"classifier.weight": torch.randn(3, 4), "classifier.bias": torch.randn(3)}
    save_adapter(workdir, "a", tensors | head, task_type="SEQ_CLS", base_model_name_or_path="/gone")
    expected = {f"bert.{name}": tensor for name, tensor in workdir.weights("base").items()} | head
    expected[f"{module}.weight"] += 3 * product
    assert_same(workdir.merge("task_arithmetic", "a", base_model="base"), expected)
    assert workdir.loaded()(TOKENS).logits.shape == (1, 3)
    save_adapter(workdir, "dora", tensors, use_dora=True)
    save_adapter(workdir, "alien", factors(module, 2, 5, 6)[0])
    assert "not use_dora" in workdir.refusal("linear", "dora")
    assert f"{module} do not fit its base" in workdir.refusal("linear", "alien")


ARCHITECTURES = {
    "ViTForImageClassification": {"image_size": 4, "patch_size": 2},  # renamed as it loads
    "MixtralForCausalLM": {"num_key_value_heads": 2, "num_local_experts": 2},  # fused as it loads
    "T5ForConditionalGeneration": {"d_kv": 2, "d_ff": 4, "num_decoder_layers": 1},
    "BertForMaskedLM": {},
}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_other_architectures_in_shards_and_as_loaded_models(workdir, architecture):
    kind = getattr(transformers, architecture)
    base = kind(kind.config_class(**SMALL, **ARCHITECTURES[architecture], num_hidden_layers=1))
    a, b = tuned(base, 1), tuned(base, 2)
    workdir.save(a=a)
    b.save_pretrained(workdir.folder / "b", max_shard_size=400)
    assert workdir.merge("linear", "a", "b").keys() == workdir.weights("a").keys()
    mean = {name: (x + b.state_dict()[name]) / 2 for name, x in a.state_dict().items()}
    assert_same(workdir.loaded().state_dict(), mean)

    sources = open_sources(Recipe("linear", [[Piece("a")], [Piece("b")]], folder=workdir.folder))
    assert_same(sources.models[1].load().state_dict(), b.state_dict())
    assert_same(sources.load(lambda name, base, tensors: sum(tensors) / 2).state_dict(), mean)
    names = sources.parameter_names
    assert len(names) > 5
    assert_same([sources.tensors(names[p])[1] for p in names], [b.state_dict()[p] for p in names])


def test_a_hub_name_with_a_revision_from_the_cache(workdir, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(workdir.folder))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    workdir.save(**{(snapshot := f"models--some--model/snapshots/{'a' * 40}"): llama()})
    assert_same(workdir.merge("passthrough", f"some/model@{'a' * 40}"), workdir.weights(snapshot))
    assert "cannot load other/model" in workdir.refusal("passthrough", "other/model")


def test_a_merge_that_was_trained_further_or_a_folder_of_links_is_not_replaced(workdir):
    workdir.save(a=(model := bert()), b=tuned(model, 1))
    workdir.merge("linear", "a", "b")
    later = (workdir.out / "merge.json").stat().st_mtime + 60
    os.utime(workdir.out / "model.safetensors", (later, later))
    assert "model.safetensors has changed since" in workdir.refusal("linear", "a", "b")
    workdir.out = workdir.folder / "links"
    workdir.out.mkdir()
    (workdir.out / "a").symlink_to(workdir.folder / "a")
    assert "holds a, which no merge wrote" in workdir.refusal("linear", "links/a", "b")


def test_what_shapes_do_not_show_is_refused_too(workdir):
    workdir.save(a=llama(), b=llama(num_attention_heads=1), own=bert(), other=bert())
    slices = [{"sources": [{"model": name, "layer_range": [0, 1]}]} for name in "ab"]
    assert "`num_attention_heads` is 2" in workdir.refusal("passthrough", slices=slices)
    config = workdir.folder / "own/config.json"
    config.write_text(config.read_text().replace("BertForSequenceClassification", "Mine"))
    assert "no class Mine" in workdir.refusal("linear", "own", "other")
    assert "does not exist" in workdir.refusal("linear", "~no-such-user/a", "other")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [({"init_lora_weights": "pissa"}, "not pissa"), ({}, "no place for classifier.weight")],
)
def test_an_adapter_that_is_more_than_its_products_is_refused(workdir, settings, cause):
    workdir.save(base=bert("BertModel"))
    save_adapter(workdir, "a", {"classifier.weight": torch.zeros(3, 4)}, **settings)
    assert cause in workdir.refusal("passthrough", "base+a")


def test_each_slice_normalises_as_it_says(workdir):
    workdir.save(a=(model := llama()), b=model)
    sources = [{"model": name, "layer_range": [0, 1]} for name in "ab"]
    slices = [{"sources": sources, "parameters": {"normalize": on}} for on in (False, True)]
    merged, name = workdir.merge("linear", slices=slices), "model.layers.{}.mlp.up_proj.weight"
    assert_same(merged[name.format(0)], 2 * merged[name.format(1)])


def test_an_unlisted_base_does_not_take_the_first_models_weight(tmp_path):
    models = "models: [{model: a, parameters: {weight: 3}}]"
    (path := tmp_path / "r.yaml").write_text(
        f"merge_method: optimal_transport\nbase_model: b\n{models}"
    )
    assert "weight" not in read_recipe(path).recipe.base[0].parameters
