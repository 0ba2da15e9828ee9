"""Tests of data integrity with user files, concurrent runs, corrupt tables and modified input."""

import errno
import multiprocessing
import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import filelock
import matplotlib as mpl
import polars as pl
import pytest

import cpbatch
from conftest import TEST_DATA_DIRECTORY, assert_same_tables
from cpbatch import InputError, Settings
from cpbatch.api.report import write_report_files
from cpbatch.execution import study
from cpbatch.io import files
from sample_data import FAST_SETTINGS, SAMPLES_DIRECTORY, TRIALS

FIT_ONLY = Settings(fit_only=True, max_peaks=1)
FIRST_TRIALS = TRIALS.filter(listener="007")
SECOND_TRIALS = TRIALS.filter(listener="012")
SIMULATION = cpbatch.Simulation(FIRST_TRIALS, SECOND_TRIALS)
MINIMAL_POWER_OPTIONS = {"repetitions": [2], "listeners": [1], "simulations": 1}


def run_analysis(trials, directory, settings=FIT_ONLY, **options):
    return cpbatch.run(trials, settings, output=directory, jobs=1, **options)


def call_at_run_start(callback):
    return lambda completed_count, total_count: callback() if completed_count == 0 else None


@pytest.fixture
def result_directory(tmp_path):
    run_analysis(TRIALS, tmp_path / "out")
    return tmp_path / "out"


WRITERS = {
    "input.csv": lambda source, target, **options: cpbatch.export(source, target, format="csv", **options),
    "results.xlsx": cpbatch.export,
    "a-truth.csv": lambda _, target, **options: SIMULATION.save(target / "a.csv", **options),
    "power.csv": lambda _, target, **options: cpbatch.power_identification(**MINIMAL_POWER_OPTIONS).save(
        target, **options
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_overwrite_replaces_only_unmodified_cpbatch_outputs(name, result_directory, write_file):
    user_file = write_file(f"raw/{name}", "mine")
    with pytest.raises(InputError, match="not written by"):
        WRITERS[name](result_directory, user_file.parent, overwrite=True)
    assert list(user_file.parent.iterdir()) == [user_file]
    user_file.unlink()
    WRITERS[name](result_directory, user_file.parent)
    with pytest.raises(InputError, match="add `overwrite=True`") as error:
        WRITERS[name](result_directory, user_file.parent)
    assert "add --overwrite" in error.value.command_message
    WRITERS[name](result_directory, user_file.parent, overwrite=True)
    user_file.write_text("mine again")
    with pytest.raises(InputError, match="not written by"):
        WRITERS[name](result_directory, user_file.parent, overwrite=True)
    assert user_file.read_text() == "mine again"


def test_figure_does_not_overwrite_user_file(result_directory, write_file):
    user_file = write_file("figures/data.svg", "mine")
    with pytest.raises(InputError, match="not written by"):
        write_report_files(result_directory, figure_directory=user_file.parent, format="svg", overwrite=True)
    assert user_file.read_text() == "mine"


def test_overwrite_replaces_explicit_output_path(result_directory, write_file):
    workbook_path, report_path = write_file("mine.xlsx", "mine"), write_file("mine.html", "mine")
    cpbatch.export(result_directory, workbook_path, overwrite=True)
    cpbatch.write_report(result_directory, report_path, overwrite=True)
    assert workbook_path.read_bytes().startswith(b"PK") and report_path.read_bytes().startswith(b"<!DOCTYPE html>")


def test_foreign_table_created_during_run_is_preserved(tmp_path):
    cpbatch.run_to_folder(TRIALS, tmp_path, FIT_ONLY, shard="0/1")
    for name in ("input", "order"):
        (tmp_path / f"{name}.parquet").write_text("mine")
    for finish_run in (lambda: cpbatch.merge(tmp_path), lambda: run_analysis(TRIALS, tmp_path, overwrite=True)):
        with pytest.raises(InputError, match=r"input\.parquet was not written by cpbatch"):
            finish_run()
    (tmp_path / "input.parquet").rename(tmp_path / "mine")
    cpbatch.merge(tmp_path)
    assert (tmp_path / "order.parquet").read_text() == (tmp_path / "mine").read_text() == "mine"


def test_parts_cleanup_preserves_foreign_directories(write_file, tmp_path):
    user_file = write_file(".parts/mine/run.json", "mine")
    run_analysis(TRIALS, tmp_path)
    assert list(tmp_path.glob(".parts/*/*")) == [user_file]


def test_replacing_edited_report_requires_overwrite(result_directory):
    report_path = cpbatch.write_report(result_directory)
    edited_html = report_path.read_bytes().replace(b"<h2>Methods", b"<h2>My methods")
    report_path.write_bytes(edited_html)
    with pytest.raises(InputError, match="has been edited"):
        cpbatch.write_report(result_directory)
    (result_directory / "fits.parquet").unlink()
    run_analysis(TRIALS, result_directory)
    assert report_path.read_bytes() == edited_html
    assert cpbatch.write_report(result_directory, overwrite=True).read_bytes() != edited_html
    report_path.write_bytes(edited_html)
    run_analysis(FIRST_TRIALS, result_directory, overwrite=True)
    assert not report_path.exists()


def test_format_1_is_verified_and_its_report_is_backed_up(tmp_path):
    directory = shutil.copytree(TEST_DATA_DIRECTORY / "format-1", tmp_path / "old")
    legacy_html = "<!DOCTYPE html><!-- A cpbatch report. Later runs replace it. -->\nperhaps edited"
    (directory / "report.html").write_text(legacy_html)
    assert cpbatch.status(directory).finished
    assert directory / "export" / "fits.csv" in cpbatch.export(directory, format="csv")
    assert b"Methods" in cpbatch.write_report(directory).read_bytes()
    assert [path.read_text() for path in directory.glob("report.html.kept-*")] == [legacy_html]
    os.truncate(directory / "fits.parquet", 100)
    assert cpbatch.status(directory).damaged == ("fits.parquet",)
    with pytest.raises(InputError, match=r"fits\.parquet is missing, damaged"):
        cpbatch.load(directory)


def test_corrupt_table_is_detected_reported_and_recomputed(result_directory):
    expected, rng = cpbatch.load(result_directory), random.Random(0)
    for table_path in sorted(result_directory.glob("*.parquet")):
        content = bytearray(table_path.read_bytes())
        content[rng.randrange(len(content))] ^= 1 << rng.randrange(8)
        table_path.write_bytes(content)
        for api_function in (cpbatch.load, cpbatch.summarise, cpbatch.export, cpbatch.write_report, cpbatch.merge):
            with pytest.raises(InputError, match=table_path.name):
                api_function(result_directory)
        status = cpbatch.status(result_directory)
        assert not status.finished and table_path.name in status.summary()
        assert_same_tables(run_analysis(TRIALS, result_directory), expected)
        assert [path.read_bytes() for path in result_directory.glob(f"{table_path.name}.kept-*")] == [content]


def test_overwrite_does_not_replace_active_run(result_directory):
    def attempt_second_run():
        with pytest.raises(InputError, match="Another cpbatch is writing"):
            run_analysis(SECOND_TRIALS, result_directory, overwrite=True)

    result = run_analysis(
        FIRST_TRIALS, result_directory, overwrite=True, progress=call_at_run_start(attempt_second_run)
    )
    assert_same_tables(result, cpbatch.run(FIRST_TRIALS, FIT_ONLY))


def test_overwrite_does_not_replace_concurrently_finished_run(result_directory):
    class InterleavingInput:
        def __arrow_c_stream__(self, requested_schema=None):
            run_analysis(SECOND_TRIALS, result_directory, overwrite=True)
            return FIRST_TRIALS.__arrow_c_stream__()

    with pytest.raises(InputError, match="Another run has finished"):
        run_analysis(InterleavingInput(), result_directory, overwrite=True)
    assert cpbatch.load(result_directory).listeners["listener"].to_list() == ["012"]


def test_shard_of_overwritten_run_raises_input_error(tmp_path):
    overwrite_run = call_at_run_start(lambda: run_analysis(SECOND_TRIALS, tmp_path, overwrite=True))
    with pytest.raises(InputError, match="Another run has finished"):
        cpbatch.run_to_folder(FIRST_TRIALS, tmp_path, FIT_ONLY, shard="0/1", progress=overwrite_run)
    assert cpbatch.status(tmp_path).finished


def test_concurrent_run_is_detected_without_file_locks(tmp_path, monkeypatch):
    def raise_lock_error(*args, **kwargs):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", raise_lock_error)
    with pytest.raises(InputError, match="Another run has finished"):
        run_analysis(
            FIRST_TRIALS,
            tmp_path,
            progress=call_at_run_start(lambda: run_analysis(SECOND_TRIALS, tmp_path, overwrite=True)),
        )
    assert_same_tables(cpbatch.load(tmp_path), cpbatch.run(SECOND_TRIALS, FIT_ONLY))


@pytest.mark.parametrize("overwrite", [False, True])
def test_exactly_one_of_two_concurrent_runs_succeeds(overwrite, tmp_path):
    expected_results = [cpbatch.run(trials, FIT_ONLY) for trials in (FIRST_TRIALS, SECOND_TRIALS)]
    barrier = threading.Barrier(2)

    class SynchronisedInput:
        def __init__(self, trials):
            self.trials = trials

        def __arrow_c_stream__(self, requested_schema=None):
            barrier.wait(60)
            return self.trials.__arrow_c_stream__()

    with ThreadPoolExecutor(2) as pool:
        for directory in (tmp_path / str(attempt_index) for attempt_index in range(3)):
            futures = [
                pool.submit(run_analysis, SynchronisedInput(trials), directory, overwrite=overwrite)
                for trials in (FIRST_TRIALS, SECOND_TRIALS)
            ]
            errors = [future.exception() for future in futures]
            success_index = errors.index(None)
            assert isinstance(errors[1 - success_index], InputError)
            assert_same_tables(cpbatch.load(directory), expected_results[success_index])
            assert not list(directory.glob(".*"))


@pytest.mark.parametrize("change", ["responses", "truncate", "remove"])
def test_input_modified_during_run_raises_input_error(change, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_MAX_EAGER_PARQUET_BYTES", 0)
    monkeypatch.setattr(study, "_MAX_CHUNK_ROWS", 1)
    path, directory = tmp_path / "in.parquet", tmp_path / "out"
    TRIALS.write_parquet(path)
    original_bytes = path.read_bytes()
    changes = {
        "responses": lambda: TRIALS.with_columns(pl.col("response").reverse()).write_parquet(path),
        "truncate": lambda: os.truncate(path, 100),
        "remove": path.unlink,
    }
    with pytest.raises(InputError, match=r"in\.parquet was changed or removed"):
        run_analysis(path, directory, progress=call_at_run_start(changes[change]))
    path.write_bytes(original_bytes)
    assert_same_tables(
        run_analysis(path, directory, progress=call_at_run_start(path.touch)), cpbatch.run(TRIALS, FIT_ONLY)
    )


def test_concurrent_reports_preserve_matplotlib_rcparams(tmp_path):
    result = cpbatch.run(FIRST_TRIALS, FAST_SETTINGS)
    with mpl.rc_context({"font.size": 21}), ThreadPoolExecutor(3) as pool:
        original_params = dict(mpl.rcParams.copy())
        report_paths = list(pool.map(lambda n: cpbatch.write_report(result, tmp_path / f"{n}.html"), range(3)))
        assert dict(mpl.rcParams.copy()) == original_params
    assert len({report_path.read_bytes() for report_path in report_paths}) == 1


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
def test_forked_child_succeeds_or_raises_runtime_error():
    script = f"""
import multiprocessing, polars
def count_rows():
    import cpbatch
    try:
        return cpbatch.check({str(SAMPLES_DIRECTORY / "trials.csv")!r}).table.height
    except RuntimeError as error:
        return "spawn" in str(error)
def count_rows_in_child():
    with multiprocessing.get_context("fork").Pool(1) as pool:
        return pool.apply_async(count_rows).get(60)
print(count_rows_in_child())
polars.read_csv(b"a\\n1").sort("a")
print(count_rows_in_child())
print(count_rows())
print(count_rows_in_child())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["24", "True", "24", "True"]
