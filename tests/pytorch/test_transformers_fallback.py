"""What the kernels cannot compute goes to Transformers' own attention, and the log says so."""

import logging

import pytest

import attntune
from attntune.backends.registry import FAMILIES
from tests.support.pytorch import DEVICE, torch, torch_device
from tests.support.transformers import (
    TOKENS,
    assert_trains_alike,
    batch,
    fallbacks,
    models,
    transformers,
)

pytestmark = pytest.mark.usefixtures(torch_device.__name__, fallbacks.__name__)


def assert_logged(messages, words):
    assert messages and all(words in message for message in messages), messages
    messages.clear()


@pytest.mark.parametrize("kind", ["mistral", "gemma2", "gpt_oss"])
def test_a_mask_that_no_family_takes(kind, fallbacks, monkeypatch):
    """The last two need their eager attention, as SDPA would drop the softcap and the sinks."""
    for family in FAMILIES.values():
        monkeypatch.setattr(family, "features", set(family.features) - {"mask"})
    three, (ids, mask) = models(kind), batch("holes")
    assert_trains_alike(three, input_ids=ids, attention_mask=mask)
    assert_logged(fallbacks, "a mask")


@pytest.mark.parametrize("kind", ["llama", "bert"])
def test_documents_stay_apart_in_a_float32_model(kind, fallbacks):
    _, _, model = models(kind)
    ids = batch("none")[0][:1]
    alone = torch.cat([model(ids[:, :9]).logits, model(ids[:, 9:]).logits], 1)
    model.set_attn_implementation("attntune")
    offsets = torch.tensor([0, 9, TOKENS], dtype=torch.int32, device=DEVICE)
    positions = torch.cat([torch.arange(9), torch.arange(TOKENS - 9)])[None].to(DEVICE)
    packed = model(ids, position_ids=positions, cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
    torch.testing.assert_close(packed.logits, alone, rtol=1e-3, atol=1e-3)
    assert_logged(fallbacks, "torch.float32")


TRANSFORMS = {
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).float().square().mean())(x),
    "vmap": lambda f, x: torch.vmap(f)(torch.stack([x, -x])),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (x,))[1],
}


@pytest.mark.parametrize(("padding", "tokens"), [("none", 1), ("none", TOKENS), ("left", TOKENS)])
@pytest.mark.parametrize("transform", TRANSFORMS)
def test_a_model_under_a_transform_of_torch_func(transform, padding, tokens, fallbacks):
    def transformed(model):
        def logits(x):
            return model(inputs_embeds=x, attention_mask=mask[:, -tokens:], use_cache=False).logits

        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return TRANSFORMS[transform](logits, model.get_input_embeddings()(ids[:, -tokens:]))

    (ours, plain, _), (ids, mask) = models("mistral"), batch(padding)
    torch.testing.assert_close(transformed(ours), transformed(plain))
    assert_logged(fallbacks, "under a transform")


@pytest.mark.parametrize(
    ("kind", "auto", "words"),
    [
        ("bloom", "AutoModelForCausalLM", "without Transformers' attention interface"),
        ("deberta-v2", "AutoModelForMaskedLM", "without Transformers' attention interface"),
        ("git", "AutoModelForCausalLM", "knows only Transformers' own"),
    ],
)
def test_a_model_that_the_kernels_cannot_serve(kind, auto, words, fallbacks):
    vision = {"vision_config": {"num_hidden_layers": 1, "hidden_size": 24}} if kind == "git" else {}
    ours, plain, _ = models(kind, auto, **vision)
    ids, mask = batch("right")
    found, wanted = (model.eval()(ids, attention_mask=mask).logits for model in (ours, plain))
    torch.testing.assert_close(found, wanted)
    assert_logged(fallbacks, words)


def test_the_log_has_each_message_once(monkeypatch, caplog):
    from attntune.integrations.transformers import fallback

    monkeypatch.delattr(fallback._logger, "warning_once")  # the fixture's
    monkeypatch.setattr(fallback._logger, "handlers", [caplog.handler])
    monkeypatch.setattr(fallback._logger, "propagate", False)
    logging.Logger.warning_once.cache_clear()
    attntune.register_transformers()
    config = models("llama")[0].config
    model = transformers.AutoModel.from_config(config, dtype=torch.float32).to(DEVICE)
    for _ in range(2):
        model(batch("none")[0])
    assert caplog.messages == [
        "attntune leaves LlamaAttention to Transformers' own attention: "
        "it is in torch.float32, and the kernels take fp16 or bf16."
    ]
