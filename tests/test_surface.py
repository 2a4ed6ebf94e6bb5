"""What is public stays compatible, so a change to it must show here.

The tests of `attntune.flash_attn` and `attntune.flash_attn_interface` do the same for those.
"""

import inspect
import operator

import pytest

import attntune
from attntune.integrations import transformers as huggingface
from tests.support import samples

SCORING = "scale=None, window=None, softcap=None"
RAGGED = "cu_seqlens_q=None, cu_seqlens_k=None, max_seqlen_q=None, max_seqlen_k=None"
SIGNATURES = {
    "attention": (
        f"q, k, v, *, causal=False, {SCORING}, sinks=None, alibi_slopes=None, mask=None, "
        f"bias=None, {RAGGED}, "
        "q_scale=None, k_scale=None, v_scale=None, quantize=None, accumulate='fp32', dropout=0.0, "
        "seed=None, deterministic=False, return_lse=False, out=None, out_dtype=None, stream=None, "
        "table=None"
    ),
    "paged_attention": (
        "q, k_cache, v_cache, page_table, kv_lens, *, causal=True, kv_layout='NHD', "
        f"cu_seqlens_q=None, max_seqlen_q=None, max_seqlen_k=None, {SCORING}, sinks=None, "
        "alibi_slopes=None, draft_mask=None, q_scale=None, k_scale=None, v_scale=None, "
        "return_lse=False, out=None, out_dtype=None, stream=None, table=None"
    ),
    "attention_probs": (
        f"q, k, lse, *, causal=False, {SCORING}, alibi_slopes=None, {RAGGED}, dropout=0.0, "
        "seed=None, out=None, stream=None"
    ),
    "merge_states": "outs, lses",
    "tune": "study='quick', *, results=PosixPath('results'), budget=None, device='auto', "
    "without=()",
    "load_results": "path=PosixPath('results')",
    "register_transformers": "",
    "register_sdpa": "",
    "scaled_dot_product_attention": (
        "query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, "
        "enable_gqa=False"
    ),
    "register_backend": "source",
    "Backend.why_refused": "self, problem, arch",
    "Backend.why_infeasible": "self, knobs, problem, arch",
    "Backend.build": "self, knobs, problem, arch",
    "BlockMask.from_dense": "keep",
    "BlockMask.from_rule": "rule, batch, heads, q_len, kv_len, *, device='cuda'",
    "CudaKernel": (
        "*, grid, threads, arguments, defines=<factory>, smem_bytes=0, workspace_bytes=0, "
        "entry=None"
    ),
    "DispatchTable.load": "path, *, strict=False",
    "DispatchTable.warm_up": "self, device=None",
}


def test_no_other_name_is_public():
    assert set(attntune.__all__) == {name.partition(".")[0] for name in SIGNATURES}
    assert set(dir(attntune)) == {*attntune.__all__, "__version__"}
    assert huggingface.__all__ == ["register_transformers"]
    of_a_table = {name for name in dir(samples.table([])) if not name.startswith("_")}
    assert of_a_table == {"load", "warm_up", "path"}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_arguments_and_their_defaults(name):
    parameters = inspect.signature(operator.attrgetter(name)(attntune)).parameters.values()
    untyped = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(untyped) == f"({SIGNATURES[name]})"
