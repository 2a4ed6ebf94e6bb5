"""Errors and caps in the commands' output."""

import json
from types import SimpleNamespace

import pytest

from attntune.cli import bench
from attntune.search import runners
from attntune.store.records import PeerResult
from tests.support import caps, samples
from tests.support.cli import invoke


def test_check_shows_the_cap(capsys, tmp_path):
    path = samples.write_study(tmp_path, caps.study("2.5%"))
    assert "2.5%" in invoke(capsys, "check", path)[1]
    (problem,) = json.loads(invoke(capsys, "check", path, "--json")[1])["problems"]
    assert problem["max_error"] == 0.025


@pytest.mark.usefixtures("untuned")
@pytest.mark.parametrize(
    ("cap", "status", "words"),
    [
        (None, 0, "Failed candidates: none"),
        ("3%", 0, "over max_error: 8"),
        ("1%", 1, 'the least error found is 2%; raise max_error to "2%"'),
    ],
)
def test_tune_shows_errors_under_a_cap(capsys, tmp_path, monkeypatch, cap, status, words):
    monkeypatch.setattr(runners, "device_count", lambda: 1)
    monkeypatch.setattr(runners, "_local_runners", lambda *_: [caps.TradingRunner()])
    path = samples.write_study(tmp_path, caps.study(cap))
    ended, output, _ = invoke(capsys, "tune", path, "--results", tmp_path)
    assert (ended, words in output, " Error " in output) == (status, True, cap is not None)


@pytest.mark.parametrize(("key_tile", "status"), [(96, 0), (128, 1)])
def test_bench_shows_all_errors_and_fails_over_the_cap(
    capsys, tmp_path, monkeypatch, key_tile, status
):
    peer = PeerResult(name="fa3", timing=samples.timing(250), relative_error=0.00213)
    result = caps.result(key_tile=key_tile, peers=(peer,))
    runner = SimpleNamespace(
        run=lambda case: result, bandwidth_gbs=lambda: None, compile_ahead=list
    )
    monkeypatch.setattr(bench, "open_device", lambda _: SimpleNamespace(kind=samples.H100))
    monkeypatch.setattr(bench, "environment_of", lambda *_: samples.environment())
    monkeypatch.setattr(bench, "Bench", lambda *_: runner)
    path = samples.write_study(tmp_path, caps.study("3%"))
    ended, output, _ = invoke(capsys, "bench", path, "--device", 0, "--results", tmp_path)
    assert "fa3 error" in output and "0.213%" in output
    assert (ended, "its error is 5%, and max_error is 3%" in output) == (status, bool(status))
