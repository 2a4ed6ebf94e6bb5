"""The format of dispatch.json."""

from pathlib import Path
from typing import Annotated, Any, Final, Literal

from pydantic import AfterValidator, AwareDatetime, BaseModel, ConfigDict, Field, WrapSerializer

from attntune.backends.base import Config
from attntune.files import read_versioned
from attntune.gpu.device import GpuKind
from attntune.problem import Problem
from attntune.workloads.values import Regime

SCHEMA_VERSION = 2

UNSAFE_OUTCOMES: Final = ("wrong", "crashed", "timed_out")


def _without_unused_features(problem: Problem, serialize: Any) -> dict[str, Any]:
    fields = serialize(problem).items()
    return {key: value for key, value in fields if not (value is None or value is False)}


StoredProblem = Annotated[Problem, WrapSerializer(_without_unused_features)]


class _Part(BaseModel):
    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, populate_by_name=True, defer_build=True
    )


class Evidence(_Part):
    """Why this config was chosen, and under which software."""

    run: str = Field(description="The id of the run that confirmed it.")
    study: str = Field(description="The name of that run's study.")
    measured_at: AwareDatetime = Field(description="When the run ended.")
    replayed: bool = Field(description="True if it comes from a recording and not from a GPU.")
    time_us: float = Field(gt=0, description="The median of the confirming samples.")
    noise: float = Field(ge=0, description="The standard error of time_us, as a fraction of it.")
    default_time_us: float | None = Field(
        description="The untuned default's time in the same race."
    )
    relative_error: float = Field(description="The error of the worst block of rows.")
    candidates: int = Field(description="How many configs were tried for this problem.")
    source_hash: str = Field(description="A hash of the family's kernel sources.")
    nvrtc: str = Field(description="The version of NVRTC.")
    driver: str | None = Field(description="The version of the driver.")
    screened: bool = Field(
        default=False,
        description="True if --max-kernels chose it on a screening time, which is rougher.",
    )
    regime: Regime = Field(
        default="burst", description="The regime of its times. Compare times only within one."
    )


class Preferred(_Part):
    """A user's backend or a library that takes the calls of one problem from the entry's config."""

    problem: StoredProblem = Field(description="The exact problem that it was checked on.")
    config: Config = Field(description="The backend and its knobs.")
    serves: tuple[str, ...] = Field(description="The results that it gives, such as out and lse.")
    run: str = Field(description="The id of the run that confirmed it.")
    time_us: float = Field(gt=0, description="Its time, in the regime of the entry's evidence.")
    relative_error: float = Field(description="The error of its worst block of rows.")
    version: str = Field(description="The library's version, or the hash of the user's sources.")


class Entry(_Part):
    """The tuned config for one problem."""

    problem: StoredProblem = Field(description="The entry's key.")
    config: Config = Field(description="The best config of attntune's own kernels.")
    evidence: Evidence = Field(description="The measurements behind that config.")
    max_error: float | None = Field(
        default=None, gt=0, description="The study's cap. It holds for the sizes nearest to this."
    )
    preferred: tuple[Preferred, ...] | None = Field(
        default=None,
        description="Faster backends, fastest first. A call runs the first that takes it.",
    )


class Failure(_Part):
    """A config that lookup does not offer on this kind of GPU until it passes on this problem."""

    problem: StoredProblem = Field(description="The problem that it failed on.")
    config: Config = Field(description="The config that failed.")
    outcome: Literal["wrong", "crashed", "timed_out"] = Field(description="How it failed.")
    run: str = Field(description="The id of the run in which it first failed.")
    measured_at: AwareDatetime = Field(description="When that run ended.")


class UnmetCap(_Part):
    """The max_error of an entry that was removed because its config failed."""

    problem: StoredProblem = Field(description="The entry's key.")
    max_error: float = Field(gt=0, description="The cap, which still holds for the nearest sizes.")


class GpuEntries(_Part):
    """The part of a table for one kind of GPU."""

    gpu: GpuKind = Field(description="The kind of GPU.")
    entries: list[Entry] = Field(description="An entry for each tuned key.")
    failures: list[Failure] = Field(
        default=[], description="The configs that lookup does not offer."
    )
    unmet_caps: list[UnmetCap] = Field(
        default=[], description="The caps that have lost their entries."
    )


class Provenance(_Part):
    """How an exported table was made. Each entry names its own run."""

    attntune: str = Field(description="The version of attntune that exported it.")
    as_of: str | None = Field(default=None, description="The run at whose end the table was taken.")
    studies: list[str] = Field(description="The studies of its entries.")
    max_kernels: int | None = Field(default=None, description="The value of --max-kernels.")
    loss: float | None = Field(
        default=None, description="The time that --max-kernels cost, as a fraction, by weight."
    )


class TableFile(_Part):
    """An attntune dispatch table: the best confirmed config for each kind of GPU and problem."""

    # Version 2 only adds fields, so a version 1 table is read as one that has none of them.
    schema_version: Annotated[Literal[1, 2], AfterValidator(lambda _: SCHEMA_VERSION)] = Field(
        default=2, description="The version of this format."
    )
    schema_file: str | None = Field(
        default=None, alias="$schema", description="The JSON Schema's file, for editors."
    )
    provenance: Provenance | None = Field(
        default=None, description="How it was made, if it was exported."
    )
    gpus: list[GpuEntries] = Field(default=[], description="A part for each kind of GPU.")

    @property
    def entries(self) -> list[Entry]:
        return [entry for part in self.gpus for entry in part.entries]


def json_schema() -> dict[str, Any]:
    """What docs/dispatch.schema.json holds."""
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | TableFile.model_json_schema() | {"required": ["schema_version", "gpus"]}


def read_table_file(path: Path) -> TableFile:
    remedy = "Restore it, or move it away and `attntune tune` will rebuild it from the runs."
    return read_versioned(path, TableFile, SCHEMA_VERSION, "a dispatch table", remedy)
