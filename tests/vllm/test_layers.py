"""Steps through vLLM's own attention layers, with metadata as its model runner builds it."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import (
    Attention,
    ChunkedLocalAttention,
    CrossAttention,
    EncoderOnlyAttention,
)
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends import registry
from vllm.v1.kv_cache_interface import AttentionSpec

from attntune.backends.space import space_of
from attntune.dispatch import shortlist
from attntune.dispatch.resolve import resolve_table
from attntune.gpu import cache
from attntune.gpu.device import open_device
from attntune.integrations.vllm import metadata, register
from attntune.integrations.vllm.backend import AttntuneBackend
from attntune.workloads.study import Case
from tests.support import oracle, samples
from tests.support.pytorch import host, ints, randn, torch_device  # noqa: F401

DIM, PAGE, PAGES_EACH, MAX_BATCH = 64, 16, 6, 4
CONTEXT = PAGE * PAGES_EACH


@pytest.fixture
def config(gemma):
    backend = {"backend": "CUSTOM"}
    arguments = EngineArgs(gemma[1], skip_tokenizer_init=True, attention_config=backend)
    arguments.enforce_eager = True
    with set_current_vllm_config(config := arguments.create_engine_config()):
        yield config


class Served:
    """A layer with its builder, its cache and the runner's buffers. Unused memory holds NaN."""

    def __init__(self, config, kind=Attention, heads=(4, 2), heads_first=False, **options):
        self.config, (self.heads, self.kv_heads) = config, heads
        with set_default_torch_dtype(torch.bfloat16):
            options |= {"num_kv_heads": self.kv_heads, "cache_config": config.cache_config}
            self.layer = layer = kind(self.heads, DIM, DIM**-0.5, prefix="layer", **options)
        dtype = layer.kv_cache_torch_dtype
        spec = AttentionSpec(
            block_size=PAGE, num_kv_heads=self.kv_heads, head_size=DIM, dtype=dtype
        )
        builder = layer.get_attn_backend().get_builder_cls()
        self.builder = builder(spec, ["layer"], config, torch.device("cpu"))

        pages, order = 1 + MAX_BATCH * PAGES_EACH, (0, 1, 2, 3) if heads_first else (0, 2, 1, 3)
        shape = np.take((pages, self.kv_heads, PAGE, 2 * DIM), order).tolist()
        layer.kv_cache = torch.empty(shape, dtype=dtype).permute(order)
        layer.kv_cache.untyped_storage().fill_(0xFF)
        self.table = (torch.randperm(pages - 1) + 1).int().view(MAX_BATCH, -1)
        self.starts, self.lengths = ints([0] * (MAX_BATCH + 1)), ints([0] * MAX_BATCH)
        self.keys, self.values = randn(2, MAX_BATCH, CONTEXT, self.kv_heads, DIM)

    def common(self, q_lens, kv_lens, tokens=None, **others):
        batch = len(q_lens)
        self.starts[: batch + 1], self.lengths[:batch] = (
            ints(np.cumsum([0, *q_lens])),
            ints(kv_lens),
        )
        self.places = [(b, j) for b in range(batch) for j in range(kv_lens[b])[-q_lens[b] :]]
        slots = [int(self.table[b, j // PAGE]) * PAGE + j % PAGE for b, j in self.places]
        fields = {
            "query_start_loc": self.starts[: batch + 1],
            "query_start_loc_cpu": self.starts[: batch + 1].clone(),
            "seq_lens": self.lengths[:batch],
            "seq_lens_cpu_upper_bound": ints(kv_lens),
            "num_reqs": batch,
            "num_actual_tokens": tokens or sum(q_lens),
            "max_query_len": max(q_lens),
            "max_seq_len": max(kv_lens),
            "block_table_tensor": self.table[:batch],
            "slot_mapping": torch.tensor(slots),
        }
        return CommonAttentionMetadata(**fields | others)

    def run(self, metadata, slots, rows, places=None):
        q = 2 * randn(rows, self.heads, DIM)
        k, v = torch.full(
            (2, max(rows, len(places or ())), self.kv_heads, DIM), torch.nan
        ).bfloat16()
        for row, place in enumerate(self.places if places is None else places):
            k[row], v[row] = self.keys[place], self.values[place]
        with set_forward_context({"layer": metadata}, self.config, slot_mapping={"layer": slots}):
            return q, self.layer(q, k, v).view(q.shape)

    def assert_right(self, q, out, q_lens, kv_lens, **options):
        starts = np.cumsum([0, *q_lens])
        for b in np.flatnonzero(q_lens):
            rows, keys = slice(starts[b], starts[b + 1]), (b, slice(kv_lens[b]))
            tensors = (out[rows], q[rows], self.keys[keys], self.values[keys])
            found, *inputs = (host(x[None]) for x in tensors)
            oracle.assert_right(found, None, *inputs, **options)

    def step(self, q_lens, kv_lens, padding=0, graph=None, **options):
        """With a `graph`, as it is replayed: on the metadata that it was captured with."""
        tokens = graph and graph.num_actual_tokens
        common = self.common(q_lens, kv_lens, tokens, causal=options.setdefault("causal", True))
        metadata = self.builder.build(0, common)
        q, out = self.run(graph or metadata, common.slot_mapping, tokens or sum(q_lens) + padding)
        self.assert_right(q, out, q_lens, kv_lens, **options)

    def capture(self, q_lens):
        common = self.common(q_lens, q_lens, max_seq_len=CONTEXT)
        return self.builder.build_for_cudagraph_capture(common)


@pytest.mark.loads_variant
def test_no_step_compiles(config, monkeypatch):
    served = Served(config)
    monkeypatch.setattr(cache, "build", lambda _, spec: pytest.fail(f"{spec} was compiled"))
    served.step([40, 17, 1], [40, 17, 1], padding=6)
    served.step([1, 1, 1], [41, 18, 2], padding=1)
    served.step([7, 1, 3], [48, 19, 5])  # drafts
    served.step([16, 16, 16], [64, 35, 21])
    served.step([1, 50, 1, 30], [65, 85, 22, 30])
    served.step([5, 20], [70, 85], causal=False)


def test_a_kernel_that_was_tuned_for_uneven_drafts_is_loaded_at_start_up(config, monkeypatch):
    layer = Served(config).layer.impl.as_problem(torch.bfloat16, PAGE, causal=True)
    drafts = replace(layer, batch=3, seqlen=4, kv_len=64, tokens=7)
    kind = open_device(0).kind
    # So many kernels that none is offered to another model just for being the user's.
    configs = space_of(Case("", 1, drafts), kind.arch).configs[::200][: shortlist.KERNELS + 1]
    tuned = (replace(drafts, kv_len=64 << n) for n in range(len(configs)))
    table, loaded = samples.table(list(map(samples.entry, tuned, configs)), kind), []
    monkeypatch.setattr(metadata, "resolve_table", lambda _: table)
    monkeypatch.setattr(metadata, "load_kernels", lambda _, options: loaded.extend(options))
    config.compilation_config.static_forward_context.clear()
    Served(config)
    variant = drafts.variant(kind.arch)
    assert set(configs) <= {option.config for option, own in loaded if own == variant}


def test_the_profiling_run_has_no_metadata(config):
    served = Served(config)
    with set_forward_context(None, config):
        out = served.layer(*(randn(5, heads, DIM) for heads in (4, 2, 2)))
    assert not out.any()


@pytest.mark.parametrize(
    ("mode", "captured", "replayed"),
    [
        ("FULL_AND_PIECEWISE", [1, 1, 1, 1], [1, 1, 1, 0]),
        ("FULL_AND_PIECEWISE", [4, 2, 1, 1], [1, 3, 2, 0]),  # drafts of varying lengths
        ("FULL", [6, 6, 6, 6], [1, 17, 3, 0]),
    ],
)
def test_a_replayed_graph_is_right_and_is_recorded_as_it_was_captured(
    config, recorded, mode, captured, replayed
):
    config.compilation_config.cudagraph_mode = CUDAGraphMode[mode]
    served = Served(config)
    graph = served.capture(captured)
    served.step([40, 17, 20], [40, 17, 20])
    kv_lens = np.add(replayed, [40, 17, 20, 0]).tolist()
    served.step(replayed, kv_lens, graph=graph)

    eager, replay = sorted((case.problem for case in recorded()), key=lambda p: p.batch)
    assert (eager.key_lengths, replay.key_lengths) == ((40, 17, 20), tuple(kv_lens))
    assert replay.served_as == ("prefill" if mode == "FULL" else "decode")
    called = {plan.problem.key for plan in resolve_table(None)._plans.values()}
    assert called == {eager.key, replay.key}


def test_a_window_with_sinks_and_alibi_on_one_kv_head_never_reads_pages_given_back(config):
    sinks, slopes = randn(4) + 2, [0.5, 0.1, 0.02, 0.0]
    layer = {"sinks": sinks, "alibi_slopes": slopes, "per_layer_sliding_window": 20}
    served = Served(config, heads=(4, 1), heads_first=True, **layer)
    options = {"sinks": host(sinks), "alibi_slopes": np.array(slopes), "window": (19, 19)}
    served.step([70, 3], [70, 3], **options)
    served.table[0, :3] = 0  # vLLM's null block
    served.step([1, 25], [71, 28], **options)
    served.step([4, 25], [75, 53], causal=False, **options)


def test_an_fp8_cache_follows_the_layers_scales(config):
    config.cache_config.cache_dtype = "fp8"
    served = Served(config)
    layer, graph = served.layer, served.capture([1, 1])
    # Values that the cache holds exactly, if it is written with these scales.
    for k_scale, v_scale in (([2**-9], [2**-10]), ([2**10, 2**-3], [2**-12, 2**9])):
        layer._k_scale, layer._v_scale = torch.tensor(k_scale), torch.tensor(v_scale)
        layer._k_scale_float, layer._v_scale_float = max(k_scale), max(v_scale)
        served.keys, served.values = (
            (randn(*served.keys.shape) * size / scale[:, None])
            .clamp(-448, 448)
            .to(torch.float8_e4m3fn)
            .bfloat16()
            * scale[:, None].bfloat16()
            for scale, size in ((layer._k_scale, 0.25), (layer._v_scale, 0.03))
        )
        served.step([30, 5], [30, 5])
        served.step([1, 1], [31, 6], graph=graph)


def test_a_chunked_layer_starts_afresh_in_each_chunk(config, recorded):
    served = Served(config, ChunkedLocalAttention, attention_chunk_size=32)
    common = served.common([50], [50])
    q, out = served.run(served.builder.build(0, common), common.slot_mapping, rows=50)
    served.keys[1, :18], served.values[1, :18] = served.keys[0, 32:50], served.values[0, 32:50]
    served.assert_right(q, out, [32, 18], [32, 18], causal=True)
    assert [case.problem.kv_lens for case in recorded()] == [(32, 18)]


def test_an_encoder_sees_each_whole_sequence(config, recorded):
    served = Served(config, EncoderOnlyAttention, per_layer_sliding_window=12)
    common = served.common([33, 5], [33, 5])
    q, out = served.run(served.builder.build(0, common), common.slot_mapping, rows=40)
    served.assert_right(q, out, [33, 5], [33, 5], window=(11, 11))
    (case,) = recorded()
    assert (case.problem.seqlens, case.problem.cached, case.problem.causal) == (
        (33, 5),
        False,
        False,
    )


def test_cross_attention_caches_the_encoders_keys(config, recorded):
    served, sources = Served(config, CrossAttention), [50, 20]
    encoder = {"encoder_seq_lens": ints(sources), "encoder_seq_lens_cpu": np.array(sources)}
    written = [(b, j) for b, length in enumerate(sources) for j in range(length)]
    for q_lens, kv_lens, places in (([3, 2], [3, 2], written), ([1, 1], [4, 3], [])):
        metadata = served.builder.build(0, served.common(q_lens, kv_lens, **encoder))
        q, out = served.run(metadata, None, sum(q_lens), places)
        served.assert_right(q, out, q_lens, sources)
    assert {(c.problem.kv_lens, c.problem.causal) for c in recorded()} == {((50, 20), False)}


USUAL = {
    "head_size": 128,
    "dtype": torch.bfloat16,
    "kv_cache_dtype": "auto",
    "block_size": None,
    "device_capability": DeviceCapability(9, 0),
    "attn_type": "decoder",
    **dict.fromkeys(
        ("use_mla", "has_sink", "use_sparse", "use_mm_prefix", "use_per_head_quant_scales"), False
    ),
}


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"head_size": 80, "block_size": 48, "has_sink": True}, None),
        ({"kv_cache_dtype": "fp8", "use_per_head_quant_scales": True}, None),
        ({"dtype": torch.float16, "device_capability": DeviceCapability(7, 5)}, None),
        ({"head_size": 640}, "head dim"),
        ({"head_size": 72, "kv_cache_dtype": "fp8"}, "steps of 16"),
        ({"device_capability": DeviceCapability(7, 5)}, "No kernel"),
        ({"device_capability": DeviceCapability(6, 1)}, "sm_61"),
        ({"dtype": torch.float32}, "dtype"),
        ({"kv_cache_dtype": "fp8_e5m2"}, "kv_cache_dtype"),
        ({"kv_cache_dtype": "float16"}, "the model's type"),
        ({"block_size": 8}, "block_size"),
        ({"use_mla": True}, "MLA"),
        ({"use_mm_prefix": True}, "multimodal"),
        ({"use_batch_invariant": True}, "batch invariance"),
        ({"use_pcp": True}, "PCP"),
    ],
)
def test_vllm_is_told_what_is_supported(change, reason):
    reasons = AttntuneBackend.validate_configuration(**USUAL | change)
    assert reason in " ".join(reasons) if reason else not reasons


def test_masks_that_the_kernels_lack_are_refused(config, monkeypatch):
    served = Served(config)
    with pytest.raises(ValueError, match="mixes causal"):
        served.builder.build(0, served.common([1, 1], [1, 1], causal=ints([0, 1])))
    monkeypatch.setattr(type(config.model_config), "rswa_window", 128)
    assert "R-SWA" in " ".join(AttntuneBackend.validate_configuration(**USUAL))


def test_another_plugins_backend_is_left_in_place(monkeypatch):
    custom = registry.AttentionBackendEnum.CUSTOM
    monkeypatch.setitem(registry._ATTN_OVERRIDES, custom, "other.Backend")
    register()
    assert custom.get_path() == "other.Backend"
