import pytest

from attntune import DispatchTable
from attntune.dispatch.table import choose
from attntune.errors import InputError
from attntune.families import registry
from attntune.families.base import Config
from attntune.gpu.device import GpuKind
from tests.support.samples import H100, H200, config, entry, problem, table, table_file

SHORT, LONG = problem(seqlen=512), problem(seqlen=4096)
A, B = config(key_tile=64), config(key_tile=96)
TABLE = table([entry(SHORT, A), entry(LONG, B)])


@pytest.mark.parametrize(
    ("changes", "match", "expected"),
    [
        ({"seqlen": 512}, "exact", A),
        ({"seqlen": 512, "scale": 0.3}, "exact", A),
        ({"seqlen": 700}, "nearest", A),
        ({"seqlen": 3000}, "nearest", B),
        ({"seqlen": 4096, "dtype": "fp16"}, "nearest", B),
        ({"seqlen": 65536}, "default", None),
        ({"seqlen": 512, "causal": True}, "default", None),
        ({"seqlen": 512, "head_dim": 128}, "default", None),
        ({"seqlen": 512, "window": (400, 400)}, "default", None),
        ({"seqlen": 512, "tokens": 512}, "default", None),
        ({"seqlen": 512, "page_size": 16}, "nearest", A),
        ({"seqlen": 512, "page_size": 1}, "default", None),
    ],
)
def test_exact_then_nearest_then_default(changes, match, expected):
    choice = choose(TABLE, problem(**changes), H100)
    default = registry.preferred_family(problem(**changes), "sm_90").default(
        problem(**changes), "sm_90"
    )
    assert (choice.match, choice.config) == (match, expected or default)


def test_a_decode_without_a_hint_gets_the_entry_for_its_batch():
    def decode(batch, kv_len):
        return problem(op="decode", seqlen=1, batch=batch, kv_len=kv_len, page_size=16)

    one, eight = (config(decode(1, 1), "decode", cluster=size) for size in (8, 2))
    tuned = table([entry(decode(1, 32768), one), entry(decode(8, 3000), eight)])
    assert choose(tuned, decode(8, 4000), H100).match == "exact"
    assert choose(tuned, decode(8, 128 << 10), H100).config == eight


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
    own = table([entry(problem(seqlen=600), B)], H200, below=TABLE)
    assert choose(own, SHORT, H200).config == B
    with pytest.raises(InputError, match="not on sm_60"):
        choose(TABLE, SHORT, GpuKind("NVIDIA P100", "6.0", 56))


def test_a_stale_entry_is_reported_and_still_used_with_todays_knobs():
    old = Config(A.family, {"key_tile": 64, "removed_since": 3})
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
    choice = choose(table([entry(SHORT, edited), entry(problem(seqlen=600), B)]), SHORT, H100)
    assert (choice.match, choice.config) == ("nearest", B)
    assert SHORT.label in choice.unusable[0]


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda text: text[:-20], "not valid JSON"),
        (lambda text: "[]", "no schema_version"),
        (lambda text: text.replace('"schema_version":1', '"schema_version":2'), "Upgrade"),
        (lambda text: text.replace('"batch":1', '"batch":0'), "gpus.0.entries.0.problem"),
        (lambda text: text.replace('"causal"', '"casual"'), "casual"),
    ],
)
def test_a_damaged_table_gets_a_clear_error(tmp_path, spoil, words):
    path = tmp_path / "dispatch.json"
    path.write_text(spoil(table_file([entry(SHORT, A)]).model_dump_json()))
    with pytest.raises(InputError, match=words):
        DispatchTable.load(path)


def test_a_missing_table_is_an_error_and_not_the_default(tmp_path):
    with pytest.raises(InputError, match="no dispatch table"):
        DispatchTable.load(tmp_path / "nothing.json")
