"""What keeps a GPU busy, shown without one: bfloat16 on a CPU takes the same path."""

import asyncio
import random
import threading

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from experts.local.classifiers import classifier, graphs
from experts.local.classifiers.classifier import load_classifier
from experts.local.language_model import load_language_model
from experts.local.prompted import LabelScorer, Writer
from tests.experts.local.classifiers.test_classifier import (
    MAP,
    WORDS,
    save_vit,
    start,
    tokenizer,
    trained_looking,
)
from tests.experts.local.test_language_model import TEXTS, TOKENS, Tiny

CPU = torch.device("cpu")
FAMILIES = ["Bert", "DistilBert", "Roberta"]


class Operators(TorchDispatchMode):
    """Notes each operator that runs."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.__name__)
        return operator(*args, **kwargs or {})


def saved(folder, family, **settings):
    torch.manual_seed(0)
    trained_looking(family, max_position_embeddings=80, **settings).save_pretrained(
        folder / "model"
    )
    tokenizer().save_pretrained(folder / "model")
    return str(folder / "model")


def texts(count, longest=12):
    rng = random.Random(count)
    return [" ".join(rng.choices(WORDS[5:], k=rng.randint(1, longest))) for _ in range(count)]


def test_a_calls_texts_are_tokenised_once_and_together(tmp_path, monkeypatch):
    saved(tmp_path, "Bert")
    expert, tokenised = start(tmp_path, f"{MAP}, precision: bfloat16, batch_size: 8"), []
    real = classifier.TextEncoder._encode

    def noting(self, given, limit):
        tokenised.append(given)
        return real(self, given, limit)

    monkeypatch.setattr(classifier.TextEncoder, "_encode", noting)
    assert all(output.probs for output in asyncio.run(expert.ask(texts(50))))
    assert tokenised == [texts(50)]


@pytest.mark.parametrize("make", [tokenizer, transformers.ByT5Tokenizer])
@pytest.mark.parametrize("side", ["left", "right"])
def test_texts_and_pairs_get_the_tokens_that_transformers_gives(make, side):
    tokens = make()
    tokens.truncation_side = side
    pairs = list(zip(texts(20), texts(21), strict=False))
    for given, inputs in (texts(20), texts(20)), (pairs, [{"a": a, "b": b} for a, b in pairs]):
        batch, _ = classifier.TextEncoder(tokens, 9).batch(inputs)
        wanted = tokens(given, truncation=True, max_length=9, padding=True)
        assert {name: rows.tolist() for name, rows in batch.items()} == dict(wanted)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_batch_in_groups_gives_the_plain_models_logits(tmp_path, family):
    source = saved(tmp_path, family, initializer_range=0.3)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(source, dtype="float64")
    model = load_classifier(source, CPU, "float64", None)
    for count in 1, 3, 4, 5, 17, 75:
        for inputs in texts(count, 40), sorted(texts(count, 40), key=len):
            logits, _ = model.read([each.data for each in model.encoder.prepare(inputs)])
            torch.testing.assert_close(logits, plain(**model.encoder.batch(inputs)[0]).logits)


def test_images_are_decoded_off_the_models_thread(tmp_path, monkeypatch):
    images, threads, real = save_vit(tmp_path), set(), classifier.image_of
    expert = start(tmp_path)
    monkeypatch.setattr(
        classifier, "image_of", lambda i: threads.add(threading.get_ident()) or real(i)
    )
    asyncio.run(expert.ask(images))
    models = expert.replicas[0].expert.thread.submit(threading.get_ident).result()
    assert len(threads - {models, threading.get_ident()}) == len(threads) == 1


@pytest.mark.parametrize("family", FAMILIES)
def test_the_operators_do_not_grow_with_the_batch(tmp_path, family):
    model, counts = load_classifier(saved(tmp_path, family), CPU, "bfloat16", None), []
    for count in 4, 200:
        batch = [each.data for each in model.encoder.prepare(texts(count))]
        with Operators() as operators:
            model.read(batch)
        counts.append(len(operators.names))
    assert counts[0] >= counts[1] > 0


@pytest.mark.parametrize("family", FAMILIES)
def test_the_forward_pass_reads_nothing_back_from_the_device(tmp_path, family):
    """Tensors on the `meta` device have no values, so reading one raises."""
    model = load_classifier(saved(tmp_path, family), torch.device("meta"), "bfloat16", None)
    logits = model.logits(model.encoder.batch(texts(5))[0])
    assert (logits.device.type, logits.shape) == ("meta", (5, 2))


class OnDevice(torch.Tensor):
    """A tensor that the host may not read."""

    is_cpu, numpy = False, None


def replaying(logits, inputs):
    """Stands in for a CUDA graph, which sees only its fixed inputs, on the device."""
    mask = {"attention_mask": inputs["attention_mask"].as_subclass(OnDevice)}
    return lambda: logits(inputs | mask).as_subclass(torch.Tensor)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_padded_shape_gives_the_plain_models_logits(tmp_path, family):
    source = saved(tmp_path, family, initializer_range=0.3)
    plain = transformers.AutoModelForSequenceClassification.from_pretrained(source, dtype="float64")
    model = load_classifier(source, CPU, "float64", None)
    model.use_graphs(1e-9, CPU, replaying)
    assert len(model.logits.by_shape) == 11
    for count, tokens in [*model.logits.by_shape, (200, 70)]:
        batch, _ = model.encoder.batch(texts(max(count - 1, 1), tokens - 2))
        torch.testing.assert_close(model.logits(batch), plain(**batch).logits)


def test_a_graph_that_answers_otherwise_is_not_used(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(graphs.log, "handlers", [caplog.handler])
    model = load_classifier(saved(tmp_path, "Bert"), CPU, "float64", None)
    plain = model.logits

    def stale(logits, inputs):
        first = logits(inputs)
        return lambda: first

    model.use_graphs(1e-4, CPU, stale)
    assert (model.logits, "without CUDA graphs" in caplog.text) == (plain, True)


@pytest.mark.parametrize("family", ["causal", "seq2seq"])
def test_a_batchs_labels_are_scored_together(tmp_path, family):
    Tiny(family, tmp_path)
    model, passes = load_language_model(str(tmp_path / "model"), CPU, "float32"), []
    model.model.register_forward_hook(lambda *_: passes.append(1))
    scorer = LabelScorer(model, None, None, False, {}, ["good", "bad", "very good", "good film"])
    scorer([each.data for each in scorer.prepare(TEXTS * 5)])
    assert len(passes) == 2  # for labels of one token, and of two


def test_a_replys_confidence_needs_the_logits_of_one_token_at_a_time(tmp_path):
    Tiny("causal", tmp_path)
    model, widths = load_language_model(str(tmp_path / "model"), CPU, "float32"), []
    model.model.lm_head.register_forward_hook(lambda _, __, logits: widths.append(logits.shape[1]))
    writer = Writer(model, None, None, False, {}, 8, 0)
    outputs = writer([each.data for each in writer.prepare(TEXTS)])
    assert all(output.confidence < 0 for output in outputs)
    assert widths == [1] * max(output.output_tokens for output in outputs)


def test_a_model_whose_positions_shift_with_padding_scores_each_text_alone(tmp_path):
    tiny, task = Tiny("causal", tmp_path), "classify\nlabels: [good, bad]"
    sizes = {"d_model": 8, "decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
    config = transformers.BartConfig(**TOKENS, **sizes, init_std=1.0, is_encoder_decoder=False)
    transformers.BartForCausalLM(config).save_pretrained(tmp_path / "model")
    together, (alone,) = tiny.ask(TEXTS, "", task), tiny.ask(TEXTS[1:2], "", task)
    assert together[1].probs == pytest.approx(alone.probs, abs=1e-4)


def test_the_linear_layers_get_next_to_no_rows_for_padding(tmp_path):
    model, rows = load_classifier(saved(tmp_path, "Bert"), CPU, "bfloat16", None), []
    inputs = model.encoder.prepare(sorted(texts(64, 70), key=len))

    def note(module, given):
        if isinstance(module, torch.nn.Linear):
            rows.append(len(given[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(note):
        model.read([each.data for each in inputs])
    assert 1 <= max(rows) / sum(each.tokens for each in inputs) <= 1.125
