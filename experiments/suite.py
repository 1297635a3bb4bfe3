"""Runs every algorithm's defaults on the standard tasks.

    python -m experiments.suite [NAME ...]
    python -m experiments.suite table

Each name is an algorithm, a task or a seed, and restricts the runs to those that have it. Runs that
`suite.csv` holds are skipped. `table` prints the recorded results and trains nothing.
"""

import itertools
import sys
from collections.abc import Collection, Sequence
from typing import NamedTuple

import gymnasium as gym
import numpy as np

import hybrid_search
from experiments.records import ResultTable, Row
from hybrid_search.algorithms.adaptive_ppo import Phase
from hybrid_search.analysis.statistics import aggregates
from hybrid_search.analysis.statistics.intervals import compute_mean_interval
from hybrid_search.analysis.tables import Estimate, to_markdown
from hybrid_search.errors import DivergenceError

RESULTS = ResultTable("suite.csv")
DEFAULT_SEEDS = [str(seed) for seed in range(5)]
"""The defaults were tuned on seeds from 100."""
EPISODE_COUNT = 20
ADAPTIVE_PPO = "adaptive_ppo"
ES_ABLATION = "no_es_update"
"""Adaptive PPO with an ES phase that changes no parameter."""
ES_ABLATION_TASK = "BipedalWalker-v3"
"""The only standard task whose budget is large enough for an ES phase."""
HIGH_GAMMA_PPO = "high_gamma_ppo"
"""PPO for Swimmer, where the return depends on a long horizon."""
TASK_BY_CONTROL = {ES_ABLATION: ES_ABLATION_TASK, HIGH_GAMMA_PPO: "Swimmer-v5"}
"""The only task on which each control runs."""
OVERRIDES_BY_ALGORITHM = {
    ADAPTIVE_PPO: ["algo=adaptive_ppo"],
    "ppo": ["algo=ppo"],
    "es": ["algo=es"],
    "es_ppo": ["algo=es_ppo"],
    "max_ppo": ["algo=max_ppo"],
    "alt_ppo": ["algo=alt_ppo"],
    "pbt": ["algo=pbt"],
    "classic_ppo": ["algo=ppo", "preset=classic"],
    "sep_cma": ["algo=es", "algo.strategy=sep_cma"],
    ES_ABLATION: ["algo=adaptive_ppo", "es_optimizer.lr=1e-12"],
    HIGH_GAMMA_PPO: ["algo=ppo", "algo.gamma=0.9999", "algo.gae_lambda=0.98"],
}


class Task(NamedTuple):
    """One env of the suite.

    Attributes:
        reference_return: The return whose normalized score is 1. A held-out task has none.
        max_env_steps: The training budget.
        overrides: How the env is simulated and evaluated. They never change an algorithm.
    """

    reference_return: float | None
    max_env_steps: float = 1e6
    overrides: tuple[str, ...] = ()


WALKER_OVERRIDES = ("env.backend=envpool", "eval.final_episodes=100")
STANDARD_TASKS = {
    # The reference is the best published PPO after a million steps: see docs/results/learning.md.
    "HalfCheetah-v5": Task(5819),
    "Hopper-v5": Task(2609),
    "Walker2d-v5": Task(3589),
    "Ant-v5": Task(3258),
    "Swimmer-v5": Task(282),
    # The reference is Gymnasium's reward threshold.
    "LunarLander-v3": Task(200),
    "BipedalWalker-v3": Task(300, 3e6, WALKER_OVERRIDES),
    "Pusher-v5": Task(None),
    "Humanoid-v5": Task(None),
}
SMALL_TASKS = {
    "CartPole-v1": Task(475, 20e3),
    "Acrobot-v1": Task(-100, 50e3),
    "Pendulum-v1": Task(-200, 200e3),
}
LONG_TASKS = {"BipedalWalkerHardcore-v3": Task(None, 30e6, WALKER_OVERRIDES)}
"""These run only when they are named, because one run takes about an hour."""
TASKS = STANDARD_TASKS | SMALL_TASKS | LONG_TASKS


def train_seed(algorithm: str, task: str, seed: str) -> list[Row]:
    """Train one run, and return its rows.

    A run of adaptive PPO that never leaves the PPO phase equals PPO's, and gives a row for both.
    """
    overrides = [f"env.id={task}", f"stop.max_env_steps={TASKS[task].max_env_steps}"]
    overrides += [f"seed={seed}", "workers=1", "eval.every_steps=1e9", "eval.episodes=1"]
    overrides += [f"eval.final_episodes={EPISODE_COUNT}", *TASKS[task].overrides]
    overrides += OVERRIDES_BY_ALGORITHM[algorithm]
    run_dir = f"results/suite/{task}/{algorithm}/seed-{seed}"
    row = {"algorithm": algorithm, "task": task, "seed": seed}
    try:
        result = hybrid_search.train(overrides=overrides, run_dir=run_dir, quiet=True)
    except DivergenceError:
        # A diverged run stays in the results, with a random policy's return and no step count.
        return [row | {"env_steps": "", "final_return": round(compute_random_return(task), 1)}]
    row |= {key: round(result.summary[key], 1) for key in ("env_steps", "final_return")}
    phases = {metrics.get("stage") for metrics in result.metrics}
    if algorithm == ADAPTIVE_PPO and phases == {Phase.PPO}:
        return [row, row | {"algorithm": "ppo"}]
    return [row]


def compute_random_return(task: str) -> float:
    """Return the mean return of uniformly random actions."""
    env = gym.make(task)
    env.action_space.seed(0)
    return_sum = 0.0
    for seed in range(EPISODE_COUNT):
        env.reset(seed=seed)
        terminated = truncated = False
        while not (terminated or truncated):
            _, reward, terminated, truncated, _ = env.step(env.action_space.sample())
            return_sum += float(reward)
    return return_sum / EPISODE_COUNT


def read_returns_by_seed(algorithm: str, task: str) -> dict[int, float]:
    """Return the recorded final returns, in the order of their seeds."""
    rows = RESULTS.find_rows(algorithm=algorithm, task=task)
    return dict(sorted((int(row["seed"]), float(row["final_return"])) for row in rows))


def read_returns(algorithm: str, task: str) -> np.ndarray:
    """Return the recorded final returns of all seeds."""
    return np.array(list(read_returns_by_seed(algorithm, task).values()))


def read_paired_returns(algorithms: Sequence[str], tasks: Collection[str]) -> np.ndarray:
    """Return `[algorithms, tasks, seeds]` returns, for the seeds that every combination has."""
    results = [read_returns_by_seed(algorithm, task) for algorithm in algorithms for task in tasks]
    common_seeds = sorted(set.intersection(*map(set, results)))
    returns = np.array([[result[seed] for seed in common_seeds] for result in results])
    return returns.reshape(len(algorithms), len(tasks), len(common_seeds))


def format_mean(values: np.ndarray) -> str:
    """Return the mean with its interval and sample size, or an empty string without values."""
    if not len(values):
        return ""
    return f"{compute_mean_interval(values).format_fixed(0)}, n={len(values)}"


def format_paired_difference(task: str, baseline: str) -> str:
    """Return adaptive PPO's mean difference from `baseline`, paired by seed."""
    adaptive_returns, baseline_returns = read_paired_returns([ADAPTIVE_PPO, baseline], [task])[:, 0]
    return format_mean(adaptive_returns - baseline_returns)


def estimate_iqm_ratio(scores: np.ndarray, baseline_scores: np.ndarray) -> Estimate:
    """Return the ratio of the IQMs of two `[tasks, seeds]` arrays.

    The bootstrap resamples pairs, because two runs with the same seed can start identically.
    """

    def compute_ratio(indices: np.ndarray) -> np.ndarray:
        iqm = aggregates.compute_pooled_iqm(scores.flat[indices])
        return iqm / aggregates.compute_pooled_iqm(baseline_scores.flat[indices])

    flat_indices = np.arange(scores.size).reshape(scores.shape)
    return aggregates.compute_stratified_bootstrap(compute_ratio, flat_indices)


def format_normalized_scores(algorithm: str, random_returns: dict[str, float]) -> dict[str, str]:
    """Return the IQM over the given tasks, on the seeds that it and PPO have on all of them."""
    lower_bounds = np.array([[value] for value in random_returns.values()])
    upper_bounds = np.array([[TASKS[task].reference_return] for task in random_returns])
    returns = read_paired_returns([algorithm, "ppo"], random_returns)
    scores, ppo_scores = (returns - lower_bounds) / (upper_bounds - lower_bounds)
    if not scores.size:
        return {"Normalized IQM": "", "Over PPO's": ""}
    return {
        "Normalized IQM": f"{aggregates.estimate_iqm(scores).format_fixed(2)}, n={scores.shape[1]}",
        "Over PPO's": estimate_iqm_ratio(scores, ppo_scores).format_fixed(2),
    }


def format_table(tasks: dict[str, Task]) -> str:
    """Return the recorded results on `tasks` as a Markdown table."""
    random_returns = {
        name: compute_random_return(name) for name, task in tasks.items() if task.reference_return
    }
    recorded_algorithms = [
        algorithm
        for algorithm in OVERRIDES_BY_ALGORITHM
        if any(RESULTS.find_rows(algorithm=algorithm, task=task) for task in tasks)
    ]
    rows = []
    for algorithm in recorded_algorithms:
        means = {task: format_mean(read_returns(algorithm, task)) for task in tasks}
        scores = format_normalized_scores(algorithm, random_returns)
        rows.append({"Algorithm": algorithm} | means | scores)
    for baseline in ("ppo", ES_ABLATION):
        if baseline in recorded_algorithms:
            row = dict.fromkeys(rows[0], "") | {"Algorithm": f"{ADAPTIVE_PPO} minus {baseline}"}
            rows.append(row | {task: format_paired_difference(task, baseline) for task in tasks})
    return to_markdown(rows)


def main(names: list[str]) -> None:
    valid_names = [*OVERRIDES_BY_ALGORITHM, *TASKS]
    for name in names:
        if name not in valid_names and not name.isdigit():
            sys.exit(f"{name} is neither a seed nor one of {', '.join(valid_names)}.")
    seeds = [name for name in names if name.isdigit()] or DEFAULT_SEEDS
    tasks = [name for name in TASKS if name in names] or [*STANDARD_TASKS, *SMALL_TASKS]
    algorithms = [name for name in OVERRIDES_BY_ALGORITHM if name in names]
    algorithms = algorithms or list(OVERRIDES_BY_ALGORITHM)
    keys = [
        {"seed": seed, "algorithm": algorithm, "task": task}
        for seed, algorithm, task in itertools.product(seeds, algorithms, tasks)
        if TASK_BY_CONTROL.get(algorithm, task) == task
    ]
    RESULTS.run_missing(train_seed, keys)


if __name__ == "__main__":
    if sys.argv[1:] == ["table"]:
        print(format_table(STANDARD_TASKS), format_table(SMALL_TASKS), sep="\n")
    else:
        main(sys.argv[1:])
