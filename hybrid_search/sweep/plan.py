"""The trials, seeds and objective of a sweep, derived from its manifest and validated up front."""

import dataclasses
import itertools
import math
import random
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from hybrid_search._utils.env_interpolation import has_interpolations
from hybrid_search.analysis.objectives import Objective, get_tie_break_key
from hybrid_search.config.validation import parse_run_settings
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import format_value, parse_settings
from hybrid_search.settings.evaluation import EVALUATIONS_PER_BUDGET
from hybrid_search.settings.run import RunSettings
from hybrid_search.storage.sweep_manifest import is_noisy_gp_sweep
from hybrid_search.sweep.manifest import SweepManifest, is_grid_sweep
from hybrid_search.sweep.objective_settings import create_objective
from hybrid_search.sweep.settings import (
    DEFAULT_OBJECTIVE_STEPS,
    DEFAULT_RUNGS,
    DEFAULT_SEED_COUNT,
    DEFAULT_TRIAL_COUNT,
    MIN_HOLDOUT_SEEDS,
    NoisyGpSettings,
    SeedCountSettings,
    SweeperSettings,
)
from hybrid_search.sweep.space.dimension import Dimension, TrialParams, check_run_count
from hybrid_search.sweep.space.extend import raise_sweep_conflict
from hybrid_search.sweep.space.offsets import OffsetEncoder
from hybrid_search.sweep.space.search_space import get_setting_key

_HOLDOUT_SEED_ALIGNMENT = 1000
"""Holdout seeds start at the next multiple of this above the tuning seeds."""
_MAX_VALIDATED_TRIALS = 100
"""Enough trials to find a valid one, and few enough to reject a huge invalid sweep quickly."""


class ValidTrial(NamedTuple):
    """The parameters of a trial, with the settings that they give."""

    params: TrialParams
    settings: RunSettings


class SweepPlan:
    """A validated sweep.

    Attributes:
        directory: The sweep directory.
        manifest: The manifest, with its seeds and objective filled in.
        space: The search space.
        sweeper: The resolved settings under `hydra.sweeper`.
        is_grid: Whether the sweep runs every trial of the space instead of sampling them.
        is_noisy_gp: Whether its sampler is `noisy_gp`.
        grid: The trials of a grid sweep, in the order in which they start. Otherwise empty.
        default_params: With `tune`, the default trial of each group combination. They run first,
            and the first is the baseline.
        rungs: The fractions of a run's budget at which halving pauses it. Empty without halving.
        trial_count: The number of trials, or infinity if only the sweep's budget limits it.
        reference_settings: The settings of one valid trial.
        seeds: The seeds of every trial.
        holdout_seeds: The unseen seeds on which the winner is retrained.
        objective: What ranks the trials, with the constraints and any second objective.
        new_info_keys: The `info` keys that `objective` reads and the stored sweep did not.
    """

    def __init__(
        self,
        manifest: SweepManifest,
        sweeper_values: dict[str, Any],
        directory: Path,
        stored_manifest: SweepManifest | None,
    ) -> None:
        """Derive and validate the plan.

        Args:
            manifest: The sweep to run.
            sweeper_values: `manifest.sweeper` with its interpolations resolved.
            directory: The sweep directory.
            stored_manifest: The sweep that `directory` already holds, if any.

        Raises:
            ConfigError: If the settings are invalid, or conflict with `stored_manifest`.
        """
        self.directory = directory
        self.space = manifest.space
        self.sweeper = parse_settings(SweeperSettings, sweeper_values, "hydra.sweeper")
        self.is_grid = is_grid_sweep(sweeper_values)
        self.is_noisy_gp = is_noisy_gp_sweep(sweeper_values)
        self._offset_encoder = OffsetEncoder(self.space)
        self._validate_sampler()
        self.grid = self._build_grid() if self.is_grid else []
        self.default_params = self._find_default_params() if self.sweeper.tune else []
        self.rungs = sorted(set(self.sweeper.rungs)) if self.sweeper.halving else []
        self.trial_count = self._compute_trial_count()

        reference_trial = next(self.iter_valid_trials())
        self.reference_settings = reference_trial.settings
        seeds = set(manifest.seeds or self._compute_tuning_seeds(reference_trial.params))
        if stored_manifest is not None:
            seeds.update(stored_manifest.seeds or ())
        self.seeds = sorted(seeds)
        min_trial_count = 1 if self.trial_count == math.inf else int(self.trial_count)
        check_run_count(min_trial_count * len(self.seeds))
        self.holdout_seeds = self._compute_holdout_seeds()
        steps = self.sweeper.objective_steps or self._compute_max_step_budget(
            reference_trial.params
        )
        self.objective = create_objective(self.sweeper, steps)
        self.new_info_keys = self.objective.info_keys
        if stored_manifest is not None and stored_manifest.objective is not None:
            self.new_info_keys -= stored_manifest.objective.info_keys
        self._validate_early_stopping()
        if stored_manifest is not None:
            self._validate_objective_unchanged(stored_manifest.objective)
            self._validate_sampler_change(stored_manifest.sweeper)
        self.manifest = dataclasses.replace(manifest, seeds=self.seeds, objective=self.objective)

    def build_standalone_settings(self, params: TrialParams, seed: int | None) -> RunSettings:
        """Return a trial's settings without the evaluations that the sweep's objective adds."""
        values = self.space.resolve_values(params, seed) | {"seeds": None}
        return parse_run_settings(values, self.space.get_overrides(params))

    def build_settings(self, params: TrialParams, seed: int | None = None) -> RunSettings:
        """Return the settings of a trial's run. Raises `ConfigError` if they are invalid."""
        settings = self.build_standalone_settings(params, seed)
        objective_steps = self.sweeper.objective_steps
        if not objective_steps or settings.eval.every_steps != "auto":
            return settings
        # The objective may cover far fewer steps than the run, and needs evaluations within them.
        max_interval = min(
            max(1, objective_steps // EVALUATIONS_PER_BUDGET),
            settings.eval.max_interval_steps or objective_steps,
        )
        eval_settings = settings.eval.model_copy(update={"max_interval_steps": max_interval})
        return settings.model_copy(update={"eval": eval_settings})

    def build_seeded_settings(self, params: TrialParams, seeds: list[int]) -> list[RunSettings]:
        """Return the settings of a trial's run on each of `seeds`."""
        if has_interpolations([self.space.get_base_config(params), params]):
            # An interpolation may refer to the seed.
            return [self.build_settings(params, seed) for seed in seeds]
        settings = self.build_settings(params)
        return [settings.model_copy(update={"seed": seed}) for seed in seeds]

    def iter_valid_trials(self) -> Iterator[ValidTrial]:
        """Yield the valid trials among a fixed sample of the space.

        Raises:
            ConfigError: The first trial's error, if no trial in the sample is valid.
        """
        errors = []
        has_valid_trial = False
        for params in self._sample_trials():
            try:
                settings = self.build_settings(params)
            except ConfigError as error:
                errors.append(error)
                continue
            has_valid_trial = True
            yield ValidTrial(params, settings)
        if not has_valid_trial:
            raise errors[0]

    def compute_offsets(self, params: TrialParams) -> dict[str, float] | None:
        """Return a trial's `TrialRecord.offsets`, which only the sampler `noisy_gp` needs."""
        return self._offset_encoder.compute_offsets(params, params) if self.is_noisy_gp else None

    @property
    def allocates_seeds(self) -> bool:
        """Whether a trial starts on one seed, and gets further ones only if the search asks."""
        return bool(self.rungs) or self.is_noisy_gp

    @property
    def min_search_run_count(self) -> int:
        """The runs of the smallest search: one trial, and with `tune` the defaults too."""
        return self.holdout_trial_count * (1 if self.allocates_seeds else len(self.seeds))

    @property
    def holdout_trial_count(self) -> int:
        """How many trials a holdout reruns: the best, and with `tune` the defaults too."""
        return 2 if self.sweeper.tune else 1

    @property
    def min_holdout_run_count(self) -> int:
        """The holdout runs that even the smallest budget reserves."""
        seed_count = min(len(self.holdout_seeds), self.sweeper.holdout_seeds or MIN_HOLDOUT_SEEDS)
        return self.holdout_trial_count * seed_count

    @property
    def _is_from_sweep_file(self) -> bool:
        return bool(self.sweeper.params or self.sweeper.when or self.sweeper.tune)

    def _build_grid(self) -> list[TrialParams]:
        """Return the trials of the grid in the order in which they start."""
        sweeper = self.sweeper
        grid = self.space.build_grid()
        if sweeper.pruner or sweeper.halving or sweeper.has_budget:
            # How far a trial gets depends on the earlier ones, so the order must be canonical.
            grid.sort(key=get_tie_break_key)
        if sweeper.has_budget:
            # The part of the grid that fits in the budget is then an unbiased sample.
            random.Random(0).shuffle(grid)
        return grid

    def _find_default_params(self) -> list[TrialParams]:
        default_params = []
        for combination in self.space.iter_group_combinations():
            with suppress(ConfigError):
                default_params.append(self.space.get_default_params(combination))
        return default_params

    def _compute_trial_count(self) -> float:
        requested_count = self.sweeper.n_trials
        if not self.is_grid:
            return requested_count or (math.inf if self.sweeper.has_budget else DEFAULT_TRIAL_COUNT)
        if requested_count not in (None, len(self.grid)):
            raise ConfigError(
                f"hydra.sweeper.n_trials={requested_count} would have no effect: a grid runs all "
                f"{len(self.grid)} of its trials. Remove it, or use hydra/sweeper/sampler=tpe."
            )
        return len(self.grid)

    def _sample_trials(self) -> Iterable[TrialParams]:
        """Return the trials to validate, which do not depend on the order of the overrides."""
        if not self.is_grid:
            samples = itertools.islice(self.space.sample_params(0), _MAX_VALIDATED_TRIALS)
            return itertools.chain(self.default_params, samples)
        grid = sorted(self.grid, key=get_tie_break_key)
        if len(grid) > _MAX_VALIDATED_TRIALS:
            return random.Random(0).sample(grid, _MAX_VALIDATED_TRIALS)
        return grid

    def _compute_tuning_seeds(self, reference_params: TrialParams) -> list[int]:
        """Return the seeds that the command asks for, through `seed` and `seeds`."""
        values = self.space.resolve_values(reference_params)
        seed_count = parse_settings(SeedCountSettings, {"seeds": values.get("seeds")}).seeds
        if "seeds" in self.space.dimensions:
            raise ConfigError("seeds is a count, such as seeds=5. To list seeds, use seed=0,1,2.")
        if self.space.seeds is None:
            if seed_count is None:
                needs_seeds = self._is_from_sweep_file or self.allocates_seeds
                seed_count = DEFAULT_SEED_COUNT if needs_seeds else 1
            first_seed = self.reference_settings.seed
            return list(range(first_seed, first_seed + seed_count))
        if seed_count and "seeds" in self.space.fixed_overrides:
            raise ConfigError(f"seeds={seed_count} has no effect when seed is swept. Use only one.")
        reference_values = self.reference_settings.to_dict()
        return [
            parse_run_settings(reference_values | {"seed": seed}).seed for seed in self.space.seeds
        ]

    def _compute_holdout_seeds(self) -> list[int]:
        seed_count = self.sweeper.holdout_seeds
        if seed_count is None:
            seed_count = len(self.seeds) if self._is_from_sweep_file else 0
        first_seed = (max(self.seeds) // _HOLDOUT_SEED_ALIGNMENT + 1) * _HOLDOUT_SEED_ALIGNMENT
        return list(range(first_seed, first_seed + seed_count))

    def _compute_max_step_budget(self, reference_params: TrialParams) -> int:
        """Return the largest `stop.max_env_steps` in the space, so that every step is scored."""
        varied_keys = {*self.space.conditioning_keys, "stop.max_env_steps"}

        def get_choice_keys(optuna_name: str, dimension: Dimension) -> list[Any]:
            key = get_setting_key(optuna_name)
            if key in varied_keys:
                return dimension.get_endpoints()
            if key in reference_params and dimension.find_key(reference_params[key]) is not None:
                return [reference_params[key]]
            return [dimension.get_endpoints()[0]]

        max_steps = self.reference_settings.stop.max_env_steps or 0
        for params in self.space.iter_params(get_choice_keys):
            with suppress(ConfigError):
                steps = self.space.resolve_values(params)["stop"].get("max_env_steps")
                if isinstance(steps, int | float):
                    max_steps = max(max_steps, int(steps))
        return max_steps or DEFAULT_OBJECTIVE_STEPS

    def _validate_sampler(self) -> None:
        if not self.is_grid and not self.space.keys:
            raise ConfigError("the sampler has nothing to choose. Add hydra.sweeper.params.")
        if self.is_grid and self.sweeper.tune:
            raise ConfigError("hydra.sweeper.tune=true needs a sampler. Start from -cn tune.")
        if self.is_noisy_gp:
            self._validate_noisy_gp()

    def _validate_noisy_gp(self) -> None:
        sweeper = self.sweeper
        parse_settings(NoisyGpSettings, sweeper.sampler, "hydra.sweeper.sampler")
        is_set = {
            "halving": sweeper.halving,
            "rungs": sweeper.rungs != DEFAULT_RUNGS,
            "pruner": bool(sweeper.pruner),
        }
        if key := next(filter(is_set.get, is_set), None):
            remedy = " hydra.sweeper.halving=true" if key == "rungs" else ""
            raise ConfigError(
                f"hydra.sweeper.{key} does not apply to the sampler noisy_gp, which chooses the "
                f"runs itself. Remove it, or add hydra/sweeper/sampler=patient_tpe{remedy}."
            )

    def _validate_early_stopping(self) -> None:
        """Validate the pruner and halving."""
        sweeper = self.sweeper
        stop = self.reference_settings.stop
        if sweeper.pruner and len(self.seeds) == 1:
            raise ConfigError(
                "hydra.sweeper.pruner would have no effect on one seed, because it prunes between "
                "seeds. Set seeds=2 or more, or hydra.sweeper.pruner=null."
            )
        if sweeper.pruner and self.objective.secondary:
            raise ConfigError(
                "Optuna's pruners support only one hydra.sweeper.objective. Turn the second into a "
                "constraint, or set hydra.sweeper.pruner=null."
            )
        if sweeper.halving and sweeper.pruner:
            raise ConfigError(
                "hydra.sweeper.halving and hydra.sweeper.pruner both stop trials. Turn one off."
            )
        if sweeper.halving and not (stop.max_env_steps or stop.max_iterations):
            raise ConfigError(
                "hydra.sweeper.halving needs runs of a known length. "
                "Set stop.max_env_steps or stop.max_iterations."
            )

    def _validate_objective_unchanged(self, stored_objective: Objective | None) -> None:
        if stored_objective is None:
            return
        for key, attribute in (("objective", "name"), ("direction", "direction")):
            stored_value, value = (
                ",".join(getattr(component, attribute) for component in objective.components)
                for objective in (stored_objective, self.objective)
            )
            self._validate_unchanged(key, stored_value, value)
        if not all(component.is_final for component in stored_objective.components):
            self._validate_unchanged(
                "objective_steps", stored_objective.steps, self.objective.steps
            )

    def _validate_sampler_change(self, stored_sweeper: dict[str, Any]) -> None:
        """Reject a new sampler that adds no trial. It would be credited with the stored ones."""
        if self.is_grid or "n_trials" not in stored_sweeper:
            return
        if self.trial_count > (stored_sweeper["n_trials"] or DEFAULT_TRIAL_COUNT):
            return
        for key in ("_target_", "name", "seed"):
            stored_value = stored_sweeper["sampler"].get(key)
            if not has_interpolations(stored_value):
                self._validate_unchanged(
                    f"sampler.{key}", stored_value, self.sweeper.sampler.get(key)
                )

    def _validate_unchanged(self, sweeper_key: str, stored_value: Any, value: Any) -> None:
        if stored_value != value:
            raise_sweep_conflict(
                self.directory,
                f"hydra.sweeper.{sweeper_key}={format_value(stored_value)}, "
                f"not {format_value(value)}",
            )
