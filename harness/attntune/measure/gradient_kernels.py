"""Launching the kernels that judge a backward pass."""

import ctypes
import math
import struct
from typing import NamedTuple

from attntune.backends.families.backward_launch import GRADIENTS
from attntune.backends.families.helpers import mask_spec
from attntune.gpu.memory import Array, Buffer, byte_span
from attntune.gpu.sources import KernelSpec
from attntune.measure.check_kernels import (
    KERNELS,
    CheckKernels,
    Dropping,
    PairTensor,
    Shape,
    address_of,
    spec_of,
    tiling_of,
)
from attntune.problem import Problem


class _GradientsParams(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64) for name in ("q", "k", "v", "d_out", "out", *GRADIENTS)),
        *((name, ctypes.c_uint64) for name in ("lse", "slopes", "row_sums", "term_squares")),
        ("d_bias", PairTensor),
        ("shape", Shape),
        ("dropping", Dropping),
        *((name, ctypes.c_float) for name in ("scale", "softcap")),
        *((name, ctypes.c_int) for name in ("plain", "rows_are_keys")),
    )


class _DifferParams(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("first", "second", "count", "differs"))


class _DistanceParams(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_uint64) for name in ("values", "expected", "count", "found"))


class BackwardOperands(NamedTuple):
    """In the order of a backward launch's views."""

    q: Array
    k: Array
    v: Array
    out: Array
    d_out: Array
    dq: Array
    dk: Array
    dv: Array
    lse: Array
    d_sinks: Array | None = None
    d_bias: Array | None = None


def as_outputs(problem: Problem) -> dict[str, Problem]:
    """For each gradient that has any rows, a forward problem whose output has its shape."""

    def with_rows(name: str) -> Problem:
        keys = name != "dq"
        lengths = problem.key_lengths if keys else problem.query_lengths
        heads = problem.kv_heads if keys else problem.heads
        return Problem(
            dtype=problem.dtype,
            batch=problem.batch,
            seqlen=max(lengths),
            kv_len=0,
            heads=heads,
            kv_heads=heads,
            head_dim=problem.head_dim,
            head_dim_v=problem.value_dim if name == "dv" else None,
            seqlens=lengths if problem.ragged else None,
        )

    return {name: with_rows(name) for name in GRADIENTS if name == "dq" or problem.kv_len}


def check_specs(problem: Problem, arch: str) -> set[KernelSpec]:
    """All that checking a problem compiles, be it forward or backward."""
    variant = problem.variant(arch)
    specs = {spec_of(name, variant) for name in KERNELS}
    if problem.op == "backward":
        specs |= {spec_of(name, variant) for name in ("gradients", "differ")}
        specs |= {spec_of("compare", p.variant(arch)) for p in as_outputs(problem).values()}
    if problem.bias_grad:
        specs.add(spec_of("distance", variant))
    if problem.mask:
        specs.add(mask_spec(arch))
    return specs


class GradientKernels(CheckKernels):
    def differentiate(
        self, operands: BackwardOperands, row_sums: Array, term_squares: dict[str, Array]
    ) -> None:
        """The reference if `out` and the gradients are fp32; else plain, in the inputs' precision.

        It fills `row_sums`, shaped as the LSE, and any `term_squares` of dq and dk. Any d_bias
        is float32 either way, and must start as zeros.
        """
        p, o = self._problem, operands
        tensors = (o.q, o.k, o.v, o.d_out, o.out, o.dq, o.dk, o.dv, o.lse)
        rows, smem_bytes = tiling_of("gradients", self._variant)
        for name, heads, longest in (("dq", p.heads, p.seqlen), ("dk", p.kv_heads, p.kv_len)):
            extras = (self._extras.get("alibi_slopes"), row_sums, term_squares.get(name))
            params = _GradientsParams(
                *map(address_of, (*tensors, *extras)),
                *(
                    PairTensor.of(o.d_bias),
                    self._shape,
                    self._dropping,
                    p.softmax_scale,
                    p.softcap or 0,
                ),
                *(o.out.view.dtype != "fp32", name == "dk"),
            )
            if blocks := p.batch * heads * math.ceil(longest / rows):
                self._launch("gradients", params, blocks, smem_bytes)

    def distance(self, floats: Array, expected: Array) -> tuple[float, float]:
        """The largest error, with infinity for NaN, and the largest expected value."""
        found = Buffer(self._device, 16)
        found.fill(0, self._stream.handle)
        addresses, count = map(address_of, (floats, expected)), math.prod(floats.view.shape)
        self._launch("distance", _DistanceParams(*addresses, count, found.address))
        self._stream.synchronize()
        error, magnitude = struct.unpack("<f4xf4x", found.read())
        return error, magnitude

    def differ(self, first: Array, second: Array) -> bool:
        differs = Buffer(self._device, 4)
        differs.fill(0, self._stream.handle)
        halves = byte_span(first.view)[1] // 2
        addresses = (first.view.address, second.view.address)
        self._launch("differ", _DifferParams(*addresses, halves, differs.address))
        self._stream.synchronize()
        return any(differs.read())
