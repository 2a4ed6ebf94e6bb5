"""The manual's links, commands and studies."""

import re
from pathlib import Path

import pytest
import typer.main

from attntune.cli.app import app
from attntune.workloads.study import load_study

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.S)


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        file, _, anchor = target.partition("#")
        yield (page.parent / file).resolve() if file else page.resolve(), anchor


def anchors(page):
    titles = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_resolves(page):
    for file, anchor in links(page):
        assert file.exists(), file
        assert not anchor or anchor in anchors(file), f"{file.name}#{anchor}"


def test_the_readme_leads_to_every_page():
    assert {page.resolve() for page in PAGES[1:]} <= {file for file, _ in links(PAGES[0])}


def found(pattern):
    texts = (page.read_text(encoding="utf-8") for page in PAGES)
    return [match for text in texts for match in re.findall(pattern, text, re.M)]


def test_every_example_names_a_real_command_and_its_options():
    commands = typer.main.get_command(app).commands
    examples = found(r"(?:^    |`)attntune ([a-z-]+)([^`#&\n]*)")
    assert len(examples) > 40
    for name, arguments in examples:
        options = {option for parameter in commands[name].params for option in parameter.opts}
        assert set(re.findall(r"--[a-z-]+", arguments)) <= options, (name, arguments)


def test_every_example_study_loads(tmp_path):
    studies = [text for text in found(r"^```toml\n([^`]*)") if "[[workload]]" in text]
    assert len(studies) > 4
    for text in studies:
        (tmp_path / "study.toml").write_text(text, encoding="utf-8")
        assert load_study(tmp_path / "study.toml").cases
