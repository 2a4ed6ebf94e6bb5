"""What a run folder holds. docs/results.md describes the format."""

from dataclasses import replace
from typing import Annotated, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field, model_validator

from attntune.backends.base import Config
from attntune.backends.space import KnobLists
from attntune.dispatch.schema import StoredProblem
from attntune.gpu.device import GpuKind
from attntune.gpu.nvml import Clock
from attntune.workloads.values import Regime

SCHEMA_VERSION = 1

Outcome = Literal["ok", "compile_error", "rejected", "wrong", "crashed", "timed_out"]
Verdict = Literal[
    "slower",
    "less_correct",
    "accepted",
    "mended",
    "slower_machine",
    "disturbed",
    "unchecked",
    "no_baseline",
    "faster",
    "same",
]

# Times and weights are divided by, and their logarithms taken.
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
NotNegative = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class Timing(Record):
    time_us: Positive  # the median of the samples, each of which is per call
    noise: NotNegative  # the median's standard error, as a fraction of it
    samples_us: tuple[float, ...]


class Measurement(Record):
    """The outcome of one config on one problem. Only an `ok` one has a timing."""

    config: Config
    outcome: Outcome
    detail: str | None = None  # the compiler's, checker's or driver's message
    timing: Timing | None = None
    relative_error: NotNegative | None = None
    registers: int | None = None
    smem_bytes: int | None = None
    disturbed: str | None = None  # by another process or by throttling; set only by nightlies
    # Of a user's backend or a library: the results, such as out and lse, that calls may ask of it.
    serves: tuple[str, ...] | None = None

    @property
    def time_us(self) -> float:
        return self.timing.time_us if self.timing else float("inf")

    def exceeds(self, max_error: float | None) -> bool:
        """Whether it is right, and yet less accurate than a study allows."""
        return bool(self.timing and max_error and (self.relative_error or 0) > max_error)

    def meets(self, max_error: float | None) -> bool:
        """Whether it is right and within the cap. A pruned trial may have no error to show that."""
        known = max_error is None or self.relative_error is not None
        return self.timing is not None and known and not self.exceeds(max_error)


class Trial(Measurement):
    """A line of trials.jsonl (screening) or of finalists.jsonl (confirming)."""

    problem: str
    at_s: float  # how much of the budget was spent when it ended

    @staticmethod
    def of(measurement: Measurement, problem: str, at_s: float) -> "Trial":
        return Trial(problem=problem, at_s=round(at_s, 3), **dict(measurement))

    def line(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode() + b"\n"


class PeerResult(Record):
    name: str
    version: str | None = None
    config: Config | None = None  # its fastest
    way: str | None = None  # that config in a word, such as fa3-paged
    untimed_ways: dict[str, str] = {}  # and why
    timing: Timing | None = None
    relative_error: float | None = None  # on the same exams as ours
    reason: str | None = None  # why it was not timed

    def columns(self) -> dict[str, float | None]:
        """As `load_results` and the CSV name them."""
        if self.timing is None:
            return {}
        return {f"{self.name}_us": self.timing.time_us, f"{self.name}_error": self.relative_error}


class Environment(Record):
    gpu: GpuKind
    card: str  # a hash of the GPU's UUID
    driver: str | None = None
    nvrtc: str
    source_hashes: dict[str, str]
    attntune: str

    def same_sources(self, other: "Environment") -> set[str]:
        """The families whose kernel sources are the same in both."""
        return {family for family, _ in self.source_hashes.items() & other.source_hashes.items()}


class Control(Record):
    """The machine's own speed, measured with fixed kernels that are never tuned."""

    source_hash: str
    time_us: Positive
    bandwidth_gbs: NotNegative | None = None
    clock: Clock | None = None


class Baseline(Record):
    """The earlier result that a nightly run compares a problem with."""

    run: str
    winner: Measurement
    control: Control | None = None
    environment: Environment  # of the last run that was as fast


class Watch(Record):
    """A nightly run's verdict on a problem, and the baseline for the next one."""

    verdict: Verdict
    detail: str | None = None
    causes: tuple[str, ...] = ()
    since: str | None = None  # the run that first showed the regression
    baseline_us: Positive | None = None  # the time that this night was compared with
    machine_change: float | None = None  # in the control's time, as a fraction; positive is slower
    baseline: Baseline | None = None  # for the next night
    checked_at: AwareDatetime | None = None
    searched_at: AwareDatetime | None = None

    @property
    def regressed(self) -> bool:
        return self.verdict in ("slower", "less_correct")


class SearchEnd(Record):
    """Why a problem's search stopped, and whether a longer one is likely to pay."""

    stopped_by: Literal["budget", "exhausted"]
    legal_configs: int
    last_gain_at: int  # the last trial that improved the best time by over 1%, counting from 1
    more_may_pay: bool


class ProblemResult(Record):
    name: str
    weight: Positive
    problem: StoredProblem
    max_error: Positive | None = None  # the study's cap on `relative_error`
    status: Literal["pending", "done", "skipped", "failed"] = "pending"
    reason: str | None = None
    space: KnobLists = {}
    candidates: int = 0
    search: SearchEnd | None = None
    winner: Measurement | None = None  # in a bench run, the table's choice
    default: Measurement | None = None
    fallback: Measurement | None = None  # the best of our own configs, if the winner is a user's
    library: Measurement | None = None  # the peer that beat the winner, and that calls will run
    self_gap: float | None = None  # between two copies of one kernel in the confirming race
    clock: Clock | None = None
    peers: tuple[PeerResult, ...] = ()
    floor: Timing | None = None  # of a kernel that only reads as many bytes as the problem moves
    against: Measurement | None = None  # the same config from other kernel sources
    card: str | None = None  # of its race, in a run that may have several
    # The table's earlier choice, in the winner's race. A bench run has it only if it is wrong.
    incumbent: Measurement | None = None
    # The rest are set by nightly runs. The first two come from the winner's race.
    retimed: Measurement | None = None  # the baseline's config
    control: Control | None = None
    watch: Watch | None = None

    @property
    def trades_accuracy(self) -> bool:
        """Whether its error is worth showing beside its time."""
        return self.problem.eight_bit or self.max_error is not None

    @property
    def over_cap(self) -> bool:
        """Whether the winner breaks max_error, as a table's choice in a bench run can."""
        return self.winner is not None and self.winner.exceeds(self.max_error)


class OtherSources(Record):
    """The kernel sources that `bench --against` raced ours with."""

    path: str
    source_hashes: dict[str, str]


class Run(Record):
    """run.json."""

    schema_version: Literal[1] = 1
    id: str
    kind: Literal["tune", "bench", "against"]  # an `against` run never changes the table
    study: str
    status: Literal["running", "interrupted", "complete"] = "running"
    started_at: AwareDatetime
    finished_at: AwareDatetime | None = None
    budget_s: float | None = None
    elapsed_s: float = 0.0
    exhaustive: bool = False
    legal_configs: int | None = None  # of all its problems together
    nightly: bool = False
    cards: int = 1  # how many of this kind shared the work
    replay_of: str | None = None  # the recording that all its timings come from
    regime: Regime = "burst"
    bandwidth_gbs: NotNegative | None = None  # of a kernel that only reads, measured in this run
    environment: Environment
    against: OtherSources | None = None
    problems: tuple[ProblemResult, ...]

    @model_validator(mode="after")
    def _require_source_hashes(self) -> "Run":
        families = {result.winner.config.family for result in self.problems if result.winner}
        if missing := families - self.environment.source_hashes.keys():
            raise ValueError(f"environment.source_hashes lacks {', '.join(sorted(missing))}")
        return self

    @property
    def replayed(self) -> bool:
        return self.replay_of is not None

    def environment_of(self, result: ProblemResult) -> Environment:
        return self.environment.model_copy(update={"card": result.card or self.environment.card})

    def unexpected(self, clock: Clock | None) -> Clock | None:
        """The clock without the throttling that the run's regime brings about on purpose."""
        if clock is None or self.regime == "burst":
            return clock
        reasons = tuple(reason for reason in clock.throttle_reasons if reason != "power cap")
        return replace(clock, throttle_reasons=reasons)
