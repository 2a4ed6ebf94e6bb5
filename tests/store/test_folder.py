import gzip

import pytest

from attntune import load_results
from attntune.errors import InputError
from attntune.store.folder import RunFolder, new_run_id
from attntune.store.records import Trial
from tests.support import samples

RESULT = samples.result(samples.problem(), samples.config(), time_us=10)


def trial(time_us):
    measured = samples.measurement(samples.config(), time_us)
    return Trial(problem=RESULT.name, at_s=time_us, **dict(measured))


@pytest.fixture
def folder(tmp_path):
    folder = RunFolder.create(tmp_path, samples.run([RESULT]))
    with folder.appending() as logs:
        logs.trials.append(trial(1))
    return folder


def test_a_run_comes_back_as_it_was_written(folder):
    assert (folder.read(), folder.trials()) == (samples.run([RESULT]), [trial(1)])


def test_a_torn_last_line_is_dropped_before_more_are_appended(folder, caplog):
    with (folder.path / "trials.jsonl").open("a") as file:
        file.write('{"config":{"fam')
    assert folder.trials() == [trial(1)]
    with folder.appending() as logs:
        logs.trials.append(trial(2))
        assert folder.trials() == [trial(1), trial(2)]  # while the writer is at work
    assert not caplog.records


def test_gzipped_trials(folder):
    plain = folder.path / "trials.jsonl"
    plain.with_suffix(".jsonl.gz").write_bytes(gzip.compress(plain.read_bytes()))
    plain.unlink()
    assert folder.trials() == [trial(1)]


def test_a_folder_has_one_writer(folder):
    with folder.appending(), pytest.raises(InputError, match="still running"), folder.appending():
        pass


def test_damage_costs_a_warning_and_not_the_rest(tmp_path, folder, caplog):
    (RunFolder.create(tmp_path, samples.run([RESULT], day=1)).path / "run.json").write_text("{")
    trials = folder.path / "trials.jsonl"
    trials.write_text("garbage\n" + trials.read_text())
    results = load_results(tmp_path)
    assert (len(results.runs), len(results.trials), len(caplog.records)) == (1, 1, 2)


def test_frames(tmp_path, folder):
    runs, trials, winners = load_results(tmp_path)
    assert (runs.gpu[0], runs.replayed[0], trials.key_tile[0]) == (samples.H100.name, False, 128)
    assert winners.tflops[0] == pytest.approx(RESULT.problem.flops / 10e-6 / 1e12)


def test_an_empty_folder_has_columns_and_a_missing_one_is_an_error(tmp_path):
    assert load_results(tmp_path).winners.time_us.empty
    with pytest.raises(InputError, match="no results folder"):
        load_results(tmp_path / "nothing")


def test_a_studys_name_cannot_steer_its_folder():
    assert new_run_id("../../etc/<b>").split("-")[1:3] == ["etc", "b"]
    assert new_run_id("same") != new_run_id("same")
