"""Training and sweeping from a script or a notebook."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from hybrid_search._utils.imports import add_cwd_to_sys_path
from hybrid_search._utils.worker_main import check_not_imported_by_worker
from hybrid_search.analysis.notebook import render_run_html, render_sweep_html
from hybrid_search.config.compose import compose_config, get_task_overrides
from hybrid_search.config.hydra_compat import enter_multirun, translate_hydra_errors
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.errors import ConfigError
from hybrid_search.networks.module_spec import register_module_class
from hybrid_search.rollouts.executors.dask.connection import use_client
from hybrid_search.settings.base import quote_string
from hybrid_search.settings.env import FACTORY_PREFIX
from hybrid_search.storage.metrics_log import MetricsRow
from hybrid_search.storage.policy import Policy, load_policy, read_policy
from hybrid_search.storage.policy_location import locate_policy
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.callbacks.base import Callback
from hybrid_search.training.callbacks.instances import (
    format_instance_overrides,
    name_instances,
    use_instances,
)
from hybrid_search.training.command import run_composed_config
from hybrid_search.training.options import RunOptions
from hybrid_search.training.summary_text import describe_policy
from hybrid_search.training.teacher import InitFrom, register_init_from

# An env factory replaces what these overrides would configure.
_PREFIXES_UNUSED_BY_FACTORIES = (
    "env=",
    "env.id",
    "env.backend",
    "env.kwargs",
    "env.train_kwargs",
    "env.eval_kwargs",
)


class Result(NamedTuple):
    """The result of `train`. A notebook displays it as a table and a learning curve.

    Attributes:
        summary: The content of `summary.json`. Its `final_return` is the mean return of the last
            policy on fresh episodes, and is the figure with which to compare runs. Its
            `best_return` is that of `policy` on the same episodes.
        metrics: The rows of `metrics.jsonl`, one dict for each iteration. `pandas.DataFrame`
            accepts the list.
        policy: The run's best policy. `load_policy(result.folder, best=False)` loads the last.
        folder: The run directory.
    """

    summary: dict[str, Any]
    metrics: list[MetricsRow]
    policy: Policy
    folder: Path

    def __repr__(self) -> str:
        """Return the returns and the directory, without the metrics."""
        return (
            f"Result(final_return={self.summary['final_return']:g}, "
            f"best_return={self.summary['best_return']:g}, folder='{self.folder}')"
        )

    def _repr_html_(self) -> str:
        return render_run_html(self.summary, self.folder)


class SweepResult(NamedTuple):
    """The result of `multirun` and `tune`. A notebook displays its best trials.

    A trial is one set of settings, which is trained on one or more seeds.

    Attributes:
        rows: The rows of `results.csv`, one dict for each trial, with the winner first.
        verdict: A sentence that says whether a trial beat the defaults, or None if the sweep does
            not compare them.
        run: The directory of the winner's best finished run, or None if it has none.
        folder: The sweep directory. Its `best.yaml` holds the winner's settings.
    """

    rows: list[dict[str, Any]]
    verdict: str | None
    run: Path | None
    folder: Path

    @property
    def policy(self) -> Policy:
        """The policy of `run`, which is loaded on each access.

        It is the run's best policy. With constraints or two objectives it is the last, which the
        sweep has measured.

        Raises:
            HybridSearchError: If no run has finished.
        """
        if self.run is None:
            raise ConfigError(f"no run in {self.folder} has finished, so there is no policy.")
        return load_policy(self.run)

    @property
    def warning(self) -> str | None:
        """How the winner or `run` violates `hydra.sweeper.constraints`, or None if neither does."""
        return self.rows[0].get("warning") if self.rows else None

    @property
    def is_feasible(self) -> bool:
        """Whether there is a `run`, and both it and the winner satisfy all constraints.

        The run's policy must also have passed its callbacks' `is_policy_feasible`.
        """
        if self.run is None or self.warning:
            return False
        return (RunDirectory(self.run).read_summary() or {}).get("is_best_feasible", True)

    @property
    def pareto_front(self) -> list[dict[str, Any]]:
        """With two objectives, the `rows` of the feasible trials that no other one dominates."""
        return [row for row in self.rows if row.get("is_pareto_optimal")]

    def __repr__(self) -> str:
        """Return the number of trials and the directory, without the rows."""
        feasibility = ", is_feasible=False" if self.warning else ""
        return f"SweepResult({len(self.rows)} trials, folder='{self.folder}'{feasibility})"

    def _repr_html_(self) -> str:
        return render_sweep_html(self.rows, self.verdict, self.run, self.folder)


def train(
    algo: str | None = None,
    env: str | EnvFactory | None = None,
    overrides: Sequence[str] = (),
    run_dir: str | os.PathLike[str] | None = None,
    quiet: bool = False,  # noqa: FBT001, FBT002
    network: str | type | None = None,
    cluster: Any = None,
    *,
    init_from: InitFrom | None = None,
    callbacks: Sequence[Callback] = (),
) -> Result:
    """Train one policy, as `hybrid-search train algo=ALGO env=ENV OVERRIDES` does.

    Args:
        algo: The algorithm: `ppo`, `es`, `es_ppo`, `max_ppo`, `alt_ppo`, `adaptive_ppo`, `pbt`,
            `sac`, `erl`, or the name of your own. None uses the preset's default.
        env: A Gymnasium id such as `HalfCheetah-v5`, `module:Id` to import a module first, or a
            choice of the `env` group such as `lunar_lander`. It can also be a function that returns
            a new Gymnasium env or vector env. None uses `cartpole`.
        overrides: More settings in the syntax of the command line, such as `["seed=1"]`.
        run_dir: The run directory. An unfinished run there is resumed, and a finished one is
            returned without training. None creates a new directory in `outputs/`.
        quiet: Whether to suppress progress output.
        network: A choice of the `network` group such as `gru`, or a `torch.nn.Module` class that
            encodes observations. None chooses a CNN for images and otherwise an MLP.
        cluster: A Dask `Client`, or the address of a Dask scheduler, whose workers step the env.
        init_from: A run directory whose policy the run starts from, or a function to clone:
            `module:function`, or a callable that takes an observation and returns an action.
        callbacks: `Callback` objects, whose hooks are called in this order. They are part of the
            run's identity, so a resume needs the same ones.

    Returns:
        The summary, metrics, best policy and directory of the finished run.

    Raises:
        HybridSearchError: If a setting is invalid, `run_dir` holds another experiment, or training
            fails. An exception from your own code is raised unchanged.

    Example:
        >>> result = hybrid_search.train("ppo", "Pendulum-v1", ["stop.max_env_steps=1e5"])
        >>> observation, info = result.policy.create_env().reset()
        >>> action = result.policy(observation)
    """
    check_not_imported_by_worker()
    callback_instances = name_instances(callbacks)
    all_overrides = [
        *register_init_from(init_from),
        *format_instance_overrides(callback_instances),
        *_build_overrides(algo, env, overrides, network),
    ]
    options = RunOptions(env_factory=_get_env_factory(env), quiet=quiet)
    with use_instances(callback_instances), ExitStack() as stack:
        is_client = not isinstance(cluster, str | None)
        address = stack.enter_context(use_client(cluster)) if is_client else cluster
        if address:
            all_overrides.append(f"cluster={quote_string(address)}")
        config = compose_config(all_overrides)
        with translate_hydra_errors():
            run_directory = RunDirectory(Path(run_dir or config.hydra.run.dir).absolute())
        result_directory = run_composed_config(config, config.hydra, run_directory, options)

    summary = result_directory.read_summary()
    assert summary is not None
    location = locate_policy(result_directory.path)
    if not quiet:
        print(f"policy: {describe_policy(location)}", file=sys.stderr)
    return Result(
        summary=summary,
        metrics=result_directory.read_metrics(),
        policy=read_policy(location) if quiet else load_policy(location.path),
        folder=result_directory.path,
    )


def multirun(
    algo: str | None = None,
    env: str | EnvFactory | None = None,
    overrides: Sequence[str] = (),
    sweep_dir: str | os.PathLike[str] | None = None,
    quiet: bool = False,  # noqa: FBT001, FBT002
    network: str | type | None = None,
    config: str | os.PathLike[str] = "config",
    *,
    init_from: InitFrom | None = None,
    callbacks: Sequence[Callback] = (),
) -> SweepResult:
    """Run a sweep, as `hybrid-search sweep algo=ALGO env=ENV OVERRIDES` does.

    A sweep trains every combination of the listed values, in parallel, and ranks the results.

    Args:
        algo: One or more algorithms, separated by commas.
        env: One or more envs as for `train`, separated by commas, or a function that returns one.
        overrides: More settings, each of which may list several values. `seeds=5` trains every
            combination on five seeds.
        sweep_dir: The sweep directory. A sweep that is already there continues. None derives a
            directory in `multirun/` from the arguments, so the same call continues the same sweep.
        quiet: Whether to suppress progress output.
        network: One or more choices of the `network` group, or a `torch.nn.Module` class.
        config: The name or the path of a sweep file, as `-cn` takes it.
        init_from: What every run starts from, as for `train`.
        callbacks: `Callback` objects. Each run gets its own copy of them, in a worker process.

    Returns:
        The ranked trials. Failed trials are rows like any other.

    Raises:
        HybridSearchError: If the arguments are invalid, or trials failed and there is no winner.

    Example:
        >>> result = hybrid_search.multirun("ppo", "Pendulum-v1", ["algo.clip=0.1,0.2", "seeds=3"])
        >>> winner = result.rows[0]
    """
    start_time = time.time()
    check_not_imported_by_worker()
    callback_instances = name_instances(callbacks)
    all_overrides = [
        *register_init_from(init_from),
        *format_instance_overrides(callback_instances),
        *_build_overrides(algo, env, overrides, network),
    ]
    if sweep_dir:
        all_overrides.append(f"hydra.sweep.dir={quote_string(os.fspath(sweep_dir))}")

    from hybrid_search.sweep import plugins

    # The workers' fork server starts first, so that it imports torch during the imports below.
    plugins.prepare_workers()
    from hybrid_search.sweep.commands import start_sweep
    from hybrid_search.sweep.execution.launch_context import LaunchContext
    from hybrid_search.sweep.execution.worker_environment import WorkerEnvironment
    from hybrid_search.sweep.runner import check_sweep_succeeded

    plugins.install_defaults()
    add_cwd_to_sys_path()
    config_name = "config"
    if config != "config":
        with translate_hydra_errors():
            config_name = plugins.store_config_file(os.fspath(config), None)
    sweep_config = compose_config(
        all_overrides,
        is_multirun=True,
        config_name=config_name,
        extra_sources=plugins.get_config_file_sources(config_name),
    )
    sweep_overrides = get_task_overrides(sweep_config.hydra)
    network_class = None if isinstance(network, str) else network
    worker_environment = WorkerEnvironment.from_current_process(
        _get_env_factory(env), network_class, str(sweep_config), callback_instances
    )
    with use_instances(callback_instances), enter_multirun(sweep_config) as hydra_context:
        launch_context = LaunchContext(
            config=sweep_config,
            hydra_context=hydra_context,
            start_time=start_time,
            worker_environment=worker_environment,
            quiet=quiet,
        )
        summary = start_sweep(launch_context, sweep_overrides)
    if not summary.best_trial:
        check_sweep_succeeded(summary)
    return SweepResult(
        rows=summary.to_rows(),
        verdict=summary.verdict,
        run=summary.find_best_run(),
        folder=summary.plan.directory,
    )


def tune(
    algo: str | None = None,
    env: str | EnvFactory | None = None,
    overrides: Sequence[str] = (),
    sweep_dir: str | os.PathLike[str] | None = None,
    quiet: bool = False,  # noqa: FBT001, FBT002
    network: str | type | None = None,
    timeout: float | None = None,
    *,
    init_from: InitFrom | None = None,
    callbacks: Sequence[Callback] = (),
) -> SweepResult:
    """Search for good hyperparameters, as `hybrid-search tune algo=ALGO env=ENV OVERRIDES` does.

    The search starts from the defaults and stops poor trials early. It then compares its best
    trials with the defaults on seeds that it has not used.

    Args:
        algo: The algorithm to tune. If None, the search includes the choice of algorithm.
        env: An env as for `train`.
        overrides: More settings. A setting with a single value is not searched.
            `hydra.sweeper.max_env_steps` limits the env steps of the whole search.
        sweep_dir: The sweep directory, as for `multirun`.
        quiet: Whether to suppress progress output.
        network: A choice of the `network` group, or a `torch.nn.Module` class.
        timeout: The time limit of the whole search, in seconds.
        init_from: What every run starts from, as for `train`.
        callbacks: `Callback` objects. Each run gets its own copy of them, in a worker process.

    Returns:
        The ranked trials, the winner's policy, and whether the winner beat the defaults.

    Raises:
        HybridSearchError: If the arguments are invalid, or trials failed and there is no winner.

    Example:
        >>> result = hybrid_search.tune("ppo", "Pendulum-v1", timeout=600)
        >>> print(result.verdict)
        >>> policy = result.policy
    """
    _check_overrides_type(overrides)
    if timeout is not None:
        overrides = [*overrides, f"hydra.sweeper.timeout={timeout}"]
    return multirun(
        algo,
        env,
        overrides,
        sweep_dir,
        quiet=quiet,
        network=network,
        config="tune",
        init_from=init_from,
        callbacks=callbacks,
    )


def _check_overrides_type(overrides: Sequence[str]) -> None:
    if isinstance(overrides, str):
        raise ConfigError(f"overrides must be a list of strings, such as [{overrides!r}].")


def _get_env_factory(env: str | EnvFactory | None) -> EnvFactory | None:
    """Return `env` if it is a factory, and None if it is a name."""
    if env is None or isinstance(env, str):
        return None
    if not callable(env):
        raise ConfigError(f"env={env} is an instance. Pass a function that builds one instead.")
    return env


def _build_overrides(
    algo: str | None,
    env: str | EnvFactory | None,
    overrides: Sequence[str],
    network: str | type | None,
) -> list[str]:
    """Return the command line that is equivalent to the arguments of `train` or `multirun`."""
    _check_overrides_type(overrides)
    choices = [f"algo={algo}"] if algo else []
    env_factory = _get_env_factory(env)
    if env_factory is not None:
        for override in overrides:
            if override.lstrip("+").startswith(_PREFIXES_UNUSED_BY_FACTORIES):
                raise ConfigError(f"{override} would have no effect on an env factory. Remove it.")
        factory_name = getattr(env_factory, "__name__", "env")
        choices.append(f"env.id='{FACTORY_PREFIX}{factory_name}'")
    elif env is not None:
        choices.append(f"env={env}")
    if isinstance(network, str):
        choices.append(f"network={network}")
    elif network is not None:
        choices += ["network=module", f"network.target='{register_module_class(network)}'"]
    return [*choices, *overrides]
