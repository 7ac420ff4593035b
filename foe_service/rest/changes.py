"""Noticing that files have changed.

This is done by looking, since file events do not cross Docker Desktop's mounts or network disks.
"""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

LOOK_EVERY_S = 1

Stamps = set[tuple[str, int, int]]


class Changes:
    """Those of a bundle's folder and of a config."""

    def __init__(self, folder: Path | None, config: Path | None) -> None:
        self._folder, self._config = folder, config
        self._seen = self._stamps()

    def look(self) -> tuple[bool, bool]:
        """Whether the bundle has changed since the last look, and whether the config has."""
        before, self._seen = self._seen, self._stamps()
        return self._seen[0] != before[0], self._seen[1] != before[1]

    def _stamps(self) -> tuple[Stamps, Stamps]:
        """The arrays count too: a bundle that is being copied is whole only once they are in."""
        folder = self._folder
        files = chain(folder.glob("*.json"), folder.glob("arrays-*.npz")) if folder else ()
        return _stamps(files), _stamps(filter(None, [self._config]))


def _stamps(paths: Iterable[Path]) -> Stamps:
    try:
        return {(path.name, path.stat().st_mtime_ns, path.stat().st_size) for path in paths}
    except OSError:
        return set()
