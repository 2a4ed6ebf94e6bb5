"""`attntune.scaled_dot_product_attention`, called directly.

It checks the arguments' types and applies autocast, as the dispatcher does for a registered kernel.
"""

from typing import Any

import torch

from attntune.integrations.sdpa import routing

_NUMBERS = (float, int, torch.SymFloat)
_SWITCHES = (bool, torch.SymBool)


def attend(
    q: Any, k: Any, v: Any, mask: Any, dropout: Any, causal: Any, scale: Any, grouped: Any
) -> Any:
    out = None
    if (
        isinstance(q, torch.Tensor)
        and (q.dtype not in routing.logged_types or torch._C._is_any_autocast_enabled())
        and not (q.is_cpu and routing.is_left_on_cpu())
        and (mask is None or type(mask) in routing.READABLE)
        and isinstance(dropout, _NUMBERS)
        and (scale is None or isinstance(scale, _NUMBERS))
        and isinstance(causal, _SWITCHES)
        and isinstance(grouped, _SWITCHES)
        and not torch._C._is_tracing()
    ):
        if torch._C._is_any_autocast_enabled() and torch.is_autocast_enabled(q.device.type):
            q, k, v, mask = [_autocast(x, q.device.type) for x in (q, k, v, mask)]
        scale = None if scale is None else float(scale)
        out = routing.attend(q, k, v, mask, float(dropout), bool(causal), scale, bool(grouped))
    if out is not None:
        return out
    return torch.nn.functional.scaled_dot_product_attention(
        q, k, v, mask, dropout, causal, scale=scale, enable_gqa=grouped
    )


def _autocast(x: Any, device: str) -> Any:
    """Casts as autocast would. A subclass, such as a mask without values, is left to PyTorch."""
    casts = type(x) in routing.READABLE and x.is_floating_point() and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(device)) if casts else x
