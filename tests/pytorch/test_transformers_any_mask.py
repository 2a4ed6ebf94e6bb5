"""Layers that need the kernels' `mask` or `bias`. Only few queries may go to Transformers' own."""

import gc
import weakref

import pytest

from tests.support.pytorch import DEVICE, torch, torch_device
from tests.support.transformers import (
    TOKENS,
    assert_generates_alike,
    assert_trains_alike,
    assert_within_noise,
    batch,
    fallbacks,
    gemma_3,
    models,
)

pytestmark = pytest.mark.usefixtures(torch_device.__name__, fallbacks.__name__)


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss"])
def test_padding_in_the_middle_of_a_causal_row(kind):
    three, (ids, mask) = models(kind), batch("holes")
    assert_trains_alike(three, input_ids=ids, attention_mask=mask)
    assert_generates_alike(three, ids, mask)


@pytest.mark.parametrize("kind", ["mistral", "gemma2"])
def test_a_padded_causal_batch_still_compiles_to_one_graph(kind):
    three, (ids, mask) = models(kind, num_hidden_layers=1), batch("right")
    compiled = torch.compile(three[0].train(), fullgraph=True, backend="eager")
    assert_trains_alike(three, compiled, input_ids=ids, attention_mask=mask, use_cache=False)


def test_a_layer_that_is_compiled_alone_gets_the_masks_values():
    three, (ids, mask) = models("llama"), batch("holes")
    for layer in three[0].model.layers:
        layer.compile(fullgraph=True, backend="eager")
    assert_trains_alike(three, input_ids=ids, attention_mask=mask, use_cache=False)


@pytest.mark.parametrize("additive", [False, True])
def test_a_callers_own_mask(additive):
    ids, _ = batch("none")
    mask = torch.rand(3, 1, TOKENS, TOKENS, device=DEVICE) < 0.5
    mask = torch.where(mask, 0.0, torch.finfo(torch.float32).min) if additive else mask
    assert_trains_alike(models("llama"), input_ids=ids, attention_mask=mask)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("tokens", [TOKENS, 1])
def test_keys_that_a_hook_hides_through_a_view_of_the_mask(tokens, mode):
    def hide(_layer, _arguments, options):
        options["attention_mask"][..., 8:20].fill_(False)

    def logits(model):
        cache = None if tokens > 1 else model(ids[:, :-1], mask[:, :-1]).past_key_values
        model.model.layers[1].register_forward_pre_hook(hide, with_kwargs=True)
        return model(ids[:, -tokens:], mask, past_key_values=cache).logits

    three, (ids, mask) = models("llama"), batch("left")
    with mode(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        assert_within_noise(*map(logits, three))


def test_a_mask_is_packed_once_for_all_layers_and_freed_with_its_pass(monkeypatch):
    from attntune.integrations.transformers import plans

    packed, pack = [], plans.packed_mask

    def packing(keep):
        tensors = pack(keep)
        packed.append(weakref.ref(tensors["mask_bits"]))
        return tensors

    monkeypatch.setattr(plans, "packed_mask", packing)
    gc.disable()
    try:
        with torch.no_grad():
            models("llama")[0](*batch("holes"))
        assert [bits() for bits in packed] == [None]
    finally:
        gc.enable()


@pytest.mark.parametrize("compiled", [False, True])
def test_t5s_position_bias(compiled, fallbacks):
    sizes = {"d_kv": 64, "d_ff": 64, "dropout_rate": 0, "initializer_factor": 0.7}
    sizes["feed_forward_proj"] = "gated-gelu"  # rounding would flip a ReLU's gradient by chance
    layers = {"num_hidden_layers": 2 - compiled, "num_decoder_layers": 2 - compiled}
    three = models("t5", "AutoModelForSeq2SeqLM", **sizes, **layers, decoder_start_token_id=1)
    (ids, mask), (targets, _) = batch("right"), batch("none", 19)
    run = torch.compile(three[0].train(), fullgraph=True, backend="aot_eager") if compiled else None
    inputs = {"attention_mask": mask, "decoder_input_ids": targets, "use_cache": False}
    assert_trains_alike(three, run, input_ids=ids, **inputs)
    tables = [
        model.encoder.block[0].layer[0].SelfAttention.relative_attention_bias for model in three
    ]
    assert_within_noise(*(table.weight.grad for table in tables))
    assert not fallbacks
    if not compiled:
        assert_generates_alike(three, ids, mask)
        assert "few queries" in fallbacks.pop()


@pytest.mark.parametrize(
    ("kind", "kv_heads", "padding", "is_left"),
    [
        ("llama", 2, "holes", True),
        ("llama", 4, "left", True),
        ("llama", 2, "left", False),
        ("gemma2", 2, "holes", False),
    ],
)
def test_few_queries_go_to_sdpa_where_they_would_be_slower(
    kind, kv_heads, padding, is_left, fallbacks
):
    def last_logits(model):
        cache = model(ids[:, :-2], mask[:, :-2]).past_key_values
        assert not fallbacks
        return model(ids[:, -2:], mask, past_key_values=cache).logits

    (ours, *others), (ids, mask) = models(kind, num_key_value_heads=kv_heads), batch(padding)
    with torch.no_grad():
        wanted = [last_logits(model) for model in others]
        assert_within_noise(last_logits(ours), *wanted)
    assert ["few queries" in message for message in fallbacks] == [True] * is_left
    fallbacks.clear()


@pytest.mark.parametrize("compiled", [False, True])
def test_the_tokens_of_an_image_see_ahead(compiled):
    three, (ids, _) = gemma_3(), batch("none")
    types = torch.zeros_like(ids)
    types[1, 5:20] = 1
    run = torch.compile(three[0].train(), backend="eager") if compiled else None
    assert_trains_alike(three, run, input_ids=ids, token_type_ids=types, use_cache=False)


def test_documents_stay_apart_in_a_padded_row():
    (ours, *others), (ids, mask) = models("llama"), (x[:1] for x in batch("right"))
    end = int(mask.sum())
    alone = [torch.cat([m(ids[:, :9]).logits, m(ids[:, 9:end]).logits], 1) for m in others]
    offsets = torch.tensor([0, 9, end], dtype=torch.int32, device=DEVICE)
    packed = ours(ids, mask, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    assert_within_noise(packed.logits[:, :end], *alone)
