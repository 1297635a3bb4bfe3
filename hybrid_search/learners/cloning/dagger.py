"""DAgger: the clone acts, the teacher labels its observations, and it is fitted to all labels."""

import math
from contextlib import closing
from typing import NamedTuple

import numpy as np
from torch import Tensor

from hybrid_search._utils.resources import check_memory
from hybrid_search._utils.state import StateDict
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.learners.cloning.collector import DemonstrationCollector, Demonstrations
from hybrid_search.learners.cloning.trainer import CloneTrainer
from hybrid_search.learners.collector import update_observation_stats
from hybrid_search.learners.ppo.normalization import compute_return_stats
from hybrid_search.networks.layout import Architecture
from hybrid_search.networks.torch_network import get_layer_weights
from hybrid_search.rollouts.function_policy import FunctionPolicy
from hybrid_search.rollouts.types import RUNNING
from hybrid_search.runtime.context import RunContext
from hybrid_search.settings.algo import AlgoSettings, RefineSettings
from hybrid_search.settings.cloning import CloningSettings

_FIRST_ROUND_STEPS = 512
_DATASET_COPY_COUNT = 2


class Clone(NamedTuple):
    """The result of `clone_teacher`.

    Attributes:
        params: The clone's parameters, of shape `[1, P]`.
        reward_stats: The state of the reward statistics that set the scale of its critic's values,
            or None if the critic is unfitted or predicts raw returns.
        env_steps: The steps that the teacher labelled.
        action_error: The result of `compute_action_error` on the last round's steps before they
            were fitted, or infinity if there was only one round.
    """

    params: Tensor
    reward_stats: StateDict | None
    env_steps: int
    action_error: float


def clone_teacher(
    context: RunContext,
    teacher: FunctionPolicy,
    initial_params: Tensor,
    settings: CloningSettings,
    algo_settings: AlgoSettings,
    *,
    max_env_steps: int,
    bptt_length: int,
    rng: np.random.Generator,
) -> Clone:
    """Fit the run's network to a teacher, in rounds that each double the dataset.

    A round's new steps test the clone before it is fitted to them. Cloning ends after the round in
    which it passes that test, provided that the round includes the end of an episode.

    Args:
        context: The run's context. Its observation statistics become those of the cloning steps,
            and its `prior_step_count` gains their calls of the env's `step`.
        teacher: The policy to imitate.
        initial_params: The `[1, P]` parameters to start from, which are not modified.
        settings: The cloning settings.
        algo_settings: The run's algorithm. If it has PPO, the critic is fitted for its discount.
        max_env_steps: The most steps to take.
        bptt_length: The consecutive steps in a training sequence, or 1 without a GRU.
        rng: The source of all of cloning's randomness.

    Raises:
        ConfigError: If the dataset would not fit in memory, or the teacher's action is invalid.
        DivergenceError: If an observation, a reward or a weight is not finite.
    """
    architecture = context.architecture
    _check_dataset_memory(architecture, max_env_steps)
    params = initial_params.clone()
    params[:, architecture.log_std_bias_slice] = math.log(settings.action_std)
    ppo_settings = None
    if settings.warm_up_critic and isinstance(algo_settings, RefineSettings):
        ppo_settings = algo_settings
    gamma = ppo_settings.gamma if ppo_settings else None
    trainer = CloneTrainer(context, settings, params, gamma=gamma, bptt_length=bptt_length, rng=rng)

    descriptor = context.executor.descriptor
    step_counter = StepCounter()
    with closing(descriptor.create_instance(step_counter)) as env:
        collector = DemonstrationCollector(
            env,
            descriptor,
            teacher,
            capacity=max_env_steps,
            hidden_size=architecture.gru_hidden_size,
            rng=rng,
        )
        env_steps = 0
        action_error = math.inf
        is_accurate = False
        while env_steps < max_env_steps and not is_accurate:
            step_count = min(env_steps or _FIRST_ROUND_STEPS, max_env_steps - env_steps)
            demonstrations = collector.collect_steps(
                step_count,
                context.get_policy_params(params),
                is_teacher_acting=not (env_steps and settings.dagger),
            )
            if env_steps:
                action_error = trainer.compute_action_error(demonstrations, env_steps)
                has_episode_end = (demonstrations.done_flags[env_steps:] != RUNNING).any()
                is_accurate = action_error < settings.tolerance and has_episode_end
            env_steps += step_count
            _update_observation_scaling(context, demonstrations, step_count)
            trainer.fit_network(demonstrations)
    context.prior_step_count += step_counter.count

    if not (ppo_settings and ppo_settings.normalize_rewards):
        return Clone(params, None, env_steps, action_error)
    reward_stats = compute_return_stats(
        demonstrations.rewards[None], demonstrations.done_flags[None], ppo_settings.gamma
    )
    _, inv_std = reward_stats.scaling
    for tensor in get_layer_weights(architecture, params)[architecture.layout.critic[-1]]:
        tensor.mul_(inv_std.item())
    return Clone(params, reward_stats.state_dict(), env_steps, action_error)


def _check_dataset_memory(architecture: Architecture, step_count: int) -> None:
    """Raise `ConfigError` if the dataset cannot fit. It is freed before the algorithm starts."""
    layout = architecture.observation
    step_bytes = np.dtype(np.float32).itemsize * (layout.feature_dim + architecture.gru_hidden_size)
    step_bytes += np.dtype(layout.pixel_dtype).itemsize * layout.pixel_count
    required_bytes = _DATASET_COPY_COUNT * step_count * step_bytes
    check_memory(required_bytes, f"cloning.max_env_steps={step_count}")


def _update_observation_scaling(
    context: RunContext, demonstrations: Demonstrations, new_step_count: int
) -> None:
    """Add the newest steps to the observation statistics, and commit them even if frozen."""
    stats = context.observation_stats
    if not stats:
        return
    # `update_observation_stats` skips a rollout's last row, so the last step is repeated.
    rows = [*range(-new_step_count, 0), -1]
    new_inputs = demonstrations.inputs.map_arrays(lambda array: array[None, rows])
    update_observation_stats(stats, context.architecture.observation, new_inputs)
    was_frozen = stats.is_frozen
    stats.is_frozen = False
    stats.commit()
    stats.is_frozen = was_frozen
