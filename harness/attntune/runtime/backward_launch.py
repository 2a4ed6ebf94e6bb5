"""A backward pass's kernels bound to one problem and its strides."""

import threading
from collections import defaultdict
from collections.abc import Mapping, Sequence

from attntune.families.params import BackwardParams, LaunchPlan
from attntune.families.passes import EDGE_THREADS, Pass, edge_smem_bytes
from attntune.gpu import tensor_map
from attntune.gpu.device import Device
from attntune.gpu.kernel import Arguments, Kernel
from attntune.gpu.memory import View
from attntune.gpu.tensor_map import Box
from attntune.problem import Problem
from attntune.runtime.launch import Scales, for_every_sequence, set_sizes, set_strides

GRADIENTS = ("dq", "dk", "dv")
TENSORS = ("q", "k", "v", "out", "d_out", *GRADIENTS)
_SIDES = {True: ("k", "v"), False: ("q", "d_out")}
_GROUP_ROWS, _WARP_ROWS, _PANEL_COLUMNS = 64, 16, 64


def _word(field: str) -> int:
    return int(getattr(BackwardParams, field).offset // 8)


_COUNTER, _STATS, _SUMS, _SEED = map(_word, ("counter", "stats", "dq_sums", "seed_number"))


def _boxes(passes: Sequence[Pass]) -> dict[str, tuple[str, Box]]:
    """The tensor maps that these passes use, each with its tensor."""
    maps = {}
    for each in passes:
        side = "keys" if each.by_keys else "queries"
        for role, keys, rows in (
            ("resident", each.by_keys, _GROUP_ROWS),
            ("streamed", not each.by_keys, each.step),
        ):
            for index, name in enumerate(_SIDES[keys]):
                maps[f"{side}_{role}{index}"] = (name, Box(rows, _PANEL_COLUMNS))
        for name in ("dk", "dv") if each.by_keys else ("dq",):
            maps[f"{name}_map"] = (name, Box(_WARP_ROWS, _PANEL_COLUMNS))
    return maps


class BackwardLaunch:
    """`views` are named as in BackwardParams: TENSORS with four axes each, lse, and any extras.

    All must be usable in place, and the GPU's context current.
    """

    def __init__(
        self,
        device: Device,
        kernel: Kernel,
        plan: LaunchPlan,
        problem: Problem,
        views: Mapping[str, View],
    ) -> None:
        passes = plan.passes
        assert passes is not None
        grid, workspace = plan.rule.grid(problem, device.kind.sm_count), passes.workspace(problem)
        self.counters, self.workspace_bytes = grid.counters, workspace.size_bytes
        self._sums_at = workspace.sums_at
        self._lock = threading.Lock()
        self._arguments = Arguments(BackwardParams)
        fields = self._arguments.fields
        set_sizes(fields, problem, views, Scales())
        fields.set(slots_per_head=workspace.slots_per_head, **grid.params)
        fields.gradient_gain = problem.softmax_scale * fields.dropout_gain
        self._words = memoryview(fields).cast("B").cast("Q")

        def edge(entry: str, blocks: int) -> tuple[Kernel, int]:
            smem_bytes = edge_smem_bytes(passes.query_step, problem.head_dim)
            return kernel.sibling(entry, EDGE_THREADS, smem_bytes), blocks

        persistent, query_slots = bool(grid.counters), problem.heads * workspace.slots_per_head
        self._launches = [edge("prepare_queries", query_slots)]
        for each in passes.each:
            if slots := passes.tile_slots(each.by_keys, problem, views["k"].shape[1]):
                blocks = min(slots, device.kind.sm_count) if persistent else slots
                own = kernel.sibling(each.entry, plan.threads, each.smem_bytes)
                self._launches.append((own, blocks))
        if passes.sums_dq:
            self._launches.append(edge("finish_dq", query_slots))
        if "d_sinks" in views:
            self._launches.append(edge("sum_d_sinks", problem.heads))

        tensors = {name: views[name] for name in TENSORS}
        if problem.ragged:
            tensors = {name: for_every_sequence(v, problem.batch) for name, v in tensors.items()}
        for name, view in tensors.items():
            set_strides(self._words, _word(name), view)
        map_words = defaultdict(list)
        clipped = problem.variant(device.kind.arch).variable_lengths
        for field, (name, box) in _boxes(passes.each if persistent else ()).items():
            if 0 not in tensors[name].shape:  # a map cannot be empty, and no tile would use it
                address = self._arguments.address + 8 * _word(field)
                tensor_map.encode(address, tensors[name], box, clipped)
                map_words[name].append(_word(field))
        self._patches = [
            (word, index)
            for index, name in enumerate(views)
            for word in (_word(name), *map_words[name])
        ]

    def __call__(
        self, addresses: Sequence[int], counter: int, workspace: int, stream: int, seed: int = 0
    ) -> None:
        """`addresses` are in the order of the views."""
        words = self._words
        with self._lock:  # a launch releases the GIL before the driver has copied the struct
            for word, index in self._patches:
                words[word] = addresses[index]
            words[_COUNTER], words[_SEED] = counter, seed
            words[_STATS], words[_SUMS] = workspace, workspace + self._sums_at
            for kernel, blocks in self._launches:
                kernel.launch(blocks, self._arguments, stream)
