"""The host's time for a warm call, over many different tensors. Needs PyTorch."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from attntune import attention, paged_attention, paths

TENSOR_SETS = 300  # few enough that the driver's launch queue never fills
ROUNDS = 25


def host_us(call: Callable[..., Any], tensor_sets: list[list[torch.Tensor]]) -> float:
    samples = []
    for _ in range(ROUNDS):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for q, k, v in tensor_sets:
            call(q, k, v)
        samples.append(1e6 * (time.perf_counter() - began) / len(tensor_sets))
    return statistics.median(samples)


def main() -> None:
    ours = [
        [
            torch.randn(1, 128, heads, 128, device="cuda", dtype=torch.bfloat16)
            for heads in (8, 2, 2)
        ]
        for _ in range(TENSOR_SETS)
    ]
    heads_first = [[tensor.transpose(1, 2) for tensor in tensors] for tensors in ours]
    ungrouped = [[q, q, q] for q, _, _ in heads_first]
    caches = [[q[:, :1].contiguous(), *(x.view(8, 16, 2, 128) for x in kv)] for q, *kv in ours]
    pages = torch.zeros(
        1, 1024, device="cuda", dtype=torch.int32
    )  # long enough to need a workspace
    lengths = torch.full((1,), 128, device="cuda", dtype=torch.int32)
    table = str(paths.table_in(paths.REFERENCE))
    sdpa = torch.nn.functional.scaled_dot_product_attention
    for name, call, tensor_sets in (
        ("attention()", lambda *qkv: attention(*qkv, causal=True), ours),
        ("with a table's path", lambda *qkv: attention(*qkv, causal=True, table=table), ours),
        ("with the LSE", lambda *qkv: attention(*qkv, causal=True, return_lse=True), ours),
        ("paged_attention()", lambda *qkv: paged_attention(*qkv, pages, lengths), caches),
        ("PyTorch's SDPA", lambda *qkv: sdpa(*qkv, is_causal=True, enable_gqa=True), heads_first),
        ("with equal heads", lambda *qkv: sdpa(*qkv, is_causal=True), ungrouped),
    ):
        print(f"{name:22}{host_us(call, tensor_sets):6.1f} us")

    torch.cuda.synchronize()
    free, held = torch.cuda.mem_get_info()[0], torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    for q, k, v in ours:
        out_bytes = attention(q, k, v, causal=True).nbytes
    extra = torch.cuda.max_memory_allocated() - held - out_bytes
    print(f"GPU memory beyond the output: {extra + free - torch.cuda.mem_get_info()[0]} bytes")


if __name__ == "__main__":
    main()
