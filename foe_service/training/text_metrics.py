"""How good each expert's text is, for the task `generate`."""

import math
from collections.abc import Callable, Sequence
from numbers import Real

from experts.core.errors import SetupError
from experts.core.parsing.answers import canonical, is_call, is_worked, json_in, spelt
from experts.core.types import Output
from experts.python.loading import load_function
from foe_service.config.loader import Config
from foe_service.core.errors import shorten
from foe_service.data.records import Record

# An expert's name, its usable output, and the record.
Metric = Callable[[str, Output, Record], float]

GRADED = ("rouge2", "rougeL", "chrf")
NEED_TARGETS = ("exact_match", "agreement", *GRADED)
FROM_0_TO_1 = (*NEED_TARGETS, "domain")


def metric_for(config: Config, records: Sequence[Record]) -> str:
    """The config's metric, or else the one that the records are made for."""
    outputs = (output for record in records for output in (record.outputs or {}).values())
    if records[0].by_reference and config.settings.metric not in GRADED:
        is_judged = any(output and output.agrees is not None for output in outputs)
        return "agreement" if is_judged else "exact_match"
    if config.settings.metric not in (None, "agreement"):
        return str(config.settings.metric)
    if any(output and output.score is not None for output in outputs):
        return "recorded"
    if targets := [record.target for record in records if record.target is not None]:
        is_short = config.settings.answer_pattern or all(map(is_worked, targets))
        return "exact_match" if is_short else "chrf"
    if any(record.domain is not None for record in records):
        return "domain"
    raise records[0].error(
        "there is nothing to learn from: give rows a `target` or a `domain`, or outputs a `score`, "
        "or name a `reference` to agree with, or name a `judge` in the config and collect again"
        + records[0].hint("target")
    )


def load_metric(name: str, config: Config) -> Metric:
    if name == "recorded":
        return lambda expert, output, record: math.nan if output.score is None else output.score
    if name == "domain":
        domains = {
            name: config.experts[s.expert].domain or s.expert for name, s in config.samples.items()
        }
        return lambda expert, output, record: domains[expert] == _needed(record, "domain", name)
    if name in NEED_TARGETS:
        return _against_target(name, config)
    return _users_metric(name, config)


def _against_target(name: str, config: Config) -> Metric:
    compare = _comparison(name)

    def metric(expert: str, output: Output, record: Record) -> float:
        answer, target = output.label or "", _needed(record, "target", name)
        if record.by_reference:
            for verdict in (output.score, answer == target or None, output.agrees):
                if verdict is not None:
                    return verdict
        if is_call(answer) or is_call(target):
            return canonical(answer) == canonical(target)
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
        return lambda answer, target: canonical(answer) == canonical(target)
    if name == "chrf":
        from sacrebleu.metrics.chrf import CHRF

        chrf = CHRF()
        return lambda answer, target: chrf.sentence_score(answer, [target]).score / 100
    from rouge_score.rouge_scorer import RougeScorer
    from rouge_score.tokenizers import DefaultTokenizer

    rouge = RougeScorer([name], tokenizer=DefaultTokenizer(use_stemmer=True))
    return lambda answer, target: rouge.score(target, answer)[name].fmeasure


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
