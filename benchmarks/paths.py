"""The latency of start-up, sweeps, saved policies, trackers and `compile`."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

import hybrid_search
from benchmarks.measure import (
    CLI_PATH,
    NO_EARLY_STOP,
    NO_EVALUATION,
    ROOT,
    RUN_COMMAND,
    measure_command,
    measure_run,
)
from hybrid_search.analysis.tables import to_markdown
from hybrid_search.storage.run_directory import RunDirectory

CORE_COUNT = 2
LANDER_PPO = "algo=ppo env.id=LunarLander-v3 stop.max_env_steps=20e3 budget_size=large"
CARTPOLE_ES_PPO = "algo=es_ppo env=cartpole"
OVERRIDES_BY_NETWORK = {
    "mlp": LANDER_PPO,
    "gru": f"{LANDER_PPO} network=gru",
    "cnn": "algo=ppo env.id=CarRacing-v3 env.max_episode_steps=20 algo.horizon=8",
}


class Row(NamedTuple):
    """One row of the table: what was measured, and the formatted time."""

    label: str
    time: str


def measure_median(measure_seconds: Callable[[], float], round_count: int = 3) -> str:
    """Call `measure_seconds` several times, and format the median."""
    return f"{statistics.median(measure_seconds() for _ in range(round_count)):.1f} s"


def time_command(
    *command: str, expected_status: int = 0, environment: dict[str, str] | None = None
) -> float:
    """Return the wall-clock seconds of a command."""
    return measure_command(command, CORE_COUNT, environment, expected_status).seconds


def time_run(overrides: str, environment: dict[str, str] | None = None) -> float:
    """Return the wall-clock seconds of a whole training command."""
    return measure_run(overrides, CORE_COUNT, environment=environment).seconds


def time_first_progress(overrides: str, directory: Path) -> float:
    """Return the seconds until a run with an empty kernel cache reports its first iteration."""
    cache_directory = tempfile.mkdtemp(dir=directory)
    run_directory = tempfile.mkdtemp(dir=directory)
    start_time = time.perf_counter()
    with subprocess.Popen(
        [*RUN_COMMAND, *overrides.split(), f"hydra.run.dir={run_directory}"],
        cwd=ROOT,
        env=os.environ | {"HYBRID_SEARCH_CACHE": cache_directory},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        next(line for line in process.stderr if "iteration 1," in line)
        seconds = time.perf_counter() - start_time
        process.terminate()
        process.communicate()
    return seconds


def time_outside_training(overrides: str, directory: Path) -> float:
    """Return a command's seconds minus its training time, with a kernel cache in `directory`."""
    run_directory = tempfile.mkdtemp(dir=directory)
    seconds = time_command(
        *RUN_COMMAND,
        *overrides.split(),
        f"hydra.run.dir={run_directory}",
        environment={"HYBRID_SEARCH_CACHE": str(directory / "cache")},
    )
    return seconds - RunDirectory(run_directory).read_summary()["train_seconds"]


def measure_startup(directory: Path) -> Iterator[Row]:
    """Measure first runs, later runs with other shapes, and commands that exit early."""
    for overrides in (CARTPOLE_ES_PPO, LANDER_PPO):
        median = measure_median(partial(time_first_progress, overrides, directory))
        yield Row(f"first progress, empty cache: {overrides}", median)

    time_outside_training(LANDER_PPO, directory)  # Fills the cache.
    for override in ("env.id=Pendulum-v1", "network.hidden=[96,48]", "algo.batch_size=200"):
        seconds = time_outside_training(f"{LANDER_PPO} {override}", directory)
        yield Row(f"outside training, after one earlier run: {override}", f"{seconds:.1f} s")

    time_run(f"{CARTPOLE_ES_PPO} stop.max_iterations=2")  # Fills the default cache.
    seconds = statistics.median(time_run(f"{CARTPOLE_ES_PPO} seed={seed}") for seed in range(5))
    yield Row(f"{CARTPOLE_ES_PPO}, seeds 0–4", f"{seconds:.1f} s")

    for argument, exit_status in {"--help": 0, "algo.sigma2=0": 2, "env.id=Nope-v0": 2}.items():
        command = [*RUN_COMMAND, argument, f"hydra.run.dir={directory}/rejected"]
        median = measure_median(partial(time_command, *command, expected_status=exit_status))
        yield Row(argument, median)


def count_cached_kernels(cache_directory: Path) -> int:
    """Count the compiled kernels in a cache. Numba writes one `.nbc` file for each."""
    return len(list(cache_directory.rglob("*.nbc")))


def measure_shape_sweep(directory: Path) -> Iterator[Row]:
    """Measure a sweep over network widths and batch sizes, and count what it compiles."""
    hidden_sizes = ",".join(f"[{width},{width}]" for width in (16, 32, 48, 64, 100, 128))
    arguments = (
        f"-m {LANDER_PPO} {NO_EARLY_STOP} network.hidden={hidden_sizes} "
        "algo.batch_size=32,64,100,128,256"
    )
    cache_directory = directory / "cache"
    for cache_state in ("empty", "warm"):
        initial_kernel_count = count_cached_kernels(cache_directory)
        seconds = time_command(
            *RUN_COMMAND,
            *arguments.split(),
            f"hydra.sweep.dir={directory / cache_state}",
            environment={"HYBRID_SEARCH_CACHE": str(cache_directory)},
        )
        build_count = count_cached_kernels(cache_directory) - initial_kernel_count
        yield Row(
            f"30 widths and batch sizes, {cache_state} cache",
            f"{seconds:.1f} s, {build_count} builds",
        )


def measure_policy_usage(directory: Path) -> Iterator[Row]:
    """Measure repeated training, inference, evaluation, export and resume for each network."""
    for network, overrides in OVERRIDES_BY_NETWORK.items():
        for row in _measure_network_usage(overrides, directory / network):
            yield Row(f"{network}: {row.label}", row.time)


def _measure_network_usage(overrides: str, directory: Path) -> Iterator[Row]:
    short_run = f"{overrides} {NO_EARLY_STOP} eval.episodes=1 stop.max_iterations=2".split()
    run_indices = itertools.count()

    def train_new_run() -> None:
        new_directory = directory / str(next(run_indices))
        hybrid_search.train(overrides=short_run, run_dir=new_directory, quiet=True)

    train_new_run()
    train_count = 4
    seconds = timeit.timeit(train_new_run, number=train_count) / train_count
    yield Row("a further train() of two iterations", f"{seconds:.2f} s")

    run_directory = str(directory / "0")
    policy = hybrid_search.load_policy(run_directory)
    observation = policy.observation_space.sample()
    action_count = 200
    seconds = min(timeit.repeat(lambda: policy(observation), number=action_count)) / action_count
    yield Row("one action", f"{1e6 * seconds:.0f} µs")

    script = (
        f"import hybrid_search; policy = hybrid_search.load_policy({run_directory!r}); "
        "policy(policy.observation_space.sample())"
    )
    commands = {
        "a new process, load_policy and an action": [sys.executable, "-c", script],
        "eval, 10 episodes": [CLI_PATH, "eval", run_directory, "--episodes", "10"],
    }
    for label, command in commands.items():
        yield Row(label, measure_median(partial(time_command, *command)))

    seconds = time_command(CLI_PATH, "export", run_directory, f"{run_directory}.onnx")
    yield Row("export to ONNX", f"{seconds:.1f} s")
    seconds = time_command(CLI_PATH, "resume", run_directory, "stop.max_iterations=3")
    yield Row("resume, for one iteration", f"{seconds:.1f} s")


def measure_trackers(_directory: Path) -> Iterator[Row]:
    """Measure a run of many short iterations with each tracker. W&B runs offline."""
    environment = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    for tracker in ("none", "tensorboard", "wandb"):
        overrides = f"algo=es {NO_EARLY_STOP} stop.max_iterations=10000 tracker={tracker}"
        median = measure_median(partial(time_run, overrides, environment))
        yield Row(f"ES on CartPole, 10,000 iterations, tracker={tracker}", median)


def measure_compile_setting(_directory: Path) -> Iterator[Row]:
    """Compare the compiled PPO update with torch's, by the time of steady-state training."""
    step_count = 100_000
    overrides = f"{LANDER_PPO} {NO_EARLY_STOP} {NO_EVALUATION}"

    def time_steps(compile_value: str) -> float:
        measurement = measure_run(
            f"{overrides} compile={compile_value}", CORE_COUNT, cooldown_iterations=1
        )
        return step_count / measurement.rate

    kernel_seconds = []
    torch_seconds = []
    for _ in range(3):  # The two alternate, so that drift in the machine's speed affects both.
        kernel_seconds.append(time_steps("true"))
        torch_seconds.append(time_steps("false"))
    yield Row(
        f"PPO on LunarLander, per {step_count:,} steps: compile=true; compile=false",
        f"{statistics.median(kernel_seconds):.1f} s; {statistics.median(torch_seconds):.1f} s",
    )


SECTIONS = {
    "starting": measure_startup,
    "sweeping": measure_shape_sweep,
    "using": measure_policy_usage,
    "tracking": measure_trackers,
    "compiling": measure_compile_setting,
}
"""The sections that the command line can select. Each takes a temporary directory."""


def main() -> None:
    """Run the sections that the arguments name, or all of them, and print a Markdown table."""
    table = []
    for section_name in sys.argv[1:] or SECTIONS:
        with tempfile.TemporaryDirectory() as directory:
            for row in SECTIONS[section_name](Path(directory)):
                print(row.label, row.time, sep="  ", flush=True)
                table.append({"Path": row.label, "Time": row.time})
    print("\n" + to_markdown(table))


if __name__ == "__main__":
    main()
