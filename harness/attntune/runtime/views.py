"""What every call does with its tensors' views: naming them, deriving others, and checking them."""

from collections.abc import Iterable

from attntune.errors import InputError
from attntune.gpu.memory import Layout, View, dense_strides

Views = dict[str, View]


def views_of(names: Iterable[str], layouts: Iterable[Layout]) -> Views:
    """At address 0, and with plain tuples in place of a library's own types."""
    return {
        name: View(0, tuple(shape), tuple(strides), dtype, device)
        for name, (shape, strides, dtype, device) in zip(names, layouts, strict=True)
    }


def dense_view(shape: tuple[int, ...], dtype: str, device: int) -> View:
    return View(0, shape, dense_strides(shape), dtype, device)


def lse_view(q: View) -> View:
    """For dense or ragged queries, or their output."""
    *batch, rows, heads, _ = q.shape
    return dense_view((*batch, heads, rows), "fp32", q.device)


def require_on(device: int, name: str, view: View, first: str = "q") -> None:
    """`device` is that of the `first` tensor. An empty one has no memory, so it may be anywhere."""
    if view.device != device and 0 not in view.shape:
        raise InputError(
            f"{first} is on GPU {device} and {name} on GPU {view.device}. Move them together."
        )


def require_like(wanted: View, name: str, view: View, first: str = "q") -> None:
    """In all but address and strides."""
    if (view.shape, view.dtype) != (wanted.shape, wanted.dtype):
        raise InputError(
            f"{name} is {view.dtype} {view.shape}. It must be {wanted.dtype} {wanted.shape}."
        )
    require_on(wanted.device, name, view, first)


def require_writable(name: str, view: View) -> None:
    if view.may_overlap_itself():
        raise InputError(f"Elements of {name} share memory. Pass a tensor that is not broadcast.")
