"""What calls that differ only in sizes and strides have in common. It is validated once."""

import operator
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any, get_args

from attntune.backends.families.masking import CELL_SIZE
from attntune.errors import InputError
from attntune.gpu.memory import View, Views
from attntune.problem import (
    FEATURES,
    MASK_TENSORS,
    MAX_DECODE_TOKENS,
    MAX_LENGTH,
    TENSOR_ARGUMENTS,
    KvDtype,
    Problem,
    Sizes,
    TensorDtype,
    has_latent_dims,
    length_class,
)
from attntune.runtime.call import FEATURE_OPTIONS, SCALES, Call
from attntune.runtime.views import require_broadcastable, require_on

Axes = tuple[str, ...]
Shape = tuple[int, ...]
# A problem's sizes, or None if it has no queries; the values of SIZE_FIELDS; its heads, dims and
# page size; and the shapes of the results to make.
Measures = tuple[Sizes | None, Shape, Shape, list[Shape]]
SIZE_FIELDS = ("batch", "max_q_len", "max_kv_len", "q_len", "kv_len", "pages")  # of the kernels

_OWN_AXES = {
    "q": ("batch", "q_len", "heads", "dim"),
    "k": ("batch", "kv_len", "kv_heads", "dim"),
    "v": ("batch", "kv_len", "kv_heads", "dim_v"),
    "out": ("batch", "q_len", "heads", "dim_v"),
    "lse": ("batch", "heads", "q_len"),
    "lse_residual": ("batch", "heads", "q_len"),
}
_OFFSETS = "batch + 1"
# The axes whose sizes a program changes from call to call, and then those of its model.
_CHANGING = ("batch", _OFFSETS, "q_len", "kv_len", "max_pages")
_FIXED = ("heads", "kv_heads", "dim", "dim_v", "page_size")


def _primal(name: str) -> str:
    """The tensor of which this is the gradient, or else itself."""
    return name[1:] if name in ("dq", "dk", "dv") else name.removeprefix("d_")


def _spoken(name: str) -> str:
    if name in MASK_TENSORS:
        return "mask"
    return name.removesuffix("s") if name.endswith("_scales") else name


def _with_batch_axis(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    return (1, *shape), (0, *strides)


def _with_heads_third(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    return (shape[0], shape[2], shape[1], shape[3]), (
        strides[0],
        strides[2],
        strides[1],
        strides[3],
    )


def as_bias(shape: Shape, strides: Shape) -> tuple[Shape, Shape]:
    """Kernels take it with the axes of q: `[batch, q_len, heads, kv_len]`."""
    return _with_heads_third((1, 1, 1, 1, *shape)[-4:], (0, 0, 0, 0, *strides)[-4:])


class Signature:
    """The options of a call, and its tensors' names, types and axes.

    Each axis has a name, and axes of one name must have one size. All of a call's sizes are read
    into one tuple, so that a call with new lengths needs a single comparison.
    """

    def __init__(self, call: Call, given: Views, results: Sequence[str]) -> None:
        """`call` is checked. Those of its `results` that are not given will be made."""
        self._call, self._given = call._replace(tensors={}, stream=None, table=None), tuple(given)
        self._cached = call.kv_layout is not None
        self._ragged, self._paged = "cu_seqlens_q" in given, "page_table" in given
        if not self._cached and self._ragged != ("cu_seqlens_k" in given):
            raise InputError("A ragged batch needs both cu_seqlens_q and cu_seqlens_k.")
        self.dtype, self.device, self.results = given["q"].dtype, given["q"].device, results
        self.names = (*given, *(name for name in results if name not in given))
        self._devices = {name: view.device for name, view in given.items()}
        self._on_several_gpus = len(set(self._devices.values())) > 1
        self._dtypes = self._checked_dtypes(given)
        self._axes = {name: self._axes_of(name, given.get(name)) for name in self.names}
        if "d_bias" in self._axes:
            self._axes["d_bias"] = ("1", "1", "1", "1", *self._axes["bias"])[-4:]
        self._tensors = [(n, self._dtypes[n], self._arrangement_of(n)) for n in self.names]
        self.made_dtypes = [self._dtypes[name] for name in self.names[len(given) :]]

        # An axis that no tensor has reads as the second, whose size is 0.
        axes = ["1", "absent", *(axis for name in given for axis in self._axes[name])]
        first = {axis: axes.index(axis) for axis in axes}
        slices = "pages" if self._paged else "batch" if "batch" in self._axes["k"] else "1"

        def reader(wanted: Sequence[str]) -> Callable[[Shape], Shape]:
            places = [first.get(axis, 1) for axis in wanted]
            only = slice(places[0], places[0] + 1)  # or a single size would not come as a tuple
            return operator.itemgetter(*places) if len(places) > 1 else operator.itemgetter(only)

        self._as_first_given = reader(axes)
        self._changing, self._fixed = reader((*_CHANGING, slices)), reader(_FIXED)
        self._made = [reader(self._axes[name]) for name in self.names[len(given) :]]
        self._counts_twice = self._ragged and "batch" in first
        self.scales = {name: x for name in SCALES if (x := getattr(call, name)) is not None}
        self._few_queries_decode = not (call.dropout or call.quantize or self._is_backward)
        self._few_queries_decode &= given["q"].dtype != "e4m3"
        self._over_scores = [(n, i) for i, n in enumerate(given) if n in ("mask_cells", "bias")]
        self._few_queries_decode &= not self._over_scores
        self._draft_mask = self._given.index("draft_mask") if "draft_mask" in given else None

        # By their places among the given tensors.
        place = self._given.index
        self.operands = [place(name) for name in given if "dim" in "".join(self._axes[name])]
        self.operands += [place("bias")] if "bias" in given else []
        self.caches = (place("k"), place("v"))
        self.given_results = [(name, place(name)) for name in results if name in given]
        writes_given_out = "out" in results and "out" in given
        self.may_alias = list(map(place, ("out", "q", "k", "v"))) if writes_given_out else []

    def dtype_at(self, place: int) -> str:
        return self._dtypes[self.names[place]]

    def keys_are_hinted(self, sizes: Sizes) -> bool:
        """As `Problem.key` has it."""
        return self._cached or (self._few_queries_decode and sizes[1] <= MAX_DECODE_TOKENS)

    @property
    def _is_backward(self) -> bool:
        return "dq" in self.results

    def _checked_dtypes(self, given: Views) -> dict[str, str]:
        call, q, k, out = self._call, given["q"].dtype, given["k"].dtype, given.get("out")
        if q not in get_args(TensorDtype):
            hint = " and pass quantize='int8'" if q == "int8" and not self._cached else ""
            raise InputError(f"q is {q}. Convert it to fp16 or bf16{hint}.")
        out_dtype = call.out_dtype or q
        if q == "e4m3" and not call.out_dtype:
            out_dtype = out.dtype if out and out.dtype in get_args(TensorDtype) else "bf16"
        if self._cached and out_dtype == "e4m3":
            raise InputError("Over a cache the output cannot be e4m3. Make it bf16 or fp16.")
        sixteen_bit = "fp16" if "fp16" in (q, out_dtype) else "bf16"
        allowed = {name: argument.dtypes for name, argument in TENSOR_ARGUMENTS.items()}
        allowed |= {f"d_{name}": ("fp32",) for name in allowed}
        allowed |= {"q": (q,), "v": (k,), "out": (out_dtype,)}
        allowed |= dict.fromkeys(("lse", "lse_residual"), ("fp32",))
        allowed["k"] = (q, *get_args(KvDtype)) if self._cached and q != "e4m3" else (q,)

        dtypes = {}
        for name in self.names:
            wanted = allowed.get(name) or allowed[_primal(name)]
            wanted = tuple(sixteen_bit if each == "16-bit" else each for each in wanted)
            dtypes[name] = given[name].dtype if name in given else wanted[0]
            if dtypes[name] not in wanted:
                raise InputError(
                    f"{_spoken(name)} is {dtypes[name]}. Here it must be {' or '.join(wanted)}."
                )
        for name in SCALES:
            scaled = f"{name}s" in given or getattr(call, name) not in (None, 1)
            dtype, is_cache = (q, False) if name == "q_scale" else (k, self._cached)
            if scaled and dtype not in get_args(KvDtype):
                raise InputError(
                    f"{name} is for 8-bit {'caches' if is_cache else 'tensors'}, and "
                    f"{name[0]} is {dtype}. Leave it out."
                )
        return dtypes

    def _axes_of(self, name: str, view: View | None) -> Axes:
        primal, remedy = _primal(name), ""
        if primal in TENSOR_ARGUMENTS:
            shapes = TENSOR_ARGUMENTS[primal].shapes
            forms = [tuple(filter(None, shape.split(", "))) for shape in shapes]
        else:
            axes, is_kv = _OWN_AXES[primal], primal in ("k", "v")
            if is_kv and self._cached:
                axes = ("pages", "page_size", *axes[2:]) if self._paged else axes
                axes = (
                    (axes[0], axes[2], axes[1], axes[3]) if self._call.kv_layout == "HND" else axes
                )
            elif self._call.heads_first and primal in ("q", "k", "v"):
                axes = (axes[0], axes[2], axes[1], axes[3])
            elif self._ragged:
                axes, remedy = axes[1:], ", which holds all sequences where there are cu_seqlens"
            else:
                remedy = ", or leave the batch out with cu_seqlens"
            forms = [axes]
        for axes in forms:
            if view is None or len(view.shape) == len(axes):
                return axes
        wanted = " or ".join(f"[{', '.join(axes)}]" for axes in forms)
        raise InputError(f"{_spoken(name)} has shape {view and view.shape}. Pass {wanted}{remedy}.")

    def _arrangement_of(self, name: str) -> Callable[[Shape, Shape], tuple[Shape, Shape]] | None:
        """Kernels take q, k, v and out as `[batch or pages, rows, heads, dim]`."""
        axes = self._axes[name]
        if _primal(name) == "bias":
            return as_bias
        if not axes or not axes[-1].startswith("dim"):
            return None
        if len(axes) == 3:
            return _with_batch_axis
        return _with_heads_third if axes[1].endswith("heads") else None

    def measure(self, shapes: Sequence[Shape], call: Call) -> Measures:
        flat: Shape = (1, 0, *chain.from_iterable(shapes))
        batch, offsets, q_len, kv_len, max_pages, slices = self._changing(flat)
        if self._as_first_given(flat) != flat or self._on_several_gpus:
            self._check_each(shapes)
        if self._ragged:
            if offsets < 1 or (self._counts_twice and batch != offsets - 1):
                self._check_each(shapes)
            batch = offsets - 1
        fixed, made = self._fixed(flat), [shape_of(flat) for shape_of in self._made]
        if self._over_scores and not self._ragged:
            self._check_broadcasts(shapes, (batch, fixed[0], q_len, kv_len))
        if self._draft_mask is not None:
            self._check_draft_mask(shapes[self._draft_mask], batch, q_len)
        if not (batch and q_len and fixed[0]):
            return None, (), fixed, made

        room = kv_len = fixed[4] * max_pages if self._paged else kv_len
        if room > MAX_LENGTH:
            raise InputError(f"k has room for {room:,} keys, and the limit is {MAX_LENGTH:,}.")
        seqlen, tokens = q_len, None
        if self._ragged:
            hint, tokens = call.max_seqlen_q, q_len
            if hint is None and self._cached:  # the most, if every sequence of a step has a query
                hint = max(q_len - batch + 1, 1)
            seqlen = q_len if hint is None or hint >= q_len else min(length_class(hint) or 1, q_len)
        if call.max_seqlen_k is not None and (self._ragged or self._cached):
            kv_len = min(length_class(call.max_seqlen_k), room)
        fields = (batch, seqlen, kv_len, q_len, room if slices else 0, slices)
        return (batch, seqlen, kv_len, tokens), fields, fixed, made

    def _check_broadcasts(self, shapes: Sequence[Shape], scores: Shape) -> None:
        in_cells = (*scores[:2], *(-(-size // CELL_SIZE) for size in scores[2:]))
        for name, place in self._over_scores:
            require_broadcastable(name, shapes[place], scores if name == "bias" else in_cells)

    def _check_draft_mask(self, shape: Shape, batch: int, q_len: int) -> None:
        """In a ragged batch it may have any side."""
        side = shape[1] if self._ragged else q_len
        if shape[0] not in (1, batch) or shape[1] != side:
            raise InputError(
                f"draft_mask has shape {tuple(shape)}. It needs {(batch, side, side)}, or a batch "
                "of 1 for a mask that all sequences share."
            )

    def _check_each(self, shapes: Sequence[Shape]) -> None:
        """Names the first tensor that disagrees with those before it."""
        known = {"1": 1}
        for name, shape in zip(self._given, shapes, strict=True):
            axes, shape = self._axes[name], tuple(shape)
            if 0 not in shape:  # an empty tensor has no memory, so it may be anywhere
                require_on(self.device, _spoken(name), self._devices[name])
            if axes == (_OFFSETS,):
                batch = known.setdefault("batch", max(shape[0] - 1, 0))
                known.setdefault(_OFFSETS, batch + 1)
            wanted = tuple(map(known.setdefault, axes, shape))
            if shape != wanted:
                raise InputError(
                    f"{_spoken(name)} has shape {shape}. It needs {wanted}, to match the other "
                    f"tensors: its axes are [{', '.join(axes)}]."
                )

    def problem(self, sizes: Sizes, fixed: Shape) -> Problem:
        call, dtypes = self._call, self._dtypes
        fp8_queries = self._cached and dtypes["q"] == "e4m3"
        dtype = dtypes["out" if fp8_queries else "q"]
        fields: dict[str, Any] = {
            **dict(zip(("batch", "seqlen", "kv_len", "tokens"), sizes, strict=True)),
            **dict(zip(("heads", "kv_heads", "head_dim", "head_dim_v"), fixed, strict=False)),
            **{name: getattr(call, name) for name in (*FEATURE_OPTIONS, "accumulate", "quantize")},
            **{
                name: f.tensor.name in dtypes and (f.tuned_as or True)
                for name, f in FEATURES.items()
                if f.tensor
            },
            "fp32_bias": dtypes.get("bias") == "fp32",
            "op": "backward" if self._is_backward else "prefill",
            "dtype": dtype,
            "kv_dtype": None if dtypes["k"] == dtype else dtypes["k"],
            "fp8_queries": fp8_queries,
            "out_dtype": dtypes["out"],
            "page_size": fixed[4] if self._paged else None,
            "cached": self._cached,
            "latent": self._cached and has_latent_dims(*fixed[2:4]),
        }
        return Problem(**fields)

    def views(
        self, shapes: Sequence[Shape], strides: Sequence[Shape], addresses: Sequence[int]
    ) -> Views:
        """Its tensors as a kernel takes them. The results to make may be left out."""
        views = {}
        for index, shape in enumerate(shapes):
            name, dtype, arrange = self._tensors[index]
            shape, own = arrange(shape, strides[index]) if arrange else (shape, strides[index])
            views[name] = View(addresses[index], shape, own, dtype, self.device)
        return views
