import re

import pytest

from attntune.backends.space import load_checked_study
from attntune.errors import InputError
from attntune.workloads import values
from attntune.workloads.study import load_study
from tests.support.samples import problem, write_study

STUDY = """name = "café"
budget = "10m"

[[workload]]
dtype = "bf16"
heads = 32
head_dim = 128
seqlen = 512

[[workload]]
name = "llama"
dtype = "bf16"
heads = 32
kv_heads = 8
head_dim = 128
causal = true
batch = [1, 4]
seqlen = [512, "8k", 512]
"""


def test_lists_multiply_out_and_keys_have_defaults(tmp_path):
    study = load_study(write_study(tmp_path, STUDY))
    assert (study.name, study.budget_s) == ("café", 600)
    assert study.cases[0].problem == problem(seqlen=512, heads=32, head_dim=128)
    assert [case.name for case in study.cases] == [
        "bf16-b1-s512-h32-d128-full",
        *(f"llama-b{batch}-s{seqlen}" for batch in (1, 4) for seqlen in (512, 8192)),
    ]
    assert study.cases[-1].problem.kv_len == 8192


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    path = tmp_path / "windows.toml"
    path.write_bytes(STUDY.replace("\n", "\r\n").encode(encoding))
    study, plain = load_study(path), load_study(write_study(tmp_path, STUDY))
    assert study.name == "café"
    assert [case.problem for case in study.cases] == [case.problem for case in plain.cases]


@pytest.mark.parametrize(
    ("parser", "spellings", "meaning"),
    [
        (values.dtype, ["BF16", "bfloat16", " torch.bfloat16"], "bf16"),
        (values.dtype, ["FP16", "float16", "half"], "fp16"),
        (values.count, [8192, 8192.0, "8192", "8k", "8 K", "8Ki"], 8192),
        (values.count, ["1.5k"], 1536),
        (values.switch, [True, "True", "yes", 1], True),
        (values.duration_s, [5400, "5400", "90m", "90 min", "1.5h", "1h 30m"], 5400),
    ],
)
def test_usual_spellings(parser, spellings, meaning):
    assert [parser(spelling) for spelling in spellings] == [meaning] * len(spellings)


@pytest.mark.parametrize(
    ("parser", "bad"),
    [
        (values.count, [0, -1, 1.5, True, "8,192", "1.024", "k", float("inf"), "9" * 400]),
        (values.duration_s, [0, -5, "10 parsecs", "10ms", "m", "", float("nan")]),
        (values.weight, [0, -1, "heavy", float("inf")]),
        (values.name, ["", "\x1b[2J", ["a"]]),
    ],
)
def test_what_cannot_be_meant_is_refused(parser, bad):
    for value in bad:
        with pytest.raises(InputError):
            parser(value)


@pytest.mark.parametrize(
    ("old", "new", "place", "words"),
    [
        ("kv_heads", "kv_head", ":14: workload 2, kv_head", "Did you mean 'kv_heads'?"),
        ('dtype = "bf16"', 'dtype = "bf61"', ":5: workload 1, dtype", "Did you mean 'bf16'?"),
        ("budget", "budgte", ":2: budgte", "Did you mean 'budget'?"),
        ("[[workload]]", "[[workloads]]", ":4: workloads", "Did you mean 'workload'?"),
        ("kv_heads = 8", "kv_heads = 5", ":10: workload 2", "whole multiple"),
        ("heads = 32\n", "", ":4: workload 1", "heads must be given"),
        ("[1, 4]", "[]", ":17: workload 2, batch", "empty"),
        ("causal = true", "causal = True", ":16", "lower case"),
        ('name = "café"', "schema_version = 2\nnew = 1", ":1: schema_version", "Upgrade"),
        ('name = "café"', 'families = ["prefill_wgma"]', ":1: families", "'prefill_wgmma'?"),
        (
            '"10m"',
            '"10m"\n[space.prefil_wgmma]',
            ":3: space, prefil_wgmma",
            "Did you mean 'prefill_wgmma'?",
        ),
        (
            '"8k", 512]',
            '"8k"]\n[workload.space.prefill_wgmma]\nstage = 2',
            ":20: workload 2, space, prefill_wgmma, stage",
            "Did you mean 'stages'?",
        ),
        (
            '"10m"',
            '"10m"\nspace.prefill_wgmma.tile_order = "dinamic"',
            ":3: space, prefill_wgmma, tile_order",
            "Did you mean 'dynamic'?",
        ),
    ],
)
def test_a_mistake_gets_its_file_its_place_and_a_remedy(tmp_path, old, new, place, words):
    path = write_study(tmp_path, STUDY.replace(old, new, 1))
    with pytest.raises(InputError, match=re.escape(f"{path}{place}: ")) as error:
        load_checked_study(path)
    assert words in str(error.value)


def test_a_huge_study_is_refused_before_it_is_multiplied_out(tmp_path):
    lists = "".join(f"{key} = {list(range(1, 1001))}\n" for key in ("batch", "seqlen", "heads"))
    path = write_study(tmp_path, f'[[workload]]\ndtype = "bf16"\nhead_dim = 64\n{lists}')
    with pytest.raises(InputError, match="1,000,000,000 problems"):
        load_study(path)


def test_names_stay_unique(tmp_path):
    workload = '[[workload]]\nname = "{}"\ndtype = "bf16"\nheads = 1\nhead_dim = 64\nseqlen = 1\n'
    text = "".join(map(workload.format, ("a", "a#2", "a", "a")))
    assert len({case.name for case in load_study(write_study(tmp_path, text)).cases}) == 4


def test_shipped_studies_are_found_by_name():
    sizes = {name: len(load_study(name).cases) for name in ("quick", "grid", "models")}
    assert sizes == {"quick": 6, "grid": 18, "models": 12}
    with pytest.raises(InputError, match="Did you mean 'quick'"):
        load_study("quik")


SERVING = 'workload = [{dtype = "bf16", heads = 2, head_dim = 64, %s}]'


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            'op = "Decode", kv_len = "4k", page_size = 16, kv_dtype = ["FP8", "bf16"]',
            [
                {"op": "decode", "seqlen": 1, "kv_len": 4096, "causal": True, "page_size": 16} | own
                for own in ({"kv_dtype": "e4m3"}, {})
            ],
        ),
        (
            'seqlens = [3, 0, "1k"]',
            [{"batch": 3, "seqlen": 1024, "seqlens": (3, 0, 1024), "kv_lens": (3, 0, 1024)}],
        ),
        (
            "seqlens = [40, 1], kv_len = 90",
            [{"batch": 2, "seqlen": 40, "seqlens": (40, 1), "kv_len": 90}],
        ),
        ("seqlen = 256, window = [127, 0]", [{"window": (127, 0)}]),
        ("seqlen = 256, window = [[8, 8], [-1, -1]]", [{"window": (8, 8)}, {}]),
    ],
)
def test_serving_keys(tmp_path, keys, expected):
    cases = load_study(write_study(tmp_path, SERVING % keys)).cases
    assert [case.problem for case in cases] == [problem(**own) for own in expected]


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ('op = "decode", seqlen = 4', "kv_len must be given"),
        ('op = "decode", seqlen = 4096, kv_len = 4096', "up to 16 query tokens"),
        ("seqlen = 256, window = 128", r"Write \[left, right\]"),
        ("seqlens = [5, 6], batch = 3", "2 lengths for a batch of 3"),
        ("seqlens = 5", "not a list of lengths"),
        ('seqlen = 256, kv_dtype = "fp16"', "same as dtype"),
        ("seqlen = 256, page_size = 48", "power of two"),
    ],
)
def test_serving_keys_that_make_no_sense(tmp_path, keys, words):
    with pytest.raises(InputError, match=words):
        load_study(write_study(tmp_path, SERVING % keys))


@pytest.mark.parametrize("part", ["a.", '"a\\"b" . ', "'a'."])
@pytest.mark.parametrize("line", ["{}z = 1", "[{}z]", "x = {{{}z = 1}}"])
def test_a_key_of_too_many_parts_is_refused_unparsed(tmp_path, part, line):
    with pytest.raises(InputError, match=":2: a key is over the limit of 32 parts"):
        load_study(write_study(tmp_path, "\n" + line.format(part * 33)))


def test_long_lines_are_read(tmp_path):
    """A regular expression that backtracks would not finish."""
    spaces = " " * 300_000
    text = f'{spaces}\n# {"." * 300_000}\nmax_error = "3{spaces}%"\n{STUDY}'
    assert load_study(write_study(tmp_path, text)).cases[0].max_error == 0.03
