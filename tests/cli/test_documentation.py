"""Tests that the documentation's links resolve and that docs/commands.md is complete."""

import re

import pytest
import typer

import cpbatch
from conftest import PROJECT_ROOT
from cpbatch_cli.main import app

DOCUMENT_PATHS = [
    PROJECT_ROOT / "README.md",
    PROJECT_ROOT / "CHANGELOG.md",
    *sorted((PROJECT_ROOT / "docs").glob("*.md")),
]
COMMAND_REFERENCE = (PROJECT_ROOT / "docs" / "commands.md").read_text("utf-8")


def extract_anchors(page):
    prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.*)", prose, re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", DOCUMENT_PATHS, ids=lambda page: page.name)
def test_relative_links_resolve_to_unique_targets(page):
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text("utf-8")):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        if anchor:
            assert extract_anchors(target).count(anchor) == 1, link


def test_reference_lists_all_commands_run_options_and_public_names():
    commands = typer.main.get_command(app).commands
    assert set(re.findall(r"`cpbatch (\w+)", COMMAND_REFERENCE)) == set(commands)
    documented_names = set(re.findall(r"[\w-]+", " ".join(re.findall(r"`([^`\n]+)`", COMMAND_REFERENCE))))
    options = [option.opts for option in commands["run"].params if option.name != "inputs"]
    assert [aliases for aliases in options if documented_names.isdisjoint(aliases)] == []
    assert set(cpbatch.__all__) <= documented_names
