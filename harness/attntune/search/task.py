"""The state of the search for one problem."""

import contextlib
import itertools
import math
import zlib

from attntune.dispatch.table import DispatchTable, similar_listings
from attntune.errors import InputError
from attntune.families.base import Config
from attntune.families.space import Space
from attntune.gpu.device import GpuKind
from attntune.search.proposer import Proposer
from attntune.store.records import Measurement
from attntune.workloads.study import Case

_SIMILAR_WINNERS = 4


class Task:
    def __init__(
        self, case: Case, space: Space, table: DispatchTable, gpu: GpuKind, *, binding: bool
    ) -> None:
        """A user's restrictions are `binding`. A shipped study's only keep its search short."""
        self.case, self.problem, self.space = case, case.problem, space
        self.proposer = Proposer(space, seed=zlib.crc32(case.name.encode()))
        self.measurements: list[Measurement] = []
        self.best_us = math.inf
        self.proposals = 0

        similar = []
        for listing in itertools.islice(
            similar_listings(table, self.problem, gpu), _SIMILAR_WINNERS
        ):
            with contextlib.suppress(InputError):
                similar.append(listing.config_for(self.problem))
        # What attention() runs today, unless the study rules it out.
        in_use = similar[0] if similar else space.default
        self.incumbent = (
            in_use if in_use and (not binding or self.proposer.allows(in_use)) else None
        )
        starts = dict.fromkeys((space.default, *similar, *space.starts))
        self.starts: list[Config] = [c for c in starts if c and self.proposer.allows(c)]

    def may_win(self, config: Config) -> bool:
        return config == self.incumbent or self.proposer.allows(config)

    def add(self, measurement: Measurement) -> None:
        self.proposer.claim(measurement.config)
        self.proposer.tell(measurement.config, measurement.time_us)
        self.measurements.append(measurement)
        self.best_us = min(self.best_us, measurement.time_us)
