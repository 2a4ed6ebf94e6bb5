"""Which table a call uses: `table=`, else the file in ATTNTUNE_TABLE, else the shipped one."""

import functools
import os

from attntune.dispatch.table import DispatchTable, shipped_table
from attntune.errors import InputError

TABLE_VARIABLE = "ATTNTUNE_TABLE"
_ENCODED_VARIABLE = os.fsencode(TABLE_VARIABLE)

TableLike = DispatchTable | str | os.PathLike[str] | None


def resolve_table(table: TableLike) -> DispatchTable:
    """A table given by its path is read again once the file has changed."""
    if isinstance(table, DispatchTable):
        return table
    path = _path_in_environment() if table is None else table
    if path is None:
        return shipped_table()
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"table is a {type(path).__name__}. Pass a DispatchTable or a path.")
    try:
        status = os.stat(path)  # noqa: PTH116 (building a Path would cost more than the stat)
    except OSError:
        return DispatchTable.load(path)  # raises the error
    return _load(os.fspath(path), status.st_ino, status.st_mtime_ns, status.st_size)


def _path_in_environment() -> str | None:
    # os.environ.get raises and catches for a missing name, which costs 2 us; its dict does not.
    raw = getattr(os.environ, "_data", None)
    if raw is not None and _ENCODED_VARIABLE not in raw and TABLE_VARIABLE not in raw:
        return None
    return os.environ.get(TABLE_VARIABLE) or None


@functools.lru_cache(maxsize=16)
def _load(path: str, *version: int) -> DispatchTable:
    return DispatchTable.load(path)
