"""attntune in the place of PyTorch's `scaled_dot_product_attention`."""

import functools
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from attntune.integrations.sdpa.registration import Registration


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """PyTorch's function of this name, with its arguments, layout and meaning.

    The tensors are `[batch, heads, tokens, dim]`, and `is_causal` starts top left. A call that the
    kernels do not take goes to PyTorch's own, and the log says so once.
    """
    import torch

    arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if torch.compiler.is_dynamo_compiling():
        import attntune.integrations.sdpa.compiled as compiled

        return compiled.attend(*arguments)
    return _direct().attend(*arguments)


@functools.cache
def _direct() -> Any:
    """The module loads PyTorch. An import statement in each call would cost a microsecond."""
    import attntune.integrations.sdpa.direct as direct

    return direct


def register_sdpa() -> "Registration":
    """Sends the process's calls of PyTorch's `scaled_dot_product_attention` to the kernels.

    Returns:
        A handle, whose `remove()` undoes that. It is also a context manager.
    """
    from attntune.integrations.sdpa.registration import Registration

    return Registration()
