"""The time until PPO averages -200 on Pendulum, with published settings."""

import statistics
import sys
import tempfile
from typing import NamedTuple

from benchmarks.measure import RUN_COMMAND, measure_command, measure_peer, parse_peer_output
from hybrid_search.analysis.tables import to_markdown
from hybrid_search.storage.run_directory import RunDirectory

CORE_COUNT = 2
SEEDS = range(5)
THIS_LIBRARY = "Ours"
PEER_MODULES = {"RLtools": "rltools", "SBX": "sbx", "Stable-Baselines3": "stable_baselines3"}
LIBRARIES_WITH_CACHE = (THIS_LIBRARY, "RLtools", "SBX")
OVERRIDES = (
    "algo=ppo env=pendulum preset=classic stop.target_return=-200 stop.target_streak=1 "
    "eval.every_steps=4096 eval.episodes=10 eval.final_episodes=1"
)


class TimeToTarget(NamedTuple):
    """The result of one library on one seed."""

    command_seconds: float
    train_seconds: float
    has_reached_target: bool


def measure_time_to_target(python: str, library: str, seed: int) -> TimeToTarget:
    """Train `library` on one seed. `python` is the peers' interpreter."""
    if library in PEER_MODULES:
        script = f"pendulum_to_return.py {PEER_MODULES[library]} {seed}"
        measurement = measure_peer(python, script, CORE_COUNT)
        output = parse_peer_output(measurement)
        return TimeToTarget(measurement.seconds, output["training"], output["reached"])
    with tempfile.TemporaryDirectory() as run_directory:
        arguments = [*OVERRIDES.split(), f"seed={seed}", f"hydra.run.dir={run_directory}"]
        measurement = measure_command([*RUN_COMMAND, *arguments], CORE_COUNT)
        summary = RunDirectory(run_directory).read_summary()
    has_reached_target = summary["stop_reason"] == "target_return"
    return TimeToTarget(measurement.seconds, summary["train_seconds"], has_reached_target)


def format_seconds(durations: list[float]) -> str:
    """Format the median and the range of several durations."""
    return f"{statistics.median(durations):.1f} s ({min(durations):.1f}–{max(durations):.1f})"


def main() -> None:
    """Measure every library on every seed. The only argument is the peers' interpreter."""
    python = sys.argv[1]
    warmup_seed = max(SEEDS) + 1
    for library in LIBRARIES_WITH_CACHE:
        measure_time_to_target(python, library, warmup_seed)

    results_by_library: dict[str, list[TimeToTarget]] = {
        library: [] for library in (THIS_LIBRARY, *PEER_MODULES)
    }
    for seed in SEEDS:
        for library, results in results_by_library.items():
            result = measure_time_to_target(python, library, seed)
            results.append(result)
            print(library, seed, *result, flush=True)

    table = []
    for library, results in results_by_library.items():
        success_count = sum(result.has_reached_target for result in results)
        table.append(
            {
                "Library": library,
                "Whole command": format_seconds([result.command_seconds for result in results]),
                "Training": format_seconds([result.train_seconds for result in results]),
                "Reached": f"{success_count} of {len(results)}",
            }
        )
    print("\n" + to_markdown(table))


if __name__ == "__main__":
    main()
