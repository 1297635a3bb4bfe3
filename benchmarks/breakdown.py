"""How the time of an iteration is divided among its parts."""

import tempfile
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from envpool.box2d import BipedalWalkerGymnasiumEnvPool
from gymnasium.envs.box2d import BipedalWalker

import hybrid_search
from benchmarks.measure import NO_EARLY_STOP, measure_sweep
from benchmarks.workloads import CLASSIC_ALGORITHMS, FIVE_SEED_SWEEP, PYTHON_ENV
from hybrid_search.es.base import Strategy
from hybrid_search.learners.ppo.advantages import AdvantageEstimator
from hybrid_search.learners.ppo.optimizer import PpoOptimizer
from hybrid_search.rollouts.runners.compiled import CompiledEnvRunner
from hybrid_search.training.trainer import Trainer

ITERATION_LABEL = "iteration"
TIMED_METHODS = {
    "PPO update": [(PpoOptimizer, "update")],
    "critic and advantages": [(AdvantageEstimator, "compute_advantages")],
    "compiled CartPole and policy": [
        (CompiledEnvRunner, "collect_rollout"),
        (CompiledEnvRunner, "run_episodes"),
    ],
    "ES ask": [(Strategy, "ask")],
    "ES tell": [(Strategy, "tell")],
    "the env's step and reset": [
        (BipedalWalker, "step"),
        (BipedalWalker, "reset"),
        (BipedalWalkerGymnasiumEnvPool, "step"),
        (BipedalWalkerGymnasiumEnvPool, "reset"),
    ],
    ITERATION_LABEL: [(Trainer, "_run_iteration")],
}
"""For each label, the classes and the names of the methods whose time it sums."""

PROFILED_RUNS = [
    "algo=ppo stop.max_iterations=300",
    "algo=es_ppo stop.max_iterations=50",
    "algo=es algo.population=20 stop.max_iterations=2000",
    "algo=ppo env=bipedal_walker stop.max_iterations=6",
    "algo=es env=bipedal_walker workers=1 stop.max_iterations=1",
    "algo=es env=bipedal_walker workers=1 env.backend=envpool stop.max_iterations=2",
    "algo=es env=bipedal_walker workers=2 env.backend=envpool stop.max_iterations=2",
    f"{CLASSIC_ALGORITHMS['max_ppo']} {PYTHON_ENV} workers=2 stop.max_iterations=1",
]

_MIN_REPORTED_FRACTION = 0.005


class Profile(NamedTuple):
    """The mean time of an iteration, and each label's fraction of it in the main process."""

    seconds_per_iteration: float
    fractions: dict[str, float]


def profile_run(overrides: str) -> Profile:
    """Train in this process, with a timer around each of `TIMED_METHODS`."""
    seconds_by_label: Counter[str] = Counter()
    active_labels: set[str] = set()

    def add_timer(label: str, method: Callable) -> Callable:
        def call_with_timer(*args: Any, **kwargs: Any) -> Any:
            is_nested_call = label in active_labels
            is_outside_iteration = not active_labels and label != ITERATION_LABEL
            if is_nested_call or is_outside_iteration:
                return method(*args, **kwargs)
            active_labels.add(label)
            start_time = time.perf_counter()
            result = method(*args, **kwargs)
            seconds_by_label[label] += time.perf_counter() - start_time
            active_labels.remove(label)
            return result

        return call_with_timer

    with ExitStack() as stack:
        for label, methods in TIMED_METHODS.items():
            for target_class, method_name in methods:
                timed_method = add_timer(label, getattr(target_class, method_name))
                stack.enter_context(mock.patch.object(target_class, method_name, timed_method))
        run_directory = stack.enter_context(tempfile.TemporaryDirectory())
        all_overrides = f"{overrides} {NO_EARLY_STOP}".split()
        result = hybrid_search.train(overrides=all_overrides, run_dir=run_directory, quiet=True)
        iteration_count = result.summary["iterations"]
    total_seconds = seconds_by_label.pop(ITERATION_LABEL)
    fractions = {
        label: seconds / total_seconds for label, seconds in seconds_by_label.most_common()
    }
    return Profile(total_seconds / iteration_count, fractions)


def report_sweep_startup() -> None:
    """Print the time of a five-seed sweep, and how much of it passes before the first run."""
    with tempfile.TemporaryDirectory() as sweep_directory:
        start_time = time.time()
        seconds = measure_sweep(FIVE_SEED_SWEEP, 2, sweep_directory).seconds
        config_paths = Path(sweep_directory).glob("*/*/config.yaml")
        startup_seconds = min(path.stat().st_mtime for path in config_paths) - start_time
    print(f"five seeds: {seconds:.1f} s, of which {startup_seconds:.1f} s before the first run")


def main() -> None:
    """Print the profile of each run in `PROFILED_RUNS`, and a sweep's start-up time."""
    for overrides in PROFILED_RUNS:
        profile = profile_run(overrides)
        breakdown = ", ".join(
            f"{label} {fraction:.0%}"
            for label, fraction in profile.fractions.items()
            if fraction > _MIN_REPORTED_FRACTION
        )
        milliseconds = 1000 * profile.seconds_per_iteration
        print(f"{overrides}\n  {milliseconds:.2f} ms per iteration: {breakdown}")
    report_sweep_startup()


if __name__ == "__main__":
    main()
