import random

import numpy as np
import pytest

from fuser.student import teach
from fuser.vocabulary import Vocabulary, grams_in
from tests.support import tickets
from tests.support.traffic import says

LABELS = tuple(tickets.TOPICS)
WRITINGS = {
    "Chinese": lambda words: "".join(chr(0x4E00 + sum(map(ord, w))) + "的" for w in words),
    "Japanese": lambda words: "".join("".join(chr(0x3041 + ord(c) % 60) for c in w) for w in words),
    "code": lambda words: f"self.get{''.join(map(str.title, words))}()",
    "chats": lambda words: [says("system", "Name the topic."), says("user", " ".join(words))],
    "a template": lambda words: f"{'Say what this is about, in one word. ' * 30}{' '.join(words)}",
}


def taught(inputs, truth, answer="label", labels=LABELS):
    queries = [(item, None) for item in inputs]
    return teach(answer, labels, queries, np.array(truth), np.arange(len(inputs)) % 4)


def lesson(count, start=0, write=" ".join):
    rows = tickets.examples(count, start)
    return [write(r["input"].split()) for r in rows], [LABELS.index(r["target"]) for r in rows]


@pytest.mark.parametrize("writing", WRITINGS)
def test_it_learns_from_any_writing_and_knows_how_well(writing):
    student, _, summary = taught(*lesson(400, write=WRITINGS[writing]))
    inputs, truth = lesson(400, 1000, WRITINGS[writing])
    guesses = student([(item, None) for item in inputs])
    right = np.mean([g.output.answer == LABELS[t] for g, t in zip(guesses, truth, strict=True)])
    assert right > 0.85
    assert summary["quality"] == pytest.approx(right, abs=0.06)
    assert np.mean([max(g.output.probs.values()) for g in guesses]) == pytest.approx(
        right, abs=0.06
    )
    assert np.mean([g.is_strange for g in guesses]) < 0.05
    assert student([(tickets.STRANGE, None)])[0].is_strange


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["{}", "ticket-{:05}", "{:032x}"])
def test_bare_ids_give_no_student(seed, name):
    rng = random.Random(seed)
    ids = [name.format(rng.getrandbits(128) if "x" in name else n) for n in range(400)]
    assert taught(ids, rng.choices(range(3), [8, 1, 1], k=400)) is None


def test_a_training_rows_guess_never_saw_its_label():
    inputs, truth = lesson(400)
    spoilt = [(label + 1) % 3 if row < 40 else label for row, label in enumerate(truth)]
    _, guesses, _ = taught(inputs, spoilt)
    assert sum(guesses[row].output.answer == LABELS[spoilt[row]] for row in range(40)) < 8


def test_another_system_message_or_form_is_not_for_it():
    student, *_ = taught(*lesson(200, write=WRITINGS["chats"]))
    question = says("user", tickets.ticket(1000)[0])
    picture = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    chats = [
        [says("system", "Name the topic."), question],
        [says("system", "Is the customer angry?"), question],
        [says("user", [{"type": "text", "text": question["content"]}, picture])],
    ]
    usual, other, *unread = student([(item, None) for item in [*chats, [1.0], None]])
    assert (usual.is_strange, other.is_strange, unread) == (False, True, [None] * 3)


def test_it_learns_a_number_from_numbers_and_doubts_those_far_outside():
    inputs = np.random.default_rng(0).normal([0, 1000], [1, 50], (200, 2))
    student, *_ = taught(inputs.tolist(), inputs @ [2, 0.1], "number", ())
    near, far = student([([1.0, 1000.0], None), ([1.0, 5000.0], None)])
    assert (near.output.value, near.is_strange, far.is_strange) == (
        pytest.approx(102, abs=0.1),
        False,
        True,
    )


def test_it_learns_several_labels():
    (first, _), (second, _) = lesson(300), lesson(300, 300)
    texts = list(map(" ".join, zip(first, second, strict=True)))
    truth = [
        [bool(set(own) & set(text.split())) for own in tickets.TOPICS.values()] for text in texts
    ]
    student, *_ = taught(texts, truth, "labels")
    (guess,) = student([("hello my refund invoice and why parcel courier thanks", None)])
    assert sorted(guess.output.labels) == ["billing", "delivery"]


def test_the_hashes_of_grams_never_change():
    assert grams_in("\uff28i 你").tolist() == [
        874347341,
        887267483,
        1033661175,
        1073996426,
        1457712270,
        1457712271,
        1734947687,
        1858269675,
        1918684990,
    ]


@pytest.mark.parametrize("text", ["", " ", "\0", "\ud800", "a" * 5000, "👍🏽" * 50, "_ _"])
def test_any_text_gives_a_vector_no_longer_than_one(text):
    vocabulary = Vocabulary.fit([grams_in(each) for each in ("a b", "a 👍", "c 👍", "d")])
    assert np.linalg.norm(vocabulary.vector(grams_in(text)).values) <= 1 + 1e-6
