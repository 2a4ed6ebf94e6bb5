"""Whether the kernels compute a call of PyTorch's attention, and as which call of ours."""

import functools
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from attntune.dispatch.resolve import resolve_table
from attntune.dispatch.table import may_compile, warn_once
from attntune.gpu.device import open_device
from attntune.gpu.memory import View
from attntune.integrations import support
from attntune.integrations.pytorch import bias
from attntune.integrations.pytorch.arrays import TORCH
from attntune.integrations.pytorch.modes import TRANSFORMED, is_transformed
from attntune.integrations.sdpa import eager
from attntune.integrations.sdpa.eager import Route
from attntune.problem import MAX_DECODE_TOKENS
from attntune.runtime.block_mask import Packer
from attntune.runtime.call import Call
from attntune.runtime.views import without_repeats

PLAIN = (torch.Tensor, torch.nn.Parameter)
_FAKE = (FakeTensor, FunctionalTensor)
READABLE = (*PLAIN, *_FAKE)
# The kernels take these calls once their tensors are reshaped, or their bias is copied.
_RESHAPED, _UNALIGNED = "reshaped", "unaligned"
# Types that no kernel takes, once the log has said so. Their calls need not come here again.
logged_types: set[torch.dtype] = set()


def attend(
    q: Any,
    k: Any,
    v: Any,
    mask: Any = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """The output, or None if PyTorch must compute it. This is the hot path of every SDPA call."""
    if q.dtype not in support.TYPES:
        logged_types.add(q.dtype)
        return _fall_back(f"it is in {q.dtype}, and the kernels take fp16 or bf16")
    tensors = {"q": q, "k": k, "v": v}
    if mask is not None:
        tensors["mask" if mask.dtype == torch.bool else "bias"] = mask
    is_eager, trains = not torch._C._len_torch_dispatch_stack(), False
    for x in tensors.values():
        if x.__class__ not in PLAIN:
            if not isinstance(x, torch.Tensor):
                return None
            is_eager = False
        trains = trains or x.requires_grad
    trains = trains and torch.is_grad_enabled()
    if is_transformed():
        return _fall_back(TRANSFORMED)
    if not torch._C._get_flash_sdp_enabled():
        return _fall_back("the program has chosen other back ends than flash attention")

    if is_eager:
        try:
            layouts, addresses, _ = TORCH.read(tensors, None)
        except (RuntimeError, ValueError):
            return _fall_back("its tensors are nested, sparse or negated views")
        route = _eager_route(layouts, trains, dropout, causal, scale, enable_gqa)
        if route.__class__ is Route and not (trains and mask is not None and mask.requires_grad):
            return eager.attend(route, tensors, addresses, trains)
    elif reason := _why_not_traced(tensors, dropout):
        return _fall_back(reason)
    else:
        layouts = tuple((x.shape, x.stride(), x.dtype, x.device) for x in tensors.values())
        route = _route(layouts, trains, dropout, causal, scale, enable_gqa)
    if isinstance(route, Route):
        import attntune.integrations.sdpa.operators as operators

        return operators.attend(route.call, tensors)
    if route is _UNALIGNED:
        return attend(q, k, v, bias.aligned(mask, k.shape[2]), dropout, causal, scale, enable_gqa)
    return route and _attend_reshaped(q, k, v, mask, dropout, causal, scale, enable_gqa)


def _fall_back(reason: str) -> None:
    warn_once(f"attntune leaves a call of scaled_dot_product_attention to PyTorch: {reason}.")


@functools.cache
def is_left_on_cpu() -> bool:
    """Whether calls on CPU tensors go to PyTorch, which the log then says once."""
    if reason := support.why_unsupported(
        torch.device("cpu"), torch.float16, False, False, head_dim=64
    ):
        _fall_back(reason)
    return reason is not None


def _why_not_traced(tensors: dict[str, Any], dropout: float) -> str | None:
    """Why a traced call must keep PyTorch's operator, or None if it can take ours.

    FLOP counters, checkpoint policies and the readers of an exported program know only PyTorch's.
    """
    if not all(map(_is_compiler_mode, _get_current_dispatch_mode_stack())):
        return "a dispatch mode is watching it"
    if torch.compiler.is_exporting():
        return "it is being exported"
    if not all(type(x) in _FAKE for x in tensors.values()):
        return "its tensors are of a subclass, or are being traced"
    sizes = (size for x in tensors.values() for size in x.shape)
    if any(isinstance(size, torch.SymInt) and not size.node.has_hint() for size in sizes):
        return "its sizes depend on values that a graph computes"
    if dropout and torch._functorch.config.activation_memory_budget < 1:
        return "the compiler might draw its dropout again, to keep to a memory budget"
    return None


def _is_compiler_mode(mode: Any) -> bool:
    """Includes the policy under which it traces a plain checkpoint. That treats all ops alike."""
    policy = getattr(mode, "policy_fn", None)
    return mode.is_infra_mode() or getattr(policy, "__module__", "").startswith("torch.")


def _route(
    layouts: tuple[Any, ...], trains: bool, dropout: float, causal: bool, scale: Any, gqa: bool
) -> Any:
    """A `Route`, `_RESHAPED` or `_UNALIGNED`. With None, PyTorch computes or refuses the call."""
    (q, _, dtype, device), (k, *_), (v, *_) = layouts[:3]
    if not layouts[0][2:] == layouts[1][2:] == layouts[2][2:]:
        return None
    if min(len(q), len(k), len(v)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        return None
    if 0 in q or 0 in k or 0 in v:
        return None
    # A checkpoint runs a call first without a gradient and then with one. Both must drop alike.
    trains = trains or dropout > 0
    q_len, kv_len, is_4d = q[-2], k[-2], len(q) == len(k) == len(v) == 4
    if trains and not is_4d:
        return _fall_back(
            "it is not four-dimensional, and for that PyTorch has a second derivative"
        )
    # Our causal mask ends bottom right. With more queries than keys, PyTorch's is a window.
    window = (-1, q_len - kv_len) if causal and q_len > kv_len else None
    features = {"window": window and (-1, 1), "dropout": dropout, "scale": scale}
    if mask := layouts[3:] and layouts[3]:
        if mask[2] not in (torch.bool, torch.float32, dtype) or mask[3] != device:
            return None
        if causal:
            return _fall_back(
                "it has both a mask and is_causal, which PyTorch's back ends treat apart"
            )
        if q_len <= MAX_DECODE_TOKENS:
            return _fall_back(
                "it has few queries and a mask, which the decode kernel does not take"
            )
        is_bias = mask[2] != torch.bool
        features |= {"mask": not is_bias, "bias": is_bias, "fp32_bias": mask[2] == torch.float32}
    grouped = bool(is_4d and q[1] != k[1])
    if reason := support.why_unsupported(
        device, dtype, trains, grouped, head_dim=int(q[-1]), head_dim_v=int(v[-1]), **features
    ):
        return _fall_back(reason)
    if causal and q_len < kv_len:
        return _RESHAPED
    if not (is_4d and q[0] == k[0] == v[0] and k[1] == v[1]):
        return (
            _RESHAPED
            if not gqa
            else _fall_back("its keys or values are both grouped and broadcast")
        )
    if q[1] % k[1] if gqa else (q[1] != k[1] and k[1] != 1):
        return None if gqa else _RESHAPED
    if mask and not (len(mask[0]) > 1 and support.broadcasts(mask[0], (*q[:3], kv_len))):
        return None
    if mask and is_bias and not bias.is_aligned(mask[0], mask[1], kv_len):
        return _UNALIGNED
    # One query sees all keys whether it is causal or not, and tables tune the former.
    causal = bool(q_len == 1) or (causal and window is None)
    return Route(Call({}, causal=causal, scale=scale, window=window, dropout=dropout or None))


@functools.lru_cache(maxsize=128)
def _eager_route(layouts: tuple[Any, ...], *options: Any) -> Any:
    route = _route(layouts, *options)
    if not isinstance(route, Route) or layouts[-1][2] != torch.bool:
        return route
    shape, strides, _, device = layouts[-1]
    keep = without_repeats(View(0, shape, strides, "bool8", device.index or 0))
    compiling = may_compile(resolve_table(None))
    return Route(route.call, Packer(open_device(keep.device), keep.shape, keep.strides, compiling))


def _attend_reshaped(
    q: Any, k: Any, v: Any, mask: Any, dropout: float, causal: bool, scale: Any, gqa: bool
) -> Any:
    if causal and q.shape[-2] < k.shape[-2]:  # no query sees the keys that lie beyond the last one
        k, v = (x[..., : q.shape[-2], :] for x in (k, v))
        return attend(q, k, v, mask, dropout, causal, scale, gqa)
    try:
        outer = torch.broadcast_shapes(q.shape[:-2], k.shape[:-2], v.shape[:-2])
    except RuntimeError:
        return None
    if mask is not None:
        if mask.dim() < 2 or not support.broadcasts(mask.shape[:-2], outer):
            return None
        mask = _with_four_axes(mask, outer)
    q, k, v = (_with_four_axes(x, outer) for x in (q, k, v))
    out = attend(q, k, v, mask, dropout, causal, scale)
    # PyTorch computes such calls in plain operations, whose result is contiguous.
    return None if out is None else out.contiguous().view(*outer, *out.shape[2:])


def _with_four_axes(x: Any, outer: tuple[int, ...]) -> Any:
    heads = outer[-1] if len(outer) > 1 else 1
    return x.expand(*outer, -1, -1).reshape(-1, heads, *x.shape[-2:])
