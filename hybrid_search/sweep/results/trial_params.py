"""Each trial's parameters, as stored in the `trial.json` of its directory."""

import itertools
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from hybrid_search._utils.retry import list_directory
from hybrid_search.analysis.objectives import get_tie_break_key, to_choice_key
from hybrid_search.errors import ConfigError, CorruptFileError
from hybrid_search.settings.base import get_by_path
from hybrid_search.storage.files import (
    FORMAT_VERSION,
    read_json,
    translate_write_errors,
    write_atomically,
)
from hybrid_search.storage.migrations.sweep_trials import infer_trial_params
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.results.store import format_trial_name, read_verified_config
from hybrid_search.sweep.space.dimension import Dimension, TrialParams
from hybrid_search.sweep.space.search_space import get_setting_key
from hybrid_search.training.resume import diff_configs, format_change

TRIAL_FILE = "trial.json"

_RUNNING_TRIALS_KEY = "running_trials"
_TRIAL_NAME_PATTERN = re.compile(r"trial-(\d{4,7})")

type _Config = dict[str, Any]


def write_trial_params(
    sweep_directory: Path,
    number: int,
    params: TrialParams,
    running_numbers: Sequence[int] = (),
    offsets: Mapping[str, float] | None = None,
) -> None:
    """Write a trial's `trial.json`, unless it already contains `params` and `offsets`.

    Args:
        sweep_directory: The directory that contains the trial directories.
        number: The trial's number.
        params: Its parameters.
        running_numbers: The trials that were running when it was sampled.
        offsets: Its `TrialRecord.offsets`, by which the report ranks it.
    """
    path = sweep_directory / format_trial_name(number) / TRIAL_FILE
    stored_content = _read_trial_file(path)
    if (stored_content.get("params"), stored_content.get("offsets")) != (params, offsets):
        content = {"format_version": FORMAT_VERSION, "params": dict(params)}
        if offsets is not None:
            content["offsets"] = offsets
        if running_numbers:
            content[_RUNNING_TRIALS_KEY] = list(running_numbers)
        write_atomically(path, json.dumps(content, indent=2) + "\n")


def load_running_numbers(sweep_directory: Path) -> dict[int, list[int]]:
    """Return, by trial number, the trials that were running when that trial was sampled."""
    numbers_by_trial = {}
    for number, path in _iter_trial_directories(sweep_directory):
        stored_numbers = _read_trial_file(path / TRIAL_FILE).get(_RUNNING_TRIALS_KEY)
        if isinstance(stored_numbers, list):
            numbers_by_trial[number] = [item for item in stored_numbers if isinstance(item, int)]
    return numbers_by_trial


def delete_trial_params(sweep_directory: Path) -> None:
    """Delete every `trial.json`, for a sweep that starts over because it has no runs."""
    for path in sweep_directory.glob(f"trial-*/{TRIAL_FILE}"):
        with translate_write_errors(path):
            path.unlink()
            if not any(path.parent.iterdir()):
                path.parent.rmdir()


def load_trial_params(
    plan: SweepPlan, study_params: Mapping[int, TrialParams]
) -> dict[int, TrialParams]:
    """Load the parameters of every trial that the sweep has created.

    A trial takes its parameters from the first of these sources that has them:

    1. Its `trial.json`, if one of its runs has those settings.
    2. The configs of its runs. This recovers a missing or corrupt `trial.json`, and completes one
       that was written before the sweep gained a dimension.
    3. Its `trial.json`, although it has no usable run.
    4. The exported study.

    Args:
        plan: The sweep's plan.
        study_params: By trial number, the parameters in the exported Optuna study.

    Returns:
        The parameters by trial number. In a grid, no two trials have the same parameters.

    Raises:
        ConfigError: If the directory contains runs, and none of them belongs to this sweep.
    """
    stored_params = _read_all_trial_files(plan)
    configs_by_trial = _read_run_configs(plan.directory)
    assignment = _ParamsAssignment(plan)
    for number, configs in configs_by_trial.items():
        if number in stored_params and _matches_any_config(plan, stored_params[number], configs):
            assignment.assign_first_available(number, [stored_params[number]])
    for number, configs in configs_by_trial.items():
        if number not in assignment.params_by_trial:
            candidates = _recover_params(plan, configs, study_params.get(number))
            assignment.assign_first_available(number, candidates)
    if configs_by_trial and not assignment.params_by_trial:
        number = min(configs_by_trial)
        _raise_foreign_runs_error(plan, number, configs_by_trial[number][0])
    for fallback_params in (stored_params, study_params):
        for number, params in sorted(fallback_params.items()):
            assignment.assign_first_available(number, [params])
    return assignment.params_by_trial


class _ParamsAssignment:
    """Assigns parameters to trial numbers, and each point of a grid to one trial at most."""

    def __init__(self, plan: SweepPlan) -> None:
        self.params_by_trial: dict[int, TrialParams] = {}
        self._is_grid = plan.is_grid
        self._number_limit = math.inf
        if plan.is_grid:
            self._number_limit = max(plan.trial_count, plan.space.grid_size)
        self._assigned_keys: set[tuple] = set()

    def assign_first_available(self, number: int, candidates: Iterable[TrialParams]) -> None:
        """Give a trial that has no parameters yet the first of `candidates` that is available."""
        if number >= self._number_limit or number in self.params_by_trial:
            return
        for params in candidates:
            key = get_tie_break_key(params)
            if not (self._is_grid and key in self._assigned_keys):
                self.params_by_trial[number] = params
                self._assigned_keys.add(key)
                return


def _iter_trial_directories(sweep_directory: Path) -> Iterator[tuple[int, Path]]:
    """Yield the number and the path of each trial directory."""
    for path in list_directory(sweep_directory, "trial-*"):
        if match := _TRIAL_NAME_PATTERN.fullmatch(path.name):
            yield int(match[1]), path


def _read_trial_file(path: Path) -> dict[str, Any]:
    """Return the content of a `trial.json`, or an empty dict if it is missing or corrupt."""
    try:
        content = read_json(path, ["params"], remedy="")
    except CorruptFileError:
        return {}
    return content if isinstance(content["params"], dict) else {}


def _read_all_trial_files(plan: SweepPlan) -> dict[int, TrialParams]:
    """Return the stored parameters that are a point of the plan's search space."""
    params_by_trial: dict[int, TrialParams] = {}
    for number, path in _iter_trial_directories(plan.directory):
        params = _read_trial_file(path / TRIAL_FILE).get("params")
        if params is None:
            continue
        # Default parameters leave out each key whose dimension does not contain its default.
        if params in plan.default_params or plan.space.from_optuna(params) is not None:
            params_by_trial[number] = params
    return params_by_trial


def _read_run_configs(sweep_directory: Path) -> dict[int, list[_Config]]:
    """Return each trial's readable run configs, including those of archived results."""
    configs_by_trial: dict[int, list[_Config]] = {}
    for number, trial_path in _iter_trial_directories(sweep_directory):
        for run_directory in map(RunDirectory, list_directory(trial_path, "seed-*")):
            for directory in (*run_directory.list_archived_results(), run_directory):
                with suppress(ConfigError, CorruptFileError):
                    config = read_verified_config(directory)
                    configs_by_trial.setdefault(number, []).append(config)
    return dict(sorted(configs_by_trial.items()))


def _matches_config(plan: SweepPlan, params: TrialParams, config: _Config) -> bool:
    """Return whether a trial with `params` has a run with the settings `config`."""
    try:
        return not diff_configs(config, plan.build_settings(params, config["seed"]).to_dict())
    except ConfigError:
        return False


def _matches_any_config(plan: SweepPlan, params: TrialParams, configs: Iterable[_Config]) -> bool:
    return any(_matches_config(plan, params, config) for config in configs)


def _recover_params(
    plan: SweepPlan, configs: list[_Config], study_params: TrialParams | None
) -> list[TrialParams]:
    """Return the parameters that match any of a trial's run configs, the most likely first."""
    if study_params is not None and _matches_any_config(plan, study_params, configs):
        return [study_params]
    return infer_trial_params([_find_matching_params(plan, config) for config in configs])


def _find_matching_params(plan: SweepPlan, config: _Config) -> list[TrialParams]:
    candidates = _iter_candidate_params(plan, config)
    return [params for params in candidates if _matches_config(plan, params, config)]


def _iter_candidate_params(plan: SweepPlan, config: _Config) -> Iterator[TrialParams]:
    """Yield the points of the search space that a run with `config` could belong to."""
    space = plan.space

    def get_choice_keys(name: str, dimension: Dimension) -> list[Any]:
        key = get_setting_key(name)
        if key not in space.swept_groups:
            choice_key = dimension.find_key(to_choice_key(get_by_path(config, key)))
            if choice_key is not None:
                return [choice_key]
        # A config does not name its groups, and may store a value in another form than the
        # override had, so every choice is possible.
        return list(dimension.choices or ())

    return itertools.chain(space.iter_params(get_choice_keys), plan.default_params)


def _raise_foreign_runs_error(plan: SweepPlan, number: int, config: _Config) -> NoReturn:
    """Raise an error that names a setting in which the run with `config` differs from the plan."""
    change = "different settings"
    params = next(_iter_candidate_params(plan, config), None)
    if params is not None:
        with suppress(ConfigError):
            expected_config = plan.build_settings(params, config["seed"]).to_dict()
            if changed_keys := diff_configs(config, expected_config):
                change = format_change(changed_keys[0], config, expected_config)
    raise ConfigError(
        f"no run in {plan.directory} belongs to this sweep: {format_trial_name(number)} has "
        f"{change}. Undo the change, or choose a new hydra.sweep.dir."
    )
