"""`check`, `lookup` and `doctor`."""

import json

import pytest

from attntune import paths
from tests.support import samples
from tests.support.cli import invoke

WORKLOAD = '[[workload]]\ndtype = "BF16"\nheads = 2\nhead_dim = 64\nseqlen = 256\n'


@pytest.fixture(autouse=True)
def _no_gpu(machine, tmp_path, monkeypatch):
    machine(None, hardware=False)
    monkeypatch.chdir(tmp_path)


def test_the_problems_that_check_prints_are_workloads_again(capsys, tmp_path):
    problems = json.loads(invoke(capsys, "check", "models", "--json")[1])["problems"]
    text = "".join(
        "[[workload]]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in p.items())
        for p in problems
    )
    again = invoke(capsys, "check", samples.write_study(tmp_path, text), "--json")[1]
    assert json.loads(again)["problems"] == problems
    assert len(problems) == 12


def test_check_lists_knobs_and_shows_names_as_text(capsys, tmp_path):
    named = 'name = "[/bold] :smile:"\nfamilies = ["prefill_wgmma", "prefill_mma"]\n'
    study = samples.write_study(tmp_path, WORKLOAD + named)
    status, output, _ = invoke(capsys, "check", study)
    assert status == 0
    assert output.count("[/bold] :smile:") == 3
    assert "tile_order = static, dynamic" in output


def test_check_says_when_pins_shut_a_family_out(capsys, tmp_path):
    text = WORKLOAD + "[space.prefill_wgmma]\nquery_tile = 256\nkey_tile = 192\n"
    status, _, notes = invoke(capsys, "check", samples.write_study(tmp_path, text))
    assert (status, "no legal config of prefill_wgmma" in notes) == (0, True)


def test_check_counts_one_problem_in_the_singular(capsys, tmp_path):
    study = tmp_path / "one.toml"
    study.write_text('[[workload]]\ndtype = "bf16"\nheads = 2\nhead_dim = 64\nseqlen = 128\n')
    assert invoke(capsys, "check", study)[1].startswith("one: 1 problem, ")


def test_check_compiles(capsys, tmp_path, nvrtc):
    study = samples.write_study(tmp_path, WORKLOAD)
    status, _, notes = invoke(capsys, "check", study, "--compile", "sm_90a")
    assert (status, "no spills" in notes) == (0, True)
    assert "Legal on sm_90" in invoke(capsys, "check", study, "--compile", "H100")[1]
    assert invoke(capsys, "check", study, "--compile", "sm_35")[0] == 2


@pytest.mark.parametrize("command", ["check", "lookup"])
def test_a_problem_without_a_kernel_exits_1(capsys, tmp_path, command):
    study = samples.write_study(tmp_path, WORKLOAD.replace("64", "[64, 1000]"))
    status, output, notes = invoke(capsys, command, study)
    assert (status, "not 1000" in output + notes) == (1, True)


def test_lookup_names_its_table_and_reasons(capsys, tmp_path, untuned):
    study = samples.write_study(tmp_path, WORKLOAD.replace("256", "[256, 250, 99999]"))
    entries = [samples.entry(samples.problem(), samples.config(key_tile=64))]
    (tmp_path / "mine.json").write_text(samples.table_file(entries).model_dump_json())
    _, output, notes = invoke(capsys, "lookup", study, "--table", "mine.json", "--json")
    assert "Table: mine.json" in notes
    assert [p["match"] for p in json.loads(output)["problems"]] == ["exact", "nearest", "default"]


@pytest.mark.parametrize(
    ("gpu", "status", "words"),
    [
        ("h100", 0, "shipped table"),
        ("H800", 0, "borrowed from"),
        ("RTX 4090", 0, "prefill_mma"),
        ("Tesla T4", 0, "runs in fp16"),
        ("H1000", 2, "mean 'H100'?"),
    ],
)
def test_lookup_for_another_gpu(capsys, gpu, status, words):
    found, output, notes = invoke(capsys, "lookup", "--gpu", gpu)
    assert (found, words in output + notes) == (status, True)


def test_doctor_says_what_is_missing_and_what_to_do(capsys, machine, tmp_path, monkeypatch):
    status, output, _ = invoke(capsys, "doctor")
    assert (status, "replays a recording" in output) == (3, True)
    machine(0, hardware=True, version=11020)
    monkeypatch.setenv("ATTNTUNE_TABLE", str(tmp_path / "gone.json"))
    output = invoke(capsys, "doctor")[1]
    assert "Install driver 580" in output
    assert "no dispatch table" in output


@pytest.mark.usefixtures("nvrtc")
def test_doctor_compiles_a_kernel(capsys, monkeypatch):
    assert "it compiled a kernel for sm_" in invoke(capsys, "doctor")[1]
    monkeypatch.setattr("attntune.gpu.nvrtc.FLAGS", ("--from-a-later-release",))
    status, output, _ = invoke(capsys, "doctor")
    assert (status, "--from-a-later-release" in output) == (3, True)


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        (("lookup", "--results", "config.json"), 2, "is not a folder"),
        (("lookup", "--results", paths.REFERENCE / "runs"), 2, "inside a results folder"),
        (("check", "config.json"), 2, "attntune study --model config.json"),
        (("study", "--model", "org/model"), 2, "Nothing is downloaded"),
        (("bench",), 3, "`attntune tune` replays"),
    ],
)
def test_a_slip_gets_its_remedy(capsys, tmp_path, arguments, status, words):
    (tmp_path / "config.json").write_text("{}")
    found, output, error = invoke(capsys, *arguments)
    assert (found, output) == (status, "")
    assert words in error


@pytest.mark.parametrize("arguments", ["new-kernel loop", "report --out loop", "new-kernel triton"])
def test_a_name_that_cannot_work_is_refused(capsys, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    status, _, error = invoke(capsys, *arguments.split())
    assert (status, arguments.split()[-1] in error.splitlines()[-1]) == (2, True)
    assert not (tmp_path / "triton").exists()


def test_check_shows_the_shape_once(capsys, tmp_path):
    for name in ("", 'name = "mine"\n'):
        output = invoke(capsys, "check", samples.write_study(tmp_path, WORKLOAD + name))[1]
        assert output.splitlines()[3].count("-d64-") == 1
