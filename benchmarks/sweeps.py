"""A sweep's speed-up on two cores, overhead, report time and pruning."""

import csv
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.measure import CLI_PATH, measure_command, measure_sweep

CORE_COUNT = 2
SAMPLER_SEEDS = (0, 1, 2)
SEGMENT_COUNT = 5


def report_two_core_speedup(label: str, arguments: str) -> None:
    """Print the time of a sweep on one core and on two."""
    one_core_seconds = measure_sweep(arguments, core_count=1).seconds
    two_core_seconds = measure_sweep(arguments, core_count=2).seconds
    print(
        f"{label}: {one_core_seconds:.1f} s on one core, {two_core_seconds:.1f} s on two: "
        f"{one_core_seconds / two_core_seconds:.2f}x"
    )


def report_overhead() -> None:
    """Print the time per run and the memory in each fifth of a sweep of 1,000 runs."""
    # Each trial is one run with almost no training or evaluation, so only overhead remains.
    arguments = (
        "-m algo=es algo.sigma2=range(0.001,1.0005,0.001) stop.max_iterations=1 "
        "eval.final_episodes=1"
    )
    with tempfile.TemporaryDirectory() as sweep_directory:
        measurement = measure_sweep(arguments, CORE_COUNT, sweep_directory)
        summary_paths = Path(sweep_directory).glob("*/*/summary.json")
        end_times = sorted(path.stat().st_mtime for path in summary_paths)
    run_count = len(end_times)
    print(
        f"{run_count} runs in {measurement.seconds:.1f} s on two cores: "
        f"{CORE_COUNT * measurement.seconds / run_count:.3f} core-seconds per run"
    )
    memory_samples = measurement.memory_samples
    for segment in range(SEGMENT_COUNT):
        first_run = segment * run_count // SEGMENT_COUNT
        last_run = (segment + 1) * run_count // SEGMENT_COUNT - 1
        seconds_per_run = (end_times[last_run] - end_times[first_run]) / (last_run - first_run)
        middle_sample = (2 * segment + 1) * len(memory_samples) // (2 * SEGMENT_COUNT)
        parent_mb, *worker_mbs = memory_samples[middle_sample]
        print(
            f"  fifth {segment + 1}: {CORE_COUNT * seconds_per_run:.3f} core-seconds per run; "
            f"parent {parent_mb:.0f} MB, largest worker {max(worker_mbs):.0f} MB"
        )


def report_analysis_time() -> None:
    """Print the time of `report`, `load_results` and `status` on a large sweep."""
    arguments = (
        "-m algo=es algo.sigma2=range(0.01,0.205,0.01) optimizer.lr=range(0.0005,0.0052,0.0005) "
        "seeds=5 stop.max_iterations=150 eval.final_episodes=1"
    )
    with tempfile.TemporaryDirectory() as sweep_directory:
        measure_sweep(arguments, CORE_COUNT, sweep_directory)
        run_count = len(list(Path(sweep_directory).glob("*/*/summary.json")))
        report_command = [CLI_PATH, "report", sweep_directory, "--out", f"{sweep_directory}/report"]
        report_seconds = measure_command(report_command, CORE_COUNT).seconds
        script = f"import hybrid_search; hybrid_search.load_results({sweep_directory!r})"
        load_seconds = measure_command([sys.executable, "-c", script], CORE_COUNT).seconds
        status_seconds = measure_command([CLI_PATH, "status", sweep_directory], CORE_COUNT).seconds
    print(f"a new process, load_results: {load_seconds:.1f} s; status: {status_seconds:.2f} s")
    print(f"a report on {run_count} runs: {report_seconds:.1f} s")


def format_values(values: list[float]) -> str:
    """Format numbers with one decimal, separated by commas."""
    return ", ".join(f"{value:.1f}" for value in values)


def report_pruning() -> None:
    """Print the env steps of a TPE sweep and its winner's score, with and without pruning."""
    pruner_overrides = {"with pruning": "", "without": "hydra.sweeper.pruner=null"}
    for label, pruner_override in pruner_overrides.items():
        million_steps = []
        holdout_scores = []
        for seed in SAMPLER_SEEDS:
            arguments = f"-cn es_cartpole_tpe hydra.sweeper.sampler.seed={seed} {pruner_override}"
            with tempfile.TemporaryDirectory() as sweep_directory:
                measure_sweep(arguments, CORE_COUNT, sweep_directory)
                with Path(sweep_directory, "results.csv").open(newline="") as results_file:
                    rows = list(csv.DictReader(results_file))
            million_steps.append(sum(int(row["env_steps"]) for row in rows) / 1e6)
            holdout_scores.append(float(rows[0]["holdout_objective"]))
        print(
            f"TPE {label}: mean {statistics.fmean(million_steps):.1f}M env steps "
            f"({format_values(million_steps)}); winner on unseen seeds "
            f"{statistics.fmean(holdout_scores):.1f} ({format_values(holdout_scores)})"
        )


if __name__ == "__main__":
    report_two_core_speedup(
        "35 equal runs", "-cn max_ppo_cartpole stop.target_return=null stop.max_env_steps=300e3"
    )
    report_two_core_speedup("es_cartpole", "-cn es_cartpole")
    report_overhead()
    report_analysis_time()
    report_pruning()
