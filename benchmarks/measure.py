"""Runs a command on a chosen number of cores, and records its time and memory."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from hybrid_search.storage.run_directory import RunDirectory

ROOT = Path(__file__).parents[1]
RUN_COMMAND = [sys.executable, "-m", "hybrid_search.run"]
CLI_PATH = str(Path(sys.executable).with_name("hybrid-search"))

NO_EARLY_STOP = "stop.target_return=null eval.final_episodes=1"
"""Overrides that make a run use its whole budget, and keep its final evaluation short."""
NO_EVALUATION = "eval.every_steps=1e9 eval.episodes=1"
"""Overrides that remove the periodic evaluations, except for the first and the last."""

_MEMORY_SAMPLE_SECONDS = 0.5


@dataclass
class Measurement:
    """The result of one timed command.

    Attributes:
        seconds: The wall-clock time of the whole command.
        stdout: What the command printed.
        memory_samples: Twice a second, the resident MB of the command's process and then of each
            of its descendants.
        rate: The throughput in env steps per second.
    """

    seconds: float = 0.0
    stdout: str = ""
    memory_samples: list[list[float]] = field(default_factory=list)
    rate: float = 0.0

    @property
    def peak_mb(self) -> float:
        """The largest total resident memory of all processes, in MB."""
        return max(map(sum, self.memory_samples), default=0)


def _sample_resident_mb(pid: int) -> list[float]:
    with suppress(psutil.Error):
        parent = psutil.Process(pid)
        processes = [parent, *parent.children(recursive=True)]
        return [process.memory_info().rss / 1e6 for process in processes]
    return [0]


def measure_command(
    command: Sequence[str],
    core_count: int,
    environment: dict[str, str] | None = None,
    expected_status: int = 0,
) -> Measurement:
    """Run a command in the repository root, and measure its time and memory.

    Args:
        command: The program and its arguments.
        core_count: The number of cores that the command may use.
        environment: Additional environment variables.
        expected_status: The exit status that counts as success.

    Raises:
        RuntimeError: If the command exits with another status.
    """
    allowed_cores = sorted(os.sched_getaffinity(0))[-core_count:]
    # A forced OpenBLAS core type would slow the peers down.
    variables = {name: value for name, value in os.environ.items() if "OPENBLAS" not in name}
    measurement = Measurement()
    start_time = time.perf_counter()
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=variables | (environment or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: os.sched_setaffinity(0, allowed_cores),
    )
    while True:
        try:
            measurement.stdout, stderr = process.communicate(timeout=_MEMORY_SAMPLE_SECONDS)
            break
        except subprocess.TimeoutExpired:
            measurement.memory_samples.append(_sample_resident_mb(process.pid))
    measurement.seconds = time.perf_counter() - start_time
    if process.returncode != expected_status:
        raise RuntimeError(f"{' '.join(command)} failed:\n{stderr}")
    return measurement


def measure_run(
    overrides: str,
    core_count: int,
    *,
    warmup_iterations: int = 1,
    cooldown_iterations: int = 0,
    environment: dict[str, str] | None = None,
) -> Measurement:
    """Measure one training run through the real entry point, with logging and checkpoints on.

    Args:
        overrides: The run's overrides, separated by spaces.
        core_count: The number of cores that the run may use.
        warmup_iterations: The number of first iterations that the rate excludes.
        cooldown_iterations: The number of last iterations that the rate excludes.
        environment: Additional environment variables.
    """
    with tempfile.TemporaryDirectory() as run_directory:
        command = [*RUN_COMMAND, *overrides.split(), f"hydra.run.dir={run_directory}"]
        measurement = measure_command(command, core_count, environment)
        measurement.rate = compute_steady_rate(
            run_directory, warmup_iterations, cooldown_iterations
        )
    return measurement


def measure_concurrently(*benchmarks: Callable[[], Measurement]) -> Measurement:
    """Run several benchmarks at the same time, and return the sum of their rates."""
    with ThreadPoolExecutor(len(benchmarks)) as executor:
        futures = [executor.submit(benchmark) for benchmark in benchmarks]
        return Measurement(rate=sum(future.result().rate for future in futures))


def compute_steady_rate(
    run_directory: str, warmup_iterations: int, cooldown_iterations: int
) -> float:
    """Compute a run's env steps per second, without its first and last iterations."""
    rows = RunDirectory(run_directory).read_metrics()
    first_row = rows[warmup_iterations - 1]
    last_row = rows[-1 - cooldown_iterations]
    step_count = last_row["env_steps"] - first_row["env_steps"]
    return step_count / (last_row["seconds"] - first_row["seconds"])


def measure_sweep(
    arguments: str, core_count: int, sweep_directory: str | None = None
) -> Measurement:
    """Measure a whole sweep command. Without `sweep_directory`, its files are discarded."""
    with tempfile.TemporaryDirectory() as temporary_directory:
        directory_override = f"hydra.sweep.dir={sweep_directory or temporary_directory}"
        return measure_command([*RUN_COMMAND, *arguments.split(), directory_override], core_count)


def measure_peer(python: str, script: str, core_count: int) -> Measurement:
    """Measure another library.

    Args:
        python: The interpreter of the environment in which the peers are installed.
        script: The name of a script in `peers/` and its arguments, separated by spaces. The last
            line that it prints is a JSON object with the key `rate`.
        core_count: The number of cores that the script may use.
    """
    script_name, *arguments = script.split()
    environment = {
        "OMP_NUM_THREADS": "1",
        "PYTHONWARNINGS": "ignore",
        "JAX_COMPILATION_CACHE_DIR": str(Path(python).parents[1] / "jax-cache"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    command = [python, str(ROOT / "benchmarks/peers" / script_name), *arguments]
    measurement = measure_command(command, core_count, environment)
    measurement.rate = parse_peer_output(measurement)["rate"]
    return measurement


def parse_peer_output(measurement: Measurement) -> dict:
    """Parse the JSON object in the last line that a peer's script printed."""
    return json.loads(measurement.stdout.splitlines()[-1])
