"""A worker's memory, and how time and memory grow with the size of a job."""

from benchmarks.measure import NO_EARLY_STOP, measure_run
from hybrid_search.analysis.tables import to_markdown

SCALE_FACTOR = 10
BASE_SIZE_BY_TEMPLATE = {
    "algo=es stop.max_iterations=20 algo.population={}": 1000,
    "algo=es_ppo stop.max_iterations=10 algo.population={}": 10,
    "algo=max_ppo stop.max_iterations=10 algo.population={}": 10,
    "algo=es stop.max_iterations=500 algo.population=20 network.hidden=[{}]": 100,
    "algo=es stop.max_iterations={}": 3000,
}


def report_worker_memory() -> None:
    """Print the peak resident memory of the largest env worker."""
    overrides = f"algo=max_ppo env=bipedal_walker {NO_EARLY_STOP} stop.max_iterations=2"
    measurement = measure_run(overrides, core_count=2)
    peak_mb = max(max(worker_mbs, default=0) for _, *worker_mbs in measurement.memory_samples)
    print(f"largest env worker: {peak_mb:.0f} MB")


def report_scaling() -> None:
    """Print the rate, time and memory of each job at its base size and at ten times that size."""
    table = []
    for template, base_size in BASE_SIZE_BY_TEMPLATE.items():
        large_size = SCALE_FACTOR * base_size
        small = measure_run(f"{template.format(base_size)} {NO_EARLY_STOP}", core_count=1)
        large = measure_run(f"{template.format(large_size)} {NO_EARLY_STOP}", core_count=1)
        table.append(
            {
                "Settings": template.format(f"{base_size}→{large_size}"),
                "Steps/s": f"{small.rate:,.0f} → {large.rate:,.0f}",
                "Whole command, s": f"{small.seconds:.1f} → {large.seconds:.1f}",
                "Peak MB": f"{small.peak_mb:.0f} → {large.peak_mb:.0f}",
            }
        )
    print("\n" + to_markdown(table))


if __name__ == "__main__":
    report_worker_memory()
    report_scaling()
