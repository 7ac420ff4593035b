"""A text's tokens are the same by its words as in one piece."""

import random

import pytest
import transformers
from tokenizers import AddedToken

from experts.local.classifiers import word_cache
from experts.local.classifiers.classifier import TextEncoder
from experts.local.classifiers.word_cache import WordCache

LETTERS = [*"abeσς中文.'", "\u1112", "\u1161"]
VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ab", "A", "é"]
VOCABULARY += LETTERS + [f"##{letter}" for letter in LETTERS]
PIECES = [
    *LETTERS,
    *["ab", "AB", "É", "e\u0301", "\u0301", "Σ", "İ", "하", "🙂", "a" * 101, "##"],
    *["[SEP]", "[MASK]", "[mask]", "<new>", "ba", "a b", "中文"],
    *[" "] * 12,
    *"\t\n\r\x00\x1c\x85\xa0\u200b\u3000\ufffd",
]


def bert(*added, **settings):
    vocabulary = {token: i for i, token in enumerate(VOCABULARY)}
    tokenizer = transformers.BertTokenizer(vocab=vocabulary, **settings)
    tokenizer.add_tokens(list(added))
    return tokenizer


def messy_texts(seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randint(0, 24))) for _ in range(300)]


def assert_same_tokens(encoder, texts):
    batch, cuts = encoder.batch(texts)
    wanted = encoder.tokenizer(texts, truncation=True, max_length=encoder.limit, padding=True)
    assert {name: rows.tolist() for name, rows in batch.items()} == dict(wanted)
    assert cuts == [len(ids) > encoder.limit for ids in encoder.tokenizer(texts)["input_ids"]]


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"do_lower_case": False}, {"tokenize_chinese_chars": False, "strip_accents": False}],
)
def test_messy_texts_get_the_tokens_that_transformers_gives(settings, side):
    added = AddedToken("<new>", lstrip=True, rstrip=True), AddedToken("ba", single_word=True)
    tokenizer = bert(*added, truncation_side=side, **settings)
    assert WordCache.of(tokenizer.backend_tokenizer)
    encoder = TextEncoder(tokenizer, 12)
    for seed in range(3):
        assert_same_tokens(encoder, messy_texts(seed))


@pytest.mark.parametrize("added", ["a b", "a\tb", "中文"])
def test_a_token_that_may_span_a_space_is_still_found(added):
    assert_same_tokens(TextEncoder(bert(added), 40), messy_texts(0))


def test_a_tokenizer_that_gives_its_first_token_a_type_keeps_it():
    words = ["<pad>", "<unk>", "<cls>", "<sep>", "<mask>", "<s>", "</s>", *VOCABULARY]
    funnel = transformers.FunnelTokenizer(vocab={word: i for i, word in enumerate(words)})
    assert_same_tokens(TextEncoder(funnel, 40), messy_texts(0))


def test_a_word_is_tokenised_once_and_the_memory_is_bounded(monkeypatch):
    monkeypatch.setattr(word_cache, "MAX_CHARACTERS", 10)
    cache, asked = WordCache.of(bert().backend_tokenizer), []

    class Noting:
        def __getattr__(self, name, backend=cache.backend):
            return getattr(backend, name)

        def encode_batch_fast(self, words, backend=cache.backend, **settings):
            asked.append(sorted(words))
            return backend.encode_batch_fast(words, **settings)

    cache.backend = Noting()
    for texts in ["a b a", "b"], ["b a"], ["a ab"], ["a " + "b" * 10], ["a"]:
        cache.encode(texts, 99, "right")
    assert asked == [["a", "b"], ["ab"], ["b" * 10], ["a"]]
