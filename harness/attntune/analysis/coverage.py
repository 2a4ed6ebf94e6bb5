"""What will production run? The dispatch table's entries, and its choices over a grid of shapes."""

import functools
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import get_args

from attntune import paths
from attntune.analysis.throughput import length_axis
from attntune.dispatch.listings import Listing
from attntune.dispatch.lookup import Choice
from attntune.dispatch.schema import read_table_file
from attntune.dispatch.table import (
    DispatchTable,
    choose,
    listings_in,
    shipped_table,
)
from attntune.errors import InputError
from attntune.families import registry
from attntune.gpu.device import GpuKind
from attntune.gpu.sources import shipped_tree
from attntune.problem import KvDtype, Problem, TensorDtype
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
EXTRAS = {
    "head_dim_v": "V head dim",
    "window": "Window",
    "page_size": "Page size",
    "tokens": "Ragged total",
}
FEATURES = ("softcap", "alibi", "sinks", "dropout", "deterministic")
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


def typed_problem(typed: Mapping[str, str], features: Collection[str] = ()) -> Problem:
    """Values are spelled as in a study. A blank one follows another, or is off."""

    def count(name: str, blank: int | None = None) -> int:
        text = typed.get(name, "")
        try:
            return blank if blank is not None and not text.strip() else values.count(text)
        except InputError:
            raise InputError(
                f"{(SIZES | EXTRAS)[name]}: {text!r} is not a whole number from 1 up. "
                "Write it like 8192 or 8k."
            ) from None

    batch, seqlen, heads, tokens = (
        count("batch"),
        count("seqlen"),
        count("heads"),
        count("tokens", 0),
    )
    if tokens > batch * seqlen:
        raise InputError(
            f"{batch} sequences of up to {seqlen:,} queries cannot hold {tokens:,} tokens. "
            "Give the longest sequence's length as the query length."
        )
    sides = re.findall(r"[^\s,:;()[\]]+", typed.get("window", ""))
    cache, out_dtype = typed.get("kv_dtype"), typed.get("out_dtype")
    return Problem(
        op=values.op(typed.get("op", "prefill")),
        dtype=values.tensor_dtype(typed["dtype"]),
        causal=typed["mask"] == "causal",
        batch=batch,
        seqlen=seqlen,
        kv_len=count("kv_len", seqlen),
        heads=heads,
        kv_heads=count("kv_heads", heads),
        head_dim=count("head_dim"),
        head_dim_v=count("head_dim_v", 0) or None,
        window=values.window(sides) if sides else None,
        softcap=1.0 if "softcap" in features else None,  # its value decides no config
        alibi="alibi" in features,
        sinks="sinks" in features,
        dropout=0.1 if "dropout" in features else None,  # nor does this one's
        deterministic="deterministic" in features,
        kv_dtype=next((name for name in get_args(KvDtype) if name == cache), None),
        quantize=values.quantize(typed.get("quantize", "none")),
        out_dtype=next((name for name in get_args(TensorDtype) if name == out_dtype), None),
        page_size=count("page_size", 0) or None,
        tokens=tokens or None,
    )


@dataclass(frozen=True)
class ChoiceMap:
    along: str  # which length varies
    batches: tuple[int, ...]
    lengths: tuple[int, ...]
    choices: dict[tuple[int, int], Choice]  # by batch and length; none where no kernel takes it


def choice_map(opened: OpenTable, gpu: GpuKind, around: Problem) -> ChoiceMap:
    """The real lookup, at powers of two, at the given shape, and at sizes tuned for its like."""
    along = length_axis(around)

    def resized(batch: int, length: int) -> Problem:
        """A ragged batch stays as full as it is."""
        seqlen = length if along == "seqlen" else around.seqlen
        kv_len = length if along == "kv_len" or around.kv_len == around.seqlen else around.kv_len
        tokens = around.tokens and -(
            -around.tokens * batch * seqlen // (around.batch * around.seqlen)
        )
        return replace(around, batch=batch, seqlen=seqlen, kv_len=kv_len, tokens=tokens)

    def lines(usual: tuple[int, ...], own: int, tuned: set[int]) -> tuple[int, ...]:
        return tuple(sorted({*usual, own, *sorted(tuned - {*usual})[:_MAX_EXTRA_LINES]}))

    problems = (listing.entry.problem for listing in opened.on(gpu))
    alike = [p for p in problems if p.key == resized(p.batch, getattr(p, along)).key]
    batches = lines(_BATCHES, around.batch, {problem.batch for problem in alike})
    lengths = lines(_LENGTHS, getattr(around, along), {getattr(p, along) for p in alike})
    choices = {}
    for batch in batches:
        for length in lengths:
            try:
                choices[batch, length] = choose(opened.table, resized(batch, length), gpu)
            except InputError:
                continue
    return ChoiceMap(along, batches, lengths, choices)
