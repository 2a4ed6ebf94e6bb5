"""docs/reference/ says what the code says."""

import inspect
import operator
import re
from dataclasses import fields
from pathlib import Path

import pytest

import attntune
from attntune.export import trials
from attntune.problem import Problem
from attntune.store.folder import read_runs
from attntune.workloads import schema
from attntune.workloads.study import parse_study
from tests.support.cli import invoke
from tools import api, markdown
from tools.write_reference import FOLDER, PAGES, text_of

WORKLOAD = 'dtype = "fp16"\nseqlen = 64\nheads = 2\nhead_dim = 64\n'


def stored(name):
    return (FOLDER / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", PAGES)
def test_a_page_is_current(name):
    if name == "api.md":
        pytest.importorskip("torch")
    assert stored(name) == text_of(name), "Run `make docs`."


@pytest.mark.parametrize("name", PAGES)
def test_every_option_key_knob_and_field_has_a_meaning(name):
    assert not re.findall(r"^\|.*\|  \|$", stored(name), re.M)


def test_every_public_name_and_variable_is_listed():
    assert set(api.NAMES) == set(attntune.__all__)
    sources = (p.read_text(encoding="utf-8") for p in Path(attntune.__file__).parent.rglob("*.py"))
    variables = {name for source in sources for name in re.findall(r'"(ATTNTUNE_\w+)"', source)}
    assert variables == set(re.findall(r"^- `(ATTNTUNE_\w+)`", stored("commands.md"), re.M))


@pytest.mark.parametrize(
    "name", ["attention", "merge_states", "tune", "BlockMask.from_rule", "DispatchTable.load"]
)
def test_every_argument_is_described(name):
    function = operator.attrgetter(name)(attntune)
    first_cells = re.findall(r"^\| (`.+?`) \|", markdown.docstring(function), re.M)
    described = ", ".join(first_cells).replace("`", "").split(", ")
    assert described == list(inspect.signature(function).parameters)


@pytest.mark.parametrize("keys", [schema.STUDY_KEYS, schema.WORKLOAD_KEYS], ids=["study", "load"])
def test_writing_a_listed_default_changes_nothing(keys):
    def read(line):
        above, below = (line, "") if keys is schema.STUDY_KEYS else ("", line)
        study = parse_study(f"{above}\n[[workload]]\n{WORKLOAD}{below}", Path("study.toml"))
        (case,) = study.cases
        return (study.budget_s, study.regime, case.problem, case.weight, case.max_error)

    literals = {name: re.match("`(.+?)`", key.default) for name, key in keys.items()}
    lines = [f"{name} = {literal[1]}" for name, literal in literals.items() if literal]
    assert len(lines) >= 5
    for line in lines:
        assert read(line) == read(""), line


def test_the_trial_columns_are_those_of_an_export(tmp_path):
    runs = read_runs(Path(__file__).parent / "fixtures" / "v1")
    with trials.gathered(runs, tmp_path) as (search, *_):
        row = search.context() | search.facts(next(search.trials("screening")), "screening")
    of_the_problem = {field.name for field in fields(Problem)}
    assert [name for name in row if name not in of_the_problem] == list(trials.COLUMNS)


def test_help_keeps_wildcards_and_examples(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "120")
    status, text, _ = invoke(capsys, "bench", "--help")
    assert status == 0
    assert "* is a wildcard" in " ".join(text.split())
    assert re.search(r"^ *attntune bench grid --against \.\./before *$", text, re.M)
