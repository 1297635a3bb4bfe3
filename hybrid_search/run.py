"""The Hydra entry point: `python -m hybrid_search.run algo=es_ppo env=cartpole`."""

import argparse
import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from hybrid_search._utils.console import configure_process
from hybrid_search.config.compose import CONFIGS_WITH_IMPLIED_GROUPS, compose_config
from hybrid_search.config.hydra_errors import translate_hydra_errors
from hybrid_search.config.overrides import complete_overrides, parse_overrides
from hybrid_search.errors import ConfigError, exit_on_error, exit_with_error
from hybrid_search.storage.locking import retry_until_unlocked
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.sweep.plugins import (
    get_config_file_sources,
    install_defaults,
    install_plugins,
    prepare_workers,
    store_config_file,
)
from hybrid_search.training.command import find_auto_overrides, run_composed_config
from hybrid_search.training.summary_text import format_result

_HELP_FLAGS = frozenset({"-h", "--help", "--hydra-help", "-i", "--info"})
_MULTIRUN_FLAGS = frozenset({"-m", "--multirun"})
_SWEEP_ONLY_KEYS = ("params", "when", "timeout", "max_env_steps", "halving", "tune", "dry_run")


def run_job(config: DictConfig) -> float:
    """Train the run that `config` describes. This is Hydra's task function.

    Returns:
        The final return, which other Hydra sweepers optimize.
    """
    hydra_node = HydraConfig.get()
    run_directory = RunDirectory(hydra_node.runtime.output_dir)
    is_sweep_job = hydra_node.mode == RunMode.MULTIRUN
    train_run = partial(run_composed_config, config, hydra_node, run_directory)
    try:
        if is_sweep_job:
            result_directory = retry_until_unlocked(train_run)
        else:
            _check_no_sweep_settings(hydra_node)
            result_directory = train_run()
    except Exception as error:
        with suppress(OSError):
            run_directory.path.rmdir()  # Hydra created it. This fails unless it is empty.
        if is_sweep_job:
            raise
        # Exit here, or `main` could report an error in the user's code as a config error.
        exit_with_error(error)
    print(format_result(result_directory))
    return (result_directory.read_summary() or {})["final_return"]


def _check_no_sweep_settings(hydra_node: Any) -> None:
    for key in _SWEEP_ONLY_KEYS:
        if hydra_node.sweeper.get(key):
            raise ConfigError(f"hydra.sweeper.{key} has no effect on a single run. Add -m.")


def _resolve_settings_help(*, _root_: DictConfig) -> str:
    """Return the list of settings for `--help`, which Hydra expands as a `string.Template`."""
    from hybrid_search.settings_docs import format_settings_help

    return format_settings_help(_root_).replace("$", "$$")


def _drop_multirun_flags(arguments: list[str]) -> list[str]:
    """Prepare the arguments for `--cfg`, with which Hydra composes a single config."""
    overrides = [line for line in arguments if "=" in line and not line.startswith("-")]
    for override in parse_overrides(overrides):
        if override.is_sweep_override():
            raise ConfigError(
                f"--cfg prints one config, but {override.input_line} lists several values. "
                "Give one, or list a sweep's trials with hydra.sweeper.dry_run=true."
            )
    return [argument for argument in arguments if argument not in _MULTIRUN_FLAGS]


def _find_printed_overrides(arguments: list[str], config_name: str) -> list[str]:
    """Return the automatic overrides with which `--cfg` and `--help` show what a run would get."""
    overrides = [line for line in arguments if "=" in line and not line.startswith("-")]
    sources = get_config_file_sources(config_name)
    try:
        return find_auto_overrides(
            compose_config(overrides, config_name=config_name, extra_sources=sources)
        )
    except ConfigError:
        return []  # Hydra reports it, unless it can print the config nonetheless.


def _rewrite_argv() -> None:
    """Complete the overrides in `sys.argv`, and register the config file that it names."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("-cn", "--config-name")
    parser.add_argument("-cp", "--config-path")
    parser.add_argument("-cd", "--config-dir")
    parser.add_argument("-c", "--cfg")  # Otherwise argparse would read -c as a prefix of -cn.
    flags, other_args = parser.parse_known_args()

    is_sweep = not _MULTIRUN_FLAGS.isdisjoint(other_args) or flags.config_name == "tune"
    only_prints = flags.cfg or not _HELP_FLAGS.isdisjoint(other_args)
    if is_sweep and not only_prints:
        prepare_workers()
    config_directory = flags.config_path or flags.config_dir
    config_name = flags.config_name or ("config" if flags.config_path else None)
    if config_name:
        config_name = store_config_file(
            config_name, Path(config_directory) if config_directory else None
        )
    imply_groups = (config_name or "config") in CONFIGS_WITH_IMPLIED_GROUPS
    arguments = complete_overrides(other_args, imply_groups=imply_groups)
    sys.argv[1:] = _drop_multirun_flags(arguments) if flags.cfg else arguments
    if only_prints and not is_sweep:
        install_defaults()
        sys.argv[1:1] = _find_printed_overrides(other_args, config_name or "config")
    hydra_flags = {
        "--config-name": config_name,
        "--config-dir": config_directory,
        "--cfg": flags.cfg,
    }
    for flag, value in hydra_flags.items():
        if value:
            sys.argv += [flag, value]


def main() -> None:
    """Run the command in `sys.argv`: a single run, or with `-m` or a sweep file, a sweep."""
    configure_process()
    with exit_on_error(), translate_hydra_errors():
        _rewrite_argv()
        install_plugins()
        OmegaConf.register_resolver("settings_help", _resolve_settings_help, replace=True)
        # This makes Hydra raise its errors instead of printing them, so that they can be shortened.
        os.environ["HYDRA_FULL_ERROR"] = "1"
        try:
            hydra.main(config_path="pkg://hybrid_search_conf", config_name="config")(run_job)()
        except OSError as error:
            if not error.filename:
                raise
            raise ConfigError(f"cannot use {error.filename}: {error.strerror}.") from None


if __name__ == "__main__":
    main()
