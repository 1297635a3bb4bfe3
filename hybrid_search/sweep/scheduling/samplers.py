"""Creates a sweep's Optuna sampler and pruner, and replays stored trials through a sampler."""

import warnings
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, override

import optuna
from hydra.errors import InstantiationException
from hydra.utils import instantiate
from optuna.distributions import BaseDistribution
from optuna.samplers import BaseSampler
from optuna.trial import FrozenTrial

from hybrid_search._utils.imports import import_extra
from hybrid_search.config.hydra_compat import is_in_distribution
from hybrid_search.errors import ConfigError
from hybrid_search.sweep.plan import SweepPlan

_ALLOWED_TARGETS = ("optuna.samplers.*", "optuna.pruners.*", "hydra_plugins.hydra_optuna_sweeper.*")
_NESTED_SAMPLER_KEYS = ("independent_sampler", "base_sampler")


class ReplayingSampler(BaseSampler):
    """Lets another sampler do all of its work, and substitutes a stored trial's values.

    The wrapped sampler thus advances its generators, fills its caches and writes its system
    attributes as it did when the trial was new. The substitution matters if it samples other values
    this time, as it does after the search space, the sampler or Optuna has changed.

    Args:
        sampler: The sampler to wrap.

    Attributes:
        stored_params: By Optuna's parameter name, the values to substitute. Empty for a new trial.
    """

    def __init__(self, sampler: BaseSampler) -> None:
        self._sampler = sampler
        self.stored_params: Mapping[str, Any] = {}

    @override
    def infer_relative_search_space(
        self, study: optuna.Study, trial: FrozenTrial
    ) -> dict[str, BaseDistribution]:
        return self._sampler.infer_relative_search_space(study, trial)

    @override
    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        params = dict(self._sampler.sample_relative(study, trial, search_space))
        for name in params.keys() & self.stored_params.keys():
            distribution = search_space[name]
            # Optuna passes an out-of-range value on to `sample_independent`, which draws again.
            if is_in_distribution(distribution, distribution.to_internal_repr(params[name])):
                params[name] = self.stored_params[name]
        return params

    @override
    def sample_independent(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        param_name: str,
        param_distribution: BaseDistribution,
    ) -> Any:
        value = self._sampler.sample_independent(study, trial, param_name, param_distribution)
        return self.stored_params.get(param_name, value)

    @override
    def before_trial(self, study: optuna.Study, trial: FrozenTrial) -> None:
        self._sampler.before_trial(study, trial)

    @override
    def after_trial(
        self,
        study: optuna.Study,
        trial: FrozenTrial,
        state: optuna.trial.TrialState,
        values: Sequence[float] | None,
    ) -> None:
        self._sampler.after_trial(study, trial, state, values)


def get_sampler_seed(plan: SweepPlan) -> int:
    """Return `hydra.sweeper.sampler.seed`, or if it is null, a seed derived from the sweep's id.

    The id is random and stored, so unseeded sweeps differ, and each of them can be replayed.
    """
    seed = plan.sweeper.sampler.get("seed")
    return zlib.crc32(plan.manifest.id.encode()) if seed is None else seed


def create_sampler(plan: SweepPlan) -> BaseSampler:
    """Create the sampler in its initial state.

    Raises:
        ConfigError: If `hydra.sweeper.sampler` is invalid, or needs a missing package.
    """
    if plan.is_grid or plan.is_noisy_gp:  # Neither asks Optuna for parameters.
        return optuna.samplers.RandomSampler()
    config = _add_missing_seeds(plan.sweeper.sampler, get_sampler_seed(plan))
    if "warn_independent_sampling" in config and not plan.space.is_unconditional:
        config["warn_independent_sampling"] = False
    sampler = _instantiate_target("sampler", config)
    if isinstance(sampler, optuna.samplers.CmaEsSampler):
        if plan.objective.constraints or plan.objective.secondary:
            raise ConfigError(
                "hydra/sweeper/sampler=cmaes supports neither hydra.sweeper.constraints nor two "
                "objectives. Use hydra/sweeper/sampler=tpe, gp or nsgaii."
            )
        import_extra("cmaes", "cmaes", "hydra/sweeper/sampler=cmaes")
    return sampler


def create_pruner(config: dict[str, Any] | None) -> optuna.pruners.BasePruner:
    """Create the pruner of `hydra.sweeper.pruner`. Raises `ConfigError` if it is invalid."""
    if not config:
        return optuna.pruners.NopPruner()
    pruner = _instantiate_target("pruner", config)
    if not isinstance(pruner, optuna.pruners.BasePruner):
        raise ConfigError("hydra.sweeper.pruner needs a _target_ in optuna.pruners.")
    return pruner


def _add_missing_seeds(config: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Return a copy of a sampler's config in which it and every nested sampler has a seed."""
    seeded_config = dict(config)
    # A sampler with a `base_sampler` draws no random numbers, and accepts no seed.
    if config.get("seed") is None and "base_sampler" not in config:
        seeded_config["seed"] = seed
    for key in _NESTED_SAMPLER_KEYS:
        if isinstance(config.get(key), Mapping):
            seeded_config[key] = _add_missing_seeds(config[key], seed)
    return seeded_config


def _instantiate_target(setting_name: str, config: dict[str, Any]) -> Any:
    """Instantiate the `_target_` of the setting `hydra.sweeper.<setting_name>`."""
    try:
        # Optuna warns about experimental arguments that Hydra's sampler configs always set.
        with warnings.catch_warnings(action="ignore"):
            return instantiate(config, _execution_whitelist_=_ALLOWED_TARGETS, _convert_="all")
    except (InstantiationException, TypeError, ValueError) as error:
        raise ConfigError(f"hydra.sweeper.{setting_name}: {error.__cause__ or error}") from None
