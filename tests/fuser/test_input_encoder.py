import random
from zlib import crc32

import numpy as np
import pytest

from experts.core.types import Options
from fuser.input_encoder import InputEncoder, fit_input_encoder
from fuser.input_measures import BUCKETS
from tests.support import traffic
from tests.support.traffic import prose, says

PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}


def reads(encoder):
    """Return the encoder's form, if it weighs more than traits, and then its traits."""
    weighs_more = encoder.projection[len(encoder.traits) :].any()
    return [encoder.form, *encoder.traits] if weighs_more else list(encoder.traits)


def requests(tell, count, seed=0):
    """Queries, whether each is easy, and the qualities of a weak expert and a strong one."""
    rng = random.Random(seed)
    easy = np.array([rng.random() < 0.5 for _ in range(count)])
    bodies = [tell(rng, bool(flag)) for flag in easy]
    quality = np.array([[flag or rng.random() < 0.2, rng.random() < 0.9] for flag in easy], float)
    return [(body.pop("messages"), Options(features=body)) for body in bodies], easy, quality


def by_nothing(rng, easy):
    return {"messages": [says("user", prose(rng))]}


def by_images(rng, easy):
    return {"messages": [says("user", [{"type": "text", "text": prose(rng)}, *[PICTURE] * easy])]}


def by_system_message(rng, easy):
    return {"messages": [*[says("developer", "")] * easy, says("user", prose(rng))]}


def by_the_end_of_a_long_message(rng, easy):
    text = prose(random.Random(0), 1200, 1200) + (" Spell it." if easy else " Prove it.")
    return {"messages": [says("user", text)]}


def by_the_system_prompt(rng, easy):
    return {"messages": [says("system", "Spell" if easy else "Prove"), says("user", prose(rng))]}


@pytest.mark.parametrize(
    ("tell", "traits"),
    [
        (traffic.by_one_word, ["length"]),
        (traffic.by_words_after_a_long_prompt, ["length", "context length"]),
        (by_the_end_of_a_long_message, []),
        (by_the_system_prompt, ["length"]),
        (traffic.by_length, ["length"]),
        (traffic.by_turns, ["length", "context length", "turns"]),
        (traffic.by_tools, ["length", "tools"]),
        (traffic.by_format, ["length", "response format"]),
        (by_images, ["length", "images"]),
        (by_system_message, ["length", "system message"]),
    ],
)
def test_what_tells_an_easy_request_is_read_with_only_the_traits_that_vary(tell, traits):
    queries, easy, quality = requests(tell, 400)
    encoder, features = fit_input_encoder(queries, quality[:300], seed=0)
    assert reads(encoder) == ["grams", *traits]
    assert features[300:] == pytest.approx(encoder(queries[300:]))
    assert abs(np.corrcoef(features[300:, len(traits)], easy[300:])[0, 1]) > 0.85


def test_words_that_tell_nothing_are_not_read():
    queries, _, quality = requests(by_nothing, 300)
    assert reads(fit_input_encoder(queries, quality, seed=0)[0]) == ["length"]


def test_the_features_of_a_training_row_do_not_give_its_label_away():
    queries, easy, quality = requests(traffic.by_words, 2000)
    _, features = fit_input_encoder(queries, quality[:1000], seed=0)
    trained, new = features[:1000, 1], features[1000:, 1]
    luck = quality[:1000][~easy[:1000], 0]
    assert abs(np.corrcoef(trained[~easy[:1000]], luck)[0, 1]) < 0.15
    assert trained.std() == pytest.approx(new.std(), rel=0.1)


def test_a_text_is_read_like_a_chat_of_one_message():
    queries, _, quality = requests(traffic.by_words, 100)
    encoder, _ = fit_input_encoder(queries, quality, seed=0)
    text, chat = encoder([("Say hello", None), ([says("user", "Say hello")], Options())])
    assert text.any()
    assert text.tolist() == chat.tolist()


@pytest.mark.parametrize("other", [None, "text", [1.0], {"image": "data:image/png;base64,AAAA"}])
def test_an_input_of_another_form_gives_zeros(other):
    queries = [(item, None) for item in np.random.default_rng(0).random((100, 3)).tolist()]
    encoder, _ = fit_input_encoder(queries, np.zeros((100, 2)), seed=0)
    own, strange = encoder([([0.0, 0.5, 1.0], None), (other, None)])
    assert own.all()
    assert strange.tolist() == [0, 0, 0]


@pytest.mark.parametrize("item", ["the same", [1.0] * 50, None])
def test_inputs_that_never_vary_give_no_features(item):
    quality = np.random.default_rng(0).random((100, 2))
    encoder, features = fit_input_encoder([(item, None)] * 120, quality, seed=0)
    assert (reads(encoder), features.shape) == ([], (120, 0))


def test_the_form_of_the_first_bundles_reads_only_the_start_of_a_whole_chat():
    projection = np.random.default_rng(0).normal(0, 0.1, (BUCKETS, 2))
    chat = [says("system", "Be" + " " * 3992), says("user", "brief and more")]
    grams = [b"be", b"brief", b"be brief", b"length 12"]
    (features,) = InputEncoder("text", projection, np.ones(2))([(chat, None)])
    assert features == pytest.approx(sum(projection[crc32(g) % BUCKETS] for g in grams) / 2 - 1)
