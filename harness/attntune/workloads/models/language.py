"""Models of sequences: decoders, encoders, and the two together."""

import math
from collections import Counter
from dataclasses import replace

from attntune.errors import InputError
from attntune.problem import Problem, Window, has_latent_dims
from attntune.workloads.models import layer_types, model_defaults
from attntune.workloads.models.config import HEADS, KV_HEADS, ModelConfig
from attntune.workloads.models.layer import Layer, Model, layers_text, shape

SEQ2SEQ_HEADS = ("encoder_attention_heads", "decoder_attention_heads")
_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_GENERATORS = ("CausalLM", "LMHeadModel", "ForConditionalGeneration", "ChatGLMModel")
_CLASSIFIERS = ("Classification", "RewardModel", "QuestionAnswering")
_DECODER_KEYS = (*KV_HEADS, "multi_query", "n_positions", "rope_theta", "rotary_pct", "alibi")
_DECODER_BATCHES = (1, 4)
_USUAL_SOURCE_TOKENS = 512
_INDEXED = "an indexer picks the keys that each query sees"
_OTHER_MIXING = "not the plain softmax attention that the kernels compute"


def read_decoder_or_encoder(config: ModelConfig, model: Model) -> None:
    """A decoder or an encoder."""
    config = config.with_defaults(config.part("attn_config").given)
    unsupported = model_defaults.why_unsupported(config)
    causal = not unsupported and _is_causal(config, model)
    context = _context(config)
    found: Counter[tuple[str, Problem | None]] = Counter()
    for kind, own in layer_types.layers(config):
        if kind not in (
            layer_types.FULL,
            layer_types.SLIDING,
            layer_types.CHUNKED,
            layer_types.SPARSE,
        ):
            found[kind, None] += 1
            continue
        window = _window(own, causal, context) if kind == layer_types.SLIDING else None
        kind = layer_types.FULL if kind == layer_types.SLIDING and not window else kind
        found[kind, replace(_shape(own, causal), window=window)] += 1

    latent = config.count("kv_lora_rank")
    generates = (causal and _generates(config)) or _is_prefix_model(config)
    for (kind, problem), count in found.items():
        if problem is None:
            if kind != layer_types.NO_MIXING:
                why = "the config gives no lengths" if kind == layer_types.CROSS else _OTHER_MIXING
                model.left_out.append(f"{layers_text(count, kind.replace('_', ' '))}: {why}.")
            continue
        chunk = config.count("attention_chunk_size") if kind == layer_types.CHUNKED else None
        layer = Layer(kind, count, problem, longest=chunk or context)
        if causal or generates:
            layer = replace(layer, batches=_DECODER_BATCHES, decodes=generates and not latent)
        is_sparse = kind == layer_types.SPARSE
        chosen = config.count("index_topk") if is_sparse else None
        if latent and generates and not unsupported and (chosen or not is_sparse):
            _add_latent(config, model, replace(layer, chosen_keys=chosen))
        else:
            model.add(layer, unsupported or (_INDEXED if is_sparse else None))
        if chunk:
            model.notes.append(f"A chunked layer is causal attention within {chunk:,} tokens.")


def _add_latent(config: ModelConfig, model: Model, layer: Layer) -> None:
    """In a decode, all heads share one cache, whose first columns are also the values."""
    rank, prompts = config.required("kv_lora_rank"), layer.shape
    width = rank + (config.count("qk_rope_head_dim") or 0)
    decodes = replace(
        prompts,
        kv_heads=1,
        head_dim=width,
        head_dim_v=rank,
        scale=prompts.softmax_scale,
        cached=True,
        latent=has_latent_dims(width, rank),
    )
    model.add(replace(layer, only="prompts", longest=layer.chosen_keys or layer.longest))
    model.add(replace(layer, name="latent", shape=decodes, decodes=True, only="decodes"))
    if keys := layer.chosen_keys:
        model.left_out.append(f"Prompts past {keys:,} tokens: {_INDEXED}.")
        model.notes.append(
            f"A sparse decode is written as a latent one over up to {keys:,} pages of one token. "
            "The indexer, which picks them, is not included."
        )


def read_seq2seq(config: ModelConfig, model: Model) -> None:
    """An encoder and a decoder in one table of keys, as in BART, T5 and Whisper."""
    unsupported, context = model_defaults.why_unsupported(config), _context(config)
    source = config.count("max_source_positions")
    encoder_heads, heads = (config.required(key, *HEADS) for key in SEQ2SEQ_HEADS)
    encoder = Layer(
        "encoder",
        config.depth("encoder_layers"),
        shape(encoder_heads, config.head_dim(encoder_heads)),
        tokens=(source,) if source else (),
        longest=context,
    )
    longest = config.count("max_target_positions") or context
    own = Layer(
        "decoder",
        config.depth("decoder_layers", "num_decoder_layers"),
        shape(heads, config.head_dim(heads), causal=True),
        longest=longest,
        batches=_DECODER_BATCHES,
        decodes=True,
    )
    keys = source or min(context or _USUAL_SOURCE_TOKENS, _USUAL_SOURCE_TOKENS)
    cross = replace(own, name="cross", shape=replace(own.shape, causal=False), keys=keys)
    apart = "encoder_config" in config.given or config.type.endswith("_decoder")
    for layer in (own, cross) if apart else (encoder, own, cross):
        model.add(layer, unsupported)
    if not source:
        model.notes.append(f"Cross-attention is given a source of {keys} tokens.")


def _architectures(config: ModelConfig) -> str:
    return " ".join(map(str, config.items("architectures")))


def _is_prefix_model(config: ModelConfig) -> bool:
    """Whether the model attends to its prompt in both directions, and then generates."""
    return "PaliGemma" in _architectures(config)


def _is_causal(config: ModelConfig, model: Model) -> bool:
    if config.get("use_bidirectional_attention") in (True, "all") or _is_prefix_model(config):
        return False
    if (stated := config.switch("is_causal", "causal")) is not None:
        return stated
    if config.switch("is_decoder") or config.type == "modernbert_decoder":
        return True
    names = _architectures(config)
    encoder = "MaskedLM" in names or "bidirec" in f"{config.type} {names.lower()}"
    if encoder or any(word in config.type for word in model_defaults.BIDIRECTIONAL):
        return False
    if any(word in names for word in _GENERATORS):
        return True
    if config.key("type_vocab_size", "conv_stride", "num_mel_bins"):
        return False
    doubt = "does not say whether attention is causal"
    if (config.key(*_DECODER_KEYS) or config.type == "llama") and "encoder" not in config.type:
        model.notes.append(
            f'The config {doubt}. It is taken to be; if not, add "is_causal": false.'
        )
        return True
    raise InputError(f'it {doubt}. Add "is_causal": true or false.')


def _generates(config: ModelConfig) -> bool:
    """Whether the model decodes. use_cache is the last resort, since training turns it off."""
    if names := _architectures(config):
        scores = any(word in names for word in _CLASSIFIERS) or "clip" in config.type
        return not scores
    return config.switch("use_cache") is not False


def _context(config: ModelConfig) -> int | None:
    context = config.count(*_CONTEXT, "model_max_length")
    rope = config.part("rope_scaling", "rope_parameters")
    trained = rope.count("original_max_position_embeddings")
    if context and trained and rope.get("rope_type", "type") == "yarn":
        return max(context, int(trained * (rope.number("factor") or 1)))
    # RoBERTa and its kin keep two positions for padding.
    return context - 2 if context and context > 2 and (context - 2).bit_count() == 1 else context


def _window(config: ModelConfig, causal: bool, context: int | None) -> Window | None:
    keys = layer_types.window_keys(config)
    if not keys or (context and keys > context):
        return None
    return (keys - 1, 0) if causal else (keys // 2, keys // 2)


def _shape(config: ModelConfig, causal: bool) -> Problem:
    heads = config.required(*HEADS)
    kv_heads: int | None
    if config.count("kv_lora_rank"):  # in prefill, every head gets its own keys and values
        parts = config.required("qk_nope_head_dim"), config.count("qk_rope_head_dim") or 0
        head_dim, kv_heads = sum(parts), heads
        config.keys_read.update(("head_dim", "qk_head_dim"))  # restatements of the two parts
    else:
        head_dim, kv_heads = config.head_dim(heads), _kv_heads(config)
    scale = _scale(config, head_dim)
    alibi = config.switch("alibi", "use_alibi") or _implies_alibi(config)
    return shape(
        heads,
        head_dim,
        kv_heads,
        head_dim_v=config.count("v_head_dim"),
        causal=causal,
        scale=None if scale is None or math.isclose(scale, head_dim**-0.5) else scale,
        softcap=config.number("attn_logit_softcapping", "max_attn_value"),
        alibi=alibi,
        sinks=bool(config.switch("sinks")) or config.type in model_defaults.SINKS,
    )


def _implies_alibi(config: ModelConfig) -> bool:
    large_baichuan = config.type == "baichuan" and config.count("hidden_size") == 5120
    return large_baichuan or config.get("position_embedding_type") == "alibi"


def _kv_heads(config: ModelConfig) -> int | None:
    if config.switch("multi_query_attention"):
        return config.count("multi_query_group_num") or 1
    single = config.switch("multi_query") and not config.switch("new_decoder_architecture")
    if single or config.get("attn_type") == "multiquery_attention":
        return 1
    return config.count(*KV_HEADS)


def _scale(config: ModelConfig, head_dim: int) -> float | None:
    if config.type in model_defaults.UNSCALED or config.switch("scale_attn_weights") is False:
        return 1.0
    if divisor := config.count("query_pre_attn_scalar"):
        return float(divisor**-0.5)
    if config.type == "zamba2":
        return float((head_dim / 2) ** -0.5)
    rope = config.part("rope_scaling", "rope_parameters")
    strength, factor = rope.number("mscale_all_dim"), rope.number("factor") or 1
    if config.count("kv_lora_rank") and strength and factor > 1:  # YaRN's temperature
        return float(head_dim**-0.5 * (1 + 0.1 * strength * math.log(factor)) ** 2)
    return config.number("attention_multiplier", "attn_output_multiplier", "softmax_scale")
