"""`run.json` holds one `Run`, and each line of `trials.jsonl` and `finalists.jsonl` a `Trial`.

A field that is null may be left out. Times are in microseconds unless their name says otherwise.
"""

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
    """The time of one call, in one race or screening.

    Attributes:
        time_us: The median of the samples.
        noise: The standard error of the median, as a fraction of it.
        samples_us: Each sample's time for one call.
    """

    time_us: Positive
    noise: NotNegative
    samples_us: tuple[float, ...]


class Measurement(Record):
    """The outcome of one config on one problem.

    Attributes:
        config: The config that was tried.
        outcome: `ok` is right and timed, though it may be over the study's `max_error`.
            `compile_error` means that the compiler failed. `rejected` was never run, because it
            spills over 8 bytes of registers or ptxas serialized its wgmma. `wrong` failed the
            check, wrote into a guard zone, or gave other bits on a deterministic problem's second
            run. `crashed` is a trap, an illegal address or the worker's death. `timed_out` gave no
            answer in 5 s plus many times what a working kernel takes.
        detail: The message of the compiler, the check or the driver.
        timing: Its time. Only an `ok` outcome has one.
        relative_error: The error of its worst block of rows, against the reference.
        registers: The registers of a thread.
        smem_bytes: The shared memory of a block.
        disturbed: In a nightly run, any throttling or other process that disturbed the timing.
        serves: For a user's backend or a library, the results that it gives, such as `out`.
    """

    config: Config
    outcome: Outcome
    detail: str | None = None
    timing: Timing | None = None
    relative_error: NotNegative | None = None
    registers: int | None = None
    smem_bytes: int | None = None
    disturbed: str | None = None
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
    """A line of a log. It has the fields of a `Measurement`, and these.

    Attributes:
        problem: The problem's name.
        at_s: The seconds of the budget that were spent when it ended.
    """

    problem: str
    at_s: float

    @staticmethod
    def of(measurement: Measurement, problem: str, at_s: float) -> "Trial":
        return Trial(problem=problem, at_s=round(at_s, 3), **dict(measurement))

    def line(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode() + b"\n"


class PeerResult(Record):
    """How another attention library did on a problem.

    Attributes:
        name: The library's name.
        version: The library's version.
        config: Its fastest config.
        way: The short name of that config, such as `fa3-paged`.
        untimed_ways: The reason for each config that was not timed, by its short name.
        timing: The time of its fastest config.
        relative_error: Its error, on the same inputs as attntune's.
        reason: Why it was not timed.
    """

    name: str
    version: str | None = None
    config: Config | None = None
    way: str | None = None
    untimed_ways: dict[str, str] = {}
    timing: Timing | None = None
    relative_error: float | None = None
    reason: str | None = None

    def columns(self) -> dict[str, float | None]:
        """As `load_results` and the CSV name them."""
        if self.timing is None:
            return {}
        return {f"{self.name}_us": self.timing.time_us, f"{self.name}_error": self.relative_error}


class Environment(Record):
    """The hardware and the software of a run.

    Attributes:
        gpu: The kind of GPU.
        card: A hash of the GPU's UUID.
        driver, nvrtc, attntune: The version of this software.
        source_hashes: A hash of each family's kernel sources.
    """

    gpu: GpuKind
    card: str
    driver: str | None = None
    nvrtc: str
    source_hashes: dict[str, str]
    attntune: str

    def same_sources(self, other: "Environment") -> set[str]:
        """The families whose kernel sources are the same in both."""
        return {family for family, _ in self.source_hashes.items() & other.source_hashes.items()}


class Control(Record):
    """The machine's own speed, measured with fixed kernels that are never tuned.

    Attributes:
        source_hash: A hash of those kernels' sources.
        time_us: The time of the control kernel, after the winner's race.
        bandwidth_gbs: The card's read bandwidth.
        clock: The card's clock, and any other processes on it.
    """

    source_hash: str
    time_us: Positive
    bandwidth_gbs: NotNegative | None = None
    clock: Clock | None = None


class Baseline(Record):
    """The earlier result that a nightly run compares a problem with.

    Attributes:
        run: The id of the run that set it.
        winner, control: What that run measured.
        environment: The environment of the last run that was as fast.
    """

    run: str
    winner: Measurement
    control: Control | None = None
    environment: Environment


class Watch(Record):
    """A nightly run's verdict on a problem, and the baseline for the next one.

    Attributes:
        verdict: How it compares with its baseline. `slower` and `less_correct` are regressions.
        detail: The verdict in words.
        causes: What changed between the last good run and the first bad one.
        since: The id of the run that first showed the regression.
        baseline_us: The time that this run was compared with.
        machine_change: The change in the control's time, as a fraction. Positive is slower.
        baseline: The baseline for the next nightly run.
        checked_at: When the problem was last re-timed.
        searched_at: When it was last searched.
    """

    verdict: Verdict
    detail: str | None = None
    causes: tuple[str, ...] = ()
    since: str | None = None
    baseline_us: Positive | None = None
    machine_change: float | None = None
    baseline: Baseline | None = None
    checked_at: AwareDatetime | None = None
    searched_at: AwareDatetime | None = None

    @property
    def regressed(self) -> bool:
        return self.verdict in ("slower", "less_correct")


class SearchEnd(Record):
    """Why a problem's search stopped, and whether a longer one is likely to pay.

    Attributes:
        stopped_by: `exhausted` if every legal config was tried, and else `budget`.
        legal_configs: The size of the problem's space.
        last_gain_at: The number of the last trial that improved the best time by over 1%, counting
            from 1. It is 0 if none passed the check.
        more_may_pay: Whether more budget may still gain 1%.
    """

    stopped_by: Literal["budget", "exhausted"]
    legal_configs: int
    last_gain_at: int
    more_may_pay: bool


class ProblemResult(Record):
    """What a run found for one problem.

    Attributes:
        name, weight, max_error: As in the study.
        problem: What is computed.
        status: How far it got. A problem that is too big for the GPU's memory is `skipped`.
        reason: Why it was skipped or failed. In a bench run, why lookup chose its config.
        space: The values that each knob of each family could take.
        candidates: The number of configs that were tried.
        search: Why the search stopped.
        winner: The config that won the confirming race. In a bench run, the table's choice.
        default: The untuned default, in the same race.
        fallback: The best of attntune's own configs, if the winner is a user's backend.
        library: The peer that beat the winner, and that calls will run.
        self_gap: The relative gap between two copies of one kernel in the confirming race.
        clock: The GPU's clock during that race.
        peers: The other libraries.
        floor: In a bench run, the time of a kernel that only reads as many bytes.
        against: With `bench --against`, the winner's config built from the other sources.
        card: The card of its race, in a run that may have several.
        incumbent: The table's earlier choice, in the winner's race. A bench run has it only if it
            gave a wrong result.
        retimed: In a nightly run, the baseline's config in the winner's race.
        control: In a nightly run, the machine's own speed.
        watch: In a nightly run, the verdict.
    """

    name: str
    weight: Positive
    problem: StoredProblem
    max_error: Positive | None = None
    status: Literal["pending", "done", "skipped", "failed"] = "pending"
    reason: str | None = None
    space: KnobLists = {}
    candidates: int = 0
    search: SearchEnd | None = None
    winner: Measurement | None = None
    default: Measurement | None = None
    fallback: Measurement | None = None
    library: Measurement | None = None
    self_gap: float | None = None
    clock: Clock | None = None
    peers: tuple[PeerResult, ...] = ()
    floor: Timing | None = None
    against: Measurement | None = None
    card: str | None = None
    incumbent: Measurement | None = None
    retimed: Measurement | None = None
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
    """The kernel sources that `bench --against` raced the installed ones with.

    Attributes:
        path: Their folder.
        source_hashes: A hash of each family's sources.
    """

    path: str
    source_hashes: dict[str, str]


class Run(Record):
    """The summary of one `tune`, `bench` or `nightly` on one kind of GPU.

    Attributes:
        schema_version: The version of this format.
        id: The name of the run's folder.
        kind: The command. A nightly run is a `tune`, and `against` is from `bench --against`.
        study: The study's name.
        status: How far it got. A run that was killed stays `running`.
        started_at: When it started.
        finished_at: When it ended.
        budget_s: The seconds that it was given.
        elapsed_s: The seconds that it took.
        exhaustive: Whether it timed every legal config, and so is a recording.
        legal_configs: The number of legal configs, over all of its problems.
        nightly: Whether it is a nightly run.
        cards: The number of cards that shared the work.
        replay_of: For a replay, the id of the recording that all of its times come from.
        regime: The regime of all of its trials and races. It is `burst` if absent.
        bandwidth_gbs: The speed of a kernel that only reads, measured in this run.
        environment: The hardware and the software.
        against: The other kernel sources of an `against` run.
        problems: The result of each problem.
    """

    schema_version: Literal[1] = 1
    id: str
    kind: Literal["tune", "bench", "against"]
    study: str
    status: Literal["running", "interrupted", "complete"] = "running"
    started_at: AwareDatetime
    finished_at: AwareDatetime | None = None
    budget_s: float | None = None
    elapsed_s: float = 0.0
    exhaustive: bool = False
    legal_configs: int | None = None
    nightly: bool = False
    cards: int = 1
    replay_of: str | None = None
    regime: Regime = "burst"
    bandwidth_gbs: NotNegative | None = None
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
