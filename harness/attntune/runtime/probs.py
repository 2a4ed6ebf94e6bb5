"""The weights of an attention call, written out for inspection."""

import math
from typing import Any

from attntune.backends import registry
from attntune.backends.families.launch import WORDS, Scratch, set_options, set_sizes
from attntune.backends.families.probs import PROBS_THREADS, PROBS_TILE, probs_kernel
from attntune.errors import InputError
from attntune.gpu.device import Device, open_device
from attntune.gpu.driver import api, checked
from attntune.gpu.loader import loaded_kernel
from attntune.gpu.memory import View, Views
from attntune.gpu.toolchain import require_compatible
from attntune.problem import ELEMENT_BYTES, Problem
from attntune.runtime import call as calls
from attntune.runtime.arrays import Library, release, stream_handle
from attntune.runtime.signature import Signature
from attntune.runtime.staging import Staged, unusable
from attntune.runtime.views import dense_view, require_like

_MAX_BLOCKS = (1 << 31) - 1


def attention_probs(library: Library, call: calls.Call) -> Any:
    """The call's tensors hold `lse` in place of v, and perhaps `probs` to write to."""
    call, tensors = calls.checked(call), call.tensors
    if call.dropout and call.seed is None and "seed" not in tensors:
        raise InputError("With dropout, pass the seed= that attention() was given.")
    seed, ragged = calls.seed_bits(call) if call.dropout else 0, "cu_seqlens_q" in tensors
    if ragged and None in (call.max_seqlen_q, call.max_seqlen_k):
        raise InputError(
            "A ragged batch needs max_seqlen_q and max_seqlen_k, for the result's shape."
        )
    if (result := tensors.get("probs")) is None:
        library.require_allocator()
    named = None if call.stream is None else stream_handle(call.stream)
    given, stream, producers = library.views(tensors, named)
    probs, q = given.pop("probs", None), given["q"]
    if q.dtype not in ("fp16", "bf16"):
        raise InputError(f"q is {q.dtype}. Convert it to fp16 or bf16.")

    given["v"] = given["k"]
    signature = Signature(call, given, ("out",))
    addresses, shapes, strides, _, _ = zip(*given.values(), strict=True)
    sizes, _, fixed, _ = signature.measure(shapes, call)
    shape = (*given["lse"].shape, given["k"].shape[-3])
    if ragged:
        batch = given["cu_seqlens_q"].shape[0] - 1
        shape = (batch, q.shape[1], call.max_seqlen_q or 0, call.max_seqlen_k or 0)
    wanted = dense_view(shape, "fp32", q.device)
    if probs is None:
        result, address = library.empty(shape, "fp32", q.device, stream)
        probs = wanted._replace(address=address)
    require_like(wanted, "out", probs)
    if 0 in shape:
        return result
    if not probs.is_dense():
        raise InputError("out must be contiguous. Pass another, or leave it out.")

    with (device := open_device(q.device)).current():
        if sizes is None:  # a ragged batch without a single query
            checked(api().cuMemsetD8Async(probs.address, 0, 4 * math.prod(shape), stream))
        else:
            views = signature.views(shapes, strides, addresses)
            del views["v"]
            staged = Staged(device, library, views, unusable(views, ELEMENT_BYTES), (), stream)
            _launch(device, signature.problem(sizes, fixed), staged.views, probs, seed, stream)
    library.mark_written(result)
    release(producers, q.device, stream)
    return result


def _launch(
    device: Device, problem: Problem, views: Views, probs: View, seed: int, stream: int
) -> None:
    registry.require_supported(device.kind)
    require_compatible(device.kind.arch)
    batch, heads, rows, columns = probs.shape
    blocks = batch * heads * math.ceil(rows / PROBS_TILE) * math.ceil(columns / PROBS_TILE)
    if blocks > _MAX_BLOCKS:
        raise InputError("The call has too many sequences and heads. Split it.")
    scratch = Scratch()
    set_options(scratch.params, problem, views, {})
    set_sizes(scratch.params, problem, views)
    scratch.params.set(
        {"max_q_len": rows, "max_kv_len": columns, "workspace": probs.address, "seed_number": seed}
    )
    for name, view in views.items():
        scratch.words[WORDS[name]] = view.address
        if name in ("q", "k"):
            scratch.set_strides(name, view)
    spec, smem_bytes = probs_kernel(problem.variant(device.kind.arch))
    loaded_kernel(device, spec, PROBS_THREADS, smem_bytes).launch(blocks, scratch.arguments, stream)
