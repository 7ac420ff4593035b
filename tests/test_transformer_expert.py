"""Tiny models with random weights, whose answers are compared with those of the model itself."""

import asyncio
import base64
import io
import shutil

import pytest
import torch
import transformers
from PIL import Image

from experts.transformer import load_classifier
from experts.types import ExpertError
from foe_service.config import load_config
from foe_service.errors import InputError
from foe_service.pool import start_pool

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


def tokenizer():
    return transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})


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
    (output,) = asyncio.run(start(tmp_path, f"{MAP}, {setting}").ask(["good " * 100]))
    assert output.probs == expected(model, **tokenizer()("good " * words, return_tensors="pt"))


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
    assert isinstance(damaged, ExpertError)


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


@pytest.mark.usefixtures("bert")
def test_asking_for_a_gpu_that_is_not_there(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(InputError, match="finds no GPU"):
        start(tmp_path, f"{MAP}, device: cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.usefixtures("bert")
def test_a_gpu_is_used_and_agrees_with_the_cpu(tmp_path):
    gpu, cpu = (
        load_classifier(str(tmp_path / "model"), device, None) for device in ("auto", "cpu")
    )
    texts = ["good film good", "bad"]
    assert gpu.model.device.type == "cuda"
    assert [o.probs for o in gpu(texts)] == [pytest.approx(o.probs, abs=1e-3) for o in cpu(texts)]
