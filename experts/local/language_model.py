"""A causal or seq2seq model, seen alike: a prompt of tokens, and the tokens that may follow it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers

from experts.core.inputs import media_in, messages_for, text_of
from experts.core.parsing.thinking import OPENING, TAGS
from experts.core.types import Input
from experts.local.loading import load_model, load_tokenizer, loading, pad_token, positions

Tokens = list[int]

_TOKEN_SETTINGS = ("bos_token_id", "eos_token_id", "decoder_start_token_id", "forced_bos_token_id")


class Prompt(NamedTuple):
    """The tokens that a model is given."""

    tokens: Tokens
    cut: bool  # the input lost its end
    thinking: bool  # it ends in an opening tag


class ForwardPass(NamedTuple):
    """One row for each position at which a token follows the prompt."""

    log_probs: torch.Tensor  # [positions, vocabulary]
    states: torch.Tensor  # [positions, width], of the last layer


class LanguageModel:
    """A model with its tokenizer, which can write text and score it."""

    def __init__(self, model: Any, tokenizer: Any) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.causal = not model.config.is_encoder_decoder
        self.positions = positions(model)
        # A model's own penalties and beams would make it differ from what `foe.yaml` says.
        tokens = {key: getattr(model.generation_config, key, None) for key in _TOKEN_SETTINGS}
        self._pad = pad_token(model)
        model.generation_config = transformers.GenerationConfig(**tokens, pad_token_id=self._pad)
        ends = tokens["eos_token_id"]
        self.ends = set(ends if isinstance(ends, list) else [ends])
        special = {i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special}
        self._tags = {i for i, text in special.items() if text in (*TAGS, *TAGS.values())}
        self._unspoken = special.keys() - self._tags
        self._trims = "logits_to_keep" in inspect.signature(model.forward).parameters

    def prompt(
        self, template: str | None, item: Input, limit: int, variables: Mapping[str, Any] = {}
    ) -> Prompt:
        """A text that is too long loses its end, and the template around it stays whole.

        `variables` are for the model's chat template.
        """
        whole = item
        while len(tokens := self._tokens(messages_for(template, item), variables)) > limit:
            if not isinstance(item, str) or not item:
                raise ValueError(f"the prompt has {len(tokens)} tokens, and only {limit} fit")
            own = self.tokenizer(
                item, add_special_tokens=False, return_offsets_mapping=True, verbose=False
            ).offset_mapping
            kept = len(own) - (len(tokens) - limit)
            item = item[: min(own[kept - 1][1], len(item) - 1)] if kept > 0 else ""
        if not tokens:
            raise ValueError("the prompt is empty")
        ending = self.tokenizer.decode(tokens[-8:]) if self.tokenizer.chat_template else ""
        return Prompt(tokens, item != whole, ending.rstrip().endswith(OPENING))

    def _tokens(self, messages: list[dict[str, Any]], variables: Mapping[str, Any]) -> Tokens:
        if any(map(media_in, messages)):
            raise ValueError("this model reads only text")
        if not self.tokenizer.chat_template:
            return self.tokenizer(text_of(messages), verbose=False).input_ids
        # A template that does not know the role would refuse the message, or drop it in silence.
        messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        text = self.tokenizer.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=False, **variables
        )
        return self.encode(text)

    def encode(self, text: str) -> Tokens:
        return self.tokenizer(text, add_special_tokens=False, verbose=False).input_ids

    def decode(self, tokens: Tokens) -> str:
        """Without special tokens, but for those that mark where thinking begins and ends."""
        if self._tags.isdisjoint(tokens):
            return self.tokenizer.decode(tokens, skip_special_tokens=True)
        return self.tokenizer.decode([token for token in tokens if token not in self._unspoken])

    @torch.inference_mode()
    def write(
        self, prompts: Sequence[Tokens], is_done: Callable[[int, Tokens], bool], **settings: Any
    ) -> list[Tokens]:
        """What follows each prompt, all in one batch. `settings` are those of `generate`."""
        written: list[Tokens] = [[] for _ in prompts]
        done = [False] * len(prompts)

        def note(so_far: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            for i, token in enumerate(so_far[:, -1].tolist()):
                if not done[i]:
                    written[i].append(token)
                    done[i] = is_done(i, written[i])
            return torch.tensor(done, device=so_far.device)

        self.model.generate(
            input_ids=self._padded(prompts, self._pad),
            attention_mask=self._padded([[1] * len(prompt) for prompt in prompts], 0),
            logits_processor=transformers.LogitsProcessorList([_require_finite]),
            stopping_criteria=transformers.StoppingCriteriaList([note]),
            **settings,
        )
        return written

    def _padded(self, rows: Sequence[Tokens], filler: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(row, device=self.model.device) for row in rows],
            batch_first=True,
            padding_value=filler,
            padding_side="left" if self.causal else "right",
        )

    @torch.inference_mode()
    def read(self, prompt: Tokens, start: Tokens) -> ForwardPass:
        """What the model expects after the prompt, and after each token of `start`.

        It takes one row at a time: the logits of a batch would fill gigabytes.
        """
        count = len(start) + 1
        if self.causal:
            tokens = {"input_ids": prompt + start}
        else:
            first = self.model.generation_config.decoder_start_token_id
            tokens = {"input_ids": prompt, "decoder_input_ids": [first, *start]}
        result = self.model(
            **{key: torch.tensor([row], device=self.model.device) for key, row in tokens.items()},
            **({"logits_to_keep": count} if self._trims else {}),
            output_hidden_states=True,
            use_cache=False,
        )
        layers = result.hidden_states if self.causal else result.decoder_hidden_states
        logits, states = result.logits[0, -count:].float(), layers[-1][0, -count:].float()
        return ForwardPass(logits.log_softmax(-1), states)


def _require_finite(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
    """Drawing from NaN is a device-side assert, which ruins a GPU until the process restarts."""
    best = scores.amax(-1, keepdim=True)
    if not best.isfinite().all():
        raise ValueError("the model's scores are not finite; try `precision: bfloat16` or float32")
    return scores - best  # so that no temperature can make the best overflow


def load_language_model(source: str, device: torch.device, precision: str) -> LanguageModel:
    with loading(source):
        seq2seq = transformers.AutoConfig.from_pretrained(source).is_encoder_decoder
        auto = transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
        return LanguageModel(load_model(auto, source, device, precision), load_tokenizer(source))
