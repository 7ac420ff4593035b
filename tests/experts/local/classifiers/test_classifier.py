"""Tiny models with random weights, whose answers are compared with those of the model itself."""

import asyncio
import base64
import io
import random
import shutil
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from PIL import Image

from experts.core.errors import Failure
from experts.local.classifiers.fast_bert import Layers, take_shortcuts
from experts.local.classifiers.int8 import quantize
from experts.local.devices import in_turn
from foe_service.config.loader import load_config
from foe_service.core.errors import InputError
from foe_service.pool.pool import start_pool

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
TINY = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 8,
    "initializer_range": 1.0,
}
TEXT = TINY | {"vocab_size": len(WORDS), "max_position_embeddings": 16, "pad_token_id": 0}
MAP = "label_map: {LABEL_0: negative, LABEL_1: positive}"


def tokenizer(**settings):
    return transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)}, **settings)


def save(folder, kind, config, reader):
    torch.manual_seed(0)
    model = kind(config).eval()
    model.save_pretrained(folder / "model")
    reader.save_pretrained(folder / "model")
    return model


def start(folder, settings=MAP):
    (folder / "foe.yaml").write_text(
        "task: classify\nlabels: [positive, neutral, negative]\nexperts:\n"
        f"  tiny: {{kind: transformers, model: ./model, {settings}}}\n"
    )
    return start_pool(load_config(folder / "foe.yaml"), ["tiny"])["tiny"]


def expected(model, **tensors):
    negative, positive = model(**tensors).logits.softmax(-1)[0].tolist()
    return pytest.approx({"negative": negative, "positive": positive}, abs=1e-4)


def data_url(image):
    image.save(file := io.BytesIO(), "PNG")
    return {"image": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}


def save_vit(folder):
    """Returns some images to ask about."""
    config = transformers.ViTConfig(**TINY, image_size=8, patch_size=4)
    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
    save(folder, transformers.ViTForImageClassification, config, processor)
    return [data_url(Image.new("RGB", (9, 9), colour)) for colour in ("red", "blue", "black")]


@pytest.fixture
def bert(tmp_path):
    config = transformers.BertConfig(**TEXT)
    return save(tmp_path, transformers.BertForSequenceClassification, config, tokenizer())


def test_texts_get_the_same_answer_in_a_batch_as_alone(bert, tmp_path):
    texts = ["good film good", "bad", ""]
    chat = [{"role": "user", "content": [{"type": "text", "text": "bad"}]}]
    *outputs, from_chat, numbers = asyncio.run(start(tmp_path).ask([*texts, chat, [1.0]]))
    alone = [expected(bert, **tokenizer()(text, return_tensors="pt")) for text in texts]
    assert [output.probs for output in outputs] == alone
    assert outputs[0].probs != alone[1]
    assert from_chat.probs == alone[1]
    assert "needs text" in str(numbers)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("Bert", TEXT),
        ("GPT2", TEXT | {"bos_token_id": 2, "eos_token_id": 3}),
        ("XLNet", {"vocab_size": 8, "d_model": 8, "n_layer": 1, "n_head": 2, "d_inner": 8}),
    ],
)
def test_a_tokenizer_that_pads_on_the_left_changes_no_answer(tmp_path, family, config):
    kind = getattr(transformers, f"{family}ForSequenceClassification")
    reader = tokenizer(padding_side="left")
    model = save(tmp_path, kind, kind.config_class(**config | {"initializer_range": 1.0}), reader)
    texts = ["good film good bad", "bad"]
    alone = [expected(model, **reader(text, return_tensors="pt")) for text in texts]
    assert [output.probs for output in asyncio.run(start(tmp_path).ask(texts))] == alone


@pytest.mark.parametrize(
    ("family", "setting", "words"),
    [
        ("Bert", "", 14),
        ("Roberta", "", 13),
        ("Bert", "max_input_tokens: 5", 3),
        ("Bert", "max_input_tokens: 500", 14),
    ],
)
def test_a_long_text_is_cut_to_what_the_model_can_read(tmp_path, family, setting, words):
    kind = getattr(transformers, f"{family}ForSequenceClassification")
    model = save(tmp_path, kind, kind.config_class(**TEXT), tokenizer())
    texts = ["good " * count for count in (100, words + 1, words, 1)]
    output, *rest = asyncio.run(start(tmp_path, f"{MAP}, {setting}").ask(texts))
    assert [each.input_truncated for each in (output, *rest)] == [True, True, None, None]
    assert output.probs == expected(model, **tokenizer()("good " * words, return_tensors="pt"))


def test_a_model_whose_processor_does_not_resize_warms_up(tmp_path):
    config = transformers.ViTConfig(**TINY, image_size=(8, 4), patch_size=4)
    processor = transformers.ViTImageProcessorPil(do_resize=False)
    save(tmp_path, transformers.ViTForImageClassification, config, processor)
    (output,) = asyncio.run(start(tmp_path).ask([data_url(Image.new("RGB", (4, 8)))]))
    assert sum(output.probs.values()) == pytest.approx(1, abs=1e-4)


def test_images_of_any_size_and_mode(tmp_path):
    config = transformers.ViTConfig(**TINY, image_size=8, patch_size=4)
    processor = transformers.ViTImageProcessorPil(size={"height": 8, "width": 8})
    model = save(tmp_path, transformers.ViTForImageClassification, config, processor)
    images = [Image.new("RGB", (20, 9), "red"), Image.new("L", (3, 1)), Image.new("RGBA", (8, 8))]
    bad = ["text", {"image": "data:image/png;base64,AAAA"}]
    *outputs, text, damaged = asyncio.run(start(tmp_path).ask([*map(data_url, images), *bad]))
    pixels = [processor(i.convert("RGB").resize((8, 8)), return_tensors="pt") for i in images]
    assert [output.probs for output in outputs] == [expected(model, **each) for each in pixels]
    assert outputs[0] != outputs[1]
    assert "needs an input of the form" in str(text)
    assert isinstance(damaged, Failure)


@pytest.mark.usefixtures("bert")
def test_an_unmapped_label_stops_the_start(tmp_path):
    with pytest.raises(InputError, match=r"foe\.yaml:4: expert tiny: the label 'LABEL_1'"):
        start(tmp_path, "label_map: {LABEL_0: negative}")


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda model, folder: shutil.rmtree(folder), "does not exist"),
        (lambda model, folder: (folder / "model.safetensors").write_bytes(b"cut"), "cannot load"),
        (lambda model, folder: (folder / "tokenizer.json").unlink(), "tokenizer"),
        (lambda model, folder: model.bert.save_pretrained(folder), "no trained weights"),
    ],
)
def test_an_unusable_model_stops_the_start(bert, tmp_path, damage, cause):
    damage(bert, tmp_path / "model")
    with pytest.raises(InputError, match=rf"foe\.yaml:4: expert tiny: .*{cause}"):
        start(tmp_path)


@pytest.mark.parametrize(
    ("gpus", "settings", "cause"),
    [
        (0, "device: cuda", "finds no GPU"),
        (2, "device: 'cuda:2'", "the last GPU here is cuda:1"),
        (2, "device: 'cuda:256'", "the last GPU here is cuda:1"),
        (0, "device: gpu", "use auto, cpu, cuda or cuda:N"),
        (1, "device: cuda, precision: int8", "is for the CPU"),
        (0, "precision: int8", r"its extra, `\[onnx\]`"),
    ],
)
@pytest.mark.usefixtures("bert")
def test_asking_for_what_is_not_there(tmp_path, monkeypatch, gpus, settings, cause):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(InputError, match=cause):
        start(tmp_path, f"{MAP}, {settings}")


def trained_looking(family, **settings):
    """A new model's biases are zero, which would hide a shortcut that forgot one."""
    kind = getattr(transformers, f"{family}ForSequenceClassification")
    torch.manual_seed(0)
    model = kind(kind.config_class(**TEXT | {"num_hidden_layers": 2, "hidden_dim": 8} | settings))
    for name, bias in model.named_parameters():
        if name.endswith("bias"):
            torch.nn.init.normal_(bias, std=0.5)
    return model.eval()


def random_batches():
    rng = random.Random(0)
    for count in (1, 1, 2, 3, 5, 9):
        texts = [" ".join(rng.choices(WORDS[5:], k=rng.randrange(12))) for _ in range(count)]
        yield dict(
            tokenizer()(texts, padding=True, return_tensors="pt", return_token_type_ids=False)
        )


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((name, {}) for name in ("Bert", "Camembert", "DistilBert", "Roberta", "XLMRoberta")),
        ("Electra", {"embedding_size": 4}),
        ("Bert", {"num_hidden_layers": 1}),
        ("Bert", {"num_hidden_layers": 3, "hidden_act": "relu"}),
    ],
)
@pytest.mark.parametrize("shared", [False, True])
@torch.no_grad()
def test_shortcuts_change_no_answer(family, settings, shared):
    model, quick = trained_looking(family, **settings), trained_looking(family, **settings)
    assert take_shortcuts(quick, shared) is (Layers.OWN if shared else Layers.UNPADDED)
    for batch in random_batches():
        torch.testing.assert_close(quick(**batch).logits, model(**batch).logits, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["Bert", "DistilBert", "Roberta"])
@torch.no_grad()
def test_int8_traced_on_one_text_reads_batches_of_any_shape(family):
    model, quick = (trained_looking(family, initializer_range=0.5) for _ in range(2))
    take_shortcuts(quick)
    logits = quantize(quick, next(random_batches()))
    for batch in random_batches():
        torch.testing.assert_close(logits(batch), quick(**batch).logits, atol=0.01, rtol=0)
        torch.testing.assert_close(logits(batch), model(**batch).logits, atol=0.15, rtol=0)


@pytest.mark.usefixtures("bert")
def test_a_text_without_tokens_fails_alone(tmp_path):
    bare = tokenizer().backend_tokenizer
    bare.post_processor = None
    plain = transformers.PreTrainedTokenizerFast(tokenizer_object=bare, pad_token="[PAD]")
    plain.save_pretrained(tmp_path / "model")
    replica_set = start(tmp_path)
    empty, good = asyncio.run(replica_set.ask(["", "good film"]))
    assert "no token" in str(empty)
    assert good.probs == asyncio.run(replica_set.ask(["good film"]))[0].probs


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
@pytest.mark.parametrize("reads", ["texts", "images"])
def test_a_lower_precision_is_close_and_has_its_own_fingerprint(tmp_path, reads, precision):
    if reads == "texts":
        config = transformers.BertConfig(
            **TEXT | {"num_hidden_layers": 2, "initializer_range": 0.5}
        )
        save(tmp_path, transformers.BertForSequenceClassification, config, tokenizer())
    inputs = ["good film good bad", "bad", "film " * 20] if reads == "texts" else save_vit(tmp_path)
    files = set((tmp_path / "model").iterdir())
    full, low = (start(tmp_path, f"{MAP}, precision: {each}") for each in ("float32", precision))
    exact, rough = (
        [o.probs for o in asyncio.run(replica_set.ask(inputs))] for replica_set in (full, low)
    )
    assert rough == [pytest.approx(each, abs=0.03) for each in exact]
    assert rough != exact
    if precision == "int8":
        alone = [asyncio.run(low.ask([item]))[0].probs for item in inputs]
        assert rough == [pytest.approx(each, abs=1e-5) for each in alone]
    assert low.spec.fingerprint != full.spec.fingerprint
    assert set((tmp_path / "model").iterdir()) == files


def test_models_on_the_cpu_never_run_at_once():
    running = []

    def forward(name):
        running.append(name)
        time.sleep(0.002)  # room for another thread to come in
        seen = list(running)
        running.remove(name)
        return seen

    with ThreadPoolExecutor(4) as threads:
        seen = threads.map(lambda name: in_turn(forward)(name), range(8))
    assert list(seen) == [[name] for name in range(8)]


def test_classifiers_on_a_cpu_share_one_thread_and_leave_no_other_behind(tmp_path, bert):
    first = start(tmp_path, f"{MAP}, device: cpu")
    threads = set(threading.enumerate())
    second = start(tmp_path, f"{MAP}, device: cpu")
    for replica_set in (first, second):
        assert asyncio.run(replica_set.ask(["good"]))[0].probs
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    ("family", "settings", "batches"),
    [
        ("Llama", {"pad_token_id": 4}, True),
        ("Llama", {"pad_token_id": 3}, True),  # which ends every text
        ("Llama", {"pad_token_id": None}, False),
        ("FNet", {}, False),
    ],
)
def test_an_answer_depends_on_neither_its_batch_nor_the_pad_token(
    tmp_path, family, settings, batches
):
    kind = getattr(transformers, f"{family}ForSequenceClassification")
    save(tmp_path, kind, kind.config_class(**TEXT | settings), tokenizer())
    expert, texts = start(tmp_path), ["good", "bad film good bad film", "film bad"]
    alone = [asyncio.run(expert.ask([text]))[0].probs for text in texts]
    together = [output.probs for output in asyncio.run(expert.ask(texts))]
    assert together == [pytest.approx(probs, abs=1e-4) for probs in alone]
    assert (expert.replicas[0].expert.batch_size > 1) == batches
