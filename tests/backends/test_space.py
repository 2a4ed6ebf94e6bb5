import itertools

import pytest

from attntune.backends import registry
from attntune.backends.space import space_of
from attntune.errors import InputError
from attntune.gpu.archs import ARCHS
from attntune.workloads.study import Case, load_study
from tests.support import samples

WORKLOAD = '[[workload]]\ndtype = "bf16"\nheads = 8\nhead_dim = 128\nseqlen = 512\n'


def test_a_workload_overrides_the_study_knob_by_knob(tmp_path):
    text = f"""
families = "prefill_wgmma"
[space.prefill_wgmma]
key_tile = [128, 96]
ping_pong = "off"
{WORKLOAD}{WORKLOAD}
[workload.space.prefill_wgmma]
key_tile = 64
"""
    spaces = [space_of(c, "sm_90") for c in load_study(samples.write_study(tmp_path, text)).cases]
    found = [{(c.knobs["key_tile"], c.knobs["ping_pong"]) for c in s.configs} for s in spaces]
    assert found == [{(96, False), (128, False)}, {(64, False)}]
    assert spaces[0].default not in spaces[0].configs


def test_an_empty_space_says_why(tmp_path):
    text = (
        f"families = 'prefill_wgmma'\n[space.prefill_wgmma]\nkey_tile = 192\nstages = 4\n{WORKLOAD}"
    )
    (case,) = load_study(samples.write_study(tmp_path, text)).cases
    assert "bytes of shared memory" in space_of(case, "sm_90").why_empty
    assert "not 400" in space_of(Case("odd", 1, samples.problem(head_dim=400)), "sm_90").why_empty
    assert "not on sm_60" in space_of(case, "sm_60").why_empty


@pytest.mark.parametrize(
    ("head_dim", "causal"), [(64, True), (96, False), (128, True), (256, False)]
)
def test_the_default_is_legal(head_dim, causal):
    space = space_of(Case("x", 1, samples.problem(head_dim=head_dim, causal=causal)), "sm_90")
    assert space.default in space.configs


@pytest.mark.parametrize("arch", ARCHS)
def test_every_head_dim_has_a_legal_default_on_every_arch(arch):
    for head_dim, head_dim_v in itertools.product((1, 8, 40, 100, 192, 255, 256), repeat=2):
        problem = samples.problem(dtype="fp16", head_dim=head_dim, head_dim_v=head_dim_v)
        config = registry.default_config(problem, arch)
        assert registry.why_illegal(config, problem.variant(arch)) is None


def test_the_family_is_a_choice_and_fp16_sums_need_permission():
    def space(**changes):
        return space_of(Case("x", 1, samples.problem(dtype="fp16", **changes)), "sm_90").configs

    assert {config.family for config in space()} == {"prefill_wgmma", "prefill_mma"}
    assert not any(config.knobs.get("fp16_accumulate") for config in space())
    assert any(config.knobs.get("fp16_accumulate") for config in space(accumulate="fp16"))
    assert "only fp16" in space_of(Case("x", 1, samples.problem()), "sm_75").why_empty


def test_run_time_knobs_share_a_cubin():
    problem = samples.problem()
    one = registry.recipe(
        samples.config(tile_order="static", l2_group_mb=8), problem.variant("sm_90")
    )
    other = registry.recipe(samples.config(), problem.variant("sm_90"))
    assert one.spec == other.spec
    assert one.plan != other.plan


@pytest.mark.parametrize("value", ["128; evil()", 127, 128.5, True, [128]])
def test_only_declared_values_can_reach_the_compiler(value):
    with pytest.raises(InputError, match="key_tile cannot be"):
        samples.config(key_tile=value)


@pytest.mark.parametrize(("listed", "searched"), [("", {False}), ("[false, true]", {False, True})])
def test_dependent_launch_is_searched_only_if_the_study_lists_it(tmp_path, listed, searched):
    text = """
        families = ["decode"]
        workload = [{op = "decode", dtype = "bf16", heads = 8, head_dim = 64, kv_len = 999}]
    """
    text += listed and f"space.decode.dependent_launch = {listed}"
    (case,) = load_study(samples.write_study(tmp_path, text)).cases
    assert {c.knobs["dependent_launch"] for c in space_of(case, "sm_90").configs} == searched
