"""Expands `env` overrides into conditions, and gives each policy its env in each condition."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from hybrid_search.analysis.playback import PlaybackEnv, get_function_wrappers
from hybrid_search.analysis.policy_sources import (
    LoadedFunction,
    LoadedPolicy,
    PolicyGroups,
    TrainedPolicy,
)
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import flatten_dict, format_value, quote_string
from hybrid_search.settings.env import FACTORY_PREFIX
from hybrid_search.storage.policy_env import get_evaluation_backend, replace_literal_secrets

MAX_CONDITIONS = 1000

_UNSET_VALUE = "default"
_POLICY_SPECIFIC_KEYS = ("wrappers", "use_masks", "find_hidden_masks")


class Cell(NamedTuple):
    """One policy in one condition.

    Attributes:
        label: The label of the policy's group.
        policy: The policy.
        condition: By dotted key, the overrides and the settings in which the policies' envs differ.
        env: The policy's env.
    """

    label: str
    policy: LoadedPolicy
    condition: Mapping[str, Any]
    env: PlaybackEnv

    @property
    def run_path(self) -> Path | None:
        """The directory of the policy's run, if it has one."""
        directory = self.policy.run_directory if isinstance(self.policy, TrainedPolicy) else None
        return directory.path if directory else None


class _Choice(NamedTuple):
    """One value of an override, with the override that selects only that value."""

    key: str
    value: Any
    override: str


def create_cells(
    groups: PolicyGroups,
    overrides: Sequence[str],
    env_factory: EnvFactory | None = None,
    *,
    wrap_functions: bool,
) -> list[Cell]:
    """Return a cell for each policy in each combination of the overrides' values.

    A trained policy starts from the env of its run. Where those envs still differ after the
    overrides, each is a condition of its own, and a function is evaluated in all of them.

    Args:
        groups: The policies.
        overrides: Overrides of `env` or `env.*`, each of which may list several values.
        env_factory: The user's factory, which replaces the runs' envs.
        wrap_functions: Whether a function gets the `env.wrappers` of the first run in a condition.

    Raises:
        ConfigError: If an override is invalid, there is no env, or there are more than
            `MAX_CONDITIONS` combinations.
    """
    policies = [(label, policy) for label, group in groups.items() for policy in group]
    runs = [policy for _, policy in policies if isinstance(policy, TrainedPolicy)]
    cells = []
    for choices in _expand_overrides(overrides):
        resolver = _EnvResolver(choices, env_factory, has_runs=bool(runs))
        run_envs = {run: resolver.resolve_run_env(run) for run in runs}
        tasks = {run: _describe_task(env) for run, env in run_envs.items()}
        task_keys = _find_differing_keys(list(tasks.values()))
        chosen_values = {choice.key: choice.value for choice in choices}

        runs_by_task: dict[tuple, list[TrainedPolicy]] = {} if runs else {(): []}
        for run, task in tasks.items():
            task_values = tuple(task.get(key, _UNSET_VALUE) for key in task_keys)
            runs_by_task.setdefault(task_values, []).append(run)
        for task_values, task_runs in runs_by_task.items():
            condition = dict(zip(task_keys, task_values, strict=True)) | chosen_values
            for label, policy in policies:
                if isinstance(policy, LoadedFunction):
                    env = resolver.resolve_function_env(policy, task_runs, wrap=wrap_functions)
                    cells.append(Cell(label, policy, condition, env))
                elif policy in task_runs:
                    cells.append(Cell(label, policy, condition, run_envs[policy]))
    return cells


def _to_table_value(key: str, value: Any) -> Any:
    """Return a setting as a hashable scalar, without literal secrets."""
    value = replace_literal_secrets(value, key.rpartition(".")[2])
    return value if isinstance(value, str | int | float) else format_value(value)


def _describe_task(env: PlaybackEnv) -> dict[str, Any]:
    """Return the settings that must be equal for two policies' returns to be compared."""
    values = env.values
    settings = {
        "id": values["id"],
        "kwargs": values["kwargs"] | values.get("eval_kwargs", {}),
        "eval_wrappers": values.get("eval_wrappers") or None,
        "max_episode_steps": values.get("max_episode_steps"),
    }
    flat_settings = flatten_dict({key: value for key, value in settings.items() if value}, "env.")
    return {key: _to_table_value(key, value) for key, value in flat_settings.items()}


def _find_differing_keys(tasks: Sequence[Mapping[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for task in tasks for key in task)
    return [key for key in keys if len({task.get(key) for task in tasks}) > 1]


def _expand_overrides(overrides: Sequence[str]) -> Iterator[tuple[_Choice, ...]]:
    choice_lists = list(map(_list_choices, overrides))
    keys = [choices[0].key for choices in choice_lists]
    condition_count = 1
    for override, choices in zip(overrides, choice_lists, strict=True):
        if len(choices) > 1 and keys.count(choices[0].key) > 1:
            raise ConfigError(f"{choices[0].key} is set twice. List its values in one override.")
        condition_count *= len(choices)
        if condition_count > MAX_CONDITIONS:
            raise ConfigError(
                f"with {override:.200}, there are more than {MAX_CONDITIONS:,} conditions. "
                "List fewer values."
            )
    return itertools.product(*choice_lists)


def _list_choices(override: str) -> list[_Choice]:
    """Return the distinct values of an override, up to one more than `MAX_CONDITIONS`."""
    from hybrid_search.config.hydra_errors import translate_hydra_errors
    from hybrid_search.config.overrides import complete_overrides, get_override_key, parse_overrides

    key = get_override_key(override)
    prefixed_key = override.partition("=")[0]
    with translate_hydra_errors():
        (parsed,) = parse_overrides(complete_overrides([override], imply_groups=False))
        if not parsed.is_sweep_override():
            value = _to_table_value(key, parsed.value())
            return [_Choice(key, value, _make_path_absolute(override))]
        if not parsed.is_discrete_sweep():
            raise ConfigError(f"{override} is not a list of values. Write a,b,c or range(...).")
        texts = dict.fromkeys(itertools.islice(parsed.sweep_string_iterator(), MAX_CONDITIONS + 1))
    if not texts:
        raise ConfigError(f"{override} has no values.")
    choices = [choice for text in texts for choice in _list_choices(f"{prefixed_key}={text}")]
    if len({repr(choice.value) for choice in choices}) == len(choices):
        return choices
    # Redacted secrets look alike, but their conditions must not be pooled.
    return [
        choice._replace(value=f"{choice.value} ({number})")
        for number, choice in enumerate(choices, 1)
    ]


def _make_path_absolute(override: str) -> str:
    """Resolve a path that the user has typed against the current directory, not the run's."""
    key, _, value = override.partition("=")
    text = value.strip("'\"")
    # Many words happen to be the name of a directory, so one counts only with a separator.
    is_path = os.path.isfile(text) or (os.sep in text and os.path.isdir(text))  # noqa: PTH112, PTH113
    if "kwargs." not in key or not is_path:
        return override
    return f"{key}={quote_string(str(Path(text).absolute()))}"


class _EnvResolver:
    """Applies one combination of overrides to the env of a run, or to the one that they select."""

    def __init__(
        self, choices: Sequence[_Choice], env_factory: EnvFactory | None, *, has_runs: bool
    ) -> None:
        keys = {choice.key for choice in choices}
        if env_factory and not keys.isdisjoint(("env", "env.id")):
            raise ConfigError("`env` is a function, so remove env= and env.id= from `overrides`.")
        if not (has_runs or env_factory or keys.intersection(("env", "env.id"))):
            raise ConfigError(
                "a function has no env of its own. Add a run directory, or an env as in "
                "env=Pendulum-v1 or env=my_module:MyEnv-v0."
            )
        selects_env = env_factory or "env" in keys or not has_runs
        selecting_keys = ("env", "env.id", "env.backend") if selects_env else ()
        selection = [choice.override for choice in choices if choice.key in selecting_keys]
        if env_factory:
            factory_name = getattr(env_factory, "__name__", "env")
            selection.append(f"env.id={quote_string(FACTORY_PREFIX + factory_name)}")

        self._overrides = [
            choice.override for choice in choices if choice.key not in selecting_keys
        ]
        self._changed_envs: dict[tuple, PlaybackEnv] = {}
        self._selected_env = None
        if selection:
            from hybrid_search.config.compose import compose_config, resolve_task_values

            values = resolve_task_values(compose_config(selection))["env"]
            env = PlaybackEnv(config={"env": values}, factory=env_factory)
            backend = get_evaluation_backend(self._apply_overrides(env).values)
            self._selected_env = env.with_values(backend=backend)

    def _get_base_env(self, run: TrainedPolicy) -> PlaybackEnv:
        selected_env = self._selected_env
        if selected_env is None:
            return PlaybackEnv.from_run(run)
        run_values = run.config["env"]
        if selected_env.factory and run_values["id"].startswith(FACTORY_PREFIX):
            run_env = PlaybackEnv.from_run(run, selected_env.factory)
            return replace(run_env, working_directory=None).with_values(
                id=selected_env.values["id"]
            )
        return selected_env.with_values(
            **{key: run_values[key] for key in _POLICY_SPECIFIC_KEYS if key in run_values}
        )

    def resolve_run_env(self, run: TrainedPolicy) -> PlaybackEnv:
        return self._apply_overrides(self._get_base_env(run))

    def resolve_function_env(
        self, function: LoadedFunction, runs: Sequence[TrainedPolicy], *, wrap: bool
    ) -> PlaybackEnv:
        if not runs:
            assert self._selected_env
            return self._apply_overrides(self._selected_env)
        wrapper_lists = [get_function_wrappers(function, run, wrap_functions=wrap) for run in runs]
        wrapper_lists.append(self._selected_env.values["wrappers"] if self._selected_env else [])
        wrappers = next(wrappers for wrappers in wrapper_lists if wrappers is not None)
        return self._apply_overrides(self._get_base_env(runs[0]).with_values(wrappers=wrappers))

    def _apply_overrides(self, env: PlaybackEnv) -> PlaybackEnv:
        if not self._overrides:
            return env
        if env.key not in self._changed_envs:
            from hybrid_search.config.compose import resolve_evaluation_env

            values = resolve_evaluation_env(dict(env.config), self._overrides)
            self._changed_envs[env.key] = env.with_values(**values)
        return self._changed_envs[env.key]
