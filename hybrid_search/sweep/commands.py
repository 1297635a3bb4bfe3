"""The entry points of a sweep: its command, from a shell or Python, and `hybrid-search resume`."""

import dataclasses
import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import optuna
import psutil
from hydra.core.config_loader import ConfigLoader
from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf, open_dict, read_write

from hybrid_search._utils.env_interpolation import register_env_secrets
from hybrid_search._utils.imports import add_cwd_to_sys_path
from hybrid_search._utils.working_directory import enter_working_directory, locate_working_directory
from hybrid_search.config.compose import apply_overrides, compose_config
from hybrid_search.config.default_rule import SAMPLE_EFFICIENT_ALGORITHM
from hybrid_search.config.hydra_compat import enter_multirun, translate_hydra_errors
from hybrid_search.config.overrides import ExplicitOverrides, complete_overrides, get_override_key
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.errors import ConfigError
from hybrid_search.storage.sweep_manifest import read_sweep_identity
from hybrid_search.sweep.execution.launch_context import LaunchContext
from hybrid_search.sweep.identity import resolve_identity, select_default_directory
from hybrid_search.sweep.manifest import SweepManifest, load_manifest
from hybrid_search.sweep.manifest_merge import merge_manifests
from hybrid_search.sweep.plan import SweepPlan
from hybrid_search.sweep.plugins import get_config_file, has_default_directory
from hybrid_search.sweep.results.summary import SweepSummary
from hybrid_search.sweep.runner import check_sweep_succeeded, run_sweep
from hybrid_search.sweep.space.compose import SpaceComposer
from hybrid_search.sweep.space.dimension import Dimension, index_overrides
from hybrid_search.sweep.space.search_space import SEED_KEYS, BaseConfig, SearchSpace
from hybrid_search.sweep.space.stored_choices import collect_choices_by_env
from hybrid_search.sweep.space.unused_keys import add_unused_keys, check_no_renamed_keys
from hybrid_search.sweep.storage_url import remove_storage_password

log = logging.getLogger(__name__)

_STRUCTURED_HYDRA_NODES = ("launcher", "sweeper.sampler")
"""The nodes whose schema accepts only the keys of one kind of launcher or sampler."""


def plan_sweep(
    config: DictConfig,
    loader: ConfigLoader,
    arguments: Sequence[str],
    env_factory: EnvFactory | None = None,
    tuning_overrides: Sequence[str] = (),
) -> SweepPlan:
    """Plan the sweep of a command, merged with the sweep that its directory already holds.

    Args:
        config: The sweep's config, with its `hydra` node.
        loader: Hydra's config loader.
        arguments: The task overrides of the command line.
        env_factory: The user's callable, if the env comes from one.
        tuning_overrides: The overrides that fit a new tuning sweep's runs to its budget.

    Raises:
        ConfigError: If the sweep is invalid or contradicts the stored one.
    """
    composer = SpaceComposer(config, loader, arguments, env_factory, tuning_overrides)
    space = composer.compose_space()
    config_file = get_config_file(config.hydra.job.config_name)
    directory = _resolve_directory(config, space, env_factory, config_file)
    create_plan = partial(
        _create_plan,
        config=config,
        directory=directory,
        env_factory=env_factory,
        config_file=config_file,
    )
    manifest = SweepManifest.from_config(config, space)
    stored = load_manifest(directory, manifest)
    if stored is None:
        return create_plan(manifest, None)
    if _has_sac_choice(space) and not _has_sac_choice(stored.space):
        # A stored tuning sweep keeps the algorithms and the baseline with which it began.
        space = composer.compose_space(can_add_algorithm=False)
        manifest = SweepManifest.from_config(config, space)

    def rebuild_space(dimensions: dict[str, Dimension]) -> SearchSpace:
        if dimensions == stored.space.dimensions == space.dimensions:
            return dataclasses.replace(space, dimensions=dimensions)
        # New group combinations must be composed with the same overrides as the stored ones.
        stored_overrides = [
            line for key, line in stored.space.fixed_overrides.items() if key not in SEED_KEYS
        ]
        fixed_env = stored.groups.get("env") if "env" in dimensions else None
        extended_space = composer.compose_space(
            stored_overrides,
            dimensions,
            can_add_algorithm=False,
            stored_choices=collect_choices_by_env(stored.space, fixed_env),
        )
        return dataclasses.replace(extended_space, dimensions=dimensions)

    manifest = merge_manifests(
        stored,
        manifest,
        explicit=manifest.get_explicit_overrides(config),
        rebuild_space=rebuild_space,
        directory=directory,
    )
    return create_plan(manifest, stored)


def _has_sac_choice(space: SearchSpace) -> bool:
    algorithms = space.dimensions.get("algo")
    return algorithms is not None and SAMPLE_EFFICIENT_ALGORITHM in algorithms.get_endpoints()


def _resolve_directory(
    config: DictConfig, space: SearchSpace, env_factory: EnvFactory | None, config_file: str
) -> Path:
    """Return the sweep directory. If the default holds other code, point `config` to another."""
    directory = Path(config.hydra.sweep.dir).absolute()
    if not has_default_directory(config):
        return directory
    selected_directory = select_default_directory(directory, space, env_factory, config_file)
    if selected_directory != directory:
        with read_write(config.hydra):
            config.hydra.sweep.dir = str(selected_directory)
    return selected_directory


def start_sweep(launch_context: LaunchContext, arguments: Sequence[str]) -> SweepSummary:
    """Plan and run the sweep of a command whose task overrides are `arguments`."""
    build_plan = partial(
        plan_sweep,
        launch_context.config,
        launch_context.hydra_context.config_loader,
        arguments,
        launch_context.worker_environment.env_factory,
    )
    plan = build_plan()
    config = remove_storage_password(launch_context.config)
    return run_sweep(plan, dataclasses.replace(launch_context, config=config), build_plan)


def run_command_line_sweep(
    config: DictConfig, hydra_context: HydraContext, arguments: Sequence[str]
) -> None:
    """Run the sweep of this process's command line. Raises `TrialsFailedError` if trials fail."""
    summary = start_sweep(_create_launch_context(config, hydra_context), arguments)
    check_sweep_succeeded(summary)


def resume_sweep(directory: Path, overrides: Sequence[str]) -> None:
    """Continue the sweep in `directory` from its manifest, without composing its command.

    Args:
        directory: The sweep directory.
        overrides: They may add values and seeds and change Hydra's settings. They cannot select
            another algorithm, env or other task group.

    Raises:
        ConfigError: If an override contradicts the stored sweep.
        TrialsFailedError: If trials fail.
    """
    directory = directory.absolute()
    identity = read_sweep_identity(directory)
    file_names = identity.code.digests if identity.code else ()
    working_directory = locate_working_directory(identity.working_directory, directory, file_names)
    with enter_working_directory(working_directory):
        _continue_sweep(directory, complete_overrides(overrides, imply_groups=False))


def _continue_sweep(directory: Path, overrides: Sequence[str]) -> None:
    add_cwd_to_sys_path()
    stored = load_manifest(directory)
    assert stored is not None
    task_overrides = [line for line in overrides if not _is_hydra_override(line)]
    hydra_overrides = [line for line in overrides if _is_hydra_override(line)]
    config = _restore_hydra_config(stored, hydra_overrides, directory)
    space = _apply_resume_overrides(stored, task_overrides, directory)

    def rebuild_space(dimensions: dict[str, Dimension]) -> SearchSpace:
        added_keys = dimensions.keys() - stored.space.dimensions.keys()
        return add_unused_keys(dataclasses.replace(space, dimensions=dimensions), added_keys)

    # `config.hydra` already holds the stored values, so all of it counts as explicit.
    explicit_keys = frozenset(["hydra", *map(get_override_key, task_overrides)])
    manifest = merge_manifests(
        stored,
        SweepManifest.from_config(config, space),
        explicit=ExplicitOverrides(explicit_keys, {}),
        rebuild_space=rebuild_space,
        directory=directory,
    )
    with enter_multirun(config) as hydra_context:
        plan = _create_plan(manifest, stored, config, directory)
        has_new_values = plan.space.dimensions != stored.space.dimensions
        has_new_seeds = plan.seeds != sorted(stored.seeds or ())
        # Inferred settings are not saved needlessly: the original command can supply the real ones.
        save_manifest = not stored.inferred_sweeper or has_new_values or has_new_seeds
        launch_context = _create_launch_context(remove_storage_password(config), hydra_context)
        check_sweep_succeeded(run_sweep(plan, launch_context, save_manifest=save_manifest))


def _create_launch_context(config: DictConfig, hydra_context: HydraContext) -> LaunchContext:
    """Create the context of a command-line sweep, whose timeout counts from the process's start."""
    return LaunchContext(
        config=config, hydra_context=hydra_context, start_time=psutil.Process().create_time()
    )


def _create_plan(
    manifest: SweepManifest,
    stored: SweepManifest | None,
    config: DictConfig,
    directory: Path,
    *,
    env_factory: EnvFactory | None = None,
    config_file: str | None = None,
) -> SweepPlan:
    """Resolve the sweeper's settings against `config`, create the plan, and check its code."""
    optuna.logging.set_verbosity(optuna.logging.WARNING)
    register_env_secrets(manifest.sweeper["storage"])
    sweeper = dict(manifest.sweeper)
    for key in ("params", "when"):
        # The space already holds their values, which may refer to secrets and stay unresolved.
        sweeper[key] = {name: {} for name in sweeper[key] or ()}
    with translate_hydra_errors():
        sweeper_config = OmegaConf.create(sweeper, parent=config)
        sweeper_values: Any = OmegaConf.to_container(sweeper_config, resolve=True)
    plan = SweepPlan(manifest, sweeper_values, directory, stored)
    identity = resolve_identity(
        directory,
        plan.space,
        [*plan.seeds, *plan.holdout_seeds],
        stored_space=stored.space if stored else None,
        env_factory=env_factory,
        config_file=config_file,
    )
    plan.manifest = dataclasses.replace(plan.manifest, identity=identity)
    return plan


def _is_hydra_override(line: str) -> bool:
    return get_override_key(line).startswith(("hydra/", "hydra."))


def _restore_hydra_config(
    stored: SweepManifest, hydra_overrides: Sequence[str], directory: Path
) -> DictConfig:
    """Compose a config whose `hydra` node has the stored settings, then `hydra_overrides`."""
    group_overrides = [
        line for line in hydra_overrides if get_override_key(line).startswith("hydra/")
    ]
    value_overrides = [line for line in hydra_overrides if line not in group_overrides]
    if any(get_override_key(line).startswith("hydra.sweep.") for line in value_overrides):
        raise ConfigError(
            f"hydra.sweep.dir would have no effect: the sweep directory is {directory}. Remove it."
        )
    if stored.inferred_sweeper:
        log.warning(
            "This sweep's manifest does not record its launcher, pruner, number of trials or "
            "holdout seeds. To restore them, pass them as overrides or run its original command."
        )
    stored_values = dict(stored.hydra)
    for key, value in (stored.sweeper | stored.inferred_sweeper).items():
        stored_values[f"sweeper.{key}"] = value
    stored_values["sweep.dir"] = str(directory)
    reselected_nodes = {
        get_override_key(line).removeprefix("hydra/").replace("/", ".") for line in group_overrides
    }

    config = compose_config(group_overrides, is_multirun=True)
    with open_dict(config), translate_hydra_errors():
        for key, value in stored_values.items():
            if key in reselected_nodes:
                continue
            if key in _STRUCTURED_HYDRA_NODES:
                OmegaConf.update(config.hydra, key, 0, merge=False)  # Discards the node's schema.
            OmegaConf.update(config.hydra, key, value, merge=False)
    return apply_overrides(config, value_overrides)


def _apply_resume_overrides(
    stored: SweepManifest, task_overrides: Sequence[str], directory: Path
) -> SearchSpace:
    """Return the stored space with the dimensions and fixed values of `task_overrides`."""
    space = stored.space
    with translate_hydra_errors():
        overrides = index_overrides(task_overrides)
    check_no_renamed_keys(space, set(overrides))
    new_dimensions = {}
    new_fixed_overrides = {}
    for key, override in overrides.items():
        if not override.is_sweep_override() and key not in space.dimensions:
            new_fixed_overrides[key] = str(override.input_line)
        elif key in space.swept_groups or key in stored.groups:
            raise ConfigError(
                f"{key} selects a config group, which only the sweep's command can compose. "
                f"Run that command with hydra.sweep.dir={directory}."
            )
        else:
            new_dimensions[key] = Dimension.from_override(override)
    seeds = new_dimensions.pop("seed").get_grid_keys("seed") if "seed" in new_dimensions else None
    dimensions = space.dimensions | new_dimensions
    stored_fixed_overrides = {
        key: line
        for key, line in space.fixed_overrides.items()
        if key not in dimensions and key not in SEED_KEYS
    }
    return dataclasses.replace(
        space,
        dimensions=dimensions,
        fixed_overrides=stored_fixed_overrides | new_fixed_overrides,
        base_configs={
            name: _override_base_config(base_config, list(new_fixed_overrides.values()))
            for name, base_config in space.base_configs.items()
        },
        seeds=seeds,
    )


def _override_base_config(base_config: BaseConfig, overrides: list[str]) -> BaseConfig:
    if isinstance(base_config, str):
        return base_config
    values: Any = OmegaConf.to_container(apply_overrides({"seeds": None} | base_config, overrides))
    return values
