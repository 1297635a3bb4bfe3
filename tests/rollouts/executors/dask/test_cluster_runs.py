"""Training on a real Dask cluster. `make test-cluster` also covers TLS and failures."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import QUICK_OVERRIDES, get_small_overrides, read_run_output, run_command
from loopback_cluster import LOOPBACK_HOST, LoopbackCluster

# The workers cannot import this module unless it is sent to them. Each process that runs a training
# episode leaves a marker file in its working directory. Each step appends a byte to one shared log.
ENV_SOURCE = """
from pathlib import Path

import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv


class MarkerPendulum(PendulumEnv):
    def reset(self, *, seed=None, options=None):
        is_training_seed = 2000 <= seed < 2**30
        if is_training_seed:
            Path("training_marker").touch()
        return super().reset(seed=seed, options=options)

    def step(self, action):
        with open({step_log_path!r}, "ab") as step_log:
            step_log.write(b".")
        return super().step(action)


gym.register("MarkerPendulum-v0", MarkerPendulum, max_episode_steps=33)
"""
MARKER_NAME = "training_marker"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with LoopbackCluster(tmp_path_factory.mktemp("cluster"), worker_count=2) as loopback_cluster:
        yield loopback_cluster


@pytest.mark.parametrize(
    ("algorithm", "extra_overrides"),
    [
        ("ppo", ["algo.num_envs=3"]),  # The two shards differ in size.
        ("es", ["algo.population=70"]),  # The noise spans several blocks.
        pytest.param("erl", ["algo.population=4"], marks=pytest.mark.slow),  # It records episodes.
    ],
    ids=["ppo", "es", "erl"],
)
def test_cluster_run_equals_local_run(cluster, algorithm, extra_overrides):
    step_log_path = Path("steps.log").resolve()
    Path("marker_env.py").write_text(ENV_SOURCE.format(step_log_path=str(step_log_path)))
    worker_markers = [directory / MARKER_NAME for directory in cluster.worker_directories]
    for marker in worker_markers:
        marker.unlink(missing_ok=True)
    overrides = [
        f"algo={algorithm}",
        "env.id=marker_env:MarkerPendulum-v0",
        *QUICK_OVERRIDES,
        *get_small_overrides(algorithm),
        *extra_overrides,
        "stop.max_iterations=3",
    ]

    cluster_process = run_command(
        *overrides, f"cluster={cluster.address}", "hydra.run.dir=remote", env=cluster.environment
    )
    cluster_output = cluster_process.stdout + cluster_process.stderr
    assert cluster.read_used_hosts() == {LOOPBACK_HOST}
    assert cluster_process.returncode == 0, cluster_output
    assert "parameters are sent" not in cluster_output
    assert all(marker.exists() for marker in worker_markers)
    assert not Path(MARKER_NAME).exists()
    summary = json.loads(Path("remote/summary.json").read_text())
    assert summary["total_env_steps"] == step_log_path.stat().st_size

    local_process = run_command(*overrides, "hydra.run.dir=local")
    assert local_process.returncode == 0, local_process.stderr
    assert read_run_output("remote") == read_run_output("local")


@pytest.mark.slow
def test_dask_is_not_imported_without_the_cluster_setting():
    script = (
        "import sys, hybrid_search\n"
        "hybrid_search.train('es', None, ['stop.max_iterations=1'])\n"
        "assert not {'dask', 'distributed'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)
