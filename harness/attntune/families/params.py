"""A launch as plain data: the kernels' parameter struct, and the plan for filling it."""

import ctypes
import math
from dataclasses import dataclass

from attntune.gpu.tensor_map import TENSOR_MAP_BYTES, Box
from attntune.problem import Problem

TILE_ORDERS = ("static", "dynamic")  # as enum class TileOrder

_TensorMap = ctypes.c_byte * TENSOR_MAP_BYTES


class Params(ctypes.Structure):
    """Mirrors kernels/attention/params.cuh."""

    _fields_ = (
        *((name, _TensorMap) for name in ("q", "k", "v", "out")),
        ("lse", ctypes.c_uint64),
        ("counter", ctypes.c_uint64),
        *((name, ctypes.c_int) for name in ("batch", "heads", "kv_heads", "q_len", "kv_len")),
        ("causal", ctypes.c_int),
        ("scale_log2", ctypes.c_float),
        ("tile_order", ctypes.c_int),
        ("l2_group_bytes", ctypes.c_int),
        ("padding", ctypes.c_byte * 12),
    )


@dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    threads: int
    smem_bytes: int
    blocks_per_sm: int
    query_tile: int
    q_box: Box
    kv_box: Box
    out_box: Box
    tile_order: str
    l2_group_bytes: int

    @property
    def needs_counter(self) -> bool:
        return self.tile_order == "dynamic"

    def blocks(self, problem: Problem, sm_count: int) -> int:
        """As many as stay resident, but never more than there are tiles."""
        tiles = problem.batch * problem.heads * math.ceil(problem.seqlen / self.query_tile)
        return min(tiles, sm_count * self.blocks_per_sm)
