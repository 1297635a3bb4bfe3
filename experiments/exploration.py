"""Compares ERL with its parents on tasks with sparse, delayed or deceptive rewards.

    python -m experiments.exploration [NAME ...]
    python -m experiments.exploration table

Each name is an arm, a task or a seed, and restricts the runs to those that have it. Runs that
`exploration.csv` holds are skipped. `table` prints the recorded results and trains nothing.
"""

import itertools
import sys
import time
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

import numpy as np

import hybrid_search
from experiments import suite
from experiments.records import ResultTable, Row
from hybrid_search.analysis.statistics import aggregates
from hybrid_search.analysis.tables import to_markdown
from hybrid_search.errors import DivergenceError

RESULTS = ResultTable("exploration.csv")
DEFAULT_SEEDS = ["0", "1", "2"]
FIRST_TUNING_SEED = 100
CURVE_EPISODE_COUNT = 2
FINAL_EPISODE_COUNT = 10


class Task(NamedTuple):
    """One env of the suite.

    Attributes:
        env_id: The value of `env.id`.
        reference_return: A run's normalized score is its final return divided by this value.
        max_env_steps: The training budget.
        overrides: How the env is simulated and evaluated. They never change an algorithm.
    """

    env_id: str
    reference_return: float
    max_env_steps: int
    overrides: tuple[str, ...] = ()


LOCOMOTION_OVERRIDES = ("eval.episodes=1", "eval.final_episodes=5")
"""Their episodes are long, so the default evaluation would cost half as much as training."""
# A reference is Gymnasium's reward threshold where there is one, and otherwise the return's upper
# bound. In each of these tasks, a policy that does nothing has a return of about 0.
TUNING_TASKS = {
    "mountain_car": Task("MountainCarContinuous-v0", 90, 50_000),
    "u_wall": Task("hybrid_search.tasks:UWall-v0", 1, 100_000),
    "u_maze": Task("experiments.exploration_envs:PointUMaze-v0", 1, 50_000),
    "swimmer": Task("Swimmer-v5", 360, 50_000, LOCOMOTION_OVERRIDES),
}
HELD_OUT_TASKS = {
    "medium_maze": Task("experiments.exploration_envs:PointMediumMaze-v0", 1, 50_000),
    "sparse_cheetah": Task(
        "experiments.exploration_envs:SparseHalfCheetah-v0", 500, 50_000, LOCOMOTION_OVERRIDES
    ),
}
SUITE_TASKS = TUNING_TASKS | HELD_OUT_TASKS
EXTRA_TASKS = {
    "half_cheetah": Task("HalfCheetah-v5", 4800, 50_000, LOCOMOTION_OVERRIDES),
    "hopper": Task("Hopper-v5", 3800, 50_000),
    "hardcore": Task("BipedalWalkerHardcore-v3", 300, 5_000_000, ("eval.final_episodes=100",)),
}
"""These run only when they are named, and are no part of the suite's score."""
TASKS = SUITE_TASKS | EXTRA_TASKS

SMALL_SAC = [
    "network.hidden=[64,64]",
    "algo.critic_hidden=[64,64]",
    "algo.batch_size=128",
    "algo.updates_per_step=0.25",
]
ERL = "erl"
# ES maximizes the undiscounted return, so it has no high-γ control.
PARENT_ARMS = {
    "sac": ["algo=sac", *SMALL_SAC],
    "high_gamma_sac": ["algo=sac", *SMALL_SAC, "algo.gamma=0.999"],
    "ppo": ["algo=ppo"],
    "high_gamma_ppo": suite.OVERRIDES_BY_ALGORITHM[suite.HIGH_GAMMA_PPO],
    "es": ["algo=es"],
}
SUITE_ARMS = {ERL: ["algo=erl", *SMALL_SAC], **PARENT_ARMS, "adaptive_ppo": ["algo=adaptive_ppo"]}
ABLATION_OVERRIDES = {
    "erl_without_novelty": ["algo.searches=[es]"],
    "erl_without_es": ["algo.searches=[novelty]"],
    "erl_without_updates": ["optimizer.lr=1e-12", "algo.updates_per_step=0.001"],
    "erl_without_yielding": ["algo.min_learner_gain=null", "algo.trailing_step_fraction=null"],
}
ARMS = SUITE_ARMS | {
    name: [*SUITE_ARMS[ERL], *overrides] for name, overrides in ABLATION_OVERRIDES.items()
}
"""An ablation runs only when it is named."""
ABLATION_TASKS = ["mountain_car", "u_wall", "u_maze"]
"""Swimmer's budget has room for too few generations to tell the variants apart."""


def train_seed(arm: str, task: str, seed: str) -> list[Row]:
    """Train one run on one core, and return its row. A diverged run gets the return 0."""
    env_id, _, max_env_steps, task_overrides = TASKS[task]
    overrides = [f"env.id={env_id}", f"stop.max_env_steps={max_env_steps}", f"seed={seed}"]
    overrides += ["workers=1", f"eval.every_steps={max_env_steps // 2}"]
    overrides += [f"eval.episodes={CURVE_EPISODE_COUNT}"]
    overrides += [f"eval.final_episodes={FINAL_EPISODE_COUNT}", *task_overrides, *ARMS[arm]]
    run_dir = f"results/exploration/{task}/{arm}/seed-{seed}"
    row: Row = {"arm": arm, "task": task, "seed": seed}
    row |= {"env_steps": "", "halfway_return": 0, "final_return": 0}
    start_time = time.process_time()
    with suppress(DivergenceError):
        result = hybrid_search.train(overrides=overrides, run_dir=run_dir, quiet=True)
        halfway_return = next(
            metrics["eval_return"]
            for metrics in result.metrics
            if "eval_return" in metrics and metrics["env_steps"] >= max_env_steps // 2
        )
        row["env_steps"] = result.summary["env_steps"]
        row["halfway_return"] = round(halfway_return, 3)
        row["final_return"] = round(result.summary["final_return"], 3)
    return [row | {"cpu_seconds": round(time.process_time() - start_time, 1)}]


def find_complete_seeds(arm: str, tasks: Collection[str], *, is_tuning: bool) -> list[int]:
    """Return the tuning seeds, or the others, that `arm` has on all of `tasks`."""
    seed_sets = [
        {int(row["seed"]) for row in RESULTS.find_rows(arm=arm, task=task)} for task in tasks
    ]
    seeds = sorted(set.intersection(*seed_sets))
    return [seed for seed in seeds if (seed >= FIRST_TUNING_SEED) == is_tuning]


def read_column(arm: str, tasks: Collection[str], column: str, *, is_tuning: bool) -> np.ndarray:
    """Return a column's values as `[tasks, seeds]`, for the seeds that all of `tasks` have."""
    seeds = find_complete_seeds(arm, tasks, is_tuning=is_tuning)
    rows = [RESULTS.find_rows(arm=arm, task=task, seed=seed) for task in tasks for seed in seeds]
    return np.array([float(row[column]) for (row,) in rows]).reshape(len(tasks), len(seeds))


def read_scores(
    arm: str, tasks: Collection[str], column: str = "final_return", *, is_tuning: bool
) -> np.ndarray:
    """Return the `[tasks, seeds]` normalized scores of a column of returns."""
    references = np.array([[TASKS[task].reference_return] for task in tasks])
    return read_column(arm, tasks, column, is_tuning=is_tuning) / references


def format_arm_table(tasks: Collection[str], *, is_tuning: bool = False) -> str:
    """Return each arm's mean score per task, its IQM, and its mean CPU time per run."""
    rows = []
    for arm in ARMS:
        scores = read_scores(arm, tasks, is_tuning=is_tuning)
        if not scores.size:
            continue
        halfway_scores = read_scores(arm, tasks, "halfway_return", is_tuning=is_tuning)
        cpu_seconds = read_column(arm, tasks, "cpu_seconds", is_tuning=is_tuning)
        rows.append(
            {"Arm": arm, "Seeds": str(scores.shape[1])}
            | {task: f"{mean:.2f}" for task, mean in zip(tasks, scores.mean(1), strict=True)}
            | {
                "IQM at half the steps": f"{aggregates.compute_pooled_iqm(halfway_scores):.2f}",
                "IQM": aggregates.estimate_iqm(scores).format_fixed(2),
                "CPU seconds": f"{cpu_seconds.mean():.0f}",
            }
        )
    return to_markdown(rows) if rows else ""


def compute_best_iqm(*parent_scores: np.ndarray) -> np.ndarray:
    """Return the highest of the parents' IQMs, separately in each bootstrap resample."""
    return np.max([aggregates.compute_pooled_iqm(scores) for scores in parent_scores], axis=0)


def format_comparison_table() -> str:
    """Return ERL's IQM relative to that of the best parent, on the suite and on each half."""

    def compute_difference(scores: np.ndarray, *parent_scores: np.ndarray) -> np.ndarray:
        return aggregates.compute_pooled_iqm(scores) - compute_best_iqm(*parent_scores)

    def compute_ratio(scores: np.ndarray, *parent_scores: np.ndarray) -> np.ndarray:
        return aggregates.compute_pooled_iqm(scores) / compute_best_iqm(*parent_scores)

    rows = []
    task_sets = {"All": SUITE_TASKS, "Tuning": TUNING_TASKS, "Held out": HELD_OUT_TASKS}
    for name, tasks in task_sets.items():
        samples = [read_scores(arm, tasks, is_tuning=False) for arm in (ERL, *PARENT_ARMS)]
        if not all(sample.size for sample in samples):
            continue
        difference = aggregates.compute_stratified_bootstrap(compute_difference, *samples)
        with np.errstate(divide="ignore", invalid="ignore"):
            ratio = aggregates.compute_stratified_bootstrap(compute_ratio, *samples)
        rows.append(
            {
                "Tasks": name,
                "ERL's IQM": aggregates.estimate_iqm(samples[0]).format_fixed(2),
                "Best parent's IQM": f"{compute_best_iqm(*samples[1:]):.2f}",
                "Difference": difference.format_fixed(2),
                "Ratio": ratio.format_fixed(2) if np.isfinite(ratio.value) else "",
            }
        )
    return to_markdown(rows) if rows else ""


def main(names: list[str]) -> None:
    valid_names = [*ARMS, *TASKS]
    for name in names:
        if name not in valid_names and not name.isdigit():
            sys.exit(f"{name} is neither a seed nor one of {', '.join(valid_names)}.")
    seeds = [name for name in names if name.isdigit()] or DEFAULT_SEEDS
    tasks = [name for name in names if name in TASKS] or list(SUITE_TASKS)
    arms = [name for name in names if name in ARMS] or list(SUITE_ARMS)
    keys = [
        {"arm": arm, "task": task, "seed": seed}
        for seed, arm, task in itertools.product(seeds, arms, tasks)
    ]
    RESULTS.run_missing(train_seed, keys)


def print_tables() -> None:
    tables = [format_arm_table(SUITE_TASKS), format_comparison_table()]
    tables += [format_arm_table(ABLATION_TASKS, is_tuning=True)]
    tables += [format_arm_table([task]) for task in EXTRA_TASKS]
    print(*filter(None, tables), sep="\n")


if __name__ == "__main__":
    if sys.argv[1:] == ["table"]:
        print_tables()
    else:
        main(sys.argv[1:])
