"""The settings under `hydra.sweeper`."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from hybrid_search.settings.base import LenientInt, Settings
from hybrid_search.storage.migrations.renames import check_objective_is_current

DEFAULT_SEED_COUNT = 5
"""Seeds per trial in a sweep file or with halving, unless `seeds` is set."""
MIN_HOLDOUT_SEEDS = 3
"""The holdout seeds that a small budget reserves, unless `holdout_seeds` is set."""
DEFAULT_TRIAL_COUNT = 20
"""The trials of a sampler other than the grid, without `n_trials` or a budget."""
DEFAULT_OBJECTIVE_STEPS = 1_000_000
"""`objective_steps` if no trial has a `stop.max_env_steps`."""
DEFAULT_RUNGS = [0.4]
"""The value of `rungs` in `conf/`."""
MAX_RUNS = 1_000_000
MAX_HOLDOUT_SEEDS = 10_000
MAX_GROUP_COMBINATIONS = 1000
_RETURN_OBJECTIVES = ("return_auc", "final_return", "steps_to_target")


def _validate_objectives(value: str | list[str]) -> str | list[str]:
    for name in [value] if isinstance(value, str) else value:
        check_objective_is_current(name)
        if name not in _RETURN_OBJECTIVES and not name.startswith("info."):
            raise ValueError(
                f"hydra.sweeper.objective={name} is unknown. "
                f"Use {', '.join(_RETURN_OBJECTIVES)} or info.NAME."
            )
    return value


_Direction = Literal["maximize", "minimize"]


class SweeperSettings(Settings):
    """The settings of `ResumableSweeper`. Their values are in `conf/hydra/sweeper/`."""

    params: dict[str, Any] | None = Field(
        description="The search space, in hydra-optuna-sweeper's grammar or as YAML lists."
    )
    sampler: dict[str, Any] = Field(
        description="The sampler. Select it with `hydra/sweeper/sampler=grid|tpe|noisy_gp|…`."
    )
    n_trials: LenientInt | None = Field(
        ge=1,
        description="The number of trials of a sampler other than the grid. null is 20, or as many "
        "as the sweep's budget allows.",
    )
    n_jobs: LenientInt | None = Field(
        ge=1,
        le=1024,
        description="Concurrent runs. null is the number of available cores, or 64 on Slurm.",
    )
    storage: str | None = Field(
        description="An Optuna storage URL. null is `study.db` in the sweep directory."
    )
    study_name: str | None = Field(
        description="The study's name. null is `sweep` in `study.db`, and the name of the sweep "
        "directory in any other storage."
    )
    direction: _Direction | list[_Direction] | None = Field(
        description="The direction of the `info` objectives, or a list with one for each "
        "objective; null is `maximize`. The other objectives have a fixed direction."
    )
    objective: Annotated[str | list[str], AfterValidator(_validate_objectives)] = Field(
        description="The metric that ranks trials, averaged over their seeds: `return_auc`, "
        "`final_return`, `steps_to_target` or `info.NAME`. That is a number in the `info` of a "
        "final episode's last step; append `_sum`, `_mean`, `_min` or `_max` to reduce it over "
        "the episode. A list of two also reports their Pareto front."
    )
    constraints: str | list[str] | None = Field(
        description="Bounds on `final_return` or `info` metrics, such as `info.cost_sum<=1`, as a "
        "list or separated by commas. Trials whose means satisfy them rank first."
    )
    check_metrics: bool = Field(
        description="Before training, check that the env reports the `info` metrics of the "
        "objective and the constraints under random actions."
    )
    objective_steps: LenientInt | None = Field(
        ge=1,
        description="The env steps over which every trial is scored. null is the largest "
        "`stop.max_env_steps`, or 1e6.",
    )
    holdout_seeds: LenientInt | None = Field(
        ge=0,
        le=MAX_HOLDOUT_SEEDS,
        description="The number of unseen seeds on which the winner is retrained. null is `seeds` "
        "in a sweep file, and 0 with -m.",
    )
    pruner: dict[str, Any] | None = Field(
        description="An Optuna pruner, given by `_target_`. It is consulted after each seed of a "
        "trial."
    )
    when: dict[str, dict[str, Any]] | None = Field(
        description="Conditional `params`, each set under a condition such as `algo=es`."
    )
    timeout: float | None = Field(
        gt=0, description="Seconds for the whole sweep, summed over its restarts."
    )
    max_env_steps: LenientInt | None = Field(
        ge=1,
        description="Env steps for the whole sweep, including evaluations, probes and the holdout.",
    )
    halving: bool = Field(
        description="Successive halving: pause runs at `rungs`, promote the best trials, and "
        "compare those on more seeds."
    )
    rungs: list[Annotated[float, Field(gt=0, lt=1)]] = Field(
        min_length=1, description="Where halving pauses a run, as fractions of the run's budget."
    )
    tune: bool = Field(
        description="Add each algorithm's built-in search space, try the defaults first, and keep "
        "them unless the best trial is significantly better on unseen seeds."
    )
    dry_run: bool = Field(description="List the trials and their cost without training.")
    retry_failed: bool = Field(
        description="Resume, once, the runs that failed with an error in the run itself."
    )

    @property
    def has_budget(self) -> bool:
        """Whether the sweep as a whole has a limit on its time or its env steps."""
        return bool(self.timeout or self.max_env_steps)


class NoisyGpSettings(Settings):
    """The settings of `hydra/sweeper/sampler=noisy_gp`."""

    name: Literal["noisy_gp"]
    seed: LenientInt | None = Field(ge=0, lt=2**32, description="The seed of the candidates.")


class SeedCountSettings(Settings):
    """The top-level `seeds` key, which only sweeps accept."""

    seeds: LenientInt | None = Field(ge=1, le=MAX_RUNS, description="Seeds per trial.")
