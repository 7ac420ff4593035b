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
        first = self._first_of_answer(tokens)
        if first is None or (name := self._name(first.token)) is None:
            return plain
        # "A good guess is B" begins with a label too. Only a lone token may be half of one.
        said = self._parser.align(output).label
        if said != self._parser.labels.find(name) and len(tokens) > 1:
            return plain
        weights: dict[str, float] = defaultdict(float)
        for token in {t.token: t for t in [first, *(first.top_logprobs or [])]}.values():
            if token.bounded_logprob > MIN_LOGPROB and (name := self._name(token.token)):
                weights[name] += math.exp(token.bounded_logprob)
        if not first.top_logprobs or not (total := sum(weights.values())):
            return plain
        probs = {name: round(weight / total, 6) for name, weight in weights.items()}
        return replace(output, probs=probs, confidence=None)

    def _first_of_answer(self, tokens: Sequence[Token]) -> Token | None:
        if (start := self._parser.answer_start("".join(t.token for t in tokens))) is None:
            return None
        end = 0
        for token in tokens:
            if (end := end + len(token.token)) > start and token.token.strip(_DECORATION):
                return token
        return None

    def _name(self, token: str) -> str | None:
        """The spelling that this token is, or begins, if that points to one label."""
        labels, piece = self._parser.labels, token.strip(_DECORATION)
        names = [
            name for name in self._names if piece and name.casefold().startswith(piece.casefold())
        ]
        if len({labels.find(name) for name in names}) == 1:
            return names[0]
        # "1" may be a label and also begin "10"; the text then says which, and `weigh` checks it.
        return piece if labels.find(piece) else None
