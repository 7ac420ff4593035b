"""The settings of the `transformers` kind."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from experts.base_spec import Spec
from experts.batching import BatchedExpert, Model
from experts.merging.emr.layout import experts_in, files_shared_by, is_packed
from experts.reader import Reader
from experts.threads import on_a_passing_thread
from experts.types import Expert, Input, Options, SetupError

if TYPE_CHECKING:
    import torch

# Reading nearly fills a CPU with few tokens, and more are worth it only where padding is free.
# A GPU needs many more, and so does writing, which adds one token to each row at a time.
SMALL_BATCH_TOKENS = 256
UNPADDED_BATCH_TOKENS = 1024
LARGE_BATCH_TOKENS = 16384


class TransformersSpec(Spec):
    # The settings that only a language model has.
    prompting: ClassVar[set[str]] = {"prompt", "max_output_tokens", "embedding"}
    identity = Spec.identity | {"model", "max_input_tokens", "precision"} | prompting

    heeds_options = True

    kind: Literal["transformers"]
    model: str
    device: str = "auto"
    # Not half precision on a GPU by default: an expert would answer differently where it is moved.
    precision: Literal["float32", "bfloat16", "float16", "int8"] = "float32"
    max_batch_tokens: Annotated[int, Field(ge=1)] | None = None
    max_input_tokens: Annotated[int, Field(ge=1)] | None = None
    prompt: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] = 256
    embedding: bool = False

    def honours(self, need: str) -> bool:
        return False  # its sampling has no penalties

    def weight_files(self, folder: Path) -> set[Path]:
        """Those that it needs on this machine. A hub model has none until it is in the cache."""
        from huggingface_hub import try_to_load_from_cache

        local = (folder / Path(self.model).expanduser()).resolve()
        files: list[Path] = []
        with suppress(ValueError):  # a bad name or a damaged pack, which `start` explains
            if not local.is_dir():
                if not isinstance(config := try_to_load_from_cache(self.model, "config.json"), str):
                    return set()
                local = Path(config).parent
            files += local.glob("*.safetensors")
            files += files_shared_by(local) if is_packed(local) else ()
        return {path for path in files if path.is_file()}

    def start(self, folder: Path, reader: Reader) -> Expert:
        from experts.pretrained import is_language_model

        local = folder / Path(self.model).expanduser()
        if not local.is_dir() and self.model.startswith((".", "/", "~")):
            raise SetupError(f"the model folder {local} does not exist")
        if inside := ", ".join(experts_in(local)):
            raise SetupError(f"{local} is a pack; name one of its experts: {inside}")
        source = str(local) if local.is_dir() else self.model
        if self.precision == "int8" and is_packed(source):
            raise SetupError(
                f"`precision: int8` would copy the weights that {source} shares; "
                "use another precision, or the fine-tune itself"
            )
        start = self._language_model if is_language_model(source) else self._classifier
        # Loading leaves its thread with a team of OpenMP threads; see `cpu_thread`.
        return on_a_passing_thread(partial(start, source, self._device(), reader))

    def _device(self) -> "torch.device":
        from experts.devices import choose_device
        from experts.int8 import require_onnx

        if self.precision != "int8":
            return choose_device(self.device)
        if self.device not in ("auto", "cpu"):
            raise SetupError(f"`precision: int8` is for the CPU; on {self.device}, use bfloat16")
        require_onnx()
        return choose_device("cpu")

    def _classifier(self, source: str, device: "torch.device", reader: Reader) -> Expert:
        from experts.devices import cpu_thread
        from experts.transformer import load_classifier

        if not reader.labels.names:
            raise SetupError(f"the task `{reader.task}` needs a causal or seq2seq model")
        for key in sorted(self.prompting & self.model_fields_set):
            raise SetupError(f"`{key}` needs a causal or seq2seq model, and {source} is neither")
        classifier = load_classifier(source, device, self.precision, self.max_input_tokens)
        for label in classifier.labels:
            reader.labels.match(label)
        cpu_tokens = UNPADDED_BATCH_TOKENS if classifier.skips_padding else SMALL_BATCH_TOKENS
        expert = self._batched(classifier, classifier.encoder.count_tokens, device, cpu_tokens)
        if device.type == "cpu":
            expert = replace(expert, thread=cpu_thread())
        expert.warm_up(classifier.encoder.sample())
        return expert

    def _language_model(self, source: str, device: "torch.device", reader: Reader) -> Expert:
        from experts.language_model import load_language_model
        from experts.pretrained import SAMPLE_TEXT
        from experts.prompted import LabelScorer, Writer

        if self.precision == "int8":
            raise SetupError(f"`precision: int8` is for classifiers, and {source} writes text")
        model = load_language_model(source, device, self.precision)
        shared = (model, self.prompt, self.max_input_tokens, self.embedding)
        if reader.labels.names and reader.answer_pattern is None:
            unmapped = (name for name in reader.labels.names if name not in self.label_map.values())
            scorer = LabelScorer(*shared, list(dict.fromkeys([*self.label_map, *unmapped])))
            expert = self._batched(scorer, scorer.count_tokens, device, SMALL_BATCH_TOKENS)
        else:
            writer = Writer(*shared, self.max_output_tokens)
            expert = self._batched(writer, writer.count_tokens, device, LARGE_BATCH_TOKENS)
            expert = replace(expert, adapt=writer.adapt)
        expert.warm_up(SAMPLE_TEXT, Options(max_output_tokens=2))
        return expert

    def _batched(
        self,
        model: Model,
        count_tokens: Callable[[Input], int],
        device: "torch.device",
        cpu_tokens: int,
    ) -> BatchedExpert:
        from experts.devices import recover

        default = cpu_tokens if device.type == "cpu" else LARGE_BATCH_TOKENS
        tokens = self.max_batch_tokens or default
        return BatchedExpert(
            model, self.batch_size, tokens, count_tokens, recover=partial(recover, device)
        )
