"""Tests of the sbatch scripts in docs/cluster.md on a single-node Slurm on loopback; run by `make test-slurm`."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import cpbatch
from conftest import PROJECT_ROOT, assert_same_tables, wait_until

pytestmark = pytest.mark.slurm

SLURM_CONFIG_TEMPLATE = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SelectType=select/cons_tres
SlurmdParameters=config_overrides
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=all Nodes=ALL Default=YES State=UP
"""


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def run_shell(tmp_path):
    """A function that runs a shell script against a temporary Slurm cluster, and returns its stdout."""
    with tempfile.TemporaryDirectory() as name:
        directory, daemons = Path(name), []
        for subdirectory in ("state", "spool"):
            (directory / subdirectory).mkdir()
        host, ports = socket.gethostname().partition(".")[0], [find_free_port(), find_free_port()]
        config = SLURM_CONFIG_TEMPLATE.format(host=host, ports=ports, directory=directory)
        (directory / "slurm.conf").write_text(config)
        directory.chmod(0o755)
        (directory / "munge.key").touch(0o600)
        (directory / "munge.key").write_bytes(os.urandom(1024))
        search_path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"], "/usr/sbin"])
        environment = os.environ | {"SLURM_CONF": str(directory / "slurm.conf"), "PATH": search_path}

        def run_script(script):
            return subprocess.check_output(["bash", "-ec", script], cwd=tmp_path, env=environment, text=True)

        try:
            file_flags = [
                f"--{file_type}-file={directory}/munge.{file_type}" for file_type in ("key", "pid", "seed", "log")
            ]
            daemons.append(
                subprocess.Popen(
                    ["munged", "--foreground", f"--socket={directory}/munge.socket", *file_flags], env=environment
                )
            )
            wait_until((directory / "munge.socket").exists)
            daemons += [subprocess.Popen([daemon, "-D"], env=environment) for daemon in ("slurmctld", "slurmd")]
            wait_until(lambda: "idle" in run_script("sinfo --noheader || true"))
            yield run_script
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(30)


def extract_shell_scripts(heading):
    section = (
        (PROJECT_ROOT / "docs" / "cluster.md").read_text("utf-8").partition(f"## {heading}\n")[2].partition("\n## ")[0]
    )
    return re.findall(r"```sh\n(.*?)```", section, re.DOTALL)


def test_documented_power_array_matches_unsharded_study(run_shell, tmp_path):
    study_script, submit_script = extract_shell_scripts("A power study as an array")
    (tmp_path / "study.sbatch").write_text(study_script)
    run_shell(submit_script)
    wait_until(lambda: not run_shell("squeue --noheader"), timeout=600)
    unsharded_command = study_script[study_script.index("cpbatch power") :].replace("-o study --shard auto", "-o plain")
    assert (tmp_path / "summary.txt").read_text() == run_shell(unsharded_command)
    assert (tmp_path / "study" / "power.csv").read_bytes() == (tmp_path / "plain" / "power.csv").read_bytes()
    assert cpbatch.load_power(tmp_path / "study").table["simulations"].to_list() == [1000]


def test_documented_sbatch_scripts_match_unsharded_run(run_shell, tmp_path):
    shard_script, merge_script, submit_script = extract_shell_scripts("Slurm arrays")
    (tmp_path / "shards.sbatch").write_text(shard_script)
    (tmp_path / "merge.sbatch").write_text(merge_script)
    cpbatch.simulate_discrimination(40).save(tmp_path / "cohort.parquet")
    reference_result = cpbatch.run(tmp_path / "cohort.parquet")

    def submit_and_wait(script):
        run_shell(script)
        wait_until(lambda: not run_shell("squeue --noheader"), timeout=300)

    submit_and_wait(submit_script)
    assert (tmp_path / "summary.txt").read_text() == reference_result.summary(verbose=False) + "\n"
    assert_same_tables(cpbatch.load(tmp_path / "results"), reference_result)

    # Repeat with two shards cancelled: the merge fails, and the --array value from `status` completes the run.
    submit_and_wait(
        "rm -r results; shards=$(sbatch --parsable --hold shards.sbatch);"
        'scancel "${shards}_1" "${shards}_2"; scontrol release "${shards}_0" "${shards}_3"'
    )
    submit_and_wait("sbatch merge.sbatch")
    assert not (tmp_path / "results" / "run.json").exists()
    array_flag = run_shell("cpbatch status results").split()[-1]
    assert array_flag == "--array=1-2"
    submit_and_wait(submit_script.replace("--parsable", f"--parsable {array_flag}"))
    assert_same_tables(cpbatch.load(tmp_path / "results"), reference_result)
