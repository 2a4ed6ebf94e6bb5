import pytest

from attntune.errors import NoGpuError
from attntune.gpu import toolchain


@pytest.mark.parametrize(
    ("nvrtc", "driver", "arch", "words"),
    [
        ("13.0.88", 13000, "sm_75", None),
        ("12.9.86", 12020, "sm_70", None),
        ("12.9.86", 13000, "sm_90", None),
        ("13.0.88", 12080, "sm_90", "Install driver 580 or newer, or install the cu12 extra"),
        ("13.0.88", 13000, "sm_70", "Volta.*cu12"),
    ],
)
def test_a_mismatch_is_named_with_its_cure(monkeypatch, nvrtc, driver, arch, words):
    monkeypatch.setattr(toolchain.nvrtc, "version", lambda: nvrtc)
    monkeypatch.setattr(toolchain.driver, "cuda_version", lambda: driver)
    if words is None:
        assert toolchain.require_compatible(arch) is None
    else:
        with pytest.raises(NoGpuError, match=words):
            toolchain.require_compatible(arch)
