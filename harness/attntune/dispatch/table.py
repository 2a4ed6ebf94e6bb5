"""Lookup: the exact problem, else the nearest tuned one, else the family's default."""

import functools
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from attntune import paths
from attntune.dispatch.schema import Entry, TableFile, read_table_file
from attntune.errors import InputError
from attntune.families import registry
from attntune.families.base import Config
from attntune.gpu.device import GpuKind
from attntune.gpu.sources import shipped_tree
from attntune.problem import Problem

MAX_DISTANCE = 3.0
_MUST_MATCH = ("op", "head_dim", "head_dim_v", "causal", "accumulate", "kv_dtype", "ragged")
_SHOULD_MATCH = ("dtype", "cached", "page_size", "softcap", "alibi", "sinks")


def distance(a: Problem, b: Problem) -> float:
    """Doublings between two keys, weighted by how much each moves the best config."""
    if any(getattr(a, key) != getattr(b, key) for key in _MUST_MATCH):
        return math.inf
    if (a.window is None) != (b.window is None):
        return math.inf

    def doublings(x: float, y: float) -> float:
        return abs(math.log2(max(x, 1) / max(y, 1)))

    # A decode fits its splits to the real lengths, and without a hint its kv_len is only a bound.
    per_key_doubling = 1 / 4 if a.op == "decode" else 1
    return (
        doublings(a.seqlen, b.seqlen)
        + doublings(a.keys_seen, b.keys_seen) * per_key_doubling
        + doublings(a.tokens or 1, b.tokens or 1) / 2
        + doublings(a.batch * a.heads, b.batch * b.heads) / 2
        + doublings(a.heads / a.kv_heads, b.heads / b.kv_heads) / 4
        + sum(getattr(a, key) != getattr(b, key) for key in _SHOULD_MATCH) / 4
    )


@dataclass(frozen=True)
class Listing:
    """An entry, and where it stands."""

    table: Path
    gpu: GpuKind
    entry: Entry

    def config_for(self, problem: Problem) -> Config:
        return registry.modernized(self.entry.config, problem, self.gpu.arch)


@dataclass(frozen=True)
class Choice:
    config: Config
    match: Literal["exact", "nearest", "default"]
    listing: Listing | None = None
    borrowed: bool = False
    unusable: tuple[str, ...] = ()  # why closer entries were passed over

    @property
    def replayed(self) -> bool:
        return self.listing is not None and self.listing.entry.evidence.replayed

    @property
    def stale(self) -> bool:
        """Whether the entry was measured with other kernel sources than those that will run."""
        current = registry.source_hashes(shipped_tree())[self.config.family]
        return self.listing is not None and self.listing.entry.evidence.source_hash != current

    @property
    def reason(self) -> str:
        if self.listing is None:
            return "the family's default, as nothing similar is tuned"
        shipped = self.listing.table == paths.table_in(paths.REFERENCE)
        notes = (
            "tuned" if self.match == "exact" else f"nearest is {self.listing.entry.problem.label}",
            "shipped table" if shipped else "",
            f"borrowed from {self.listing.gpu.name}" if self.borrowed else "",
            "replayed" if self.replayed else "",
            "stale: the kernel sources have changed" if self.stale else "",
        )
        return "; ".join(filter(None, notes))


def _gives_way(entry: Entry, beneath: Entry | None) -> bool:
    """A replay, whose recording may cover less, must not hide a faster measured config."""
    if beneath is None or not entry.evidence.replayed or beneath.evidence.replayed:
        return False
    return entry.config != beneath.config and beneath.evidence.time_us < entry.evidence.time_us


class DispatchTable:
    """Tuned configs for `attention(table=...)`. A loaded table lies over the shipped one."""

    def __init__(self, path: Path, contents: TableFile, below: "DispatchTable | None") -> None:
        self.path = path
        own = [Listing(path, part.gpu, entry) for part in contents.gpus for entry in part.entries]
        beneath = below._listings if below else []
        measured = {(listing.gpu, listing.entry.problem): listing.entry for listing in beneath}
        kept = [o for o in own if not _gives_way(o.entry, measured.get((o.gpu, o.entry.problem)))]
        self._listings: list[Listing] = kept + beneath

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "DispatchTable":
        """Reads a `dispatch.json`, or the one in a results folder."""
        file = paths.table_in(Path(path)) if Path(path).is_dir() else Path(path)
        if not file.exists():
            raise InputError(f"There is no dispatch table at {file}. `attntune tune` writes one.")
        return cls(file, read_table_file(file), shipped_table())

    def __repr__(self) -> str:
        return f"DispatchTable.load({str(self.path)!r})"


@functools.cache
def shipped_table() -> DispatchTable:
    path = paths.table_in(paths.REFERENCE)
    return DispatchTable(path, read_table_file(path), None)


def table_in_results(results: Path) -> DispatchTable:
    """The results folder's table, or the shipped one until it has its own."""
    path = paths.table_in(results)
    return DispatchTable.load(path) if path.exists() else shipped_table()


def listings_in(table: DispatchTable) -> list[Listing]:
    """For each GPU and problem, the entry that lookup sees first."""
    first: dict[tuple[GpuKind, Problem], Listing] = {}
    for listing in table._listings:
        first.setdefault((listing.gpu, listing.entry.problem), listing)
    return list(first.values())


def gpus_in(table: DispatchTable) -> list[GpuKind]:
    return list(dict.fromkeys(listing.gpu for listing in table._listings))


def similar_listings(table: DispatchTable, problem: Problem, gpu: GpuKind) -> Iterator[Listing]:
    """This kind's entries, nearest first, then those of other kinds with its architecture.

    The sort is stable, so the user's entry comes before a shipped one that is equally near.
    """
    key = problem.key
    near = [
        (listing.gpu != gpu, away, listing)
        for listing in table._listings
        if listing.gpu.arch == gpu.arch
        and (away := distance(key, listing.entry.problem)) <= MAX_DISTANCE
    ]
    near.sort(key=lambda item: (*item[:2], item[2].entry.problem != key))
    return (listing for _, _, listing in near)


def choose(table: DispatchTable, problem: Problem, gpu: GpuKind) -> Choice:
    family = registry.preferred_family(problem, gpu.arch)
    unusable: tuple[str, ...] = ()
    for listing in similar_listings(table, problem, gpu):
        try:
            config = listing.config_for(problem)
        except InputError as error:
            label = listing.entry.problem.label
            unusable += (f"Ignored the entry for {label} in {listing.table}: {error}",)
            continue
        exact = listing.entry.problem == problem.key
        return Choice(
            config, "exact" if exact else "nearest", listing, listing.gpu != gpu, unusable
        )
    return Choice(family.default(problem, gpu.arch), "default", unusable=unusable)
