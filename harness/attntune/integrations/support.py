"""Whether a kernel takes a call. If none does, an integration leaves it to its host."""

import functools
from collections.abc import Sequence
from typing import Any, get_args

import torch

from attntune.backends import registry
from attntune.errors import InputError, NoGpuError
from attntune.gpu.device import open_device
from attntune.integrations.pytorch.arrays import DTYPES
from attntune.problem import FEATURES, Dtype, Problem

KERNEL_DEVICE = "cuda"
TYPES = {DTYPES[name]: name for name in get_args(Dtype)}
_ANY_SIZES: dict[str, Any] = {"batch": 1, "seqlen": 128, "kv_len": 128, "kv_heads": 1}


def broadcasts(shape: Sequence[int], scores: Sequence[int]) -> bool:
    """Whether a mask or a bias fits scores of that shape."""
    pairs = zip(reversed(shape), reversed(scores), strict=False)
    return len(shape) <= len(scores) and all(size == 1 or size == wanted for size, wanted in pairs)


@functools.lru_cache(maxsize=256)
def why_unsupported(
    device: torch.device, dtype: torch.dtype, trains: bool, grouped: bool, **features: Any
) -> str | None:
    """`features` are fields of a `Problem`, the head dim among them. A mask or a bias is True."""
    if device.type != KERNEL_DEVICE:
        return "its tensors are not on an NVIDIA GPU"
    if dtype not in TYPES:
        return f"it is in {dtype}, and the kernels take fp16 or bf16"
    fields = {**_ANY_SIZES, "dtype": TYPES[dtype], "heads": 1 + grouped, **features}
    fields |= {name: FEATURES[name].tuned_as for name in ("mask", "bias") if features.get(name)}
    try:
        gpu = open_device(device.index or 0).kind
        registry.require_supported(gpu)
        registry.preferred_family(Problem(**fields), gpu.arch)
        if trains:
            registry.preferred_family(Problem(op="backward", **fields), gpu.arch)
    except (InputError, NoGpuError) as error:
        return str(error).removeprefix("No kernel takes this problem: ").removesuffix(".")
    return None
