"""What a run folder holds. docs/results.md describes the format."""

from typing import Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict

from attntune.families.base import Config
from attntune.families.space import KnobLists
from attntune.gpu.device import GpuKind
from attntune.gpu.nvml import Clock
from attntune.problem import Problem

SCHEMA_VERSION = 1

Outcome = Literal["ok", "compile_error", "rejected", "wrong", "crashed", "timed_out"]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Timing(Record):
    time_us: float  # the median of the samples, each of which is per call
    noise: float  # the median's standard error, as a fraction of it
    samples_us: tuple[float, ...]


class Measurement(Record):
    """What became of one config on one problem. Only an `ok` one has a timing."""

    config: Config
    outcome: Outcome
    detail: str | None = None  # the compiler's, checker's or driver's words
    timing: Timing | None = None
    relative_error: float | None = None
    registers: int | None = None
    smem_bytes: int | None = None

    @property
    def time_us(self) -> float:
        return self.timing.time_us if self.timing else float("inf")


class Trial(Measurement):
    """A line of trials.jsonl (screening) or of finalists.jsonl (confirming)."""

    problem: str
    at_s: float  # how much of the budget was spent when it ended


class PeerResult(Record):
    name: str
    version: str | None = None
    way: str | None = None  # the fastest of the ways to call it
    timing: Timing | None = None
    reason: str | None = None  # why it was not timed


class ProblemResult(Record):
    name: str
    weight: float
    problem: Problem
    status: Literal["pending", "done", "skipped", "failed"] = "pending"
    reason: str | None = None
    space: KnobLists = {}
    candidates: int = 0
    winner: Measurement | None = None  # in a bench run, the table's choice
    default: Measurement | None = None
    self_gap: float | None = None  # between two copies of one kernel in the confirming race
    clock: Clock | None = None
    peers: tuple[PeerResult, ...] = ()
    floor: Timing | None = None  # of a kernel that only reads as many bytes as the problem moves
    against: Measurement | None = None  # the same config from other kernel sources


class Environment(Record):
    gpu: GpuKind
    card: str  # a hash of the GPU's UUID
    driver: str | None
    nvrtc: str
    source_hashes: dict[str, str]
    attntune: str


class Run(Record):
    """run.json."""

    schema_version: Literal[1] = 1
    id: str
    kind: Literal["tune", "bench"]
    study: str
    status: Literal["running", "interrupted", "complete"] = "running"
    started_at: AwareDatetime
    finished_at: AwareDatetime | None = None
    budget_s: float | None = None
    elapsed_s: float = 0.0
    exhaustive: bool = False
    replay_of: str | None = None  # the recording that all its timings come from
    regime: Literal["burst"] = "burst"
    bandwidth_gbs: float | None = None  # of a kernel that only reads, measured in this run
    environment: Environment
    problems: tuple[ProblemResult, ...]

    @property
    def replayed(self) -> bool:
        return self.replay_of is not None
