"""The path from a composed config to the result of its run."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig

from hybrid_search._utils.retry import path_exists
from hybrid_search.config.auto_overrides import ConfigResolver
from hybrid_search.config.compose import (
    find_explicit_overrides,
    get_group_choices,
    get_task_overrides,
    recompose_config,
    resolve_task_values,
)
from hybrid_search.config.default_rule import AutoChoice, EnvTraits
from hybrid_search.config.validation import parse_run_settings, resolve_secrets
from hybrid_search.errors import HybridSearchError, convert_exit_to_error
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.options import DEFAULT_OPTIONS, RunOptions
from hybrid_search.training.resume import check_no_conflicting_files, resolve_resumed_values
from hybrid_search.training.runner import run_training
from hybrid_search.training.signals import SignalHandler

if TYPE_CHECKING:
    from hybrid_search.training.run_envs import RunEnvs


def run_composed_config(
    config: DictConfig,
    hydra_node: Any,
    run_directory: RunDirectory,
    options: RunOptions = DEFAULT_OPTIONS,
) -> RunDirectory:
    """Resolve a composed config against its env and any stored run, and train it.

    Args:
        config: The config as composed from the user's overrides.
        hydra_node: The `hydra` node of that config, which `hydra.main` passes separately.
        run_directory: Where the run is stored.
        options: The options of the run. Its `overrides`, `group_choices`, `auto_choices` and
            `envs` are replaced by those of the config.

    Returns:
        The directory that holds the result.
    """
    check_no_conflicting_files(run_directory)
    overrides = get_task_overrides(hydra_node)
    probed_envs = None
    auto_choices: list[AutoChoice] = []

    def inspect_envs() -> list[EnvTraits]:
        nonlocal probed_envs
        probed_envs = _probe_envs(config, overrides, options)
        return [EnvTraits.from_env(probed_envs.train)]

    resolver = _create_resolver(config, hydra_node, inspect_envs)
    if path_exists(run_directory.config_path):
        group_choices = run_directory.read_metadata().get("groups", {})
        resolved_config = resolver.resolve_stored_run(run_directory.read_config(), group_choices)
        values = resolve_task_values(resolved_config)
        values = resolve_resumed_values(values, run_directory, resolver.find_explicit())
    else:
        resolved_config, _, auto_choices = resolver.resolve_new_run()
        values = resolve_task_values(resolved_config)
        group_choices = resolver.group_choices
        if resolved_config is not config:
            group_choices = get_group_choices(resolved_config.hydra, resolved_config)

    top_level_choices = {
        group: choice
        for group, choice in group_choices.items()
        if "/" not in group and "@" not in group
    }
    options = dataclasses.replace(
        options,
        overrides=overrides,
        group_choices=top_level_choices,
        auto_choices=auto_choices,
        envs=probed_envs,
    )
    result_directory = run_training(parse_run_settings(values, overrides), run_directory, options)
    if not path_exists(result_directory.summary_path):
        raise HybridSearchError(
            f"a callback has paused the run in {run_directory.path}, so it has no result yet. "
            "Continue it there."
        )
    return result_directory


def find_auto_overrides(config: DictConfig) -> list[str]:
    """Return the automatic overrides of a new run, without taking a step in its env.

    Args:
        config: The config as composed from the user's overrides, with its `hydra` node.
    """

    def inspect_envs() -> list[EnvTraits]:
        from hybrid_search.config.env_inspector import EnvInspector

        traits = EnvInspector(None).get_traits(resolve_task_values(config))
        return [traits] if traits else []

    return _create_resolver(config, config.hydra, inspect_envs).resolve_new_run().overrides


def _create_resolver(
    config: DictConfig, hydra_node: Any, inspect_envs: Callable[[], Sequence[EnvTraits]]
) -> ConfigResolver:
    return ConfigResolver(
        config=config,
        group_choices=get_group_choices(hydra_node, config),
        find_explicit=functools.cache(lambda: find_explicit_overrides(hydra_node)),
        inspect_envs=inspect_envs,
        recompose=functools.partial(recompose_config, hydra_node),
    )


def _probe_envs(config: DictConfig, overrides: list[str], options: RunOptions) -> RunEnvs:
    """Validate `config`, and probe its envs."""
    settings = resolve_secrets(parse_run_settings(resolve_task_values(config), overrides))

    from hybrid_search.training.run_envs import open_envs

    with SignalHandler(quiet=options.quiet), convert_exit_to_error():
        return open_envs(settings.env, options.env_factory)
