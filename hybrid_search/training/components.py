"""Construction of a run's stateful components from its settings."""

import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybrid_search._utils.state import StateDict
from hybrid_search.algorithms.base import Algorithm
from hybrid_search.algorithms.operators import OperatorConfig, Operators, WarmStart
from hybrid_search.algorithms.registry import find_algorithm
from hybrid_search.config.unused_settings import get_disabled_schedules
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.info import InfoAggregator
from hybrid_search.networks.module_spec import ModuleSpec
from hybrid_search.rollouts.executors.dask.connection import ClusterConnection
from hybrid_search.runtime.context import RunContext, create_architecture
from hybrid_search.settings.network import NetworkSettings
from hybrid_search.settings.run import RunSettings
from hybrid_search.storage.policy import Policy
from hybrid_search.storage.policy_env import PolicyEnv, select_env_config
from hybrid_search.training.cloning import create_cloned_start, scale_es_steps
from hybrid_search.training.evaluation import BestPolicy, Evaluator
from hybrid_search.training.provenance import Provenance
from hybrid_search.training.run_envs import RunEnvs
from hybrid_search.training.warm_start import SourceRun


@dataclass(kw_only=True)
class RunComponents:
    """The objects whose state a checkpoint holds.

    Attributes:
        envs: The training and evaluation envs.
        network_settings: The settings that a saved policy needs.
        policy_env: The description of the env that a saved policy records.
        context: The network, executor, counters and random generators.
        operators: The learners and strategies that the algorithm has created.
        algorithm: The algorithm.
        evaluator: The evaluator, which also holds the best policy.
        provenance: The package versions and whether the run is deterministic.
        params: The current parameters, of shape `[1, P]`.
        start_params: The parameters that came from `init_from`, or None.
        init_from: The `init_from` entry of the summary, or None.
        untrained_params: The parameters that cloning started from, or None without a teacher.
        cloning_seconds: The time that `create_components` spent on cloning.
        info_aggregator: Turns the episodes' `info` values into metrics.
    """

    envs: RunEnvs
    network_settings: NetworkSettings
    policy_env: PolicyEnv
    context: RunContext
    operators: Operators
    algorithm: Algorithm
    evaluator: Evaluator
    provenance: Provenance
    params: Tensor
    start_params: Tensor | None
    init_from: dict[str, Any] | None
    untrained_params: Tensor | None
    cloning_seconds: float
    info_aggregator: InfoAggregator = field(default_factory=InfoAggregator)

    @property
    def observation_scaling(self) -> np.ndarray | None:
        """The live `[2, size]` observation scaling, or None if observations are not normalized."""
        observation_stats = self.context.observation_stats
        return observation_stats.scaling if observation_stats else None

    @property
    def is_clone_unevaluated(self) -> bool:
        """Whether the run has cloned a teacher, and has not yet logged that as iteration 0."""
        return self.untrained_params is not None and not self.evaluator.eval_steps

    def evaluate_untrained_policy(self) -> float | None:
        """Return the mean return at step 0, or None if the run has already measured it."""
        if self.context.counters.iteration or self.evaluator.eval_steps:
            return None
        params = self.params if self.untrained_params is None else self.untrained_params
        return self.evaluator.evaluate(params)

    def create_policy(self, params: np.ndarray, scaling: np.ndarray | None) -> Policy:
        """Create a standalone policy from `[1, P]` parameters and an observation scaling."""
        env = self.envs.train
        architecture = self.context.architecture
        log_std = params[:, architecture.log_std_slice].copy()
        return Policy(
            observation_space=env.observation_space,
            action_space=env.action_space,
            network=self.network_settings,
            uses_masks=env.action_layout.is_masked,
            module=architecture.module,
            parameters=params,
            scaling=scaling,
            observation_offset=env.observation_offset,
            log_std=log_std if log_std.size else None,
            env=self.policy_env,
        )

    def create_last_policy(self) -> Policy:
        """Create a standalone policy from the current parameters."""
        return self.create_policy(self.params.cpu().numpy(), self.observation_scaling)

    def create_best_policy(self, best: BestPolicy) -> Policy:
        """Create a standalone policy from the evaluator's record of the best one."""
        return self.create_policy(best.params, best.scaling)

    def close(self) -> None:
        """Close the training and evaluation envs. Calling this again has no effect."""
        with closing(self.evaluator):
            self.context.close()


def create_components(
    settings: RunSettings,
    envs: RunEnvs,
    checkpoint: StateDict | None,
    cluster: ClusterConnection | None,
    stored_settings: Mapping[str, Any],
) -> RunComponents:
    """Create the components of a run in their initial state.

    Args:
        settings: The run's settings, with secrets resolved.
        envs: The run's envs.
        checkpoint: The checkpoint of a run that is being resumed. Only what was fixed at the start
            of the run is read from it; `restore_checkpoint` loads the training state.
        cluster: The cluster that runs the envs, if any.
        stored_settings: The values of `settings` with secrets unresolved, for policy files.
    """
    source_run = None
    module = None
    if checkpoint:
        envs = envs.with_offset(checkpoint["observation_offset"])
        module = _load_module_spec(checkpoint["module"], envs.train, settings.network)
    elif settings.init_from and not settings.has_teacher:
        source_run = SourceRun(settings, envs.train)
        envs = envs.with_offset(source_run.policy.observation_offset)
        module = source_run.policy.architecture.module

    with ExitStack() as cleanup_on_error:
        context = create_context(settings, envs.train, module, cluster)
        cleanup_on_error.callback(context.close)
        warm_start = None
        init_from = checkpoint["init_from"] if checkpoint else None
        initial_params = None
        cloning_seconds = 0.0
        if source_run:
            warm_start, init_from = source_run.load_into(context)
        elif settings.init_from:
            # A resumed run draws them too, so that its operators get the same seeds as before.
            initial_params = context.sample_initial_params()
            if checkpoint:  # Neither the source run nor the teacher is needed any more.
                start_params = torch.from_numpy(checkpoint["start_params"])
                warm_start = WarmStart(start_params.to(context.device))
            else:
                start_time = time.perf_counter()
                warm_start, init_from = create_cloned_start(settings, context, initial_params)
                cloning_seconds = time.perf_counter() - start_time
        evaluator = Evaluator(
            context, envs.eval, settings.eval, seed=settings.seed, worker_count=settings.workers
        )
        cleanup_on_error.callback(evaluator.close)
        operators = create_operators(settings, context, warm_start)
        params = operators.starting_parameters()
        components = RunComponents(
            envs=envs,
            network_settings=settings.network,
            policy_env=PolicyEnv(select_env_config(stored_settings)),
            context=context,
            operators=operators,
            algorithm=operators.create_algorithm(find_algorithm(settings.algo.name)),
            evaluator=evaluator,
            provenance=Provenance(envs),
            params=params,
            start_params=warm_start.params if warm_start else None,
            init_from=init_from,
            untrained_params=initial_params if settings.has_teacher else None,
            cloning_seconds=cloning_seconds,
        )
        cleanup_on_error.pop_all()
    return components


def create_context(
    settings: RunSettings,
    env: EnvDescriptor,
    module: ModuleSpec | None = None,
    cluster: ClusterConnection | None = None,
) -> RunContext:
    """Create the context of a run, which the caller must close.

    Args:
        settings: The run's settings.
        env: The training env.
        module: The user's network module as a checkpoint or a source run stored it. If None, and
            `network.target` is set, the module is inspected anew.
        cluster: The cluster that runs the envs, if any.
    """
    architecture = create_architecture(
        settings.network,
        env,
        has_critic=settings.algo.needs_critic,
        has_std_layer=settings.algo.needs_std_layer,
        seed=settings.seed,
        module=module,
    )
    context = RunContext(
        env,
        architecture,
        settings.network,
        seed=settings.seed,
        device=settings.device,
        workers=settings.workers,
        normalize_observations=settings.algo.normalize_observations,
        cluster=cluster,
        stop=settings.stop,
    )
    if settings.has_teacher:
        context.step_budget.declare_cloning()
    if settings.init_from and context.observation_stats:
        # Committing new statistics would change how the inherited policy acts. Only
        # `adapt_inherited_scaling` changes the scaling, and it changes the weights to match.
        context.observation_stats.is_frozen = True
    return context


def create_operators(
    settings: RunSettings, context: RunContext, warm_start: WarmStart | None = None
) -> Operators:
    """Create the operators that the run's algorithm builds on."""
    settings = scale_es_steps(settings)
    config = OperatorConfig(
        algo=settings.algo,
        optimizer=settings.optimizer,
        es_optimizer=settings.es_optimizer,
        stop=settings.stop,
        use_kernel=settings.compile,
        bptt_length=settings.network.sequence_length,
        disabled_schedules=get_disabled_schedules(settings),
    )
    return Operators(context, config, warm_start)


def check_algorithm_setup(
    settings: RunSettings, env: EnvDescriptor, module: ModuleSpec | None = None
) -> None:
    """Set up the algorithm without kernels or workers, to raise any error that its setup would."""
    cheap_settings = settings.model_copy(update={"compile": False, "workers": 1})
    with closing(create_context(cheap_settings, env, module)) as context:
        operators = create_operators(cheap_settings, context)
        operators.create_algorithm(find_algorithm(settings.algo.name))


def _load_module_spec(
    state: StateDict | None, env: EnvDescriptor, network_settings: NetworkSettings
) -> ModuleSpec | None:
    """Return the user's network module as a checkpoint stored it, or None if there is none."""
    if not state:
        return None
    return ModuleSpec.from_stored(
        state["arrays"], state["values"], env.observation_space, network_settings.kwargs
    )
