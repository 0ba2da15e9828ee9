"""Tests of shards, signals and failures with real processes. The tables must equal those of an uninterrupted run."""

import os
import random
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
lazy import resource

import polars as pl
import pytest
lazy from distributed import Client

import cpbatch
from conftest import EXAMPLE_PATH, assert_same_tables, wait_until
from cpbatch import InputError, Settings

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and limits")

# A high restart count reduces the chunk size, so the small example cohort has several chunks.
SETTINGS = Settings(restarts=2000, max_peaks=1, replicates=19)
ADAPTATION_TRIALS = cpbatch.simulate_adaptation(12, blocks=2).trials
RUN_ARGUMENTS = ["run", EXAMPLE_PATH, "-o", "out", "--restarts=2000", "--max-peaks=1", "--replicates=19"]
NO_REPORT_ARGUMENTS = [*RUN_ARGUMENTS, "--no-report"]  # The report takes a second, and most tests do not need it.


@pytest.fixture(scope="module")
def reference_result():
    return cpbatch.run(EXAMPLE_PATH, SETTINGS)


@pytest.fixture
def output_directory(tmp_path):
    return tmp_path / "out"


def list_parts(directory):
    return set(directory.glob(".parts/*/[0-9]*"))


def run_shard(directory, shard_spec, inputs=EXAMPLE_PATH):
    cpbatch.run_to_folder(inputs, directory, SETTINGS, shard=shard_spec)


def test_concurrent_and_duplicate_shards_merge_to_reference_result(
    start_cli, run_cli, reference_result, output_directory
):
    for process in [start_cli(*RUN_ARGUMENTS, "--shard", shard_spec) for shard_spec in ("0/5", "3/5", "3/5")]:
        assert process.wait() == 0
    assert "3 of 5 shards missing: --array=1-2,4" in run_cli("status", "out").stdout
    assert "--array=1-2,4" in run_cli("merge", "out", exit_code=2).stderr
    assert [path.name for path in output_directory.iterdir()] == [".parts"]
    for shard_index in (1, 2, 4):
        run_shard(output_directory, f"{shard_index}/5")
    assert run_cli("merge", "out", "--verbose").stdout == reference_result.summary() + "\n"
    assert_same_tables(cpbatch.load(output_directory), reference_result)
    run_shard(output_directory, "1/5")
    cpbatch.merge(output_directory)
    assert cpbatch.status(output_directory).finished
    assert not (output_directory / ".parts").exists()


def test_sharded_adaptation_run_matches_unsharded_run(output_directory):
    for shard_index in (2, 0, 1):
        cpbatch.run_to_folder(ADAPTATION_TRIALS, output_directory, shard=f"{shard_index}/3")
    cpbatch.merge(output_directory)
    assert_same_tables(cpbatch.load(output_directory), cpbatch.run(ADAPTATION_TRIALS))


def test_concurrent_identical_runs_both_succeed(start_cli, reference_result, output_directory):
    assert [process.wait() for process in [start_cli(*RUN_ARGUMENTS), start_cli(*RUN_ARGUMENTS)]] == [0, 0]
    assert_same_tables(cpbatch.load(output_directory), reference_result)
    assert (output_directory / "report.html").read_text().endswith("</html>")


def test_changing_shard_count_reuses_existing_parts(reference_result, output_directory):
    run_shard(output_directory, "1/3")
    initial_parts = list_parts(output_directory)
    for shard_index in range(0, 100, 2):
        run_shard(output_directory, f"{shard_index}/100")
    assert initial_parts < list_parts(output_directory)
    progress_counts = []
    assert_same_tables(
        cpbatch.run(
            EXAMPLE_PATH,
            SETTINGS,
            output=output_directory,
            report=False,
            progress=lambda completed_count, _: progress_counts.append(completed_count),
        ),
        reference_result,
    )
    assert 35 < progress_counts[0] < 50


def test_auto_shard_reads_slurm_array_variables(monkeypatch, output_directory):
    def run_array_task(task_id, min_task_id, max_task_id, task_count):
        for name, value in {"ID": task_id, "MIN": min_task_id, "MAX": max_task_id, "COUNT": task_count}.items():
            monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
        run_shard(output_directory, "auto")

    monkeypatch.delenv("SLURM_ARRAY_TASK_ID", raising=False)
    with pytest.raises(InputError, match="inside a Slurm array"):
        run_shard(output_directory, "auto")
    with pytest.raises(InputError, match="--array=0-3"):
        run_array_task(1, 1, 4, 4)
    run_array_task(2, 0, 3, 4)
    run_array_task(1, 0, 1, 2)  # Resubmitted as --array=0-1; the shard count remains 4.
    assert cpbatch.status(output_directory).array == "0,3"


@pytest.mark.parametrize("shard_spec", ["3/3", "-1/3", "1", "0/0"])
def test_invalid_shard_raises_input_error(shard_spec, output_directory):
    with pytest.raises(InputError, match="`shard` is") as error:
        run_shard(output_directory, shard_spec)
    assert "--shard is" in error.value.command_message
    assert not output_directory.exists()


def test_changed_input_between_shards_raises_input_error(output_directory, tmp_path):
    changed_trials = pl.read_parquet(EXAMPLE_PATH)[1:]
    run_shard(output_directory, "0/2")
    with pytest.raises(InputError, match="the input is not the same"):
        run_shard(output_directory, "1/2", changed_trials)
    with pytest.raises(InputError, match="`overwrite=True` can't go with `shard`") as error:
        cpbatch.run_to_folder(changed_trials, output_directory, SETTINGS, shard="1/2", overwrite=True)
    assert "--overwrite can't go with --shard" in error.value.command_message
    # Simulate two shards that start simultaneously, so that neither detects the other.
    run_shard(tmp_path / "other", "1/2", changed_trials)
    shutil.copytree(tmp_path / "other", output_directory, dirs_exist_ok=True)
    with pytest.raises(InputError, match="more than one run: the input is not the same"):
        cpbatch.merge(output_directory)


@pytest.mark.parametrize("file_name", ["fits.parquet", "checksums.json"])
def test_truncated_part_is_reported_and_recomputed(file_name, run_cli, reference_result, output_directory):
    run_shard(output_directory, "0/2")
    run_shard(output_directory, "1/2")
    part = max(list_parts(output_directory))
    os.truncate(part / file_name, 40)
    stderr = run_cli("merge", "out", exit_code=2).stderr
    assert f"{part.name} is truncated" in stderr
    assert "--array=1" in stderr
    run_shard(output_directory, "1/2")
    cpbatch.merge(output_directory, report=False)
    assert_same_tables(cpbatch.load(output_directory), reference_result)


def test_run_resumes_after_sigkill_at_random_times(start_cli, run_cli, reference_result, output_directory):
    rng, previous_parts = random.Random(0), set()
    for _ in range(4):
        process = start_cli(*NO_REPORT_ARGUMENTS, "--jobs=1")
        wait_until(lambda: list_parts(output_directory) - previous_parts or process.poll() is not None)  # noqa: B023
        time.sleep(rng.uniform(0, 0.15))
        process.kill()
        process.wait()
        if (output_directory / "run.json").exists():
            break
        assert previous_parts < list_parts(output_directory)
        previous_parts = list_parts(output_directory)
    assert previous_parts
    run_cli(*NO_REPORT_ARGUMENTS)
    assert_same_tables(cpbatch.load(output_directory), reference_result)


@pytest.mark.parametrize("written_table_count", [1, 5])
def test_run_resumes_after_sigkill_during_publication(written_table_count, reference_result, output_directory):
    cpbatch.run(EXAMPLE_PATH, Settings(fit_only=True), output=output_directory)
    script = f"""
import os, cpbatch
from cpbatch import Settings
replace, remaining_count = os.replace, {written_table_count}
def replace_and_kill(source, target):
    global remaining_count
    replace(source, target)
    remaining_count -= str(target).endswith(".parquet")
    remaining_count or os.kill(os.getpid(), 9)
os.replace = replace_and_kill
settings = Settings(restarts=2000, max_peaks=1, replicates=19)
cpbatch.run({str(EXAMPLE_PATH)!r}, settings, output={str(output_directory)!r}, overwrite=True)
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    with pytest.raises(InputError, match="no finished run"):
        cpbatch.load(output_directory)
    progress_counts = []
    assert_same_tables(
        cpbatch.run(
            EXAMPLE_PATH,
            SETTINGS,
            output=output_directory,
            overwrite=True,
            report=False,
            progress=lambda n, _: progress_counts.append(n),
        ),
        reference_result,
    )
    assert progress_counts == [62]


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_signal_interrupts_long_running_kernel(signal_number, start_cli, output_directory):
    # One listener's hill climbs take minutes, so waiting for the kernel would exceed the timeout.
    process = start_cli(
        "run", EXAMPLE_PATH, "-o", "out", "--search=climb", "--restarts=10000", "--max-peaks=8", "--jobs=1"
    )
    wait_until(lambda: list(output_directory.glob(".parts/*/run.json")))
    time.sleep(1)
    process.send_signal(signal_number)
    assert process.wait(10) == 1
    assert process.stderr.read().endswith(
        f"Stopped by {signal_number.name}. Finished work is kept: run the same command again to go on.\n"
    )


def test_run_resumes_after_file_size_limit_error(start_cli, run_cli, reference_result, output_directory):
    # Each part is below this file size limit, but the full `curves` table exceeds it.
    process = start_cli(*RUN_ARGUMENTS, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000)))
    assert process.wait() == 1
    stderr = process.stderr.read()
    assert "listeners (" in stderr
    assert "File too large" in stderr.splitlines()[-1]
    assert "Finished work is kept" in stderr.splitlines()[-1]
    assert not (output_directory / "run.json").exists()
    assert "62 of 62 listeners were analysed earlier" in run_cli(*NO_REPORT_ARGUMENTS).stderr
    assert_same_tables(cpbatch.load(output_directory), reference_result)


def test_default_thread_count_respects_slurm_and_cpu_affinity():
    script = (
        "import os; from cpbatch_cli.console import limit_threads; limit_threads(None); import polars;"
        "from cpbatch.execution.allocation import resolve_jobs; print(resolve_jobs(None), polars.thread_pool_size())"
    )
    for options in (
        {"env": os.environ | {"SLURM_CPUS_PER_TASK": "1", "POLARS_MAX_THREADS": "64"}},
        {"preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])},
    ):
        assert subprocess.check_output([sys.executable, "-c", script], text=True, **options) == "1 1\n"


def test_concurrent_processes_share_temporary_cache_without_home_directory(start_cli, run_cli, tmp_path):
    (tmp_path / "file").touch()
    invalid_path = str(tmp_path / "file" / "directory")
    environment = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "CPBATCH_CACHE", "NUMBA_CACHE_DIR"], invalid_path) | {
        "TMPDIR": str(tmp_path)
    }
    processes = [
        start_cli("simulate", "discrimination", "-o", f"{n}.parquet", env=os.environ | environment) for n in range(6)
    ]
    assert [process.wait() for process in processes] == [0] * 6
    assert list(tmp_path.glob("cpbatch-*/**/*.nbi"))
    assert "Compiling" not in run_cli("simulate", "discrimination", "-o", "6.parquet", **environment).stderr
    assert all(pl.read_parquet(tmp_path / f"{n}.parquet").equals(pl.read_parquet(EXAMPLE_PATH)) for n in range(7))


@pytest.fixture
def dask_cluster(tmp_path):
    """A Dask client, the cluster's processes, and a function that adds a worker.

    The scheduler and a single-threaded worker listen on loopback, each in its own working directory.
    """

    def start_node(module, *arguments):
        directory = tmp_path / f"node{len(processes)}"
        directory.mkdir()
        common_arguments = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        common_arguments += ["--scheduler-file", scheduler_file]
        processes.append(
            subprocess.Popen(
                [sys.executable, "-m", f"distributed.cli.{module}", *common_arguments, *arguments],
                cwd=directory,
                stderr=subprocess.DEVNULL,
            )
        )

    processes, scheduler_file = [], tmp_path / "scheduler.json"
    try:
        start_node("dask_scheduler", "--port", "0")
        wait_until(scheduler_file.exists)
        add_worker = partial(start_node, "dask_worker", "--no-nanny", "--nthreads", "1")
        add_worker()
        with Client(scheduler_file=str(scheduler_file), set_as_default=False) as client:
            client.wait_for_workers(1, timeout=120)
            yield client, processes, add_worker
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_dask_run_survives_worker_changes_and_reports_scheduler_failure(
    dask_cluster, start_cli, reference_result, output_directory, tmp_path
):
    client, processes, add_worker = dask_cluster
    scheduler, worker = processes
    address = client.scheduler.address
    # Suspend the first worker while it has tasks, so that the run is still active when the second worker starts.
    process = start_cli(*RUN_ARGUMENTS, "--scheduler", address)
    wait_until(lambda: list_parts(output_directory) and any(client.processing().values()))
    worker.send_signal(signal.SIGSTOP)
    add_worker()
    client.wait_for_workers(2, timeout=120)
    worker.send_signal(signal.SIGCONT)
    wait_until(lambda: all(client.processing().values()) or process.poll() is not None)
    assert all(client.processing().values())
    worker.kill()
    assert process.wait() == 0, process.stderr.read()
    assert_same_tables(cpbatch.load(output_directory), reference_result)
    assert len(client.nthreads()) == 1
    assert_same_tables(cpbatch.run(ADAPTATION_TRIALS, scheduler=address), cpbatch.run(ADAPTATION_TRIALS))
    study_options = {"versus": {"bias": 0.5}, "blocks": [1], "listeners": [8], "simulations": 3}
    assert cpbatch.power_adaptation(**study_options, scheduler=address).table.equals(
        cpbatch.power_adaptation(**study_options).table
    )

    process = start_cli("run", EXAMPLE_PATH, "-o", "long", "--search=climb", "--restarts=2000", "--scheduler", address)
    wait_until(lambda: list_parts(tmp_path / "long"))
    client.close()
    scheduler.kill()
    assert process.wait(60) == 1
    stderr = process.stderr.read()
    assert f"The Dask cluster at {address} failed" in stderr.splitlines()[-1], stderr
    assert "Traceback" not in stderr
    assert 0 < cpbatch.status(tmp_path / "long").missing_listeners < 62


def test_invalid_scheduler_address_raises_input_error():
    with pytest.raises(InputError, match="no Dask scheduler answers"):
        cpbatch.run(EXAMPLE_PATH, scheduler="nonsense://127.0.0.1")


def test_scheduler_without_dask_names_the_extra():
    script = f"""
import sys, cpbatch
sys.modules["distributed"] = None
try:
    cpbatch.run({str(EXAMPLE_PATH)!r}, scheduler="nonsense://127.0.0.1")
except cpbatch.InputError as error:
    print(error)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).startswith("`scheduler` needs Dask.")
