"""Mask patterns and a bias in a study."""

import numpy as np
import pytest

from attntune.analysis import labels
from attntune.analysis.throughput import points_of
from attntune.analysis.views.curves import curves
from attntune.errors import InputError
from attntune.workloads import masks
from attntune.workloads.keys import problem_of, study_keys
from attntune.workloads.study import load_study
from tests.support import folders, samples
from tests.support.views import Page, selected


def problems(folder, **keys):
    keys = {"dtype": '"bf16"', "heads": 2, "head_dim": 64, "batch": 3, "seqlen": 96} | keys
    lines = "".join(f"{key} = {value}\n" for key, value in keys.items())
    return [
        c.problem for c in load_study(samples.write_study(folder, f"[[workload]]\n{lines}")).cases
    ]


def booleans(problem):
    pattern = masks.pattern_of(problem)
    return np.concatenate(list(pattern.pieces())).reshape(pattern.shape)


@pytest.mark.parametrize(
    "band", [{}, {"causal": "true"}, {"window": [20, 7], "kv_len": 144}, {"kv_len": 60}]
)
@pytest.mark.parametrize(
    "mask",
    [
        "documents(5)",
        "prefix(30)",
        "neighbourhood(12, 3)",
        "blocks(30%, 16)",
        "padding(0.4)",
        "file(m.npy)",
    ],
)
def test_flops_count_the_pairs_that_are_kept(tmp_path, monkeypatch, mask, band):
    monkeypatch.setattr(masks, "_BOOLEANS_AT_ONCE", 1000)
    kv_len = band.get("kv_len", 96)
    np.save(tmp_path / "m.npy", np.random.default_rng(0).random((2, 96, kv_len)) < 0.3)
    (problem,) = problems(tmp_path, mask=f'"{mask}"', **band)
    ahead, (left, right) = np.arange(kv_len) - np.arange(96)[:, None] - kv_len + 96, problem.sides
    kept = np.broadcast_to(
        booleans(problem) & (ahead >= -left) & (ahead <= right), (3, 2, 96, kv_len)
    )
    assert 0 < kept.mean() < 1
    assert problem.flops == pytest.approx(4 * 64 * kept.sum(), abs=4 * 64)
    assert problem_of(study_keys(problem)) == problem


def test_what_the_patterns_keep(tmp_path):
    def keys_of(mask, query):
        return np.flatnonzero(
            booleans(problems(tmp_path, mask=f'"{mask}"')[0])[0, 0, query]
        ).tolist()

    assert keys_of("prefix(30)", 3) == list(range(30))
    assert keys_of("prefix(0)", 40) == list(range(41))
    assert keys_of("neighbourhood(12, 3)", 17) == [4, 5, 6, 16, 17, 18, 28, 29, 30]
    assert keys_of("neighbourhood(12, 3)", 95) == [69, 70, 71, 81, 82, 83, 93, 94, 95]
    documents = {tuple(keys_of("documents(4)", query)) for query in range(0, 96, 2)}
    assert sorted(key for each in documents for key in each) == list(range(96))
    assert len(documents) == len({len(each) for each in documents}) == 4


@pytest.mark.parametrize(
    ("key", "spellings"),
    [
        ("mask", ["blocks(0.2, 16)", " Blocks ( 20%,16 ) ", "blocks(20 %; 16)"]),
        ("mask", ["neighbourhood(12, 3)", "neighborhood(12,3)"]),
        ("mask", ["none", "off"]),
        ("bias", ["1,h,q,k", "true", "[1, H, Q, K]", "1 x h x q x k"]),
    ],
)
def test_spellings_of_one_thing_agree(tmp_path, key, spellings):
    assert len(set(problems(tmp_path, **{key: spellings}))) == 1


@pytest.mark.parametrize(
    ("keys", "complaint"),
    [
        ({"mask": '"document(3)"'}, "not a mask pattern.*documents"),
        ({"mask": '"documents"'}, r"form of \"documents\(12\)\""),
        ({"mask": '"causal"'}, "write causal = true"),
        ({"mask": '"documents(97)"'}, "do not fit"),
        ({"mask": '"blocks(20, 16)"'}, "not a share"),
        ({"mask": '"blocks(20%, 1)"'}, "at least 16"),
        ({"mask": '"neighbourhood(7, 3)"'}, "no image"),
        ({"mask": '"prefix(9)"', "seqlen": '"1M"'}, "limited to"),
        ({"mask": '"file(missing.npy)"'}, "missing.npy cannot be read"),
        ({"mask": '"file(study.toml)"'}, "no .npy file"),
        ({"mask": '"file(unclosed.npy)"'}, "is damaged"),
        ({"mask": '"file(negative.npy)"'}, "is damaged"),
        ({"mask": '"file(floats.npy)"'}, r"holds float64 \(96,\)"),
        ({"mask": '"file(short.npy)"'}, r"broadcast to \(3, 2, 96, 96\)"),
        ({"mask": '"file(nothing.npy)"'}, "leaves no query any key"),
        ({"mask": '"prefix(9)"', "page_size": 16}, "dense batches"),
        ({"bias": '"q,k,h"'}, "not the axes of a bias"),
    ],
)
def test_mistakes_are_named(tmp_path, keys, complaint):
    for name, saved in (("floats", np.ones(96)), ("short", np.ones(95, bool)), ("nothing", False)):
        np.save(tmp_path / name, saved)
    whole = (tmp_path / "short.npy").read_bytes()
    for name, shape in (("unclosed", b"(95,    "), ("negative", b"(-950,)}")):
        (tmp_path / f"{name}.npy").write_bytes(whole.replace(b"(95,), }", shape))
    with pytest.raises(InputError, match=complaint):
        problems(tmp_path, **keys)


def test_patterns_have_their_own_labels_and_share_a_table_entry(tmp_path):
    np.save(tmp_path / "mine.npy", np.tri(96, dtype=bool))
    patterns = ["documents(5)", "file(mine.npy)"]
    first, second = problems(tmp_path, mask=patterns, causal="true", bias='"b,1,1,k"')
    assert [labels.mask(p) for p in (first, second, first.key)] == [
        *("documents(5) causal", "file(mine.npy) causal", "masked causal")
    ]
    assert labels.features(first) == ("a bias b,1,1,k",)
    assert first.label != second.label and first.key == second.key


def test_each_pattern_is_drawn_apart_even_without_its_file(tmp_path):
    np.save(saved := tmp_path / "mine.npy", np.array([True, False]).reshape(2, 1, 1))
    found = problems(tmp_path, mask=["prefix(9)", "file(mine.npy)"], seqlen=[96, 48])
    folders.write(tmp_path / "r", [folders.benched(p, 10, flex=20) for p in found], kind="bench")
    saved.unlink()
    points = points_of(*selected(tmp_path / "r").suites)
    assert max(point.tflops for point in points) == pytest.approx(found[0].flops / 1e7)
    drawn = " ".join(figure.to_json() for figure in Page(curves(points)).figures)
    assert all(words in drawn for words in ("prefix(9)", "file(mine.npy)", "FlexAttention"))
