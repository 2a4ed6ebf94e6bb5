"""Finding the parts of a config, and handing each to its reader."""

import json
import re
from pathlib import Path

from attntune.errors import InputError
from attntune.files import read_text
from attntune.workloads import values
from attntune.workloads.models import model_defaults
from attntune.workloads.models.config import HEADS, ModelConfig
from attntune.workloads.models.diffusion import read_denoiser
from attntune.workloads.models.language import SEQ2SEQ_HEADS, read_decoder_or_encoder, read_seq2seq
from attntune.workloads.models.layer import MediaSize, Model
from attntune.workloads.models.vision import PATCH, read_vision

_IN_FOLDER = ("config.json", "transformer/config.json", "unet/config.json", "params.json")
_MODELOPT_FILE = "hf_quant_config.json"
_TEXT = ("text_config", "llm_config", "language_config")
_VISION = ("vision_config", "visual")
MAX_CONFIG_MIB = 64
_ABOUT_ATTENTION = re.compile(
    r"window|sink(?!horn)|alibi|att\w*(softcap|scale$|sparse)|sparse_att|kv_head|head_dim|^swa_"
)
_ABOUT_OTHER_LAYERS = re.compile(
    r"mamba|linear|index|max_window|pattern|conv_|rope|_init$|^attn_scale$|value_sc"
)


def read_model(path: Path, size: MediaSize | None = None) -> Model:
    """From a config.json, or the folder that holds one."""
    if path.is_dir():
        path = next((path / n for n in _IN_FOLDER if (path / n).exists()), path / _IN_FOLDER[0])
    config = ModelConfig(_read_json(path))
    # NVIDIA's Model Optimizer describes its quantization in a file of its own.
    if path.name == "config.json" and (modelopt := path.with_name(_MODELOPT_FILE)).is_file():
        stated = config.part("quantization_config")
        quantization = (
            ModelConfig(_read_json(modelopt)).part("quantization").overridden(stated.given)
        )
        config = config.overridden({"quantization_config": quantization.given})
    model = Model(_name(path, config), size)
    try:
        _read_parts(config, model)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if size and not model.sized:
        raise InputError(f"{path}: --size is for images and videos, and this model takes neither.")
    if all(layer.optional for layer in model.layers):
        raise InputError(
            f"{path}: none of this model's attention can be tuned yet. {' '.join(model.left_out)}"
        )
    return model


def _read_json(path: Path) -> dict[str, object]:
    remedy = "Give the model's config.json."
    if not path.exists():
        raise InputError(f"There is no file {path}. {remedy} Nothing is downloaded.")
    try:
        data = json.loads(read_text(path, MAX_CONFIG_MIB))
    except InputError:
        raise
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON ({error}). {remedy}") from None
    if not isinstance(data, dict):
        raise InputError(f"{path} is not a table of keys. {remedy}")
    return data


def _name(path: Path, config: ModelConfig) -> str:
    """The file's name, else that of the nearest folder whose name is not generic."""
    generic = r"config|params|transformer|unet|snapshots|[0-9a-f]{40}"
    names = (path.stem, *(folder.name for folder in path.absolute().parents))
    name = next((name for name in names if not re.fullmatch(generic, name)), "")
    return name.rpartition("--")[2].strip(". ") or config.type or "model"


def _read_parts(root: ModelConfig, model: Model) -> None:
    of_transformers = root.key("model_type") and root.key("architectures", "vocab_size")
    if root.key("_class_name") and not of_transformers:
        read_denoiser(root, model)
        _read_types(root, model)
        return
    if root.key("thinker_config"):
        _name_other_parts(root, model)
        root = root.part("thinker_config")
    text, vision = _part(root, _TEXT, "text"), _part(root, _VISION, "vision")
    main = text or model_defaults.with_type_defaults(root)
    if not main.key(*HEADS, *SEQ2SEQ_HEADS) or main.type.startswith(("mamba", "xlstm", "rwkv")):
        if parts := _other_parts(root):
            raise InputError(
                f"its attention is described in {', '.join(parts)}, which is not read. Save a part "
                "as a file of its own, or record the model's calls with ATTNTUNE_RECORD."
            )
        raise InputError(
            "it names no attention heads, as num_attention_heads does. Give a transformer's "
            "config.json, or record the model's calls with ATTNTUNE_RECORD."
        )
    reads_text = text or (main.key("vocab_size") and main.key("max_position_embeddings"))
    if main.key(*PATCH) and not reads_text:
        read_vision(main, model)
    elif main.switch("is_encoder_decoder") or main.key(*SEQ2SEQ_HEADS):
        _read_seq2seq(main, model)
    else:
        read_decoder_or_encoder(main, model)
    if vision:
        generates = any(layer.decodes or layer.shape.causal for layer in model.layers)
        generates &= "clip" not in root.type
        try:
            read_vision(vision, model, optional=generates or not model.layers)
        except InputError:
            model.left_out.append("The vision tower: its heads cannot be read from the config.")
    _name_other_parts(root, model)
    _read_types(main.with_defaults(root.given), model)
    _name_unread_keys(main, model)


def _read_seq2seq(config: ModelConfig, model: Model) -> None:
    if not config.key("vocab_size"):
        raise InputError(
            "its lengths depend on a backbone that it does not describe. "
            "Record the model's calls with ATTNTUNE_RECORD."
        )
    read_seq2seq(config, model)


def _part(root: ModelConfig, names: tuple[str, ...], role: str) -> ModelConfig | None:
    if not isinstance(root.get(*names), dict):
        return None
    part = root.part(*names).with_defaults({"model_type": f"{root.type}_{role}_model"})
    if role == "text" and not part.items("architectures"):
        part = part.overridden({"architectures": root.get("architectures")})
    return model_defaults.with_type_defaults(part)


def _other_parts(root: ModelConfig) -> list[str]:
    return [
        key
        for key, value in root.given.items()
        if key not in root.keys_read and isinstance(value, dict)
        if ModelConfig(value).key(*HEADS, *SEQ2SEQ_HEADS, "conf_num_attention_heads")
    ]


def _name_other_parts(root: ModelConfig, model: Model) -> None:
    model.left_out += [f"{key}: this part of the model is not read." for key in _other_parts(root)]


def _name_unread_keys(config: ModelConfig, model: Model) -> None:
    unread = [
        f"{key} = {json.dumps(value)[:40]}"
        for key, value in config.given.items()
        if value and key not in config.keys_read
        if _ABOUT_ATTENTION.search(key) and not _ABOUT_OTHER_LAYERS.search(key)
    ]
    if unread:
        model.notes.append(f"Not understood, so check the workloads against: {', '.join(unread)}.")


def _read_types(config: ModelConfig, model: Model) -> None:
    stated = config.get("dtype", "torch_dtype")
    try:
        model.dtype = values.dtype(stated)
    except InputError:
        found = f"The weights are {stated}" if stated else "The config names no dtype"
        model.notes.append(f"{found}, so attention is taken to run in bf16.")
    quantization = config.part("quantization_config")
    quantization = quantization.with_defaults(quantization.part("quantization").given)
    cache = quantization.part("kv_cache_scheme")
    algorithm = quantization.get("kv_cache_quant_algo", "kv_cache_scheme")
    if cache.get("num_bits") == 8:
        model.kv_dtype = "int8" if cache.get("type") == "int" else "e4m3"
    elif str(algorithm).upper() in ("FP8", "INT8"):
        model.kv_dtype = "int8" if algorithm.upper() == "INT8" else "e4m3"
    elif algorithm and str(algorithm).lower() != "none":
        model.notes.append(f"The kernels take no {algorithm!s:.60} cache, so it is given 16 bits.")
