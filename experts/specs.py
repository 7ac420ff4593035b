"""The settings of each kind of expert, as they stand in `foe.yaml`, and how each is started."""

import hashlib
import json
from pathlib import Path
from typing import Annotated, ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from experts.reader import Reader
from experts.types import Expert, Price, SetupError


class Spec(BaseModel):
    """An expert without a `kind`, which exists only in records."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, frozen=True)
    # The settings that change what the expert answers.
    identity: ClassVar[set[str]] = {"kind", "label_map", "version"}

    kind: str | None = None
    cost: Price = Price()
    label_map: dict[str, str] = {}
    version: str | None = None
    domain: str | None = None  # what it is the expert for, under `metric: domain`; else its name
    timeout_s: Annotated[float, Field(gt=0)] = 60
    batch_size: Annotated[int, Field(ge=1)] = 32
    concurrency: Annotated[int, Field(ge=1, le=1024)] = 4

    @property
    def fingerprint(self) -> str | None:
        if self.kind is None:
            return None
        # Defaults are left out, so that a setting added later changes no stored fingerprint.
        settings = self.model_dump(include=self.identity, exclude_defaults=True)
        return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:12]

    def start(self, folder: Path, reader: Reader) -> Expert:
        """Load the expert. Paths are relative to `folder`."""
        raise SetupError("it has no `kind`, so it exists only in records")


class PythonSpec(Spec):
    identity = Spec.identity | {"call"}

    kind: Literal["python"]
    call: str

    def start(self, folder: Path, reader: Reader) -> Expert:
        from experts.function import FunctionExpert
        from experts.loading import load_function

        return FunctionExpert(load_function(self.call, folder), self.concurrency)


class TransformersSpec(Spec):
    identity = Spec.identity | {"model", "max_input_tokens"}

    kind: Literal["transformers"]
    model: str
    device: str = "auto"
    max_input_tokens: Annotated[int, Field(ge=1)] | None = None

    def start(self, folder: Path, reader: Reader) -> Expert:
        from experts.batching import BatchedExpert
        from experts.transformer import load_classifier

        local = folder / Path(self.model).expanduser()
        if not local.is_dir() and self.model.startswith((".", "/", "~")):
            raise SetupError(f"the model folder {local} does not exist")
        source = str(local) if local.is_dir() else self.model
        classifier = load_classifier(source, self.device, self.max_input_tokens)
        for label in classifier.labels:
            reader.labels.match(label)
        return BatchedExpert(classifier, self.batch_size)


KINDS: dict[str | None, type[Spec]] = {
    None: Spec,
    "python": PythonSpec,
    "transformers": TransformersSpec,
}
