"""Real NVRTC, and no GPU."""

import dataclasses
import random

import pytest

from attntune.errors import CompileError
from attntune.families import registry
from attntune.families.prefill_wgmma import HEAD_DIMS
from attntune.families.space import space_of
from attntune.gpu import cache
from attntune.gpu.sources import KernelSpec, shipped_tree
from attntune.measure import check_kernels
from attntune.measure.compiler import compile_config
from attntune.workloads.study import Case
from tests.support import samples
from tests.support.spread import SPREAD, problem_and_config

pytestmark = pytest.mark.usefixtures("nvrtc")


def record_of(config, problem):
    return compile_config(shipped_tree(), config, problem.variant).record


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_a_default_neither_spills_nor_serializes(dtype, head_dim):
    problem = samples.problem(dtype=dtype, head_dim=head_dim)
    record = record_of(samples.config(problem), problem)
    assert record.outcome == "ok", record.detail


@pytest.mark.parametrize("name", SPREAD)
def test_the_spread_compiles_with_the_registers_that_it_trades(name):
    problem, config = problem_and_config(name)
    record, recipe = record_of(config, problem), registry.recipe(config, problem.variant)
    assert record.outcome == "ok", record.detail
    defines = dict(recipe.spec.defines)
    groups = int(defines["CONSUMERS"])
    traded = int(defines["PRODUCER_REGISTERS"]) + groups * int(defines["CONSUMER_REGISTERS"])
    assert traded <= (1 + groups) * record.registers  # or the kernel would hang


@pytest.mark.parametrize("head_dim", HEAD_DIMS)
def test_legal_configs_compile(head_dim):
    problem = samples.problem(head_dim=head_dim, scale=-1.0)
    configs = space_of(Case("x", 1, problem), "sm_90").configs
    for config in random.Random(0).sample(configs, 2):
        record = record_of(config, problem)
        assert record.outcome in ("ok", "rejected"), record.detail


def test_a_config_that_spills_is_rejected():
    problem = samples.problem()
    record = record_of(samples.config(problem, key_tile=144), problem)  # legality rules it out
    assert record.outcome == "rejected"
    assert "spills" in record.detail


def test_pythons_shared_memory_figure_is_held_to_the_struct():
    spec = registry.recipe(samples.config(), samples.problem().variant).spec
    defines = tuple((dict(spec.defines) | {"SMEM_BYTES": "1024"}).items())
    with pytest.raises(CompileError, match="shared-memory figure"):
        cache.build(shipped_tree(), dataclasses.replace(spec, defines=defines))


def test_the_helper_kernels_compile_and_share_nothing_with_the_families():
    tree, variant = shipped_tree(), samples.problem(dtype="fp16", head_dim=96).variant
    specs = [check_kernels.spec_of(name, variant, "sm_90") for name in check_kernels.KERNELS]
    theirs = {name for family in registry.FAMILIES.values() for name in tree.files_of(family.file)}
    for spec in (*specs, KernelSpec("strided_copy.cu", "sm_90")):
        assert cache.build(tree, spec).cubin.startswith(b"\x7fELF")
        assert not theirs & set(tree.files_of(spec.file))


def test_inline_ptx_stays_in_its_folder():
    root = shipped_tree().root
    users = {path.parent.name for path in root.rglob("*.cu*") if "asm" in path.read_text()}
    assert users == {"ptx"}
