"""The run context, which owns the resources that the operators of one run share."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from hybrid_search._utils.resources import get_cpu_count
from hybrid_search._utils.state import StateDict
from hybrid_search.envs.actions import ActionTransform
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.errors import ConfigError
from hybrid_search.networks.initialization import sample_initial_params
from hybrid_search.networks.layout import Architecture
from hybrid_search.networks.module_inspection import inspect_module
from hybrid_search.networks.module_spec import ModuleInputFormat, ModuleSpec
from hybrid_search.networks.torch_network import TorchNetwork
from hybrid_search.rollouts.executors.dask.connection import ClusterConnection
from hybrid_search.rollouts.executors.factory import create_executor
from hybrid_search.rollouts.noise_seeds import PerturbationSpec
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.types import RolloutSampler
from hybrid_search.runtime.counters import Counters
from hybrid_search.runtime.memory import MemoryBudget
from hybrid_search.runtime.metrics import IterationMetrics
from hybrid_search.runtime.observation_stats import ObservationStats
from hybrid_search.runtime.rng import RandomStreams
from hybrid_search.runtime.step_budget import StepBudget
from hybrid_search.runtime.thread_pool import ThreadPool
from hybrid_search.settings.network import NetworkSettings
from hybrid_search.settings.stop import StopSettings


def create_architecture(
    network_settings: NetworkSettings,
    descriptor: EnvDescriptor,
    *,
    has_critic: bool,
    has_std_layer: bool = False,
    seed: int,
    module: ModuleSpec | None = None,
) -> Architecture:
    """Return the architecture that `network_settings` describes for an env.

    Args:
        network_settings: The `network` group of the settings.
        descriptor: The env, which determines the input and output sizes.
        has_critic: Whether the parameter vector includes action noise and a value function.
        has_std_layer: Whether it includes SAC's state-dependent action noise.
        seed: The seed with which a user-defined module is instantiated.
        module: The user-defined module as a checkpoint or an earlier run stored it. Without it,
            `network_settings.target` is instantiated and inspected.
    """
    if network_settings.target and not module:
        module = inspect_module(
            network_settings.target,
            network_settings.kwargs,
            descriptor.observation_space,
            seed,
            ModuleInputFormat.from_settings(network_settings),
        )
    return Architecture.from_settings(
        network_settings,
        descriptor.observation_layout,
        descriptor.action_layout,
        has_critic=has_critic,
        has_std_layer=has_std_layer,
        module=module,
    )


class _SampledPopulation(NamedTuple):
    """A population, its tensor's version counter when it was sampled, and how to regenerate it."""

    params: Tensor
    version: int
    spec: PerturbationSpec


class RunContext:
    """The resources of one run, which every operator receives. It holds no algorithm's settings.

    Args:
        descriptor: The training env.
        architecture: The network's architecture.
        network_settings: The `network` group of the settings, for initializing parameters.
        seed: The run's seed.
        device: Where the population is stored and trained, `cpu` or `cuda`.
        workers: The number of cores to use. None uses all of them.
        normalize_observations: Whether to keep running statistics of the observations.
        stop: The run's budget. None is unlimited.
        cluster: The Dask cluster that steps the envs, if any.

    Attributes:
        network: The torch implementation of `architecture`.
        executor: Runs episodes and rollouts on the training env.
        step_budget: Keeps the training steps within `stop.max_env_steps`.
        prior_step_count: The calls of the env's `step` that preceded the run's executors: those of
            the probe, and all those before a resume.
        observation_stats: The running statistics that all population members share, or None.
        policy_template: A policy without parameters, which has the live observation scaling.

    Raises:
        ConfigError: If `device` is `cuda` and there is no GPU.
    """

    def __init__(
        self,
        descriptor: EnvDescriptor,
        architecture: Architecture,
        network_settings: NetworkSettings,
        *,
        seed: int,
        device: str,
        workers: int | None,
        normalize_observations: bool,
        stop: StopSettings | None = None,
        cluster: ClusterConnection | None = None,
    ) -> None:
        if device == "cuda" and not torch.cuda.is_available():
            raise ConfigError("device=cuda, but torch sees no GPU here. Use device=cpu.")
        self.device = torch.device(device)
        self.architecture = architecture
        self.network = TorchNetwork(architecture, self.device)
        self.rng = RandomStreams(seed, self.device)
        self.counters = Counters()
        self.stop = stop or StopSettings()
        self.step_budget = StepBudget(
            self.stop,
            self.counters,
            descriptor.first_episode_length,
            descriptor.time_limit,
        )
        self.prior_step_count = 0
        self.metrics = IterationMetrics()
        self.memory_budget = MemoryBudget(self.device)
        self.cluster = cluster
        self.executor = create_executor(
            descriptor, workers, cluster=cluster, module_spec=architecture.module
        )
        self.thread_pool = ThreadPool(workers or get_cpu_count())
        self._network_settings = network_settings
        self._sampled_population: _SampledPopulation | None = None

        self.observation_stats: ObservationStats | None = None
        observation_scaling = None
        if normalize_observations:
            self.observation_stats = ObservationStats(
                descriptor.observation_layout, descriptor.observation_space
            )
            observation_scaling = self.observation_stats.scaling
        self.policy_template = PolicyParams.create(
            architecture,
            np.zeros((0, 0), np.float32),
            ActionTransform.from_space(descriptor.action_space).to_array(),
            observation_scaling,
        )

    def get_policy_params(self, params: Tensor) -> PolicyParams:
        """Return `[members, P]` parameters as the CPU arrays with which the executor acts."""
        if not params.is_cpu:
            params = params[:, : self.architecture.policy_param_count].cpu()
        policy = self.policy_template.with_params(params.contiguous().numpy())
        sampled = self._sampled_population
        if sampled and sampled.params is params and sampled.version == params._version:
            return policy.with_perturbation(sampled.spec)
        return policy

    def record_perturbation(self, population: Tensor, spec: PerturbationSpec) -> None:
        """Record how to regenerate `population`, which is far less to send to a cluster.

        `spec` applies until the tensor is modified or another population is recorded.
        """
        self._sampled_population = _SampledPopulation(population, population._version, spec)

    def sample_initial_params(self) -> Tensor:
        """Return newly initialized parameters, of shape `[1, P]`."""
        seed = self.rng.sample_seeds(1).item()
        params = sample_initial_params(self.architecture, self._network_settings, seed)
        return params.to(self.device)

    def create_rollout_sampler(
        self, member_count: int, env_count: int, horizon: int
    ) -> RolloutSampler:
        """Open `env_count` envs per member, from which rollouts of `horizon` steps are collected.

        The caller includes the sampler's state in its own `state_dict`, and gets the horizon of
        each rollout from `step_budget.allocate_horizon`.
        """
        self.step_budget.declare_rollouts(member_count * env_count, horizon)
        member_indices = np.repeat(np.arange(member_count), env_count)
        seeds = self.rng.sample_seeds(len(member_indices))
        hidden_size = self.architecture.gru_hidden_size
        return self.executor.create_sampler(member_indices, seeds, horizon, hidden_size)

    def begin_iteration(self, progress: float) -> None:
        """Start the next iteration, at the fraction `progress` of the budget."""
        self.counters.iteration += 1
        self.counters.progress = progress
        self.metrics.reset()
        self.step_budget.begin_iteration()
        if self.observation_stats:
            self.observation_stats.commit()

    def state_dict(self) -> StateDict:
        """Return the counters, the generators' states and the observation statistics."""
        state: StateDict = {
            "counters": self.counters.state_dict(),
            "rng": self.rng.state_dict(),
            "step_budget": self.step_budget.state_dict(),
            "truncate_at": self.executor.truncate_at,
        }
        if self.observation_stats:
            state["observation_stats"] = self.observation_stats.state_dict()
        return state

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the state that `state_dict` returned."""
        self.counters.load_state_dict(state["counters"])
        self.rng.load_state_dict(state["rng"])
        self.step_budget.load_state_dict(state.get("step_budget", {}))
        self.executor.truncate_at = state["truncate_at"]
        if self.observation_stats:
            self.observation_stats.load_state_dict(state.get("observation_stats", {}))

    def close(self) -> None:
        """Stop the threads and close the envs."""
        self.thread_pool.close()
        self.executor.close()
