"""Functions with which the tests run the product and read what it has written."""

import subprocess
import sys
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import psutil
import pytest

import hybrid_search
from hybrid_search.algorithms.registry import find_algorithm
from hybrid_search.config.compose import compose_config, resolve_task_values
from hybrid_search.config.validation import parse_run_settings
from hybrid_search.envs.descriptor import open_env
from hybrid_search.rollouts.episode_seeds import EVALUATION_SEED_RANGE, FINAL_SEED_RANGE
from hybrid_search.storage.policy import read_policy_file
from hybrid_search.storage.run_directory import RunDirectory

ROOT = Path(__file__).parents[2]
RUN_COMMAND = [sys.executable, "-m", "hybrid_search.run"]
PAPER_ALGORITHMS = ["ppo", "es", "es_ppo", "max_ppo", "alt_ppo"]
QUICK_OVERRIDES = ["compile=false", "workers=1", "eval.final_episodes=3"]
# Every resume probes the env again and replays its episodes, and every worker checks the env.
SESSION_DEPENDENT_KEYS = ("train_seconds", "overhead_steps", "total_env_steps")
LOWEST_SEED_BY_PURPOSE = {
    "final": FINAL_SEED_RANGE[0],
    "eval": EVALUATION_SEED_RANGE[0],
    "train": 2000,
    "check": 0,
}


def mark_slow_except(quick_cases, all_cases):
    """Return pytest parameters, of which all but `quick_cases` run only in `make test-slow`."""
    assert set(quick_cases) <= set(all_cases)
    parameters = []
    for case in all_cases:
        arguments = case if isinstance(case, tuple) else (case,)
        marks = () if case in quick_cases else pytest.mark.slow
        parameters.append(pytest.param(*arguments, marks=marks))
    return parameters


def compose_settings(*overrides):
    return parse_run_settings(resolve_task_values(compose_config(overrides)), overrides)


def create_context_from_settings(settings):
    from hybrid_search.training import components

    descriptor = open_env(settings.env).with_network_layout(settings.network)
    return components.create_context(settings, descriptor)


def create_context(*overrides):
    return create_context_from_settings(compose_settings("workers=1", *overrides))


def create_operators(context, settings):
    from hybrid_search.training import components

    return components.create_operators(settings, context)


def needs_continuous_actions(algorithm):
    return find_algorithm(algorithm).Settings.needs_std_layer


def get_small_overrides(algorithm):
    """Return overrides with which one iteration of the algorithm takes milliseconds."""
    ppo = ["algo.horizon=20", "algo.num_envs=2", "algo.batch_size=16", "algo.epochs=1"]
    hybrid = [*ppo, "algo.population=2", "algo.max_fitness_step_fraction=null"]
    sac = ["algo.horizon=20", "algo.num_envs=2", "algo.batch_size=16", "algo.learning_starts=0"]
    sac += ["algo.updates_per_step=0.25", "algo.critic_hidden=[8,8]", "algo.atom_count=11"]
    erl = ["algo.population=2", "algo.min_learner_gain=null", "algo.comparison_episodes=2"]
    erl += ["algo.max_fitness_step_fraction=null", "algo.trailing_step_fraction=null"]
    overrides_by_algorithm = {
        "ppo": ppo,
        "sac": sac,
        "erl": [*sac, *erl],
        "es": ["algo.population=4"],
        "es_ppo": [*hybrid, "algo.ppo_iterations=2"],
        "max_ppo": [*hybrid, "algo.ppo_iterations=2"],
        "alt_ppo": [*hybrid, "algo.es_every=2"],
        "pbt": [*hybrid, "algo.exploit_every=2", "algo.episodes=1"],
        "adaptive_ppo": [
            *ppo,
            "algo.population=2",
            "algo.ppo_budget_fraction=0.5",
            "algo.min_ppo_steps=null",
        ],
    }
    common_overrides = ["network.hidden=[8,8]", "network.critic_width=null", "eval.episodes=1"]
    return overrides_by_algorithm[algorithm] + common_overrides


def train_quickly(algorithm, env, *overrides, run_dir=None):
    return hybrid_search.train(algorithm, env, [*QUICK_OVERRIDES, *overrides], run_dir, quiet=True)


def run_command(*arguments, **options):
    return subprocess.run(
        [*RUN_COMMAND, *arguments], capture_output=True, text=True, timeout=240, **options
    )


@contextmanager
def start_command(*arguments):
    process = subprocess.Popen(
        [*RUN_COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        process.stdout.close()


def wait_until(condition, process=None, timeout=120):
    """Poll `condition`. Fail after `timeout` seconds, or if `process` exits first."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        assert process is None or process.poll() is None, process.communicate()[0]
        time.sleep(0.005)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def kill_and_wait_for_workers(process):
    """Send SIGKILL to the process, wait for its workers to exit, and return their number."""
    workers = psutil.Process(process.pid).children(recursive=True)
    process.kill()
    process.wait()
    wait_until(lambda: all(map(has_exited, workers)), timeout=10)
    return len(workers)


class RunOutput(NamedTuple):
    metrics: list
    policy_bytes: bytes
    summary: dict


def drop_metric(metrics, dropped_name):
    return [{name: value for name, value in row.items() if name != dropped_name} for row in metrics]


def read_run_output(path):
    """Return everything that a finished run produced, except its timings and overhead steps."""
    run_directory = RunDirectory(path)
    arrays, _ = read_policy_file(path, best=False)
    return RunOutput(
        metrics=drop_metric(run_directory.read_metrics(), "seconds"),
        policy_bytes=b"".join(arrays[name].tobytes() for name in sorted(arrays)),
        summary=run_directory.read_summary() | dict.fromkeys(SESSION_DEPENDENT_KEYS, 0),
    )


def read_training_output(path):
    """Return the output that extending a run does not change. Extending adds an evaluation."""
    output = read_run_output(path)
    metrics = drop_metric(output.metrics, "eval_return")
    return metrics, output.policy_bytes, output.summary["final_return"]


def run_plain_episodes(env, policy, seeds):
    """Return the episodes' returns as a user would compute them, with one env and a loop."""
    returns = []
    for seed in seeds:
        observation, info = env.reset(seed=int(seed))
        policy.reset()
        episode_return = 0.0
        done = False
        while not done:
            action = policy(observation, info.get("action_mask"))
            observation, reward, terminated, truncated, info = env.step(action)
            episode_return += float(reward)
            done = terminated or truncated
        returns.append(episode_return)
    return returns


def create_counting_factory(env_factory):
    """Return an env factory, and its envs' step counts by the keys of `LOWEST_SEED_BY_PURPOSE`."""
    step_counts = Counter()

    class StepCounter(gym.Wrapper):
        def reset(self, *, seed=None, options=None):
            self.purpose = next(
                purpose
                for purpose, lowest_seed in LOWEST_SEED_BY_PURPOSE.items()
                if seed >= lowest_seed
            )
            return super().reset(seed=seed, options=options)

        def step(self, action):
            step_counts[self.purpose] += 1
            return super().step(action)

    return lambda: StepCounter(env_factory()), step_counts


def snapshot_directory(path):
    """Return the modification time and the content of every file below `path`."""
    files = (file for file in Path(path).rglob("*") if file.is_file())
    return {file: (file.stat().st_mtime_ns, file.read_bytes()) for file in files}
