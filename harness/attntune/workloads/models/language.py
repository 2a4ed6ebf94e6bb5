"""Models of sequences: decoders, encoders, and the two together."""

import math
from collections import Counter
from dataclasses import replace

from attntune.errors import InputError
from attntune.problem import Problem, Window
from attntune.workloads.models import habits, stack
from attntune.workloads.models.layer import Layer, Model, layers_text, shape
from attntune.workloads.models.settings import HEADS, KV_HEADS, Settings

SEQ2SEQ_HEADS = ("encoder_attention_heads", "decoder_attention_heads")
_CONTEXT = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "n_ctx")
_GENERATORS = ("CausalLM", "LMHeadModel", "ForConditionalGeneration", "ChatGLMModel")
_CLASSIFIERS = ("Classification", "RewardModel", "QuestionAnswering")
_DECODER_KEYS = (*KV_HEADS, "multi_query", "n_positions", "rope_theta", "rotary_pct", "alibi")
_DECODER_BATCHES = (1, 4)
_USUAL_SOURCE_TOKENS = 512
_OTHER_MIXING = "not the plain softmax attention that the kernels compute"


def read_stack(settings: Settings, model: Model) -> None:
    """A decoder or an encoder."""
    settings = settings.over(settings.part("attn_config").given)
    obstacle = habits.obstacle(settings)
    causal = not obstacle and _is_causal(settings, model)
    context = _context(settings)
    found: Counter[tuple[str, Problem | None]] = Counter()
    for kind, own in stack.layers(settings):
        if kind not in (stack.FULL, stack.SLIDING, stack.CHUNKED, stack.SPARSE):
            found[kind, None] += 1
            continue
        window = _window(own, causal, context) if kind == stack.SLIDING else None
        kind = stack.FULL if kind == stack.SLIDING and not window else kind
        found[kind, replace(_shape(own, causal), window=window)] += 1

    latent = settings.count("kv_lora_rank")
    generates = (causal and _generates(settings)) or _is_prefix_model(settings)
    for (kind, problem), count in found.items():
        if problem is None:
            if kind != stack.NO_MIXING:
                why = "the config gives no lengths" if kind == stack.CROSS else _OTHER_MIXING
                model.left_out.append(f"{layers_text(count, kind.replace('_', ' '))}: {why}.")
            continue
        chunk = settings.count("attention_chunk_size") if kind == stack.CHUNKED else None
        layer = Layer(kind, count, problem, longest=chunk or context)
        if causal or generates:
            layer = replace(layer, batches=_DECODER_BATCHES, decodes=generates and not latent)
        sparse = "an indexer picks the keys that each query sees" if kind == stack.SPARSE else None
        model.add(layer, obstacle or sparse)
        if chunk:
            model.notes.append(f"A chunked layer is causal attention within {chunk:,} tokens.")
    if latent and generates:
        width = latent + (settings.count("qk_rope_head_dim") or 0)
        model.left_out.append(
            f"Decode: it is latent attention (MLA), with head dims {width} and {latent}."
        )


def read_seq2seq(settings: Settings, model: Model) -> None:
    """An encoder and a decoder in one table of keys, as in BART, T5 and Whisper."""
    obstacle, context = habits.obstacle(settings), _context(settings)
    source = settings.count("max_source_positions")
    encoder_heads, heads = (settings.need(key, *HEADS) for key in SEQ2SEQ_HEADS)
    encoder = Layer(
        "encoder",
        settings.depth("encoder_layers"),
        shape(encoder_heads, settings.head_dim(encoder_heads)),
        tokens=(source,) if source else (),
        longest=context,
    )
    longest = settings.count("max_target_positions") or context
    own = Layer(
        "decoder",
        settings.depth("decoder_layers", "num_decoder_layers"),
        shape(heads, settings.head_dim(heads), causal=True),
        longest=longest,
        batches=_DECODER_BATCHES,
        decodes=True,
    )
    keys = source or min(context or _USUAL_SOURCE_TOKENS, _USUAL_SOURCE_TOKENS)
    cross = replace(own, name="cross", shape=replace(own.shape, causal=False), keys=keys)
    apart = "encoder_config" in settings.given or settings.type.endswith("_decoder")
    for layer in (own, cross) if apart else (encoder, own, cross):
        model.add(layer, obstacle)
    if not source:
        model.notes.append(f"Cross-attention is given a source of {keys} tokens.")


def _architectures(settings: Settings) -> str:
    return " ".join(map(str, settings.items("architectures")))


def _is_prefix_model(settings: Settings) -> bool:
    """It reads its prompt both ways, and then generates."""
    return "PaliGemma" in _architectures(settings)


def _is_causal(settings: Settings, model: Model) -> bool:
    if settings.get("use_bidirectional_attention") in (True, "all") or _is_prefix_model(settings):
        return False
    if (stated := settings.switch("is_causal", "causal")) is not None:
        return stated
    if settings.switch("is_decoder") or settings.type == "modernbert_decoder":
        return True
    names = _architectures(settings)
    encoder = "MaskedLM" in names or "bidirec" in f"{settings.type} {names.lower()}"
    if encoder or any(word in settings.type for word in habits.BIDIRECTIONAL):
        return False
    if any(word in names for word in _GENERATORS):
        return True
    if settings.key("type_vocab_size", "conv_stride", "num_mel_bins"):
        return False
    doubt = "does not say whether attention is causal"
    if (
        settings.key(*_DECODER_KEYS) or settings.type == "llama"
    ) and "encoder" not in settings.type:
        model.notes.append(
            f'The config {doubt}. It is taken to be; if not, add "is_causal": false.'
        )
        return True
    raise InputError(f'it {doubt}. Add "is_causal": true or false.')


def _generates(settings: Settings) -> bool:
    """Training switches use_cache off too, so it counts only where nothing else is said."""
    if names := _architectures(settings):
        scores = any(word in names for word in _CLASSIFIERS) or "clip" in settings.type
        return not scores
    return settings.switch("use_cache") is not False


def _context(settings: Settings) -> int | None:
    context = settings.count(*_CONTEXT, "model_max_length")
    rope = settings.part("rope_scaling", "rope_parameters")
    trained = rope.count("original_max_position_embeddings")
    if context and trained and rope.get("rope_type", "type") == "yarn":
        return max(context, int(trained * (rope.number("factor") or 1)))
    # RoBERTa and its kin keep two positions for padding.
    return context - 2 if context and context > 2 and (context - 2).bit_count() == 1 else context


def _window(settings: Settings, causal: bool, context: int | None) -> Window | None:
    keys = stack.window_keys(settings)
    if not keys or (context and keys > context):
        return None
    return (keys - 1, 0) if causal else (keys // 2, keys // 2)


def _shape(settings: Settings, causal: bool) -> Problem:
    heads = settings.need(*HEADS)
    kv_heads: int | None
    if settings.count("kv_lora_rank"):  # in prefill, every head gets its own keys and values
        parts = settings.need("qk_nope_head_dim"), settings.count("qk_rope_head_dim") or 0
        head_dim, kv_heads = sum(parts), heads
        settings.asked.update(("head_dim", "qk_head_dim"))  # restatements of the two parts
    else:
        head_dim, kv_heads = settings.head_dim(heads), _kv_heads(settings)
    scale = _scale(settings, head_dim)
    alibi = settings.switch("alibi", "use_alibi") or _implies_alibi(settings)
    return shape(
        heads,
        head_dim,
        kv_heads,
        head_dim_v=settings.count("v_head_dim"),
        causal=causal,
        scale=None if scale is None or math.isclose(scale, head_dim**-0.5) else scale,
        softcap=settings.number("attn_logit_softcapping", "max_attn_value"),
        alibi=alibi,
        sinks=bool(settings.switch("sinks")) or settings.type in habits.SINKS,
    )


def _implies_alibi(settings: Settings) -> bool:
    large_baichuan = settings.type == "baichuan" and settings.count("hidden_size") == 5120
    return large_baichuan or settings.get("position_embedding_type") == "alibi"


def _kv_heads(settings: Settings) -> int | None:
    if settings.switch("multi_query_attention"):
        return settings.count("multi_query_group_num") or 1
    single = settings.switch("multi_query") and not settings.switch("new_decoder_architecture")
    if single or settings.get("attn_type") == "multiquery_attention":
        return 1
    return settings.count(*KV_HEADS)


def _scale(settings: Settings, head_dim: int) -> float | None:
    if settings.type in habits.UNSCALED or settings.switch("scale_attn_weights") is False:
        return 1.0
    if divisor := settings.count("query_pre_attn_scalar"):
        return float(divisor**-0.5)
    if settings.type == "zamba2":
        return float((head_dim / 2) ** -0.5)
    rope = settings.part("rope_scaling", "rope_parameters")
    strength, factor = rope.number("mscale_all_dim"), rope.number("factor") or 1
    if settings.count("kv_lora_rank") and strength and factor > 1:  # YaRN's temperature
        return float(head_dim**-0.5 * (1 + 0.1 * strength * math.log(factor)) ** 2)
    return settings.number("attention_multiplier", "attn_output_multiplier", "softmax_scale")
