"""The `transformers` kind's text and image classifiers."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import transformers
from PIL import Image

from experts.core.inputs import image_of, pair_of
from experts.core.types import Input
from experts.local.classifiers.fast_bert import take_shortcuts
from experts.local.classifiers.int8 import Tensors, quantize
from experts.local.loading import (
    SAMPLE_TEXT,
    load_model,
    load_tokenizer,
    loading,
    pad_token,
    positions,
)
from experts.local.merge_files import is_packed

_SHORT_TEXT = "A short one"


@dataclass
class TextEncoder:
    """Turns texts into a classifier's tensors."""

    tokenizer: Any
    limit: int
    pad: int | None = None  # in place of the tokenizer's padding token
    truncation: str = "longest_first"  # which text of a pair loses its end

    def sample(self) -> Input:
        return SAMPLE_TEXT

    def count_tokens(self, item: Input) -> int:
        return len(self._encode([item], self.limit).input_ids[0])

    def batch(self, inputs: Sequence[Input]) -> tuple[Tensors, list[bool]]:
        """The tensors, and whether each input was cut."""
        tensors = self._encode(inputs, self.limit, padding=len(inputs) > 1, return_tensors="pt")
        if "attention_mask" in tensors and not tensors.attention_mask.any(1).all():
            raise ValueError("this model's tokenizer makes no token of the text")
        if self.pad is not None and "attention_mask" in tensors:
            tensors.input_ids.masked_fill_(tensors.attention_mask == 0, self.pad)
        if tensors.input_ids.shape[1] < self.limit:
            return dict(tensors), [False] * len(inputs)
        longer = self._encode(inputs, self.limit + 1).input_ids
        return dict(tensors), [len(tokens) > self.limit for tokens in longer]

    def _encode(self, inputs: Sequence[Input], limit: int, **settings: Any) -> Any:
        pairs = [pair for item in inputs if (pair := pair_of(item))]
        if len(pairs) < len(inputs):
            raise ValueError("this model needs text or chat messages")
        texts = [tuple(pair) if len(pair) == 2 else pair[0] for pair in pairs]
        return self.tokenizer(texts, truncation=self.truncation, max_length=limit, **settings)


@dataclass
class ImageEncoder:
    """Turns images into a classifier's tensors."""

    processor: Any
    side: Any = 64  # of a sample, for a processor that does not resize; or (height, width)

    def sample(self) -> Input:
        size = (self.side, self.side) if isinstance(self.side, int) else tuple(self.side)[::-1]
        Image.new("RGB", size, "gray").save(file := io.BytesIO(), "PNG")
        return {"image": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}

    def count_tokens(self, item: Input) -> int:
        return 0  # they need no padding, so `batch_size` alone bounds a batch

    def batch(self, inputs: Sequence[Input]) -> tuple[Tensors, list[bool]]:
        tensors = self.processor([image_of(item) for item in inputs], return_tensors="pt")
        return dict(tensors), [False] * len(inputs)


@dataclass
class Classifier:
    """A model with a head, and the encoder of its inputs. `heads` says what its logits mean."""

    encoder: TextEncoder | ImageEncoder
    logits: Callable[[Tensors], torch.Tensor]
    labels: list[str]
    problem_type: str | None
    skips_padding: bool

    def read(self, inputs: Sequence[Input]) -> tuple[torch.Tensor, list[bool]]:
        """[inputs, labels] logits, and whether each input was cut."""
        tensors, cuts = self.encoder.batch(inputs)
        return self.logits(tensors).cpu().double(), cuts

    def feels_padding(self, tolerance: float) -> bool:
        """Whether a text's scores change beside a longer one, as those of a few families do."""
        if not isinstance(self.encoder, TextEncoder):
            return False
        alone = self.logits(self.encoder.batch([_SHORT_TEXT])[0])[0].float()
        try:
            beside = self.logits(self.encoder.batch([_SHORT_TEXT, SAMPLE_TEXT * 2])[0])[0].float()
        except ValueError:  # it has no padding token
            return True
        return bool((alone - beside).abs().max() > tolerance * (1 + alone.abs().max()))


def load_classifier(
    source: str, device: torch.device, precision: str, max_input_tokens: int | None
) -> Classifier:
    with loading(source):
        config = transformers.AutoConfig.from_pretrained(source)
        if precision == "int8" and getattr(config, "num_experts_per_tok", None):
            raise ValueError(
                "`precision: int8` fixes one path through a model, and this one routes"
            )
        load = partial(load_model, source=source, device=device, precision=precision)
        encoder: TextEncoder | ImageEncoder
        if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            model = load(transformers.AutoModelForImageClassification)
            processor = transformers.AutoImageProcessor.from_pretrained(source)
            encoder = ImageEncoder(
                processor, getattr(config, "image_size", None) or ImageEncoder.side
            )
        else:
            model = load(transformers.AutoModelForSequenceClassification)
            tokenizer = load_tokenizer(source)
            # Padding on the left would shift positions. XLNet needs it, and reads the last token.
            if getattr(config, "summary_type", None) != "last":
                tokenizer.padding_side = "right"
            limit = min(max_input_tokens or tokenizer.model_max_length, positions(model))
            encoder = TextEncoder(tokenizer, limit, pad_token(model))
        labels = [config.id2label[i] for i in range(config.num_labels)]
        skips_padding = take_shortcuts(model, shares_weights=is_packed(source))
        logits: Callable[[Tensors], torch.Tensor] = partial(_logits, model)
        if precision == "int8":
            logits = quantize(model, encoder.batch([encoder.sample()])[0])
        return Classifier(encoder, logits, labels, config.problem_type, skips_padding)


@torch.inference_mode()
def _logits(model: Any, batch: Tensors) -> torch.Tensor:
    moved = {
        name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, tensor in batch.items()
    }
    return model(**moved).logits
