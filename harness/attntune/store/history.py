"""`history.json` gives the order of the runs, and says which of them the table has taken in.

Dates alone cannot give the order, since one run with a wrong clock would outrank all later ones. So
a run gets its place when it first appears, and keeps it. A run that has just ended is the newest,
whatever the clock says. A run that is copied in is placed by its date, ignoring dates that lie in
the future. Baselines, `--resume`, `--as-of` and the dashboard all use this order. The file is
separate from `dispatch.json` so that it outlasts a rollback, which copies an earlier table over
that one.
"""

import logging
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime, BaseModel

from attntune.dispatch.schema import GpuEntries
from attntune.errors import InputError
from attntune.files import read_versioned, write_atomically

SCHEMA_VERSION = 1
FILE = "history.json"


class SeenRun(BaseModel, frozen=True):
    id: str
    ended_at: AwareDatetime  # when it started, if it has not ended
    unfinished_bytes: int | None = None  # the size of an unfinished run's files when last read


class Rollback(BaseModel, frozen=True):
    to: str
    after: str  # the last run that it undid


class History(BaseModel):
    schema_version: Literal[1] = 1
    runs: list[SeenRun] = []  # oldest first, deleted ones included
    rollbacks: list[Rollback] = []
    failures: list[GpuEntries] = []  # as in the table, without the entries

    @staticmethod
    def read(results: Path) -> "History":
        if (path := results / FILE).exists():
            remedy = "The runs are put in order by their dates instead."
            try:
                return read_versioned(path, History, SCHEMA_VERSION, "a history of runs", remedy)
            except InputError as error:
                logging.getLogger("attntune").warning("%s", error)
        return History()

    def write(self, results: Path) -> None:
        write_atomically(results / FILE, self.model_dump_json(indent=1, exclude_none=True).encode())

    def ranks(self) -> dict[str, int]:
        return {run.id: rank for rank, run in enumerate(self.runs)}

    def add(self, arrivals: Iterable[SeenRun], present: datetime) -> None:
        """Appends runs. Each goes before any final runs that have a later date in the past.

        So a run that has just ended goes last whatever the clock says, or once said, and an old
        run that is copied in goes among those of its own date.
        """
        ordered = sorted(arrivals, key=lambda run: (run.ended_at <= present, run.ended_at))
        moved = {run.id for run in ordered}
        self.runs = [run for run in self.runs if run.id not in moved]
        for run in ordered:
            self.runs.insert(self._place_for(run.ended_at, present), run)

    def ranks_with(self, dates: Mapping[str, datetime], present: datetime) -> dict[str, int]:
        """Each run's rank, including runs not listed yet. `dates` gives their end times by id."""
        placed = {run.id for run in self.runs if run.unfinished_bytes is None}
        extended = self.model_copy()
        arrivals = (SeenRun(id=id_, ended_at=at) for id_, at in dates.items() if id_ not in placed)
        extended.add(arrivals, present)
        return extended.ranks()

    def _place_for(self, ended_at: datetime, present: datetime) -> int:
        place = len(self.runs)
        for index in reversed(range(place)):
            if self.runs[index].ended_at <= ended_at:
                break
            if self.runs[index].ended_at <= present:
                place = index
        return place

    def runs_applied_by(self, run_id: str) -> list[str]:
        """The runs that made the table as it was when this one ended: none that were rolled back.

        The runs of one night on several kinds of GPU end at one moment, and count as one.
        """
        ranks = self.ranks()
        last, first, earlier = ranks[run_id], 0, []
        ended_at = self.runs[last].ended_at
        while last + 1 < len(self.runs) and self.runs[last + 1].ended_at == ended_at:
            last += 1
        for rollback in reversed(self.rollbacks):
            if ranks.get(rollback.to, last) <= ranks.get(rollback.after, last) < last:
                first, earlier = ranks[rollback.after] + 1, self.runs_applied_by(rollback.to)
                break
        return [*earlier, *(run.id for run in self.runs[first : last + 1])]
