"""From the tensors of a call to the problem that they pose, or to a clear error."""

from dataclasses import dataclass
from typing import NamedTuple, cast, get_args

from attntune.errors import InputError
from attntune.gpu.memory import View
from attntune.problem import MAX_LENGTH, Accumulate, KvDtype, Problem, Quantize, TensorDtype, Window
from attntune.runtime.launch import Scales
from attntune.runtime.views import Views, dense_view, require_on, require_writable


class Options(NamedTuple):
    causal: bool
    scale: float | None
    window: Window | None
    softcap: float | None
    max_seqlen_q: int | None
    max_seqlen_k: int | None
    accumulate: Accumulate
    kv_layout: str | None = None  # None unless k and v are caches
    k_scale: float | None = None
    v_scale: float | None = None
    q_scale: float | None = None
    quantize: Quantize | None = None
    out_dtype: TensorDtype | None = None
    dropout: float | None = None


@dataclass(frozen=True)
class Request:
    problem: Problem
    views: Views  # at address 0, as a Launch takes them
    scales: Scales
    out_is_given: bool


def request_of(given: Views, options: Options) -> Request | None:
    """None if there are no queries, and so nothing to compute."""
    cached = options.kv_layout is not None
    _check_types(given, options)
    views = _with_four_axes(given, options)
    q, k, v = views["q"], views["k"], views["v"]
    batch = _batch_of(views)
    _check_operands(given, views, batch)
    _check_extras(views, batch, q.shape[2], k.shape[2])
    if 0 in (batch, *q.shape[:3]):
        return None

    ragged, paged = "cu_seqlens_q" in views, "page_table" in views
    seqlen = q.shape[1]
    capacity = k.shape[1] * (views["page_table"].shape[1] if paged else 1)
    if capacity > MAX_LENGTH:
        raise InputError(f"k has room for {capacity:,} keys, and the limit is {MAX_LENGTH:,}.")
    hint_q, hint_k = options.max_seqlen_q, options.max_seqlen_k
    problem = Problem(
        dtype=cast(TensorDtype, q.dtype),
        batch=batch,
        seqlen=max(min(hint_q, seqlen), 1) if ragged and hint_q is not None else seqlen,
        kv_len=min(hint_k, capacity) if (ragged or cached) and hint_k is not None else capacity,
        heads=q.shape[2],
        kv_heads=k.shape[2],
        head_dim=q.shape[3],
        head_dim_v=v.shape[3],
        causal=bool(options.causal),
        scale=options.scale,
        accumulate=options.accumulate,
        window=options.window,
        softcap=options.softcap,
        alibi="alibi_slopes" in views,
        sinks="sinks" in views,
        kv_dtype=None if k.dtype == q.dtype else cast(KvDtype, k.dtype),
        page_size=k.shape[1] if paged else None,
        quantize=options.quantize,
        out_dtype=cast(TensorDtype, views["out"].dtype),
        dropout=options.dropout,
        tokens=seqlen if ragged else None,
        cached=cached,
    )
    scales = {side: getattr(options, f"{side}_scale") for side in Scales._fields}
    for side, scale in scales.items():
        if scale is not None and not abs(scale) < 1e38:
            raise InputError(f"{side}_scale is {scale}. Pass a finite number.")
    numbers = Scales(*(1.0 if scale is None else float(scale) for scale in scales.values()))
    return Request(problem, views, numbers, "out" in given)


def result_dtype(given: Views, options: Options) -> str:
    q, out = given["q"], given.get("out")
    if q.dtype != "e4m3" or options.out_dtype:
        return options.out_dtype or q.dtype
    return out.dtype if out and out.dtype in get_args(TensorDtype) else "bf16"


def _spoken(name: str) -> str:
    return name.removesuffix("s") if name.endswith("_scales") else name


def _check_types(views: Views, options: Options) -> None:
    q, k = views["q"], views["k"]
    cached, out_dtype = options.kv_layout is not None, result_dtype(views, options)
    if q.dtype not in get_args(TensorDtype) or (cached and q.dtype == "e4m3"):
        hint = " and pass quantize='int8'" if q.dtype == "int8" and not cached else ""
        raise InputError(f"q is {q.dtype}. Convert it to fp16 or bf16{hint}.")
    sixteen_bit = "fp16" if "fp16" in (q.dtype, out_dtype) else "bf16"
    allowed = {
        "k": (q.dtype, *get_args(KvDtype)) if cached else (q.dtype,),
        "v": (k.dtype,),
        "sinks": ("fp32", sixteen_bit),
        "q": (q.dtype,),
        "out": (out_dtype,),
        "seed": ("int64",),
        **dict.fromkeys(("alibi_slopes", "q_scales", "k_scales", "v_scales"), ("fp32",)),
    }
    for name, view in views.items():
        if view.dtype not in (types := allowed.get(name, ("int32",))):
            raise InputError(
                f"{_spoken(name)} is {view.dtype}. Here it must be {' or '.join(types)}."
            )
        require_on(q.device, _spoken(name), view)
    for side in Scales._fields:
        scaled = f"{side}_scales" in views or getattr(options, f"{side}_scale") not in (None, 1)
        if scaled and k.dtype not in get_args(KvDtype):
            raise InputError(
                f"{side}_scale is for 8-bit {'caches' if cached else 'tensors'}, and {side} is "
                f"{k.dtype}. Leave it out."
            )
    if not cached and ("cu_seqlens_q" in views) != ("cu_seqlens_k" in views):
        raise InputError("A ragged batch needs both cu_seqlens_q and cu_seqlens_k.")


def with_batch_axis(view: View) -> View:
    """A ragged tensor counts as a batch of one."""
    if len(view.shape) == 4:
        return view
    return view._replace(shape=(1, *view.shape), strides=(0, *view.strides))


def _with_four_axes(given: Views, options: Options) -> Views:
    """Operands first, as `[batch or pages, rows, heads, dim]`. An absent out is new and dense."""
    operands: Views = {}
    for name in ("q", "k", "v", "out"):
        if name not in given:
            shape = (*operands["q"].shape[:3], operands["v"].shape[3])
            operands[name] = dense_view(shape, result_dtype(given, options), given["q"].device)
            continue
        view, is_kv = given[name], name in ("k", "v")
        shape, strides = view.shape, view.strides
        ragged = ("cu_seqlens_k" if is_kv else "cu_seqlens_q") in given
        if len(shape) != (3 if ragged else 4):
            axes = "[batch, tokens, heads, dim], or [total, heads, dim] with cu_seqlens"
            axes = "a cache with four axes" if is_kv and options.kv_layout else axes
            raise InputError(f"{name} has shape {shape}. Pass {axes}.")
        if is_kv and options.kv_layout == "HND":
            shape, strides = ((a, c, b, d) for a, b, c, d in (shape, strides))
        operands[name] = with_batch_axis(view._replace(shape=shape, strides=strides))
    return operands | {name: view for name, view in given.items() if name not in operands}


def _batch_of(views: Views) -> int:
    if (offsets := views.get("cu_seqlens_q")) is None:
        return views["q"].shape[0]
    if len(offsets.shape) != 1 or offsets.shape[0] == 0:
        raise InputError(f"cu_seqlens_q has shape {offsets.shape}. Pass [batch + 1].")
    return offsets.shape[0] - 1


def _check_operands(given: Views, views: Views, batch: int) -> None:
    q, k, v, out = views["q"], views["k"], views["v"], views["out"]
    by_sequence = not views.keys() & {"page_table", "cu_seqlens_k"}
    if (
        k.shape[:3] != v.shape[:3]
        or k.shape[3] != q.shape[3]
        or (by_sequence and k.shape[0] != batch)
    ):
        shapes = (given[name].shape for name in ("q", "k", "v"))
        raise InputError(
            "q, k and v have shapes {}, {} and {}. ".format(*shapes)
            + f"k must match q's {'batch and ' * by_sequence}dim, and v be alike but for its dim."
        )
    if out.shape != (*q.shape[:3], v.shape[3]):
        wanted = (*given["q"].shape[:-1], v.shape[3])
        raise InputError(f"out has shape {given['out'].shape}. It needs {wanted}.")
    require_writable("out", out)


def _check_extras(views: Views, batch: int, heads: int, kv_heads: int) -> None:
    table = views.get("page_table")
    wanted: dict[str, list[tuple[int | str, ...]]] = {
        "cu_seqlens_k": [(batch + 1,)],
        "kv_lens": [(batch,)],
        "page_table": [(batch, table.shape[1] if table and len(table.shape) == 2 else "max_pages")],
        "sinks": [(heads,)],
        "seed": [(1,), ()],
        "alibi_slopes": [(heads,), (batch, heads)],
        **{f"{side}_scales": [(batch, kv_heads)] for side in Scales._fields},
    }
    for name, shapes in wanted.items():
        if name in views and (shape := views[name].shape) not in shapes:
            raise InputError(
                f"{_spoken(name)} has shape {shape}. It needs {' or '.join(map(str, shapes))}."
            )
