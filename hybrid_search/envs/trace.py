"""Runs an env on scripted seeds and actions, and compares its responses with a recorded trace."""

import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from hybrid_search.envs.actions import ActionLayout, ActionTransform
from hybrid_search.envs.instance import (
    AnyEnvInstance,
)
from hybrid_search.envs.masks import validate_masks
from hybrid_search.envs.spaces import create_observation_flattener
from hybrid_search.errors import (
    is_infrastructure_error,
)

MAX_TRACE_STEPS = 128
"""The maximum length of a trace, and the length of the cycle of scripted actions."""

CONCURRENT_FIRST_SEED = 1000
"""The first seed of an instance that runs beside the one that is checked."""

# Stored traces depend on these three constants.
_HASH_MULTIPLIER = 2654435761
_HASH_MODULUS = 65521
_CHECKSUM_WEIGHT_START = 7

type Trace = list[list[float]]
"""For each step: a weighted sum of the observation, the reward, and the done flag."""

type EnvSpaces = tuple[gym.Space, gym.Space]
"""The observation space and the action space."""


class ProbeStep(NamedTuple):
    """The result of a reset or a step, with a flat observation."""

    observation: np.ndarray
    reward: float
    done: bool


@cache
def _generate_pseudorandom_values(count: int, start: int = 0) -> np.ndarray:
    """Hash indices to [0, 1). Traces are stored, so they cannot depend on a library's RNG."""
    indices = np.arange(start + 1, start + count + 1)
    return indices**2 * _HASH_MULTIPLIER % _HASH_MODULUS / _HASH_MODULUS


class ScriptedPolicy:
    """A fixed cycle of pseudorandom actions. Under an action mask it picks among the legal ones.

    Attributes:
        has_seen_mask: Whether an env has provided an action mask.
    """

    def __init__(self, spaces: EnvSpaces) -> None:
        """Generate the actions for an env with the given observation and action spaces."""
        observation_space, action_space = spaces
        self._flatten_observation = create_observation_flattener(observation_space)
        self._layout = ActionLayout.from_space(action_space, is_masked=True)
        transform = ActionTransform.from_space(action_space)
        self._category_starts = transform.offset
        uniforms = _generate_pseudorandom_values(MAX_TRACE_STEPS * self._layout.size)
        self._uniforms = uniforms.reshape(MAX_TRACE_STEPS, -1)

        category_sizes = self._layout.category_sizes
        discrete, continuous = np.split(self._uniforms, [len(category_sizes)], axis=1)
        actions = np.concatenate([np.floor(discrete * category_sizes), 2 * continuous - 1], axis=1)
        unclipped_actions = transform.offset + transform.scale * actions
        self._actions = unclipped_actions.clip(transform.low, transform.high)
        self.has_seen_mask = False

    def _select_action(self, action_index: int, mask: np.ndarray | None) -> np.ndarray:
        if mask is None:
            return self._actions[action_index]
        self.has_seen_mask = True
        validate_masks(self._layout, mask)
        action = self._actions[action_index].copy()
        mask_start = 0
        for component, category_count in enumerate(self._layout.category_sizes):
            legal_categories = np.flatnonzero(mask[mask_start : mask_start + category_count])
            choice = int(self._uniforms[action_index, component] * len(legal_categories))
            action[component] = self._category_starts[component] + legal_categories[choice]
            mask_start += category_count
        return action

    def iter_steps(
        self, instance: AnyEnvInstance, first_seed: int = 0, first_action_index: int = 0
    ) -> Iterator[ProbeStep]:
        """Run episodes without end, and yield the result of every reset and step.

        Args:
            instance: The env to run.
            first_seed: The seed of the first episode. Each later episode takes the next integer.
            first_action_index: Where in the cycle of actions to start.
        """
        action_counter = itertools.count(first_action_index)
        for seed in itertools.count(first_seed):
            observation, mask = instance.reset(seed, allow_autoreset=seed > first_seed)
            yield ProbeStep(self._flatten_observation(observation), reward=0.0, done=False)
            done = False
            while not done:
                action = self._select_action(next(action_counter) % MAX_TRACE_STEPS, mask)
                observation, mask, reward, _, episode_info = instance.step(action)
                done = episode_info is not None
                yield ProbeStep(self._flatten_observation(observation), reward, done)


def compute_trace_entry(step: ProbeStep) -> list[float]:
    """Return the entry of a `Trace` for one reset or step."""
    weights = _generate_pseudorandom_values(len(step.observation), _CHECKSUM_WEIGHT_START)
    checksum = float((step.observation * weights).sum())
    entry = [checksum, step.reward, float(step.done)]
    return [value if math.isfinite(value) else 0.0 for value in entry]


def record_trace(instance: AnyEnvInstance, spaces: EnvSpaces, length: int) -> Trace:
    """Return an instance's first `length` responses to the scripted seeds and actions."""
    steps = ScriptedPolicy(spaces).iter_steps(instance)
    return [compute_trace_entry(step) for step in itertools.islice(steps, length)]


def is_deterministic(
    instance: AnyEnvInstance,
    spaces: EnvSpaces,
    trace: Trace,
    concurrent_instance: AnyEnvInstance | None = None,
) -> bool:
    """Return whether an instance reproduces a trace. This ends its current episode.

    Args:
        instance: The env to check.
        spaces: Its observation space and action space.
        trace: The expected responses to the scripted seeds and actions.
        concurrent_instance: An instance that takes a step of other episodes after every step.
    """
    policy = ScriptedPolicy(spaces)
    concurrent_steps = None
    if concurrent_instance:
        concurrent_steps = policy.iter_steps(concurrent_instance, CONCURRENT_FIRST_SEED)
    with suppress_env_errors():
        for expected_entry, step in zip(trace, policy.iter_steps(instance), strict=False):
            if compute_trace_entry(step) != expected_entry:
                return False
            if concurrent_steps:
                next(concurrent_steps)
        return True
    return False


@contextmanager
def suppress_env_errors() -> Iterator[None]:
    """Suppress all but infrastructure errors.

    An env that has worked once, and then raises at an early reset or beside a second instance, is
    nondeterministic rather than broken.
    """
    try:
        yield
    except Exception as error:
        if is_infrastructure_error(error):
            raise
