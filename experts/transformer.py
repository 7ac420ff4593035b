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
        rows = logits.double().softmax(-1).round(decimals=6).tolist()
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
            loader, prepare = transformers.AutoModelForImageClassification, _images(source)
        else:
            loader = transformers.AutoModelForSequenceClassification
            prepare = _texts(source, config, max_input_tokens)
        model, loading = loader.from_pretrained(source, output_loading_info=True)
        model = model.to(device).eval()
    except (OSError, ValueError, RuntimeError, ImportError) as error:
        raise SetupError(f"cannot load {source}: {str(error).strip().splitlines()[0]}") from error
    if loading["missing_keys"]:
        raise SetupError(
            f"{source} has no trained weights for {min(loading['missing_keys'])}, so it would "
            "answer at random; use a model that was fine-tuned for classification"
        )
    if config.num_labels < 2:
        raise SetupError(f"{source} gives one score, not a probability for each class")
    return Classifier(model, prepare)


def _images(source: str) -> Callable[[Sequence[Input]], Any]:
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    return lambda inputs: processor([image_of(item) for item in inputs], return_tensors="pt")


def _texts(source: str, config: Any, limit: int | None) -> Callable[[Sequence[Input]], Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    limit = limit or min(
        tokenizer.model_max_length, getattr(config, "max_position_embeddings", 512)
    )

    def prepare(inputs: Sequence[Input]) -> Any:
        texts = [text_of(item) for item in inputs]
        if None in texts:
            raise ValueError("this model needs text or chat messages")
        return tokenizer(
            texts, padding=len(texts) > 1, truncation=True, max_length=limit, return_tensors="pt"
        )

    return prepare
