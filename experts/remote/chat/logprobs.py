"""Label probabilities, from the alternatives to the token that begins a model's answer."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import accumulate

from pydantic import BaseModel

from experts.core.parsing.parser import OutputParser
from experts.core.parsing.thinking import CLOSING
from experts.core.types import Output

MIN_LOGPROB = -30.0  # -9999 stands for "very unlikely", and would swamp a mean
_END_TOKEN = re.compile(r"<[^<>\s]+>")  # some servers list it among the tokens
_DECORATION = " \t\r\n*\"'`()[].:$"


class Token(BaseModel):
    """One token of a reply, with its log-probability and its alternatives."""

    token: str = ""
    logprob: float | None = None
    top_logprobs: list["Token"] | None = None

    @property
    def bounded_logprob(self) -> float:
        is_real = self.logprob is not None and self.logprob > MIN_LOGPROB
        return min(self.logprob or 0, 0) if is_real else MIN_LOGPROB


def answer_tokens(tokens: list[Token], thinking: str | None, answer: str) -> list[Token]:
    """Return the tokens of the answer. A reply's may cover its thinking, even if hidden."""
    if thinking is not None and not answer:
        return []
    texts, answer = [token.token for token in tokens], answer.rstrip()
    whole = "".join(texts)
    unended = "".join(texts[:-1]) if texts and _END_TOKEN.fullmatch(texts[-1]) else whole
    if answer and unended.rstrip().endswith(answer):
        start = len(unended.rstrip()) - len(answer)
    elif CLOSING in whole and CLOSING not in answer:  # tokens may spell half characters
        start = whole.index(CLOSING) + len(CLOSING)
    else:
        return tokens if thinking is None else []
    ends = accumulate(map(len, texts))
    return [token for token, end in zip(tokens, ends, strict=True) if end > start]


class LabelWeigher:
    """The spellings that one expert may give labels in."""

    def __init__(self, parser: OutputParser, mapped: Iterable[str]) -> None:
        self._parser = parser
        self._names = [*mapped, *parser.labels.names]

    def weigh(self, output: Output, tokens: Sequence[Token]) -> Output:
        """The output with `probs` where the tokens give them. Else its text stands as it is."""
        if output.confidence is None:
            return output
        plain = replace(output, confidence=math.exp(output.confidence))
        answer = self._of_answer(tokens)
        if not answer or not answer[0].top_logprobs or not (names := self._begun(answer[0].token)):
            return plain
        # "A good guess is B" begins with a label too. Only a lone token may be half of one.
        first, said = answer[0], self._parser.align(output).label
        if said not in names and (len(tokens) > 1 or len(names) > 1):
            return plain
        weights: dict[str, float] = defaultdict(float)
        for token in {t.token: t for t in [first, *(first.top_logprobs or [])]}.values():
            if token.bounded_logprob > MIN_LOGPROB:
                shares = self._shares(answer, said) if token.token == first.token else None
                begun = self._begun(token.token)
                for label, name in begun.items():
                    share = shares[label] if shares else 1 / len(begun)
                    weights[name] += share * math.exp(token.bounded_logprob)
        if not (total := sum(weights.values())):
            return plain
        probs = {name: round(weight / total, 6) for name, weight in weights.items()}
        return replace(output, probs=probs, confidence=None)

    def _shares(self, answer: Sequence[Token], said: str | None) -> dict[str, float] | None:
        """Share the first token out among the labels that it begins, by the tokens after it."""
        if len(labels := self._begun(text := answer[0].token)) == 1:
            return None
        sureness = 1.0
        for token in answer[1:]:
            sureness *= math.exp(token.bounded_logprob)
            if len(self._begun(text := text + token.token)) <= 1:
                break
        others = (1 - sureness) / (len(labels) - 1)
        return {label: sureness if label == said else others for label in labels}

    def _of_answer(self, tokens: Sequence[Token]) -> Sequence[Token]:
        """Return the tokens from the answer's first on."""
        if (start := self._parser.answer_start("".join(t.token for t in tokens))) is None:
            return []
        end = 0
        for place, token in enumerate(tokens):
            if (end := end + len(token.token)) > start and token.token.strip(_DECORATION):
                return tokens[place:]
        return []

    def _begun(self, text: str) -> dict[str, str]:
        """Return the labels that this text begins, each with a spelling of it."""
        labels, piece = self._parser.labels, text.strip(_DECORATION)
        # "1" may be a label and also begin "10"; the text then says which, and `weigh` checks it.
        names = [n for n in self._names if piece and n.casefold().startswith(piece.casefold())]
        begun = {labels.match(name): name for name in reversed(names)}
        if len(begun) != 1 and (label := labels.find(piece)):
            return {label: piece}
        return begun
