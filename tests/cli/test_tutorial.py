"""Tests that the commands in docs/tutorial.md run and print the documented output."""

import re
import runpy
import shlex
import shutil
import subprocess

from conftest import PROJECT_ROOT

DATA_DIRECTORIES = ("tutorial", "tutorial-labels")
CODE_BLOCKS = re.findall(
    r"^```(\w+)\n(.*?)^```", (PROJECT_ROOT / "docs" / "tutorial.md").read_text("utf-8"), re.DOTALL | re.M
)


def assert_output_contains(excerpt, output):
    """Assert that `output` contains `excerpt`, with whitespace normalised and "..." as a wildcard."""
    patterns = (re.escape(" ".join(fragment.split())) for fragment in excerpt.split("..."))
    assert re.search(".*".join(patterns), " ".join(output.split())), f"{excerpt}\nis not in\n{output}"


def test_tutorial_commands_print_documented_output(run_cli, tmp_path):
    for name in DATA_DIRECTORIES:
        shutil.copytree(PROJECT_ROOT / "data" / name, tmp_path / "data" / name)
    output = None
    for (language, text), (_, next_block) in zip(CODE_BLOCKS, [*CODE_BLOCKS[1:], ("", "")], strict=True):
        if language == "sh":
            program, *arguments = shlex.split(text)
            assert program == "cpbatch"
            process = run_cli(*arguments, exit_code=2 if next_block.startswith("Error:") else 0)
            output = process.stdout + process.stderr
        elif language == "r":
            output = shutil.which("Rscript") and subprocess.check_output(
                ["Rscript", "-"], input=text, cwd=tmp_path, text=True
            )
        elif output is not None:  # R may not be installed.
            assert_output_contains(text, output)
    assert (tmp_path / "both-results" / "report.html").stat().st_size
    for name in ("report.html", "figures/listener-sim06.pdf", "export/peaks.csv", "export/results.xlsx"):
        assert (tmp_path / "vot-results" / name).stat().st_size


def test_generator_script_reproduces_tutorial_data(tmp_path):
    runpy.run_path(str(PROJECT_ROOT / "data" / "make_tutorial.py"))["main"](tmp_path / "tutorial")
    for name in DATA_DIRECTORIES:
        directories = tmp_path / name, PROJECT_ROOT / "data" / name
        generated_files, committed_files = (
            {path.name: path.read_text() for path in directory.iterdir()} for directory in directories
        )
        assert generated_files == committed_files
