"""A bundle: all that training learnt, and the folder that it is kept in.

The folder holds `manifest.json` and one file of arrays, named by its checksum. Saving writes the
arrays first and then swaps the manifest, so a reader finds the old bundle or the new, never a mix.
"""

import hashlib
import io
import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from experts.base_spec import Spec
from experts.meter import Meter
from experts.types import Price
from foe_service.config import Config
from foe_service.dataset import Dataset
from foe_service.errors import InputError
from foe_service.files import replacing
from foe_service.packing import pack, unpack
from foe_service.settings import Settings
from foe_service.tariff import Tariff
from frugal.calibration import Calibration, Folds
from frugal.curve import Curve, Point
from frugal.forecasters import FORECASTERS
from frugal.planner import Planner
from fuser.choices import Choices
from fuser.classes import Classes
from fuser.embeddings import Projection
from fuser.evidence import Evidence
from fuser.fuser import CrossFit, Fuser
from fuser.neighbours import Index
from fuser.network import Network
from fuser.selection import SCORERS
from fuser.signals import Scales
from fuser.sketch import Sketch
from fuser.task import Examples, Task
from fuser.texts import Texts
from fuser.values import Values

FORMAT = "foe-bundle"
VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Profile:
    """An expert as training knew it."""

    name: str
    meter: Meter
    label_map: dict[str, str]
    domain: str | None
    fingerprint: str | None
    latency_ms: float | None  # what nine in ten recorded calls stayed within
    merit: float  # its mean quality alone

    def changed(self, fingerprint: str | None) -> bool:
        return None not in (fingerprint, self.fingerprint) and fingerprint != self.fingerprint


class _Remembered(Spec):
    """An expert with the bounds on its tokens, but not the prompt that they came from."""

    known: Meter

    @property
    def meter(self) -> Meter:
        return self.known


@dataclass(frozen=True)
class Bundle:
    settings: dict[str, Any]
    experts: tuple[Profile, ...]
    training: dict[str, Any]  # the seed, the rows, and how the candidates did
    sketch: Sketch
    folds: Folds
    # Encoded rows, kept so that the curve can be measured again for other prices.
    trained: Dataset
    held_out: Dataset
    dearest: Dataset  # of all the records, those that `max_cost` must allow for
    calibration: Calibration  # at the prices in `experts`

    @cached_property
    def names(self) -> list[str]:
        return [expert.name for expert in self.experts]

    @property
    def task(self) -> Task:
        return self.folds.planners[0].fuser.task

    def own_config(self) -> Config:
        """The config it was trained with, as far as replay needs one."""
        experts = {
            e.name: _Remembered(
                known=e.meter, cost=e.meter.price, label_map=e.label_map, domain=e.domain
            )
            for e in self.experts
        }
        return Config(Settings(**{k: v for k, v in self.settings.items() if v != []}), experts)

    def tariff(self, config: Config) -> Tariff:
        return Tariff.of(config.experts, self.names, self.trained, self.dearest)


# The names of these classes and of their fields are the format. Renaming one, or changing what an
# array means, needs a new VERSION and a migration; tests/fixtures holds a bundle of each version.
STORED = (
    *(Bundle, Profile, Meter, Price, Dataset, Examples, Evidence, Sketch),
    *(Classes, Choices, Values, Texts, Scales, Projection),
    *(Folds, Planner, Fuser, CrossFit, Network, Index, Calibration, Curve, Point),
    *SCORERS.values(),
    *FORECASTERS.values(),
)


def check_destination(folder: Path) -> None:
    """Refuse to write among files that are not a bundle's."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file, but a bundle is a folder")
    if any(folder.glob("[!.]*")) and not any(folder.glob("arrays-*.npz")):
        raise InputError(f"{folder}: holds other files than a bundle's; name a new or empty folder")


def save_bundle(bundle: Bundle, folder: Path) -> None:
    check_destination(folder)
    tree, arrays = pack(bundle)
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    checksum = hashlib.sha256(buffer.getvalue()).hexdigest()
    manifest = {"format": FORMAT, "version": VERSION, "sha256": checksum, "bundle": tree}
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(current := _arrays_path(folder, checksum)) as file:
        file.write(buffer.getvalue())
    with replacing(folder / MANIFEST) as file:
        file.write(json.dumps(manifest, indent=1, allow_nan=False).encode())
    for path in set(folder.glob("arrays-*.npz")) - {current}:
        path.unlink()


def load_bundle(folder: Path) -> Bundle:
    manifest = _read_manifest(folder)
    path = _arrays_path(folder, str(manifest.get("sha256")))
    try:
        packed = path.read_bytes()
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}; copy the whole bundle, or train again"
        ) from error
    if hashlib.sha256(packed).hexdigest() != manifest["sha256"]:
        raise InputError(f"{path}: is cut off or damaged; copy the bundle again, or train again")
    try:
        with np.load(io.BytesIO(packed), allow_pickle=False) as arrays:
            return unpack(manifest["bundle"], dict(arrays), STORED)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(f"{folder / MANIFEST}: is damaged ({error!r}); train again") from error


def _read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"{path}: {error.strerror}; a bundle is what `foe train` writes"
        ) from error
    except ValueError as error:
        line = getattr(error, "lineno", 1)
        raise InputError(f"{path}:{line}: is cut off or damaged; train again") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"{path}: is not the manifest of a bundle")
    if manifest.get("version") != VERSION:
        raise InputError(
            f"{path}: has format version {manifest.get('version')}, and this release reads "
            f"version {VERSION}; upgrade foe-service"
        )
    return manifest


def _arrays_path(folder: Path, checksum: str) -> Path:
    return folder / f"arrays-{checksum[:12]}.npz"
