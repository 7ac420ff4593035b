"""Array types and small helpers. Shapes are given as [rows, experts, answers] and the like."""

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Array = NDArray[Any]

T = TypeVar("T")
R = TypeVar("R")


def pick(table: Array, columns: Ints) -> Array:
    """Return one entry from each row."""
    return table[np.arange(len(table)), columns]


def correlation(one: Floats, other: Floats) -> Floats:
    """Correlate each pair of columns, over the rows where both are known; 0 for a constant."""
    known = np.isfinite(one + other)
    tables = (np.where(known, table, 0) for table in (one, other))
    x, y = ((table - table.sum(0) / np.maximum(known.sum(0), 1)) * known for table in tables)
    return (x * y).sum(0) / (np.sqrt((x * x).sum(0) * (y * y).sum(0)) + 1e-9)


def standard_errors(gaps: Floats) -> Floats:
    """Return the mean of paired differences, along the last axis, in its standard errors."""
    return gaps.mean(-1) / (gaps.std(-1) / np.sqrt(gaps.shape[-1]) + 1e-12)


def minimise(loss: Callable[[Floats], float], size: int) -> Floats:
    """Find the `size` numbers, near zero, at which `loss` is least."""
    from scipy.optimize import minimize

    options = {"initial_simplex": np.eye(size + 1, size) / 2}
    return minimize(loss, np.zeros(size), method="Nelder-Mead", tol=0.02, options=options).x


def chunks(rows: int, numbers_per_row: int) -> Iterator[slice]:
    """Split the rows into slices small enough that memory does not grow with their number."""
    size = max(16, 1_000_000 // max(numbers_per_row, 256))
    return (slice(start, start + size) for start in range(0, rows, size))


def in_parallel(work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """Map over threads that each compute on one core, so results don't depend on the cores."""
    from threadpoolctl import threadpool_limits

    with threadpool_limits(1), ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as threads:
        return list(threads.map(work, items))
