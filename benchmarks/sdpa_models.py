"""Models of other libraries with random weights, at a real size or a tiny one, and their inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import randn


class Case(NamedTuple):
    model: Any
    inputs: dict[str, Any]
    trains: bool = False


def flux_block(tiny: bool) -> Case:
    """One of FLUX.1's two-stream blocks, on an image of 1,024 x 1,024 and 512 tokens of text."""
    from diffusers.models.transformers.transformer_flux import FluxTransformerBlock

    heads, dim, image, text = (2, 64, 36, 8) if tiny else (24, 128, 4096, 512)
    angles = randn(image + text, dim // 2).repeat_interleave(2, 1)
    inputs = {
        "hidden_states": randn(1, image, heads * dim),
        "encoder_hidden_states": randn(1, text, heads * dim),
        "temb": randn(1, heads * dim),
        "image_rotary_emb": (angles.cos(), angles.sin()),
    }
    return Case(FluxTransformerBlock(heads * dim, heads, dim), inputs)


def video_block(tiny: bool) -> Case:
    """One of Wan 2.1 1.3B's blocks, on 81 frames of 480 x 832: 32,760 tokens."""
    from diffusers.models.transformers.transformer_wan import WanTransformerBlock

    heads, dim, hidden, video, text = (2, 64, 64, 40, 20) if tiny else (12, 128, 8960, 32760, 512)
    angles = randn(1, video, 1, dim // 2).repeat_interleave(2, 3)
    inputs = {
        "hidden_states": randn(1, video, heads * dim),
        "encoder_hidden_states": randn(1, text, heads * dim),
        "temb": randn(1, 6, heads * dim),
        "rotary_emb": (angles.cos(), angles.sin()),
    }
    return Case(WanTransformerBlock(heads * dim, hidden, heads, cross_attn_norm=True), inputs)


def diffusion_transformer(tiny: bool) -> Case:
    """Eight layers of Stable Diffusion 3 Medium, on two images of 1,024 x 1,024."""
    from diffusers import SD3Transformer2DModel

    layers, heads, side, text = (2, 2, 12, 8) if tiny else (8, 24, 128, 333)
    model = SD3Transformer2DModel(
        num_layers=layers,
        num_attention_heads=heads,
        caption_projection_dim=64 * heads,
        joint_attention_dim=64,
        pooled_projection_dim=64,
        pos_embed_max_size=side // 2,
    )
    inputs = {
        "hidden_states": randn(2, 16, side, side),
        "encoder_hidden_states": randn(2, text, 64),
        "pooled_projections": randn(2, 64),
        "timestep": torch.tensor([500, 500]),
    }
    return Case(model, inputs)


def unet(tiny: bool) -> Case:
    """Stable Diffusion 2.1's, on two images of 768 x 768."""
    from diffusers import UNet2DConditionModel

    widths, side = ((64, 64), 6) if tiny else ((320, 640, 1280, 1280), 96)
    crossed = len(widths) - 1
    model = UNet2DConditionModel(
        down_block_types=(*["CrossAttnDownBlock2D"] * crossed, "DownBlock2D"),
        up_block_types=("UpBlock2D", *["CrossAttnUpBlock2D"] * crossed),
        block_out_channels=widths,
        attention_head_dim=tuple(width // 64 for width in widths),  # this counts the heads
        layers_per_block=1 if tiny else 2,
        cross_attention_dim=1024,
        use_linear_projection=True,
    )
    inputs = {"sample": randn(2, 4, side, side), "encoder_hidden_states": randn(2, 77, 1024)}
    return Case(model, inputs | {"timestep": 500})


def vit(batch: int, trains: bool, family: str = "vit") -> Callable[[bool], Case]:
    def build(tiny: bool) -> Case:
        import timm

        sizes = {"img_size": 80, "depth": 2, "embed_dim": 128, "num_heads": 2} if tiny else {}
        model = timm.create_model(f"{family}_base_patch16_224", **sizes)
        side = model.patch_embed.img_size
        return Case(model, {"x": randn(2 if tiny else batch, 3, *side)}, trains)

    return build


def encoder(trains: bool, padded: bool = False) -> Callable[[bool], Case]:
    """With the sizes of BERT-base, on 16 sequences of 1,024 tokens."""

    def build(tiny: bool) -> Case:
        layers, heads, batch, tokens = (2, 2, 2, 40) if tiny else (12, 12, 16, 1024)
        width = 64 * heads
        layer = torch.nn.TransformerEncoderLayer(width, heads, 4 * width, 0.0, batch_first=True)
        inputs = {"src": randn(batch, tokens, width)}
        if padded:
            inputs["src_key_padding_mask"] = padding(batch, tokens)
        return Case(torch.nn.TransformerEncoder(layer, layers), inputs, trains)

    return build


def bert(batch: int, trains: bool) -> Callable[[bool], Case]:
    """Transformers' BERT-base with its usual attention, which passes a boolean mask."""

    def build(tiny: bool) -> Case:
        from transformers import BertConfig, BertModel

        sizes = {"num_hidden_layers": 2, "hidden_size": 128, "num_attention_heads": 2}
        dropouts = {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0}
        config = BertConfig(vocab_size=100, **dropouts, **(sizes if tiny else {}))
        rows, tokens = (2, 40) if tiny else (batch, 512)
        inputs = {"input_ids": torch.randint(100, (rows, tokens)), "return_dict": False}
        inputs["attention_mask"] = ~padding(rows, tokens)
        return Case(BertModel(config, add_pooling_layer=False), inputs, trains)

    return build


def padding(batch: int, tokens: int) -> Any:
    return torch.arange(tokens) >= torch.linspace(tokens // 4, tokens, batch)[:, None]


CASES: dict[str, Callable[[bool], Case]] = {
    "flux-block": flux_block,
    "video-block": video_block,
    "sd3-transformer": diffusion_transformer,
    "sd2-unet": unet,
    "vit-b128": vit(128, trains=False),
    "vit-b1": vit(1, trains=False),
    "vit-b128-training": vit(128, trains=True),
    "vit-b8-training": vit(8, trains=True),
    "encoder": encoder(trains=False),
    "encoder-training": encoder(trains=True),
}
# BEiT adds a bias that it learns, and the encoder makes its padding into an additive mask.
MASKED_CASES: dict[str, Callable[[bool], Case]] = {
    "beit-b128": vit(128, trains=False, family="beit"),
    "beit-b128-training": vit(128, trains=True, family="beit"),
    "padded-encoder-training": encoder(trains=True, padded=True),
    "padded-bert": bert(32, trains=False),
    "padded-bert-b2": bert(2, trains=False),
    "padded-bert-training": bert(32, trains=True),
}
ALL_CASES = CASES | MASKED_CASES
