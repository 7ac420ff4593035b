"""Finding a user's function among the files of a project.

Projects that share a process may have files of the same name, and Python has room for one module a
name. So one project at a time has its modules in `sys.modules`, and the others' are set aside. An
import inside a function may run at any time, so it first brings its own project back.
"""

import builtins
import hashlib
import importlib
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from operator import attrgetter
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any

from experts.core.errors import SetupError

_IMPORTING = RLock()
_plain_import = builtins.__import__
_projects: list[str] = []  # the folders that were added to the path, in its order
_set_aside = defaultdict[str, dict[str, ModuleType]](dict)  # by project, and then by name


def load_function(call: str, folder: Path) -> Callable[..., Any]:
    """Look in a file under `folder`, else among the installed modules."""
    module_name, _, function_name = call.rpartition(":")
    if not module_name or not function_name:
        raise SetupError(f"{call!r} should have the form module:function")
    try:
        with _inside(str(folder)):
            module = _load_module(module_name, folder)
    except (Exception, SystemExit) as error:
        raise SetupError(f"cannot load {module_name}: {type(error).__name__}: {error}") from error
    try:
        function = attrgetter(function_name)(module)
    except AttributeError:
        function = None
    if not callable(function):
        place = getattr(module, "__file__", None) or module_name
        raise SetupError(f"{place} has no function {function_name!r}")
    return function


@contextmanager
def _inside(project: str) -> Iterator[None]:
    """Let a project's files import each other, and no other project's. They hide no library."""
    with _IMPORTING:
        is_added = project in _projects or project not in sys.path
        if is_added and project not in _projects[:1]:
            _switch_to(project)
        hidden = [other for other in _projects if other != project and other in sys.path]
        sys.path[:] = [entry for entry in sys.path if entry not in hidden]
        try:
            yield
        finally:
            sys.path += [other for other in hidden if other not in sys.path]


def _switch_to(project: str) -> None:
    others = [other for other in _projects if other != project]
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        if _has(project, top) and (owner := _owner(module, top, others)):
            _set_aside[owner][name] = module
    for other in others:  # only now, since a folder of modules finds its path through its parent
        for name, module in _set_aside[other].items():
            if sys.modules.get(name) is module:
                del sys.modules[name]
    sys.modules.update(_set_aside.pop(project, {}))
    sys.path[:] = [*(entry for entry in sys.path if entry not in _projects), project, *others]
    _projects[:] = [project, *others]
    _importing_project.cache_clear()
    if others:
        builtins.__import__ = _import


def _owner(module: ModuleType, top: str, projects: Sequence[str]) -> str | None:
    """Return the project that a module came from. A folder without `__init__.py` has no file."""
    place = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    own = (p for p in projects if f"{place}/".startswith((f"{p}/{top}.", f"{p}/{top}/")))
    return next(own, None)


def _has(project: str, module: str) -> bool:
    return Path(project, f"{module}.py").is_file() or Path(project, module).is_dir()


def _import(
    name: str,
    globals: Mapping[str, Any] | None = None,
    locals: Mapping[str, Any] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> ModuleType:
    """Run an `import` statement. A project's file gets that project's own modules."""
    file, package = (globals or {}).get("__file__"), (globals or {}).get("__package__")
    top = (package or "" if level else name).partition(".")[0]
    if isinstance(file, str) and (project := _importing_project(file, top)):
        return _own_module(project, name, package, tuple(fromlist or ()), level)
    return _plain_import(name, globals, locals, fromlist or (), level)


@cache
def _importing_project(file: str, module: str) -> str | None:
    """Return the project that holds both, unless the file is that of an installed library."""
    projects = list(_projects)  # which another thread may be reordering
    holders = (each for each in projects if file.startswith(f"{each}/") and _has(each, module))
    return None if "site-packages" in file else max(holders, key=len, default=None)


@cache  # so that a function need not wait for the lock each time that it runs
def _own_module(
    project: str, name: str, package: str | None, fromlist: tuple[str, ...], level: int
) -> ModuleType:
    with _inside(project):
        return _plain_import(name, {"__package__": package}, None, fromlist, level)


def _load_module(name: str, folder: Path) -> ModuleType:
    if name.endswith(".py"):
        return _load_file(folder / name)
    path = folder / f"{name.replace('.', '/')}.py"
    # An import is better where it finds this very file: relative imports work, and it runs once.
    if path.is_file() and _origin(name) != str(path):
        return _load_file(path)
    return importlib.import_module(name)


def _origin(name: str) -> str | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return spec.origin if spec else None


def _load_file(path: Path) -> ModuleType:
    # A name of its own: the user's file may well be called experts.py, like this package.
    name = f"{path.stem}_{hashlib.sha256(bytes(path.resolve())).hexdigest()[:8]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
