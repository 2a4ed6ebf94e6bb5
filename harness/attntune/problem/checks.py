"""Which fields make a valid problem. Each check raises an InputError that says what to change."""

from typing import TYPE_CHECKING

from attntune.errors import InputError
from attntune.problem.features import WITH_VALUES
from attntune.problem.sizes import MAX_DECODE_TOKENS, MAX_HEAD_DIM, PAGE_SIZES, has_latent_dims

if TYPE_CHECKING:
    from attntune.problem.problem import Problem


def check_values(p: "Problem") -> None:
    """Of the fields as they were given."""
    sizes = (p.batch, p.seqlen, p.heads, p.kv_heads, p.head_dim, p.value_dim)
    if min(sizes) < 1:
        raise InputError("batch, seqlen, head counts and head dims must be at least 1.")
    if p.accumulate == "fp16" and p.dtype != "fp16":
        raise InputError(f"accumulate = 'fp16' needs fp16 inputs, not {p.dtype}.")
    if p.kv_len < 0:
        raise InputError("kv_len must not be negative.")
    if p.heads % p.kv_heads:
        raise InputError(f"heads ({p.heads}) must be a whole multiple of kv_heads ({p.kv_heads}).")
    for feature in WITH_VALUES:
        if (value := getattr(p, feature.name)) and (reason := feature.why_invalid(value)):
            raise InputError(reason)
    if p.op == "decode" and p.seqlen > MAX_DECODE_TOKENS:
        raise InputError(
            f"decode takes up to {MAX_DECODE_TOKENS} query tokens a sequence, not "
            f"{p.seqlen}. Give the context's length as kv_len, or set op = 'prefill'."
        )
    if p.page_size is not None and p.page_size not in PAGE_SIZES:
        raise InputError(f"page_size must be a power of two up to 256, not {p.page_size}.")
    for name, longest in (("seqlen", p.seqlen), ("kv_len", p.kv_len)):
        lengths = getattr(p, f"{name}s")
        if lengths is not None and len(lengths) != p.batch:
            raise InputError(f"{name}s has {len(lengths)} lengths for a batch of {p.batch}.")
        # Over pages it may be a looser bound, as a call's hints are under a CUDA graph.
        shortest = min(longest, 1) if p.page_size else longest
        if lengths and not (shortest <= max(lengths) <= longest and min(lengths) >= 0):
            raise InputError(f"{name}s must lie from 0 to {name} ({longest}), and reach it.")


def check_combinations(p: "Problem") -> None:
    """Of the normalized fields."""
    _check_precision(p)
    _check_training(p)
    _check_mask_and_bias(p)
    _check_latent(p)


def _check_precision(p: "Problem") -> None:
    if p.quantize and p.dtype == "e4m3":
        raise InputError("quantize is for 16-bit tensors, and these are e4m3. Leave it out.")
    if p.out_dtype and p.dtype != "e4m3":
        raise InputError(
            f"out_dtype is {p.out_dtype}, and {p.dtype} inputs give {p.dtype}. Only "
            "e4m3 inputs have a choice."
        )
    if p.eight_bit and p.cached:
        raise InputError(
            "dtype = 'e4m3' and quantize are for prefill without a cache. For a cache in 8 "
            "bits, keep dtype at 16, and set kv_dtype and perhaps fp8_queries."
        )
    if p.fp8_queries and p.kv_dtype != "e4m3":
        raise InputError("fp8_queries needs a cache with kv_dtype = 'e4m3'.")
    if p.packed_kv and not p.cached:
        raise InputError("packed_kv is a layout of a KV cache. Set page_size, or leave it out.")
    if p.eight_bit and p.accumulate == "fp16":
        raise InputError("accumulate = 'fp16' does not go with quantize. Leave one out.")


def _check_training(p: "Problem") -> None:
    if p.dropout or p.op == "backward":
        what = "The backward pass" if p.op == "backward" else "dropout"
        if p.eight_bit:
            raise InputError(f"{what} is for fp16 and bf16, without quantize.")
        if p.cached:
            raise InputError(
                f"{what} takes no KV cache. Leave out pages, kv_dtype and op = 'decode', and "
                "give a ragged batch its seqlens."
            )


def _check_mask_and_bias(p: "Problem") -> None:
    if (p.mask or p.bias) and (p.ragged or p.cached or p.eight_bit):
        raise InputError(
            "mask and bias are for dense batches in fp16 or bf16. They do not go with a ragged "
            "batch, a KV cache, e4m3 or quantize."
        )
    if p.draft_mask and not p.cached:
        raise InputError("draft_mask is for a KV cache. Set page_size, or leave it out.")


def _check_latent(p: "Problem") -> None:
    if p.latent and not (p.cached and has_latent_dims(p.head_dim, p.value_dim)):
        raise InputError(
            f"latent needs a KV cache, a head_dim over {MAX_HEAD_DIM} and a smaller "
            "head_dim_v, such as 576 and 512."
        )
    if p.latent and p.packed_kv:
        raise InputError("latent and packed_kv are two layouts of a cache. Leave one out.")
