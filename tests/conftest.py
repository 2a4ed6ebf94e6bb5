import functools
import os
import shutil
import sys

import pytest

from attntune import paths
from attntune.backends import registry
from attntune.backends.families.family import Family
from attntune.dispatch import table
from attntune.dispatch.schema import TableFile
from attntune.errors import NoGpuError
from attntune.gpu import driver, loader
from attntune.gpu import nvrtc as gpu_nvrtc
from attntune.gpu.device import open_device
from attntune.runtime import plans
from tests.emulator.switch import emulated

_BENCHES = ("test_fixture.py", "test_backward_fixture.py")


@functools.cache
def why_no_gpu():
    try:
        registry.require_supported(open_device(0).kind)
    except NoGpuError as error:
        return f"needs a GPU: {error}"
    return None


def _emulated_too(item):
    """`EMULATE_ALL=1` gives the emulator the larger cases too, which takes a while."""
    able = item.path.parent.name == "contract" or item.path.name in _BENCHES
    return os.environ.get("EMULATE_ALL") and able and not item.get_closest_marker("large")


def _needs_gpu(item):
    return item.get_closest_marker("gpu") or item.get_closest_marker("hopper")


def pytest_runtest_setup(item):
    if _emulated_too(item):
        return
    if _needs_gpu(item) and why_no_gpu():
        pytest.skip(why_no_gpu())
    if item.get_closest_marker("hopper") and open_device(0).kind.arch != "sm_90":
        pytest.skip("needs a Hopper GPU")


def _fail_if_skipped(report):
    """`FAIL_ON_SKIP=1`, which CI sets, keeps a missing library or tool from hiding tests."""
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("FAIL_ON_SKIP"):
        report.outcome = "failed"
        report.longrepr = f"{report.longrepr[2]}. Only tests marked gpu or hopper may skip in CI."
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    return report if _needs_gpu(item) else _fail_if_skipped(report)


@pytest.fixture(autouse=True)
def _clean_environment(monkeypatch):
    """The user's table stays out, and child processes import the attntune under test."""
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, sys.path)))
    monkeypatch.delenv("ATTNTUNE_TABLE", raising=False)


@pytest.fixture(autouse=True)
def _one_kernel_a_call(request, monkeypatch):
    """A first call loads the kernels for all sizes, which most tests would only wait for."""
    if not request.node.get_closest_marker("loads_variant"):
        monkeypatch.setattr(plans, "load_variant", lambda *_: None)


@pytest.fixture(autouse=True)
def _no_cubin_stays(monkeypatch):
    """Loading an exported folder keeps its helper kernels, and those of some tests are hollow."""
    monkeypatch.setattr(loader, "cubins", {})
    monkeypatch.setattr(loader, "slow", set())


@pytest.fixture(autouse=True)
def _no_backend_stays_registered(monkeypatch):
    monkeypatch.setattr(registry, "_users", {})


@pytest.fixture
def untuned(monkeypatch):
    """Nothing is shipped, and a family has one default at any size, as scripted GPUs expect."""
    empty = table.DispatchTable(paths.table_in(paths.REFERENCE), TableFile(), None)
    standards = Family.standards
    monkeypatch.setattr(table, "shipped_table", lambda: empty)
    monkeypatch.setattr(Family, "standards", lambda *arguments: standards(*arguments)[:1])


@pytest.fixture
def emulator(nvrtc, monkeypatch):
    if not shutil.which("g++"):
        pytest.skip("needs g++, to run kernels on the CPU")
    with emulated() as device:
        yield device
        monkeypatch.undo()  # later, it would put the emulator's stand-ins back


@pytest.fixture
def device(request):
    """The GPU, or the emulator where there is none."""
    if why_no_gpu():
        return request.getfixturevalue("emulator")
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
