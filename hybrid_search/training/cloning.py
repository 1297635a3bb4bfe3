"""Initialization of a run by cloning the function that `init_from` names."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from hybrid_search.algorithms.operators import WarmStart
from hybrid_search.errors import DivergenceError
from hybrid_search.learners.cloning.dagger import clone_teacher
from hybrid_search.rollouts.episode_seeds import TRAINING_SEED_RANGE
from hybrid_search.rollouts.function_episodes import seed_global_generators
from hybrid_search.rollouts.function_policy import FunctionPolicy
from hybrid_search.runtime.context import RunContext
from hybrid_search.settings.algo import PerturbSettings
from hybrid_search.settings.run import RunSettings
from hybrid_search.training.teacher import load_teacher

_CLONING_STREAM_ID = 2
"""Cloning has its own generator, so that a resumed run can set up its algorithm without it."""


def create_cloned_start(
    settings: RunSettings, context: RunContext, initial_params: Tensor
) -> tuple[WarmStart, dict[str, Any]]:
    """Clone the teacher into the `[1, P]` `initial_params`, and set the observation statistics.

    Returns:
        The start of the run, and the `init_from` entry of its summary.

    Raises:
        ConfigError: If the teacher cannot be loaded, or returns an invalid action.
        DivergenceError: If an observation, a reward or a weight is not finite.
    """
    reference = settings.init_from
    assert reference is not None
    assert settings.cloning is not None
    action_space = context.executor.descriptor.action_space
    teacher = FunctionPolicy(load_teacher(reference), action_space, f"init_from={reference}")
    rng = np.random.default_rng([settings.seed, _CLONING_STREAM_ID])
    try:
        # A teacher that samples its actions then gives the same clone for the same seed.
        with seed_global_generators(settings.seed % TRAINING_SEED_RANGE[1]):
            clone = clone_teacher(
                context,
                teacher,
                initial_params,
                settings.cloning,
                settings.algo,
                max_env_steps=context.step_budget.allocate_cloning_steps(
                    settings.cloning.max_env_steps
                ),
                bptt_length=settings.network.sequence_length,
                rng=rng,
            )
    except DivergenceError as error:
        raise DivergenceError(f"cloning init_from={reference} failed: {error}.") from None
    context.counters.env_steps = clone.env_steps
    summary_entry = {
        "function": reference,
        "cloning_steps": clone.env_steps,
        "action_error": clone.action_error if math.isfinite(clone.action_error) else None,
        "env_steps": 0,  # The steps of earlier runs. The run's own `env_steps` include cloning.
    }
    return WarmStart(clone.params, default_reward_stats=clone.reward_stats), summary_entry


def scale_es_steps(settings: RunSettings) -> RunSettings:
    """Return the settings with `cloning.es_step_scale` applied, if it concerns this run."""
    algo = settings.algo
    if not settings.has_teacher or algo.takes_gradients() or not isinstance(algo, PerturbSettings):
        return settings
    assert settings.cloning is not None
    scale = settings.cloning.es_step_scale
    updates: dict[str, Any] = {"algo": algo.model_copy(update={"sigma2": scale**2 * algo.sigma2})}
    if optimizer := settings.optimizer:
        updates["optimizer"] = optimizer.model_copy(update={"lr": scale * optimizer.lr})
    return settings.model_copy(update=updates)
