"""Replaying CUDA graphs for small batches, whose time would go to launching kernels one by one.

A graph has one fixed shape. A batch is padded up to the smallest that holds it, and a larger batch
runs the plain model.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from experts.local.classifiers.int8 import Tensors

log = logging.getLogger(__name__)

TEXTS, TOKENS, MAX_TOKENS = (1, 8, 32, 128), (16, 32, 64), 4096

Logits = Callable[[Tensors], Tensor]
Replay = Callable[[], Tensor]  # runs the model on what its fixed inputs now hold
Capture = Callable[[Logits, Tensors], Replay]


@dataclass(frozen=True)
class _Graph:
    """The model at one shape."""

    inputs: Tensors  # on the device, and always the same tensors
    blank: Tensors  # on the host: the padding, with one real token a row so that none is NaN
    replay: Replay

    @torch.inference_mode()
    def __call__(self, batch: Tensors) -> Tensor:
        texts, tokens = batch["input_ids"].shape
        for name, fixed in self.inputs.items():
            padded = self.blank[name].clone()
            padded[:texts, :tokens] = batch[name]
            fixed.copy_(padded)
        return self.replay()[:texts].clone()


@dataclass(frozen=True)
class Graphs:
    """Gives a batch's logits, by a graph if one fits."""

    plain: Logits
    by_shape: dict[tuple[int, int], _Graph]  # the smallest first

    def __call__(self, batch: Tensors) -> Tensor:
        texts, tokens = batch["input_ids"].shape
        fitting = (
            g for (most, widest), g in self.by_shape.items() if texts <= most and tokens <= widest
        )
        return next(fitting, self.plain)(batch)


@torch.inference_mode()
def with_graphs(
    plain: Logits,
    sample: Tensors,
    limit: int,
    tolerance: float,
    device: torch.device,
    capture: Capture,
) -> Logits:
    """Capture each shape, and check it on the `sample`. If any fails, use none.

    The sample's first row must end in padding.
    """
    shapes = [s for s in product(TEXTS, TOKENS) if s[0] * s[1] <= MAX_TOKENS and s[1] <= limit]
    by_shape = {}
    try:
        for texts, tokens in sorted(shapes, key=lambda shape: -shape[0] * shape[1]):
            blank = {name: rows[:1, -1:].repeat(texts, tokens) for name, rows in sample.items()}
            blank["attention_mask"][:, 0] = 1
            inputs = {name: rows.to(device, copy=True) for name, rows in blank.items()}
            by_shape[texts, tokens] = graph = _Graph(inputs, blank, capture(plain, inputs))
            batch = {name: rows[:texts, : tokens - 1] for name, rows in sample.items()}
            wanted = plain(batch).double()
            if not (graph(batch) - wanted).abs().max() <= tolerance * (1 + wanted.abs().max()):
                raise ValueError("a graph's scores differ from the model's")
    except Exception as error:
        log.warning("It runs without CUDA graphs: %s", str(error).partition("\n")[0])
        return plain
    return Graphs(plain, dict(reversed(by_shape.items())))


def cuda_capture(device: torch.device) -> Capture:
    """Return a way to capture graphs that share their memory, since only one runs at a time."""
    pool = torch.cuda.graph_pool_handle()

    def capture(logits: Logits, inputs: Tensors) -> Replay:
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            logits(inputs)  # libraries set themselves up in their first run on a stream
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            output = logits(inputs)

        def replay() -> Tensor:
            with torch.cuda.device(device):
                graph.replay()
            return output

        return replay

    return capture
