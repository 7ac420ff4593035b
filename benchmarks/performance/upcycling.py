"""The memory that upcycling takes, in units of one dense layer, on models with random weights.

`upcycle` merges copies of a Llama model of width 1,024, with random float32 weights. With `hidden`,
each expert has 4 prompts of 32 tokens. Memory is the command's peak resident memory, less that of
the same merge of tiny models in the same run. Both sizes are in units of one dense layer.
"""

import subprocess
import sys
from pathlib import Path

import torch
import transformers
import yaml
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.sets import FOE, METER, SCRATCH, table

WIDTH, TOKENS = 1024, 32_000
PROMPTS, PROMPT_TOKENS = 4, 32  # for each expert
CASES = [("random", 2, 2), ("random", 6, 4), ("hidden", 2, 2), ("hidden", 6, 4)]


def run(data: Path) -> str:
    tiny, _ = _model(width=16, layers=2)
    idle_mb = {mode: _peak_mb(tiny, mode, 2) for mode in ("random", "hidden")}
    large = {layers: _model(WIDTH, layers) for layers in {layers for _, layers, _ in CASES}}
    rows = []
    for mode, layers, experts in CASES:
        folder, layer_mb = large[layers]
        above_mb = _peak_mb(folder, mode, experts) - idle_mb[mode]
        result_mb = (folder.parent / "upcycled/model.safetensors").stat().st_size / 1e6
        sizes = [f"{mb / layer_mb:.1f}" for mb in (result_mb, above_mb)]
        rows.append([f"`{mode}`", str(layers), str(experts), *sizes])
    header = ["`gate_mode`", "Layers", "Experts", "The result, in layers", "Memory, in layers"]
    return (
        f"A dense layer is {layer_mb:.0f} MB, and the embeddings {WIDTH * TOKENS * 4 / 1e6:.0f} "
        f"MB. On tiny models the merge takes {idle_mb['hidden']:.0f} MB.\n\n"
    ) + table(header, rows)


def _model(width: int, layers: int) -> tuple[Path, float]:
    """Its folder, and the megabytes of one of its layers."""
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "vocab_size": TOKENS}
    sizes |= {"num_hidden_layers": layers, "num_attention_heads": 8, "tie_word_embeddings": True}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
    model.save_pretrained(folder := Path(SCRATCH.name, f"dense-{width}-{layers}"))
    words = Tokenizer(models.WordLevel({str(i): i for i in range(1000)}, "0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    return folder, sum(each.nbytes for each in model.model.layers[0].parameters()) / 1e6


def _peak_mb(model: Path, mode: str, count: int) -> float:
    """Each expert is read from the disk anew, so copies take what fine-tunes would."""
    experts = [{"source_model": str(model)} for _ in range(count)]
    for expert in experts if mode == "hidden" else ():
        drawn = torch.randint(1000, (PROMPTS, PROMPT_TOKENS)).tolist()
        expert["positive_prompts"] = [" ".join(map(str, row)) for row in drawn]
    keys = {"base_model": str(model), "gate_mode": mode, "experts": experts}
    (recipe := model.parent / "upcycling.yaml").write_text(yaml.safe_dump(keys))
    command = [FOE, "merge", recipe, "-o", model.parent / "upcycled"]
    peak_kb = subprocess.check_output([sys.executable, "-c", METER, *command]).split()[-1]
    return int(peak_kb) * 1024 / 1e6
