"""Compares the Lagrangian example with fixed penalty weights, on the heating task.

`python -m experiments.lagrangian` adds the missing rows to `lagrangian.csv`, and prints the table
of docs/results/callbacks.md. The example's defaults were chosen on seeds from 100.
"""

import statistics
import tempfile

import gymnasium as gym

import hybrid_search
from examples.lagrangian import LagrangianPenalty
from experiments.records import ResultTable, Row

ENV_ID = "examples.heating.heating:Heating-v0"
OVERRIDES = ["algo.epochs=15", "algo.horizon=32", "stop.max_env_steps=6e4", "workers=1"]
OVERRIDES += ["budget_size=large"]  # The recorded runs have PPO's standard values otherwise.
CONFIGURATIONS = [("limit", 0.5), ("limit", 10.0), ("weight", 1.0), ("weight", 10.0)]
SEEDS = range(5)
TEST_SEEDS = range(100)
"""The seeds of the episodes that measure a policy. No run trains or selects a policy on them."""

TABLE = ResultTable("lagrangian.csv")


def measure_policy(policy: hybrid_search.Policy) -> dict[str, float]:
    """Return the mean discomfort and the mean bill of an episode."""
    env = gym.make(ENV_ID)
    totals = {"discomfort": 0.0, "bill": 0.0}
    for seed in TEST_SEEDS:
        observation, _ = env.reset(seed=seed)
        is_done = False
        while not is_done:
            observation, _, _, is_done, info = env.step(policy(observation))
            for key in totals:
                totals[key] += info[key]
    return {key: round(total / len(TEST_SEEDS), 3) for key, total in totals.items()}


def train_seed(method: str, value: float, seed: int) -> list[Row]:
    """Train with a Lagrangian `limit` or a fixed `weight`, and measure the last and best policy."""
    callbacks = []
    weight_override = f"env.kwargs.comfort_weight={value}"
    if method == "limit":
        callbacks = [LagrangianPenalty("comfort_weight", "discomfort", limit=value)]
        weight_override = "env.eval_kwargs.comfort_weight=0"
    overrides = [*OVERRIDES, weight_override, f"seed={seed}"]
    row: Row = {"method": method, "value": value, "seed": seed}
    with tempfile.TemporaryDirectory() as run_directory:
        hybrid_search.train(
            "ppo", ENV_ID, overrides, run_directory, quiet=True, callbacks=callbacks
        )
        for name in ("last", "best"):
            policy = hybrid_search.load_policy(run_directory, best=name == "best")
            row |= {f"{name}_{key}": mean for key, mean in measure_policy(policy).items()}
    return [row]


def print_table() -> None:
    """Print, for each configuration and policy, each seed's discomfort and the mean bill."""
    for method, value in CONFIGURATIONS:
        rows = sorted(TABLE.find_rows(method=method, value=value), key=lambda row: row["seed"])
        for name in ("best", "last"):
            discomforts = ", ".join(f"{float(row[f'{name}_discomfort']):.2f}" for row in rows)
            mean_bill = statistics.mean(float(row[f"{name}_bill"]) for row in rows)
            print(f"| {method} {value:g} | {name} | {discomforts} | {mean_bill:.1f} |")


if __name__ == "__main__":
    keys: list[Row] = [
        {"method": method, "value": value, "seed": seed}
        for method, value in CONFIGURATIONS
        for seed in SEEDS
    ]
    TABLE.run_missing(train_seed, keys)
    print_table()
