"""Compares TPE's `multivariate` and `group` options: python -m experiments.multivariate_tpe

The problems are noisy quadratic functions on the unit cube, with a random optimum in each repeat.
A search is scored by its regret: the noise-free loss of the trial with the best noisy loss, as a
fraction of the mean loss of a random trial. Every variant sees the same problems and noise.
"""

import argparse
import warnings
from typing import Any

import numpy as np
import optuna

from experiments.replay import bootstrap_mean
from hybrid_search.analysis.tables import to_markdown

DIMENSION_COUNT = 6
TRIAL_COUNT = 50
NOISE_STD = 0.1
BRANCH_COUNT = 3
SHARED_DIMENSION_COUNT = 2
BRANCH_LOSS_STEP = 0.1
PROBLEMS = ("separable", "correlated", "conditional")
BASELINE = "multivariate=false"
VARIANTS: dict[str, dict[str, Any]] = {
    BASELINE: {"multivariate": False},
    "multivariate=true": {"multivariate": True},
    "multivariate=true group=true": {"multivariate": True, "group": True},
}


class QuadraticProblem:
    """A loss whose principal axes differ in importance by a factor of 30.

    The axes are those of the parameters in `separable`, and are rotated in the other problems. In
    `conditional`, a choice like that of an algorithm selects which parameters exist.
    """

    def __init__(self, name: str, rng: np.random.Generator) -> None:
        self._branch_count = BRANCH_COUNT if name == "conditional" else 1
        self._optima = rng.uniform(0.1, 0.9, (self._branch_count, DIMENSION_COUNT))
        self._optima[:, :SHARED_DIMENSION_COUNT] = self._optima[0, :SHARED_DIMENSION_COUNT]
        axes = np.eye(DIMENSION_COUNT)
        if name != "separable":
            axes = np.linalg.qr(rng.normal(size=axes.shape)).Q
        importances = rng.permutation(np.geomspace(1, 30, DIMENSION_COUNT))
        self._hessian = axes * importances @ axes.T
        offsets = rng.random((1000, DIMENSION_COUNT)) - self._optima[0]
        self._hessian /= np.mean(np.sum(offsets @ self._hessian * offsets, axis=1))

    def compute_loss(self, trial: optuna.Trial) -> float:
        """Return the noise-free loss of the parameters that `trial` samples."""
        branch = trial.suggest_categorical("branch", range(self._branch_count))
        names = [
            f"x{index}" if index < SHARED_DIMENSION_COUNT else f"x{index}|{branch}"
            for index in range(DIMENSION_COUNT)
        ]
        offset = (
            np.array([trial.suggest_float(name, 0, 1) for name in names]) - self._optima[branch]
        )
        return offset @ self._hessian @ offset + BRANCH_LOSS_STEP * branch


def measure_regret(problem_name: str, sampler_arguments: dict[str, Any], seed: int) -> float:
    """Run one search, and return the noise-free loss of its winner."""
    rng = np.random.default_rng(seed)
    problem = QuadraticProblem(problem_name, rng)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed, **sampler_arguments))
    losses = []
    for _ in range(TRIAL_COUNT):
        trial = study.ask()
        losses.append(problem.compute_loss(trial))
        study.tell(trial, losses[-1] + NOISE_STD * rng.normal())
    return losses[study.best_trial.number]


def build_table(seeds: range) -> list[dict[str, object]]:
    """Return each variant's mean regret, and its paired difference from the baseline's."""
    regrets = {
        variant: np.array(
            [[measure_regret(problem, arguments, seed) for seed in seeds] for problem in PROBLEMS]
        )
        for variant, arguments in VARIANTS.items()
    }
    rows = []
    for variant, values in regrets.items():
        row: dict[str, object] = {"TPE": variant}
        row |= zip(PROBLEMS, map(bootstrap_mean, 100 * values), strict=True)
        if variant != BASELINE:
            differences = 100 * (values - regrets[BASELINE]).mean(axis=0)
            row[f"mean minus {BASELINE}"] = bootstrap_mean(differences)
        else:
            row[f"mean minus {BASELINE}"] = None
        rows.append(row)
    return rows


def main() -> None:
    warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    parser = argparse.ArgumentParser()
    parser.add_argument("--repeats", type=int, default=30)
    parser.add_argument("--first-seed", type=int, default=100)
    args = parser.parse_args()
    print("Regret in percent of a random trial's loss, with 95% intervals. Lower is better.\n")
    print(to_markdown(build_table(range(args.first_seed, args.first_seed + args.repeats))))


if __name__ == "__main__":
    main()
