"""Loading a model and its tokenizer with transformers, and saying plainly why one won't load."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from experts.core.errors import SetupError
from experts.local.devices import in_turn
from experts.local.emr import load_packed
from experts.local.merge_files import is_packed

SAMPLE_TEXT = "A short sentence, to warm the model up."
HAS_ROUTERS = "foe_routers"  # in the config.json of a weight-ensembling mixture of experts
_LANGUAGE_MODELS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


@contextmanager
def loading(source: str) -> Iterator[None]:
    transformers.logging.disable_progress_bar()
    # Its advice is for a model's author. What matters to a user, such as missing weights, we check.
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # each library that reads a model's files has errors of its own
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise SetupError(f"cannot load {source}: {cause}") from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def source_of(model: str, folder: Path) -> str:
    """The path, if `model` names a folder from `folder`. Otherwise it is a name on the hub."""
    local = folder / Path(model).expanduser()
    if not local.is_dir() and model.startswith((".", "/", "~")):
        raise SetupError(f"the model folder {local} does not exist")
    return str(local) if local.is_dir() else model


def is_language_model(source: str) -> bool:
    with loading(source):
        architectures = transformers.AutoConfig.from_pretrained(source).architectures
    return any(name.endswith(_LANGUAGE_MODELS) for name in architectures or ())


def load_model(loader: Any, source: str, device: torch.device, precision: str) -> Any:
    dtype = torch.float32 if precision == "int8" else getattr(torch, precision)
    if is_packed(source):
        model, report = load_packed(loader, Path(source), device, dtype)
    else:
        model, report = loader.from_pretrained(source, dtype=dtype, output_loading_info=True)
    if report["missing_keys"]:
        raise ValueError(
            f"it has no trained weights for {min(report['missing_keys'])}, so it would "
            "answer at random; use a model that was fine-tuned for the task"
        )
    if getattr(model.config, HAS_ROUTERS, False):
        from experts.local.wemoe import load_routers

        if precision == "int8":
            raise ValueError("`precision: int8` needs fixed weights, and these vary with the input")
        load_routers(model, source)
    if device.type == "cpu":
        # `generate` calls the encoder by itself.
        for part in [model, model.get_encoder()] if model.config.is_encoder_decoder else [model]:
            part.forward = in_turn(part.forward)
    else:
        # cuDNN plans anew for each shape of batch, which takes far longer than the batch itself.
        torch.backends.cuda.enable_cudnn_sdp(False)
    return model.to(device).eval()


def load_tokenizer(source: str) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes of no files
        raise ValueError("it has no tokenizer; save the tokenizer into the model's folder")
    return tokenizer


def positions(model: Any) -> int:
    """How many tokens the model can read. Many tokenizers are saved without that number."""
    count = getattr(model.config.get_text_config(), "max_position_embeddings", 0)
    # RoBERTa and its kin count positions from after the padding index.
    padding = getattr(getattr(model.base_model, "embeddings", None), "padding_idx", -1)
    return count - padding - 1 if count > 0 else 512


def pad_token(model: Any) -> int:
    """The model's own, by which some find a text's end. The tokenizer's may be another."""
    config = model.config.get_text_config()
    pad = getattr(config, "pad_token_id", None)
    return pad if pad is not None and 0 <= pad < getattr(config, "vocab_size", pad + 1) else 0
