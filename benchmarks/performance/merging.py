"""The memory and time of merging without data, beside mergekit, on models with random weights.

MERGEKIT names mergekit's `mergekit-yaml`, installed in an environment of its own.

`foe merge` and mergekit 0.1.5 run the same recipes on small Llama models with random float32
weights. `ties` has a `density` of 0.2.

- "Tensors" is the peak resident memory, less that of a merge of tiny models, in units of the
  largest tensor. Memory-mapped files count toward it. mergekit maps its inputs, so the system could
  reclaim part of its figure.
- The seconds are for the whole command, including imports. Only `foe merge` waits for its files to
  reach the disk.
- The last two columns compare every weight of the two results. A few differ under `ties`. They are
  probably entries of equal size at the edge of what it keeps, but that is not confirmed.

    python -m venv mergekit && mergekit/bin/pip install mergekit

    MERGEKIT=mergekit/bin/mergekit-yaml python -m benchmarks DATA --only merging
"""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import torch
import transformers
import yaml
from safetensors.torch import load_file

from benchmarks.sets import FOE, METER, SCRATCH, table

WIDTH, TOKENS, LAYERS = 256, 36_000, 4
CASES = [("linear", 2), ("linear", 8), ("ties", 2), ("ties", 8)]
LARGEST_MB = WIDTH * TOKENS * 4 / 1e6


class Ran(NamedTuple):
    """The measurements of one merge."""

    peak_mb: float
    seconds: float


def run(data: Path) -> str:
    if "MERGEKIT" not in os.environ:
        sys.exit("Set MERGEKIT to the path of mergekit-yaml, in an environment of its own")
    tiny, large = _family("tiny", width=8, tokens=8), _family("large", WIDTH, TOKENS)
    ours_idle, theirs_idle, _ = _both(tiny, "ties", 2)
    rows = []
    for method, count in CASES:
        ours, theirs, differences = _both(large, method, count)
        above = (ours.peak_mb - ours_idle.peak_mb, theirs.peak_mb - theirs_idle.peak_mb)
        memory = [f"{mb / LARGEST_MB:.1f}" for mb in above]
        seconds = [f"{ours.seconds:.1f}", f"{theirs.seconds:.1f}"]
        ratio = f"{ours.seconds / theirs.seconds:.2f}"
        agreement = [f"{differences.max():.0e}", f"{(differences > 1e-6).sum():,}"]
        rows.append([f"`{method}`", str(count), *memory, *seconds, ratio, *agreement])
    header = ["Method", "Models", "Tensors, foe", "Tensors, mergekit", "foe s", "mergekit s"]
    size_mb = (large / "0/model.safetensors").stat().st_size / 1e6
    return (
        f"Each model is {size_mb:.0f} MB, and its largest tensor {LARGEST_MB:.0f} MB. On tiny "
        f"models foe takes {ours_idle.peak_mb:.0f} MB and {ours_idle.seconds:.1f} s,\nand mergekit "
        f"{theirs_idle.peak_mb:.0f} MB and {theirs_idle.seconds:.1f} s.\n\n"
    ) + table([*header, "Time ratio", "Largest difference", "Weights over 1e-6 apart"], rows)


def _family(name: str, width: int, tokens: int) -> Path:
    """Model 0 is the base."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": tokens}
    sizes |= {"tie_word_embeddings": True}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=LAYERS, num_attention_heads=2)
    model, folder = transformers.LlamaForCausalLM(config), Path(SCRATCH.name, f"merging-{name}")
    base = [parameter.data for parameter in model.parameters()]
    for k in range(max(count for _, count in CASES) + 1):
        model.save_pretrained(folder / str(k))
        for parameter, start in zip(model.parameters(), base, strict=True):
            parameter.data = start + 0.002 * torch.randn_like(start)
    os.sync()  # or the first merges would wait for these writes
    return folder


def _both(family: Path, method: str, count: int) -> tuple[Ran, Ran, torch.Tensor]:
    models = [
        {"model": str(family / str(k)), "parameters": {"weight": k}} for k in range(1, count + 1)
    ]
    keys = {"merge_method": method, "models": models}
    if method == "ties":
        keys |= {"base_model": str(family / "0"), "parameters": {"density": 0.2}}
    (recipe := family / "recipe.yaml").write_text(yaml.safe_dump(keys))
    ours, theirs = family / "foe", family / "mergekit"
    foe = _measure(FOE, "merge", recipe, "-o", ours)
    mergekit = _measure(os.environ["MERGEKIT"], recipe, theirs, "--no-copy-tokenizer", "--quiet")
    a, b = _take(ours), _take(theirs)
    return foe, mergekit, torch.cat([(a[name] - b[name]).abs().flatten() for name in a])


def _measure(*command: str | Path) -> Ran:
    started = time.perf_counter()
    peak_kb = subprocess.check_output([sys.executable, "-c", METER, *command]).split()[-1]
    return Ran(int(peak_kb) * 1024 / 1e6, time.perf_counter() - started)


def _take(folder: Path) -> dict[str, torch.Tensor]:
    shards = [load_file(path, backend="pread") for path in folder.glob("*.safetensors")]
    shutil.rmtree(folder)
    return {name: tensor for shard in shards for name, tensor in shard.items()}
