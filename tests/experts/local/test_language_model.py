"""Tiny causal and seq2seq models with random weights, compared with plain uses of the same."""

import asyncio
import math

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from experts.core.calls import Call
from experts.core.types import Options
from experts.local.language_model import load_language_model
from foe_service.config.loader import load_config
from foe_service.core.errors import InputError
from foe_service.pool.pool import start_pool

WORDS = ["<pad>", "<end>", "<unk>", "user", "system", "reply", "very", "good", "bad", "Good"]
WORDS += ["film", "say", "now", "{input}", "A", "B", "1", "2", "3"]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1}
CHAT = (
    "{% for m in messages %}{{ m.role }} {{ m.content }} {% endfor %}"
    "{% if add_generation_prompt %}reply{% endif %}"
)
TEXTS = ["good film very good film", "bad", "say A now", "2 B"]


def build(family):
    torch.manual_seed(1)
    if family == "seq2seq":
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}
        config = transformers.T5Config(
            **TOKENS, **sizes, decoder_start_token_id=0, initializer_factor=3.0
        )
        return transformers.T5ForConditionalGeneration(config).eval()
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_positions": 24}
    config = transformers.GPT2Config(**TOKENS, **sizes, bos_token_id=1, initializer_range=1.0)
    return transformers.GPT2LMHeadModel(config).eval()


class Tiny:
    def __init__(self, family, folder):
        self.family, self.folder, self.model = family, folder, build(family)
        words = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
        tokenizer.chat_template = CHAT if family == "chat" else None
        self.model.save_pretrained(folder / "model")
        tokenizer.save_pretrained(folder / "model")

    def ask(self, inputs, settings="max_output_tokens: 5", task="generate", options=None):
        (self.folder / "foe.yaml").write_text(
            f"task: {task}\nexperts:\n  tiny: {{kind: transformers, model: ./model, {settings}}}\n"
        )
        replica_set = start_pool(load_config(self.folder / "foe.yaml"), ["tiny"])["tiny"]
        return asyncio.run(replica_set.ask(inputs, options))

    def step(self, text, written):
        """The next word's log-probabilities, and the last layer's state that gives them."""
        prompt = f"user {text} reply" if self.family == "chat" else text
        prompt, written = ([WORDS.index(w) for w in each] for each in (prompt.split(), written))
        if self.family == "seq2seq":
            result = self.model(
                torch.tensor([prompt]),
                decoder_input_ids=torch.tensor([[0, *written]]),
                output_hidden_states=True,
            )
            layers = result.decoder_hidden_states
        else:
            result = self.model(torch.tensor([prompt + written]), output_hidden_states=True)
            layers = result.hidden_states
        return result.logits[0, -1].log_softmax(-1).detach(), layers[-1][0, -1].detach()

    def greedy(self, text):
        written, log_probs, states = [], [], []
        while len(written) < 5 and "<end>" not in written:
            row, state = self.step(text, written)
            written.append(WORDS[row.argmax()])
            log_probs.append(row.max())
            states.append(state)
        return written, torch.stack(log_probs).mean().item(), torch.stack(states).mean(0).tolist()

    def chance(self, text, label):
        words = label.split()
        steps = (self.step(text, words[:i])[0][WORDS.index(w)] for i, w in enumerate(words))
        return sum(steps).double().exp().item()


@pytest.fixture(params=["causal", "chat", "seq2seq"])
def tiny(request, tmp_path):
    return Tiny(request.param, tmp_path)


@pytest.fixture
def chat(tmp_path):
    return Tiny("chat", tmp_path)


def test_a_batch_writes_what_each_input_would_alone(tiny):
    outputs = tiny.ask(TEXTS, "max_output_tokens: 5, embedding: true")
    for text, output in zip(TEXTS, outputs, strict=True):
        written, confidence, embedding = tiny.greedy(text)
        assert output.text.split() == [word for word in written if word != "<end>"]
        assert output.confidence == pytest.approx(confidence, abs=1e-3)
        assert output.embedding == pytest.approx(embedding, abs=1e-3)
        assert output.input_tokens == len(text.split()) + 2 * (tiny.family == "chat")
        assert output.input_truncated is None
        assert output.output_tokens == len(written)
        assert bool(output.truncated) == ("<end>" not in written)
    assert len({output.confidence for output in outputs}) > 1


def test_labels_are_scored_in_either_case_and_through_the_label_map(tiny):
    task = "classify\nlabels: [good, very good, negative]"
    (output,) = tiny.ask(["film"], "label_map: {bad: negative}", task)
    chances = {
        "good": tiny.chance("film", "good") + tiny.chance("film", "Good"),
        "very good": tiny.chance("film", "very good") + tiny.chance("film", "<unk> good"),
        "negative": tiny.chance("film", "bad") + tiny.chance("film", "<unk>"),
    }
    total = sum(chances.values())
    assert output.probs == pytest.approx({k: p / total for k, p in chances.items()}, abs=1e-4)
    assert output.embedding is None


def test_a_long_text_is_cut_and_its_template_is_not(tiny):
    limit = 5 + 2 * (tiny.family == "chat")
    settings = f"prompt: 'say {{input}} now', max_output_tokens: 5, max_input_tokens: {limit}"
    (output,) = tiny.ask(["good {input} film" + " bad" * 100], settings)
    assert output.input_tokens == limit
    assert output.input_truncated
    assert output.confidence == pytest.approx(tiny.greedy("say good {input} film now")[1], abs=1e-3)


def test_a_scorer_reports_a_cut_text_in_half_precision_too(chat):
    task = "classify\nlabels: [good, bad]"
    outputs = chat.ask(["film " * 100, "film"], "precision: bfloat16", task)
    assert [output.input_truncated for output in outputs] == [True, None]
    assert outputs[1].probs == pytest.approx(chat.ask(["film"], "", task)[0].probs, abs=0.1)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("precision: int8", "is for classifiers"),
        ("prompt: 'say say say {input}', max_input_tokens: 2", "failed its warm-up.*only 2 fit"),
    ],
)
def test_settings_that_cannot_work_stop_the_start(chat, settings, cause):
    with pytest.raises(InputError, match=cause):
        chat.ask([], f"max_output_tokens: 5, {settings}")


def test_the_prompt_leaves_room_for_the_reply(chat):
    long, talk = chat.ask(["bad " * 100, [{"role": "user", "content": "bad " * 100}]])
    assert long.input_tokens == 24 - 5
    assert "102 tokens, and only 19 fit" in str(talk)
    with pytest.raises(InputError, match="`max_output_tokens` is 24, which leaves no room"):
        chat.ask([], "max_output_tokens: 24")


def test_every_turn_of_a_chat_is_read_and_an_image_fails_alone(chat):
    parts = [{"type": "text", "text": "bad"}]
    talk = [{"role": "user", "content": "film"}, {"role": "system", "content": parts}]
    output, image = chat.ask([talk, {"image": "data:image/png;base64,AAAA"}])
    assert output.confidence == pytest.approx(chat.greedy("film system bad")[1], abs=1e-3)
    assert "reads only text" in str(image)


def test_with_a_pattern_the_answer_is_read_from_a_text(chat):
    last = chat.greedy("bad")[0][-1]
    task = f"choose\nlabels: [A, B]\nanswer_pattern: '({last})$'"
    (output,) = chat.ask(["bad"], f"max_output_tokens: 5, label_map: {{'{last}': B}}", task)
    assert (output.label, output.probs) == ("B", None)


def test_a_caller_can_shorten_stop_and_sample(chat):
    def texts(inputs=("bad",), cap=None, **sampling):
        return [o.text for o in chat.ask(inputs, options=Options(sampling, cap))]

    words = chat.greedy("bad")[0]
    assert texts(cap=2) == [" ".join(words[:2])]
    assert texts(cap=100, temperature=0, presence_penalty=0) == [" ".join(words)]
    assert texts(stop=words[-1]) == [" ".join(words[: words.index(words[-1])])]
    assert texts(temperature=2, top_p=1e-6) == [" ".join(words)]
    assert len(set(texts(["bad"] * 32, temperature=2))) > 1
    alone = texts(temperature=2, seed=2**70)
    assert texts(["good", "bad", "bad"], temperature=2, seed=2**70)[1:] == alone * 2
    for tiny in (5e-324, 1e-39, 1e-4):
        assert texts(temperature=tiny, top_p=0.0) == [" ".join(words)]


def test_its_own_temperature_draws_each_row_of_a_batch_anew(tiny):
    torch.manual_seed(0)
    outputs = tiny.ask(["bad"] * 400, "max_output_tokens: 1, temperature: 2, batch_size: 400")
    chances = (tiny.step("bad", [])[0] / 2).softmax(0)
    for word, chance in zip(WORDS[3:], chances[3:].tolist(), strict=True):
        share = sum(output.text == word for output in outputs) / 400
        assert share == pytest.approx(chance, abs=4 * math.sqrt(chance / 400) + 0.005)


def test_a_callers_settings_win_over_its_own_temperature(chat):
    def texts(options, count=8):
        outputs = chat.ask(["bad"] * count, "max_output_tokens: 5, temperature: 2", options=options)
        return {output.text for output in outputs}

    torch.manual_seed(0)
    assert texts(Options({"temperature": 0})) == {" ".join(chat.greedy("bad")[0])}
    assert len(texts(Options(max_output_tokens=4))) > 1
    seeded = Options({"seed": 5})
    assert (
        texts(seeded)
        == texts(Call("it", 1).options(seeded), 1)
        != texts(Call("it", 2).options(seeded), 1)
    )


def test_a_model_that_only_scores_labels_takes_no_temperature(chat):
    with pytest.raises(InputError, match="`temperature` is for a model that writes"):
        chat.ask([], "temperature: 1, samples: 2", "classify\nlabels: [good, bad]")


@pytest.mark.parametrize("temperature", [math.nan, math.inf, -1])
def test_a_temperature_out_of_range_is_refused(chat, temperature):
    (error,) = chat.ask(["bad"], options=Options({"temperature": temperature}))
    assert "from 0 to 2" in str(error)


def test_scores_that_overflow_are_never_drawn_from(tmp_path):
    Tiny("causal", tmp_path)
    model = load_language_model(str(tmp_path / "model"), torch.device("cpu"), "float32")
    model.model.lm_head.register_forward_hook(lambda _, __, scores: scores * math.inf)
    with pytest.raises(ValueError, match="not finite"):
        model.write([[3]], lambda tokens: False, max_new_tokens=2, do_sample=True)


def test_a_setting_that_cannot_be_honoured_is_named(chat):
    (result,) = chat.ask(["bad"], options=Options({"frequency_penalty": 1}))
    assert "cannot honour `frequency_penalty`" in str(result)


@pytest.mark.parametrize(
    ("task", "setting", "cause"),
    [
        ("generate", "prompt: say", "the task `generate` needs"),
        ("classify\nlabels: [a, b]", "prompt: say", "`prompt` needs"),
        ("classify\nlabels: [a, b]", "temperature: 1", "`temperature` needs"),
    ],
)
def test_a_classifier_cannot_be_prompted(chat, task, setting, cause):
    transformers.GPT2ForSequenceClassification(chat.model.config).save_pretrained(
        chat.folder / "model"
    )
    with pytest.raises(InputError, match=f"{cause} a causal or seq2seq model"):
        chat.ask([], setting, task)


def test_a_chat_template_gets_the_developer_as_the_system(tmp_path):
    chats = [
        [{"role": role, "content": "say A"}, {"role": "user", "content": "film"}]
        for role in ("developer", "system", "user")
    ]
    developer, system, user = Tiny("chat", tmp_path).ask(chats)
    assert developer.confidence == pytest.approx(system.confidence, abs=1e-5)
    assert developer.confidence != pytest.approx(user.confidence, abs=1e-5)
