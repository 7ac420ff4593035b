"""The `python` kind: asking a user's function about a list of inputs."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from typing import Any

from pydantic import TypeAdapter, ValidationError

from experts.core.errors import Failure, Fault, read_exception
from experts.core.expert import Expert, Outcome, Ticket
from experts.core.threads import Threads
from experts.core.types import Input, Options, Output

_OUTPUT = TypeAdapter(Output).validator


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
