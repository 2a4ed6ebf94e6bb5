import functools
import os
import sys

import pytest

from attntune.errors import NoGpuError
from attntune.families import registry
from attntune.gpu import driver
from attntune.gpu import nvrtc as gpu_nvrtc
from attntune.gpu.device import open_device


@functools.cache
def why_no_gpu():
    try:
        registry.require_supported(open_device(0).kind)
    except NoGpuError as error:
        return f"needs a Hopper GPU: {error}"
    return None


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and why_no_gpu():
        pytest.skip(why_no_gpu())


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    """The user's table stays out, and child processes import the attntune under test."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, sys.path)))
    monkeypatch.delenv("ATTNTUNE_TABLE", raising=False)


@pytest.fixture
def device():
    device = open_device(0)
    device.make_current()
    return device


@pytest.fixture
def nvrtc():
    try:
        return gpu_nvrtc.version()
    except NoGpuError as error:
        pytest.skip(f"needs NVRTC: {error}")


@pytest.fixture
def machine(monkeypatch):
    """Pretends to be a machine on which cuInit gives `status`; None is one without the library."""

    def become(status, hardware, version=13000):
        started = None if status is None else (status, version)
        monkeypatch.setattr(driver, "_initialize", lambda: started)
        monkeypatch.setattr(driver, "has_nvidia_hardware", lambda: hardware)
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
        driver.api.cache_clear()

    yield become
    driver.api.cache_clear()
