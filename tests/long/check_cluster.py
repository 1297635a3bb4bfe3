"""`make test-cluster`: a real scheduler and workers with TLS, each in a network namespace."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT, get_small_overrides, read_run_output, run_command, wait_until
from network_namespaces import NamespaceCluster

from hybrid_search.storage.run_directory import RunDirectory

ENV_SOURCE = """
import time
import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv
from user_package import read_gravity

class SlowPendulum(PendulumEnv):
    def __init__(self, step_delay=0.0):
        super().__init__(g=read_gravity())
        self.step_delay = step_delay

    def step(self, action):
        time.sleep(self.step_delay)
        return super().step(action)

gym.register("SlowPendulum-v0", SlowPendulum, max_episode_steps=33)
"""
PACKAGE_SOURCE = """
from pathlib import Path

def read_gravity():
    return float(Path(__file__).with_name("gravity.txt").read_text())
"""
USER_ENV_OVERRIDE = "env.id=user_env:SlowPendulum-v0"
COMMON_OVERRIDES = ["compile=false", "eval.final_episodes=4"]
REMOTE_RUN = RunDirectory("remote")
FALLBACK_WARNING = "parameters are sent"


@pytest.fixture
def cluster():
    Path("user_env.py").write_text(ENV_SOURCE)
    Path("user_package").mkdir()
    Path("user_package/__init__.py").write_text(PACKAGE_SOURCE)
    Path("user_package/gravity.txt").write_text("7")
    with NamespaceCluster() as namespace_cluster:
        namespace_cluster.start_worker("worker1")
        namespace_cluster.start_worker("worker2")
        namespace_cluster.wait_for_workers("worker1", "worker2")
        yield namespace_cluster


def start_remote_run(cluster, overrides):
    return cluster.start_run(*COMMON_OVERRIDES, *overrides, "hydra.run.dir=remote")


def wait_for_exit(process, expected_status=0):
    """Check the exit status of the process, and return its output."""
    output, _ = process.communicate(timeout=400)
    assert process.returncode == expected_status, output
    return output


def assert_equals_local_run(overrides):
    """Compare the remote run with a local one, and delete both."""
    process = run_command(*COMMON_OVERRIDES, *overrides, "workers=1", "hydra.run.dir=local")
    assert process.returncode == 0, process.stderr
    assert read_run_output("remote") == read_run_output("local")
    shutil.rmtree("remote")
    shutil.rmtree("local")


def count_metric_rows():
    metrics_path = REMOTE_RUN.metrics_path
    return metrics_path.read_text().count("\n") if metrics_path.exists() else 0


def wait_for_iterations(process, iteration_count=2):
    expected_row_count = count_metric_rows() + iteration_count
    wait_until(lambda: count_metric_rows() >= expected_row_count, process)


def test_every_backend_and_network_equals_the_local_run(cluster):
    shutil.copy(ROOT / "examples/pendulum.py", ".")
    shutil.copy(ROOT / "examples/residual.py", ".")
    overrides_by_algorithm = {
        "es": [USER_ENV_OVERRIDE, "algo.population=70"],
        "ppo": [USER_ENV_OVERRIDE, "network=module", "network.target=residual:Net"],
        "es_ppo": ["env.id=pendulum:CompiledPendulum-v0"],
        "max_ppo": ["env.id=CartPole-v1", "env.backend=vector"],
        "alt_ppo": ["env=bipedal_walker", "env.backend=envpool", "env.max_episode_steps=50"],
        "adaptive_ppo": [
            "env.id=Taxi-v4",
            "env.max_episode_steps=20",
            "network=gru",
            "network.bptt_length=4",
        ],
    }
    for algorithm, extra_overrides in overrides_by_algorithm.items():
        overrides = [
            f"algo={algorithm}",
            *get_small_overrides(algorithm),
            *extra_overrides,
            "stop.max_iterations=4",
        ]
        assert FALLBACK_WARNING not in wait_for_exit(start_remote_run(cluster, overrides))
        assert_equals_local_run(overrides)


def test_workers_that_die_join_or_disconnect_do_not_change_the_result(cluster):
    overrides = [
        "algo=alt_ppo",
        *get_small_overrides("alt_ppo"),
        "algo.num_envs=3",
        "algo.population=6",
        USER_ENV_OVERRIDE,
        "env.kwargs.step_delay=0.004",
        "stop.max_iterations=50",
    ]
    process = start_remote_run(cluster, overrides)
    wait_for_iterations(process)
    cluster.kill_process("worker1")
    wait_for_iterations(process)
    cluster.start_worker("worker3", thread_count=2)
    cluster.wait_for_workers("worker3")
    wait_for_iterations(process, 8)
    cluster.disconnect_node("worker2")
    wait_for_iterations(process, 4)
    cluster.kill_process("worker3")
    assert any("Waiting for a worker" in line for line in process.stdout)
    cluster.start_worker("worker4")
    wait_for_exit(process)
    assert_equals_local_run(overrides)


@pytest.mark.parametrize(
    "inject_failure", [NamespaceCluster.kill_process, NamespaceCluster.disconnect_node]
)
def test_run_is_saved_when_the_scheduler_is_lost_and_resumes_locally(cluster, inject_failure):
    overrides = [
        "algo=es_ppo",
        *get_small_overrides("es_ppo"),
        USER_ENV_OVERRIDE,
        "env.kwargs.step_delay=0.002",
        "stop.max_iterations=25",
        "checkpoint.every_seconds=1000",
    ]
    process = start_remote_run(cluster, overrides)
    wait_for_iterations(process)
    inject_failure(cluster, "scheduler")
    output = wait_for_exit(process, expected_status=1)
    assert f"the Dask scheduler at {cluster.address} was lost" in output
    assert "Saved at iteration" in output
    assert "Traceback" not in output
    counters = REMOTE_RUN.read_checkpoint()["context"]["counters"]
    assert counters["iteration"] == len(REMOTE_RUN.read_metrics())
    assert not REMOTE_RUN.failure_path.exists()

    executable = Path(sys.executable).with_name("hybrid-search")
    subprocess.run([executable, "resume", "remote", "cluster=null"], check=True)
    assert_equals_local_run(overrides)


def test_parameters_are_sent_if_a_worker_generates_different_noise(cluster):
    cluster.start_worker("scalar_cpu", environment={"ATEN_CPU_CAPABILITY": "default"})
    cluster.wait_for_workers("scalar_cpu")
    overrides = ["algo=es", USER_ENV_OVERRIDE, "stop.max_iterations=2"]
    assert FALLBACK_WARNING in wait_for_exit(start_remote_run(cluster, overrides))
    assert_equals_local_run(overrides)


def test_version_mismatch_is_reported_before_training(cluster):
    metadata_directory = cluster.directory / "site/gymnasium-0.1.dist-info"
    metadata_directory.mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: gymnasium\nVersion: 0.1\n")
    cluster.start_worker("outdated", environment={"PYTHONPATH": str(metadata_directory.parent)})
    cluster.wait_for_workers("outdated")
    process = start_remote_run(cluster, ["algo=es", USER_ENV_OVERRIDE])
    output = wait_for_exit(process, expected_status=2)
    assert "gymnasium is 0.1 there and 1." in output
    assert not REMOTE_RUN.config_path.exists()


CLIENT_SCRIPT = """
import sys
import gymnasium as gym, hybrid_search, psutil, user_env
from distributed import Client

def count_received_bytes():
    return psutil.net_io_counters(pernic=True)["eth0"].bytes_recv

def count_child_processes():
    return len(psutil.Process().children())

population_size = 200
iteration_count = 2
overrides = [
    f"algo.population={population_size}",
    f"stop.max_iterations={iteration_count}",
    "network.hidden=[256,256]",
    "eval.final_episodes=2",
    "eval.episodes=1",
]
with Client(sys.argv[1]) as client:
    initial_bytes = sum(client.run(count_received_bytes).values())
    result = hybrid_search.train(
        "es", lambda: gym.make("SlowPendulum-v0"), overrides, cluster=client
    )
    received_bytes = sum(client.run(count_received_bytes).values()) - initial_bytes
    candidate_bytes = result.policy.policy_params.params.nbytes
    sent_fraction = received_bytes / (iteration_count * population_size * candidate_bytes)
    assert sent_fraction < 0.1, sent_fraction
    assert set(client.run(count_child_processes).values()) == {0}
"""


def test_script_passes_its_client_and_es_sends_no_candidates(cluster):
    command = [sys.executable, "-c", CLIENT_SCRIPT, cluster.address]
    process = cluster.start_process(
        "client", *command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    wait_for_exit(process)
