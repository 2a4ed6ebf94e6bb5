"""A step's metadata for a group of layers. Its builder loads their kernels and records steps."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from vllm.config import CUDAGraphMode
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadata,
    AttentionMetadataBuilder,
    AttentionType,
)

from attntune.dispatch.loading import load_helpers, load_kernels
from attntune.dispatch.resolve import resolve_table
from attntune.dispatch.table import DispatchTable, candidates_for, even_and_uneven
from attntune.errors import InputError
from attntune.gpu.device import current_ordinal, open_device
from attntune.integrations.vllm import log
from attntune.problem import MAX_DECODE_TOKENS, Problem
from attntune.workloads.recording import active_recorder
from attntune.workloads.steps import Hints, Lengths, Step


@dataclass
class AttntuneMetadata(AttentionMetadata):  # type: ignore[misc]
    """One step's lengths and pages, under the names that vLLM's own code reads and sets."""

    query_start_loc: Any
    seq_lens: Any
    block_table: Any
    slot_mapping: Any
    batch: int
    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    causal: bool
    table: DispatchTable


def query_counts(layer: Problem) -> Iterable[int]:
    """A `max_seqlen_q` for each variant that the layer's calls can have."""
    counts = range(1, MAX_DECODE_TOKENS + 2)
    return {replace(layer, seqlen=n, tokens=n).variant(""): n for n in reversed(counts)}.values()


class AttntuneMetadataBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    """The kernels share out their work on the GPU, so a step needs no planning here."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: Any
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._require_one_head_size()
        compilation = vllm_config.compilation_config
        self._layers = [compilation.static_forward_context[name] for name in layer_names]
        self._with_scales = [layer for layer in self._layers if layer.impl.scales]
        # The table stays the same from here on: a new one would compile in the midst of requests,
        # and would not reach the captured graphs.
        self._table = resolve_table(None)
        self._recorder = active_recorder()
        if self._recorder:
            self._recorder.counts_calls = False
        self._problems: dict[bool, Counter[Problem]] = {}  # the layers, with and without a mask
        self._graph_hints: dict[tuple[int, int], Hints] = {}  # by batch and tokens
        is_decoder = self._layers[0].impl.attn_type == AttentionType.DECODER
        self._load(causal=is_decoder and not vllm_config.attention_config.use_non_causal)

    def _require_one_head_size(self) -> None:
        spec = self.kv_cache_spec
        if spec.head_size != getattr(spec, "head_size_v", spec.head_size):
            raise InputError("attntune's vLLM backend needs one head size for K and V.")

    def _dtype_of(self, layer: Any) -> Any:
        return layer.dtype

    def _load(self, causal: bool) -> None:
        """Loads every kernel that any step of these layers could get."""
        page_size = self.kv_cache_spec.block_size
        self._problems[causal] = layers = Counter(
            layer.impl.as_problem(self._dtype_of(layer), page_size, causal and layer.impl.has_cache)
            for layer in self._layers
        )
        gpu = open_device(current_ordinal() if self.device.index is None else self.device.index)
        calls = [replace(p, seqlen=n, tokens=n) for p in layers for n in query_counts(p)]
        options = [
            (option, call.variant(gpu.kind.arch))
            for call in calls
            for form in even_and_uneven(call)
            for option in candidates_for(self._table, form, gpu.kind).options
        ]
        load_kernels(gpu, options)
        load_helpers(gpu, compiling=True)
        log.info("attntune serves %d layers with %s.", len(self._layers), self._table.path)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> AttntuneMetadata:
        """vLLM calls this before every step, one that replays a graph too."""
        common = common_attn_metadata
        if isinstance(causal := common.causal, torch.Tensor):
            raise InputError("attntune takes no step that mixes causal and bidirectional requests.")
        if causal not in self._problems:
            self._load(causal)
        for layer in self._with_scales:
            layer.impl.scales.follow(layer)
        if self._recorder:
            self._record(common)
        return AttntuneMetadata(
            common.query_start_loc,
            common.seq_lens,
            common.block_table_tensor,
            common.slot_mapping,
            common.num_reqs,
            common.num_actual_tokens,
            common.max_query_len,
            common.max_seq_len,
            causal,
            self._table,
        )

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> AttntuneMetadata:
        recorder, self._recorder = self._recorder, None  # the lengths are made up
        step = self.build(0, common_attn_metadata)
        self._recorder = recorder
        if self._graphs_take_any_mix:  # vLLM 0.26 may capture those on one token a request
            step.max_query_len = step.num_actual_tokens
        hints = (step.max_query_len, step.max_seq_len)
        self._graph_hints[step.batch, step.num_actual_tokens] = hints
        return step

    @property
    def _graphs_take_any_mix(self) -> bool:
        """Whether graphs replay mixed steps too. vLLM decides that after it makes the builders."""
        return bool(self.vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.FULL)

    def update_draft_decode_metadata(self, metadata: AttntuneMetadata) -> None:
        """Nothing is derived from the lengths, which a drafter advances in place."""

    def _record(self, common: Any) -> None:
        """Counts the step from the scheduler's lengths on the host, so it waits for no GPU."""
        assert self._recorder
        starts = common.query_start_loc_cpu.numpy().astype(np.int64)
        q_lens = kv_lens = starts[1:] - starts[:-1]
        batch, tokens, hints = len(q_lens), common.num_actual_tokens, (0, 0)
        if self._layers[0].impl.has_cache:
            kv_lens = _context_lengths(common, batch) * (q_lens > 0)
            if kv_lens.max(initial=0) <= MAX_DECODE_TOKENS:  # vLLM is warming up
                return
            q_lens = _with_padding(q_lens, tokens)
            captured = self._graph_hints.get((batch, tokens), hints)
            if common.max_query_len <= captured[0]:  # the step replays that graph
                hints = captured
        for layer, count in self._problems[common.causal].items() if q_lens.any() else ():
            self._recorder.count_step(Step(layer, q_lens, kv_lens, hints), count)


def _with_padding(q_lens: Lengths, tokens: int) -> Lengths:
    """A graph's call has all the tokens that it was captured with. Its empty requests share the
    unused ones, so that the recorded step has the call's table key.
    """
    padded, empty = q_lens.copy(), np.flatnonzero(q_lens == 0)
    if len(empty):
        padded[empty] = (max(tokens - q_lens.sum(), 0) + np.arange(len(empty))) // len(empty)
    return padded


def _context_lengths(common: Any, batch: int) -> Lengths:
    """Each request's keys, with any drafts as accepted. A drafter may give only the longest."""
    # vLLM 0.26 has those of cross-attention and of a chunked layer only under the first name.
    for name in ("_seq_lens_cpu", "seq_lens_cpu_upper_bound"):
        if (known := getattr(common, name, None)) is not None and len(known) == batch:
            return np.array(known.numpy(), np.int64)
    return np.full(batch, common.max_seq_len)
