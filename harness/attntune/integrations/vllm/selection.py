"""vLLM has one name for a plugin's backend, and needs another class for latent attention.

It looks `BackendForModel` up as it builds a model's layers, so that name stands for either class.
"""

from vllm.config import get_current_vllm_config_or_none

from attntune.integrations.vllm.backend import AttntuneBackend


def __getattr__(name: str) -> type:
    if name != "BackendForModel":
        raise AttributeError(name)
    config = get_current_vllm_config_or_none()
    if config and config.model_config and config.model_config.use_mla:
        from attntune.integrations.vllm.latent import AttntuneLatentBackend

        return AttntuneLatentBackend
    return AttntuneBackend
