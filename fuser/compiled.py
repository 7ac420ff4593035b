"""Loops that Numba compiles, for the arithmetic that every step of a request does.

On one row, a NumPy call takes far longer to set up than to run, and a step would make well over a
hundred. A compiled loop costs the same for each row of a batch of any size, so one request and a
replay of thousands run the same code.

A function is compiled when it first meets arrays of a new type or memory layout, which takes about
a second. So on a request's path, pass only contiguous arrays, and no argument that may be None.
A cached function is not compiled again when one that it calls changes in another file, so it
should call only those of its own.
"""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """Compile a loop. Division by zero gives what it does in NumPy, and a bad index raises."""
    return _compile(function, boundscheck=True)


def unchecked(function: Function) -> Function:
    """Compile an inner loop with no bounds checks. Its caller must check the arrays' shapes."""
    return _compile(function, fastmath={"contract"})


def _compile(function: Function, **options: Any) -> Function:
    """Compile without the GIL, so that folds train side by side and a replay blocks no request."""
    options |= {"error_model": "numpy", "nogil": True}
    try:
        return cast(Function, njit(cache=True, **options)(function))
    except RuntimeError:  # no folder for the cache can be written to
        return cast(Function, njit(**options)(function))
