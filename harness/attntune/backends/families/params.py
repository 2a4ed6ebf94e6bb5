"""A launch as plain data: the kernels' parameter struct, and the plan for filling it."""

import ctypes
import functools
import hashlib
from collections.abc import Mapping
from dataclasses import dataclass

from attntune.backends.families.grids import Rule
from attntune.backends.families.operands import CUDA_DTYPES, Operands
from attntune.backends.families.passes import Passes
from attntune.backends.families.preparation import Preparation
from attntune.gpu.tensor_map import ALIGNMENT_BYTES, TENSOR_MAP_BYTES, Box
from attntune.problem import COMPILED, Variant

_MEANING = 3  # raise it when a field of Params, a grid rule or a tensor map changes what it means
_TensorMap = ctypes.c_byte * TENSOR_MAP_BYTES


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Divisor(ctypes.Structure):
    _fields_ = _fields(ctypes.c_uint32, "value multiplier shift")

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(value: int) -> "Divisor":
        shift = 31 + (value - 1).bit_length()
        return Divisor(value, -(-(1 << shift) // value), shift)


class StridedTensor(ctypes.Structure):
    _fields_ = _fields(ctypes.c_int64, "values batch_stride row_stride head_stride")


class PreparedLayout(ctypes.Structure):
    _fields_ = (
        *_fields(StridedTensor, "source_q source_k"),
        *_fields(ctypes.c_int64, "q_at k_at slots_at block_scales_at row_scales_at profiles_at"),
        *_fields(ctypes.c_int64, "flushed_at"),
        *_fields(ctypes.c_int, "key_slots key_slots_per_sequence"),
        *_fields(ctypes.c_int, "query_slots query_slots_per_sequence"),
    )


class Params(ctypes.Structure):
    """Mirrors kernels/attention/params.cuh."""

    _fields_ = (
        *_fields(StridedTensor, "q k v out"),
        *_fields(ctypes.c_uint64, "lse counter"),
        *_fields(ctypes.c_int, "batch heads kv_heads q_len kv_len causal"),
        *_fields(ctypes.c_float, "scale_log2"),
        *_fields(ctypes.c_int, "tile_order l2_group_bytes"),
        *_fields(Divisor, "group"),
        *_fields(ctypes.c_int, "window_left window_right"),
        *_fields(ctypes.c_uint64, "cu_seqlens_q cu_seqlens_k kv_lens page_table"),
        *_fields(ctypes.c_uint64, "sinks alibi_slopes k_scales v_scales workspace"),
        *_fields(ctypes.c_int64, "page_table_stride"),
        *_fields(ctypes.c_int, "pages max_q_len max_kv_len alibi_batch_stride sinks_are_fp32"),
        *_fields(ctypes.c_float, "softcap_gain k_scale v_scale"),
        *_fields(Divisor, "by_kv_heads parts tasks split_rounds"),
        *_fields(ctypes.c_int, "splits split_budget"),
        *_fields(ctypes.c_uint64, "q_scales"),
        *_fields(ctypes.c_float, "q_scale"),
        *_fields(ctypes.c_int, "draft_side"),
        *_fields(ctypes.c_uint64, "draft_mask"),
        *_fields(ctypes.c_int64, "draft_batch_stride draft_row_stride draft_column_stride"),
        *_fields(ctypes.c_byte * 32, "padding"),
        *_fields(_TensorMap, "q_map k_map v_map out_map"),
        *_fields(PreparedLayout, "prepared"),
        *_fields(ctypes.c_uint64, "seed seed_number"),
        *_fields(ctypes.c_uint32, "least_kept"),
        *_fields(ctypes.c_float, "dropout_gain"),
        *_fields(ctypes.c_uint64, "mask_cells mask_index mask_bits"),
        *_fields(
            ctypes.c_int, "mask_query_bands mask_key_bands mask_batch_stride mask_head_stride"
        ),
        *_fields(StridedTensor, "bias"),
        *_fields(ctypes.c_float, "score_gain"),
        *_fields(ctypes.c_uint64, "lse_residual"),
        *_fields(ctypes.c_byte * 8, "end_padding"),
        *_fields(_TensorMap, "bias_map"),
    )

    def set(self, numbers: Mapping[str, float]) -> None:
        for name, value in numbers.items():
            setattr(self, name, Divisor.of(value) if name in _DIVISORS else value)


class BackwardParams(Params):
    """Mirrors kernels/backward/params.cuh."""

    _fields_ = (
        *_fields(_TensorMap, "keys_resident0 keys_resident1 keys_streamed0 keys_streamed1"),
        *_fields(_TensorMap, "queries_resident0 queries_resident1"),
        *_fields(_TensorMap, "queries_streamed0 queries_streamed1 dq_map dk_map dv_map"),
        *_fields(StridedTensor, "d_out dq dk dv"),
        *_fields(ctypes.c_uint64, "d_lse d_sinks stats dq_sums dq_delivered"),
        *_fields(ctypes.c_uint32, "slots_per_head padding_after_slots"),
        *_fields(StridedTensor, "whole_dk whole_dv"),
        *_fields(Divisor, "group_parts"),
        *_fields(ctypes.c_int, "heads_per_part"),
        *_fields(ctypes.c_float, "gradient_gain"),
        *_fields(StridedTensor, "d_bias"),
        *_fields(ctypes.c_int64, "d_bias_size"),
        *_fields(ctypes.c_int, "d_bias_key_stride"),
        *_fields(ctypes.c_byte * 12, "last_padding"),
        *_fields(_TensorMap, "queries_bias_map"),
    )


_DIVISORS = {
    name for name, kind, *_ in (*Params._fields_, *BackwardParams._fields_) if kind is Divisor
}


def params_layout() -> str:
    """Exported cubins run only under an attntune with the same."""
    layout = [
        [(name, kind.__name__, getattr(struct, name).offset) for name, kind, *_ in struct._fields_]
        for struct in (Params, BackwardParams, PreparedLayout, StridedTensor, Divisor)
    ]
    return hashlib.sha256(repr((_MEANING, layout)).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Boxes:
    q: Box | None  # None for a tensor that the kernel takes by its address
    kv: Box
    out: Box | None


@dataclass(frozen=True, kw_only=True)
class LaunchPlan:
    threads: int
    smem_bytes: int
    rule: Rule
    boxes: Boxes | None = None  # if it takes tensor maps; else it takes addresses and strides
    alignment_bytes: int = ALIGNMENT_BYTES  # of the rows that it can use in place
    dependent_launch: bool = False
    preparation: Preparation | None = None  # by further kernels of the same cubin
    passes: Passes | None = None  # of a backward family, whose rule then only ranks its configs


def variant_defines(variant: Variant) -> dict[str, str]:
    """What kernels/attention/variant.cuh reads."""
    numbers = {
        "ARCH": int(variant.arch.removeprefix("sm_")),
        "HEAD_DIM": variant.head_dim,
        "VALUE_DIM": variant.value_dim,
        "NEGATIVE_SCALE": variant.negative_scale,
        "VARIABLE_LENGTHS": variant.variable_lengths,
        "PAGE_SIZE": variant.page_size or 0,
        **{name.upper(): name in variant.features for name in COMPILED},
        "QUANTIZES": variant.quantize is not None,
    }
    operands = Operands(variant)
    types = {
        "DTYPE": operands.sixteen_bit,
        "SCORE_TYPE": operands.scores,
        "WEIGHT_TYPE": operands.weights,
        "OUT_TYPE": operands.out,
    }
    return {k: CUDA_DTYPES[v] for k, v in types.items()} | {
        k: str(int(v)) for k, v in numbers.items()
    }


def common_defines(
    variant: Variant, plan: LaunchPlan, **own: int | str
) -> tuple[tuple[str, str], ...]:
    """The defines that every family's kernel takes, and then its own."""
    rest = {"SMEM_BYTES": plan.smem_bytes, "PARAMS_BYTES": ctypes.sizeof(Params)} | own
    if ahead := plan.preparation:
        rest |= {"PREPARE_THREADS": ahead.threads, "PREPARE_SMEM_BYTES": ahead.smem_bytes}
    spelled = {
        name: value if isinstance(value, str) else str(int(value)) for name, value in rest.items()
    }
    return tuple((variant_defines(variant) | spelled).items())
