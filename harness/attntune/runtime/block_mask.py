"""Building a block mask's tensors: the host's side of kernels/pack_mask.cu."""

import ctypes
import functools
import itertools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any

from attntune.backends.families.grids import ceil_div, round_up
from attntune.backends.families.helpers import HELPER_THREADS, MASK_SMEM_BYTES, mask_spec
from attntune.backends.families.masking import CELL_SIZE, CELL_WORDS, MAX_CELLS, index_words
from attntune.errors import InputError
from attntune.gpu.archs import WARP_THREADS
from attntune.gpu.device import Device, open_device
from attntune.gpu.kernel import Arguments, Kernel
from attntune.gpu.loader import loaded_kernel
from attntune.gpu.memory import View
from attntune.problem import MASK_TENSORS, MAX_LENGTH
from attntune.runtime.arrays import Allocation, Library, release
from attntune.runtime.call import Call, Tensors
from attntune.runtime.views import broadcast_shape, require_broadcastable, without_repeats

Shape = tuple[int, ...]
Allocate = Callable[[Shape, str, int, int], Allocation]
_BLOCKS_PER_SM = 8
_WORD_BYTES, _ALIGNED_WORDS = 4, 64


class _PackParams(ctypes.Structure):
    _fields_ = (
        ("keep", ctypes.c_uint64),
        ("strides", ctypes.c_int64 * 4),
        *((name, ctypes.c_uint64) for name in MASK_TENSORS),
        ("sizes", ctypes.c_int * 4),
        ("bands", ctypes.c_int * 2),
    )


def tensor_shapes(shape: Shape) -> tuple[Shape, Shape, Shape]:
    """Those of MASK_TENSORS for a mask of four axes, with room for the bits of every cell."""
    batch, heads, *bands = (*shape[:2], *(ceil_div(size, CELL_SIZE) for size in shape[2:]))
    cells = batch * heads * bands[0] * bands[1]
    return (batch, heads, *bands), (batch * heads * index_words(*bands),), (cells, 2 * CELL_WORDS)


def require_within_limits(shape: Shape) -> None:
    if math.prod(max(size, 1) for size in tensor_shapes(shape)[0]) > MAX_CELLS or (
        max(shape) > MAX_LENGTH
    ):
        raise InputError(
            f"A mask of shape {shape} is too large. It is limited to {MAX_CELLS:,} blocks of "
            f"{CELL_SIZE} x {CELL_SIZE}, and to {MAX_LENGTH:,} tokens."
        )


def dense_view(view: View) -> View:
    """A boolean mask with four axes, of which those that only repeat have size 1."""
    if view.dtype != "bool8":
        raise InputError(
            f"mask is {view.dtype}. Pass booleans, true where a key is kept. Numbers to add to the "
            "scores go in bias=."
        )
    broadcast_shape("mask", view.shape)
    return without_repeats(view)


class _PerThread(threading.local):
    """A launch releases the GIL before the driver has copied the struct."""

    def __init__(self, params: _PackParams) -> None:
        self.arguments = Arguments.of(params)


class Packer:
    """The launches that pack boolean masks of one layout, which `dense_view` gives.

    MASK_TENSORS may share one buffer of `words` int32s, in which they begin at `starts`.
    """

    def __init__(self, device: Device, shape: Shape, strides: Shape, may_compile: bool) -> None:
        require_within_limits(shape)
        self.device, self.shapes = device, tensor_shapes(shape)
        cells = self.shapes[0]
        sizes = (round_up(math.prod(each), _ALIGNED_WORDS) for each in self.shapes)
        *self.starts, self.words = itertools.accumulate(sizes, initial=0)
        self._this_thread = _PerThread(_PackParams(strides=strides, sizes=shape, bands=cells[2:]))
        blocks = ceil_div(math.prod(cells), HELPER_THREADS // WARP_THREADS)
        with device.current():
            self._launches = _launches(device, cells, blocks, may_compile)

    def addresses_in(self, buffer: int) -> list[int]:
        return [buffer + _WORD_BYTES * start for start in self.starts]

    def run(self, keep: int, addresses: Sequence[int], stream: int) -> None:
        """From the booleans' address to those of MASK_TENSORS."""
        if not self.device.is_current():
            with self.device.current():
                return self.run(keep, addresses, stream)
        arguments = self._this_thread.arguments
        params = arguments.fields
        params.keep, params.mask_cells, params.mask_index, params.mask_bits = keep, *addresses
        for kernel, blocks in self._launches:
            kernel.launch(blocks, arguments, stream)
        return None


packer_for = functools.lru_cache(maxsize=128)(Packer)


def pack(keep: View, allocate: Allocate, stream: int, may_compile: bool = True) -> list[Any]:
    """MASK_TENSORS, from what `dense_view` gives. The host does not wait."""
    packer = packer_for(open_device(keep.device), keep.shape, keep.strides, may_compile)
    with packer.device.current():
        tensors, addresses = zip(
            *(allocate(shape, "int32", keep.device, stream) for shape in packer.shapes), strict=True
        )
        packer.run(keep.address, addresses, stream)
    return list(tensors)


def write_index(cells: View, index: View, stream: int) -> None:
    """For cells that were put together from several masks."""
    params = _PackParams(mask_cells=cells.address, mask_index=index.address, bands=cells.shape[2:])
    device = open_device(cells.device)
    with device.current():
        for kernel, blocks in _launches(device, cells.shape, 0, True):
            kernel.launch(blocks, Arguments.of(params), stream)


def _launches(
    device: Device, cells: Shape, packing: int, may_compile: bool
) -> list[tuple[Kernel, int]]:
    """Each kernel that has work, and its blocks."""
    spec = mask_spec(device.kind.arch)
    kernel = loaded_kernel(device, spec, HELPER_THREADS, MASK_SMEM_BYTES, may_compile=may_compile)
    both = (
        (kernel, min(packing, _BLOCKS_PER_SM * device.kind.sm_count)),
        (kernel.sibling("index_mask", HELPER_THREADS, 0), 2 * cells[0] * cells[1]),
    )
    return [launch for launch in both if launch[1]]


def with_packed_mask(library: Library, call: Call, stream: int | None, may_compile: bool) -> Call:
    """The call with a block mask in place of its boolean one, for use on the call's stream only."""
    tensors: Tensors = dict(call.tensors)
    views, stream, producers = library.views({n: tensors[n] for n in ("q", "k", "mask")}, stream)
    keep = dense_view(views["mask"])
    require_broadcastable("mask", views["mask"].shape, scores_shape(call, views["q"], views["k"]))
    del tensors["mask"]
    packed = pack(keep, library.scratch, stream, may_compile)
    release(producers, keep.device, stream)
    return call.with_tensors(tensors | dict(zip(MASK_TENSORS, packed, strict=True)))


def scores_shape(call: Call, q: Any, k: Any) -> Shape:
    """`[batch, heads, q_len, kv_len]`, from anything that has the shapes of a call's q and k."""
    if len(q.shape) != 4 or len(k.shape) != 4:
        raise InputError(
            f"q and k have shapes {tuple(q.shape)} and {tuple(k.shape)}. With mask or bias, pass "
            "[batch, tokens, heads, dim] and no cu_seqlens."
        )
    tokens = 2 if call.heads_first else 1
    return (q.shape[0], q.shape[3 - tokens], q.shape[tokens], k.shape[tokens])
