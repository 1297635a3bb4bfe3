"""Writes run directories with chosen results, without training."""

import copy
import json
from pathlib import Path

import numpy as np
from helpers import compose_settings

from hybrid_search.analysis.loading.runs import Run
from hybrid_search.storage.files import FORMAT_VERSION
from hybrid_search.storage.run_directory import RunDirectory

STEPS_PER_ITERATION = 100
SECONDS_PER_ITERATION = 2
ALGORITHMS = ("ppo", "es", "max_ppo")
BASE_CONFIGS = {
    algo: compose_settings(f"algo={algo}", "stop.target_streak=2").to_dict() for algo in ALGORITHMS
}


def write_run(
    path,
    eval_returns,
    final_return=None,
    algo="es",
    seed=0,
    failure=None,
    info=None,
    untrained_return=0,
    stop_reason="max_iterations",
    **overrides,
):
    """Write and load a run that was evaluated after every iteration.

    It is finished if it has a `final_return` and no `failure`. An override `a__b=x` sets `a.b`.
    """
    directory = RunDirectory(path)
    config = copy.deepcopy(BASE_CONFIGS[algo]) | {"seed": seed}
    for key, value in overrides.items():
        group, name = key.split("__")
        config[group][name] = value
    directory.write_config(config)

    rows = [
        {
            "iteration": iteration,
            "env_steps": STEPS_PER_ITERATION * iteration,
            "seconds": SECONDS_PER_ITERATION * iteration,
            "eval_return": eval_return,
        }
        for iteration, eval_return in enumerate(eval_returns, 1)
    ]
    if rows:
        rows[0]["untrained_return"] = untrained_return
    directory.metrics_path.write_text("".join(json.dumps(row) + "\n" for row in rows))

    if failure:
        directory.failure_path.write_text(failure)
    elif final_return is not None:
        summary = {
            "format_version": FORMAT_VERSION,
            "seed": seed,
            "final_return": final_return,
            "final_return_std": 0,
            "best_return": final_return,
            "reward_threshold": 195,
            "iterations": len(rows),
            "env_steps": STEPS_PER_ITERATION * len(rows),
            "train_seconds": SECONDS_PER_ITERATION * len(rows),
            "stop_reason": stop_reason,
            "info": info or {},
            "init_from": None,
        }
        directory.summary_path.write_text(json.dumps(summary))
    return Run.load(directory.path)


def write_experiment(directory, means, seed_count=5, task="CartPole-v0", scale=1.0):
    """Write one configuration for each mean, whose seeds converge to about that return."""
    rng = np.random.default_rng(len(means))
    for index, mean in enumerate(means):
        lr_index, algorithm_index = divmod(index, len(ALGORITHMS))
        for seed in range(seed_count):
            final_return = scale * (mean + 5 * rng.normal())
            curve = final_return * np.tanh(np.linspace(0.1, 3, 20))
            curve += 4 * scale * rng.normal(size=20)
            write_run(
                f"{directory}/{task}/{index}/{seed}",
                curve.tolist(),
                final_return,
                ALGORITHMS[algorithm_index],
                seed,
                info={"crashes": abs(200 - final_return / scale)},
                env__id=task,
                optimizer__lr=1e-4 * (1 + lr_index),
            )


def write_sweep_manifest(
    directory, swept_keys, seeds, objective="final_return", steps=STEPS_PER_ITERATION, **sweeper
):
    """Write the part of a `sweep.json` that a report reads."""
    manifest = {
        "format_version": FORMAT_VERSION,
        "objective": objective,
        "objective_steps": steps,
        "minimizes": False,
        "swept": swept_keys,
        "seeds": seeds,
        "sweeper": sweeper,
    }
    Path(directory, "sweep.json").write_text(json.dumps(manifest))
