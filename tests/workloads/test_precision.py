"""`max_error`, and the keys of 8-bit problems."""

import pytest

from attntune.errors import InputError
from attntune.workloads import values
from attntune.workloads.recording import Recorder
from attntune.workloads.study import load_study
from tests.support import samples
from tests.support.nights import workload


@pytest.mark.parametrize("typed", [0.029, "0.029", "2.9%", " 2.9 % ", "2.9 percent", "2.9e-2"])
def test_a_cap_is_a_fraction_or_a_percentage(typed):
    assert values.max_error(typed) == 0.029


@pytest.mark.parametrize("typed", [0, -0.1, "0%", "%", "", "2,9%", "nan", "inf", True, [0.1, 0.2]])
def test_anything_else_is_refused(typed):
    with pytest.raises(InputError, match="is not one error above 0"):
        values.max_error(typed)


def test_a_workloads_cap_overrides_the_studys(tmp_path, caplog):
    caps = ("", "max_error = 0.05\n", 'max_error = "none"\n', "max_error = 3\n")
    text = 'max_error = "3%"\n' + "".join(workload([24]) + cap for cap in caps)
    cases = load_study(samples.write_study(tmp_path, text)).cases
    assert [case.max_error for case in cases] == [0.03, 0.05, None, 3]
    assert (
        'workload 4, max_error: 3 means 300%, which caps nothing. For 3%, write "3%"' in caplog.text
    )


def test_recorded_calls_keep_their_precision(tmp_path):
    kinds = ({}, {"quantize": "int8"}, {"quantize": "fp8"}, {"dtype": "e4m3"})
    problems = {samples.problem(**kind) for kind in kinds}
    problems.add(samples.problem(dtype="e4m3", out_dtype="e4m3", seqlen=8))
    recorder = Recorder(tmp_path / "calls.toml")
    for problem in problems:
        recorder.counter(problem)()
    recorder.save()
    assert {case.problem for case in load_study(recorder.path).cases} == problems
