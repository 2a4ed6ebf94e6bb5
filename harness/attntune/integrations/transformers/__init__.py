"""attntune as an attention implementation of Hugging Face Transformers."""

import inspect
from importlib.util import find_spec

from attntune.errors import InputError

__all__ = ["register_transformers"]

_NAME = "attntune"


def register_transformers() -> None:
    """Makes `attn_implementation="attntune"` known to Hugging Face Transformers.

    Load the model in 16 bits, or run it under autocast. A layer that the kernels cannot compute is
    left to Transformers' own attention, and its log says so once. Calling this again is harmless.

    Example:
        attntune.register_transformers()
        model = AutoModelForCausalLM.from_pretrained(
            name, attn_implementation="attntune", dtype="bfloat16"
        )
    """
    if not (find_spec("torch") and find_spec("transformers")):
        raise ModuleNotFoundError(
            "register_transformers() needs PyTorch and Transformers. Install them with "
            "`pip install torch transformers`."
        )
    import transformers
    from transformers import masking_utils

    if "q_offset" not in inspect.signature(masking_utils.sdpa_mask).parameters:
        raise InputError(
            f"Transformers {transformers.__version__} describes its masks in an older way than "
            "attntune reads. Upgrade it with `pip install --upgrade transformers`."
        )
    from attntune.integrations.transformers.layer import attention_layer
    from attntune.integrations.transformers.loading import check_models_as_they_load
    from attntune.integrations.transformers.masks import create_mask

    transformers.AttentionInterface.register(_NAME, attention_layer)
    masking_utils.AttentionMaskInterface.register(_NAME, create_mask)
    check_models_as_they_load(_NAME)
