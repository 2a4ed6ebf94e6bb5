"""Launching our kernels: from a problem and its tensors' layouts to a filled parameter struct.

The work has three stages, so that a call repeats as little as it can. A `Launcher` holds what
follows from the variant and the call's options. `Launcher.prepare` adds sizes, strides and the
grid. The `Launch` that it returns only patches addresses. `Launcher.freedom` says which sizes and
strides may be rewritten in a launch, so that a new length need not be prepared.
"""

import ctypes
import struct
import threading
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from attntune.backends.families.grids import QueueRule, SplitRule, TileRule
from attntune.backends.families.masking import bias_box, broadcast_bias, mask_params
from attntune.backends.families.params import BackwardParams, LaunchPlan, Params, PreparedLayout
from attntune.gpu import tensor_map
from attntune.gpu.device import GpuKind
from attntune.gpu.kernel import Arguments, Kernel
from attntune.gpu.memory import View, Views, dense_strides, element_bytes
from attntune.problem import FEATURES, TENSOR_ARGUMENTS, Problem

OPERANDS = ("q", "k", "v", "out")
Scales = Mapping[str, float]  # of 8-bit tensors, for all heads: q_scale, k_scale and v_scale
_ANY_BATCH = 1 << 30
_FORWARD_BYTES = ctypes.sizeof(Params)
_STRIDES = struct.Struct("3q")
_UNSCALED = {f"{side}_scale": 1.0 for side in "qkv"}


def _words_of(layout: type[ctypes.Structure], start: int = 0) -> dict[str, int]:
    return {name: start + getattr(layout, name).offset // 8 for name, *_ in layout._fields_}


# Where each parameter starts, in words of 8 bytes.
WORDS = (
    _words_of(Params)
    | _words_of(BackwardParams)
    | _words_of(PreparedLayout, Params.prepared.offset // 8)
)
_COUNTER, _SEED = WORDS["counter"], WORDS["seed_number"]


class Scratch:
    """A parameter struct to fill. The driver copies it during a launch."""

    def __init__(self) -> None:
        arguments = Arguments(BackwardParams)
        self.params, self.address = arguments.fields, arguments.address
        self.arguments = arguments
        self.memory = memoryview(arguments.fields).cast("B")
        self.words = self.memory.cast("Q")

    def set_strides(self, name: str, view: View) -> None:
        """The stride of an axis of size 1 means nothing, and becomes 0."""
        (batch, rows, heads, _), (by_batch, by_row, by_head, _) = view.shape, view.strides
        strides = (by_batch * (batch > 1), by_row * (rows > 1), by_head * (heads > 1))
        _STRIDES.pack_into(self.memory, 8 * WORDS[name] + 8, *strides)

    def set_map(self, name: str, view: View, box: tensor_map.Box, clipped: bool) -> None:
        tensor_map.encode(self.address + 8 * WORDS[name], view, box, clipped)


class _PerThread(threading.local):
    """A launch releases the GIL before the driver has copied the struct."""

    def __init__(self) -> None:
        self.scratch = Scratch()


_this_thread = _PerThread()


class Launch(NamedTuple):
    """The kernels of one call, for tensors of one layout at any aligned addresses."""

    params: bytes
    tensor_words: Sequence[tuple[int, int]]  # a word, and the tensor whose address goes there
    workspace_words: Sequence[tuple[int, int]]  # a word, and an offset into the workspace
    kernels: Sequence[tuple[Kernel, int]]  # in their order, each with its thread blocks
    counters: int
    workspace_bytes: int

    def run(
        self, addresses: Sequence[int], counters: int, workspace: int, stream: int, seed: int = 0
    ) -> None:
        """`addresses` are in the order of the views that it was prepared for."""
        scratch = _this_thread.scratch
        scratch.memory[: len(self.params)] = self.params
        words = scratch.words
        for word, index in self.tensor_words:
            words[word] = addresses[index]
        for word, offset in self.workspace_words:
            words[word] = workspace + offset
        words[_COUNTER], words[_SEED] = counters, seed
        for kernel, blocks in self.kernels:
            kernel.launch(blocks, scratch.arguments, stream)


def set_options(params: Params, problem: Problem, views: Views, scales: Scales) -> None:
    """The parameters that stay the same at all sizes."""
    params.set({"group": problem.group, "heads": problem.heads, "kv_heads": problem.kv_heads})
    params.set({**_UNSCALED, **scales})
    for feature in FEATURES.values():
        params.set(feature.params(problem))
    for name in views.keys() & TENSOR_ARGUMENTS.keys():
        if field := TENSOR_ARGUMENTS[name].fp32_field:
            setattr(params, field, views[name].dtype == "fp32")


_STRIDE_FIELDS = {name: a.stride_field for name, a in TENSOR_ARGUMENTS.items() if a.stride_field}


def set_sizes(params: Params, problem: Problem, views: Views) -> None:
    slices, keys, _, _ = views["k"].shape
    params.batch, params.max_q_len, params.max_kv_len, _ = problem.sizes
    params.q_len, params.pages = views["q"].shape[1], slices
    # The most keys that a sequence can have, whatever its length on the GPU says.
    params.kv_len = keys * (views["page_table"].shape[1] * (slices > 0) if problem.page_size else 1)
    for name, field in _STRIDE_FIELDS.items():
        if name in views and len(views[name].shape) == 2:
            setattr(params, field, views[name].strides[0])
    if problem.draft_mask:
        _, (masks, params.draft_side, _), (by_batch, *strides), _, _ = views["draft_mask"]
        params.draft_batch_stride = by_batch * (masks > 1)
        params.draft_row_stride, params.draft_column_stride = strides


class Freedom(NamedTuple):
    """The parameters of a launch on which nothing else in it depends, within a size class."""

    sizes: Collection[str]  # their fields
    strides: Mapping[tuple[str, int], int]  # by tensor and axis, each with its word


class Launcher(ABC):
    """A loaded config, for all calls that differ from this one only in sizes and strides.

    Views are named as the kernel's parameters. Those of q, k, v, out and their gradients have four
    axes. All must be usable in place, and the GPU's context must be current.
    """

    def __init__(
        self,
        kernel: Kernel,
        plan: LaunchPlan,
        problem: Problem,
        gpu: GpuKind,
        views: Views,
        scales: Scales,
    ) -> None:
        self._kernel, self._plan, self._sm_count = kernel, plan, gpu.sm_count
        self._problem = problem
        queued = isinstance(plan.rule, QueueRule)  # such a kernel always takes variable lengths
        self._clipped = queued or problem.variant(gpu.arch).variable_lengths
        self._index = {name: index for index, name in enumerate(views)}
        params = BackwardParams()
        set_options(params, problem, views, scales)
        self._options = bytes(params)
        self._set_up(problem)

    @abstractmethod
    def _set_up(self, problem: Problem) -> None:
        """Works out whatever else stays the same."""

    @abstractmethod
    def prepare(self, problem: Problem, views: Views) -> Launch: ...

    def freedom(self) -> Freedom:
        return Freedom((), {})

    def _begin(self, problem: Problem, views: Views) -> Scratch:
        scratch = _this_thread.scratch
        scratch.memory[:] = self._options
        set_sizes(scratch.params, problem, views)
        if problem.mask:
            scratch.params.set(mask_params(views["mask_cells"]))
        if problem.bias:
            scratch.set_strides("bias", views["bias"])
        return scratch

    @staticmethod
    def _set_bias_map(scratch: Scratch, field: str, views: Views, queries: int) -> None:
        if views["k"].shape[1]:  # a map cannot be empty, and without keys it is not used
            bias = broadcast_bias(views["bias"], views["q"])
            scratch.set_map(field, bias, bias_box(bias, queries), False)


class ForwardLauncher(Launcher):
    def _set_up(self, problem: Problem) -> None:
        boxes, preparation = self._plan.boxes, self._plan.preparation
        named = {"q": boxes.q, "out": boxes.out, "k": boxes.kv} if boxes else {}
        self._boxes = {name: box for name, box in named.items() if box}
        if boxes and not preparation:
            self._boxes["v"] = boxes.kv
        ragged_keys = ("k", "v", "source_k") if "cu_seqlens_k" in self._index else ()
        self._ragged = ("q", "out", "source_q", *ragged_keys) if problem.ragged else ()
        self._quantized = ("q", "k") if preparation and preparation.quantized_row_bytes else ()
        self._tensor_words = [
            (WORDS[f"source_{name}"] if name in self._quantized else self._word_of(name), index)
            for name, index in self._index.items()
        ]

    def _word_of(self, name: str) -> int:
        """A tensor map starts with its tensor's address."""
        mapped = name in self._boxes or (name == "bias" and self._boxes)
        return WORDS[f"{name}_map" if mapped else name]

    def prepare(self, problem: Problem, views: Views) -> Launch:
        scratch = self._begin(problem, views)
        blocks, grid_params, counters, workspace_bytes = self._plan.rule.grid(
            problem, self._sm_count
        )
        scratch.params.set(grid_params)
        q, k, tensor_words = views["q"], views["k"], self._tensor_words
        operands = {"q": q, "k": k, "v": views["v"], "out": views["out"]}
        if 0 in k.shape:  # a map cannot be empty; the kernel only loads from past its end
            one_row = (1, 1, 1, problem.head_dim)
            operands["k"] = operands["v"] = q._replace(
                shape=one_row, strides=dense_strides(one_row)
            )
            keys = (self._index["k"], self._index["v"])
            tensor_words = [(w, self._index["q"] if i in keys else i) for w, i in tensor_words]

        kernels, workspace_words = [(self._kernel, blocks)], [(WORDS["workspace"], 0)]
        if preparation := self._plan.preparation:
            prepared = preparation.for_call(problem, k.shape[1], blocks)
            scratch.params.prepared = PreparedLayout(**prepared.layout)
            workspace_bytes = prepared.workspace_bytes
            kernels[:0] = [
                (self._kernel.sibling(entry, preparation.threads, preparation.smem_bytes), count)
                for entry, count in prepared.launches.items()
            ]
            for name in self._quantized:
                operands[f"source_{name}"] = operands[name]
                operands[name] = _quantized(operands[name], preparation.quantized_row_bytes)
                workspace_words.append((self._word_of(name), prepared.layout[f"{name}_at"]))
            operands = {name: _in_pairs(view) for name, view in operands.items()}

        for name, view in operands.items():
            if name in self._ragged:
                view = for_every_sequence(view)
            scratch.set_strides(name, view)
            if name in self._boxes:
                scratch.set_map(name + "_map", view, self._boxes[name], self._clipped)
        if problem.bias and self._boxes and isinstance(rule := self._plan.rule, TileRule):
            self._set_bias_map(scratch, "bias_map", views, rule.warps * rule.slab_rows)
        params = scratch.memory[:_FORWARD_BYTES].tobytes()
        return Launch(params, tensor_words, workspace_words, kernels, counters, workspace_bytes)

    def freedom(self) -> Freedom:
        """A tensor map holds its tensor's strides and pages and, unless it is clipped, its rows."""
        plan, ragged, paged = self._plan, self._problem.ragged, self._problem.page_size
        masked = self._problem.mask or self._problem.bias or self._problem.draft_mask
        if plan.preparation or masked or (plan.boxes and not self._clipped):
            return Freedom((), {})
        sizes = ["kv_len", "max_kv_len", *(() if plan.boxes and paged else ("pages",))]
        sizes += ["q_len"] * ragged
        maps_batch = plan.boxes and self._problem.cached and not paged
        if ragged and not isinstance(plan.rule, SplitRule):  # the grid is its whole size class's
            sizes += ["max_q_len", *(() if maps_batch else ("batch",))]
        unmapped = [name for name in OPERANDS if name not in self._boxes]
        strides = {(name, axis): WORDS[name] + 1 + axis for name in unmapped for axis in range(3)}
        return Freedom(sizes, strides | {("page_table", 0): WORDS["page_table_stride"]})


def _quantized(source: View, row_bytes: int) -> View:
    """The 8-bit copy in the workspace, where a head's rows lie together. It has no address yet."""
    batch, rows, heads, _ = source.shape
    strides = (heads * rows * row_bytes, row_bytes, rows * row_bytes, 1)
    return source._replace(shape=(batch, rows, heads, row_bytes), strides=strides, dtype="int8")


def _in_pairs(view: View) -> View:
    """Prefill kernels move two 8-bit values as one of 16 bits."""
    if element_bytes(view.dtype) > 1:
        return view
    return view._replace(
        shape=(*view.shape[:3], view.shape[3] // 2),
        strides=(*(stride // 2 for stride in view.strides[:3]), 1),
        dtype="bf16",
    )


def for_every_sequence(ragged: View) -> View:
    """Kernels index a ragged tensor by sequence too, with a stride of 0."""
    address, (_, rows, heads, dim), (_, by_row, by_head, by_dim), dtype, device = ragged
    return View(
        address, (_ANY_BATCH, rows, heads, dim), (0, by_row, by_head, by_dim), dtype, device
    )
