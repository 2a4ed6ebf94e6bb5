"""A launch as plain data: the kernels' parameter struct, and the plan for filling it."""

import ctypes
import math
from dataclasses import dataclass

from attntune.gpu.tensor_map import ALIGNMENT_BYTES, TENSOR_MAP_BYTES, Box
from attntune.problem import Problem, Variant

CUDA_DTYPES = {"fp16": "Dtype::kFp16", "bf16": "Dtype::kBf16"}
TILE_ORDERS = ("static", "dynamic")  # as enum class TileOrder

_Operand = ctypes.c_byte * TENSOR_MAP_BYTES


class Params(ctypes.Structure):
    """Mirrors kernels/attention/params.cuh."""

    _fields_ = (
        *((name, _Operand) for name in ("q", "k", "v", "out")),
        ("lse", ctypes.c_uint64),
        ("counter", ctypes.c_uint64),
        *((name, ctypes.c_int) for name in ("batch", "heads", "kv_heads", "q_len", "kv_len")),
        ("causal", ctypes.c_int),
        ("scale_log2", ctypes.c_float),
        ("tile_order", ctypes.c_int),
        ("l2_group_bytes", ctypes.c_int),
        ("padding", ctypes.c_byte * 12),
    )


def common_defines(variant: Variant, plan: "LaunchPlan", **own: int) -> tuple[tuple[str, str], ...]:
    """The defines that every family's kernel takes, and then its own."""
    numbers = {
        "ARCH": int(variant.arch.removeprefix("sm_")),
        "HEAD_DIM": variant.head_dim,
        "NEGATIVE_SCALE": variant.negative_scale,
        "SMEM_BYTES": plan.smem_bytes,
        "PARAMS_BYTES": ctypes.sizeof(Params),
    } | own
    return (("DTYPE", CUDA_DTYPES[variant.dtype]), *((k, str(int(v))) for k, v in numbers.items()))


@dataclass(frozen=True)
class Boxes:
    q: Box
    kv: Box
    out: Box


@dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    threads: int
    smem_bytes: int
    query_tile: int
    l2_group_bytes: int
    resident_blocks_per_sm: int | None = None  # if persistent; else there is a block for each tile
    tile_order: str = "static"
    boxes: Boxes | None = None  # if it takes tensor maps; else it takes addresses and strides
    alignment_bytes: int = ALIGNMENT_BYTES  # of the rows that it can use in place

    @property
    def needs_counter(self) -> bool:
        return self.tile_order == "dynamic"

    def blocks(self, problem: Problem, sm_count: int) -> int:
        tiles = problem.batch * problem.heads * math.ceil(problem.seqlen / self.query_tile)
        resident = self.resident_blocks_per_sm
        return tiles if resident is None else min(tiles, sm_count * resident)
