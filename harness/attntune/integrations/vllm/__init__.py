"""attntune as vLLM's attention backend `CUSTOM`.

vLLM imports this module in all its processes, whichever backend is chosen, so it imports nothing.
"""

import logging

BACKEND_PATH = f"{__name__}.selection.BackendForModel"
log = logging.getLogger("vllm.attntune")  # under vLLM's own logger, to share its format and level


def register() -> None:
    """The entry point in `vllm.general_plugins`."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    custom = AttentionBackendEnum.CUSTOM
    if not custom.is_overridden():
        register_backend(custom, BACKEND_PATH)
    elif custom.get_path() != BACKEND_PATH:
        log.warning(
            "The attention backend CUSTOM is %s. For attntune's, leave that plugin out of "
            "VLLM_PLUGINS.",
            custom.get_path(),
        )
