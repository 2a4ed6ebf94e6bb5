"""A vLLM platform that runs its real engine on a CPU, with attention on the emulated GPU.

vLLM's wheel has kernels only for CUDA, so the one that writes the cache is written here in PyTorch.
Everything that calls the backend is vLLM's own.
"""

import torch
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import DeviceCapability


class EmulatedPlatform(CpuPlatform):
    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        """As on CUDA. The CPU's platform ignores the user's choice."""
        options = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(**options):
            raise ValueError(reasons)
        return f"{backend.__module__}.{backend.__qualname__}"

    @classmethod
    def import_kernels(cls):
        pass


@torch.library.custom_op("_C_cache_ops::reshape_and_cache_flash", mutates_args=("keys", "values"))
def _write_cache(
    key: torch.Tensor,
    value: torch.Tensor,
    keys: torch.Tensor,
    values: torch.Tensor,
    slots: torch.Tensor,
    cache_dtype: str,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
) -> None:
    tokens = torch.nonzero(slots >= 0)[:, 0]
    pages, rows = slots[tokens] // keys.shape[1], slots[tokens] % keys.shape[1]
    for new, cache, scale in ((key, keys, k_scale), (value, values, v_scale)):
        if cache_dtype.startswith("fp8"):
            new = (new.float() / scale.view(-1, 1)).to(torch.float8_e4m3fn).view(cache.dtype)
        cache[pages, rows] = new[tokens]


@torch.library.custom_op("_C_cache_ops::concat_and_cache_mla", mutates_args=("cache",))
def _write_latent_cache(
    latent: torch.Tensor,
    rotary: torch.Tensor,
    cache: torch.Tensor,
    slots: torch.Tensor,
    cache_dtype: str,
    scale: torch.Tensor,
    skip_scale: bool = False,  # which vLLM 0.26 does not pass
) -> None:
    new = torch.cat((latent, rotary), dim=-1)
    if cache_dtype.startswith("fp8"):
        new = (new.float() / scale).to(torch.float8_e4m3fn).view(cache.dtype)
    tokens = torch.nonzero(slots >= 0)[:, 0]
    cache[slots[tokens] // cache.shape[1], slots[tokens] % cache.shape[1]] = new[tokens]


# vLLM looks these up, but the tests need nothing of them.
torch.library.custom_op("_C::init_cpu_memory_env", mutates_args=(), schema="(int[] nodes) -> ()")(
    lambda nodes: None
)
torch.library.define("_C::gelu_tanh_and_mul", "(Tensor! out, Tensor x) -> ()")
