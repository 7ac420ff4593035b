"""The two ways to ask a language model on this machine: let it write, or score the labels."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from statistics import fmean
from typing import Any, Self

import torch

from experts.core.errors import SetupError
from experts.core.parsing.thinking import CLOSING, AnswerFilter
from experts.core.types import HINTS, Input, Options, Output
from experts.local.batching import Prepared
from experts.local.language_model import Continuation, LanguageModel, Prompt, Tokens, Written

SAMPLING = {"temperature", "top_p", "top_k", "min_p", "repetition_penalty", "stop", "seed", *HINTS}
# Below the least, a draw is as good as greedy, and dividing by it could overflow into NaN.
MIN_TEMPERATURE, MAX_TEMPERATURE = 1e-4, 2


def template_variables(effort: str | None) -> dict[str, Any]:
    """Some chat templates read the effort, and others only whether to think."""
    return {"enable_thinking": effort != "none", "reasoning_effort": effort} if effort else {}


@dataclass(frozen=True)
class Prompted:
    """A language model with a prompt template."""

    model: LanguageModel
    template: str | None
    max_input_tokens: int | None
    embedding: bool
    variables: dict[str, Any]  # for its chat template

    def _prompts(self, inputs: Sequence[Input], output_tokens: int) -> list[Prompt]:
        room = self.model.positions - output_tokens * self.model.causal
        limit = min(self.max_input_tokens or room, room)
        return [self.model.prompt(self.template, item, limit, self.variables) for item in inputs]

    def _embedding(self, prompt: Prompt, start: Tokens) -> list[float] | None:
        if not self.embedding:
            return None
        state = self.model.mean_state(Continuation(prompt.tokens, start))
        return state.cpu().double().round(decimals=5).tolist()


@dataclass(frozen=True)
class Writer(Prompted):
    """Draws at its own temperature, or at a caller's. At 0 it is greedy."""

    max_output_tokens: int
    temperature: float
    sampling: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.model.causal and self.max_output_tokens >= self.model.positions:
            raise SetupError(
                f"`max_output_tokens` is {self.max_output_tokens}, which leaves no room for a "
                f"prompt in the model's {self.model.positions} positions"
            )

    def prepare(self, inputs: Sequence[Input]) -> list[Prepared]:
        """Count each with the longest reply, which takes memory as the prompt does."""
        prompts = self._prompts(inputs, self.max_output_tokens)
        return [Prepared(each, len(each.tokens) + self.max_output_tokens) for each in prompts]

    def adapt(self, options: Options) -> Self:
        # Clients send a penalty of 0 to mean none.
        asked = {key for key, value in (options.sampling | options.features).items() if value}
        if refused := sorted(asked - SAMPLING):
            raise ValueError(f"a `transformers` expert cannot honour `{refused[0]}`")
        temperature, top_p = (options.sampling.get(key) or 0 for key in ("temperature", "top_p"))
        if not (0 <= temperature <= MAX_TEMPERATURE and 0 <= top_p <= 1):
            raise ValueError("`temperature` should be from 0 to 2, and `top_p` from 0 to 1")
        cap = options.cap(self.max_output_tokens)
        variables = self.variables | template_variables(options.sampling.get("reasoning_effort"))
        return replace(self, max_output_tokens=cap, sampling=options.sampling, variables=variables)

    def __call__(self, prompts: Sequence[Prompt]) -> list[Output]:
        seed = self.sampling.get("seed")
        if seed is not None and len(prompts) > 1:  # a batch's rows draw from one stream
            return [output for prompt in prompts for output in self([prompt])]
        with torch.random.fork_rng(enabled=seed is not None):
            if seed is not None:
                torch.manual_seed(seed % 2**64)
            written = self.model.write(
                [p.tokens for p in prompts],
                lambda row, tokens: self._is_done(prompts[row], tokens),
                **self._settings(),
            )
        return [self._output(*pair) for pair in zip(prompts, written, strict=True)]

    def _settings(self) -> dict[str, Any]:
        settings: dict[str, Any] = {"max_new_tokens": self.max_output_tokens}
        said = self.sampling.get
        settings["repetition_penalty"] = float(said("repetition_penalty", 1))
        if (temperature := Options(self.sampling).temperature(self.temperature)) >= MIN_TEMPERATURE:
            settings |= {"do_sample": True, "temperature": float(temperature)}
            settings |= {"top_k": max(said("top_k", 0), 0), "top_p": float(said("top_p", 1))}
            settings["min_p"] = said("min_p")
        return settings

    @property
    def _stops(self) -> list[str]:
        stop = self.sampling.get("stop") or []
        return [text for text in ([stop] if isinstance(stop, str) else stop) if text]

    def _split(self, prompt: Prompt, tokens: Tokens) -> tuple[str | None, str]:
        ended = tokens[-1] in self.model.ends
        return AnswerFilter(prompt.thinking).split(self.model.decode(tokens), ended)

    def _is_done(self, prompt: Prompt, tokens: Tokens) -> bool:
        stopped = any(stop in self._split(prompt, tokens)[1] for stop in self._stops)
        return stopped or tokens[-1] in self.model.ends

    def _output(self, prompt: Prompt, written: Written) -> Output:
        tokens = written.tokens
        reasoning, text = self._split(prompt, tokens)
        end = min((text.index(stop) for stop in self._stops if stop in text), default=None)
        thought = 0 if reasoning is None else self._tokens_before(text, tokens)
        log_probs = written.log_probs[thought:]
        return Output(
            text=text[:end].strip(),
            reasoning=reasoning or None,
            confidence=round(fmean(log_probs), 6) if log_probs else None,
            embedding=self._embedding(prompt, tokens[:-1]),
            input_tokens=len(prompt.tokens),
            input_truncated=prompt.cut or None,
            output_tokens=len(tokens),
            truncated=not self._is_done(prompt, tokens) or None,
        )

    def _tokens_before(self, answer: str, tokens: Tokens) -> int:
        decode = self.model.decode
        start = len(decode(tokens)) - len(answer)
        return bisect_right(range(len(tokens)), start, key=lambda i: len(decode(tokens[: i + 1])))


@dataclass(frozen=True)
class LabelScorer(Prompted):
    """A label's probability is that of the reply beginning with it, among the labels."""

    labels: Sequence[str]

    @cached_property
    def _spelt(self) -> list[tuple[int, tuple[int, ...]]]:
        """Each spelling's label and tokens."""
        return [(i, each) for i, label in enumerate(self.labels) for each in self._spellings(label)]

    def prepare(self, inputs: Sequence[Input]) -> list[Prepared]:
        longest = max(len(tokens) for _, tokens in self._spelt)
        prompts = self._prompts(inputs, longest)
        if any(prompt.thinking for prompt in prompts):
            # It is the answer's first token that counts, so the template's thinking is ended.
            closing = self.model.encode(f"\n{CLOSING}\n\n")
            prompts = self._prompts(inputs, longest + len(closing))
            prompts = [p._replace(tokens=p.tokens + closing * p.thinking) for p in prompts]
        return [Prepared(prompt, len(prompt.tokens)) for prompt in prompts]

    def __call__(self, prompts: Sequence[Prompt]) -> list[Output]:
        scores = torch.full([len(prompts), len(self.labels)], -torch.inf, dtype=torch.float64)
        for length in {len(tokens) for _, tokens in self._spelt}:
            spelt = [(label, tokens) for label, tokens in self._spelt if len(tokens) == length]
            # Spellings that differ only in their last token, such as letters, share a row.
            starts = list(dict.fromkeys(tokens[:-1] for _, tokens in spelt))
            rows = [Continuation(p.tokens, list(start)) for p in prompts for start in starts]
            table = self.model.score(rows, [tokens[-1] for _, tokens in spelt])
            table = table.view(len(prompts), len(starts), len(spelt))
            for place, (label, tokens) in enumerate(spelt):
                own = table[:, starts.index(tokens[:-1]), place]
                scores[:, label] = scores[:, label].logaddexp(own)
        probs = scores.softmax(1).round(decimals=6).tolist()
        return [self._output(*pair) for pair in zip(prompts, probs, strict=True)]

    def feels_padding(self, tolerance: float) -> bool:
        """Return whether a prompt's scores change beside a longer one, as a few families' do."""
        short, long = (Continuation([token] * count, []) for token, count in ((1, 2), (2, 7)))
        lasts = [tokens[-1] for _, tokens in self._spelt]
        alone, beside = (self.model.score(rows, lasts)[0] for rows in ([short], [short, long]))
        return bool((alone - beside).abs().max() > tolerance * (1 + alone.abs().max()))

    def _spellings(self, label: str) -> list[tuple[int, ...]]:
        capital = label[:1].upper() + label[1:]
        texts = [label] if capital in self.labels else [label, capital]
        if self.model.causal and not self.model.tokenizer.chat_template:
            texts += [f" {text}" for text in texts]  # it goes on from the prompt's last word
        return sorted({tuple(self.model.encode(text)) for text in texts})

    def _output(self, prompt: Prompt, probs: list[float]) -> Output:
        return Output(
            probs=dict(zip(self.labels, probs, strict=True)),
            embedding=self._embedding(prompt, []),
            input_tokens=len(prompt.tokens),
            input_truncated=prompt.cut or None,
            output_tokens=1,
        )
