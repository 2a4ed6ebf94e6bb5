"""FlashInfer, and TensorRT-LLM's XQA as FlashInfer ships it. Each compiles at its first use."""

import importlib
import itertools
import math
from collections.abc import Iterable
from typing import Any

from attntune.backends.functions import Function
from attntune.backends.libraries.library import COMMON_FEATURES, Library
from attntune.problem import Problem

_WORKSPACE_BYTES = 1 << 30  # a decode with 64 heads to a KV head asks for over half of this
_UNSPLIT_WORKSPACE_BYTES = 16 << 20


def _offsets(lengths: Iterable[int]) -> Any:
    torch = importlib.import_module("torch")
    starts = list(itertools.accumulate(lengths, initial=0))
    return torch.tensor(starts, dtype=torch.int32, device="cuda")


def _workspace(size_bytes: int = _WORKSPACE_BYTES) -> Any:
    torch = importlib.import_module("torch")
    return torch.zeros(size_bytes, dtype=torch.uint8, device="cuda")


def _window_left(problem: Problem) -> int:
    return problem.window[0] if problem.window else -1


def _options(problem: Problem) -> dict[str, Any]:
    torch = importlib.import_module("torch")
    dtype = torch.bfloat16 if problem.dtype == "bf16" else torch.float16
    return {
        "window_left": _window_left(problem),
        "logits_soft_cap": problem.softcap,
        "sm_scale": problem.softmax_scale,
        "q_data_type": dtype,
        "kv_data_type": torch.float8_e4m3fn if problem.kv_dtype else dtype,
    }


class _FlashInferLibrary(Library):
    modules, remedy = ("flashinfer",), "run `pip install flashinfer-python`"

    def version(self) -> str:
        return f"flashinfer {self.module.__version__}"

    def why_refused(self, problem: Problem, arch: str) -> str | None:
        if problem.kv_dtype == "int8":
            return "has no int8 cache"
        if problem.window and not problem.causal:
            return "has no window without a causal mask"
        return "takes a cache only in pages" if problem.cached and not problem.page_size else None


class FlashInfer(_FlashInferLibrary):
    name = "flashinfer"
    features = (*COMMON_FEATURES, "ragged", "window", "softcap", "kv_dtype")
    knobs = {"kernel": ("fa2", "fa3", "decode")}  # its decode kernel without tensor cores

    def label(self, config: Any) -> str:
        return f"{self.name}-{config.knobs.get('kernel')}"

    def why_infeasible(self, knobs: Any, problem: Problem, arch: str) -> str | None:
        if knobs.kernel == "fa3" and (problem.served_as == "decode" or arch != "sm_90"):
            return "has its fa3 kernel only for prefill on Hopper"
        if knobs.kernel == "decode" and not (problem.cached and set(problem.query_lengths) == {1}):
            return "has its decode kernel only for one query a sequence, over a cache"
        return None

    def build(self, knobs: Any, problem: Problem, arch: str) -> Function:
        if not problem.page_size:
            return self._unpaged(knobs, problem, with_lse=False)
        planned: list[Any] = []

        def forward(q: Any, k: Any, v: Any, kv_lens: Any, page_table: Any, **_: Any) -> Any:
            if not planned:
                planned.append(self._paged_wrapper(knobs, problem, kv_lens, page_table))
            return planned[0].run(q.flatten(0, -3), (k, v))

        return forward

    def build_for_calls(
        self, knobs: Any, problem: Problem, arch: str, results: tuple[str, ...]
    ) -> Function | None:
        return self._unpaged(knobs, problem, "lse" in results)

    def _unpaged(self, knobs: Any, problem: Problem, with_lse: bool) -> Function:
        """It does not split the keys, as calls on two streams would share that workspace."""
        wrapper = self.module.BatchPrefillWithRaggedKVCacheWrapper(
            _workspace(_UNSPLIT_WORKSPACE_BYTES), backend=knobs.kernel
        )
        offsets = map(_offsets, (problem.query_lengths, problem.key_lengths))
        heads = (problem.heads, problem.kv_heads, problem.head_dim)
        wrapper.plan(
            *offsets, *heads, causal=problem.causal, disable_split_kv=True, **_options(problem)
        )
        importlib.import_module("torch").cuda.current_stream().synchronize()  # for other streams

        def forward(q: Any, k: Any, v: Any, **_: Any) -> Any:
            tokens = (tensor.flatten(0, -3) for tensor in (q, k, v))
            if not with_lse:
                return wrapper.run(*tokens).view(q.shape)
            out, log2_sums = wrapper.run(*tokens, return_lse=True)
            return out.view(q.shape), log2_sums.view(q.shape[:-1]).transpose(-1, -2) * math.log(2)

        return forward

    def _paged_wrapper(self, knobs: Any, problem: Problem, lengths: Any, table: Any) -> Any:
        page_size = problem.k_shape[1]
        counts = (lengths + page_size - 1) // page_size
        used = table.new_tensor(range(table.shape[1])) < counts[:, None]
        pages = (_offsets(counts.tolist()), table[used], (lengths - 1) % page_size + 1)
        sizes = (problem.heads, problem.kv_heads, problem.head_dim, page_size)
        if knobs.kernel == "decode":
            wrapper = self.module.BatchDecodeWithPagedKVCacheWrapper(_workspace())
            wrapper.plan(*pages, *sizes, **_options(problem))
            return wrapper
        wrapper = self.module.BatchPrefillWithPagedKVCacheWrapper(
            _workspace(), backend=knobs.kernel
        )
        causal = problem.causal and problem.seqlen > 1
        wrapper.plan(
            _offsets(problem.query_lengths), *pages, *sizes, causal=causal, **_options(problem)
        )
        return wrapper


class Xqa(_FlashInferLibrary):
    name, features = "xqa", (*COMMON_FEATURES, "window", "sinks", "kv_dtype")

    def is_relevant(self, problem: Problem) -> bool:
        return problem.page_size is not None

    def why_refused(self, problem: Problem, arch: str) -> str | None:
        if problem.served_as != "decode" or not problem.page_size:
            return "takes only decodes over pages"
        return super().why_refused(problem, arch)

    def build(self, knobs: Any, problem: Problem, arch: str) -> Function:
        attend, torch = (
            self.module.decode.xqa_batch_decode_with_kv_cache,
            importlib.import_module("torch"),
        )
        tokens, mask = problem.seqlen, None
        if tokens > 1:  # bit j of row i says whether draft token i sees draft token j
            rows = [(2 << (i if problem.causal else tokens - 1)) - 1 for i in range(tokens)]
            bits = torch.tensor(rows, dtype=torch.int32, device="cuda")
            mask = bits.repeat(problem.batch, 1)[..., None].view(torch.uint16)
        options = {
            "window_left": _window_left(problem),
            "workspace_buffer": _workspace(),
            "max_seq_len": problem.kv_len,
            "bmm1_scale": problem.softmax_scale,
            "q_len_per_req": tokens,
            "mask": mask,
        }

        def forward(
            q: Any, k: Any, v: Any, kv_lens: Any, page_table: Any, sinks: Any = None
        ) -> Any:
            cache = {"block_tables": page_table, "seq_lens": kv_lens.view(torch.uint32)}
            return attend(q.flatten(0, 1), (k, v), sinks=sinks, **cache, **options)

        return forward
