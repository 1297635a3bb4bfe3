"""Compare training from a cloned teacher with training from scratch: docs/results/cloning.md.

    python -m experiments.cloning [VARIANT ...]   # add the missing runs to cloning.csv
    python -m experiments.cloning table           # print the tables

Every policy of a seed, including the teacher and a random policy, runs the same episodes. A score
is 0 at the random policy's mean return and 1 at the teacher's.

- The clone meets its target if its score, from the mean returns of all seeds, is at least 0.9.
- An evaluation of one seed is clearly below that if it is more than two standard errors of the
  paired differences below the score 0.9.
- Training passes the teacher at the first evaluation whose mean paired difference from the
  teacher, over the episodes of all seeds, exceeds two standard errors.
"""

import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np
import pandas as pd

import hybrid_search
from experiments.records import ResultTable, Row
from hybrid_search.rollouts.function_policy import load_policy_function

SEEDS = range(5)
EPISODE_COUNT = 40
TARGET_SCORE = 0.9
STANDARD_ERROR_COUNT = 2
FIRST_EPISODE_SEED = 2**31
"""Above the seeds of all episodes that a run takes."""
EVALUATION_STEPS = [
    1024 * count
    for count in (
        1,
        2,
        3,
        4,
        5,
        6,
        8,
        10,
        12,
        16,
        20,
        24,
        32,
        40,
        48,
        64,
        80,
        96,
        128,
        160,
        192,
        256,
    )
]
TABLE = ResultTable("cloning.csv")
REFERENCE_DIRECTORY = Path("results/cloning")


class Task(NamedTuple):
    """An env, its teacher, the budget of every run, and the steps before the first evaluation."""

    env_id: str
    teacher: str
    max_env_steps: int
    first_evaluation_steps: int = 0


class Variant(NamedTuple):
    """A way to train. An ablation has the task's budget, and is stopped after a part of it."""

    algo: str = "ppo"
    overrides: Sequence[str] = ()
    has_teacher: bool = True
    budget_fraction: float = 0.25
    task_names: Sequence[str] = ("heating", "pendulum", "lunar_lander")


TASKS = {
    "heating": Task(
        "examples.heating.heating:Heating-v0",
        "examples.heating.heating:compute_thermostat_action",
        48 * 1024,
    ),
    "pendulum": Task("Pendulum-v1", "experiments.cloning_teachers:control_pendulum", 64 * 1024),
    "lunar_lander": Task(
        "LunarLander-v3", "experiments.cloning_teachers:control_lander", 256 * 1024, 20 * 1024
    ),
}
VARIANTS = {
    "scratch": Variant(has_teacher=False, budget_fraction=1),
    "clone": Variant(budget_fraction=1),
    "no_dagger": Variant(overrides=["cloning.dagger=false"]),
    "no_critic_warmup": Variant(overrides=["cloning.warm_up_critic=false"]),
    "low_lr": Variant(
        overrides=["optimizer.lr=5e-4"], budget_fraction=5 / 16, task_names=("lunar_lander",)
    ),
    "es": Variant("es", task_names=("heating", "pendulum")),
    "es_unscaled": Variant("es", ["cloning.es_step_scale=1"], task_names=("heating", "pendulum")),
}


def run_episodes(env_id: str, policy: Callable[[Any], Any] | None, seed: int) -> np.ndarray:
    """Return the returns of a seed's episodes. A `policy` of None acts uniformly at random."""
    returns = np.zeros(EPISODE_COUNT)
    with gym.make(env_id) as env:
        env.action_space.seed(seed)
        for index in range(EPISODE_COUNT):
            observation, _ = env.reset(seed=FIRST_EPISODE_SEED + seed * EPISODE_COUNT + index)
            is_done = False
            while not is_done:
                action = policy(observation) if policy else env.action_space.sample()
                observation, reward, terminated, truncated, _ = env.step(action)
                returns[index] += float(reward)
                is_done = terminated or truncated
    return returns


def load_reference_returns(task_name: str, seed: int) -> np.ndarray:
    """Return the cached `[2, episodes]` returns of the teacher and of a random policy."""
    path = REFERENCE_DIRECTORY / f"{task_name}-{seed}.npy"
    if not path.exists():
        task = TASKS[task_name]
        policies = (load_policy_function(task.teacher), None)
        returns = [run_episodes(task.env_id, policy, seed) for policy in policies]
        REFERENCE_DIRECTORY.mkdir(parents=True, exist_ok=True)
        np.save(path, returns)
    return np.load(path)


class PolicyRecorder(hybrid_search.Callback):
    """Keeps the clone and the first policy at or after each of `evaluation_steps`, then stops."""

    def __init__(self, evaluation_steps: Sequence[int]) -> None:
        self.pending_steps = list(evaluation_steps)
        self.records: list[tuple[int, int, hybrid_search.Policy]] = []

    def on_iteration_end(self, state: Any, metrics: dict[str, Any]) -> None:
        """Record `(scheduled steps, env steps, policy)`. The clone's scheduled steps are 0."""
        reached_steps = [steps for steps in self.pending_steps if steps <= state.env_steps]
        del self.pending_steps[: len(reached_steps)]
        if metrics["iteration"] == 0:
            reached_steps = [0]
        if reached_steps:
            self.records.append((reached_steps[-1], state.env_steps, state.get_policy()))
        if not self.pending_steps:
            state.request_stop("last evaluation")


def compute_standard_error(values: np.ndarray) -> float:
    """Return the standard error of the mean of `values`."""
    return round(values.std(ddof=1) / np.sqrt(len(values)), 3)


def train_seed(task: str, variant: str, seed: int, scheduled_steps: int) -> list[Row]:
    """Train one run for `scheduled_steps`, and return a row for each of its evaluations."""
    env_id, teacher, max_env_steps, first_steps = TASKS[task]
    algo, overrides, has_teacher, _, _ = VARIANTS[variant]
    recorder = PolicyRecorder([n for n in EVALUATION_STEPS if first_steps <= n <= scheduled_steps])
    # The run's own evaluations cannot affect its training, so they are kept to a minimum.
    run_overrides = [
        f"seed={seed}",
        f"stop.max_env_steps={max_env_steps}",
        "budget_size=large",
        f"eval.every_steps={max_env_steps}",
        "eval.episodes=1",
        "eval.final_episodes=1",
        "workers=1",
    ]
    with tempfile.TemporaryDirectory() as run_dir:
        hybrid_search.train(
            algo,
            env_id,
            [*run_overrides, *overrides],
            run_dir,
            quiet=True,
            callbacks=[recorder],
            init_from=teacher if has_teacher else None,
        )
    teacher_returns, random_returns = load_reference_returns(task, seed)
    target_returns = random_returns + TARGET_SCORE * (teacher_returns - random_returns)
    rows: list[Row] = []
    for evaluation_steps, env_steps, policy in recorder.records:
        returns = run_episodes(env_id, policy, seed)
        rows.append(
            {
                "task": task,
                "variant": variant,
                "seed": seed,
                "scheduled_steps": evaluation_steps,
                "env_steps": env_steps,
                "mean_return": returns.mean().round(3),
                "teacher_return": teacher_returns.mean().round(3),
                "random_return": random_returns.mean().round(3),
                "teacher_difference_se": compute_standard_error(returns - teacher_returns),
                "target_difference_se": compute_standard_error(returns - target_returns),
            }
        )
    return rows


def compute_scores(rows: pd.DataFrame) -> pd.Series:
    """Return each row's score, which is 0 for a random policy and 1 for the teacher."""
    return (rows.mean_return - rows.random_return) / (rows.teacher_return - rows.random_return)


def summarize_runs(rows: pd.DataFrame) -> dict[str, str]:
    """Return the table's cells for the rows of one task and variant."""
    by_steps = rows.groupby("scheduled_steps")
    is_complete = by_steps.size() == len(SEEDS)
    curve = by_steps.mean(numeric_only=True)[is_complete]
    squared_errors = rows.teacher_difference_se.pow(2).groupby(rows.scheduled_steps).sum()
    margins = STANDARD_ERROR_COUNT * squared_errors[is_complete].pow(0.5) / len(SEEDS)
    passing_steps = curve.env_steps[curve.mean_return - curve.teacher_return > margins]
    if curve.empty:
        return {"passes at": "some seeds are missing"}
    last_steps = curve.env_steps.iloc[-1]
    cells = {
        "passes at": f"{passing_steps.min():,.0f}"
        if len(passing_steps)
        else f"> {last_steps:,.0f}",
        "last return": f"{curve.mean_return.iloc[-1]:.1f} at {last_steps:,.0f}",
    }
    clones = rows[rows.scheduled_steps == 0]
    if clones.empty:
        return cells
    trained = rows[rows.scheduled_steps > 0]
    gains = trained.teacher_return - trained.random_return
    shortfalls = (TARGET_SCORE - compute_scores(trained)) * gains
    below_count = (shortfalls > STANDARD_ERROR_COUNT * trained.target_difference_se).sum()
    clone_scores = compute_scores(clones)
    return cells | {
        "cloning steps": f"{clones.env_steps.mean():,.0f}",
        "clone's score": f"{compute_scores(curve)[0]:.2f} "
        f"({clone_scores.min():.2f} to {clone_scores.max():.2f})",
        "clearly below": f"{below_count} of {len(trained)}",
        "lowest score": f"{compute_scores(trained).min():.2f}",
    }


def print_tables() -> None:
    """Print each task's reference returns, its summary and its mean learning curves."""
    all_rows = pd.read_csv(Path(__file__).with_name("cloning.csv"))
    for task, rows in all_rows.groupby("task", sort=False):
        references = rows.groupby("seed")[["teacher_return", "random_return"]].first().mean()
        print(f"\n{task}: {references.round(1).to_dict()}")
        summaries = {name: summarize_runs(runs) for name, runs in rows.groupby("variant")}
        print(pd.DataFrame(summaries).T.fillna("").to_string())
        curves = rows.pivot_table("mean_return", "variant", "scheduled_steps")
        print(curves.round(1).to_string(na_rep=""))


def main(arguments: Sequence[str]) -> None:
    """Print the tables, or train the missing runs of the named variants, by default of all."""
    if list(arguments) == ["table"]:
        print_tables()
        return
    keys: list[Row] = [
        {
            "task": task,
            "variant": variant,
            "seed": seed,
            "scheduled_steps": int(VARIANTS[variant].budget_fraction * TASKS[task].max_env_steps),
        }
        for variant in arguments or VARIANTS
        for task in VARIANTS[variant].task_names
        for seed in SEEDS
    ]
    TABLE.run_missing(train_seed, keys)


if __name__ == "__main__":
    main(sys.argv[1:])
