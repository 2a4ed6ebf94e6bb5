"""What a problem needs on the GPU besides q, k and v: lengths, pages and its features' tensors."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from attntune.backends.families.launch import Scales
from attntune.gpu.device import Device
from attntune.gpu.memory import Array
from attntune.measure.masks import bias_array, mask_arrays
from attntune.problem import FEATURES, Problem, Variant

SEED = 0x9A3C_51E7_0B64_D28F  # of every dropout mask; both its words count
_GAIN = 32
_MAX_DRAFT_TOKENS = 64  # a longer sequence of a ragged batch is a prefill


def kv_gain(of: Problem | Variant) -> int:
    """What the values of K and V are stored times, to use their type's range."""
    return _GAIN if of.kv_dtype == "int8" else 1


def out_gain(of: Problem | Variant) -> int:
    """The same for the output, which over many keys would be subnormal in e4m3."""
    return _GAIN if of.out_dtype == "e4m3" else 1


def scales_of(problem: Problem) -> Scales:
    return {"k_scale": 1 / kv_gain(problem), "v_scale": out_gain(problem) / kv_gain(problem)}


def upload(device: Device, values: ArrayLike, dtype: str) -> Array:
    host: NDArray[Any] = np.asarray(
        values, {"int32": np.int32, "fp32": np.float32, "bool8": np.bool_}[dtype]
    )
    array = Array.empty(device, host.shape, dtype)
    array.buffer.write(host.tobytes())
    return array


def download(floats: Array) -> NDArray[np.float64]:
    """Of a dense fp32 array whose writer has finished."""
    view, buffer = floats.view, floats.buffer
    count, start = math.prod(view.shape), view.address - buffer.address
    host = np.frombuffer(buffer.read(start, 4 * count), np.float32)
    return host.astype(np.float64).reshape(view.shape)


def offsets(lengths: ArrayLike) -> NDArray[np.int64]:
    return np.concatenate(([0], np.cumsum(lengths)))


def _page_table(problem: Problem, page_size: int) -> NDArray[np.int64]:
    """Pages lie in a shuffled order, as in a server that has run for a while."""
    counts = -(-np.array(problem.key_lengths) // page_size)
    width = -(-problem.kv_len // page_size)
    table = np.zeros((problem.batch, width), np.int64)
    table[np.arange(width) < counts[:, None]] = np.random.default_rng(0).permutation(counts.sum())
    return table


def _draft_trees(problem: Problem) -> NDArray[np.bool_]:
    """Each new token sees itself and its ancestors, and its parent is any earlier one."""
    drafts = [n for n in problem.query_lengths if n <= _MAX_DRAFT_TOKENS or not problem.ragged]
    side = max(drafts, default=1)
    count = problem.batch if side <= _MAX_DRAFT_TOKENS else 1  # all share a large one
    keep, chance = np.tile(np.eye(side, dtype=bool), (count, 1, 1)), np.random.default_rng(0)
    for token in range(1, side):
        keep[:, token] |= keep[np.arange(count), chance.integers(token, size=count)]
    return keep


def extras_of(device: Device, problem: Problem) -> dict[str, Array]:
    """By the names of a call's tensors. A mask is there both as booleans and packed."""
    extras = {name: upload(device, *typed) for name, typed in extra_values(problem).items()}
    if problem.mask:
        extras |= mask_arrays(device, problem)
    if problem.bias:
        extras["bias"] = bias_array(device, problem)
    return extras


def extra_values(problem: Problem) -> dict[str, tuple[NDArray[Any], str]]:
    """Each with its type on the GPU."""
    integers: dict[str, ArrayLike] = {}
    if problem.ragged:
        integers["cu_seqlens_q"] = offsets(problem.query_lengths)
    if problem.cached:
        integers["kv_lens"] = problem.key_lengths
    elif problem.ragged:
        integers["cu_seqlens_k"] = offsets(problem.key_lengths)
    if problem.page_size:
        integers["page_table"] = _page_table(problem, problem.page_size)

    arguments = (FEATURES[name].tensor for name in problem.features)
    floats = {each.name: each.example(problem) for each in arguments if each and each.example}
    masks = {"draft_mask": _draft_trees(problem)} if problem.draft_mask else {}
    return {
        name: (np.asarray(values), dtype)
        for dtype, named in (("int32", integers), ("fp32", floats), ("bool8", masks))
        for name, values in named.items()
    }
