"""Schedules SAC's updates, samples their inputs from the replay buffer, and runs a backend."""

import math

import numpy as np
from torch import Tensor

from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.learners.optimizers import compute_hyperparams
from hybrid_search.learners.replay.buffer import ReplayBuffer, Transitions
from hybrid_search.learners.sac.critic import (
    CriticLayout,
    sample_critic_params,
    scale_input_weights,
)
from hybrid_search.learners.sac.numba_backend import NumbaMlpBackend
from hybrid_search.learners.sac.torch_backend import TorchBackend
from hybrid_search.learners.sac.types import (
    ACTOR_STATISTIC_NAMES,
    CRITIC_STATISTIC_NAMES,
    STATISTIC_NAMES,
    SacBackend,
    SacState,
    TrainableVector,
    UpdateInputs,
)
from hybrid_search.networks.torch_network import create_zeros
from hybrid_search.rollouts.normalization import normalize_features
from hybrid_search.runtime.context import RunContext
from hybrid_search.settings.optimizer import OptimizerSettings
from hybrid_search.settings.sac import SacSettings

_MAX_SAMPLED_VALUES = 2**18
"""Minibatches are sampled together until they hold about this many observation values."""


class SacOptimizer:
    """Holds SAC's networks, and updates them from a replay buffer.

    Args:
        context: The run's network, threads and random streams.
        settings: SAC's settings.
        optimizer_settings: The optimizer of the actor, the critics and the temperature.
        use_kernel: Whether to run the updates in the compiled kernel where that is possible.
        actor_delay: The critic updates before the first update of the actor.

    Attributes:
        state: The parameters and their moments.
        variables: `target_entropy`, which may be changed between calls.
        update_count: The critic updates so far.
        is_compiled: Whether the updates run in the compiled kernel.
    """

    def __init__(
        self,
        context: RunContext,
        settings: SacSettings,
        optimizer_settings: OptimizerSettings,
        *,
        use_kernel: bool,
        actor_delay: int,
    ) -> None:
        self._context = context
        self._settings = settings
        self._optimizer_settings = optimizer_settings
        self._actor_delay = actor_delay
        architecture = context.architecture
        self._critic_layout = CriticLayout.from_settings(settings, architecture)
        actor_params = context.sample_initial_params()
        critic_seed = context.rng.sample_seeds(1).item()
        critic_params = sample_critic_params(self._critic_layout, actor_params, critic_seed)
        log_temperature = create_zeros(1, 1, device=context.device)
        log_temperature += math.log(settings.initial_temperature)
        self.state = SacState(
            actor=TrainableVector(actor_params, optimizer_settings.name),
            critics=TrainableVector(critic_params, optimizer_settings.name),
            log_temperature=TrainableVector(log_temperature, optimizer_settings.name),
            target_critics=critic_params.clone(),
        )
        action_size = architecture.action.continuous_dim
        self.variables = {"target_entropy": settings.target_entropy_per_action * action_size}
        self.update_count = 0
        self.is_compiled = use_kernel and architecture.is_mlp and actor_params.is_cpu
        self._backend = self._create_backend()

    def _create_backend(self) -> SacBackend:
        context = self._context
        if self.is_compiled:
            return NumbaMlpBackend(
                self.state,
                context.architecture,
                self._critic_layout,
                context.thread_pool,
                optimizer_name=self._optimizer_settings.name,
                tau=self._settings.tau,
                batch_size=self._settings.batch_size,
            )
        return TorchBackend(
            self.state,
            context.network,
            self._critic_layout,
            optimizer_name=self._optimizer_settings.name,
            tau=self._settings.tau,
        )

    def reset_moments(self) -> None:
        """Return the three optimizers to their state before the first step."""
        for vector in (self.state.actor, self.state.critics, self.state.log_temperature):
            vector.optimizer.reset()

    def scale_input_weights(self, weight_factors: Tensor) -> None:
        """Apply the actor's `[P]` factors to the input weights of the critics and their targets."""
        architecture = self._context.architecture
        for params in (self.state.critics.params, self.state.target_critics):
            scale_input_weights(self._critic_layout, architecture, params, weight_factors)

    def run_updates(
        self,
        buffer: ReplayBuffer,
        update_count: int,
        *,
        lr: float,
        gamma: float,
        reward_scale: float,
    ) -> dict[str, float]:
        """Update the critics `update_count` times, and the actor whenever it is due.

        Args:
            buffer: The transitions to sample from.
            update_count: The number of critic updates, which is at least 1.
            lr: The learning rate.
            gamma: The discount factor.
            reward_scale: The divisor of the rewards.

        Returns:
            The temperature, and the mean of each statistic over the updates that have it.
        """
        layout = self._context.architecture.observation
        minibatch_values = self._settings.batch_size * (layout.feature_dim + layout.pixel_count)
        group_size = math.ceil(_MAX_SAMPLED_VALUES / minibatch_values)
        statistic_sums = np.zeros(len(STATISTIC_NAMES))
        actor_update_count = 0
        for start in range(0, update_count, group_size):
            transitions = self._sample_transitions(
                buffer, min(group_size, update_count - start), gamma, reward_scale
            )
            inputs = self._create_update_inputs(transitions, lr)
            statistic_sums += self._backend.run_updates(inputs)
            self.update_count += len(inputs.is_actor_update)
            actor_update_count += len(inputs.action_noise)

        sums = dict(zip(STATISTIC_NAMES, statistic_sums.tolist(), strict=True))
        statistics = {name: sums[name] / update_count for name in CRITIC_STATISTIC_NAMES}
        if actor_update_count:
            statistics |= {name: sums[name] / actor_update_count for name in ACTOR_STATISTIC_NAMES}
        log_temperature = self.state.log_temperature.params.item()
        return statistics | {"temperature": float(np.exp(log_temperature))}

    def _sample_transitions(
        self, buffer: ReplayBuffer, update_count: int, gamma: float, reward_scale: float
    ) -> Transitions:
        """Sample `[updates, batch]` transitions, and normalize their features and rewards."""
        settings = self._settings
        transitions = buffer.sample_transitions(
            (update_count, settings.batch_size), settings.n_step, gamma, self._context.rng.numpy
        )
        policy = self._context.policy_template
        return transitions._replace(
            features=normalize_features(transitions.features, policy),
            actions=np.ascontiguousarray(transitions.actions),
            rewards=transitions.rewards / np.float32(reward_scale),
            next_features=normalize_features(transitions.next_features, policy),
        )

    def _create_update_inputs(self, transitions: Transitions, lr: float) -> UpdateInputs:
        """Draw the updates' noise, and advance the optimizers' step counts past them."""
        update_count, *noise_shape = transitions.actions.shape
        is_actor_update = [
            index >= self._actor_delay and index % self._settings.actor_update_interval == 0
            for index in range(self.update_count, self.update_count + update_count)
        ]
        actor_update_count = sum(is_actor_update)
        rng = self._context.rng.numpy
        return UpdateInputs(
            transitions=transitions,
            next_action_noise=rng.standard_normal((update_count, *noise_shape), np.float32),
            action_noise=rng.standard_normal((actor_update_count, *noise_shape), np.float32),
            is_actor_update=np.array(is_actor_update),
            critic_hyperparams=self._schedule_steps(self.state.critics, update_count, lr),
            actor_hyperparams=self._schedule_steps(self.state.actor, actor_update_count, lr),
            observation_scaling=self._context.policy_template.observation_scaling,
            target_entropy=self.variables["target_entropy"],
        )

    def _schedule_steps(self, vector: TrainableVector, step_count: int, lr: float) -> np.ndarray:
        """Count the next optimizer steps of `vector`, and return their hyperparameters as rows."""
        first_step = vector.optimizer.step_count + 1
        vector.optimizer.step_count += step_count
        # Even without steps, one row is computed, so that the result has the number of columns.
        steps = range(first_step, first_step + max(step_count, 1))
        rows = [compute_hyperparams(self._optimizer_settings, lr, step) for step in steps]
        return np.array(rows, np.float32)[:step_count]

    def state_dict(self) -> StateDict:
        """Return the networks, their moments and the number of updates."""
        state = self.state
        return {
            "actor": state.actor.state_dict(),
            "critics": state.critics.state_dict(),
            "log_temperature": state.log_temperature.state_dict(),
            "target_critics": state.target_critics,
            "update_count": self.update_count,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        self.state.actor.load_state_dict(state["actor"])
        self.state.critics.load_state_dict(state["critics"])
        self.state.log_temperature.load_state_dict(state["log_temperature"])
        load_array(state, "target_critics", self.state.target_critics)
        self.update_count = state["update_count"]
