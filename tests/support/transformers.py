"""Small random models of Transformers, and comparisons with their own attention."""

import copy

import pytest

import attntune
from tests.support.pytorch import DEVICE, torch

transformers = pytest.importorskip("transformers", reason="needs Transformers")

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
SIZES |= {"initializer_range": 0.1}  # so that attention is far from uniform
GROUPED = {"num_key_value_heads": 2, "head_dim": 64}
EXPERTS = {"num_local_experts": 1, "num_experts_per_tok": 1, "experts_implementation": "eager"}
MODELS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 12},
    "gemma2": GROUPED | {"sliding_window": 12, "attn_logit_softcapping": 0.5},
    "gpt_oss": GROUPED | EXPERTS | {"sliding_window": 12},
    "llama4_text": GROUPED | EXPERTS | {"attention_chunk_size": 10, "intermediate_size_mlp": 64},
    "bert": {"attention_probs_dropout_prob": 0, "hidden_dropout_prob": 0},
    "modernbert": {"local_attention": 8, "cls_token_id": 1, "sep_token_id": 2},
}
DECODERS = list(MODELS)[:5]
NOT_FOR_SDPA = ("gemma2", "gpt_oss")  # it has no softcap and no sinks
TOKENS = 28


@pytest.fixture
def fallbacks(monkeypatch):
    """The log's messages about layers left to Transformers. A test pops those that it expects."""
    from attntune.integrations.transformers import fallback

    attntune.register_transformers()
    messages = set()
    monkeypatch.setattr(fallback._logger, "warning_once", messages.add)
    yield messages
    assert not messages


def models(kind, auto=None, **changes):
    """Ours and the plain one in bf16, and the plain one in float32 with the same weights."""
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS.get(kind, {}) | changes)
    usual = "AutoModelForCausalLM" if kind in DECODERS else "AutoModelForMaskedLM"
    build = getattr(transformers, auto or usual).from_config
    ours = build(copy.deepcopy(config), attn_implementation="attntune", dtype=torch.bfloat16)
    plain = "eager" if kind in NOT_FOR_SDPA else None
    others = [
        build(copy.deepcopy(config), attn_implementation=plain, dtype=dtype)
        for dtype in (torch.bfloat16, torch.float32)
    ]
    for name, parameter in ours.named_parameters():
        if name.endswith("sinks"):
            torch.nn.init.normal_(parameter, 2.0)
    for other in others:
        other.load_state_dict(ours.state_dict())
    return [model.to(DEVICE) for model in (ours, *others)]


def batch(padding, tokens=TOKENS):
    ids = torch.randint(3, 96, (3, tokens), device=DEVICE)
    mask = torch.ones_like(ids)
    if padding in ("left", "holes"):
        mask[0, :5] = mask[2, : tokens - 2] = 0
    if padding == "right":
        mask[0, -5:] = mask[2, 2:] = 0
    if padding == "both":
        mask[0, :5] = mask[0, -3:] = mask[1, 9:] = mask[2, :7] = 0
    if padding == "holes":
        mask[1, 4:9] = mask[0, 13] = 0
    return ids * mask, mask


def assert_within_noise(ours, plain, exact):
    def distance(x):
        return (x.float() - exact).norm().item()

    assert distance(plain) < 0.1 * exact.norm().item()
    assert distance(ours) <= 2 * distance(plain)


def trained(model, weights, run=None, **inputs):
    """The logits and all gradients, at the positions that have `weights`."""
    logits = (model.train() if run is None else run)(**inputs).logits.float() * (weights != 0)
    (logits * weights).sum().backward()
    gradients = [p.grad.flatten().float() for p in model.parameters() if p.grad is not None]
    return logits.detach(), torch.cat(gradients)


def assert_trains_alike(three, run=None, **inputs):
    """At every position, but for the padding where the plain model is no reference for it.

    A query without keys gets 0 from SDPA, and from eager attention the mean of the values.
    """
    shape = inputs.get("decoder_input_ids", inputs["input_ids"]).shape
    weights = torch.randn(*shape, 96, device=DEVICE)
    if three[0].config.model_type in NOT_FOR_SDPA and "attention_mask" in inputs:
        weights *= inputs["attention_mask"][..., None]
    # On a GPU, SDPA's other kernels differ among themselves for a query without keys. Our model's
    # layers may fall back to SDPA too.
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        results = [trained(three[0], weights, run, **inputs)]
        results += [trained(model, weights, **inputs) for model in three[1:]]
    for each in zip(*results, strict=True):
        assert_within_noise(*each)


def generated(model, ids, mask, follow=None, **options):
    """Greedy, unless it has tokens to follow. A near tie may go either way."""

    def following(so_far, scores):
        return scores.scatter(1, follow[:, so_far.shape[1], None], torch.inf)

    result = model.eval().generate(
        ids,
        attention_mask=mask,
        max_new_tokens=8,
        do_sample=False,
        logits_processor=None if follow is None else [following],
        output_logits=True,
        return_dict_in_generate=True,
        **{"disable_compile": True} | options,
    )
    return result.sequences, torch.stack(result.logits)


def assert_generates_alike(three, ids, mask, **options):
    tokens, logits = generated(three[0], ids, mask, **options)
    assert_within_noise(logits, *(generated(model, ids, mask, tokens)[1] for model in three[1:]))


def packed_positions():
    rows = ([10, 18], [28], [1, 20, 7])
    return torch.stack([torch.cat([torch.arange(n) for n in row]) for row in rows]).to(DEVICE)


def gemma_3():
    layers = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
    vision = SIZES | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
    parts = {"text_config": SIZES | GROUPED | layers, "vision_config": vision}
    return models("gemma3", "AutoModelForImageTextToText", **parts, mm_tokens_per_image=4)
