"""The `transformers` kind: text and image classifiers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from experts.inputs import image_of, text_of
from experts.types import Input, Output, SetupError


@dataclass
class Classifier:
    model: Any
    prepare: Callable[[Sequence[Input]], Any]

    @property
    def labels(self) -> list[str]:
        return [self.model.config.id2label[i] for i in range(self.model.config.num_labels)]

    def __call__(self, inputs: Sequence[Input]) -> list[Output]:
        with torch.inference_mode():
            logits = self.model(**self.prepare(inputs).to(self.model.device)).logits
        labels = self.labels
        rows = logits.cpu().double().softmax(-1).round(decimals=6).tolist()
        return [Output(probs=dict(zip(labels, row, strict=True))) for row in rows]


def choose_device(device: str) -> str:
    if device == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device.startswith("cuda") and not torch.cuda.is_available():
        raise SetupError(f"`device` is {device}, but torch finds no GPU; use `device: auto`")
    return device


def load_classifier(source: str, device: str, max_input_tokens: int | None) -> Classifier:
    transformers.logging.disable_progress_bar()
    device = choose_device(device)
    try:
        config = transformers.AutoConfig.from_pretrained(source)
        if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            model = _model(transformers.AutoModelForImageClassification, source)
            prepare = _images(source)
        else:
            model = _model(transformers.AutoModelForSequenceClassification, source)
            prepare = _texts(source, model, max_input_tokens)
        return Classifier(model.to(device).eval(), prepare)
    except Exception as error:  # each library that reads a model's files has errors of its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(f"cannot load {source}: {cause}") from error


def _model(loader: Any, source: str) -> Any:
    # Half precision is slow on a CPU, and would make answers depend on the device and the batch.
    model, loading = loader.from_pretrained(source, dtype=torch.float32, output_loading_info=True)
    if loading["missing_keys"]:
        raise ValueError(
            f"it has no trained weights for {min(loading['missing_keys'])}, so it would "
            "answer at random; use a model that was fine-tuned for classification"
        )
    if model.config.num_labels < 2:
        raise ValueError("it gives one score, not a probability for each class")
    return model


def _images(source: str) -> Callable[[Sequence[Input]], Any]:
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    return lambda inputs: processor([image_of(item) for item in inputs], return_tensors="pt")


def _texts(source: str, model: Any, limit: int | None) -> Callable[[Sequence[Input]], Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of no files
        raise ValueError("it has no tokenizer; save the tokenizer into the model's folder")
    limit = min(limit or tokenizer.model_max_length, _positions(model))

    def prepare(inputs: Sequence[Input]) -> Any:
        texts = [text_of(item) for item in inputs]
        if None in texts:
            raise ValueError("this model needs text or chat messages")
        return tokenizer(
            texts, padding=len(texts) > 1, truncation=True, max_length=limit, return_tensors="pt"
        )

    return prepare


def _positions(model: Any) -> int:
    """How many tokens the model can read. Many tokenizers are saved without that number."""
    positions = getattr(model.config, "max_position_embeddings", 0)
    # RoBERTa and its kin count positions from after the padding index.
    padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1)
    return positions - padding - 1 if positions > 0 else 512
