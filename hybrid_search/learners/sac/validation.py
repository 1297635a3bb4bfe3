"""The checks that SAC suits an env and a budget, and that its buffers fit in memory."""

import math

import numpy as np

from hybrid_search._utils.resources import check_memory
from hybrid_search.errors import ConfigError
from hybrid_search.learners.sac.critic import CRITIC_COUNT, CriticLayout
from hybrid_search.runtime.context import RunContext
from hybrid_search.runtime.step_budget import BudgetTooSmallError
from hybrid_search.settings.base import format_value
from hybrid_search.settings.sac import SacSettings

# Estimates of peak memory, in float32 values.
_CRITIC_COPY_COUNT = 8
_ACTIVATION_COPY_COUNT = 6
_ROLLOUT_COPY_COUNT = 4


def validate_action_space(context: RunContext, settings: SacSettings) -> None:
    """Raise `ConfigError` unless every action is continuous and has two finite bounds."""
    action = context.architecture.action
    if action.continuous_dim == action.size and not action.unbounded_indices:
        return
    raise ConfigError(
        f"algo={settings.name} needs Box actions with finite bounds, and the env's action space is "
        f"{context.executor.descriptor.action_space}. Use algo=ppo."
    )


def validate_step_budget(context: RunContext, settings: SacSettings, warmup_steps: int) -> None:
    """Raise `BudgetTooSmallError` if the run would end before the actor's first update."""
    min_steps = warmup_steps + math.ceil(settings.actor_update_interval / settings.updates_per_step)
    max_env_steps = context.step_budget.max_env_steps
    if max_env_steps < min_steps:
        raise BudgetTooSmallError(
            f"stop.max_env_steps={max_env_steps} is too small for algo={settings.name}: with "
            f"algo.learning_starts={settings.learning_starts}, the actor is first updated after "
            f"{min_steps:,} steps. Raise the budget, or lower algo.learning_starts.",
            min_steps,
            settings.num_envs * settings.horizon,
        )


def reserve_memory(context: RunContext, settings: SacSettings, row_dtype: np.dtype) -> None:
    """Raise `ConfigError` if the critics, a minibatch, a rollout or the buffer would not fit."""
    architecture = context.architecture
    critic_layout = CriticLayout.from_settings(settings, architecture)
    critic_setting = f"algo.critic_hidden={format_value(settings.critic_hidden)}"
    context.memory_budget.reserve(_CRITIC_COPY_COUNT * critic_layout.param_count, critic_setting)

    row_size = row_dtype.itemsize // np.dtype(np.float32).itemsize
    critic_activation_count = sum(layer.output_size for layer in critic_layout.layers)
    activation_count = architecture.activation_count + CRITIC_COUNT * critic_activation_count
    sample_size = _ACTIVATION_COPY_COUNT * (activation_count + row_size)
    sample_size += (settings.atom_count or 0) ** 2
    context.memory_budget.reserve(
        settings.batch_size * sample_size,
        f"algo.batch_size={settings.batch_size} with {critic_setting}",
    )
    context.memory_budget.reserve(
        _ROLLOUT_COPY_COUNT * settings.num_envs * settings.horizon * row_size,
        f"algo.horizon={settings.horizon} with algo.num_envs={settings.num_envs}",
    )

    # The buffer is in the host's memory on any device. Only its written rows take memory, and a
    # step writes at most two.
    row_count = math.ceil(min(settings.buffer_size, 2 * context.step_budget.limit))
    check_memory(row_count * row_dtype.itemsize, f"algo.buffer_size={settings.buffer_size}")
