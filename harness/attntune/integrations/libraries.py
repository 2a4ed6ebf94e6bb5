"""Which library a tensor comes from."""

import sys
from typing import Any

from attntune.runtime.arrays import ANY_LIBRARY, Library


def is_from(library: str, type_name: str, tensor: Any) -> bool:
    """Imports nothing: a library whose tensor this is has been imported already."""
    module = sys.modules.get(library)
    return module is not None and isinstance(tensor, getattr(module, type_name))


def library_of(tensor: Any) -> Library:
    if is_from("torch", "Tensor", tensor):
        from attntune.integrations.pytorch.arrays import TORCH

        return TORCH
    if is_from("cupy", "ndarray", tensor):
        from attntune.integrations.cupy import CUPY

        return CUPY
    return ANY_LIBRARY
