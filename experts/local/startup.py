"""Starting a `transformers` expert: load its model, give it a batcher, and warm it up."""

import logging
import os
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from experts.core.errors import SetupError
from experts.core.expert import Expert
from experts.core.parsing.parser import OutputParser
from experts.core.threads import on_a_passing_thread
from experts.core.types import Options
from experts.local.batching import BatchedExpert, Model
from experts.local.classifiers.classifier import Classifier, ImageEncoder, load_classifier
from experts.local.classifiers.fast_bert import Layers
from experts.local.classifiers.graphs import cuda_capture
from experts.local.classifiers.heads import WithHead, head_of
from experts.local.classifiers.int8 import require_onnx
from experts.local.classifiers.zero_shot import ZeroShot
from experts.local.devices import choose_device, cpu_thread, recover
from experts.local.language_model import load_language_model
from experts.local.loading import SAMPLE_TEXT, is_language_model, source_of
from experts.local.merge_files import experts_in, is_packed
from experts.local.prompted import LabelScorer, Writer, template_variables
from experts.specs.kinds import TransformersSpec

log = logging.getLogger(__name__)

FLOAT32_ROUNDING, COARSE_ROUNDING = 1e-4, 0.1  # as shares of a score
# Reading nearly fills a CPU with few tokens, and more are worth it only where padding is free.
# A GPU needs many more, and so does writing, which adds one token to each row at a time.
SMALL_BATCH_TOKENS = 256
UNPADDED_BATCH_TOKENS = 1024
LARGE_BATCH_TOKENS = 16384
MAX_PADDING = 1024  # tokens, which take a GPU about as long as starting another batch
GPU_BATCH_TEXTS = 1024  # so many that the tokens bound a batch


def start_model(spec: TransformersSpec, folder: Path, parser: OutputParser) -> Expert:
    # One thread tokenises faster than a GPU reads, and more would spin on the model's cores.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    source = source_of(spec.model, folder)
    if inside := ", ".join(experts_in(folder / source)):
        raise SetupError(f"{source} is a pack; name one of its experts: {inside}")
    if spec.precision == "int8" and is_packed(source):
        raise SetupError(
            f"`precision: int8` would copy the weights that {source} shares; "
            "use another precision, or the fine-tune itself"
        )
    start = _language_model if is_language_model(source) else _classifier
    # Loading leaves its thread with a team of OpenMP threads; see `cpu_thread`.
    return on_a_passing_thread(partial(start, spec, source, _device(spec), parser))


def _device(spec: TransformersSpec) -> torch.device:

    if spec.precision != "int8":
        return choose_device(spec.device)
    if spec.device not in ("auto", "cpu"):
        raise SetupError(f"`precision: int8` is for the CPU; on {spec.device}, use bfloat16")
    require_onnx()
    return choose_device("cpu")


def _classifier(
    spec: TransformersSpec, source: str, device: torch.device, parser: OutputParser
) -> Expert:

    task = parser.task
    if not parser.labels.names and task.answer != "number":
        raise SetupError(f"the task `{task.name}` needs a causal or seq2seq model")
    for key in sorted(spec.prompting & spec.model_fields_set):
        raise SetupError(f"`{key}` needs a causal or seq2seq model, and {source} is neither")
    if spec.hypothesis_template and (task.answer == "number" or task.option_letters):
        raise SetupError(f"`hypothesis_template` needs named labels, which `{task.name}` lacks")
    classifier = load_classifier(source, device, spec.precision, spec.max_input_tokens)
    skips_padding = classifier.layers is Layers.UNPADDED
    cpu_tokens = UNPADDED_BATCH_TOKENS if skips_padding else SMALL_BATCH_TOKENS
    model = _answering(classifier, spec, source, parser, _batch_tokens(spec, device, cpu_tokens))
    expert = _batched(spec, model, device, cpu_tokens)
    if classifier.layers is not Layers.GROUPED:  # whose groups skip most of it
        expert.max_padding = MAX_PADDING
    if isinstance(classifier.encoder, ImageEncoder):
        expert.max_prepared = 2 * spec.batch_size
    elif device.type != "cpu" and "batch_size" not in spec.model_fields_set:
        expert.batch_size = GPU_BATCH_TEXTS
    if device.type == "cpu":
        expert = replace(expert, thread=cpu_thread())
    if _feels_padding(expert, classifier.feels_padding, spec, source):
        if isinstance(model, ZeroShot):
            model.max_batch_tokens = 1
    elif device.type == "cuda":
        tolerance = _tolerance(spec)
        expert.thread.submit(
            classifier.use_graphs, tolerance, device, cuda_capture(device)
        ).result()
    expert.warm_up(classifier.encoder.sample())
    return expert


def _answering(
    classifier: Classifier, spec: TransformersSpec, source: str, parser: OutputParser, tokens: int
) -> Model:
    if spec.hypothesis_template:
        return ZeroShot(classifier, spec.hypothesis_template, parser, tokens)
    return WithHead(classifier, head_of(classifier, parser, source))


def _language_model(
    spec: TransformersSpec, source: str, device: torch.device, parser: OutputParser
) -> Expert:

    if spec.precision == "int8":
        raise SetupError(f"`precision: int8` is for classifiers, and {source} writes text")
    if spec.hypothesis_template:
        raise SetupError(f"`hypothesis_template` is for NLI models; give {source} a `prompt`")
    model = load_language_model(source, device, spec.precision)
    shared = (model, spec.prompt, spec.max_input_tokens, spec.embedding)
    variables = template_variables(spec.reasoning_effort)
    variables |= spec.extra_body.get("chat_template_kwargs", {})
    writes = parser.answer_pattern or variables.get("enable_thinking")
    if parser.task.answer == "label" and not writes:
        if spec.temperature:
            raise SetupError(
                "`temperature` is for a model that writes, and this one only scores the labels; "
                "leave it out, or set `answer_pattern` to have it write"
            )
        labels = parser.labels.spellings
        scorer = LabelScorer(*shared, variables | {"enable_thinking": False}, labels)
        expert = _batched(spec, scorer, device, SMALL_BATCH_TOKENS)
        _feels_padding(expert, scorer.feels_padding, spec, source)
    else:
        writer = Writer(*shared, variables, spec.max_output_tokens, spec.temperature)
        expert = _batched(spec, writer, device, LARGE_BATCH_TOKENS)
        expert = replace(expert, adapt=writer.adapt)
    expert.warm_up(SAMPLE_TEXT, Options(max_output_tokens=2))
    return expert


def _feels_padding(
    expert: BatchedExpert, test: Callable[[float], bool], spec: TransformersSpec, source: str
) -> bool:
    """Test whether padding changes its scores, and if so have it run one text at a time."""
    try:
        is_so = expert.thread.submit(test, _tolerance(spec)).result()
    except Exception as error:
        raise SetupError(f"the model failed its warm-up: {error}") from error
    if is_so:
        log.warning("%s answers differently when padded, so it runs one text at a time", source)
        expert.batch_size = 1
    return is_so


def _tolerance(spec: TransformersSpec) -> float:
    return FLOAT32_ROUNDING if spec.precision == "float32" else COARSE_ROUNDING


def _batched(
    spec: TransformersSpec,
    model: Model,
    device: torch.device,
    cpu_tokens: int,
) -> BatchedExpert:

    tokens = _batch_tokens(spec, device, cpu_tokens)
    return BatchedExpert(model, spec.batch_size, tokens, recover=partial(recover, device))


def _batch_tokens(spec: TransformersSpec, device: torch.device, cpu_tokens: int) -> int:
    return spec.max_batch_tokens or (cpu_tokens if device.type == "cpu" else LARGE_BATCH_TOKENS)
