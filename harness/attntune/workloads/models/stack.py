"""Which layers of a language model attend to what, and with which heads."""

from collections.abc import Iterator
from typing import Any

from attntune.workloads.models.settings import HEADS, KV_HEADS, Settings

FULL, SLIDING, CHUNKED, SPARSE = "full", "sliding", "chunked", "sparse"
CROSS, NO_MIXING = "image cross-attention", "mlp"
_KINDS = {
    **dict.fromkeys(("full_attention", "attention", "global", "hybrid"), FULL),
    **dict.fromkeys(("sliding_attention", "local", "hybrid_sliding"), SLIDING),
    "chunked_attention": CHUNKED,
    "indexed_attention": SPARSE,
    "moe": NO_MIXING,
}
_LISTS = ("layer_types", "layers_block_type", "attention_layers", "block_types")
_CODES: dict[str, dict[str, str]] = {
    "hybrid_override_pattern": {"*": FULL, "M": "mamba", "-": NO_MIXING, "E": NO_MIXING},
    "hybrid_layer_pattern": {"0": FULL, "1": SLIDING},
    "attn_type_list": {"0": "linear_attention", "1": FULL},
    "sliding_window_pattern": {"G": FULL, "L": SLIDING},
}
_WINDOW = ("sliding_window", "sliding_window_size", "attention_window_size", "window_size")


def window_keys(settings: Settings) -> int | None:
    """How many keys a sliding layer spans."""
    keys = settings.count("local_attention", *_WINDOW)
    if keys and settings.type == "modernbert_decoder":
        keys //= 2
    if settings.type == "mimo_v2_flash" and (earlier := settings.count("sliding_window_size")):
        keys = earlier + 1
    return None if settings.switch("use_sliding_window") is False else keys


def layers(settings: Settings) -> Iterator[tuple[str, Settings]]:
    """Each layer's kind, which is the config's own word if it is unknown, and its settings."""
    listed = _listed_kinds(settings)
    depth = max(settings.depth(), 1 if settings.key("num_hidden_layers") else len(listed))
    for index in range(depth):
        kind = listed[index % len(listed)] if listed else _kind_by_rule(settings, index)
        own = _of_layer(settings, index)
        if kind == SLIDING and not window_keys(own):
            kind = FULL
        if own.get("no_op", "replace_with_linear"):
            kind = NO_MIXING
        elif index in settings.items("cross_attention_layers"):
            kind = CROSS
        elif kind == FULL and settings.get("index_topk"):
            kind = SPARSE
        elif kind == FULL and settings.type == "recurrent_gemma":
            kind = SLIDING
        yield kind, own.under(_of_kind(settings, kind))


def _listed_kinds(settings: Settings) -> list[str]:
    if words := settings.items(*_LISTS):
        return [_KINDS.get(str(word), str(word)) for word in words]
    for key, meanings in _CODES.items():
        if isinstance(codes := settings.get(key), list | str) and not str(codes).isdigit():
            return [meanings.get(str(code), f"{key} {code}") for code in codes]
    return []


def _kind_by_rule(settings: Settings, index: int) -> str:
    if other := _not_attention(settings, index):
        return other
    if settings.count("attention_chunk_size") and not window_keys(settings):
        rotated = settings.items("no_rope_layers")  # despite its name, 1 is a layer with RoPE
        interval = settings.count("no_rope_layer_interval") or 4
        chunked = rotated[index] if index < len(rotated) else (index + 1) % interval
        return CHUNKED if chunked else FULL
    if period := settings.count("_sliding_window_pattern", "sliding_window_pattern"):
        return SLIDING if (index + 1) % period else FULL
    if period := settings.count("global_attn_every_n_layers"):
        return SLIDING if index % period else FULL
    if first := settings.count("max_window_layers"):
        return SLIDING if index >= first else FULL
    return SLIDING


def _not_attention(settings: Settings, index: int) -> str | None:
    if chosen := settings.items("attn_layer_indices", "full_attn_idxs"):
        return None if index in chosen else "recurrent or convolution"
    if chosen := settings.part("linear_attn_config").items("full_attn_layers"):
        return None if index + 1 in chosen else "linear_attention"
    if period := settings.count("attn_layer_period"):
        return None if index % period == (settings.count("attn_layer_offset") or 0) else "mamba"
    if period := settings.count("full_attention_interval", "layer_group_size"):
        return "linear_attention" if (index + 1) % period else None
    return None


def _of_layer(settings: Settings, index: int) -> Settings:
    """Some models give sizes layer by layer, in lists or in tables."""
    own: dict[str, Any] = {}
    for key in (*HEADS, *KV_HEADS, *_WINDOW):
        if index < len(sizes := settings.items(f"{key}_per_layer", key)):
            own[key] = sizes[index] or 0
    tables = settings.part("per_layer_config")
    numbers = (key for key in tables.given if key.isdecimal() and int(key) == index)
    own |= tables.part(*numbers).given
    if index < len(blocks := settings.items("block_configs")) and isinstance(blocks[index], dict):
        block = Settings(blocks[index]).part("attention")
        own |= block.given
        if group := block.count("n_heads_in_group"):
            own[KV_HEADS[0]] = settings.need(*HEADS) // group
    return settings.under(own)


def _of_kind(settings: Settings, kind: str) -> dict[str, Any]:
    sizes = ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim")
    if kind == SLIDING:
        own = {key: settings.get(f"swa_{key}") for key in sizes}
        other = settings.part("attention_other_setting")
        own |= {key: value for key, value in other.given.items() if isinstance(value, int)}
        if settings.type == "mimo_v2_flash" and not own["num_key_value_heads"]:
            own["num_key_value_heads"] = 2 * settings.need(*KV_HEADS)
        return own | {"sinks": settings.get("add_swa_attention_sink_bias")}
    return {
        "head_dim": settings.get("global_head_dim"),
        "num_key_value_heads": settings.get("num_global_key_value_heads"),
        "sinks": settings.get("add_full_attention_sink_bias"),
    }
