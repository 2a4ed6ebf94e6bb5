"""The host's side of kernels/append_to_cache.cu. Tensors go by flash-attn's names."""

import ctypes
import functools
from typing import Any, get_args

from attntune.backends.families.helpers import append_spec
from attntune.errors import InputError
from attntune.gpu.archs import WARP_THREADS
from attntune.gpu.device import open_device
from attntune.gpu.memory import Layout, View, Views, dense_strides
from attntune.problem import MAX_LENGTH, Dtype
from attntune.runtime.arrays import Library
from attntune.runtime.helpers import launch_over
from attntune.runtime.views import require_on, require_writable

_INDICES = ("cache_seqlens", "cache_batch_idx", "block_table")
_FIELDS = {"rotary_cos": "cos", "rotary_sin": "sin", "cache_seqlens": "lengths"}
_FIELDS |= dict.fromkeys(("cache_batch_idx", "block_table"), "table")
_TENSORS = ("q", "rotated_q", "k", "v", "k_cache", "v_cache", "cos", "sin")
_SIZES = ("batch", "heads", "kv_heads", "dim", "value_dim", "q_len", "new_len", "slices")
_SIZES_AND_FLAGS = (*_SIZES, "slice_rows", "capacity", "angles", "positions", "interleaved")


class _Tensor(ctypes.Structure):
    _fields_ = (("data", ctypes.c_uint64), ("strides", ctypes.c_int64 * 4))


class _AppendParams(ctypes.Structure):
    _fields_ = (
        *((name, _Tensor) for name in _TENSORS),
        *((name, ctypes.c_uint64) for name in ("lengths", "table", "new_lengths")),
        ("lengths_stride", ctypes.c_int64),
        ("table_strides", ctypes.c_int64 * 2),
        *((name, ctypes.c_int) for name in (*_SIZES_AND_FLAGS, "query_step")),
    )


def append_to_cache(
    library: Library, tensors: dict[str, Any], interleaved: bool, queries_advance: bool
) -> tuple[Any, Any]:
    """Returns the rotated queries, or None without rotary tables, and the new lengths.

    Where a token has no place in the cache, its sequence's length is beyond any cache's room, for
    which attention gives NaN.

    `tensors` begin with q, and hold k, v, k_cache, v_cache and cache_seqlens. They may hold both
    rotary tables, and cache_batch_idx or block_table.
    """
    views, stream, _ = library.views(tensors, None)
    layouts = tuple([view[1:] for view in views.values()])
    params = _AppendParams.from_buffer_copy(_params_for(tuple(views), layouts))
    params.interleaved, params.query_step = interleaved, queries_advance
    q_shape, _, dtype, ordinal = layouts[0]
    device = open_device(ordinal)

    rotated = None
    if "rotary_cos" in tensors:
        rotated, params.rotated_q.data = library.empty(q_shape, dtype, ordinal, stream)
    new_lengths, params.new_lengths = library.empty((params.batch,), "int32", ordinal, stream)
    words = memoryview(params).cast("B").cast("Q")
    for name, view in views.items():
        words[getattr(_AppendParams, _FIELDS.get(name, name)).offset // 8] = view.address

    rows = params.batch * max(params.new_len * params.kv_heads + params.q_len * params.heads, 1)
    with device.current():
        spec = append_spec(device.kind.arch, dtype)
        launch_over(rows * WARP_THREADS, device, spec, params, stream)
    library.mark_written(tensors["k_cache"])
    library.mark_written(tensors["v_cache"])
    return rotated, new_lengths


@functools.lru_cache(maxsize=256)
def _params_for(names: tuple[str, ...], layouts: tuple[Layout, ...]) -> bytes:
    views = {name: View(0, *layout) for name, layout in zip(names, layouts, strict=True)}
    _check_types(views)
    _check_shapes(views)
    q, k, cache = views["q"], views["k"], views["k_cache"]
    params = _AppendParams(
        batch=q.shape[0],
        heads=q.shape[2],
        kv_heads=k.shape[2],
        dim=q.shape[3],
        value_dim=views["v"].shape[3],
        new_len=k.shape[1],
        slices=cache.shape[0],
        slice_rows=cache.shape[1],
        capacity=_capacity(views),
        lengths_stride=views["cache_seqlens"].strides[0],
    )
    for name in ("q", "k", "v", "k_cache", "v_cache"):
        getattr(params, name).strides = views[name].strides
    if table := views.get("block_table") or views.get("cache_batch_idx"):
        params.table_strides = (*table.strides, 0)[:2]
    if "rotary_cos" in views:
        _check_rotary(views)
        params.positions, params.angles = views["rotary_cos"].shape
        params.q_len, params.rotated_q.strides = q.shape[1], dense_strides(q.shape)
        for name in ("rotary_cos", "rotary_sin"):
            by_position, by_angle = views[name].strides
            getattr(params, _FIELDS[name]).strides = (0, by_position, 0, by_angle)
    return bytes(params)


def _capacity(views: Views) -> int:
    table = views.get("block_table")
    return views["k_cache"].shape[1] * (table.shape[1] if table else 1)


def _check_types(views: Views) -> None:
    q = views["q"]
    if q.dtype not in get_args(Dtype):
        raise InputError(f"q is {q.dtype}. Convert it to fp16 or bf16.")
    for name, view in views.items():
        if view.dtype != (wanted := "int32" if name in _INDICES else q.dtype):
            raise InputError(f"{name} is {view.dtype}. Here it must be {wanted}.")
        require_on(q.device, name, view.device)


def _check_shapes(views: Views) -> None:
    for name, view in views.items():
        axes = 2 if name.startswith(("rotary", "block")) else 1 if name in _INDICES else 4
        if len(view.shape) != axes:
            raise InputError(f"{name} has shape {view.shape}. Pass a tensor with {axes} axes.")
    batch, _, _, dim = views["q"].shape
    slices, rows, kv_heads, _ = views["k_cache"].shape
    new_len, value_dim = views["k"].shape[1], views["v_cache"].shape[3]
    wanted: dict[str, tuple[int, ...]] = {
        "k_cache": (slices, rows, kv_heads, dim),
        "v_cache": (slices, rows, kv_heads, value_dim),
        "k": (batch, new_len, kv_heads, dim),
        "v": (batch, new_len, kv_heads, value_dim),
    }
    wanted |= {name: (batch, *views[name].shape[1:]) for name in _INDICES if name in views}
    for name, shape in wanted.items():
        if views[name].shape != shape:
            raise InputError(f"{name} has shape {views[name].shape}. It needs {shape}.")
    if not new_len <= _capacity(views) <= MAX_LENGTH:
        raise InputError(
            f"k has {new_len:,} tokens, and the cache has room for {_capacity(views):,}. Pass a "
            f"cache that holds them, of at most {MAX_LENGTH:,} tokens a sequence."
        )
    for name in ("k_cache", "v_cache"):
        require_writable(name, views[name])


def _check_rotary(views: Views) -> None:
    cos, sin = views["rotary_cos"].shape, views["rotary_sin"].shape
    positions, angles = max(_capacity(views), 1), views["q"].shape[3] // 2
    if cos != sin or cos[0] < positions or cos[1] > angles:
        raise InputError(
            f"rotary_cos and rotary_sin have shapes {cos} and {sin}. They must be alike, with a "
            f"row for each of the cache's {positions:,} positions and at most {angles} columns."
        )
