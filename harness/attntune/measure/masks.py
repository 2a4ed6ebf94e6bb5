"""A problem's mask and bias on the GPU."""

import math

import numpy as np

from attntune.gpu.device import Device
from attntune.gpu.driver import api, checked
from attntune.gpu.memory import Array, element_bytes
from attntune.gpu.tensor_map import ALIGNMENT_BYTES
from attntune.problem import ELEMENT_BYTES, MASK_TENSORS, Problem
from attntune.runtime import block_mask
from attntune.runtime.arrays import Allocation
from attntune.workloads.masks import pattern_of

_BIAS_PERIOD = 1_000_003  # a prime, so that no two rows or heads line up


def mask_arrays(device: Device, problem: Problem) -> dict[str, Array]:
    """A block mask's tensors, and under "mask" the booleans, which the reference reads."""
    pattern, start = pattern_of(problem), 0
    keep = Array.empty(device, pattern.shape, "bool8")
    for piece in pattern.pieces():
        keep.buffer.write(piece.tobytes(), start)
        start += piece.size

    def allocate(shape: tuple[int, ...], dtype: str, *_: int) -> Allocation:
        array = Array.empty(device, shape, dtype)
        return array, array.view.address

    packed = block_mask.pack(keep.view, allocate, 0)
    checked(api().cuCtxSynchronize())
    return {"mask": keep, **dict(zip(MASK_TENSORS, packed, strict=True))}


def bias_array(device: Device, problem: Problem) -> Array:
    """Gaussian, with its rows padded so that every kernel reads it in place."""
    dtype, (*outer, keys) = _bias_dtype(problem), problem.bias_shape
    values = np.random.default_rng(0).standard_normal(_BIAS_PERIOD, np.float32)
    if dtype == "bf16":  # its bits are the upper half of a float32's
        data = values.view("<u2")[1::2].tobytes()
    else:
        data = values.astype(np.float16 if dtype == "fp16" else np.float32).tobytes()
    padded = Array.empty(device, (*outer, keys + -keys % (ALIGNMENT_BYTES // ELEMENT_BYTES)), dtype)
    for start in range(0, size := padded.buffer.size_bytes, len(data)):
        padded.buffer.write(data[: size - start], start)
    return Array(padded.buffer, padded.view._replace(shape=problem.bias_shape))


def _bias_dtype(problem: Problem) -> str:
    return "fp32" if problem.fp32_bias else problem.dtype


def mask_and_bias_bytes(problem: Problem) -> int:
    """With the bias's gradient, to time and to check, and its reference for each exam."""
    size = 0
    if problem.mask:
        shape = pattern_of(problem).shape
        size += math.prod(shape) + 4 * sum(map(math.prod, block_mask.tensor_shapes(shape)))
    if problem.bias:
        value_bytes = element_bytes(_bias_dtype(problem)) + 4 * 4 * problem.bias_grad
        size += math.prod(problem.bias_shape) * value_bytes
    return size
