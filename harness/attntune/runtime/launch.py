"""A kernel bound to one problem and its strides, so that a launch only patches addresses."""

import math
import threading

from attntune.families.params import TILE_ORDERS, LaunchPlan, Params
from attntune.gpu import tensor_map
from attntune.gpu.device import Device
from attntune.gpu.kernel import Arguments, Kernel
from attntune.gpu.memory import View, dense_strides
from attntune.problem import Problem

# Stands in for a scale of 0, which would turn a masked score into NaN.
_SMALLEST_SCALE_LOG2 = 1e-30
_Q, _K, _V, _OUT, _LSE, _COUNTER = (
    getattr(Params, name).offset // 8 for name in ("q", "k", "v", "out", "lse", "counter")
)


class Launch:
    """`views` are q, k, v and out. All must be mappable, and the GPU's context current."""

    def __init__(
        self, device: Device, kernel: Kernel, plan: LaunchPlan, problem: Problem, views: list[View]
    ) -> None:
        self.needs_counter = plan.needs_counter
        self._kernel = kernel
        self._blocks = plan.blocks(problem, device.kind.sm_count)
        self._lock = threading.Lock()
        self._arguments = Arguments.of(
            Params(
                batch=problem.batch,
                heads=problem.heads,
                kv_heads=problem.kv_heads,
                q_len=problem.seqlen,
                kv_len=problem.kv_len,
                causal=problem.causal,
                scale_log2=max(abs(problem.softmax_scale) / math.log(2), _SMALLEST_SCALE_LOG2),
                tile_order=TILE_ORDERS.index(plan.tile_order),
                l2_group_bytes=plan.l2_group_bytes,
            )
        )
        q, k, v, out = views
        if problem.kv_len == 0:  # a map cannot be empty; the kernel only loads from past its end
            one_row = (1, 1, 1, problem.head_dim)
            k = v = q._replace(shape=one_row, strides=dense_strides(one_row))
        self._has_keys = problem.kv_len > 0
        self._words = words = memoryview(self._arguments.fields).cast("B").cast("Q")
        for word, view, role in ((_Q, q, "q"), (_K, k, "kv"), (_V, v, "kv"), (_OUT, out, "out")):
            if plan.boxes:
                tensor_map.encode(
                    self._arguments.address + 8 * word, view, getattr(plan.boxes, role)
                )
            else:  # a StridedTensor
                for axis in range(3):
                    words[word + 1 + axis] = view.strides[axis] if view.shape[axis] > 1 else 0

    def __call__(
        self, q: int, k: int, v: int, out: int, lse: int, counter: int, stream: int
    ) -> None:
        """Takes addresses; `lse` may be 0, and so may `counter` unless it is needed."""
        if not self._has_keys:
            k = v = q
        words = self._words
        with self._lock:  # the launch releases the GIL before the driver has copied the struct
            words[_Q], words[_K], words[_V], words[_OUT] = q, k, v, out
            words[_LSE], words[_COUNTER] = lse, counter
            self._kernel.launch(self._blocks, self._arguments, stream)
