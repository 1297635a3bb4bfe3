"""Check that a refactoring changes no result: record seeded runs, then compare with them.

    python -m experiments.reference_runs record reference.json    # before the change
    python -m experiments.reference_runs compare reference.json   # after it

The runs cover every algorithm, ES strategy, network and env back end. Results depend on the
processor and on package versions, so record and compare on one machine.
"""

import argparse
import hashlib
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hybrid_search

ENVS = "experiments.reference_envs"
COMMON = "workers=1 seed=3 eval.final_episodes=3 eval.episodes=2"
PPO = "algo.horizon=20 algo.num_envs=2 algo.batch_size=16 algo.epochs=2"
HYBRID = f"{PPO} algo.max_fitness_step_fraction=0.3"
ALGORITHMS = {
    "ppo": PPO,
    "es": "algo.population=6",
    "es_ppo": HYBRID,
    "max_ppo": HYBRID,
    "alt_ppo": f"{HYBRID} algo.population=4 algo.es_every=2",
    "pbt": f"{HYBRID} algo.population=4 algo.exploit_every=2 algo.episodes=1",
    "adaptive_ppo": f"{PPO} algo.population=4 algo.ppo_budget_fraction=0.5 algo.min_ppo_steps=null",
}
PENDULUM = "env=pendulum env.max_episode_steps=15"
MIXED_SPACES = f"env.id={ENVS}:MixedSpaces-v0"
NETWORKS = {
    "mlp": f"{PENDULUM} network=mlp",
    "linear": "env=cartpole_v1 network=linear",
    "gru": f"{PENDULUM} network=gru network.gru_hidden_size=8 network.encoder_dim=8",
    "cnn": f"{MIXED_SPACES} network=cnn network.encoder_dim=8",
    "module": f"{PENDULUM} network=module network.target={ENVS}:LayerNormEncoder",
}
ADAPTIVE = (
    "algo=adaptive_ppo algo.batch_size=16 algo.epochs=1 algo.population=4 network.hidden=[8,8] "
    "algo.ppo_budget_fraction=0.8 algo.min_ppo_steps=null algo.num_envs=4 stop.max_iterations=50"
)
MLP_CASES = {
    "masks": f"algo=ppo env.id=Taxi-v4 env.max_episode_steps=15 {PPO} stop.max_iterations=4",
    "mixed_actions": f"algo=ppo {MIXED_SPACES} network=mlp {PPO} stop.max_iterations=4",
    "workers": "algo=ppo env=lunar_lander workers=2 stop.max_iterations=3",
    "default": "env=cartpole_v1 stop.max_env_steps=8e3",
    "vector_env": "algo=alt_ppo env=cartpole_v1 env.backend=vector algo.horizon=20 "
    "algo.population=4 algo.es_every=2 stop.max_iterations=4",
    "envpool": f"algo=ppo env=acrobot env.backend=envpool {PPO} stop.max_iterations=3",
    "classic": f"algo=ppo {PENDULUM} preset=classic {PPO} stop.max_iterations=4",
    "novelty_search": f"{ADAPTIVE} env=deep_sea env.kwargs.size=5 algo.horizon=20 "
    "algo.plateau_threshold=1e9 algo.archive_size=3",
}


def generate_cases() -> Iterator[tuple[str, str]]:
    """Yield the name and the overrides of each reference run."""
    mlp_cases = dict(MLP_CASES)
    for algorithm, algorithm_overrides in ALGORITHMS.items():
        for network, network_overrides in NETWORKS.items():
            name = f"{algorithm}-{network}"
            overrides = f"algo={algorithm} {network_overrides} {algorithm_overrides}"
            overrides += " stop.max_iterations=6"
            if network in ("mlp", "linear") and algorithm != "es":
                mlp_cases[name] = overrides
            else:
                yield name, overrides
    for strategy in ("ars", "pgpe", "sep_cma"):
        overrides = f"algo=es {PENDULUM} algo.population=6 algo.strategy={strategy}"
        yield f"es-{strategy}", f"{overrides} stop.max_iterations=6"
    yield "paper-es", "algo=es env=cartpole stop.max_iterations=3"
    for algorithm in ("ppo", "es_ppo", "max_ppo", "alt_ppo"):
        mlp_cases[f"paper-{algorithm}"] = f"algo={algorithm} env=cartpole stop.max_iterations=3"
    for name, overrides in mlp_cases.items():
        yield f"{name}-torch", f"{overrides} compile=false"
        yield f"{name}-kernel", f"{overrides} compile=true"


def run_case(overrides: list[str]) -> dict[str, Any]:
    """Train one run, and return its metrics without timings and a hash of its weights."""
    with tempfile.TemporaryDirectory() as run_dir:
        result = hybrid_search.train(overrides=overrides, run_dir=run_dir, quiet=True)
    metrics = [
        {name: value for name, value in row.items() if name != "seconds"} for row in result.metrics
    ]
    return {
        "metrics": metrics,
        "weights": hashlib.sha256(result.policy.parameters.tobytes()).hexdigest(),
        "final_return": result.summary["final_return"],
        "best_return": result.summary["best_return"],
    }


def describe_difference(expected: dict[str, Any], actual: dict[str, Any]) -> str | None:
    """Return the first difference between two results of `run_case`, or None if there is none."""
    for expected_row, actual_row in zip(expected["metrics"], actual["metrics"], strict=False):
        for name in {**expected_row, **actual_row}:
            if expected_row.get(name) != actual_row.get(name):
                return (
                    f"iteration {expected_row['iteration']} has {name}={actual_row.get(name)}, "
                    f"expected {expected_row.get(name)}"
                )
    for key in expected:
        if expected[key] != actual[key]:
            return f"{key} differs"
    return None


def main() -> None:
    """Record or compare the reference runs, and exit with status 1 if any differs."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["record", "compare"])
    parser.add_argument("path", type=Path, help="the JSON file that holds the recorded results")
    parser.add_argument("patterns", nargs="*", help="only runs whose name contains one of these")
    arguments = parser.parse_args()

    recorded = json.loads(arguments.path.read_text()) if arguments.path.exists() else {}
    difference_count = 0
    for name, overrides in generate_cases():
        if arguments.patterns and not any(pattern in name for pattern in arguments.patterns):
            continue
        result = run_case(f"{COMMON} {overrides}".split())
        if arguments.command == "record":
            recorded[name] = result
            arguments.path.write_text(json.dumps(recorded))
            print(f"{name}: recorded", flush=True)
            continue
        difference = describe_difference(recorded[name], result)
        difference_count += difference is not None
        print(f"{name}: {difference or 'identical'}", flush=True)
    sys.exit(1 if difference_count else 0)


if __name__ == "__main__":
    main()
