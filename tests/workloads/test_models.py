"""Configs as model families spell them, cut down to what bears on attention."""

import json

import pytest

from attntune.errors import InputError
from attntune.workloads.models.reader import read_model


def lm(model_type, heads=32, width=4096, layers=8, **more):
    sizes = {"num_attention_heads": heads, "hidden_size": width, "num_hidden_layers": layers}
    return {"model_type": model_type, "architectures": ["SomeForCausalLM"]} | sizes | more


def encoder(model_type, **more):
    return lm(model_type, 12, 768, 6, architectures=[], **more)


def read(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return read_model(folder)


def reading(model):
    def words(layer):
        shape = layer.shape.label.removeprefix("bf16-b1-s1-")
        sizes = [f"s{n}" for n in layer.tokens] + [f"kv{layer.keys}"] * bool(layer.keys)
        return " ".join([str(layer.count), shape, *sizes, *["decodes"] * layer.decodes])

    return [words(layer) for layer in model.layers]


GQA = {"num_key_value_heads": 8}
PLAIN, SLIDING = "h32x8-d128-causal decodes", "h32x8-d128-causal-w4095:0 decodes"
WINDOW = GQA | {"sliding_window": 4096}
MLA = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
LATENT_LAYERS = ["8 h32-d192x128-causal", "8 h32x1-d576x512-causal-latent decodes"]
VIT = {"image_size": 224, "patch_size": 16}
DENOISER = {"num_attention_heads": 24, "attention_head_dim": 128, "num_layers": 19}
OLD = {"architectures": ["SomeLMHeadModel"], "n_head": 16, "n_embd": 2048, "n_layer": 4}
READINGS = {
    "llama": (lm("llama", **GQA, sliding_window=None), [f"8 {PLAIN}"]),
    "stated head dim": (lm("qwen3", width=2560, head_dim=128, **GQA), [f"8 {PLAIN}"]),
    "latent": (lm("deepseek_v3", **MLA), LATENT_LAYERS),
    "head dim 512": (
        lm("other", **WINDOW, sliding_window_pattern=2, global_head_dim=512),
        [f"4 {SLIDING}", "4 h32x8-d512-causal decodes"],
    ),
    "mistral": (lm("mistral", **WINDOW), [f"8 {SLIDING}"]),
    "window off": (lm("qwen2", **WINDOW, use_sliding_window=False), [f"8 {PLAIN}"]),
    "window on": (
        lm("qwen2", **WINDOW, use_sliding_window=True, max_window_layers=5),
        [f"5 {PLAIN}", f"3 {SLIDING}"],
    ),
    "window past the context": (lm("phi3", **WINDOW, max_position_embeddings=2048), [f"8 {PLAIN}"]),
    "letter pattern": (
        lm("exaone4", **WINDOW, sliding_window_pattern="LLLG"),
        [f"6 {SLIDING}", f"2 {PLAIN}"],
    ),
    "gemma 2": (
        lm("gemma2", **WINDOW),
        [f"4 h32x8-d256-causal{window}-softcap decodes" for window in ("-w4095:0", "")],
    ),
    "final softcap": (lm("other", **GQA, final_logit_softcapping=30.0), [f"8 {PLAIN}"]),
    "nested, with defaults left out": (
        {
            "architectures": ["Gemma3ForConditionalGeneration"],
            "text_config": {"model_type": "gemma3_text", "hidden_size": 2560}
            | {"num_hidden_layers": 34, "sliding_window": 1024},
        },
        ["29 h8x4-d256-causal-w1023:0 decodes", "5 h8x4-d256-causal decodes"],
    ),
    "gpt-oss": (
        lm("gpt_oss", layers=2, sliding_window=128, layer_types=["sliding_attention", "attention"]),
        [f"1 h32-d128-causal{window}-sinks decodes" for window in ("-w127:0", "")],
    ),
    "gpt-2": (OLD, ["4 h16-d128-causal decodes"]),
    "bloom": (OLD | {"model_type": "bloom"}, ["4 h16-d128-causal-alibi decodes"]),
    "mpt": (OLD | {"attn_config": {"alibi": True}}, ["4 h16-d128-causal-alibi decodes"]),
    "dbrx": (OLD | {"attn_config": {"kv_n_heads": 4}}, ["4 h16x4-d128-causal decodes"]),
    "falcon 7b": (lm("falcon", 71, 4544, num_kv_heads=71), ["8 h71x1-d64-causal decodes"]),
    "falcon 40b": (lm("falcon", num_kv_heads=8, new_decoder_architecture=True), [f"8 {PLAIN}"]),
    "chatglm": (lm("chatglm", multi_query_attention=True, multi_query_group_num=8), [f"8 {PLAIN}"]),
    "heads by layer": (
        lm("openelm", layers=3, head_dim=128, num_kv_heads=[8, 8, 4]),
        [f"2 {PLAIN}", "1 h32x4-d128-causal decodes"],
    ),
    "blocks": (
        lm("nemotron-nas", layers=2)
        | {"block_configs": [{"attention": {"n_heads_in_group": 4}}, {"attention": {"no_op": 1}}]},
        [f"1 {PLAIN}"],
    ),
    "bert": (encoder("bert", use_cache=True), ["6 h12-d64-full"]),
    "distilbert": ({"model_type": "distilbert", "n_heads": 12, "dim": 768}, ["1 h12-d64-full"]),
    "modernbert": (
        encoder("modernbert", local_attention=128, global_attn_every_n_layers=3),
        ["2 h12-d64-full", "4 h12-d64-w64:64"],
    ),
    "reward model": (
        lm("llama", architectures=["LlamaForSequenceClassification"]),
        ["8 h32-d128-causal"],
    ),
    "whisper": (
        {"encoder_attention_heads": 6, "decoder_attention_heads": 6, "d_model": 384}
        | {"encoder_layers": 4, "decoder_layers": 2, "max_source_positions": 1500, "vocab_size": 9},
        ["4 h6-d64-full s1500", "2 h6-d64-causal decodes", "2 h6-d64-full kv1500 decodes"],
    ),
    "vit": (encoder("vit", **VIT), ["6 h12-d64-full s197"]),
    "registers": (encoder("dinov2", **VIT, num_register_tokens=4), ["6 h12-d64-full s201"]),
    "siglip": (encoder("siglip_vision_model", **VIT), ["6 h12-d64-full s196"]),
    "video": (encoder("videomae", **VIT, num_frames=16, tubelet_size=2), ["6 h12-d64-full s1568"]),
    "clip": (
        {"model_type": "clip", "text_config": {"vocab_size": 9}, "vision_config": {"dropout": 0}},
        ["12 h8-d64-causal", "12 h12-d64-full s50"],
    ),
    "flux": (
        DENOISER | {"_class_name": "FluxTransformer2DModel", "num_single_layers": 38},
        ["57 h24-d128-full s4608"],
    ),
    "dit": (
        DENOISER | {"_class_name": "DiTTransformer2DModel", "sample_size": 32, "patch_size": 2},
        ["19 h24-d128-full s256"],
    ),
    "wan's own config": (
        {"_class_name": "WanModel", "model_type": "t2v", "dim": 5120, "num_heads": 40}
        | {"num_layers": 40, "text_len": 512},
        ["40 h40-d128-full s32760", "40 h40-d128-full s32760 kv512"],
    ),
    "mimo": (
        lm("mimo_v2_flash", 64, layers=2, num_key_value_heads=4, hybrid_layer_pattern=[0, 1])
        | {"sliding_window": 128, "sliding_window_size": 128},
        ["1 h64x4-d64-causal decodes", "1 h64x8-d64-causal-w127:0-sinks decodes"],
    ),
    "kimi's vision tower": (
        {
            "text_config": lm("llama", **GQA),
            "vision_config": {"vt_num_attention_heads": 16, "vt_hidden_size": 1152}
            | {"vt_num_hidden_layers": 27, "text_hidden_size": 7168, "patch_size": 14},
        },
        [f"8 {PLAIN}", "27 h16-d72-full s1024 s4096"],
    ),
    "wan": (
        DENOISER | {"_class_name": "WanTransformer3DModel", "patch_size": [1, 2, 2]},
        ["19 h24-d128-full s32760", "19 h24-d128-full s32760 kv512"],
    ),
    "sdxl, whose attention_head_dim counts heads": (
        {
            "_class_name": "UNet2DConditionModel",
            "attention_head_dim": [5, 10, 20],
            "block_out_channels": [320, 640, 1280],
            "down_block_types": ["DownBlock2D", *["CrossAttnDownBlock2D"] * 2],
            "up_block_types": [*["CrossAttnUpBlock2D"] * 2, "UpBlock2D"],
            "transformer_layers_per_block": [1, 2, 10],
            "sample_size": 128,
        },
        [s + k for s in ("10 h10-d64-full s4096", "60 h20-d64-full s1024") for k in ("", " kv77")],
    ),
}


@pytest.mark.parametrize(("config", "layers"), READINGS.values(), ids=READINGS)
def test_families(tmp_path, config, layers):
    model = read(tmp_path, config)
    assert reading(model) == layers and not model.left_out


@pytest.mark.parametrize(
    ("keys", "layers", "named"),
    [
        (MLA | {"index_topk": 2048}, LATENT_LAYERS, "Prompts past 2,048 tokens"),
        ({"full_attention_interval": 4}, [f"2 {PLAIN}"], "6 linear attention layers"),
        ({"hybrid_override_pattern": "M-M*M-M-"}, [f"1 {PLAIN}"], "4 mamba layers"),
        ({"attn_layer_period": 8, "attn_layer_offset": 4}, [f"1 {PLAIN}"], "7 mamba layers"),
        ({"layer_types": ["novel", "full_attention"]}, [f"4 {PLAIN}"], "4 novel layers"),
        (WINDOW | {"sliding_window_pattern": 2, "global_head_dim": 640}, [f"4 {SLIDING}"], "640"),
        ({"audio_config": {"num_heads": 4}}, [f"8 {PLAIN}"], "audio_config"),
    ],
)
def test_what_cannot_be_tuned_is_named_and_the_rest_is_read(tmp_path, keys, layers, named):
    model = read(tmp_path, lm("other", **GQA | keys))
    assert reading(model) == layers and named in " ".join(model.left_out)


@pytest.mark.parametrize(
    ("keys", "scale"),
    [
        ({"query_pre_attn_scalar": 64}, 0.125),
        ({"query_pre_attn_scalar": 128}, None),
        ({"attention_multiplier": 0.01}, 0.01),
        (
            MLA | {"rope_scaling": {"factor": 40, "mscale_all_dim": 1}},
            pytest.approx(0.135234, 1e-5),
        ),
    ],
)
def test_scales(tmp_path, keys, scale):
    assert read(tmp_path, lm("other", **keys)).layers[0].shape.scale == scale


def test_a_chunked_layer_is_no_longer_than_its_chunk(tmp_path):
    layers = read(tmp_path, lm("llama4_text", max_position_embeddings=1 << 20)).layers
    found = [(layer.count, layer.longest, layer.shape.window) for layer in layers]
    assert found == [(6, 8192, None), (2, 1 << 20, None)]


def test_types_and_doubts_are_stated(tmp_path):
    cache = {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    model = read(tmp_path, lm("other", torch_dtype="float16", quantization_config=cache))
    assert (model.dtype, model.kv_dtype, model.notes) == ("fp16", "e4m3", [])
    model = read(tmp_path, lm("other", dtype="float32", odd_window=9, architectures=None, **GQA))
    assert all(word in " ".join(model.notes) for word in ("float32", "odd_window = 9", "is_causal"))


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ([], "not a table of keys"),
        ({"model_type": "mamba", "hidden_size": 768}, "names no attention heads"),
        (lm("other", heads="many"), "num_attention_heads is 'many'"),
        (lm("other", heads=30), "does not split into 30 heads"),
        (lm("other", num_key_value_heads=5), "whole multiple"),
        (lm("other", layers=10**9), "1,000,000,000 layers"),
        (encoder("other"), "whether attention is causal"),
        (encoder("mpnet", relative_attention_num_buckets=32), "position bias"),
        (lm("other", index_topk=2048), "an indexer picks"),
        (encoder("swin", **VIT, depths=[2, 2]), "hierarchical"),
        (encoder("vit", image_size=10**9, patch_size=2), "take up to 536,870,912 tokens"),
        ({"_class_name": "FluxPipeline"}, "transformer or unet folder"),
    ],
)
def test_refusals_name_the_file_and_the_cause(tmp_path, config, words):
    with pytest.raises(InputError, match=rf"config\.json.*{words}"):
        read(tmp_path, config)


@pytest.mark.parametrize(
    ("algorithm", "kv_dtype"), [("FP8", "e4m3"), ("INT8", "int8"), ("NVFP4", None), (None, None)]
)
def test_a_cache_type_in_model_optimizers_own_file(tmp_path, algorithm, kv_dtype):
    quantization = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": algorithm}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(quantization))
    model = read(tmp_path, lm("llama", dtype="bfloat16"))
    assert model.kv_dtype == read_model(tmp_path / "config.json").kv_dtype == kv_dtype
    assert ["NVFP4" in note for note in model.notes] == [True] * (algorithm == "NVFP4")
