"""A causal or seq2seq model, seen alike: a prompt of tokens, and the tokens that may follow it."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import transformers

from experts.core.drafts import Unpacked
from experts.core.inputs import media_in, messages_for, text_of
from experts.core.parsing.thinking import OPENING, TAGS
from experts.core.types import Input
from experts.local.loading import load_model, load_tokenizer, loading, pad_token, positions

Tokens = list[int]

MAX_LOGIT_ROWS, MAX_READ_TOKENS = 1024, 16384  # in one pass; a row may have 250,000 logits
_TOKEN_SETTINGS = ("bos_token_id", "eos_token_id", "decoder_start_token_id", "forced_bos_token_id")


class Prompt(NamedTuple):
    """The tokens that a model is given."""

    tokens: Tokens
    cut: bool  # the input lost its end
    thinking: bool  # it ends in an opening tag


class Written(NamedTuple):
    """A reply."""

    tokens: Tokens
    log_probs: list[float]  # of each, before any temperature or penalty


class Continuation(NamedTuple):
    """A prompt, and the tokens that are taken to follow it."""

    prompt: Tokens
    start: Tokens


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
        parameters = inspect.signature(model.forward).parameters
        self._trims, self._takes_positions = (
            "logits_to_keep" in parameters,
            "position_ids" in parameters,
        )

    def prompt(
        self, template: str | None, item: Input, limit: int, variables: Mapping[str, Any] = {}
    ) -> Prompt:
        """A text that is too long loses its end, and the template around it stays whole.

        `variables` are for the model's chat template.
        """
        item, drafts = Unpacked.of(item)
        whole = item
        while len(tokens := self._tokens(messages_for(template, item, drafts), variables)) > limit:
            if not isinstance(item, str) or not item or drafts:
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
    ) -> list[Written]:
        """Return what follows each prompt, all in one batch. `settings` are those of `generate`."""
        written = [Written([], []) for _ in prompts]
        done, latest = [False] * len(prompts), torch.empty(0)

        def keep_scores(_: Any, __: Any, result: Any) -> None:
            nonlocal latest
            latest = result.logits[:, -1].float().log_softmax(-1)

        def note(so_far: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            log_probs = latest.gather(1, so_far[:, -1:])[:, 0].tolist()
            for i, token in enumerate(so_far[:, -1].tolist()):
                if not done[i]:
                    written[i].tokens.append(token)
                    written[i].log_probs.append(log_probs[i])
                    done[i] = is_done(i, written[i].tokens)
            return torch.tensor(done, device=so_far.device)

        with self.model.register_forward_hook(keep_scores):
            self.model.generate(
                **self._batch(prompts),
                logits_processor=transformers.LogitsProcessorList([_require_finite]),
                stopping_criteria=transformers.StoppingCriteriaList([note]),
                **settings,
            )
        return written

    def _batch(self, rows: Sequence[Tokens]) -> dict[str, torch.Tensor]:
        mask = self._padded([[1] * len(row) for row in rows], 0)
        return {"input_ids": self._padded(rows, self._pad), "attention_mask": mask}

    def _padded(self, rows: Sequence[Tokens], filler: int) -> torch.Tensor:
        width = max(map(len, rows))
        gaps = ([filler] * (width - len(row)) for row in rows)
        pairs = zip(rows, gaps, strict=True)
        padded = [gap + row if self.causal else row + gap for row, gap in pairs]
        return torch.tensor(padded, device=self.model.device)

    @torch.inference_mode()
    def score(self, rows: Sequence[Continuation], lasts: Tokens) -> torch.Tensor:
        """[rows, lasts]: the log-probability of each row's `start`, and then each of these tokens.

        The starts must be equally long. The rows are read together, as far as their logits fit.
        """
        count, longest = len(rows[0].start) + 1, max(len(row.prompt) for row in rows)
        kept = count if self._trims or not self.causal else longest + count
        size, parts = max(min(MAX_LOGIT_ROWS // kept, MAX_READ_TOKENS // longest), 1), []
        for some in (rows[first : first + size] for first in range(0, len(rows), size)):
            log_probs = self._read(some, count).logits[:, -count:].float().log_softmax(-1)
            starts = torch.tensor([row.start for row in some], dtype=torch.long).to(
                log_probs.device
            )
            so_far = log_probs[:, :-1].gather(2, starts[:, :, None]).sum((1, 2))
            parts.append(so_far[:, None] + log_probs[:, -1, lasts])
        return torch.cat(parts).cpu().double()

    @torch.inference_mode()
    def mean_state(self, row: Continuation) -> torch.Tensor:
        """Return the last layer's, over the positions at which a token follows the prompt."""
        result = self._read([row], 1, output_hidden_states=True)
        layers = result.hidden_states if self.causal else result.decoder_hidden_states
        return layers[-1][0, -len(row.start) - 1 :].float().mean(0)

    def _read(self, rows: Sequence[Continuation], logits: int, **settings: Any) -> Any:
        """Run the model once, for at least so many of the last positions' logits."""
        batch = self._batch([row.prompt + row.start * self.causal for row in rows])
        if not self.causal:
            first = self.model.generation_config.decoder_start_token_id
            batch["decoder_input_ids"] = self._padded([[first, *row.start] for row in rows], 0)
        elif self._takes_positions:
            batch["position_ids"] = (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)
        trimming = {"logits_to_keep": logits} if self._trims else {}
        return self.model(**batch, **trimming, **settings, use_cache=False)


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
