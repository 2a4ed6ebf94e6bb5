"""Vision transformers, alone or as a tower of a larger model."""

import math
from dataclasses import replace

from attntune.workloads.models import model_defaults
from attntune.workloads.models.config import HEADS, KV_HEADS, ModelConfig
from attntune.workloads.models.layer import Layer, Model, shape

PATCH = ("patch_size", "spatial_patch_size", "patch_sizes", "tubelet_size")
_USUAL_PATCHES = (1024, 4096)


def read_vision(config: ModelConfig, model: Model, optional: bool = False) -> None:
    # Kimi's keys start with vt_.
    config = config.overridden({k[3:]: v for k, v in config.given.items() if k.startswith("vt_")})
    unsupported = model_defaults.why_unsupported(config)
    if len(config.counts(*HEADS)) > 1 or config.key("depths"):
        why = unsupported or "each has its own lengths, which the config does not give"
        model.left_out.append(f"The stages of a hierarchical vision model: {why}.")
        return
    heads = config.required(*HEADS)
    problem = shape(heads, config.head_dim(heads), config.count(*KV_HEADS))
    frames = config.count("num_frames", "frames_per_clip") or 1
    if size := model.size_for(frames if config.key("tubelet_size") else None):
        sides = [size.height, size.width]
        config = config.overridden({"image_size": sides, "num_frames": size.frames})
    tokens = _tokens(config)
    if not tokens:
        model.notes.append("Images are given 1,024 and 4,096 patches: the config sets no size.")
    layer = Layer("vision", config.depth(), problem, tokens or _USUAL_PATCHES, optional=optional)
    if optional:
        layer = replace(layer, batches=(1, 4))
    whole, side = config.items("fullatt_block_indexes"), config.count("window_size")
    if whole and side:  # the other layers attend within squares, each a sequence of its own
        area = max(1, side // config.required(*PATCH)) ** 2
        squares = tuple(max(1, count // area) for count in layer.tokens)
        local = replace(layer, name="vision-local", tokens=(area,), batches=squares)
        model.add(replace(local, count=max(0, layer.count - len(whole))), unsupported)
        layer = replace(layer, count=len(whole))
    elif side:
        unsupported = unsupported or "it attends within windows of the image"
    if config.get("attention_type") == "divided_space_time":
        unsupported = unsupported or "it attends over space and time in turn"
    model.add(layer, unsupported)


def _tokens(config: ModelConfig) -> tuple[int, ...]:
    image, patch = config.counts("image_size", "img_size", "crop_size"), config.counts(*PATCH)
    tubelet = config.counts("tubelet_size")
    patch = tubelet[1:] or patch
    if not image or not patch:
        return ()
    sides = zip((image * 2)[-2:], (patch * 2)[-2:], strict=True)
    patches = math.prod(max(1, pixels // step) for pixels, step in sides)
    if tubelet:
        patches *= max(1, (config.count("num_frames", "frames_per_clip") or 1) // tubelet[0])
    extra = config.count("num_register_tokens", "num_detection_tokens") or 0
    return (patches + extra + model_defaults.class_tokens(config),)
