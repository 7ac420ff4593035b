"""The `python` kind: any function from a list of inputs to a list of outputs."""

import asyncio
import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import TypeAdapter, ValidationError

from experts.types import ExpertError, Input, OutageError, Output, SetupError

_OUTPUT = TypeAdapter(Output)


def load_function(call: str, folder: Path) -> Callable[..., Any]:
    """Find `module:function` in a file under `folder`, else among the installed modules."""
    module_name, _, function_name = call.rpartition(":")
    if not module_name or not function_name:
        raise SetupError(f"{call!r} should have the form module:function")
    path = folder / (module_name.removesuffix(".py").replace(".", "/") + ".py")
    if str(folder) not in sys.path:
        sys.path.append(str(folder))  # last, so that its files can import each other but hide none
    try:
        module = _load_file(path) if path.is_file() else importlib.import_module(module_name)
    except Exception as error:
        raise SetupError(f"cannot load {module_name}: {type(error).__name__}: {error}") from error
    function = getattr(module, function_name, None)
    if not callable(function):
        raise SetupError(f"{module_name} has no function {function_name!r}")
    return function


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


class FunctionExpert:
    """Runs a plain function on threads of its own, and an async one on the event loop.

    Calls are neither merged nor repeated here: the function may spend money on each.
    """

    def __init__(self, function: Callable[..., Any], concurrency: int) -> None:
        self._function = function
        self._is_async = inspect.iscoroutinefunction(function)
        self._threads = ThreadPoolExecutor(concurrency)

    async def ask(self, inputs: Sequence[Input]) -> list[Output | ExpertError]:
        own = [deepcopy(item) for item in inputs]  # other experts get the same inputs
        try:
            if self._is_async:
                results = await self._function(own)
            else:
                loop = asyncio.get_running_loop()
                results = await loop.run_in_executor(self._threads, self._function, own)
        except (TimeoutError, ConnectionError) as error:
            raise OutageError(f"{type(error).__name__}: {error}") from error
        except (Exception, SystemExit) as error:
            raise ExpertError(f"{type(error).__name__}: {error}") from error
        if isinstance(results, str | Mapping) or not hasattr(results, "__len__"):
            raise ExpertError(f"returned a {type(results).__name__}, not a list of outputs")
        if len(results) != len(inputs):
            raise ExpertError(f"returned {len(results)} outputs for {len(inputs)} inputs")
        return [_to_output(result) for result in results]


def _to_output(result: Any) -> Output | ExpertError:
    if result is None:
        return ExpertError("returned None")
    try:
        is_bare = not isinstance(result, Mapping | Output)
        return _OUTPUT.validate_python({"label": result} if is_bare else result)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        return ExpertError(f"returned an invalid output: {place}: {first['msg']}")
    except (ValueError, RuntimeError):  # an array where a label belongs
        return ExpertError(f"returned a {type(result).__name__}, not a label or a dictionary")
