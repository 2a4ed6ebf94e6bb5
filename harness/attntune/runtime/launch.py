"""A kernel bound to one problem and its strides, so that a launch only patches addresses."""

import math
import threading
from collections.abc import Mapping, Sequence

from attntune.families.params import LaunchPlan, Params
from attntune.gpu import tensor_map
from attntune.gpu.device import Device
from attntune.gpu.kernel import Arguments, Kernel
from attntune.gpu.memory import View, dense_strides
from attntune.problem import Problem

OPERANDS = ("q", "k", "v", "out")

# Stands in for a scale of 0, which would turn a masked score into NaN.
_SMALLEST_SCALE_LOG2 = 1e-30


def _word(field: str) -> int:
    return int(getattr(Params, field).offset // 8)


_LSE, _COUNTER, _WORKSPACE = map(_word, ("lse", "counter", "workspace"))


def key_capacity(problem: Problem, views: Mapping[str, View]) -> int:
    """The most keys that a sequence can have, whatever its length on the GPU says."""
    slices, rows = views["k"].shape[:2]
    return rows * views["page_table"].shape[1] * (slices > 0) if problem.page_size else rows


def _params(problem: Problem, views: Mapping[str, View], scales: tuple[float, float]) -> Params:
    scale = abs(problem.softmax_scale)
    table, slopes, sinks = map(views.get, ("page_table", "alibi_slopes", "sinks"))
    return Params(
        batch=problem.batch,
        heads=problem.heads,
        kv_heads=problem.kv_heads,
        q_len=views["q"].shape[1],
        kv_len=key_capacity(problem, views),
        max_q_len=problem.seqlen,
        max_kv_len=problem.kv_len,
        causal=problem.causal,
        window_left=problem.sides[0],
        window_right=problem.sides[1],
        scale_log2=max((problem.softcap or scale) / math.log(2), _SMALLEST_SCALE_LOG2),
        softcap_gain=scale / (problem.softcap or 1),
        pages=views["k"].shape[0],
        page_table_stride=table.strides[0] if table else 0,
        alibi_batch_stride=slopes.strides[0] if slopes and len(slopes.shape) == 2 else 0,
        sinks_are_fp32=sinks is not None and sinks.dtype == "fp32",
        k_scale=scales[0],
        v_scale=scales[1],
    )


class Launch:
    """`views` are named as in Params: the four operands, with four axes each, and then any extras.

    All must be usable in place, and the GPU's context current.
    """

    def __init__(
        self,
        device: Device,
        kernel: Kernel,
        plan: LaunchPlan,
        problem: Problem,
        views: Mapping[str, View],
        scales: tuple[float, float] = (1.0, 1.0),
    ) -> None:
        grid = plan.rule.grid(problem, device.kind.sm_count)
        self.counters, self.workspace_bytes = grid.counters, grid.workspace_bytes
        self._kernel, self._blocks = kernel, grid.blocks
        self._lock = threading.Lock()
        self._arguments = Arguments.of(_params(problem, views, scales))
        self._arguments.fields.set(group=problem.group, **grid.params)
        self._words = memoryview(self._arguments.fields).cast("B").cast("Q")

        q, k, v, out = (views[name] for name in OPERANDS)
        self._has_keys = 0 not in k.shape
        if not self._has_keys:  # a map cannot be empty; the kernel only loads from past its end
            one_row = (1, 1, 1, problem.head_dim)
            k = v = q._replace(shape=one_row, strides=dense_strides(one_row))
        if "cu_seqlens_q" in views:
            q, out = (_for_every_sequence(view, problem.batch) for view in (q, out))
        if "cu_seqlens_k" in views:
            k, v = (_for_every_sequence(view, problem.batch) for view in (k, v))
        clipped = problem.variant(device.kind.arch).variable_lengths
        self._address_words = [
            self._describe(name, view, getattr(plan.boxes, role, None), clipped)
            for name, view, role in zip(
                OPERANDS, (q, k, v, out), ("q", "kv", "kv", "out"), strict=True
            )
        ]
        self._address_words += [_word(name) for name in views if name not in OPERANDS]

    def _describe(self, name: str, view: View, box: tensor_map.Box | None, clipped: bool) -> int:
        """Fills in all of an operand but its address, and returns the word where that goes."""
        for axis in range(3):
            self._words[_word(name) + 1 + axis] = view.strides[axis] if view.shape[axis] > 1 else 0
        if box is None:
            return _word(name)
        word = _word(f"{name}_map")
        tensor_map.encode(self._arguments.address + 8 * word, view, box, clipped)
        return word

    def __call__(
        self,
        addresses: Sequence[int],
        lse: int,
        counter: int,
        workspace: int,
        stream: int,
    ) -> None:
        """`addresses` are in the order of the views. The next three are 0 where not needed."""
        if not self._has_keys:
            addresses = [addresses[0]] * 3 + [*addresses[3:]]
        words = self._words
        with self._lock:  # the launch releases the GIL before the driver has copied the struct
            for index, word in enumerate(self._address_words):
                words[word] = addresses[index]
            words[_LSE], words[_COUNTER], words[_WORKSPACE] = lse, counter, workspace
            self._kernel.launch(self._blocks, self._arguments, stream)


def _for_every_sequence(ragged: View, batch: int) -> View:
    return ragged._replace(shape=(batch, *ragged.shape[1:]), strides=(0, *ragged.strides[1:]))
