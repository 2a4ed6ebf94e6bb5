"""A table's entry as lookup holds it."""

import functools
from dataclasses import dataclass
from pathlib import Path

from attntune import paths
from attntune.backends import registry
from attntune.backends.base import Config
from attntune.dispatch.distance import Position, kind_of, position_of
from attntune.dispatch.schema import Entry
from attntune.errors import InputError
from attntune.gpu.device import GpuKind
from attntune.problem import Problem, Variant


@dataclass(frozen=True, eq=False)
class LoadedEntry:
    """An entry, with the file that it was read from and the kind of GPU that it is for."""

    table: Path
    gpu: GpuKind
    entry: Entry

    @functools.cached_property
    def is_shipped(self) -> bool:
        return self.table == paths.table_in(paths.REFERENCE)

    @functools.cached_property
    def key(self) -> Problem:
        return self.entry.problem.key

    @functools.cached_property
    def kind(self) -> tuple[object, ...]:
        return kind_of(self.key)

    @functools.cached_property
    def variant(self) -> Variant:
        return self.key.variant(self.gpu.arch)

    @functools.cached_property
    def position(self) -> Position:
        return position_of(self.key)

    @functools.cached_property
    def why_unusable(self) -> str | None:
        """Why it cannot run its own problem. That it suits no other problem is no fault."""
        try:
            registry.preferred_family(self.key, self.gpu.arch)  # raises if it is too large
            self.config_for(self.key)
        except InputError as error:
            return f"Ignored the entry for {self.key.label} in {self.table}: {error}"
        return None

    def config_for(self, problem: Problem) -> Config:
        return registry.modernized(self.entry.config, problem, self.gpu.arch)
