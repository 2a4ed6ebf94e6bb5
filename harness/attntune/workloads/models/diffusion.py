"""The denoisers of the diffusers library. Their configs seldom say how long the sequences are."""

import math
from collections import Counter
from dataclasses import dataclass, replace

from attntune.errors import InputError
from attntune.workloads.models.config import HEADS, KV_HEADS, ModelConfig
from attntune.workloads.models.layer import Layer, MediaSize, Model, layers_text, shape

_BATCHES = (1, 2)  # classifier-free guidance runs two
_CLIP_TOKENS = 77
_USUAL_IMAGE = MediaSize(1024, 1024)
_LATENT_PIXELS = 8  # along a side, with the usual autoencoders
_BLOCKS = (
    *("num_layers", "n_layers", "num_hidden_layers", "depth", "num_single_layers"),
    *("num_mmdit_layers", "num_single_dit_layers"),
)


@dataclass(frozen=True)
class _PipelineInput:
    """What the model's pipeline usually feeds it."""

    text: int = 0
    joint: bool = False  # whether text and image are one sequence; if not, there is cross-attention
    size: MediaSize = _USUAL_IMAGE
    token_frames: int = 1  # that the autoencoder makes one of, after the first
    token_pixels: int = 16  # along a side, unless the config has patches of more than one latent


# By the start of the class's name.
_PIPELINE_INPUTS = {
    **dict.fromkeys(("flux", "chroma", "qwenimage", "zimage"), _PipelineInput(512, joint=True)),
    **dict.fromkeys(("auraflow", "lumina2"), _PipelineInput(256, joint=True)),
    "sd3": _PipelineInput(333, joint=True),
    "cogvideox": _PipelineInput(226, True, MediaSize(480, 720, 49), 4),
    "hunyuanvideotransformer": _PipelineInput(256, True, MediaSize(720, 1280, 129), 4),
    "mochi": _PipelineInput(256, True, MediaSize(480, 848, 163), 6),
    "wan": _PipelineInput(512, False, MediaSize(480, 832, 81), 4),
    "ltxvideo": _PipelineInput(128, False, MediaSize(512, 704, 161), 8, 32),
    "pixart": _PipelineInput(300),
    "sanatransformer": _PipelineInput(300, token_pixels=32),
    "hunyuandit": _PipelineInput(333),
    "dit": _PipelineInput(),
    "transformer2d": _PipelineInput(),
}


def read_denoiser(config: ModelConfig, model: Model) -> None:
    # Wan's own config has the task, such as t2v, as its model_type.
    config = config.overridden({"model_type": config.get("_class_name")})
    if config.key("down_block_types") and "unet2dcondition" in config.type:
        _read_unet(config, model)
    elif config.key(*HEADS) and "unet" not in config.type:
        _read_transformer(config, model)
    else:
        raise InputError(
            f"the attention of a {config.get('_class_name')} cannot be read from it. "
            "Give the config.json in the pipeline's transformer or unet folder."
        )


def _read_transformer(config: ModelConfig, model: Model) -> None:
    usage = next(
        (u for start, u in _PIPELINE_INPUTS.items() if config.type.startswith(start)), None
    )
    if usage is None:
        model.notes.append(
            f"{config.get('_class_name')} is not a known class, so any attention to text or "
            "within windows is missing. ATTNTUNE_RECORD finds the real calls."
        )
        usage = _PipelineInput()
    size = model.size_for(usage.size.frames)
    media = None if size else _media_tokens(config)
    text = usage.text and (config.count("max_text_seq_length", "text_len") or usage.text)
    source = "as the config sizes it" if media else f"as for {size or usage.size}"
    media = media or _tokens_of(size or usage.size, usage, config)
    prompt = f", and {text} of text" if text else ""
    model.notes.append(f"The lengths are {media:,} latent tokens, {source}{prompt}.")

    heads = config.required(*HEADS)
    problem = shape(heads, config.head_dim(heads), config.count(*KV_HEADS))
    blocks = sum(config.count(key) or 0 for key in _BLOCKS) or 1
    own = Layer("self", blocks, problem, (media,), batches=_BATCHES)
    if usage.joint:
        model.add(replace(own, name="joint", tokens=(media + text,)))
        model.add(replace(own, count=len(config.items("dual_attention_layers"))))
        return
    if config.type.startswith("sana") and "ltx" not in config.type:
        model.left_out.append(f"{layers_text(blocks, 'self')}: the attention is linear.")
    else:
        model.add(own)
    if text:
        heads = config.count("num_cross_attention_heads") or heads
        head_dim = config.count("cross_attention_head_dim") or problem.head_dim
        model.add(replace(own, name="cross", shape=shape(heads, head_dim), keys=text))


def _tokens_of(size: MediaSize, usage: _PipelineInput, config: ModelConfig) -> int:
    patch = (config.counts("patch_size") or (1,))[-1]
    pixels = _LATENT_PIXELS * patch if patch > 1 else usage.token_pixels
    if config.type.startswith("wan") and config.count("out_channels", "out_dim") == 48:
        pixels *= 2  # Wan 2.2's autoencoder
    frames = ((size.frames or 1) - 1) // usage.token_frames + 1
    frames = -(-frames // (config.count("patch_size_t") or 1))
    return max(1, size.height // pixels) * max(1, size.width // pixels) * frames


def _media_tokens(config: ModelConfig) -> int | None:
    sides = config.counts("sample_height") + config.counts("sample_width")
    sides = sides or config.counts("sample_size")
    patch = config.counts("patch_size")
    # FLUX's pipeline packs the latents itself, and a video's sample_size has no frames.
    if not sides or len(patch) != 1 or config.type.startswith("flux"):
        return None
    tokens = math.prod(max(1, side // patch[0]) for side in (sides * 2)[-2:])
    frames = config.count("sample_frames") or 1
    latent_frames = (frames - 1) // (config.count("temporal_compression_ratio") or 1) + 1
    return tokens * -(-latent_frames // (config.count("patch_size_t") or 1))


def _read_unet(config: ModelConfig, model: Model) -> None:
    channels = config.counts("block_out_channels")
    levels = len(channels)

    def by_level(*names: str, default: int) -> tuple[int, ...]:
        sizes = config.counts(*names) or (default,)
        if len(sizes) not in (1, levels):
            raise InputError(f"{names[-1]} has {len(sizes)} sizes for {levels} levels. Correct it.")
        return sizes * (levels // len(sizes))

    # In these configs attention_head_dim holds the number of heads.
    heads = by_level("num_attention_heads", "attention_head_dim", default=8)
    repeats = by_level("layers_per_block", default=2)
    depths = by_level("transformer_layers_per_block", default=1)
    down, up = config.items("down_block_types"), config.items("up_block_types")[::-1]
    middle = config.with_defaults({"mid_block_type": "UNetMidBlock2DCrossAttn"}).get(
        "mid_block_type"
    )
    places = [
        *((level, name, repeats[level]) for level, name in enumerate(down[:levels])),
        *((level, name, repeats[level] + 1) for level, name in enumerate(up[:levels])),
        (levels - 1, middle, 1),
    ]
    counts: Counter[int] = Counter()
    for level, name, blocks in places if levels else ():
        if name in ("CrossAttnDownBlock2D", "CrossAttnUpBlock2D", "UNetMidBlock2DCrossAttn"):
            counts[level] += blocks * depths[level]
        elif "Attn" in str(name):
            model.left_out.append(f"{name}: this kind of block is not understood.")

    sides = (config.counts("sample_size") or (64,)) * 2
    if size := model.size_for(frames=None):
        sides = (size.height // _LATENT_PIXELS, size.width // _LATENT_PIXELS)
    model.notes.append(
        f"The lengths are for latents of {sides[0]} x {sides[1]}, and {_CLIP_TOKENS} text tokens."
    )
    for level, count in sorted(counts.items()):
        tokens = math.prod(max(1, side >> level) for side in sides[:2])
        problem = shape(heads[level], channels[level] // heads[level])
        own = Layer(f"level{level}-self", count, problem, (tokens,), batches=(2, 8))
        model.add(own)
        model.add(replace(own, name=f"level{level}-cross", keys=_CLIP_TOKENS))
