"""How good each expert's text is, for the task `generate`."""

import math
import re
from collections.abc import Callable
from itertools import chain
from numbers import Real
from unicodedata import category, normalize

from experts.core.errors import SetupError
from experts.core.parsing.answers import is_call, is_same, json_in, spelt
from experts.core.types import Output
from experts.python import load_function
from foe_service.config.loader import Config
from foe_service.core.errors import shorten
from foe_service.data.records import Record
from fuser.vocabulary import UNSPACED

# An expert's name, its usable output, and the record.
Metric = Callable[[str, Output, Record], float]

GRADED = ("rouge2", "rougeL", "chrf")
NEED_TARGETS = ("exact_match", "agreement", *GRADED)
FROM_0_TO_1 = (*NEED_TARGETS, "domain")


def load_metric(name: str, config: Config, by_reference: bool = False) -> Metric:
    if name == "recorded":
        return lambda expert, output, record: math.nan if output.score is None else output.score
    if name == "domain":
        domains = {
            name: config.experts[s.expert].domain or s.expert for name, s in config.calls.items()
        }
        return lambda expert, output, record: domains[expert] == _needed(record, "domain", name)
    if name in NEED_TARGETS:
        return _against_target(name, config, by_reference)
    return _users_metric(name, config)


def _against_target(name: str, config: Config, by_reference: bool) -> Metric:
    compare = _comparison(name)

    def metric(expert: str, output: Output, record: Record) -> float:
        answer, target = output.label or "", _needed(record, "target", name)
        if by_reference:
            for verdict in (output.score, answer == target or None, output.agrees):
                if verdict is not None:
                    return verdict
        if is_call(answer) or is_call(target):
            return is_same(answer, target)
        if None not in (values := (json_in(answer), json_in(target))):
            return compare(*map(spelt, values))
        # The pattern may also match within a target that is the short answer already.
        targets = {target, config.plain_parser.answer_in_target(target)}
        return max(compare(answer, each) for each in targets)

    return metric


def _needed(record: Record, key: str, metric: str) -> str:
    if getattr(record, key) is None:
        raise record.error(f"this row has no `{key}`, which the metric `{metric}` needs")
    return getattr(record, key)


def _comparison(name: str) -> Callable[[str, str], float]:
    if name not in GRADED:
        return is_same
    if name == "chrf":
        from sacrebleu.metrics.chrf import CHRF

        chrf = CHRF()
        return lambda answer, target: chrf.sentence_score(answer, [target]).score / 100
    from rouge_score.rouge_scorer import RougeScorer

    rouge = RougeScorer([name], tokenizer=_AnyScript())
    return lambda answer, target: rouge.score(target, answer)[name].fmeasure


class _AnyScript:
    """Splits a text of any script into words for ROUGE. English is stemmed, as it is there."""

    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._english = DefaultTokenizer(use_stemmer=True).tokenize

    def tokenize(self, text: str) -> list[str]:
        stems = (self._english(word) if word.isascii() else [word] for word in words_in(text))
        return list(chain.from_iterable(stems))


def words_in(text: str) -> list[str]:
    """Split a text into words, in lower case. Where a script has no spaces, each letter is one."""
    kept = (c if category(c)[0] in "LMN" else " " for c in normalize("NFKC", text).casefold())
    return re.sub(f"[{UNSPACED}]", r" \g<0> ", "".join(kept)).split()


def _users_metric(name: str, config: Config) -> Metric:
    try:
        function = load_function(name, config.folder)
    except SetupError as error:
        raise config.error(("metric",), f"metric: {error}") from error

    def metric(expert: str, output: Output, record: Record) -> float:
        try:
            quality = function(output.text, record.to_json(record.path.parent))
        except Exception as error:
            raise record.error(f"the metric raised {error!r} on the text of {expert}") from error
        quality = quality.item() if hasattr(quality, "item") else quality
        if not isinstance(quality, Real) or not math.isfinite(quality):
            raise record.error(f"the metric gave {shorten(quality)}, not a finite number")
        return float(quality)

    return metric
