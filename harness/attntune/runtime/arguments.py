"""The public calls' arguments, in the plain form that finds a prepared call."""

import functools
import operator
from numbers import Integral, Real
from typing import Any

from attntune.errors import InputError
from attntune.problem import Window, length_class
from attntune.runtime.libraries import library_of, stream_handle
from attntune.workloads import values

_NUMBERS = (float, Real)  # the first is quicker to test for
_SCALES = ("k_scales", "v_scales", "q_scales")  # in the order of an Options


def with_given(
    tensors: tuple[Any, ...], names: tuple[str, ...], **extras: Any
) -> tuple[tuple[Any, ...], tuple[str, ...]]:
    for name, tensor in extras.items():
        if tensor is not None:
            tensors += (tensor,)
            names += (name,)
    return tensors, names


def with_scales(
    tensors: tuple[Any, ...], names: tuple[str, ...], scales: tuple[Any, ...]
) -> tuple[tuple[Any, ...], tuple[str, ...], list[Any]]:
    """Scales that are tensors join those. The numbers come back, with None in the others' place."""
    numbers = []
    for name, scale in zip(_SCALES, scales, strict=False):
        if scale is not None and not isinstance(scale, _NUMBERS):
            tensors, names, scale = (*tensors, scale), (*names, name), None
        numbers.append(scale)
    return tensors, names, numbers


def with_seed(
    tensors: tuple[Any, ...], names: tuple[str, ...], seed: Any, stream: Any
) -> tuple[tuple[Any, ...], tuple[str, ...], int]:
    """A seed that is a tensor joins those. A number comes back as its 64 bits."""
    if isinstance(seed, Integral):
        if not -(1 << 63) <= int(seed) < 1 << 64:
            raise InputError(f"seed is {seed}. Pass a whole number of at most 64 bits.")
        return tensors, names, int(seed) % (1 << 64)
    if isinstance(seed, Real | str):
        raise InputError(f"seed is {seed!r}. Pass a whole number, or int64 [1] on the GPU.")
    if seed is None:
        handle = None if stream is None else stream_handle(stream)
        seed = library_of(tensors[0].__class__).new_seed(tensors[0], handle)
    return (*tensors, seed), (*names, "seed"), 0


@functools.cache
def _type_spelled(spelling: str) -> str:
    try:
        return values.tensor_dtype(spelling)
    except InputError:
        raise InputError(f"out_dtype is {spelling}. Pass 'bf16', 'fp16' or 'e4m3'.") from None


def type_name(dtype: Any) -> str:
    return _type_spelled(getattr(dtype, "__name__", None) or str(dtype))


def common_options(
    causal: Any, scale: Any, window: Any, softcap: Any, max_q: Any, max_k: Any, accumulate: Any
) -> tuple[Any, ...]:
    """The first fields of an Options, as a plain tuple: those are quicker to build."""
    if causal not in (False, True):
        raise InputError(f"causal is {causal!r}. Pass True or False.")
    if accumulate not in ("fp32", "fp16"):
        raise InputError(f"accumulate is {accumulate!r}. Pass 'fp32' or 'fp16'.")
    return (
        causal,
        scale if scale is None or type(scale) is float else number("scale", scale),
        window if window is None else _window(window),
        softcap if softcap is None or type(softcap) is float else number("softcap", softcap),
        max_q if max_q is None else _hint("max_seqlen_q", max_q),
        max_k if max_k is None else _hint("max_seqlen_k", max_k),
        accumulate,
    )


def number(name: str, value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise InputError(f"{name} is {value!r}. Pass a number.") from None


def _window(window: Any) -> Window:
    try:
        left, right = window
        return (operator.index(left), operator.index(right))
    except (TypeError, ValueError):
        raise InputError(
            f"window is {window!r}. Pass (left, right): the last 128 keys are (127, 0)."
        ) from None


def _hint(name: str, value: Any) -> int:
    """Rounded up, so that a length that grows with every step still finds its call."""
    try:
        length = operator.index(value)
    except TypeError:
        length = -1
    if length < 0:
        raise InputError(f"{name} is {value!r}. Pass a whole number from 0 up.")
    return length_class(length)
