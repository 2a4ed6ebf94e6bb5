"""Real NVRTC, and no GPU."""

import dataclasses
import itertools
import os
import random
import re

import pytest

from attntune.backends import registry
from attntune.backends.families.helpers import copy_spec, mask_spec, merge_spec
from attntune.backends.families.probs import probs_kernel
from attntune.backends.space import space_of
from attntune.errors import CompileError
from attntune.gpu import cache
from attntune.gpu.archs import ARCHS
from attntune.gpu.sources import shipped_tree
from attntune.gpu.toolchain import why_not_compiled_for
from attntune.measure import check_kernels
from attntune.measure.compiler import compile_config
from attntune.workloads.study import Case, load_study
from tests.support import samples
from tests.support.marks import all_or_one, on_gpu
from tests.support.masked import BIAS, MASK
from tests.support.served import config_of
from tests.support.spread import LATENT, SERVED, SPREAD, problem_and_config

pytestmark = pytest.mark.usefixtures("nvrtc")

HEAD_DIMS = (64, 96, 128, 256)


def record_of(config, problem, arch="sm_90"):
    return compile_config(shipped_tree(), config, problem, arch).record


def assert_standards_compile(family, problem, arch, share=slice(None)):
    standards = registry.FAMILIES[family].standards(problem.variant(arch), causal=True)
    for config in all_or_one(*standards[share]):
        record = record_of(config, problem, arch)
        assert record.detail is None, (problem.label, registry.summary(config))


# NVRTC 13 lacks Volta. Without a GPU, .ci/run compiles for it in a venv with the cu12 extra.
@pytest.mark.parametrize("arch", [on_gpu(arch) if arch == "sm_70" else arch for arch in ARCHS])
def test_the_mma_defaults_compile_cleanly_for_every_arch(arch):
    """One head dim each, in turn. `ALL_DEFAULTS=1`, as in CI, takes all on the main archs."""
    if reason := why_not_compiled_for(arch):
        pytest.skip(reason)
    dims = (64, 128, 256, 80, 20)
    takes_all = os.environ.get("ALL_DEFAULTS") and arch not in ("sm_87", "sm_103", "sm_121")
    for head_dim in dims if takes_all else [dims[list(ARCHS).index(arch) % 5]]:
        accumulate = "fp16" if head_dim == 80 else "fp32"
        problem = samples.problem(dtype="fp16", head_dim=head_dim, accumulate=accumulate)
        share = slice(None if head_dim in HEAD_DIMS else 1)
        assert_standards_compile("prefill_mma", problem, arch, share)


@pytest.mark.parametrize(
    ("dtype", "head_dim"), all_or_one(("fp16", 128), *(("bf16", dim) for dim in HEAD_DIMS))
)
def test_a_default_neither_spills_nor_serializes(dtype, head_dim):
    problem = samples.problem(dtype=dtype, head_dim=head_dim)
    record = record_of(samples.config(problem), problem)
    assert (record.outcome, record.detail) == ("ok", None)


DECODES = all_or_one(
    {"kv_dtype": "e4m3", "page_size": 16},
    {"head_dim": 256, "page_size": 1},
    {"head_dim": 64, "seqlen": 8, "kv_dtype": "int8", "window": (127, 0), "sinks": True},
)


@pytest.mark.parametrize("arch", registry.FAMILIES["decode"].archs)
def test_the_decode_defaults_compile_cleanly_for_every_arch(arch):
    """Hopper takes each standard with each shape. Elsewhere, the shapes take turns."""
    for turn, shape in enumerate(DECODES, list(ARCHS).index(arch)):
        share = slice(None) if arch == "sm_90" else slice(turn % len(DECODES), None, len(DECODES))
        problem = samples.problem(
            op="decode", heads=8, kv_heads=2, **{"seqlen": 1, "head_dim": 128} | shape
        )
        assert_standards_compile("decode", problem, arch, share)


STEPS = all_or_one(
    {"kv_dtype": "e4m3"},
    {"head_dim": 256, "page_size": 1},
    {"head_dim": 64, "kv_dtype": "int8", "window": (127, 0), "sinks": True},
    {"head_dim": 256, "kv_dtype": "e4m3", "softcap": 30.0, "window": (1023, 0)},
)


@pytest.mark.parametrize("arch", registry.FAMILIES["serving_mma"].archs)
def test_the_serving_defaults_compile_cleanly_for_every_arch(arch):
    """Hopper's own family takes each shape. In the portable one, the shapes take turns."""
    steps = [samples.problem(**{"head_dim": 128, "page_size": 16} | shape) for shape in STEPS]
    assert_standards_compile("serving_mma", steps[list(ARCHS).index(arch) % len(steps)], arch)
    for step in steps if arch == "sm_90" else ():
        assert_standards_compile("serving_wgmma", step, arch)


@pytest.mark.parametrize("head_dim", all_or_one(64, 80, 192))
def test_hoppers_serving_defaults_compile_cleanly_with_tma(head_dim):
    problem = samples.problem(head_dim=head_dim, page_size=16)
    assert_standards_compile("serving_wgmma", problem, "sm_90")


@pytest.mark.parametrize(
    ("arch", "shape"),
    all_or_one(
        ("sm_90", LATENT | {"page_size": 64}),
        ("sm_90", LATENT | {"page_size": 1, "kv_dtype": "e4m3"}),
        ("sm_90", {"head_dim": 512}),
        ("sm_89", LATENT | {"page_size": 16}),
    ),
)
def test_the_defaults_for_wide_heads_compile_cleanly(arch, shape):
    problem = samples.problem(**shape)
    assert_standards_compile(registry.preferred_family(problem, arch).name, problem, arch)


@pytest.mark.parametrize("head_dim", all_or_one(128, 64))
@pytest.mark.parametrize("shape", all_or_one({}, {"page_size": 16}, {"seqlen": 1, "page_size": 16}))
def test_every_standard_config_compiles_cleanly(head_dim, shape):
    problem = samples.problem(heads=8, kv_heads=2, head_dim=head_dim, **shape)
    assert_standards_compile(registry.preferred_family(problem, "sm_90").name, problem, "sm_90")


@pytest.mark.parametrize(
    ("arch", "shape"),
    all_or_one(
        ("sm_90", {"quantize": "int8", "head_dim": 128}),
        ("sm_90", {"dtype": "e4m3", "head_dim": 64}),
        ("sm_90", {"dtype": "e4m3", "head_dim": 256, "batch": 4, "tokens": 999}),
        ("sm_89", {"dtype": "e4m3", "head_dim": 256}),
        ("sm_120", {"quantize": "fp8", "head_dim": 128}),
        ("sm_75", {"dtype": "fp16", "quantize": "int8", "head_dim": 128}),
    ),
)
def test_the_eight_bit_standards_compile_cleanly(arch, shape):
    problem = samples.problem(**shape)
    assert_standards_compile(registry.preferred_family(problem, arch).name, problem, arch)


@pytest.mark.parametrize(
    ("arch", "shape"),
    all_or_one(
        ("sm_90", {"op": "backward", "head_dim": 128}),
        ("sm_90", {"op": "backward", "head_dim": 64}),
        ("sm_90", {"op": "backward", "head_dim": 128, "batch": 4, "tokens": 999, "dropout": 0.1}),
        ("sm_90", {"op": "backward", "head_dim": 256, "deterministic": True}),
        ("sm_90", {"head_dim": 128, "dropout": 0.1}),
        ("sm_80", {"op": "backward", "head_dim": 128}),
        ("sm_89", {"op": "backward", "head_dim": 256, "deterministic": True}),
        ("sm_120", {"op": "backward", "head_dim": 64, "softcap": 30.0, "window": (99, 0)}),
    ),
)
def test_the_training_standards_compile_cleanly(arch, shape):
    problem = samples.problem(**shape)
    assert_standards_compile(registry.preferred_family(problem, arch).name, problem, arch)


@pytest.mark.parametrize(
    ("arch", "shape"),
    all_or_one(
        ("sm_90", MASK | {"head_dim": 128}),
        ("sm_90", BIAS),
        ("sm_90", MASK | {"op": "backward"}),
        ("sm_90", MASK | BIAS | {"op": "backward", "head_dim": 128, "bias_grad": True}),
        ("sm_90", BIAS | {"op": "backward", "head_dim": 128, "bias_grad": True}),
        ("sm_80", MASK | BIAS | {"head_dim": 128}),
        ("sm_75", MASK | {"head_dim": 256, "dtype": "fp16"}),
    ),
)
def test_the_standards_for_a_mask_or_a_bias_compile_cleanly(arch, shape):
    problem = samples.problem(**shape)
    assert_standards_compile(registry.preferred_family(problem, arch).name, problem, arch)
    assert cache.build(shipped_tree(), mask_spec(arch)).spills is None


@pytest.mark.parametrize(
    ("arch", "shape"),
    all_or_one(
        ("sm_90", {"head_dim": 128}),
        ("sm_90", {"head_dim": 64}),
        ("sm_90", {"head_dim": 128, "kv_dtype": "e4m3", "fp8_queries": True}),
        ("sm_90", {"head_dim": 256, "kv_dtype": "e4m3"}),
        ("sm_80", {"head_dim": 128, "kv_dtype": "e4m3", "fp8_queries": True}),
    ),
)
def test_the_standards_for_drafts_compile_cleanly(arch, shape):
    problem = samples.problem(page_size=16, draft_mask=True, **shape)
    assert_standards_compile(registry.preferred_family(problem, arch).name, problem, arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_every_head_dim_has_a_config_for_a_mask_and_a_bias(arch):
    ops = ("prefill", "backward")[: 1 + ARCHS[arch].has_bf16]
    features = (MASK, BIAS, MASK | BIAS | {"fp32_bias": True, "bias_grad": True, "softcap": 9.0})
    for op, head_dim, own in itertools.product(ops, (1, 72, 136, 192, 256), features):
        problem = samples.problem(op=op, dtype="fp16", head_dim=head_dim, **own)
        config = registry.default_config(problem, arch)
        assert registry.why_illegal(config, problem.variant(arch)) is None


@pytest.mark.parametrize("arch", registry.FAMILIES["backward_mma"].archs)
def test_every_head_dim_has_a_backward_config(arch):
    features = {"dropout": 0.1, "softcap": 9.0, "alibi": True, "window": (9, 9)}
    for head_dim, deterministic, extra in itertools.product(
        (1, 72, 136, 250, 256), (False, True), ({}, features)
    ):
        problem = samples.problem(
            op="backward", head_dim=head_dim, deterministic=deterministic, **extra
        )
        config = registry.default_config(problem, arch)
        assert registry.why_illegal(config, problem.variant(arch)) is None


@pytest.mark.parametrize("study", all_or_one("varlen", "decode", "serving"))
def test_the_serving_studies_defaults_compile_cleanly(study):
    for case in load_study(study).cases:
        record = record_of(space_of(case, "sm_90").default, case.problem)
        assert record.detail is None, case.name


def test_no_default_of_a_servers_steps_is_rejected():
    """With NVRTC 13.5, that of long prompts spills one register while it merges splits."""
    for case in all_or_one(*load_study("steps").cases):
        record = record_of(registry.default_config(case.problem, "sm_90"), case.problem)
        assert record.outcome == "ok", (case.name, record.detail)


@pytest.mark.parametrize(
    "name",
    [
        *all_or_one(*(n for n in SPREAD if re.match(r"d\d", n))),
        *all_or_one(*(n for n in SERVED if n.startswith("wgmma"))),
        "serving-paged",
        "serving-ragged",
    ],
)
def test_the_spread_compiles_with_the_registers_that_it_trades(name):
    problem, config = config_of(name, "sm_90") if name in SERVED else problem_and_config(name)
    record, recipe = record_of(config, problem), registry.recipe(config, problem.variant("sm_90"))
    assert (record.outcome, record.detail) == ("ok", None)
    defines = dict(recipe.spec.defines)
    groups = config.knobs["query_tile"] // 64
    traded = int(defines["PRODUCER_REGISTERS"]) + groups * int(defines["CONSUMER_REGISTERS"])
    assert traded <= (1 + groups) * record.registers  # or the kernel would hang


@pytest.mark.parametrize("head_dim", all_or_one(*HEAD_DIMS))
def test_legal_configs_compile(head_dim):
    problem = samples.problem(head_dim=head_dim, scale=-1.0)
    configs = space_of(Case("x", 1, problem), "sm_90").configs
    for config in random.Random(0).sample(configs, 1):
        record = record_of(config, problem)
        assert record.outcome in ("ok", "rejected"), record.detail


def test_a_config_that_spills_is_rejected():
    problem = samples.problem()
    record = record_of(samples.config(problem, key_tile=144), problem)  # legality rules it out
    assert record.outcome == "rejected"
    assert "spills" in record.detail


def test_pythons_shared_memory_figure_is_held_to_the_struct():
    spec = registry.recipe(samples.config(), samples.problem().variant("sm_90")).spec
    defines = tuple((dict(spec.defines) | {"SMEM_BYTES": "1024"}).items())
    with pytest.raises(CompileError, match="shared-memory figure"):
        cache.build(shipped_tree(), dataclasses.replace(spec, defines=defines))


def test_the_helper_kernels_compile_and_share_nothing_with_the_families():
    tree, variant = shipped_tree(), samples.problem(dtype="fp16", head_dim=96).variant("sm_90")
    specs = [check_kernels.spec_of(name, variant) for name in check_kernels.KERNELS]
    theirs = {name for family in registry.FAMILIES.values() for name in tree.files_of(family.file)}
    for spec in (*specs, copy_spec("sm_90", 2)):
        assert cache.build(tree, spec).cubin.startswith(b"\x7fELF")
        assert not theirs & set(tree.files_of(spec.file))


def test_attention_probs_compiles():
    variant = samples.problem(dtype="fp16", dropout=0.1, window=(9, 9)).variant("sm_75")
    assert cache.build(shipped_tree(), probs_kernel(variant)[0]).spills is None


def test_merge_states_compiles():
    assert cache.build(shipped_tree(), merge_spec("sm_75", "fp16", aligned=True)).spills is None


def test_inline_ptx_stays_in_its_folder():
    root = shipped_tree().root
    users = {path.parent.name for path in root.rglob("*.cu*") if "asm" in path.read_text()}
    assert users == {"ptx"}
