"""Vision transformers, alone or as a tower of a larger model."""

import math
from dataclasses import replace

from attntune.workloads.models import habits
from attntune.workloads.models.layer import Layer, Model, shape
from attntune.workloads.models.settings import HEADS, KV_HEADS, Settings

PATCH = ("patch_size", "spatial_patch_size", "patch_sizes", "tubelet_size")
_USUAL_PATCHES = (1024, 4096)


def read_vision(settings: Settings, model: Model, optional: bool = False) -> None:
    obstacle = habits.obstacle(settings)
    if len(settings.counts(*HEADS)) > 1 or settings.key("depths"):
        why = obstacle or "each has its own lengths, which the config does not give"
        model.left_out.append(f"The stages of a hierarchical vision model: {why}.")
        return
    heads = settings.need(*HEADS)
    problem = shape(heads, settings.head_dim(heads), settings.count(*KV_HEADS))
    tokens = _tokens(settings)
    if not tokens:
        model.notes.append("Images are given 1,024 and 4,096 patches: the config sets no size.")
    layer = Layer("vision", settings.depth(), problem, tokens or _USUAL_PATCHES, optional=optional)
    if optional:
        layer = replace(layer, batches=(1, 4))
    whole, side = settings.items("fullatt_block_indexes"), settings.count("window_size")
    if whole and side:  # the other layers attend within squares, each a sequence of its own
        area = max(1, side // settings.need(*PATCH)) ** 2
        squares = tuple(max(1, count // area) for count in layer.tokens)
        local = replace(layer, name="vision-local", tokens=(area,), batches=squares)
        model.add(replace(local, count=max(0, layer.count - len(whole))), obstacle)
        layer = replace(layer, count=len(whole))
    elif side:
        obstacle = obstacle or "it attends within windows of the image"
    if settings.get("attention_type") == "divided_space_time":
        obstacle = obstacle or "it attends over space and time in turn"
    model.add(layer, obstacle)


def _tokens(settings: Settings) -> tuple[int, ...]:
    image, patch = settings.counts("image_size", "img_size", "crop_size"), settings.counts(*PATCH)
    tubelet = settings.counts("tubelet_size")
    patch = tubelet[1:] or patch
    if not image or not patch:
        return ()
    sides = zip((image * 2)[-2:], (patch * 2)[-2:], strict=True)
    patches = math.prod(max(1, pixels // step) for pixels, step in sides)
    if tubelet:
        patches *= max(1, (settings.count("num_frames", "frames_per_clip") or 1) // tubelet[0])
    extra = settings.count("num_register_tokens", "num_detection_tokens") or 0
    return (patches + extra + habits.class_tokens(settings),)
