"""The format of an exported folder's manifest.json."""

import hashlib
import json
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from attntune.backends.base import Config
from attntune.backends.families.params import LaunchPlan
from attntune.gpu.device import GpuKind
from attntune.gpu.sources import KernelSpec, KernelTree
from attntune.problem import Variant

SCHEMA_VERSION = 2
FILE = "manifest.json"

FileName = Annotated[str, Field(pattern=r"^(\w+/)*\w[\w.-]*$")]


class _Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)


class ExportedKernel(_Part):
    """Configs that differ only in run-time knobs share a cubin."""

    config: Config
    cubin: FileName
    plan: LaunchPlan


class Route(_Part):
    """The kernels that serve one variant, as indices into the GPU's kernels and entries."""

    variant: Variant
    tuned: list[int]
    fallbacks: list[int]
    causal_fallbacks: list[int]
    capped: list[tuple[int, int]] = []  # (entry, kernel), for a capped entry of another variant
    exact_only: list[int] = []  # entries whose config has failed on another problem


class GpuKernels(_Part):
    gpu: GpuKind
    kernels: list[ExportedKernel]
    routes: list[Route]
    entry_kernels: list[int]  # for each of the GPU's entries in dispatch.json


class ManifestHeader(_Part):
    """The fields that every release can read, whatever has become of the launch plans.

    Attributes:
        schema_version: The version of this format.
        attntune: The version of attntune that wrote the folder.
        sha256: The checksum of every other file, by its name.
        own_sha256: The checksum of all the other fields.
    """

    model_config = ConfigDict(extra="allow")

    schema_version: Literal[1, 2] = 2
    attntune: str
    sha256: dict[FileName, str]
    own_sha256: str = ""


class Manifest(ManifestHeader):
    """What `manifest.json` holds.

    Attributes:
        nvrtc: The version of NVRTC that compiled the cubins.
        params_layout: Identifies the layout of the kernels' argument, which the cubins depend on.
        source_hashes: A hash of each family's kernel sources.
        gpus: For each kind of GPU, its cubins, their launch plans, and the calls that each serves.
    """

    model_config = ConfigDict(extra="forbid")

    nvrtc: str
    params_layout: str
    source_hashes: dict[str, str]
    gpus: list[GpuKernels]


def checksum(contents: dict[str, object]) -> str:
    """Of a manifest as JSON has it, so that fields added later leave older ones valid."""
    rest = {name: value for name, value in contents.items() if name != "own_sha256"}
    return hashlib.sha256(json.dumps(rest, sort_keys=True).encode()).hexdigest()


def cubin_name(tree: KernelTree, spec: KernelSpec) -> str:
    """The same in every export of the same sources."""
    digest = hashlib.sha256(repr((tree.hash_of(spec.file), spec)).encode()).hexdigest()
    return f"cubins/{spec.entry}-{spec.arch}-{digest[:12]}.cubin"
