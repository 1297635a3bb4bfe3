"""How efficiently a Dask cluster turns its workers' time into env steps."""

import statistics
import sys
import tempfile
from functools import partial
from typing import NamedTuple

from benchmarks.measure import (
    NO_EARLY_STOP,
    NO_EVALUATION,
    ROOT,
    compute_steady_rate,
    measure_concurrently,
    measure_run,
)
from hybrid_search.analysis.tables import to_markdown

sys.path.append(str(ROOT / "tests/support"))
from network_namespaces import NamespaceCluster

COMMON_OVERRIDES = f"preset=classic {NO_EVALUATION} {NO_EARLY_STOP}"

type Table = list[dict[str, str]]


class ClusterWorkload(NamedTuple):
    """A run on the cluster, and its baseline on one core without a cluster."""

    name: str
    cluster_overrides: str
    local_overrides: str


def measure_cluster_rate(cluster: NamespaceCluster, overrides: str) -> float:
    """Return the env steps per second of a run, without its first and last iteration."""
    with tempfile.TemporaryDirectory() as run_directory:
        process = cluster.start_run(*overrides.split(), f"hydra.run.dir={run_directory}")
        output, _ = process.communicate()
        assert process.returncode == 0, output
        return compute_steady_rate(run_directory, warmup_iterations=1, cooldown_iterations=1)


def format_efficiency(
    cluster_rates: list[float], baseline_rates: list[float], worker_count: int
) -> str:
    """Format the median and the range of the rate per worker, relative to a baseline."""
    efficiencies = [
        cluster_rate / baseline_rate / worker_count
        for cluster_rate, baseline_rate in zip(cluster_rates, baseline_rates, strict=True)
    ]
    median = statistics.median(efficiencies)
    return f"{median:.0%} ({min(efficiencies):.0%}–{max(efficiencies):.0%})"


def measure_workload(
    cluster: NamespaceCluster, workload: ClusterWorkload, worker_count: int, round_count: int
) -> dict[str, str]:
    """Compare the cluster with one local run, and with each of two concurrent local runs."""
    measure_local_run = partial(
        measure_run, f"{workload.local_overrides} workers=1", core_count=2, cooldown_iterations=1
    )
    cluster_rates = []
    local_rates = []
    concurrent_rates = []
    for _ in range(round_count):
        cluster_rates.append(measure_cluster_rate(cluster, workload.cluster_overrides))
        local_rates.append(measure_local_run().rate)
        concurrent_rates.append(measure_concurrently(measure_local_run, measure_local_run).rate / 2)
    return {
        "Work": workload.name,
        "Workers": str(worker_count),
        "Cluster": f"{statistics.median(cluster_rates):,.0f}/s",
        "One core": f"{statistics.median(local_rates):,.0f}/s",
        "Efficiency": format_efficiency(cluster_rates, local_rates, worker_count),
        "Against two runs at once": format_efficiency(
            cluster_rates, concurrent_rates, worker_count
        ),
    }


def measure_efficiency(
    workloads: list[ClusterWorkload], *, worker_count: int, round_count: int
) -> Table:
    """Start a cluster, and return a row for each workload."""
    rows = []
    with NamespaceCluster(comm_timeout=60) as cluster:
        worker_names = [f"worker{index}" for index in range(worker_count)]
        for worker_name in worker_names:
            cluster.start_worker(worker_name)
        cluster.wait_for_workers(*worker_names)
        for workload in workloads:
            row = measure_workload(cluster, workload, worker_count, round_count)
            print(*row.values(), sep="  ", flush=True)
            rows.append(row)
    return rows


def measure_job_overhead() -> Table:
    """Print the cost of a job. With episodes of one step, an iteration is only overhead."""
    overrides = (
        f"algo=es env.id=Pendulum-v1 env.max_episode_steps=1 {COMMON_OVERRIDES} "
        "stop.max_iterations=40"
    )
    with NamespaceCluster() as cluster:
        cluster.start_worker("worker")
        cluster.wait_for_workers("worker")

        def measure_iteration_ms(population: int) -> float:
            rate = measure_cluster_rate(cluster, f"{overrides} algo.population={population}")
            return 1000 * population / rate

        # Each job of a single worker takes half of the remaining episodes, so a population of 2
        # gives 2 jobs, and one of 64 gives 7.
        two_job_ms = measure_iteration_ms(2)
        seven_job_ms = measure_iteration_ms(64)
    job_ms = (seven_job_ms - two_job_ms) / (7 - 2)
    print(f"an iteration of 2 jobs: {two_job_ms:.0f} ms; a further job: {job_ms:.0f} ms")
    return []


def measure_walker() -> Table:
    """Measure ES and PPO on BipedalWalker, with two workers."""
    env_overrides = f"env.id=BipedalWalker-v3 {COMMON_OVERRIDES}"
    es_overrides = f"algo=es {env_overrides} stop.max_iterations=4"
    ppo_overrides = f"algo=ppo {env_overrides} stop.max_iterations=10"
    workloads = [
        ClusterWorkload("ES, walker", es_overrides, es_overrides),
        ClusterWorkload("PPO, walker", ppo_overrides, ppo_overrides),
    ]
    return measure_efficiency(workloads, worker_count=2, round_count=3)


def measure_slow_simulator() -> Table:
    """Measure ES on an env that sleeps, with 32 workers."""
    overrides = f"algo=es env.id=benchmarks.python_env:SlowSimulator-v0 {COMMON_OVERRIDES}"
    workload = ClusterWorkload(
        name="ES, sleeper",
        cluster_overrides=f"{overrides} algo.population=128 stop.max_iterations=6",
        # The local rate does not depend on the population, so a small one is enough.
        local_overrides=f"{overrides} algo.population=4 stop.max_iterations=4",
    )
    return measure_efficiency([workload], worker_count=32, round_count=1)


SECTIONS = {
    "overhead": measure_job_overhead,
    "walker": measure_walker,
    "sleeper": measure_slow_simulator,
}
"""The sections that the command line can select."""


def main() -> None:
    """Run the sections that the arguments name, or all of them, and print a Markdown table."""
    table = []
    for section_name in sys.argv[1:] or SECTIONS:
        table += SECTIONS[section_name]()
    if table:
        print("\n" + to_markdown(table))


if __name__ == "__main__":
    main()
