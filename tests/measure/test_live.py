"""How the live rig turns what its worker does into outcomes. The worker here is scripted."""

from types import SimpleNamespace

import pytest

from attntune.errors import AttntuneError, CudaError, OutOfMemoryError
from attntune.gpu import driver
from attntune.gpu.sources import shipped_tree
from attntune.measure import live, sustained
from attntune.measure.bounds import Verdict
from attntune.measure.station import Evaluation, Station
from attntune.measure.timer import Race
from attntune.measure.worker import WorkerTimeoutError
from tests.support import samples

PROBLEM = samples.problem()
GOOD, FLAKY = samples.config(l2_group_mb=0), samples.config(l2_group_mb=8)


class ScriptedWorker:
    def __init__(self, *_):
        self.stops, self.fault, self.setup_fault = 0, None, None

    def call(self, method, *arguments, timeout_s):
        if method is Station.clear:
            return 10 << 30
        if method is Station.prepare:
            if self.setup_fault:
                raise self.setup_fault
            return None
        programs, self.protocol = arguments[1:]
        if any(program.plan.rule.l2_group_bytes for program in programs):
            if isinstance(self.fault, Verdict):
                return Evaluation([self.fault] * len(programs), None)
            raise self.fault
        timings = [samples.timing(100 + index) for index in range(len(programs))]
        return Evaluation([Verdict(0.002)] * len(programs), Race(timings, None))

    def stop(self):
        self.stops += 1


@pytest.fixture
def rig(monkeypatch, nvrtc):
    monkeypatch.setattr(driver, "cuda_version", lambda: 13000)
    monkeypatch.setattr(live, "Worker", ScriptedWorker)
    card = SimpleNamespace(kind=samples.H100, uuid="GPU-0", ordinal=0, l2_bytes=50 << 20)
    rig = live.LiveRig(card, shipped_tree())
    yield rig
    rig.close()


@pytest.mark.parametrize(
    ("fault", "outcome", "stops"),
    [
        (CudaError("illegal address"), "crashed", 0),
        (WorkerTimeoutError("no answer"), "timed_out", 0),
        (Verdict(0.5, "relative error"), "wrong", 0),
        (Verdict(0.0, "wrote out of bounds", wrote_out_of_bounds=True), "wrong", 1),
    ],
)
def test_each_fault_has_its_outcome_and_no_timing(rig, fault, outcome, stops):
    rig._worker.fault = fault
    measured = rig.screen(PROBLEM, FLAKY)
    assert (measured.outcome, measured.timing, rig._worker.stops) == (outcome, None, stops)


def test_a_fault_in_the_confirming_race_is_pinned_on_its_kernel(rig):
    rig._worker.fault = CudaError("illegal address")
    race = rig.confirm(PROBLEM, [FLAKY, GOOD], allowance_s=1)
    assert [m.outcome for m in race.measurements] == ["crashed", "ok"]
    assert race.self_gap == pytest.approx(0.01)


def test_a_failed_setup_is_no_candidates_fault(rig):
    rig._worker.setup_fault = OutOfMemoryError("out of memory.")
    with pytest.raises(AttntuneError, match="free it, then add --resume"):
        rig.screen(PROBLEM, GOOD)


def test_only_what_fits_is_worked_on_at_once(rig):
    big, huge = (samples.problem(batch=batch, seqlen=4096, heads=32) for batch in (20, 200))
    assert rig.make_room([big] * 5).count == 2
    assert rig.make_room([PROBLEM, huge]).count == 1
    assert "GiB are free" in rig.make_room([huge, PROBLEM]).reason


def test_the_regime_sets_both_stages_and_the_time_set_aside(rig):
    burst_s = rig.confirm_cost_s(100)
    rig.time_in("sustained")
    rig.screen(PROBLEM, GOOD)
    assert rig._worker.protocol == sustained.SUSTAINED_SCREEN
    rig.confirm(PROBLEM, [GOOD], allowance_s=1)
    assert rig._worker.protocol == sustained.SUSTAINED_CONFIRM
    assert rig.confirm_cost_s(100) > 4 * burst_s
