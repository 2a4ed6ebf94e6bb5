"""From the tensors of a call to the problem that they pose, or to a clear error."""

from attntune.errors import InputError
from attntune.gpu.memory import View
from attntune.problem import ELEMENT_BYTES, Accumulate, Dtype, Problem


def problem_of(
    views: list[View], causal: bool, scale: float | None, accumulate: Accumulate
) -> Problem | None:
    """Takes q, k, v and perhaps out. None if there are no queries, and so nothing to compute."""
    named = dict(zip(("q", "k", "v", "out"), views, strict=False))
    q, k, v, out = named["q"], named["k"], named["v"], named.get("out")
    for name, view in named.items():
        if len(view.shape) != 4:
            raise InputError(
                f"{name} has shape {tuple(view.shape)}. Pass [batch, tokens, heads, dim]."
            )
        if view.dtype not in ("fp16", "bf16"):
            raise InputError(f"{name} is {view.dtype}. Convert it to fp16 or bf16.")
        if view.dtype != q.dtype:
            raise InputError(f"q is {q.dtype} and {name} is {view.dtype}. They must be the same.")
        if view.device != q.device and 0 not in view.shape:
            raise InputError(
                f"q is on GPU {q.device} and {name} on GPU {view.device}. Move them together."
            )

    batch, seqlen, heads, head_dim = q.shape
    if k.shape[:3] != v.shape[:3] or (k.shape[0], k.shape[3]) != (batch, head_dim):
        raise InputError(
            f"q, k and v have shapes {tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}. "
            "k must match q's batch and dim, and v be alike but for its dim."
        )
    if accumulate not in ("fp32", "fp16"):
        raise InputError(f"accumulate is {accumulate!r}. Pass 'fp32' or 'fp16'.")
    if out is not None:
        if tuple(out.shape) != (wanted := (*q.shape[:3], v.shape[3])):
            raise InputError(f"out has shape {tuple(out.shape)}. It needs {wanted}.")
        if _overlaps_itself(out):
            raise InputError("Elements of out share memory. Pass a tensor that is not broadcast.")
    if 0 in (batch, seqlen, heads):
        return None
    dtype: Dtype = "fp16" if q.dtype == "fp16" else "bf16"
    return Problem(
        dtype=dtype,
        batch=batch,
        seqlen=seqlen,
        kv_len=k.shape[1],
        heads=heads,
        kv_heads=k.shape[2],
        head_dim=head_dim,
        head_dim_v=v.shape[3],
        causal=causal,
        scale=scale,
        accumulate=accumulate,
    )


def _overlaps_itself(view: View) -> bool:
    """Conservative: each axis must step over everything that the finer axes reach."""
    reach = 0
    for stride, size in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if size > 1 and stride <= reach and 0 not in view.shape:
            return True
        reach += stride * (size - 1)
    return False


def byte_span(view: View) -> tuple[int, int]:
    """Where the tensor begins and ends, counted from its address."""
    if 0 in view.shape:
        return (0, 0)
    reaches = [stride * (size - 1) for stride, size in zip(view.strides, view.shape, strict=True)]
    low, high = sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0)
    return (low * ELEMENT_BYTES, (high + 1) * ELEMENT_BYTES)
