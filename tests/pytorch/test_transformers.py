"""Small random models of Transformers on the kernels, beside themselves in float32 with SDPA.

No layer may go to Transformers' own attention here, or the tests would compare it with itself.
"""

import copy
import dataclasses

import pytest

from tests.support.pytorch import DEVICE, torch, torch_device
from tests.support.transformers import (
    DECODERS,
    GROUPED,
    MODELS,
    SIZES,
    TOKENS,
    assert_generates_alike,
    assert_trains_alike,
    assert_within_noise,
    batch,
    fallbacks,
    gemma_3,
    models,
    packed_positions,
    transformers,
)

pytestmark = pytest.mark.usefixtures(torch_device.__name__, fallbacks.__name__)


@pytest.mark.parametrize("padding", ["none", "left", "right"])
@pytest.mark.parametrize("kind", MODELS)
def test_logits_and_gradients(kind, padding):
    ids, mask = batch(padding)
    assert_trains_alike(models(kind), input_ids=ids, attention_mask=mask)


@pytest.mark.parametrize(
    ("kind", "padding"), [("bert", "holes"), ("mistral", "both"), ("llama4_text", "both")]
)
def test_padding_elsewhere(kind, padding):
    ids, mask = batch(padding)
    assert_trains_alike(models(kind), input_ids=ids, attention_mask=mask)


@pytest.mark.parametrize("kind", ["llama", "mistral", "llama4_text"])
def test_documents_packed_by_their_positions_do_not_see_each_other(kind):
    ids, _ = batch("none")
    inputs = {"input_ids": ids, "position_ids": packed_positions(), "use_cache": False}
    assert_trains_alike(models(kind), **inputs)


def flattened(*documents):
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    inputs = collator([{"input_ids": document} for document in documents])
    del inputs["labels"]
    return {name: x.to(DEVICE) if torch.is_tensor(x) else x for name, x in inputs.items()}


@pytest.mark.parametrize("use_cache", [False, True])  # with a cache, only the offsets tell
@pytest.mark.parametrize(
    ("kind", "lengths"),
    [("llama4_text", [24]), *((kind, [9, 25, 4]) for kind in ("llama", "mistral", "bert"))],
)
def test_a_flattening_collators_documents_come_out_as_they_do_alone(kind, lengths, use_cache):
    ours, *others = models(kind)
    documents = [torch.randint(3, 96, (1, length), device=DEVICE) for length in lengths]
    alone = [torch.cat([model(ids).logits for ids in documents], 1) for model in others]
    inputs = flattened(*(ids[0].tolist() for ids in documents))
    assert_within_noise(ours(**inputs, use_cache=use_cache).logits, *alone)


def test_the_offsets_of_text_do_not_reach_a_vision_tower():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [8, 12, 12]}
    text = SIZES | {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 1}
    vision = {"depth": 2, "hidden_size": 128, "intermediate_size": 64, "num_heads": 2}
    vision |= {"out_hidden_size": 128, "patch_size": 2, "fullatt_block_indexes": [1]}
    three = models(
        "qwen2_5_vl",
        "AutoModelForImageTextToText",
        text_config=text | {"rope_parameters": rope},
        vision_config=vision | {"initializer_range": 0.1},
        image_token_id=2,
    )
    # The image has 16 patches, and the text 16 tokens, so not even the total gives them away.
    inputs = flattened([5, 2, 2, 2, 2, 6, 7], list(range(8, 17)))
    inputs["pixel_values"] = torch.randn(16, 24, device=DEVICE)
    inputs["image_grid_thw"] = torch.tensor([[1, 4, 4]], device=DEVICE)
    inputs["position_ids"] = inputs["position_ids"].expand(4, 1, 16)
    assert_trains_alike(three, **inputs, use_cache=False)


def test_nor_do_they_reach_a_vision_tower_whose_config_has_a_vocabulary():
    vision = SIZES | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    parts = {"text_config": SIZES | GROUPED, "vision_config": vision, "vision_feature_layer": -1}
    three = models("llava", "AutoModelForImageTextToText", **parts, image_token_index=2)
    inputs = flattened([5, 6, 7], [8, 2, 2, 2, 2, 9])
    image = torch.randn(1, 3, 8, 8, device=DEVICE)
    assert_trains_alike(three, **inputs, pixel_values=image, use_cache=False)


def test_clips_text_states_are_right_in_the_padding_too():
    ours, *others = models("clip_text_model", "AutoModel", eos_token_id=2)
    ids, mask = batch("right")
    assert_within_noise(*(model(ids, mask).last_hidden_state for model in (ours, *others)))


@pytest.mark.parametrize("padding", ["none", "left"])
def test_gemma_3_on_plain_text_with_token_types(padding):
    ids, mask = batch(padding)
    types = torch.zeros_like(ids)
    assert_trains_alike(gemma_3(), input_ids=ids, attention_mask=mask, token_type_ids=types)


@pytest.mark.parametrize(("padding", "tokens"), [("none", 8), ("left", 8), ("left", 20)])
@pytest.mark.parametrize(
    ("kind", "cache"),
    # generate() cannot make a static cache's chunked masks, whatever the attention.
    [(kind, "dynamic") for kind in DECODERS] + [(kind, "static") for kind in DECODERS[:-1]],
)
def test_generation(kind, cache, padding, tokens):
    assert_generates_alike(models(kind), *batch(padding, tokens), cache_implementation=cache)


def test_later_layers_of_a_step_repeat_the_first_ones_call_unless_their_scale_differs(monkeypatch):
    from attntune.integrations.transformers import layer

    whole_way, plan_of = [], layer._plan_of
    monkeypatch.setattr(layer, "_plan_of", lambda *a: whole_way.append(a) or plan_of(*a))
    three = models("llama", num_hidden_layers=3)
    for model in three:
        model.model.layers[2].self_attn.scaling *= 3
    assert_generates_alike(three, *batch("none", 37))
    steps = [module.layer_idx for _, module, q, *_ in whole_way if q.shape[2] == 1]
    assert set(steps) == {0, 2}


@pytest.mark.parametrize("padding", ["none", "left"])
@pytest.mark.parametrize("cache", ["DynamicCache", "StaticCache"])
@pytest.mark.parametrize("kind", ["llama", "mistral", "llama4_text"])
@torch.no_grad()
def test_a_prompt_in_pieces(kind, cache, padding):
    (ours, *others), (ids, mask) = models(kind), batch(padding)
    sizes = {"max_cache_len": 40} if cache == "StaticCache" else {}
    past = getattr(transformers, cache)(config=ours.config, **sizes)
    pieces = [
        ours(ids[:, a:b], mask[:, :b] if padding != "none" else None, past_key_values=past).logits
        for a, b in ((0, 4), (4, 23), (23, 24), (24, TOKENS))
    ]
    logits = (torch.cat(pieces, 1), *(model(ids, mask).logits for model in others))
    assert_within_noise(*(x[mask.bool()] for x in logits))


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_an_encoder_and_a_decoder_with_padded_cross_attention(cache):
    sizes = {"d_model": 64, "dropout": 0, "init_std": 0.1, "forced_eos_token_id": None}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 64}
    three, (ids, mask) = models("bart", "AutoModelForSeq2SeqLM", **sizes), batch("right")
    targets, _ = batch("none", 19)
    assert_trains_alike(three, input_ids=ids, attention_mask=mask, decoder_input_ids=targets)
    assert_generates_alike(three, ids, mask, cache_implementation=cache)


@pytest.mark.parametrize(
    ("kind", "inputs"), [("mistral", "packed"), ("llama", "offsets"), ("bert", "padded")]
)
def test_training_compiles_to_one_graph(kind, inputs):
    three, (ids, mask) = models(kind, num_hidden_layers=1), batch("holes")
    given = {
        "packed": {"input_ids": ids, "position_ids": packed_positions()},
        "offsets": flattened(ids[1, :9].tolist(), ids[1, 9:].tolist()),
        "padded": {"input_ids": ids, "attention_mask": mask},
    }
    compiled = torch.compile(three[0].train(), fullgraph=True, backend="aot_eager")
    assert_trains_alike(three, compiled, use_cache=False, **given[inputs])


def test_layers_that_are_compiled_one_by_one_take_the_plan_of_a_padded_batch():
    three, (ids, mask) = models("llama"), batch("right")
    for layer in three[0].model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    for padding in (mask, mask.flip(0)):
        assert_trains_alike(three, input_ids=ids, attention_mask=padding, use_cache=False)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_compiled_layer_takes_padded_batches_of_any_length_and_builds_no_mask(mode):
    def assert_not_built(_layer, _arguments, options, _out):
        assert options["attention_mask"]._built is None

    three = models("llama", num_hidden_layers=1)
    layer = three[0].model.layers[0]
    layer.forward = torch.compile(layer.forward, fullgraph=True, backend="aot_eager")
    layer.register_forward_hook(assert_not_built, with_kwargs=True)
    for tokens in (TOKENS, 35, 22):
        ids, mask = batch("left", tokens)
        with mode():
            logits = [model(ids, mask, use_cache=False).logits[mask.bool()] for model in three]
        assert_within_noise(*logits)


def test_generation_compiles_to_one_graph_for_all_steps():
    how = {"backend": "aot_eager", "mode": None} if DEVICE == "cpu" else {}
    config = transformers.CompileConfig(fullgraph=True, **how)
    config._compile_all_devices = True
    options = {"cache_implementation": "static", "compile_config": config, "disable_compile": False}
    torch._dynamo.utils.counters.clear()
    assert_generates_alike(models("llama"), *batch("left", 8), **options)
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.parametrize(("padding", "reentrant"), [("none", False), ("left", True)])
def test_a_float32_model_under_autocast_with_checkpoints(padding, reentrant):
    (_, plain, exact), (ids, mask) = models("llama"), batch(padding)
    ours = copy.deepcopy(exact)
    ours.set_attn_implementation("attntune")
    ours.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    run = torch.autocast(DEVICE, torch.bfloat16)(ours.forward)
    assert_trains_alike([ours, plain, exact], run, input_ids=ids, attention_mask=mask)


@pytest.mark.parametrize("padding", ["none", "left"])
def test_dropout_acts_in_training_and_follows_the_seed(padding):
    ours, (ids, mask) = models("llama", attention_dropout=0.5)[0], batch(padding)

    def logits(seed):
        torch.manual_seed(seed)
        return ours(ids, mask).logits

    ours.train()
    assert torch.equal(logits(1), logits(1))
    assert not torch.equal(logits(1), logits(2))
    ours.eval()
    assert torch.equal(logits(1), logits(2))


def test_a_real_checkpoint():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    load = transformers.AutoModelForCausalLM.from_pretrained
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
        ours = load(name, attn_implementation="attntune", dtype=torch.bfloat16).to(DEVICE)
    except OSError as error:
        pytest.skip(f"needs {name} from the Hugging Face Hub: {error}")
    prompts = ["The capital of France is", "One, two,"]
    inputs = tokenizer(prompts, padding=True, return_tensors="pt").to(DEVICE)
    tokens = ours.generate(**inputs, max_new_tokens=2, do_sample=False)
    assert tokenizer.batch_decode(tokens[:, -2:]) == [" Paris.", " three,"]
    exact = load(name, attn_implementation="sdpa", dtype=torch.float32).to(DEVICE)
    with torch.no_grad(), torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        wanted = exact(**inputs).logits
        assert_within_noise(ours(**inputs).logits, exact.bfloat16()(**inputs).logits, wanted)


def test_the_training_benchmark_finds_a_match_and_would_find_a_wrong_mask(monkeypatch, capsys):
    from attntune.integrations.transformers import masks, plans
    from benchmarks.training import Sizes, compare

    sizes = Sizes(
        12, 3, 96, layers=2, heads=2, kv_heads=1, head_dim=64, vocabulary=64, new_tokens=4
    )
    assert compare(sizes, DEVICE)
    monkeypatch.setattr(masks, "ragged_plan", lambda *a: plans.Dense(True, None, a[2].shape[1]))
    assert not compare(dataclasses.replace(sizes, steps=4), DEVICE)  # its generation finds that
    assert capsys.readouterr().out.count("BEYOND") == 1
