"""A connection to a cluster that has no workers until it has tasks."""

import subprocess
import sys

import pytest
from loopback_cluster import LOOPBACK_HOST, LoopbackCluster

pytest.importorskip("distributed")

# It runs in a subprocess, which has the cluster's audit hook. `Adaptive` sizes a cluster by the
# scheduler's `adaptive_target`, so the script prints that where a worker would have to join.
CLIENT_SOURCE = """
import logging
import sys
import time

import distributed

from hybrid_search.rollouts.executors.dask import connection


def get_log_levels():
    return [logging.getLogger(name).level for name in ("distributed", "distributed.client")]


def wait_for_demand(_):
    for _ in range(100):
        if target := observer.sync(observer.scheduler.adaptive_target):
            break
        time.sleep(0.05)
    print(target)
    raise SystemExit


observer = distributed.Client(sys.argv[1], set_as_default=False)
assert observer.sync(observer.scheduler.adaptive_target) == 0
expected_levels = get_log_levels()
cluster = connection.ClusterConnection(sys.argv[1])
assert get_log_levels() != expected_levels
connection.time = type("Clock", (), {"monotonic": time.monotonic, "sleep": wait_for_demand})
try:
    cluster.get_thread_count()
finally:
    cluster.close()
    observer.close()
    assert get_log_levels() == expected_levels
"""


def test_waiting_run_requests_a_worker_and_restores_dask_loggers(tmp_path):
    with LoopbackCluster(tmp_path, worker_count=0) as cluster:
        command = [sys.executable, "-c", CLIENT_SOURCE, cluster.address]
        process = subprocess.run(
            command, env=cluster.environment, capture_output=True, text=True, check=False
        )
        assert (process.returncode, process.stdout) == (0, "1\n"), process.stderr
        assert cluster.read_used_hosts() == {LOOPBACK_HOST}
