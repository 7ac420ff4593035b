"""Keeping one route from running another route's Python files.

A process has one module of each name. Files of one name stay apart while they are imported as their
project loads. An import inside a function runs later, and gets the file of whichever loaded last.
"""

import ast
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from threading import Lock
from typing import NamedTuple, Self

from experts.specs.kinds import PythonSpec
from foe_service.config.loader import Config
from foe_service.core.errors import InputError


class _Project(NamedTuple):
    """The files that a route runs in the gateway's process."""

    folder: Path
    late_imports: dict[str, str]  # its own modules that a call may import, each with the place

    @classmethod
    def of(cls, config: Config) -> Self | None:
        specs = [*config.experts.values(), config.judge]
        calls = [spec.call for spec in specs if isinstance(spec, PythonSpec) and not spec.worker]
        named = [call for call in [*calls, config.settings.metric] if isinstance(call, str)]
        modules = [call.rpartition(":")[0] for call in named if ":" in call]
        files = [file for module in modules for file in _files_of(module, config.folder)]
        return cls(config.folder, _late_imports(files, config.folder)) if modules else None

    def check_beside(self, other: Self) -> None:
        for module, place in self.late_imports.items():
            if other.folder != self.folder and _files_of(module, other.folder):
                raise InputError(
                    f"{place} imports `{module}` when a function runs, and could get that of "
                    f"another route, in {other.folder}; import it at the top of the expert's "
                    "file, or rename one of the two, and restart"
                )


@dataclass
class Projects:
    """Those of a gateway's routes."""

    _by_route: dict[str, _Project] = field(default_factory=dict)
    _lock: Lock = field(default_factory=Lock)

    def add(self, route: str, config: Config) -> None:
        """Note a route before its code is loaded. Raises InputError if that would not be safe."""
        if (project := _Project.of(config)) is None:
            self.remove(route)
            return
        with self._lock:
            for name, other in self._by_route.items():
                if name != route:
                    project.check_beside(other)
                    other.check_beside(project)
            self._by_route[route] = project

    def remove(self, route: str) -> None:
        with self._lock:
            self._by_route.pop(route, None)


def _late_imports(first: list[Path], folder: Path) -> dict[str, str]:
    """Follow the imports from these files. All that run at the start are followed first."""
    late, seen = dict[str, str](), set[Path]()
    waiting = deque((file, False) for file in first)
    while waiting:
        file, is_late = waiting.popleft()
        if file in seen:
            continue
        seen.add(file)
        for module, line, is_in_function in _imports_in(file, folder):
            files = _files_of(module, folder)
            if files and (is_late or is_in_function):
                late.setdefault(module, f"{file}:{line}")
                waiting.extend((each, True) for each in files)
            else:
                waiting.extendleft((each, False) for each in files)
    return late


def _files_of(module: str, folder: Path) -> list[Path]:
    """Return a module's file, or all those of its package. A library has none in the folder."""
    if module.endswith(".py"):
        return [folder / module]
    top = module.partition(".")[0]
    if (file := folder / f"{top}.py").is_file():
        return [file]
    is_package = any((folder / top).glob("*.py"))  # and not a deep folder of data
    return sorted((folder / top).rglob("*.py")) if is_package else []


def _imports_in(file: Path, folder: Path) -> Iterator[tuple[str, int, bool]]:
    """Yield each import's top-level module, its line, and whether it is inside a function."""
    nodes: list[ast.AST] = []
    with suppress(OSError, SyntaxError, ValueError):  # loading it will name the cause
        nodes += ast.walk(ast.parse(file.read_bytes()))
    functions = (n for n in nodes if isinstance(n, ast.FunctionDef | ast.AsyncFunctionDef))
    in_functions = {inner for function in functions for inner in ast.walk(function)}
    for node in nodes:
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names = [node.module or ""]
        elif isinstance(node, ast.ImportFrom) and file.is_relative_to(folder):
            names = [file.relative_to(folder).parts[0]]  # the package that it is in
        else:
            continue
        yield from ((name.partition(".")[0], node.lineno, node in in_functions) for name in names)
