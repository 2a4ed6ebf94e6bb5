"""Launching the kernels in kernels/check: inputs, the reference, and the comparison."""

import ctypes
import math
import struct
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from attntune.gpu.archs import WARP_THREADS
from attntune.gpu.device import Device
from attntune.gpu.kernel import Arguments
from attntune.gpu.loader import loaded_kernel
from attntune.gpu.memory import Array, Buffer, element_bytes
from attntune.gpu.sources import KernelSpec
from attntune.gpu.stream import Stream
from attntune.measure.batch import SEED, kv_gain, offsets, out_gain
from attntune.measure.guarded import GUARD_BYTES
from attntune.problem import Problem, Variant

BLOCK_ROWS = 16
KERNELS = ("gaussian", "peaked", "model_like", "reference", "compare")

_THREADS = 128
_BLOCKS_PER_SM = 16
_DROPOUT_LEVELS = 1 << 16
_PEAK_LOGIT = 16.0  # outweighs 100k other keys, and forces a lazy softmax to rescale
_LARGEST_GAIN = 1000.0  # keeps peaked fp16 queries finite
_SAMPLE_ROWS = 32  # as kSampleRows
_SAMPLE_PRODUCTS = 3e10  # the multiply-adds that a sampled reference aims for

_TYPE_NUMBERS = {"fp16": 0, "bf16": 0, "e4m3": 1, "int8": 2}

_Address = ctypes.c_uint64


class PairTensor(ctypes.Structure):
    _fields_ = (("values", _Address), ("strides", ctypes.c_int64 * 4))

    @staticmethod
    def of(array: Array | None) -> "PairTensor":
        if array is None:
            return PairTensor()
        address, shape, strides, _, _ = array.view
        return PairTensor(
            address, tuple(by * (n > 1) for n, by in zip(shape, strides, strict=True))
        )


class Shape(ctypes.Structure):
    _fields_ = (
        *((name, _Address) for name in ("sequences", "page_table")),
        *(
            (name, ctypes.c_int)
            for name in ("batch", "heads", "kv_heads", "longest_q", "lse_stride")
        ),
        *((name, ctypes.c_int) for name in ("page_size", "table_width", "left", "right")),
        *((name, ctypes.c_int) for name in ("shared_row", "head_step", "fp32_bias")),
        *((name, PairTensor) for name in ("mask", "bias")),
        *((name, ctypes.c_int) for name in ("drafts", "draft_side")),
        ("draft_mask", _Address),
    )


class Dropping(ctypes.Structure):
    _fields_ = (
        ("seed", ctypes.c_uint64),
        ("share", ctypes.c_float),
        ("least_kept", ctypes.c_uint),
    )


class _GaussianParams(ctypes.Structure):
    _fields_ = (
        ("values", _Address),
        *((name, ctypes.c_int64) for name in ("count", "seed")),
        *((name, ctypes.c_int) for name in ("in_cache", "channels")),
        ("offset", ctypes.c_float),
    )


class _PeakedParams(ctypes.Structure):
    _fields_ = (
        *((name, _Address) for name in ("q", "k")),
        ("shape", Shape),
        *((name, ctypes.c_float) for name in ("gain", "logit")),
    )


class _ModelLikeParams(ctypes.Structure):
    _fields_ = (
        *((name, _Address) for name in ("q", "k", "v")),
        ("shape", Shape),
        ("longest", ctypes.c_int),
    )


class _ReferenceParams(ctypes.Structure):
    _fields_ = (
        *((name, _Address) for name in ("q", "k", "v", "out", "lse", "rounded_out")),
        *((name, _Address) for name in ("sinks", "slopes")),
        ("shape", Shape),
        ("dropping", Dropping),
        *((name, ctypes.c_float) for name in ("scale", "softcap")),
        ("plain", ctypes.c_int),
    )


class _CompareParams(ctypes.Structure):
    _fields_ = (
        *((name, _Address) for name in ("out", "lse", "reference_out", "reference_lse")),
        ("term_squares", _Address),
        ("guards", _Address * 3),
        ("findings", _Address),
        ("shape", Shape),
        ("guard_words", ctypes.c_int),
    )


class Operands(NamedTuple):
    q: Array
    k: Array
    v: Array
    out: Array
    lse: Array | None = None


class Worst(NamedTuple):
    block: int  # of BLOCK_ROWS rows, counted through batch, heads and tokens
    value: float


@dataclass(frozen=True)
class Findings:
    error: Worst
    relative_error: Worst
    lse_error: Worst
    magnitude: Worst
    guard_touched: bool


def tiling_of(kernel: str, variant: Variant) -> tuple[int, int]:
    """A thread block's rows, and its bytes of shared memory.

    Wide heads get fewer, so that a block fits in Turing's 64 KiB or, for gradients, Ada's 99.
    """
    dim, value_dim = (-(-d // 4) * 4 for d in (variant.head_dim, variant.value_dim))
    if kernel == "gradients":
        both = dim + value_dim
        rows = 32 if both <= 256 else 16 if both <= 384 else 8
        return rows, 4 * (rows * (both + 2 * WARP_THREADS) + WARP_THREADS * (both + 2 * 4))
    widest = max(dim, value_dim)
    rows = 32 if widest <= 192 else 16 if widest <= 256 else 8
    return rows, 4 * (rows * (dim + WARP_THREADS) + WARP_THREADS * (widest + 4 + 2))


def spec_of(kernel: str, variant: Variant) -> KernelSpec:
    rows, smem_bytes = tiling_of(kernel, variant)
    defines = {
        "BF16": int("fp16" not in (variant.dtype, variant.out_dtype)),
        "HEAD_DIM": variant.head_dim,
        "VALUE_DIM": variant.value_dim,
        "QUERY_TYPE": _TYPE_NUMBERS["e4m3" if variant.has("fp8_queries") else variant.dtype],
        "KV_TYPE": _TYPE_NUMBERS[variant.kv_dtype or variant.dtype],
        "OUT_TYPE": _TYPE_NUMBERS[variant.out_dtype or variant.dtype],
        "KV_GAIN": kv_gain(variant),
        "OUT_GAIN": out_gain(variant),
        "BLOCK_ROWS": BLOCK_ROWS,
        "REFERENCE_ROWS": rows,
        "SMEM_BYTES": smem_bytes,
    }
    pairs = tuple((name, str(value)) for name, value in defines.items())
    return KernelSpec(f"check/{kernel}.cu", variant.arch, pairs)


def head_step_for(problem: Problem) -> int:
    """The sparsest sample still has one head of each block of rows in each sequence."""
    lengths = zip(problem.query_lengths, problem.key_lengths, strict=True)
    keys_walked = sum(
        math.ceil(queries / _SAMPLE_ROWS) * min(keys, problem.keys_seen)
        for queries, keys in lengths
    )
    products = keys_walked * _SAMPLE_ROWS * problem.heads * (problem.head_dim + problem.value_dim)
    return min(int(products / _SAMPLE_PRODUCTS) + 1, problem.heads)


def address_of(array: Array | None) -> int:
    return array.view.address if array else 0


def _sequences(problem: Problem) -> bytes:
    """An array of the struct Sequence."""
    q_lens, kv_lens = np.array(problem.query_lengths), np.array(problem.key_lengths)
    first_queries = offsets(q_lens)[:-1]
    first_keys = offsets(np.full_like(kv_lens, problem.kv_len) if problem.cached else kv_lens)[:-1]
    first_lses = first_queries * (1 if problem.ragged else problem.heads)
    columns = (first_queries, first_keys, first_lses, q_lens | kv_lens << 32)
    return np.stack(columns, axis=1).astype("<i8").tobytes()


class CheckKernels:
    def __init__(
        self,
        device: Device,
        problem: Problem,
        extras: dict[str, Array],
        stream: Stream,
        head_step: int = 1,
    ) -> None:
        self._device, self._problem, self._stream = device, problem, stream
        self._variant = problem.variant(device.kind.arch)
        self._extras, table, sequences = extras, extras.get("page_table"), _sequences(problem)
        self._sequences = Buffer(device, len(sequences))
        self._sequences.write(sequences)
        drafts = extras.get("draft_mask")
        shared_row = problem.head_dim * problem.latent
        shared_row += (problem.head_dim + problem.value_dim) * problem.packed_kv
        self._shape = Shape(
            self._sequences.address,
            address_of(table),
            *(problem.batch, problem.heads, problem.kv_heads, problem.seqlen, problem.lse_shape[2]),
            problem.page_size or 0,
            table.view.shape[1] if table else 0,
            *problem.sides,
            *(shared_row, head_step, problem.fp32_bias),
            *(PairTensor.of(extras.get(name)) for name in ("mask", "bias")),
            *(drafts.view.shape[:2] if drafts else (0, 0)),
            address_of(drafts),
        )
        share = problem.dropout or 0
        self._dropping = Dropping(SEED, share, round(share * _DROPOUT_LEVELS))
        self._findings = Buffer(device, 5 * 8)

    def _launch(
        self, name: str, params: ctypes.Structure, blocks: int = 0, smem_bytes: int = 0
    ) -> None:
        kind = self._device.kind
        spec = spec_of(name, self._variant)
        kernel = loaded_kernel(self._device, spec, _THREADS, smem_bytes)
        blocks = blocks or _BLOCKS_PER_SM * kind.sm_count
        kernel.launch(blocks, Arguments.of(params), self._stream.handle)

    def fill_gaussian(self, like: Array, seed: int, *, in_cache: bool, offset: float = 0) -> None:
        """Fills the array's whole buffer. `offset` is the size of each channel's mean."""
        buffer, view = like.buffer, like.view
        count = buffer.size_bytes // element_bytes(view.dtype)
        params = _GaussianParams(buffer.address, count, seed, in_cache, view.shape[3], offset)
        self._launch("gaussian", params)

    def fill_peaked(self, q: Array, k: Array) -> None:
        p = self._problem
        logit_per_gain = p.head_dim * p.softmax_scale
        size = 1 / max(abs(logit_per_gain), _PEAK_LOGIT / _LARGEST_GAIN)
        gain = math.copysign(size, logit_per_gain)
        logit = 0 if p.op == "backward" or p.dropout else _PEAK_LOGIT
        params = _PeakedParams(address_of(q), address_of(k), self._shape, gain, logit)
        self._launch("peaked", params)

    def make_model_like(self, gaussian: Operands) -> None:
        """Changes q, k and v in place."""
        longest = max(self._problem.seqlen, self._problem.kv_len)
        params = _ModelLikeParams(*map(address_of, gaussian[:3]), self._shape, longest)
        self._launch("model_like", params)

    def attend(
        self, operands: Operands, *, plain: bool = True, rounded_out: Array | None = None
    ) -> None:
        """The reference if `out` is fp32, with a copy in any `rounded_out`.

        Else plain attention in the inputs' own precision or, if not `plain`, the rounded reference.
        """
        q, k, v, out, lse = map(address_of, operands)
        exact = operands.out.view.dtype == "fp32"
        outputs = (out, lse, address_of(rounded_out)) if exact else (0, lse, out)
        p = self._problem
        per_head = (address_of(self._extras.get(name)) for name in ("sinks", "alibi_slopes"))
        params = _ReferenceParams(
            *(q, k, v, *outputs, *per_head, self._shape, self._dropping),
            *(p.softmax_scale, p.softcap or 0, plain and not exact),
        )
        rows, smem_bytes = tiling_of("reference", self._variant)
        self._launch(
            "reference", params, p.batch * p.heads * math.ceil(p.seqlen / rows), smem_bytes
        )

    def compare(
        self,
        actual: Operands,
        expected: Operands,
        guards: tuple[int, ...],
        term_squares: Array | None = None,
    ) -> Findings:
        tensors = map(
            address_of, (actual.out, actual.lse, expected.out, expected.lse, term_squares)
        )
        params = _CompareParams(
            *tensors, guards, self._findings.address, self._shape, GUARD_BYTES // 4
        )
        self._findings.fill(0, self._stream.handle)
        self._launch("compare", params)
        self._stream.synchronize()
        found = [Worst(*pair) for pair in struct.iter_unpack("<If", self._findings.read())]
        return Findings(found[0], found[1], found[2], found[3], bool(found[4].block))
