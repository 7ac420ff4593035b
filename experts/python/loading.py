"""Finding the function that a config names as `module:function`."""

import hashlib
import importlib
import importlib.util
import sys
from collections.abc import Callable
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from experts.core.errors import SetupError


def load_function(call: str, folder: Path) -> Callable[..., Any]:
    """Look in a file under `folder`, else among the installed modules."""
    module_name, _, function_name = call.rpartition(":")
    if not module_name or not function_name:
        raise SetupError(f"{call!r} should have the form module:function")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that its files can import each other but hide none
    try:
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
