"""The `transformers` kind's text and image classifiers."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from experts.inputs import image_of, text_of
from experts.pretrained import load_model, load_tokenizer, loading, positions
from experts.types import Input, Output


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


def load_classifier(source: str, device: str, max_input_tokens: int | None) -> Classifier:
    with loading(source):
        config = transformers.AutoConfig.from_pretrained(source)
        if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            model = load_model(transformers.AutoModelForImageClassification, source, device)
            prepare = _images(source)
        else:
            model = load_model(transformers.AutoModelForSequenceClassification, source, device)
            prepare = _texts(source, model, max_input_tokens)
        if model.config.num_labels < 2:
            raise ValueError("it gives one score, not a probability for each class")
        return Classifier(model, prepare)


def _images(source: str) -> Callable[[Sequence[Input]], Any]:
    processor = transformers.AutoImageProcessor.from_pretrained(source)
    return lambda inputs: processor([image_of(item) for item in inputs], return_tensors="pt")


def _texts(source: str, model: Any, limit: int | None) -> Callable[[Sequence[Input]], Any]:
    tokenizer = load_tokenizer(source)
    limit = min(limit or tokenizer.model_max_length, positions(model))

    def prepare(inputs: Sequence[Input]) -> Any:
        texts = [text_of(item) for item in inputs]
        if None in texts:
            raise ValueError("this model needs text or chat messages")
        return tokenizer(
            texts, padding=len(texts) > 1, truncation=True, max_length=limit, return_tensors="pt"
        )

    return prepare
