"""Tests of the public API's docstrings and signatures, and of the manual's Python examples."""

import doctest
import inspect
import pickle
import re
import subprocess
import sys
from annotationlib import Format

import polars as pl
import pytest

import cpbatch
from conftest import PROJECT_ROOT
from cpbatch import InputError, Settings
from cpbatch.errors import Option, join_messages

PUBLIC_OBJECTS = {name: getattr(cpbatch, name) for name in cpbatch.__all__ if name != "__version__"}
PUBLIC_FUNCTIONS = {name: value for name, value in PUBLIC_OBJECTS.items() if inspect.isfunction(value)}
DOCTESTS = [
    example
    for name, value in PUBLIC_OBJECTS.items()
    for example in doctest.DocTestFinder().find(value, name, globs={"cpbatch": cpbatch, "pl": pl})
    if example.examples
]
MANUAL_EXAMPLES = {
    f"{page.stem.replace('-', '_')}_example_{index}": code
    for page in sorted((PROJECT_ROOT / "docs").glob("*.md"))
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
}


def get_parameters(value):
    return inspect.signature(value, annotation_format=Format.STRING).parameters.values()


def parse_documented_names(value):
    entries = re.findall(r"^\*{0,2}(\w+(?:, \w+)*)(?: : .*)?\n    \S", inspect.getdoc(value), re.MULTILINE)
    return {name for entry in entries for name in entry.split(", ")}


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_documents_every_parameter(name):
    value = PUBLIC_OBJECTS[name]
    expected = {parameter.name for parameter in get_parameters(value) if not parameter.name.startswith("_")}
    assert expected <= parse_documented_names(value)


@pytest.mark.parametrize("name", PUBLIC_FUNCTIONS)
def test_function_has_no_untyped_options_and_is_picklable(name):
    function = PUBLIC_FUNCTIONS[name]
    assert "Any" not in [parameter.annotation for parameter in get_parameters(function)]
    assert pickle.loads(pickle.dumps(function)) is function


def test_main_functions_have_examples():
    expected = {"run", "check", "relate", "simulate_discrimination", "power_identification", "design_discrimination"}
    assert expected <= {example.name for example in DOCTESTS}


@pytest.mark.parametrize("example", DOCTESTS, ids=lambda example: example.name)
def test_docstring_example_gives_its_output(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert doctest.DocTestRunner().run(example).failed == 0


@pytest.mark.parametrize("name", MANUAL_EXAMPLES)
def test_manual_example_runs_and_produces_output(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(MANUAL_EXAMPLES[name].replace('"data/', f'"{PROJECT_ROOT.as_posix()}/data/'), {})
    assert capsys.readouterr().out or any(tmp_path.iterdir())


def test_mypy_accepts_manual_examples_and_rejects_misspelt_names(tmp_path):
    misspellings = "import cpbatch\ncpbatch.run('a').peeks\ncpbatch.power_identification(listners=10)\n"
    for name, code in (MANUAL_EXAMPLES | {"misspellings": misspellings}).items():
        (tmp_path / f"{name}.py").write_text(code, "utf-8")
    process = subprocess.run(
        [sys.executable, "-m", "mypy", "--strict", tmp_path], cwd=PROJECT_ROOT, capture_output=True, text=True
    )
    assert re.findall(r"(\w+\.py:\d+): error", process.stdout) == ["misspellings.py:2", "misspellings.py:3"]


def test_error_names_parameter_in_python_and_option_in_command(run_cli):
    with pytest.raises(InputError, match=r"^`max_peaks` is 99;"):
        Settings(max_peaks=99)
    assert run_cli("run", "a.csv", "--max-peaks", 99, exit_code=2).stderr.startswith("Error: --max-peaks is 99;")


def test_error_formats_nested_options_and_preserves_user_text():
    hints = join_messages(" or ", [Option("different", "a b"), t"{Option('report', False)}"])
    error = pickle.loads(pickle.dumps(InputError(t"Column {'--seed'!r} has {1234:,} rows: add {hints}.")))
    assert str(error) == "Column '--seed' has 1,234 rows: add `different='a b'` or `report=False`."
    assert error.command_message == """Column '--seed' has 1,234 rows: add --different "a b" or --no-report."""


def test_import_does_not_load_numerical_libraries():
    script = "import sys, cpbatch_cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "cpbatch.settings" in modules
    assert not {"numba", "numpy", "polars"} & set(modules)
