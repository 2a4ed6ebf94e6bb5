"""Launching the kernels of a backward pass."""

import math
from collections.abc import Sequence

from attntune.backends.families.hopper import GROUP_ROWS, PANEL_COLUMNS, WARP_ROWS
from attntune.backends.families.launch import WORDS, Launch, Launcher, for_every_sequence
from attntune.backends.families.passes import SMALL_THREADS, Layout, Pass, small_smem_bytes
from attntune.gpu.kernel import Kernel
from attntune.gpu.memory import Views, dense_strides
from attntune.gpu.tensor_map import Box
from attntune.problem import Problem

GRADIENTS = ("dq", "dk", "dv")
_TENSORS = ("q", "k", "v", "out", "d_out", *GRADIENTS)
_SIDES = {True: ("k", "v"), False: ("q", "d_out")}
_SUMMING_BLOCKS_PER_SM = 8


def _tensor_maps(passes: Sequence[Pass]) -> dict[str, tuple[str, Box]]:
    """The tensor maps that these passes use, each with its tensor. Those by keys share theirs."""
    maps = {}
    for each in passes:
        side = "keys" if each.by_keys else "queries"
        for role, keys, rows in (
            ("resident", each.by_keys, GROUP_ROWS),
            ("streamed", not each.by_keys, passes[0].step if each.by_keys else each.step),
        ):
            for index, name in enumerate(_SIDES[keys]):
                maps[f"{side}_{role}{index}"] = (name, Box(rows, PANEL_COLUMNS))
        for name in ("dk", "dv") if each.by_keys else ("dq",):
            maps[f"{name}_map"] = (name, Box(WARP_ROWS, PANEL_COLUMNS))
    return maps


class BackwardLauncher(Launcher):
    def _set_up(self, problem: Problem) -> None:
        assert self._plan.passes is not None
        self._passes = passes = self._plan.passes
        self._maps = _tensor_maps(passes.each if passes.persistent else ())

    def prepare(self, problem: Problem, views: Views) -> Launch:
        scratch, grid = self._begin(problem, views), self._plan.rule.grid(problem, self._sm_count)
        layout = self._passes.for_call(problem, views["k"].shape[1], self._sm_count)
        params, parts = scratch.params, layout.group_parts
        params.set({"group_parts": parts, **grid.params})
        params.slots_per_head, params.heads_per_part = layout.slots_per_head, problem.group // parts
        params.gradient_gain = problem.softmax_scale * params.dropout_gain

        # Where groups of heads are cut into parts, each part's dK and dV go to the workspace.
        tensors = {name: views[name] for name in _TENSORS}
        moved = {name: f"whole_{name}" for name in layout.offsets.keys() & tensors}
        for name, whole in moved.items():
            batch, rows, heads, dim = tensors[name].shape
            shape, tensors[whole] = (batch, rows, heads * parts, dim), tensors[name]
            tensors[name] = tensors[name]._replace(shape=shape, strides=dense_strides(shape))
        if problem.ragged:
            tensors = {name: for_every_sequence(v) for name, v in tensors.items()}
        for name, view in tensors.items():
            scratch.set_strides(name, view)

        words = {name: [WORDS[name]] for name in (*views, *tensors, *layout.offsets)}
        for field, (name, box) in self._maps.items():
            if 0 not in tensors[name].shape:  # a map cannot be empty, and no tile would use it
                scratch.set_map(field, tensors[name], box, self._clipped)
                words[name].append(WORDS[field])
        if problem.bias and self._passes.persistent:
            for each in self._passes.each:
                field = "bias_map" if each.by_keys else "queries_bias_map"
                queries = each.step if each.by_keys else self._passes.tile_rows
                self._set_bias_map(scratch, field, views, queries)
                words["bias"].append(WORDS[field])
        if problem.bias_grad:
            sizes = views["d_bias"].shape
            scratch.set_strides("d_bias", views["d_bias"])
            params.d_bias_size, params.d_bias_key_stride = math.prod(sizes), sizes[3] > 1
        return Launch(
            scratch.memory.tobytes(),
            [(word, i) for name, i in self._index.items() for word in words[moved.get(name, name)]],
            [(word, offset) for name, offset in layout.offsets.items() for word in words[name]],
            self._kernels(problem, layout),
            grid.counters,
            layout.workspace_bytes,
        )

    def _kernels(self, problem: Problem, layout: Layout) -> list[tuple[Kernel, int]]:
        passes, sm_count = self._passes, self._sm_count
        entry = self._kernel.sibling
        small = (SMALL_THREADS, small_smem_bytes(passes.query_step, problem.head_dim))
        query_slots = problem.heads * layout.slots_per_head
        kernels = [(entry("prepare_queries", *small), query_slots)]
        for each in passes.each:
            if tiles := layout.key_tiles if each.by_keys else layout.query_tiles:
                blocks = min(tiles, sm_count) if passes.persistent else tiles
                kernels.append((entry(each.entry, self._plan.threads, each.smem_bytes), blocks))
        if passes.sums_dq and not passes.fuses_dq:
            kernels.append((entry("finish_dq", *small), query_slots))
        if layout.group_parts > 1:
            kernels.append((entry("sum_parts", *small), _SUMMING_BLOCKS_PER_SM * sm_count))
        if problem.sinks:
            kernels.append((entry("sum_d_sinks", *small), problem.heads))
        return kernels
