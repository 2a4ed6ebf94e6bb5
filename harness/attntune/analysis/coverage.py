"""What will production run? The dispatch table's entries, and its choices over a grid of shapes."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from attntune import paths
from attntune.dispatch.schema import read_table_file
from attntune.dispatch.table import (
    Choice,
    DispatchTable,
    Listing,
    choose,
    listings_in,
    shipped_table,
)
from attntune.errors import InputError
from attntune.families import registry
from attntune.gpu.device import GpuKind
from attntune.gpu.sources import shipped_tree
from attntune.problem import Problem
from attntune.store.catalog import Catalog, FileVersion
from attntune.workloads import values

SIZES = {
    "batch": "Batch",
    "seqlen": "Query length",
    "kv_len": "Key length",
    "heads": "Heads",
    "kv_heads": "KV heads",
    "head_dim": "Head dim",
}
_BATCHES = tuple(1 << power for power in range(8))
_LENGTHS = tuple(1 << power for power in range(7, 18))
_MAX_EXTRA_LINES = 3
_SHIPPED = paths.table_in(paths.REFERENCE)


@dataclass(frozen=True)
class OpenTable:
    table: DispatchTable
    listings: tuple[Listing, ...]  # the user's, then the shipped ones that they do not hide
    contents: bytes

    @property
    def shipped(self) -> bool:
        return self.table.path == _SHIPPED

    def on(self, gpu: GpuKind) -> list[Listing]:
        return [listing for listing in self.listings if listing.gpu == gpu]


def open_table(catalog: Catalog, file: Path | None) -> OpenTable:
    """The given file, else the results folder's, else the shipped one."""
    path = file or paths.table_in(catalog.results)
    try:
        if file or path.exists():
            return _open(FileVersion.of(path))
    except OSError as error:
        catalog.complain(f"Cannot read {path}: {error.strerror}. The shipped table is shown.")
    except InputError as error:
        catalog.complain(f"{error} Until then attention() refuses it; the shipped table is shown.")
    return _open(FileVersion.of(_SHIPPED))


@functools.lru_cache(maxsize=2)
def _open(file: FileVersion) -> OpenTable:
    below = None if file.path == _SHIPPED else shipped_table()
    table = DispatchTable(file.path, read_table_file(file.path), below)
    return OpenTable(table, tuple(listings_in(table)), file.path.read_bytes())


def is_shipped(listing: Listing) -> bool:
    return listing.table == _SHIPPED


def staleness(listing: Listing) -> str | None:
    """What becomes of an entry that today's kernel sources did not measure."""
    entry = listing.entry
    try:
        listing.config_for(entry.problem)
    except InputError as error:
        return f"ignored: {error}"
    current = registry.source_hashes(shipped_tree())[entry.config.family]
    return None if entry.evidence.source_hash == current else "still used"


def typed_problem(sizes: Mapping[str, str], dtype: str, causal: bool) -> Problem:
    """Sizes are spelled as in a study. Key length and KV heads may be left blank."""
    follows = {"kv_len": "seqlen", "kv_heads": "heads"}
    counts: dict[str, int] = {}
    for name, label in SIZES.items():
        blank = name in follows and not sizes[name].strip()
        try:
            counts[name] = counts[follows[name]] if blank else values.count(sizes[name])
        except InputError:
            raise InputError(
                f"{label}: {sizes[name]!r} is not a whole number from 1 up. "
                "Write it like 8192 or 8k."
            ) from None
    return Problem(
        dtype=values.dtype(dtype),
        causal=causal,
        batch=counts["batch"],
        seqlen=counts["seqlen"],
        kv_len=counts["kv_len"],
        heads=counts["heads"],
        kv_heads=counts["kv_heads"],
        head_dim=counts["head_dim"],
    )


@dataclass(frozen=True)
class ChoiceMap:
    batches: tuple[int, ...]
    lengths: tuple[int, ...]
    choices: dict[tuple[int, int], Choice]  # by batch and length; none where no kernel takes it


def choice_map(opened: OpenTable, gpu: GpuKind, around: Problem) -> ChoiceMap:
    """The real lookup, at powers of two, at the given shape, and at sizes tuned for its like."""

    def resized(batch: int, length: int) -> Problem:
        kv_len = length if around.kv_len == around.seqlen else around.kv_len
        return replace(around, batch=batch, seqlen=length, kv_len=kv_len)

    def lines(usual: tuple[int, ...], own: int, tuned: set[int]) -> tuple[int, ...]:
        return tuple(sorted({*usual, own, *sorted(tuned - {*usual})[:_MAX_EXTRA_LINES]}))

    problems = (listing.entry.problem for listing in opened.on(gpu))
    alike = [problem for problem in problems if problem == resized(problem.batch, problem.seqlen)]
    batches = lines(_BATCHES, around.batch, {problem.batch for problem in alike})
    lengths = lines(_LENGTHS, around.seqlen, {problem.seqlen for problem in alike})
    choices = {}
    for batch in batches:
        for length in lengths:
            try:
                choices[batch, length] = choose(opened.table, resized(batch, length), gpu)
            except InputError:
                continue
    return ChoiceMap(batches, lengths, choices)
