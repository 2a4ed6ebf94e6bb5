"""`attention()`: dense and ragged batches."""

import sys
from typing import Any

from attntune.block_mask import add_mask
from attntune.dispatch.resolve import TableLike
from attntune.integrations.libraries import library_of
from attntune.problem import Window
from attntune.runtime.call import Call, given, number_or_tensor
from attntune.runtime.execute import forward


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    causal: bool = False,
    scale: float | None = None,
    window: Window | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    alibi_slopes: Any = None,
    mask: Any = None,
    bias: Any = None,
    cu_seqlens_q: Any = None,
    cu_seqlens_k: Any = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    q_scale: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    quantize: str | None = None,
    accumulate: str = "fp32",
    dropout: float = 0.0,
    seed: Any = None,
    deterministic: bool = False,
    return_lse: bool = False,
    out: Any = None,
    out_dtype: Any = None,
    stream: Any = None,
    table: TableLike = None,
) -> Any:
    """Computes softmax(scale * q k^T) v, on the kernel that the dispatch table chooses.

    The conventions are FlashAttention-3's. With PyTorch's tensors, the call takes part in autograd,
    autocast and `torch.compile`.

    Example:
        q, k, v = torch.randn(3, 2, 4096, 16, 128, device="cuda", dtype=torch.bfloat16)
        out = attntune.attention(q, k, v, causal=True)

    Args:
        q: The queries, `[batch, q_len, heads, dim]` on an NVIDIA GPU, in fp16, bf16 or FP8 e4m3.
            `dim` goes up to 256, or in steps of 32 up to 512 for a 16-bit forward pass from Ampere
            on.
        k, v: The keys and values, `[batch, kv_len, kv_heads, dim]` in the type of `q`. `kv_heads`
            must divide `heads`. `v` may have another `dim`, which the output then takes.
        causal: Query `i` is at position `p = i + kv_len - q_len`, and sees the keys up to `p`.
        scale: The factor on the scores, `dim ** -0.5` by default. It may be zero or negative.
        window: `(left, right)` keeps the keys from `p - left` to `p + right`, where -1 is no limit.
            `causal` makes `right` 0. The last 128 keys are `(127, 0)`.
        softcap: A scaled score `s` becomes `softcap * tanh(s / softcap)`. 0 turns it off.
        sinks: `[heads]` unscaled logits, in float32 or the type of `q`. They join the softmax's
            denominator and the LSE.
        alibi_slopes: float32 `[heads]` or `[batch, heads]`. After the softcap, the score of key `j`
            loses `slope * abs(p - j)`.
        mask: A `BlockMask`, or a boolean tensor that is true where a query sees a key. It
            broadcasts to `[batch, heads, q_len, kv_len]`, so key padding is
            `[batch, 1, 1, kv_len]`. A key must pass `causal` and `window` too.
        bias: Numbers that are added to the scores after `scale` and `softcap`, in float32 or the
            type of `q`. It broadcasts as `mask` does, and may hold -inf.
        cu_seqlens_q, cu_seqlens_k: int32 `[batch + 1]` offsets of the sequences of a ragged batch.
            The tensors are then `[total, heads, dim]`. Output rows outside every sequence are not
            written.
        max_seqlen_q, max_seqlen_k: Bounds on those sequences' lengths. They only choose the config,
            so one that is too small costs speed and never changes the result.
        q_scale, k_scale, v_scale: The factors on the values of e4m3 tensors. Each is a number, or
            float32 `[batch, kv_heads]` on the GPU.
        quantize: `"int8"` or `"fp8"` rounds 16-bit tensors to 8 bits during the call. That is
            faster on long sequences, and less exact.
        accumulate: `"fp16"` allows fp16 inputs to be summed in fp16 within a block of keys, which
            consumer cards do twice as fast. It is less exact, and overflows if a `q.k`, or a
            block's weighted sum of `v`, passes 65,504.
        dropout: The share of the weights to drop, in steps of 1/65,536. The other weights are
            scaled up to make up for them. The LSE is the one without dropout.
        seed: The dropout seed: a whole number, or int64 `[1]` on the GPU. With PyTorch's tensors,
            it is drawn from PyTorch's generator by default. Whether a weight is dropped depends
            only on the seed and on its batch, head, query and key, and never on the config.
        deterministic: Makes the gradients bit-identical from run to run. The output always is, for
            the same config.
        return_lse: Also returns the LSE, which is the natural log of the sum of each row's
            exponentiated scores. It is float32 `[batch, heads, q_len]`, or `[heads, total]` for a
            ragged batch.
        out: The tensor to write the output to. It is required unless `q` comes from PyTorch or
            CuPy. It may overlap an input, at the cost of a copy.
        out_dtype: The output's type for e4m3 inputs: `"bf16"`, `"fp16"` or `"e4m3"`, or a library's
            name for one. By default it is that of `out`, or else bf16.
        stream: A CUDA stream or its handle. The default is PyTorch's or CuPy's current stream, and
            for other libraries the legacy default stream.
        table: A `DispatchTable` or its path. The default is the path in `ATTNTUNE_TABLE`, or else
            the shipped table. A table given by its path is read again when its file changes.

    Returns:
        The output, or `(output, lse)`, as tensors of the library of `q`. A row that sees no key has
        an output of 0 and an LSE of -inf, or with sinks that of its sink.

    Raises:
        `ValueError` for arguments that it cannot take.

    Compiling and CUDA graphs:
        The first call with new types, heads or features compiles, in parallel, the few kernels that
        any size of it could get. It reads them from the compile cache if they are there. No later
        size compiles, and a new length costs the host only microseconds. A call with up to 16
        queries a sequence is a decode, which has kernels of its own and so a first call of its own.

        Calls can come from several threads, and can be captured in CUDA graphs. The host never
        reads lengths that are on the GPU, so a graph stays right when they change. Bad lengths give
        unspecified rows, but no access out of bounds and no hang. So that graphs can replay at the
        same time, each captured call keeps its own counters for as long as its graph. Those take a
        few bytes for a prefill, and at most 16 KiB for a decode.

    Strides and workspace:
        Tensors may have any strides. A tensor is used in place if its last stride is 1 and its rows
        are 16-byte aligned, as in packed QKV and transposed views. Any other is copied.

        A decode splits its keys over the GPU. So does any call with too few queries to fill the
        GPU, unless it has dropout, a mask, a bias or 8-bit products. The workspace for that is
        under 60 MB at any length, and comes from the tensor library's allocator in each call. To
        save that time, attntune keeps 4 MiB for each of the first four streams that need a
        workspace, and uses it where it is enough.

    Masks and a bias:
        Both are for dense batches in fp16 or bf16, forward and backward. Blocks that a mask leaves
        empty are never read, and a new mask compiles nothing. A boolean tensor is packed in each
        call and again in the backward pass, so make a `BlockMask` of a mask that you use often. As
        with PyTorch's SDPA, `k` and `v` must be finite at masked keys too, because a block that is
        kept in part is read whole.

        - A bias of -inf hides a key but skips no block, so pass `mask` too where much is hidden.
        - A bias is copied in each call unless its rows are aligned. For an odd `kv_len`, pass a
          slice of a wider tensor.
        - A bias gets a gradient only if it requires one. That is summed in float32 over the
          broadcast axes, in no fixed order. With `deterministic=True`, a whole float32
          `[batch, heads, q_len, kv_len]` is written first and then summed.
        - Huge finite values in a bias are added in float32 like any others. So a row that has only
          -1e9 weighs its keys evenly, as in PyTorch's math attention. Its LSE has no bits left for
          the row's sum, so `merge_states` weighs such states evenly too.
        - With a mask or a bias, a call with up to 16 queries runs on a prefill kernel. On Hopper, a
          bias at head dims near 256 runs on the portable kernels.

    Training:
        Gradients come through PyTorch's autograd, from Ampere on. Without `deterministic`, dQ
        varies from run to run in its last bits. On Hopper, `deterministic` usually costs under a
        tenth more time. With a mask, with ragged batches and on other GPUs, it costs seven matrix
        products instead of five.

        The backward pass needs a workspace of 8 bytes for each query row of each head and, in most
        configs, a float32 copy of dQ. Each thread block takes about 128 keys with all of their
        queries. Where few KV heads give too few blocks, their groups of query heads are cut into
        parts, and the workspace also holds a dK and a dV for each part. Few keys under many
        queries, as in cross-attention to a prompt, can still leave part of the GPU idle.

        The backward pass recomputes each weight from the LSE. So logits beyond about a million give
        gradients that are finite but inexact.

    8 bits:
        Nothing is computed in 8 bits unless you pass e4m3 tensors or `quantize`. Both have wider
        error bounds. Neither works with a mask, a bias, dropout or a backward pass.

        | | e4m3 tensors | `quantize="fp8"` | `quantize="int8"` |
        |---|---|---|---|
        | GPUs | from Ada on | from Ada on | from Turing on |
        | Head dims | multiples of 16 | multiples of 8 | multiples of 8 |

        `quantize` names the type in which Q is multiplied by K. The weights are multiplied by V in
        e4m3 where the GPU has it, and else in 16 bits. Real activations are harder to round than
        random ones. On those of SmolLM2-135M, the relative error of each block of 16 rows is within
        0.08 for `"int8"` and 0.25 for `"fp8"`. So prefer `"int8"`, and check your model's output.

        To round well, `quantize` subtracts a sampled mean from the keys, which leaves the softmax
        as it is, and corrects the LSE for that. It keeps each head's 14 dominant channels and the
        first key's score in fp16, and evens out the other channels. It then scales each row of Q,
        and each block of K and of V. The sample comes from the whole sequence, so under a causal
        mask later tokens change how earlier rows are rounded.

        - Small kernels run first to fill a workspace, so 8 bits pay only on long sequences. It
          takes about a byte for each value of V. With `quantize`, it also takes a byte for each
          value of Q and K, and 40 bytes for each of their rows.
        - An e4m3 output saturates at 448. To scale it, divide `v_scale` by the output's scale.
        - In e4m3, a weight below about e^-10 of the largest so far in its row adds nothing to the
          output. It still counts in the row's sum and LSE, which are short by at most 0.4%.
        - With e4m3 tensors, sharply peaked rows are slower than flat ones, because the softmax does
          more work to keep their error down.

    Other tensor libraries:
        Any producer of DLPack or `__cuda_array_interface__` works if you pass a writable `out`.
        JAX's arrays are read-only, so they cannot be `out`. The LSE is then an object with the
        array interface, which names the call's stream.

        Where an array interface names a stream, the call waits for that stream, and the stream then
        waits for the call. With DLPack only the call waits, so synchronize before you read `out` on
        another stream. During a graph capture, only streams in the capture are ordered.
    """
    tensors = {"q": q, "k": k, "v": v}
    if not (sinks is alibi_slopes is bias is cu_seqlens_q is cu_seqlens_k is out is None):
        tensors.update(
            given(
                sinks=sinks,
                alibi_slopes=alibi_slopes,
                bias=bias,
                cu_seqlens_q=cu_seqlens_q,
                cu_seqlens_k=cu_seqlens_k,
                out=out,
            )
        )
    if not (q_scale is k_scale is v_scale is None):
        q_scale = number_or_tensor(q_scale, "q_scales", tensors)
        k_scale = number_or_tensor(k_scale, "k_scales", tensors)
        v_scale = number_or_tensor(v_scale, "v_scales", tensors)
    call = Call(
        tensors,
        stream,
        table,
        number_or_tensor(seed, "seed", tensors) if dropout else None,
        max_seqlen_q,
        max_seqlen_k,
        None,
        causal,
        scale,
        window,
        softcap,
        dropout,
        deterministic,
        accumulate,
        quantize,
        out_dtype,
        q_scale,
        k_scale,
        v_scale,
    )
    if mask is not None:
        add_mask(call, mask)
    return attend(q, call, return_lse)


def attend(q: Any, call: Call, return_lse: bool) -> Any:
    """Hands a call to PyTorch's glue if q is one of its tensors, and else to the runtime."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(q, torch.Tensor):
        import attntune.integrations.pytorch.routing as routing

        return routing.attend(call, return_lse)
    return forward(library_of(q), call, return_lse)
