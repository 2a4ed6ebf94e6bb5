import math
from pathlib import Path

import pytest

from attntune import DispatchTable
from attntune.backends import registry
from attntune.backends.base import Config
from attntune.backends.families.estimates import OCTAVE, log2
from attntune.backends.space import space_of
from attntune.dispatch.table import choose, shipped_table
from attntune.errors import InputError
from attntune.gpu.device import GpuKind
from attntune.workloads.study import load_study
from tests.support.samples import H100, H200, config, entry, problem, table, table_file

SHORT, LONG = problem(batch=64, seqlen=576), problem(batch=64, seqlen=4096)
A, B = config(key_tile=96), config(query_tile=256, key_tile=64)
C = config(key_tile=96, stages=3)
TABLE = table([entry(SHORT, A), entry(LONG, B)])


@pytest.mark.parametrize(
    ("changes", "match", "expected"),
    [
        ({}, "exact", A),
        ({"scale": 0.3}, "exact", A),
        ({"seqlen": 570}, "nearest", A),
        ({"seqlen": 3840}, "nearest", B),
        ({"seqlen": 4096, "dtype": "fp16"}, "nearest", B),
        ({"seqlen": 12 << 10, "batch": 1 << 14}, "nearest", B),
        ({"seqlen": 20, "batch": 1}, "default", None),
        ({"causal": True}, "default", None),
        ({"head_dim": 128}, "default", None),
        ({"window": (400, 400)}, "default", None),
        ({"softcap": 30.0}, "default", None),
        ({"tokens": 64 * 576}, "default", None),
        ({"page_size": 16, "seqlen": 4096}, "default", None),
    ],
)
def test_exact_then_nearest_then_default(changes, match, expected):
    asked = problem(**{"batch": 64, "seqlen": 576} | changes)
    choice = choose(TABLE, asked, H100)
    default = registry.default_config(asked, "sm_90")
    assert (choice.match, choice.config, choice.unusable) == (match, expected or default, ())


def test_a_tunes_gain_is_over_the_family_that_an_untuned_call_gets():
    cases = load_study("steps").cases
    in_searches = [space_of(case, "sm_90").default.family for case in cases]
    assert in_searches == [choose(table([]), case.problem, H100).config.family for case in cases]
    assert set(in_searches) == {"prefill_wgmma", "serving_wgmma", "decode"}


def test_a_servers_step_takes_the_nearest_tuned_step_whatever_the_estimate():
    def step(tokens, **changes):
        sizes = {"batch": 40, "seqlen": tokens - 39, "kv_len": 8192, "tokens": tokens}
        return problem(**{"heads": 8, "page_size": 16, "causal": True} | sizes | changes)

    slow = config(step(2000), "prefill_mma")
    own = table([entry(step(2000), slow)])
    assert choose(own, step(1500, batch=25), H100).config == slow
    for other in (step(300), step(1500, heads=16, kv_heads=16)):
        assert choose(own, other, H100).config != slow


PAGED = {"heads": 32, "kv_heads": 8, "head_dim": 128, "causal": True, "page_size": 16}


@pytest.mark.parametrize(
    ("shape", "family"),
    [
        ({"seqlen": 4096}, "prefill_wgmma"),
        ({"seqlen": 4096, "kv_dtype": "e4m3"}, "serving_wgmma"),
        ({"seqlen": 4096, "page_size": 1}, "serving_wgmma"),
        ({"seqlen": 17, "kv_len": 65536}, "serving_wgmma"),
        ({"seqlen": 64, "kv_len": 32768, "page_size": None}, "serving_wgmma"),
        ({"seqlen": 512, "kv_len": 1 << 17, "batch": 32, "tokens": 543}, "serving_wgmma"),
        ({"seqlen": 16, "kv_len": 8192, "batch": 32, "heads": 64}, "serving_wgmma"),
        ({"seqlen": 1, "kv_len": 8192, "batch": 32, "heads": 64, "kv_heads": 1}, "serving_wgmma"),
        ({"seqlen": 1, "kv_len": 8192, "batch": 32}, "decode"),
    ],
)
def test_an_untuned_step_goes_to_the_family_that_suits_it(shape, family):
    assert choose(table([]), problem(**PAGED | shape), H100).config.family == family


@pytest.mark.parametrize(("seqlen", "group_mb"), [(167, 8), (2048, 16)])
def test_short_heads_get_groups_that_stay_in_the_l2(seqlen, group_mb):
    shape = problem(batch=5, seqlen=seqlen, heads=24, kv_heads=24, head_dim=256, causal=True)
    assert choose(table([]), shape, H200).config.knobs["l2_group_mb"] == group_mb


def test_the_short_list_has_a_tall_packed_tile_for_few_queries_over_many_keys():
    shape = problem(batch=26, seqlen=155, kv_len=5376, heads=8, kv_heads=1, head_dim=128)
    knobs = choose(shipped_table(), shape, H200).config.knobs
    assert knobs["pack_heads"]
    assert knobs["query_tile"] > 64


def test_a_dense_prefill_that_nearly_fills_the_gpu_is_not_split():
    shape = problem(batch=2, seqlen=195, kv_len=6902, heads=24, head_dim=256, causal=True)
    assert choose(table([]), shape, H200).config.family == "prefill_wgmma"


def test_a_short_decode_needs_no_merge_through_memory():
    sizes = {"batch": 2, "seqlen": 1, "kv_len": 794, "heads": 8, "kv_heads": 1, "head_dim": 64}
    knobs = choose(shipped_table(), problem(op="decode", **PAGED | sizes), H200).config.knobs
    assert knobs["cluster"] * knobs["warps"] * knobs["key_tile"] >= 794


def test_a_long_decode_avoids_clusters_that_need_a_second_wave():
    sizes = {"batch": 2, "seqlen": 1, "kv_len": 20951, "heads": 12, "kv_heads": 12, "head_dim": 256}
    knobs = choose(table([]), problem(op="decode", **PAGED | sizes), H200).config.knobs
    assert knobs["cluster"] <= 2


def test_a_farther_entry_wins_where_the_nearest_would_start_one_more_wave():
    def shape(heads):
        return problem(heads=heads, seqlen=768, kv_len=1536, head_dim=128)

    short, tall = (
        config(shape(1), query_tile=rows, key_tile=64, query_source="smem") for rows in (128, 192)
    )
    tuned = table([entry(shape(22), short), entry(shape(33), tall)])
    assert choose(tuned, shape(21), H100).config == short  # 126 tiles on 132 SMs
    assert choose(tuned, shape(23), H100).config == tall  # 138 short ones, or 92 tall
    assert choose(table([entry(shape(22), short)]), shape(23), H100).match == "default"


def test_prefills_and_decodes_never_share_entries():
    few, more = (problem(seqlen=n, kv_len=4096, page_size=16) for n in (16, 17))
    for tuned, asked, family in ((few, more, "decode"), (more, few, "prefill_wgmma")):
        choice = choose(table([entry(tuned, config(tuned, family))]), asked, H100)
        assert (choice.match, choice.config.family != family) == ("default", True)


def test_a_decode_without_a_hint_gets_a_config_for_its_batch_that_suits_short_caches_too():
    def decode(batch, kv_len):
        shape = {"heads": 32, "kv_heads": 8, "head_dim": 128, "page_size": 16}
        return problem(op="decode", seqlen=1, batch=batch, kv_len=kv_len, **shape)

    long, eight = (config(decode(1, 1), "decode", warps=8, cluster=size) for size in (1, 2))
    tuned = table([entry(decode(1, 32768), long), entry(decode(8, 3000), eight)])
    assert choose(tuned, decode(8, 4000), H100).match == "exact"
    assert choose(tuned, decode(8, 128 << 10), H100).config == eight
    assert choose(tuned, decode(1, 128 << 10), H100).config.knobs["cluster"] == 8


def test_the_integer_logarithm_is_right():
    for number in (*range(1, 300), 10**9 + 7, 3**39):
        assert 0 <= OCTAVE * math.log2(number) - log2(number) < 1.001


def test_the_users_table_lies_over_the_one_below():
    layered = table([entry(SHORT, B)], below=TABLE)
    assert choose(layered, SHORT, H100).config == B
    assert choose(layered, LONG, H100).match == "exact"


@pytest.mark.parametrize(
    ("replayed", "time_us", "expected"), [(True, 11, A), (True, 9, B), (False, 11, B)]
)
def test_only_a_replay_gives_way_to_a_faster_entry_below(replayed, time_us, expected):
    layered = table([entry(SHORT, B, replayed=replayed, time_us=time_us)], below=TABLE)
    assert choose(layered, SHORT, H100).config == expected


def test_an_unlisted_kind_borrows_from_its_architecture_and_says_so():
    choice = choose(TABLE, SHORT, H200)
    assert (choice.config, choice.borrowed) == (A, True)
    assert "borrowed from NVIDIA H100" in choice.reason
    own = table([entry(problem(batch=64, seqlen=570), C)], H200, below=TABLE)
    assert choose(own, SHORT, H200).config == C
    with pytest.raises(InputError, match="not on sm_60"):
        choose(TABLE, SHORT, GpuKind("NVIDIA P100", "6.0", 56))


def over_shipped(entries, gpu, shipped, shipped_gpu):
    below = DispatchTable(Path("shipped.json"), table_file(shipped, shipped_gpu), None)
    return table(entries, gpu, below)


def test_tuning_one_shape_hides_no_shipped_entry_of_a_kind_with_as_many_sms():
    own, asked = problem(batch=64, seqlen=1536), (SHORT, problem(batch=64, seqlen=3840))
    shipped = [entry(SHORT, A), entry(own, A), entry(LONG, B)]
    layered = over_shipped([entry(own, C)], H100, shipped, H200)
    assert [choose(layered, each, H100).config for each in (*asked, own)] == [A, B, C]
    assert "borrowed from NVIDIA H200" in choose(layered, SHORT, H100).reason

    smaller = GpuKind("NVIDIA H100 PCIe", "9.0", 114)
    layered = over_shipped([entry(own, C)], smaller, shipped, H200)
    assert not any(choose(layered, each, smaller).borrowed for each in asked)


def test_the_users_entry_for_such_a_kind_comes_before_a_shipped_one_that_it_lends():
    layered = over_shipped([entry(SHORT, C)], H200, [entry(SHORT, A)], H200)
    assert choose(layered, SHORT, H100).config == C
    own_kind = over_shipped([entry(SHORT, C)], H200, [entry(SHORT, A)], H100)
    assert choose(own_kind, SHORT, H100).config == A


def test_a_stale_entry_is_reported_and_still_used_with_todays_knobs():
    old = Config(A.family, {"key_tile": 96, "removed_since": 3})
    choice = choose(table([entry(SHORT, old, source_hash="older")]), SHORT, H100)
    assert (choice.config, choice.stale) == (A, True)
    assert "stale" in choice.reason
    assert not choose(TABLE, SHORT, H100).stale


@pytest.mark.parametrize(
    "edited",
    [
        Config(A.family, A.knobs | {"key_tile": 192}),
        Config(A.family, A.knobs | {"key_tile": "64\n#error"}),
        Config("no_such_family", A.knobs),
    ],
)
def test_an_entry_that_cannot_run_is_passed_over_with_a_note(edited):
    choice = choose(
        table([entry(SHORT, edited), entry(problem(batch=64, seqlen=570), C)]), SHORT, H100
    )
    assert (choice.match, choice.config) == ("nearest", C)
    assert SHORT.label in choice.unusable[0]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[:-20], "not valid JSON"),
        (lambda text: "[]", "no schema_version"),
        (lambda text: text.replace('"schema_version":2', '"schema_version":3'), "Upgrade"),
        (lambda text: text.replace('"batch":64', '"batch":0'), "gpus.0.entries.0.problem"),
        (lambda text: text.replace('"sm_count":132', '"sm_count":0'), "at least one SM"),
        (lambda text: text.replace('"9.0"', '"9.0 -I/"'), "compute capability"),
        (lambda text: text.replace('"heads"', '"casual":true,"heads"'), "casual"),
    ],
)
def test_a_damaged_table_gets_a_clear_error(tmp_path, spoil, words):
    path = tmp_path / "dispatch.json"
    path.write_text(spoil(table_file([entry(SHORT, A)]).model_dump_json()))
    with pytest.raises(InputError, match=words):
        DispatchTable.load(path)


def test_whole_numbers_that_another_tool_saved_as_floats_stay_numbers(tmp_path):
    one = config(key_tile=96, l2_group_mb=0)
    text = table_file([entry(SHORT, one)]).model_dump_json()
    floated = text.replace('"l2_group_mb":0', '"l2_group_mb":0.0')
    assert floated != text
    (tmp_path / "dispatch.json").write_text(floated)
    choice = choose(DispatchTable.load(tmp_path), SHORT, H100)
    assert (choice.match, choice.config, choice.unusable) == ("exact", one, ())


def test_a_missing_table_is_an_error_and_not_the_default(tmp_path):
    with pytest.raises(InputError, match="no dispatch table"):
        DispatchTable.load(tmp_path / "nothing.json")
