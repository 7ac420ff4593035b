"""The `transformers` kind's text and image classifiers."""

import base64
import io
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image

from experts.core.inputs import image_of, pair_of
from experts.core.types import Input
from experts.local.batching import Prepared
from experts.local.classifiers.fast_bert import Layers, take_shortcuts
from experts.local.classifiers.graphs import Capture, with_graphs
from experts.local.classifiers.int8 import Tensors, quantize
from experts.local.classifiers.padding import to_round_up
from experts.local.classifiers.word_cache import WordCache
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


class Tokenised(NamedTuple):
    """One text, or one pair, as a model reads it."""

    rows: dict[str, list[int]]  # such as `input_ids`, with no padding and no mask
    is_cut: bool


@dataclass
class TextEncoder:
    """Turns texts into a classifier's tensors."""

    tokenizer: Any
    limit: int
    pad: int | None = None  # in place of the tokenizer's padding token
    truncation: str = "longest_first"  # which text of a pair loses its end

    def sample(self) -> Input:
        return SAMPLE_TEXT

    def prepare(self, inputs: Sequence[Input]) -> list[Prepared]:
        """Tokenise them together. One token more than fits shows which are too long."""
        pairs = [pair for item in inputs if (pair := pair_of(item))]
        if len(pairs) < len(inputs):
            raise ValueError("this model needs text or chat messages")
        texts = [tuple(pair) if len(pair) == 2 else pair[0] for pair in pairs]
        prepared = []
        for text, rows in zip(texts, self._encode(texts, self.limit + 1), strict=True):
            if is_cut := len(rows["input_ids"]) > self.limit:
                (rows,) = self._encode([text], self.limit)
            if not rows["input_ids"]:
                raise ValueError("this model's tokenizer makes no token of the text")
            prepared.append(Prepared(Tokenised(rows, is_cut), len(rows["input_ids"])))
        return prepared

    def collate(self, batch: Sequence[Tokenised]) -> tuple[Tensors, list[bool]]:
        """Return the padded tensors, and whether each input was cut."""
        tokenizer, lengths = self.tokenizer, np.array([len(t.rows["input_ids"]) for t in batch])
        real = np.arange(lengths.max()) < lengths[:, None]
        real = real[:, ::-1] if tokenizer.padding_side == "left" else real
        has_mask = "attention_mask" in tokenizer.model_input_names
        pad = self.pad if has_mask and self.pad is not None else tokenizer.pad_token_id
        if pad is None and not real.all():
            raise ValueError("this model has no padding token")
        arrays = {"attention_mask": real.astype(np.int64)} if has_mask else {}
        for name in batch[0].rows:
            filler = (pad or 0) if name == "input_ids" else tokenizer.pad_token_type_id
            arrays[name] = np.full(real.shape, filler, np.int64)
            tokens = chain.from_iterable(text.rows[name] for text in batch)
            arrays[name][real] = np.fromiter(tokens, np.int64)
        tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
        return tensors, [text.is_cut for text in batch]

    def batch(self, inputs: Sequence[Input]) -> tuple[Tensors, list[bool]]:
        return self.collate([each.data for each in self.prepare(inputs)])

    @cached_property
    def _words(self) -> WordCache | None:
        return WordCache.of(self.tokenizer.backend_tokenizer)

    def _encode(self, texts: list[Any], limit: int) -> list[dict[str, list[int]]]:
        tokenizer = self.tokenizer
        if not tokenizer.is_fast:  # written in Python
            settings = {"truncation": self.truncation, "max_length": limit}
            columns = dict(tokenizer(texts, return_attention_mask=False, **settings))
            return [
                dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)
            ]
        has_types = "token_type_ids" in tokenizer.model_input_names
        if self._words and self._words.takes(texts):
            rows = self._words.encode(texts, limit, tokenizer.truncation_side)
            if has_types:
                return [{"input_ids": ids, "token_type_ids": [0] * len(ids)} for ids in rows]
            return [{"input_ids": ids} for ids in rows]
        backend = tokenizer.backend_tokenizer  # which is a third quicker when it finds no offsets
        backend.enable_truncation(
            limit, strategy=self.truncation, direction=tokenizer.truncation_side
        )
        backend.no_padding()
        encodings = backend.encode_batch_fast(texts)
        if has_types:
            return [{"input_ids": each.ids, "token_type_ids": each.type_ids} for each in encodings]
        return [{"input_ids": each.ids} for each in encodings]


@dataclass
class ImageEncoder:
    """Turns images into a classifier's tensors."""

    processor: Any
    side: Any = 64  # of a sample, for a processor that does not resize; or (height, width)

    def sample(self) -> Input:
        size = (self.side, self.side) if isinstance(self.side, int) else tuple(self.side)[::-1]
        Image.new("RGB", size, "gray").save(file := io.BytesIO(), "PNG")
        return {"image": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}

    def prepare(self, inputs: Sequence[Input]) -> list[Prepared]:
        """Decode and resize them. They need no padding, so `batch_size` alone bounds a batch."""
        images = (self.processor([image_of(item)], return_tensors="pt") for item in inputs)
        return [Prepared(dict(tensors), 0) for tensors in images]

    def collate(self, batch: Sequence[Tensors]) -> tuple[Tensors, list[bool]]:
        tensors = {name: torch.cat([image[name] for image in batch]) for name in batch[0]}
        return tensors, [False] * len(batch)

    def batch(self, inputs: Sequence[Input]) -> tuple[Tensors, list[bool]]:
        return self.collate([each.data for each in self.prepare(inputs)])


@dataclass
class Classifier:
    """A model with a head, and the encoder of its inputs. `heads` says what its logits mean."""

    encoder: TextEncoder | ImageEncoder
    logits: Callable[[Tensors], torch.Tensor]
    labels: list[str]
    problem_type: str | None
    layers: Layers

    def read(self, batch: Sequence[Any]) -> tuple[torch.Tensor, list[bool]]:
        """Return the [inputs, labels] logits of prepared inputs, and whether each was cut."""
        spare = to_round_up(len(batch)) if self.layers is Layers.GROUPED else 0
        tensors, cuts = self.encoder.collate([batch[0]] * spare + list(batch))
        return self.logits(tensors)[spare:].cpu().double(), cuts[spare:]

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

    def use_graphs(self, tolerance: float, device: torch.device, capture: Capture) -> None:
        """Replay graphs from now on, if its layers have fixed shapes."""
        if self.layers is Layers.GROUPED and isinstance(self.encoder, TextEncoder):
            sample, _ = self.encoder.batch([_SHORT_TEXT, SAMPLE_TEXT * 2])
            if "attention_mask" in sample and not sample["attention_mask"][0, -1]:
                terms = self.encoder.limit, tolerance, device, capture
                self.logits = with_graphs(self.logits, sample, *terms)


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
        layers = take_shortcuts(model, shares_weights=is_packed(source))
        logits: Callable[[Tensors], torch.Tensor] = partial(_logits, model, layers)
        if precision == "int8":
            logits = quantize(model, encoder.batch([encoder.sample()])[0])
        return Classifier(encoder, logits, labels, config.problem_type, layers)


@torch.inference_mode()
def _logits(model: Any, layers: Layers, batch: Tensors) -> torch.Tensor:
    moved = {
        name: tensor.to(model.device, model.dtype if tensor.is_floating_point() else None)
        for name, tensor in batch.items()
    }
    if layers is Layers.GROUPED and "attention_mask" in batch:  # they read its lengths on the host
        moved["attention_mask"] = batch["attention_mask"]
    return model(**moved).logits
