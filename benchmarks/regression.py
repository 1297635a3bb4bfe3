"""Times the default paths of this checkout and of another installed version, side by side.

    python -m benchmarks.regression BASELINE_PYTHON [--rounds N] [--only NAME,...]

A shared machine's speed drifts, so the two versions alternate in many short rounds. Each result is
this checkout's time divided by the baseline's: the geometric mean over the rounds, with its 95%
interval. Training is timed per env step in a warm process, and commands are timed as a whole.
"""

import argparse
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.measure import NO_EARLY_STOP, NO_EVALUATION, compute_steady_rate, measure_command
from hybrid_search.analysis.statistics.intervals import compute_mean_interval

CORE_COUNT = 2
TRAINING_WORKLOADS = {
    "default_cartpole": f"env=cartpole_v1 stop.max_iterations=16 {NO_EVALUATION}",
    "default_lander": f"env=lunar_lander stop.max_iterations=6 {NO_EVALUATION}",
    "paper_ppo": "algo=ppo env=cartpole stop.max_iterations=100",
    "paper_es": "algo=es env=cartpole stop.max_iterations=500",
    "paper_es_ppo": "algo=es_ppo env=cartpole stop.max_iterations=20",
    "es_pendulum": f"algo=es env=pendulum stop.max_iterations=6 {NO_EVALUATION}",
    "ppo_gru": "algo=ppo env=pendulum network=gru algo.epochs=2 stop.max_iterations=4 "
    + NO_EVALUATION,
}
COMMAND_WORKLOADS = {
    "run_command": "algo=es_ppo env=cartpole stop.max_iterations=1 hydra.run.dir=output",
    "sweep_command": "-m algo=ppo env=cartpole seed=0,1 algo.clip=0.1,0.2 stop.max_iterations=5",
}
TRAINING_SERVER = """
import sys, hybrid_search
for line in sys.stdin:
    run_dir, *overrides = line.split()
    hybrid_search.train(overrides=overrides, run_dir=run_dir, quiet=True)
    print(flush=True)
"""

type Timer = Callable[[str], float]


@contextmanager
def open_training_timer(python: str) -> Iterator[Timer]:
    """Yield a function that trains with the given overrides and returns the seconds per step."""

    def time_training(overrides: str) -> float:
        with tempfile.TemporaryDirectory() as run_dir:
            print(run_dir, overrides, NO_EARLY_STOP, file=server.stdin, flush=True)
            if not server.stdout.readline():
                raise RuntimeError(f"{python} failed to train with {overrides}")
            return 1 / compute_steady_rate(run_dir, warmup_iterations=1, cooldown_iterations=1)

    # In the repository's root, both interpreters would import this checkout.
    with subprocess.Popen(
        [python, "-c", TRAINING_SERVER],
        cwd=tempfile.gettempdir(),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    ) as server:
        yield time_training


def time_command(python: str, arguments: str) -> float:
    """Return the seconds of a whole command, run in an empty directory."""
    with tempfile.TemporaryDirectory() as directory:
        command = ["env", "-C", directory, python, "-m", "hybrid_search.run", *arguments.split()]
        return measure_command(command, CORE_COUNT).seconds


def measure_ratio(timer: Timer, baseline_timer: Timer, arguments: str, round_count: int) -> str:
    """Time both versions after one warm-up each, and format the ratio of their times."""
    timers = [timer, baseline_timer]
    log_ratios = []
    for _ in range(1 + round_count):
        seconds = {version_timer: version_timer(arguments) for version_timer in timers}
        log_ratios.append(np.log(seconds[timer] / seconds[baseline_timer]))
        timers.reverse()
    estimate = compute_mean_interval(np.array(log_ratios[1:]))
    mean, low, high = np.exp([estimate.value, estimate.low, estimate.high])
    return f"{mean:.3f} [{low:.3f}, {high:.3f}]"


def main() -> None:
    workloads = TRAINING_WORKLOADS | COMMAND_WORKLOADS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("baseline_python", type=Path)
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--only", default=",".join(workloads))
    arguments = parser.parse_args()
    interpreters = [sys.executable, str(arguments.baseline_python.absolute())]
    with ExitStack() as stack:
        training_timers = [stack.enter_context(open_training_timer(path)) for path in interpreters]
        command_timers = [partial(time_command, path) for path in interpreters]
        for name in arguments.only.split(","):
            timer, baseline_timer = (
                training_timers if name in TRAINING_WORKLOADS else command_timers
            )
            ratio = measure_ratio(timer, baseline_timer, workloads[name], arguments.rounds)
            print(f"{name}: {ratio}", flush=True)


if __name__ == "__main__":
    main()
