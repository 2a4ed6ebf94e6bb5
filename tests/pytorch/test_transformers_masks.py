"""Plans beside SDPA's own masks, and a sample of the sweep over Transformers' architectures."""

import random

import pytest

from tests.support.pytorch import DEVICE, torch, torch_device
from tests.support.transformers import fallbacks, transformers

pytestmark = pytest.mark.usefixtures(torch_device.__name__, fallbacks.__name__)

MAKERS = (
    "create_causal_mask",
    "create_sliding_window_causal_mask",
    "create_chunked_causal_mask",
    "create_bidirectional_mask",
    "create_bidirectional_sliding_window_mask",
)


def make_mask(maker, attention, q_len, padding, past=0, static=False, chunk=5, **options):
    config = transformers.LlamaConfig(num_hidden_layers=1, attn_implementation=attention)
    cache = transformers.StaticCache(config, 20) if static else transformers.DynamicCache()
    cache.update(*torch.zeros(2, 3, 1, past, 8), 0)
    config.sliding_window, config.attention_chunk_size = 3, chunk
    make = getattr(transformers.masking_utils, maker)
    cache = [cache if past or static else None] if "causal" in maker else []
    return make(config, torch.zeros(3, q_len, 0), padding, *cache, **options)


def random_case(rng):
    maker, q_len = rng.choice(MAKERS), rng.choice([1, 2, 7, 12])
    past = rng.choice([0, 0, 6]) if "causal" in maker else 0
    case = {"maker": maker, "q_len": q_len, "past": past, "padding": None}
    case["chunk"] = rng.choice([3, 5])  # the first is the window's size too
    case["static"] = "causal" in maker and rng.random() < 0.25
    if sides := rng.choice(["", "", "l", "l", "r", "r", "lr", "lrm"]):
        length = past + q_len
        case["padding"] = padding = torch.ones(3, length, dtype=torch.bool)
        for row in padding:
            row[: rng.randint(0, length) * ("l" in sides)] = False
            row[length - rng.randint(0, length) * ("r" in sides) :] = False
            row[rng.randrange(length)] &= "m" not in sides
    elif not past and rng.random() < 0.5:
        steps = torch.tensor([[rng.random() < 0.2 for _ in range(q_len)] for _ in range(3)])
        columns = torch.arange(q_len)
        case["position_ids"] = columns - (columns * steps).cummax(1).values
    return case


def test_a_plan_computes_what_sdpa_does_with_the_same_mask(monkeypatch):
    """Plain PyTorch stands in for the kernels, so that there can be many cases."""
    from attntune.integrations.transformers import layer as layers
    from benchmarks.architectures import instrumented

    monkeypatch.setattr(layers, "MAX_DECODE_TOKENS", 0)  # so that none goes to SDPA
    rng, layer = random.Random(0), transformers.AttentionInterface()
    cases = 600
    with instrumented("cpu", stand_in=True) as (calls, _):
        for _ in range(cases):
            case = random_case(rng)
            monkeypatch.setattr(layers, "MAX_HEAD_DIM", rng.choice([0, 8]))  # wide heads, or not
            masks = {name: make_mask(attention=name, **case) for name in ("attntune", "sdpa")}
            assert (masks["attntune"] is None) == (masks["sdpa"] is None), case
            q = torch.randn(3, 2, case["q_len"], 8)
            k, v = torch.randn(2, 3, 2, 20 if case["static"] else case["past"] + case["q_len"], 8)
            extras = {"is_causal": "causal" in case["maker"]}
            if rng.random() < 0.25:
                extras["position_bias"] = torch.randn(1, 2, q.shape[2], k.shape[2])
            found, wanted = (
                layer[name](None, q, k, v, mask, **extras)[0] for name, mask in masks.items()
            )
            if "position_bias" in extras and masks["sdpa"] is not None:
                sees_any = masks["sdpa"].flatten(1).any(1)  # or the row is all padding
                found, wanted = found[sees_any], wanted[sees_any]
            assert torch.allclose(found, wanted, atol=1e-5), case
            assert masks["sdpa"] is None or torch.equal(*masks.values()), case
    assert len(calls) == cases


@pytest.mark.parametrize("maker", MAKERS)
def test_the_mask_of_a_long_padded_batch_is_never_built(maker):
    from attntune.integrations.transformers.plans import Ragged

    padding = torch.ones(3, 20_000, dtype=torch.bool)
    padding[0, :9] = False
    mask = make_mask(maker, "attntune", 20_000, padding).to("cpu").detach().contiguous()
    assert mask.shape == (3, 1, 20_000, 20_000)
    assert isinstance(mask.attntune_plan.plan, Ragged)
    assert mask._built is None


def test_nor_is_that_of_a_band_with_holes():
    padding = torch.ones(3, 20_000, dtype=torch.bool)
    padding[0, 5:9] = False
    mask = make_mask("create_sliding_window_causal_mask", "attntune", 20_000, padding)
    assert mask.attntune_plan.plan.keep.shape == (3, 1, 1, 20_000)


@pytest.mark.parametrize(
    ("maker", "dim", "masks_keys"),
    [
        ("create_causal_mask", 128, True),
        ("create_sliding_window_causal_mask", 256, True),
        ("create_causal_mask", 512, False),
        ("create_chunked_causal_mask", 128, False),
    ],
)
def test_padding_on_the_right_takes_a_mask_of_the_keys_if_that_serves(maker, dim, masks_keys):
    from attntune.integrations.transformers.layer import _plan_of

    length = 131_072
    padding = torch.ones(3, length, dtype=torch.bool)
    padding[0, -9:] = False
    mask = make_mask(maker, "attntune", length, padding, chunk=8192)
    q = torch.empty(3, 1, length, dim, device="meta")
    plan, _ = _plan_of(mask, None, q, q, q, {}, False, False)
    assert plan.keep.shape == (3, 1, 1, length) if masks_keys else plan.reverse


def test_a_mask_that_a_model_changes_has_no_plan():
    padding = torch.ones(3, 7, dtype=torch.bool)
    mask = make_mask("create_sliding_window_causal_mask", "attntune", 7, padding)
    for changed in (mask[..., :7], ~mask, mask.to(torch.float32), torch.cat([mask, mask], -1)):
        assert not hasattr(changed, "attntune_plan")
    assert mask.attntune_plan is not None
    mask[..., 0] = True
    assert mask.attntune_plan is None
    assert mask[..., 0].all()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("q_len", [1, 7])
def test_a_mask_that_is_only_read_keeps_its_plan(q_len, mode):
    from attntune.integrations.transformers.lazy_mask import drop_plan_if_edited

    with mode():
        padding = (torch.arange(6 + q_len) > 1).expand(3, -1)
        mask = make_mask("create_causal_mask", "attntune", q_len, padding, past=6)
        assert not mask[..., :2].any()
        drop_plan_if_edited(mask)
    assert mask.attntune_plan is not None


def test_a_compiled_checkpoint_can_build_the_mask():
    from attntune.integrations.transformers.lazy_mask import built

    def layer(x, mask):
        return torch.utils.checkpoint.checkpoint(lambda x: x * built(mask), x, use_reentrant=False)

    padding = (torch.arange(7) > 1).repeat(3, 1)
    ours, sdpas = (make_mask("create_causal_mask", x, 7, padding) for x in ("attntune", "sdpa"))
    x = torch.randn(7, requires_grad=True)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x, ours), x * sdpas)


def test_a_mask_keeps_the_padding_that_it_was_made_with():
    padding = (torch.arange(7) > 1).repeat(3, 1)
    ours, sdpas = (make_mask("create_causal_mask", x, 7, padding) for x in ("attntune", "sdpa"))
    padding.fill_(True)
    assert torch.equal(ours, sdpas)


@pytest.mark.parametrize(
    ("kind", "outcome"),
    [
        *((kind, "kernels") for kind in ("gpt2", "qwen3_moe", "deepseek_v3", "whisper", "vit")),
        (
            "pegasus_x",
            "kernels but for few queries",
        ),  # its decoder's layers are not marked as causal
        ("t5", "kernels but for few queries"),
        ("bloom", "Transformers"),
        ("mamba", "no attention"),
    ],
)
def test_a_sample_of_the_architectures(kind, outcome):
    from benchmarks.architectures import compare

    result = compare(kind, DEVICE)
    assert result.outcome == outcome, result


@pytest.mark.parametrize("kind", ["falcon", "gptj"])
def test_architectures_that_joined_the_attention_interface_after_5_17(kind):
    from benchmarks.architectures import compare

    result = compare(kind, DEVICE)
    assert result.outcome in ("kernels", "Transformers"), result


def test_the_sweep_would_find_a_wrong_mask(monkeypatch):
    from attntune.integrations.transformers import masks, plans
    from benchmarks.architectures import compare

    monkeypatch.setattr(masks, "ragged_plan", lambda *a: plans.Dense(True, None, a[2].shape[1]))
    assert compare("gpt2", DEVICE).outcome == "DIFFERS"
