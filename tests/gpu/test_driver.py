import pytest

from attntune.errors import NoGpuError
from attntune.gpu import driver


@pytest.mark.parametrize("status", [None, 34, 100])
def test_no_hardware(machine, status):
    machine(status, hardware=False)
    with pytest.raises(driver.NoHardwareError):
        driver.api()


@pytest.mark.parametrize(
    ("state", "words"),
    [
        ((None, True), "libcuda.so.1"),
        ((803, True), "nvidia-smi"),
        ((803, False), "nvidia-smi"),
        ((0, True, 12040), "supports CUDA 12.4"),
    ],
)
def test_a_broken_driver_is_not_taken_for_missing_hardware(machine, state, words):
    machine(*state)
    with pytest.raises(NoGpuError, match=words) as error:
        driver.api()
    assert not isinstance(error.value, driver.NoHardwareError)


def test_hidden_gpus(machine, monkeypatch):
    machine(100, hardware=True)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(NoGpuError, match="hides every GPU"):
        driver.api()


def test_only_nvidias_display_devices_are_gpus(tmp_path, monkeypatch):
    monkeypatch.setattr(driver, "_PCI_DEVICES", tmp_path)
    monkeypatch.setattr(driver, "_DEVICE_FILES", tmp_path)
    found = []
    for slot, ids in enumerate(
        [("0x8086", "0x030000"), ("0x10de", "0x040300"), ("0x10de", "0x030200")]
    ):
        (tmp_path / str(slot)).mkdir()
        for name, value in zip(("vendor", "class"), ids, strict=True):
            (tmp_path / str(slot) / name).write_text(f"{value}\n")
        found.append(driver.has_nvidia_hardware())
    assert found == [False, False, True]
