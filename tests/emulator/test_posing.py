import pytest

from attntune.gpu import driver, nvrtc
from tests.support.pinned import why_no_ptx


@pytest.mark.parametrize(
    ("version", "supported", "runs"),
    [("13.0.88", 13000, True), ("12.9.86", 13000, True), ("13.5.79", 13000, False)],
)
def test_a_gpu_runs_older_code_only_if_its_driver_reads_the_ptx(
    monkeypatch, version, supported, runs
):
    monkeypatch.setattr(driver, "api", object)
    monkeypatch.setattr(driver, "cuda_version", lambda: supported)
    monkeypatch.setattr(nvrtc, "version", lambda: version)
    assert (why_no_ptx() is None) == runs


def test_the_emulator_runs_older_code_with_any_nvrtc(emulator, monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: "13.5.79")
    assert why_no_ptx() is None
