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

    The tensors are `[batch, heads, tokens, dim]`, or any shapes that broadcast, and `is_causal`
    aligns the first query with the first key. `attn_mask` is boolean or additive. The table is the
    one that `ATTNTUNE_TABLE` names.

    Calls that go to PyTorch:
        These calls run on PyTorch's own attention, and the `attntune` logger says so once for each
        reason:

        - Those that no kernel takes: float32, most head dims over 256, and bf16 or training before
          Ampere.
        - Those with a mask and either `is_causal` or at most 16 queries.
        - Those on CPU tensors, nested tensors, or a subclass such as `DTensor`.
        - Those under an `sdpa_kernel()` that leaves out `FLASH_ATTENTION`. Use `MATH` for a second
          derivative.
        - Those under `torch.func`, forward-mode autograd, `torch.export`, or a dispatch mode such
          as `FlopCounterMode` or selective checkpointing.
        - Those with gradients or dropout on tensors that do not have four axes.
        - Under `torch.compile`, those whose sizes depend on values, and those with dropout under an
          `activation_memory_budget` below 1.
    """
    import torch

    arguments = (query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if torch.compiler.is_dynamo_compiling():
        import attntune.integrations.sdpa.compiled as compiled

        return compiled.attend(*arguments)
    return _direct().attend(*arguments)


@functools.cache
def _direct() -> Any:
    """Imports the module once, as it loads PyTorch. An import in each call costs a microsecond."""
    import attntune.integrations.sdpa.direct as direct

    return direct


def register_sdpa() -> "Registration":
    """Sends the process's calls of PyTorch's `scaled_dot_product_attention` to the kernels.

    That covers all threads, TorchScript, and code that imported the function earlier. The calls are
    treated as those of `attntune.scaled_dot_product_attention` are. A compiled function keeps the
    attention that it was compiled with, so register first.

    Returns:
        A handle whose `remove()` undoes the registration. It is also a context manager. A
        checkpoint runs its forward pass again, so keep its backward pass inside the `with` block.
    """
    from attntune.integrations.sdpa.registration import Registration

    return Registration()
