"""A real, tiny model that thinks. Its weights make each word depend on the last alone."""

import asyncio

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from experts.core.types import Options
from foe_service.config.loader import load_config
from foe_service.pool.pool import start_pool

WORDS = ["<end>", "<unk>", "reply", "<think>", "hm", "</think>", "A", "B"]
NEXT = {"reply": "<think>", "<think>": "hm", "hm": "</think>", "</think>": "B", "B": "<end>"}
ASKING = "{{ messages[-1].content }} reply"
TEMPLATES = {
    "switch": ASKING + "{% if enable_thinking is false %} <think> </think>{% endif %}",
    "opened": ASKING + " <think>",
}


def build():
    size = len(WORDS)
    sizes = {"n_embd": size, "n_layer": 1, "n_head": 1, "n_positions": 16, "vocab_size": size}
    config = transformers.GPT2Config(
        **sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False
    )
    model = transformers.GPT2LMHeadModel(config).requires_grad_(False)
    for weights in model.parameters():
        weights.zero_()
    model.transformer.wte.weight += torch.eye(size)
    model.transformer.ln_f.weight += 1
    for word, then in NEXT.items():  # it is sure only of its answer
        model.lm_head.weight[WORDS.index(then), WORDS.index(word)] = (
            9 if "B" in word + then else 0.1
        )
    return model


@pytest.fixture
def ask(tmp_path):
    def ask(settings="", task="generate", options=None, template="switch", special=False):
        words = Tokenizer(models.WordLevel({w: i for i, w in enumerate(WORDS)}, "<unk>"))
        words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        words.add_special_tokens(["<think>", "</think>"] * special)
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<end>")
        tokenizer.chat_template = TEMPLATES[template]
        for part in build(), tokenizer:
            part.save_pretrained(tmp_path / "model")
        expert = f"kind: transformers, model: ./model, max_output_tokens: 6, {settings}"
        (tmp_path / "foe.yaml").write_text(f"task: {task}\nexperts:\n  tiny: {{{expert}}}\n")
        replica_set = start_pool(load_config(tmp_path / "foe.yaml"), ["tiny"])["tiny"]
        return asyncio.run(replica_set.ask(["A " * 20], options))[0]

    return ask


@pytest.mark.parametrize("template", TEMPLATES)
@pytest.mark.parametrize("special", [False, True])
def test_its_thinking_is_no_part_of_its_answer_or_its_confidence(ask, template, special):
    output = ask(template=template, special=special)
    assert (output.reasoning, output.text, output.truncated) == ("hm", "B", None)
    assert output.confidence == pytest.approx(0, abs=0.01)


@pytest.mark.parametrize(
    ("settings", "effort", "reasoning"),
    [
        ("reasoning_effort: none", None, None),
        ("extra_body: {chat_template_kwargs: {enable_thinking: false}}", None, None),
        ("extra_body: {chat_template_kwargs: {enable_thinking: false}}", "low", "hm"),
        ("", "none", None),
    ],
)
def test_the_config_switches_thinking_and_the_caller_has_the_last_word(
    ask, settings, effort, reasoning
):
    output = ask(settings, options=effort and Options({"reasoning_effort": effort}))
    assert (output.reasoning, output.text) == (reasoning, "B")


def test_a_stop_waits_for_the_answer_and_a_cap_does_not(ask):
    assert ask(options=Options({"stop": "hm"})).text == "B"
    output = ask(options=Options(max_output_tokens=2))
    assert (output.usable, output.reasoning) == (False, "hm")
    assert "cap on thinking" in output.why_no_answer


@pytest.mark.parametrize("template", TEMPLATES)
def test_labels_are_scored_at_the_answers_token(ask, template):
    assert ask(task="choose\nlabels: [A, B]", template=template).probs["B"] > 0.99


def test_with_an_effort_it_thinks_and_then_writes_its_label(ask):
    output = ask("reasoning_effort: low", "choose")
    assert (output.reasoning, output.label) == ("hm", "B")
