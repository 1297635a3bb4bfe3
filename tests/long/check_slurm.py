"""`make test-slurm`: sweeps with requeued jobs on a real one-node Slurm, bound to loopback.

It needs root, and these Debian packages: apt-get install slurmctld slurmd slurm-client munge
"""

import os
import secrets
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import psutil
import pytest
from helpers import read_run_output, start_command, train_quickly, wait_until
from sweep_helpers import get_run_path, read_results

from hybrid_search.storage.run_directory import RunDirectory

SLURM_CONFIG = """\
ClusterName=test
SlurmctldHost={host}({address})
SlurmctldPort={controller_port}
SlurmdPort={node_port}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={directory}/munge.socket,cred_expire=10
StateSaveLocation={directory}/state
SlurmdSpoolDir={directory}/spool
SlurmctldPidFile={directory}/slurmctld.pid
SlurmdPidFile={directory}/slurmd.pid
SlurmctldLogFile={directory}/slurmctld.log
SlurmdLogFile={directory}/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node NodeHostname={host} NodeAddr={address} CPUs=2 RealMemory=8000
PartitionName=main Nodes=node Default=YES State=UP
"""
RUN_OVERRIDES = [
    "algo=es",
    "env.id=toy_envs:Sticky-v0",
    "algo.population=2",
    "network.hidden=[]",
    "stop.max_iterations=400",
    "eval.final_episodes=2",
]
SLURM_OVERRIDES = ["hydra/launcher=slurm", "hydra.sweep.dir=sweep"]
SWEEP_ARGS = [
    "-m",
    *RUN_OVERRIDES,
    "algo.sigma2=0.1,0.2",
    "env.kwargs.delay=1e-3",
    *SLURM_OVERRIDES,
]
RUN_DIRECTORY_BY_SIGMA2 = {
    0.1: RunDirectory(get_run_path(0, seed=0)),
    0.2: RunDirectory(get_run_path(1, seed=0)),
}


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def capture_stdout(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout


def list_job_ids():
    return capture_stdout("squeue", "-h", "-o", "%A").split()


def has_restarted(job_id):
    return "Restarts=1" in capture_stdout("scontrol", "show", "job", job_id)


def has_metrics_in_all_runs():
    return all(directory.read_metrics() for directory in RUN_DIRECTORY_BY_SIGMA2.values())


def assert_runs_match_single_runs():
    for sigma2, run_directory in RUN_DIRECTORY_BY_SIGMA2.items():
        single_run = train_quickly("es", None, *RUN_OVERRIDES, f"algo.sigma2={sigma2}")
        assert read_run_output(run_directory.path) == read_run_output(single_run.folder)


@pytest.fixture
def slurm_cluster(tmp_path, monkeypatch):
    programs = ("munged", "slurmctld", "slurmd", "sbatch")
    assert os.geteuid() == 0 and all(map(shutil.which, programs)), __doc__
    # The only address to which Slurm can be restricted is that of the machine's host name.
    host = socket.gethostname().partition(".")[0]
    address = socket.gethostbyname(socket.gethostname())
    assert address.startswith("127."), f"map {host} to 127.0.0.1 in /etc/hosts first"
    directory = tmp_path / "slurm"
    (directory / "state").mkdir(parents=True)
    (directory / "munge.key").write_bytes(secrets.token_bytes(128))
    (directory / "munge.key").chmod(0o600)
    config = SLURM_CONFIG.format(
        directory=directory,
        host=host,
        address=address,
        controller_port=find_free_port(),
        node_port=find_free_port(),
    )
    (directory / "slurm.conf").write_text(config)
    monkeypatch.setenv("SLURM_CONF", str(directory / "slurm.conf"))
    munge_options = [
        f"--socket={directory}/munge.socket",
        f"--key-file={directory}/munge.key",
        f"--pid-file={directory}/munge.pid",
        f"--seed-file={directory}/munge.seed",
    ]
    daemon_commands = [
        ["munged", "-F", "-f", *munge_options],
        ["slurmctld", "-D"],
        ["slurmd", "-D", "-N", "node"],
    ]
    with ExitStack() as stack:
        daemons = []
        for command in daemon_commands:
            daemon = stack.enter_context(subprocess.Popen(command))
            stack.callback(daemon.terminate)
            daemons.append(daemon)
            wait_until((directory / "munge.socket").exists, timeout=10)
        wait_until(lambda: "idle" in capture_stdout("sinfo", "-h"), timeout=60)
        listening_addresses = {
            connection.laddr.ip
            for daemon in daemons
            for connection in psutil.Process(daemon.pid).net_connections()
            if connection.status == "LISTEN"
        }
        assert listening_addresses == {address}
        yield
        capture_stdout("scancel", "--partition=main")


def test_requeued_jobs_resume_from_checkpoints(slurm_cluster):
    run_directories = list(RUN_DIRECTORY_BY_SIGMA2.values())
    # No periodic checkpoint falls within the run, so only the signal can have saved one.
    args = [*SWEEP_ARGS, "checkpoint.every_seconds=1e6", "hydra.sweeper.n_jobs=2"]
    with start_command(*args) as process:
        wait_until(has_metrics_in_all_runs, process)
        early_metrics = [directory.read_metrics() for directory in run_directories]
        preempted_job, timed_out_job = list_job_ids()
        subprocess.run(["scontrol", "requeue", preempted_job], check=True)
        subprocess.run(["scancel", "--signal=USR2", timed_out_job], check=True)
        for directory in run_directories:
            wait_until(directory.checkpoint_path.exists, process)
        assert not any(directory.summary_path.exists() for directory in run_directories)
        for job_id in (preempted_job, timed_out_job):
            wait_until(partial(has_restarted, job_id), process)
        assert process.wait(400) == 0, process.stdout.read()

    assert len(read_results()) == 2
    for directory, rows in zip(run_directories, early_metrics, strict=True):
        # The timings are equal too, so these iterations were not repeated.
        assert directory.read_metrics()[: len(rows)] == rows
    assert_runs_match_single_runs()


def test_rejected_suspended_and_cancelled_jobs_fail_no_trial(slurm_cluster, monkeypatch):
    Path("bin").mkdir()
    Path("bin/sbatch").write_text(
        "#!/bin/sh\n"
        "if mv reject_next rejected; then exit 1; fi\n"
        f'exec {shutil.which("sbatch")} "$@"\n'
    )
    Path("bin/sbatch").chmod(0o755)
    Path("reject_next").touch()
    monkeypatch.setenv("PATH", f"{Path.cwd()}/bin:{os.environ['PATH']}")
    with start_command(*SWEEP_ARGS) as process:
        wait_until(has_metrics_in_all_runs, process)
        suspended_job, cancelled_job = list_job_ids()
        subprocess.run(["scontrol", "suspend", suspended_job], check=True)
        subprocess.run(["scancel", "--signal=KILL", cancelled_job], check=True)
        time.sleep(20)
        subprocess.run(["scontrol", "resume", suspended_job], check=True)
        assert process.wait(400) == 0, process.stdout.read()

    assert Path("rejected").exists()
    assert_runs_match_single_runs()


def test_halving_pauses_and_promotes_jobs_after_sweep_process_is_killed(slurm_cluster):
    args = [
        "-m",
        "algo=es",
        "env.id=toy_envs:Sticky-v0",
        "algo.population=4",
        "network.hidden=[]",
        "optimizer.lr=1e-4,0.01,0.1,0.3",
        "stop.max_env_steps=1000",
        "seeds=1",
        "eval.final_episodes=5",
        "hydra.sweeper.halving=true",
        "hydra.sweeper.n_jobs=2",
    ]
    with start_command(*args, *SLURM_OVERRIDES) as process:
        wait_until(Path("sweep/best.yaml").exists, process)
        process.kill()
    for launch_overrides in (SLURM_OVERRIDES, ["hydra.sweep.dir=local"]):
        with start_command(*args, *launch_overrides) as process:
            assert process.wait(400) == 0, process.stdout.read()
    assert [row["state"] for row in read_results()] == ["complete"] * 2 + ["paused"] * 2
    assert read_results() == read_results("local")
    assert read_run_output("sweep/best") == read_run_output("local/best")
