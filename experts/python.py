"""The `python` kind: finding a user's function, and asking it about a list of inputs."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from operator import attrgetter
from pathlib import Path
from threading import RLock
from types import ModuleType
from typing import Any

from pydantic import TypeAdapter, ValidationError

from experts.core.errors import Failure, Fault, SetupError, read_exception
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.threads import Threads
from experts.core.types import Input, Options, Output

_OUTPUT = TypeAdapter(Output).validator
_IMPORTING = RLock()
_projects: list[str] = []  # the folders that were added to the path, in its order


def _as_it_is(result: Any) -> Any:
    return result


class FunctionExpert(Expert):
    """Runs a plain function on threads of its own, and an async one on the event loop.

    Calls are neither merged nor repeated here: the function may spend money on each.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        concurrency: int,
        prepare: Callable[[Any], Any] = _as_it_is,
    ) -> None:
        self._function = function
        self._prepare = prepare
        self.slots = None if inspect.iscoroutinefunction(function) else concurrency
        self._threads = Threads(self.slots) if self.slots else None

    @property
    def alive(self) -> bool:
        return not (self._threads and self._threads.all_hung)

    async def ask(
        self, inputs: Sequence[Input], options: Options | None = None, ticket: Ticket | None = None
    ) -> list[Outcome]:
        def call() -> Any:
            """On copies, since other experts get the same inputs."""
            return self._function([i if type(i) is str else deepcopy(i) for i in inputs])

        try:
            threads = self._threads
            results = await threads.run(call, ticket or Ticket()) if threads else call()
            # Threads limit only the work that is done on them.
            self.has_queue = threads is not None and not inspect.isawaitable(results)
            if not self.has_queue:
                results = await results
        except Failure:  # it never left the queue
            raise
        except (Exception, SystemExit) as error:
            raise read_exception(error) from error
        if hasattr(results, "tolist"):  # an array, a tensor or a column
            results = results.tolist()
        if not isinstance(results, list | tuple):
            raise Failure(
                Fault.INPUT,
                f"returned a {type(results).__name__}, not a list of outputs",
                certain=False,
            )
        if len(results) != len(inputs):
            raise Failure(
                Fault.INPUT,
                f"returned {len(results)} outputs for {len(inputs)} inputs, not one for each",
                certain=False,
            )
        return [_to_output(result, self._prepare) for result in results]


def _is_scored_label(entry: Any) -> bool:
    """As a `transformers` pipeline lists them under `top_k`."""
    return isinstance(entry, Mapping) and entry.keys() == {"label", "score"}


def _to_output(result: Any, prepare: Callable[[Any], Any]) -> Outcome:
    if result is None:
        return Failure(Fault.INPUT, "returned None", certain=False)
    if isinstance(result, list) and result and all(map(_is_scored_label, result)):
        result = {"probs": {each["label"]: each["score"] for each in result}}
    result = prepare(result)
    try:
        is_bare = not isinstance(result, (dict, Output, Mapping))
        return _OUTPUT.validate_python({"label": result} if is_bare else result)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"]))
        cause = ": ".join(filter(None, [place, first["msg"].removeprefix("Value error, ")]))
        return Failure(Fault.INPUT, "returned an invalid output", cause, certain=False)


def load_function(call: str, folder: Path) -> Callable[..., Any]:
    """Look in a file under `folder`, else among the installed modules."""
    module_name, _, function_name = call.rpartition(":")
    if not module_name or not function_name:
        raise SetupError(f"{call!r} should have the form module:function")
    try:
        with _IMPORTING:
            _import_from(folder)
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


def _import_from(folder: Path) -> None:
    """Let a project's files import each other. They hide nothing but other projects' files."""
    own = str(folder)
    if own in _projects[:1] or (own in sys.path and own not in _projects):
        return
    others = [other for other in _projects if other != own]
    sys.path[:] = [*(entry for entry in sys.path if entry not in _projects), own, *others]
    _projects[:] = [own, *others]
    for name, module in list(sys.modules.items()):
        top = name.partition(".")[0]
        if (folder / f"{top}.py").is_file() or (folder / top).is_dir():
            file = str(getattr(module, "__file__", None))
            if any(file.startswith((f"{other}/{top}.", f"{other}/{top}/")) for other in others):
                del sys.modules[name]  # that project keeps what it has imported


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
