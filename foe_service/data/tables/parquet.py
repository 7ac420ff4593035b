"""Parquet, flat or nested. A row's line is its number, from 1."""

import base64
from collections.abc import Mapping, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from foe_service.core.errors import InputError
from foe_service.core.files import replacing
from foe_service.data.tables.table import Table


def read(path: Path) -> Table:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as file:
            table = pq.ParquetFile(file).read()
        columns = [column.to_pylist(maps_as_pydicts="strict") for column in table.columns]
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        cause = getattr(error, "strerror", None) or f"not readable as Parquet: {error}"
        raise InputError(f"{path}: {cause}") from error
    rows = [(line, _plain(cells)) for line, cells in enumerate(zip(*columns, strict=True), 1)]
    return Table(path, table.column_names, rows)


def _plain(value: Any) -> Any:
    """As JSON would give it. A struct has every row's keys, so a null in it is an absent key."""
    if isinstance(value, dict):
        return {str(key): _plain(inner) for key, inner in value.items() if inner is not None}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return {"base64": base64.b64encode(value).decode()}
    if isinstance(value, Decimal):
        return int(value) if value == int(value) else float(value)
    return value if isinstance(value, str | int | float | None) else str(value)


def holds(value: Any) -> Any:
    """What a cell gives back for `value`."""
    if isinstance(value, list):
        return value if {type(item) for item in value} == {float} else None
    return None if isinstance(value, dict) or (type(value) is int and abs(value) >> 63) else value


def write(path: Path, columns: Mapping[str, Sequence[Any]]) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    with replacing(path) as file:
        pq.write_table(pa.table(columns), file)
