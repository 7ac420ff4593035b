"""The folder that a bundle is kept in.

It holds `manifest.json` and one file of arrays, named by its checksum. Saving writes the arrays
first and then swaps the manifest, so a reader finds the old bundle or the new, never a mix. The
bundle that was replaced is kept in the subfolder `previous`.
"""

import hashlib
import io
import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from foe_service.bundle.bundle import Bundle
from foe_service.bundle.format import STORED, VERSION, UnknownNameError, pack, unpack
from foe_service.bundle.migrations import MIGRATIONS
from foe_service.config.settings import Settings
from foe_service.core.errors import InputError
from foe_service.core.files import replacing

FORMAT = "foe-bundle"
MANIFEST, REPORT, PREVIOUS = "manifest.json", "report.html", "previous"

Files = dict[str, bytes]  # by name, the manifest after the arrays


def is_empty(folder: Path) -> bool:
    return folder.is_dir() and not any(folder.glob("[!.]*"))


def check_destination(folder: Path) -> None:
    """Refuse to write among files that are not a bundle's."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder}: is a file, but a bundle is a folder")
    if any(folder.glob("[!.]*")) and not any(folder.glob("arrays-*.npz")):
        raise InputError(f"{folder}: holds other files than a bundle's; name a new or empty folder")


def save_bundle(bundle: Bundle, folder: Path) -> None:
    check_destination(folder)
    tree, arrays = pack(bundle, STORED)
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, **arrays)
    checksum = hashlib.sha256(buffer.getvalue()).hexdigest()
    manifest = {"format": FORMAT, "version": VERSION, "sha256": checksum, "bundle": tree}
    files = {_arrays_path(folder, checksum).name: buffer.getvalue()}
    files[MANIFEST] = json.dumps(manifest, indent=1, allow_nan=False).encode()
    with suppress(InputError, FileNotFoundError):  # there is no whole bundle to keep
        if (old := _read_files(folder))[MANIFEST] != files[MANIFEST]:
            _write_files(folder / PREVIOUS, old)
    _write_files(folder, files)


def roll_back(folder: Path) -> Bundle:
    """The bundle and its predecessor change places."""
    if not folder.is_dir():
        raise InputError(f"{folder}: there is no such folder; name the bundle that is served")
    if not (folder / PREVIOUS).is_dir():
        raise InputError(f"{folder}: has no previous bundle; one is kept when it is replaced")
    bundle, previous, current = load_bundle(folder / PREVIOUS), _read_files(folder / PREVIOUS), {}
    with suppress(InputError, FileNotFoundError):
        current = _read_files(folder)
    _write_files(folder, previous)
    if current:
        _write_files(folder / PREVIOUS, current)
    return bundle


def checksum_in(folder: Path) -> str:
    return str(_read_manifest(folder).get("sha256"))


def _read_files(folder: Path) -> Files:
    arrays = _arrays_path(folder, checksum_in(folder))
    paths = arrays, folder / MANIFEST, *folder.glob(REPORT)
    return {path.name: path.read_bytes() for path in paths}


def _write_files(folder: Path, files: Files) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        with replacing(folder / name) as file:
            file.write(content)
    for path in (*folder.glob("arrays-*.npz"), *folder.glob(REPORT)):
        if path.name not in files:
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
        with np.load(io.BytesIO(packed), allow_pickle=False) as file:
            tree, arrays = manifest["bundle"], dict(file)
        for version in range(manifest["version"], VERSION):
            MIGRATIONS[version](tree, arrays)
        bundle: Bundle = unpack(tree, arrays, STORED)
        for key in bundle.settings.keys() - Settings.model_fields.keys():
            raise UnknownNameError(key)
        return replace(bundle, checksum=manifest["sha256"])
    except UnknownNameError as error:
        raise InputError(
            f"{folder / MANIFEST}: holds `{error}`, from a later release; upgrade foe-service"
        ) from None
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
    if isinstance(version := manifest.get("version"), int) and version > VERSION:
        raise InputError(
            f"{path}: has format version {version}, and this release reads up to version "
            f"{VERSION}; upgrade foe-service"
        )
    return manifest


def _arrays_path(folder: Path, checksum: str) -> Path:
    return folder / f"arrays-{checksum[:12]}.npz"
