"""Creates the executors that a sweep's Hydra config asks for."""

import copy
from functools import partial
from pathlib import Path
from typing import NamedTuple

from hydra.core.plugins import Plugins
from omegaconf import DictConfig, OmegaConf

from hybrid_search._utils.resources import get_cpu_count
from hybrid_search.config.hydra_compat import use_stored_job_configs
from hybrid_search.errors import ConfigError
from hybrid_search.sweep.execution.base import JobExecutor
from hybrid_search.sweep.execution.hydra_launcher import (
    HydraJobRunner,
    LauncherJobExecutor,
    run_hydra_job,
)
from hybrid_search.sweep.execution.job import JobRunner
from hybrid_search.sweep.execution.launch_context import LaunchContext
from hybrid_search.sweep.execution.local import LocalJobExecutor

_DEFAULT_SLURM_JOBS = 64
_SLURM_LAUNCHER_TARGET = "hydra_plugins.hydra_submitit_launcher.submitit_launcher.SlurmLauncher"


class SweepExecutors(NamedTuple):
    """The executors of a sweep. Without a launcher, both are the same object.

    Attributes:
        local: The workers on this machine, which run the checks and the calibration.
        training: The executor that trains the runs.
    """

    local: LocalJobExecutor
    training: JobExecutor


def create_executors(
    sweep_directory: Path, max_jobs: int | None, launch_context: LaunchContext
) -> SweepExecutors:
    """Create a sweep's executors. No process is started until one is needed.

    Args:
        sweep_directory: The sweep's directory.
        max_jobs: The number of concurrent jobs. None means the usable cores, or 64 on Slurm.
        launch_context: How the sweep was started.

    Raises:
        ConfigError: If a launcher is combined with an object that only this process has.
    """
    config = copy.deepcopy(launch_context.config)
    OmegaConf.set_readonly(config.hydra, None)
    config.hydra.sweep.dir = str(sweep_directory.absolute())
    hydra_context = use_stored_job_configs(launch_context.hydra_context)
    launcher_target = config.hydra.launcher._target_
    if not max_jobs:
        is_slurm = launcher_target.endswith("SlurmLauncher")
        max_jobs = _DEFAULT_SLURM_JOBS if is_slurm else get_cpu_count()

    environment = launch_context.worker_environment
    if _has_job_hooks(config.hydra):
        # A module may read `hydra.job.env_set` only once, on import, so workers are not reused.
        create_hydra_runner = partial(HydraJobRunner, environment, config, hydra_context)
        local = LocalJobExecutor(max_jobs, create_hydra_runner, reuse_workers=False)
    else:
        local = LocalJobExecutor(max_jobs, partial(JobRunner, environment), reuse_workers=True)
    if launcher_target.endswith("BasicLauncher"):
        return SweepExecutors(local=local, training=local)
    if environment.env_factory or environment.network_class or environment.teachers:
        raise ConfigError(
            "an env factory, a network class or a teacher object cannot be sent to the jobs of "
            f"hydra/launcher={config.hydra.runtime.choices['hydra/launcher']}. Put it into a "
            "module, and name it with env.id, network.target or init_from."
        )
    if environment.pickled_callbacks:
        raise ConfigError(
            "callback objects cannot be sent to the jobs of hydra/launcher="
            f"{config.hydra.runtime.choices['hydra/launcher']}. Put each class into a module, and "
            "name it with callbacks.NAME._target_."
        )
    launcher = Plugins.instance().instantiate_launcher(hydra_context, run_hydra_job, config)
    if launcher_target == _SLURM_LAUNCHER_TARGET:
        from hybrid_search.sweep.execution.slurm import SlurmJobExecutor  # It needs an extra.

        return SweepExecutors(local=local, training=SlurmJobExecutor(max_jobs, launcher))
    return SweepExecutors(local=local, training=LauncherJobExecutor(max_jobs, launcher))


def _has_job_hooks(hydra_node: DictConfig) -> bool:
    """Return whether Hydra has anything to do before or after each job."""
    return bool(
        hydra_node.runtime.choices["hydra/job_logging"] != "none"
        or hydra_node.callbacks
        or hydra_node.job.env_set
        or hydra_node.job.chdir
        or hydra_node.output_subdir
    )
