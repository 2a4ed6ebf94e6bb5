"""Checks on a tensor's view that several calls share."""

from collections.abc import Sequence

from attntune.errors import InputError
from attntune.gpu.memory import View, dense_strides


def dense_view(shape: tuple[int, ...], dtype: str, device: int) -> View:
    return View(0, shape, dense_strides(shape), dtype, device)


def require_on(device: int, name: str, found: int, first: str = "q") -> None:
    """`device` is that of the `first` tensor."""
    if found != device:
        raise InputError(
            f"{first} is on GPU {device} and {name} on GPU {found}. Move them together."
        )


def require_like(wanted: View, name: str, view: View, first: str = "q") -> None:
    """In all but address and strides."""
    if (view.shape, view.dtype) != (wanted.shape, wanted.dtype):
        raise InputError(
            f"{name} is {view.dtype} {view.shape}. It must be {wanted.dtype} {wanted.shape}."
        )
    if 0 not in view.shape:
        require_on(wanted.device, name, view.device, first)


def broadcast_shape(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    """That of a mask or a bias, with axes of size 1 in front to make four."""
    if len(shape) > 4:
        raise InputError(
            f"{name} has shape {tuple(shape)}. It must broadcast to [batch, heads, q_len, kv_len]."
        )
    return (*(1,) * (4 - len(shape)), *shape)


def require_broadcastable(name: str, shape: Sequence[int], scores: Sequence[int]) -> None:
    for size, wanted in zip(broadcast_shape(name, shape), scores, strict=True):
        if size != wanted and size != 1:
            raise InputError(
                f"{name} has shape {tuple(shape)}. It must broadcast to {tuple(scores)}, which is "
                "[batch, heads, q_len, kv_len]."
            )


def without_repeats(view: View) -> View:
    """With four axes, of which those with a stride of 0 have size 1."""
    shape, strides = (1, 1, 1, 1, *view.shape)[-4:], (0, 0, 0, 0, *view.strides)[-4:]
    sizes = tuple(size if by else min(size, 1) for size, by in zip(shape, strides, strict=True))
    return view._replace(shape=sizes, strides=strides)


def require_writable(name: str, view: View) -> None:
    if view.may_overlap_itself():
        raise InputError(f"Elements of {name} share memory. Pass a tensor that is not broadcast.")
