"""Decodes through vLLM's own layer for latent attention. Its prefill kernels need a GPU."""

import inspect
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from vllm import ModelRegistry
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import mla_attention
from vllm.model_executor.models.deepseek_v2 import DeepseekV3ForCausalLM
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from attntune.integrations.vllm.latent import AttntuneLatentBackend
from tests.support.pytorch import ints, randn, torch_device  # noqa: F401
from tests.vllm.test_layers import USUAL

HEADS, RANK, ROTARY, DIM, PAGE, PAGES_EACH, BATCH = 4, 512, 64, 128, 64, 2, 4
SCALE = 0.1


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.setattr(mla_attention, "get_mla_prefill_backend", lambda _: mock.MagicMock())
    monkeypatch.setattr(mla_attention, "get_dcp_group", lambda: mock.Mock(world_size=1))
    ModelRegistry.register_model("DeepseekV3ForCausalLM", DeepseekV3ForCausalLM)
    heads = {"num_attention_heads": HEADS, "num_key_value_heads": HEADS}
    transformers.DeepseekV3Config(
        **heads, architectures=["DeepseekV3ForCausalLM"], dtype="bfloat16"
    ).save_pretrained(tmp_path)
    arguments = EngineArgs(
        str(tmp_path),
        skip_tokenizer_init=True,
        enforce_eager=True,
        attention_config={"backend": "CUSTOM"},
    )
    arguments.max_model_len, arguments.block_size = PAGE * PAGES_EACH, PAGE
    with set_current_vllm_config(config := arguments.create_engine_config()):
        yield config


class Served:
    """Each sequence's earlier tokens are in the cache, and unused memory holds NaN."""

    def __init__(self, config, cache_dtype):
        self.config, config.cache_config.cache_dtype = config, cache_dtype
        with set_default_torch_dtype(torch.bfloat16):
            self.expand = torch.nn.Linear(RANK, HEADS * 2 * DIM, bias=False).requires_grad_(False)
            self.expand.quant_method = None
            sizes = (HEADS, SCALE, DIM, ROTARY, DIM, None, RANK, self.expand)
            layer = mla_attention.MLAAttention(*sizes, cache_config=config.cache_config, prefix="l")
        finish = layer.process_weights_after_loading  # vLLM 0.26 passes it the type
        finish(*[torch.bfloat16] * len(inspect.signature(finish).parameters))
        self.layer, dtype = layer, torch.uint8 if cache_dtype == "fp8" else torch.bfloat16
        spec = MLAAttentionSpec(
            block_size=PAGE, num_kv_heads=1, head_size=RANK + ROTARY, dtype=dtype
        )
        builder = layer.get_attn_backend().get_builder_cls()
        self.builder = builder(spec, ["l"], config, torch.device("cpu"))
        layer.kv_cache = torch.empty(1 + BATCH * PAGES_EACH, PAGE, RANK + ROTARY, dtype=dtype)
        layer.kv_cache.untyped_storage().fill_(0xFF)
        self.table = (torch.randperm(BATCH * PAGES_EACH) + 1).int().view(BATCH, -1)
        self.rows = randn(BATCH, PAGE * PAGES_EACH, RANK + ROTARY)
        if cache_dtype == "fp8":  # V's scale must be ignored
            layer._k_scale_float, layer._v_scale_float = 0.25, 7.0
            layer._k_scale.fill_(0.25), layer._v_scale.fill_(7.0)
            self.rows = (4 * self.rows).to(torch.float8_e4m3fn).bfloat16() / 4

    def slots(self, places):
        return torch.tensor([int(self.table[b, j // PAGE]) * PAGE + j % PAGE for b, j in places])

    def tokens(self, places):
        return torch.stack([self.rows[place] for place in places])[:, None].split(RANK, -1)

    def step(self, q_lens, kv_lens):
        """Returns the queries and the output."""
        layer, pairs = self.layer, list(enumerate(zip(q_lens, kv_lens, strict=True)))
        old = [(b, j) for b, (queries, keys) in pairs for j in range(keys - queries)]
        new = [(b, j) for b, (queries, keys) in pairs for j in range(keys - queries, keys)]
        latent, rotary = self.tokens(old)
        layer.impl.do_kv_cache_update(
            latent[:, 0],
            rotary,
            layer.kv_cache,
            self.slots(old),
            layer.kv_cache_dtype,
            layer._k_scale,
        )
        starts = ints(np.cumsum([0, *q_lens]))
        common = CommonAttentionMetadata(
            query_start_loc=starts,
            query_start_loc_cpu=starts,
            seq_lens=ints(kv_lens),
            seq_lens_cpu_upper_bound=ints(kv_lens),
            num_reqs=len(q_lens),
            num_actual_tokens=len(new),
            max_query_len=max(q_lens),
            max_seq_len=max(kv_lens),
            block_table_tensor=self.table[: len(q_lens)],
            slot_mapping=self.slots(new),
        )
        metadata, slots = {"l": self.builder.build(0, common)}, {"l": common.slot_mapping}
        q, (latent, rotary) = 2 * randn(len(new), HEADS, DIM + ROTARY), self.tokens(new)
        with set_forward_context(metadata, self.config, slot_mapping=slots):
            out = layer(q, latent[:, 0], rotary, output_shape=(len(new), HEADS * DIM))
        return zip(new, q, out, strict=True)

    def expected(self, q, b, last):
        """With every head's keys and values expanded, as the model defines it."""
        latent, rotary = self.rows[b, : last + 1].float().split(RANK, -1)
        k, v = (latent @ self.expand.weight.float().T).view(last + 1, HEADS, -1).split(DIM, -1)
        k = torch.cat((k, rotary[:, None].expand(-1, HEADS, -1)), -1)
        weights = (SCALE * torch.einsum("hd,jhd->hj", q.float(), k)).softmax(-1)
        return torch.einsum("hj,jhd->hd", weights, v).flatten()


@pytest.mark.parametrize("cache_dtype", ["auto", "fp8"])
def test_decodes_and_drafts_beside_a_prompt(config, recorded, monkeypatch, cache_dtype):
    served = Served(config, cache_dtype)
    monkeypatch.setattr(served.layer.impl, "forward_mha", lambda *_, **__: None)
    found = [each for each in served.step([1, 3, 1, 20], [100, 66, 1, 20]) if each[0][0] < 3]
    assert len(found) == 5
    for place, q, out in found:
        expected = served.expected(q, *place)
        assert (out - expected).norm() < 0.02 * expected.norm()
    (problem,) = (case.problem for case in recorded())
    assert (problem.query_lengths, problem.key_lengths) == ((1, 3, 1), (100, 66, 1))
    assert (problem.latent, problem.scale, problem.page_size) == (True, SCALE, PAGE)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"head_size": 320, "kv_cache_dtype": "fp8"}, None),
        ({"device_capability": DeviceCapability(8, 9)}, None),
        ({"device_capability": DeviceCapability(7, 5), "dtype": torch.float16}, "No kernel"),
        ({"use_sparse": True}, "sparse"),
        ({"kv_cache_dtype": "fp8_ds_mla"}, "kv_cache_dtype"),
    ],
)
def test_vllm_is_told_what_is_supported(change, reason):
    latent = USUAL | {"use_mla": True, "head_size": 576}
    reasons = AttntuneLatentBackend.validate_configuration(**latent | change)
    assert reason in " ".join(reasons) if reason else not reasons
