import shutil

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoTokenizer

from experts.core.errors import SetupError
from experts.local.sentences import load_sentence_encoder
from tests.support.encoders import SYNONYMS, write_encoder

A, B = SYNONYMS.values()
TEXTS = [f"{A[1]} {B[2]} {A[3]} {B[4]} {A[5]}", B[7], "", B[7]]


@pytest.mark.parametrize(
    ("pooling", "pool"),
    [
        (None, lambda states: states.mean(0)),
        ({"pooling_mode_cls_token": True, "include_prompt": True}, lambda states: states[0]),
        ({"pooling_mode_max_tokens": True}, lambda states: states.amax(0)),
        ({"pooling_mode": "lasttoken"}, lambda states: states[-1]),
    ],
)
def test_a_text_in_a_batch_is_pooled_as_the_model_says(tmp_path, pooling, pool):
    write_encoder(tmp_path, pooling=pooling)
    vectors = load_sentence_encoder(".", tmp_path)(TEXTS)
    model, tokenizer = AutoModel.from_pretrained(tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    for text, vector in zip(TEXTS, vectors, strict=True):
        with torch.no_grad():
            alone = pool(model(**tokenizer(text, return_tensors="pt"))[0][0])
        assert vector == pytest.approx((alone / alone.norm()).numpy(), abs=1e-5)


def test_both_ends_of_a_long_text_are_read(tmp_path):
    encoder, filler = (
        load_sentence_encoder(str(write_encoder(tmp_path)), tmp_path),
        f" {A[0]} " * 99,
    )
    plain, *others = encoder(
        [filler.join((B if k == odd else A)[1] for k in range(3)) for odd in (None, 0, 2, 1)]
    )
    assert [np.allclose(plain, other, atol=1e-5) for other in others] == [False, False, True]
    assert np.isfinite(encoder(["\ud800"])).all()


@pytest.mark.parametrize(
    ("settings", "lost", "cause"),
    [
        ({"pooling": {"pooling_mode": "mean"}, "last_module": "Dense"}, None, "a Dense module"),
        ({"pooling": {"pooling_mode": "median"}}, None, "it pools by"),
        ({"pooling": {"pooling_mode": "cls"}}, "1_Pooling", "lacks 1_Pooling/config.json"),
        ({}, ".", "does not exist"),
    ],
)
def test_a_model_that_would_be_misread_is_refused(tmp_path, settings, lost, cause):
    folder = write_encoder(tmp_path / "model", **settings)
    if lost:
        shutil.rmtree(folder / lost)
    with pytest.raises(SetupError, match=cause):
        load_sentence_encoder("./model", tmp_path)


@pytest.mark.slow
def test_a_model_from_the_hub_puts_like_texts_together(tmp_path):
    encoder = load_sentence_encoder("sentence-transformers/all-MiniLM-L6-v2", tmp_path)
    sentence, like, unlike = encoder(["This is an example sentence", "A sample phrase", "Tax law"])
    assert (encoder.limit, encoder.poolings) == (256, ["mean"])
    assert sentence @ like > sentence @ unlike + 0.2
