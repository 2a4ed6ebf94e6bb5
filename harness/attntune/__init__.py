"""Finds the fastest attention kernel for your GPU and your shapes, and proves it right."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from attntune import flash_attn as flash_attn
    from attntune import flash_attn_interface as flash_attn_interface
    from attntune.api.dense import attention
    from attntune.api.lse import attention_probs, merge_states
    from attntune.api.paged import paged_attention
    from attntune.backends.backend import Backend
    from attntune.backends.cuda_kernel import CudaKernel
    from attntune.block_mask import BlockMask
    from attntune.dispatch.table import DispatchTable, register_backend
    from attntune.integrations.sdpa import register_sdpa, scaled_dot_product_attention
    from attntune.integrations.transformers import register_transformers
    from attntune.search.api import tune
    from attntune.store.frames import load_results

# The modules flash_attn and flash_attn_interface are public too. They import PyTorch, which
# `from attntune import *` must not need.
__all__ = [
    "Backend",
    "BlockMask",
    "CudaKernel",
    "DispatchTable",
    "attention",
    "attention_probs",
    "load_results",
    "merge_states",
    "paged_attention",
    "register_backend",
    "register_sdpa",
    "register_transformers",
    "scaled_dot_product_attention",
    "tune",
]
__version__ = "0.2.0.dev0"

# Imported on first use, so that calling attention() never loads Optuna or pandas.
_HOMES = {
    "Backend": "attntune.backends.backend",
    "BlockMask": "attntune.block_mask",
    "CudaKernel": "attntune.backends.cuda_kernel",
    "DispatchTable": "attntune.dispatch.table",
    "attention": "attntune.api.dense",
    "attention_probs": "attntune.api.lse",
    "load_results": "attntune.store.frames",
    "merge_states": "attntune.api.lse",
    "paged_attention": "attntune.api.paged",
    "register_backend": "attntune.dispatch.table",
    "register_sdpa": "attntune.integrations.sdpa",
    "register_transformers": "attntune.integrations.transformers",
    "scaled_dot_product_attention": "attntune.integrations.sdpa",
    "tune": "attntune.search.api",
}


def __getattr__(name: str) -> object:
    if name in ("flash_attn", "flash_attn_interface"):
        return import_module(f"attntune.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'attntune' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name]), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
