"""Whether a run is going. A killed one says "running" for ever, so recent writes decide."""

import contextlib
import time
from dataclasses import dataclass

from attntune.store.catalog import Catalog, RunHead

QUIET_LIMIT_S = 120  # longer than a slow compile, or a hung candidate and its worker's restart


@dataclass(frozen=True)
class Activity:
    head: RunHead
    written_ns: int

    @property
    def quiet_s(self) -> float:
        return max(0.0, time.time() - self.written_ns / 1e9)

    @property
    def live(self) -> bool:
        return self.head.info.status == "running" and self.quiet_s < QUIET_LIMIT_S


def activity_of(head: RunHead) -> Activity:
    """Looks at the logs' times, and neither opens them nor touches the writer's lock."""
    written_ns = head.file.modified_ns
    with contextlib.suppress(OSError):
        for log in head.folder.glob("*.jsonl"):
            written_ns = max(written_ns, log.stat().st_mtime_ns)
    return Activity(head, written_ns)


def live_runs(catalog: Catalog) -> list[Activity]:
    unfinished = (activity_of(head) for head in catalog.heads if head.info.status == "running")
    return [activity for activity in unfinished if activity.live]


def state_of(head: RunHead) -> str:
    """Its status, except that a run that has gone quiet is "stopped"."""
    if head.info.status == "running" and not activity_of(head).live:
        return "stopped"
    return head.info.status
