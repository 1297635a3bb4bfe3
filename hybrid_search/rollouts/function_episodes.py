"""Runs a user's function on the episodes that an executor would run a trained policy on."""

import copy
import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple

import numpy as np

from hybrid_search.envs.actions import ActionTransform
from hybrid_search.envs.arrays import get_row
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.info import EpisodeInfo
from hybrid_search.envs.instance import AnyEnvInstance
from hybrid_search.envs.probe import MAX_EPISODE_STEPS
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.envs.vector import VectorEnvAdapter, copy_observation
from hybrid_search.errors import ConfigError
from hybrid_search.rollouts.function_policy import FunctionPolicy, PolicyFunction
from hybrid_search.rollouts.runners.vector import get_episode_batch_size
from hybrid_search.rollouts.sharding import split_into_batches
from hybrid_search.rollouts.validation import check_finite

# Env seeds are below this offset, so a function never draws the same numbers as its env.
_GLOBAL_SEED_OFFSET = 2**31


class Episode(NamedTuple):
    """The result of one episode.

    Attributes:
        episode_return: The undiscounted return.
        length: The number of steps.
        info: The reductions of the numeric `info` values.
        action_checksum: A checksum of all actions, or 0 if it was not computed.
    """

    episode_return: float
    length: int
    info: EpisodeInfo
    action_checksum: int = 0


@contextmanager
def seed_global_generators(env_seed: int) -> Iterator[None]:
    """Seed the global generators of Python, NumPy and torch in the block, and restore them."""
    seed = env_seed + _GLOBAL_SEED_OFFSET
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        random.seed(seed)
        stack.callback(np.random.set_state, np.random.get_state())
        np.random.seed(seed)
        torch = sys.modules.get("torch")
        if torch:
            stack.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(seed)
        yield


def iter_function_episodes(
    function: PolicyFunction,
    name: str,
    descriptor: EnvDescriptor,
    seeds: np.ndarray,
    truncate_at: int | None,
) -> Iterator[Episode]:
    """Run one episode for each seed, in order, on a new instance of the env.

    Args:
        function: The result of `load_policy_function`.
        name: The function's name in error messages.
        descriptor: The env.
        seeds: The env seed of each episode, `[episodes]`.
        truncate_at: The length at which episodes are truncated, or None.

    Raises:
        HybridSearchError: If an action is invalid, a reward is not finite, or an episode does not
            end. An exception from the function or the env propagates.
    """
    iter_episodes = _iter_vector_episodes if descriptor.backend == "vector" else _iter_episodes
    for episode in iter_episodes(function, name, descriptor, seeds, truncate_at):
        check_finite(np.array(episode.episode_return), "a reward")
        if episode.length == MAX_EPISODE_STEPS and descriptor.time_limit is None:
            raise ConfigError(
                f"{name} did not end an episode of {descriptor.id} in {MAX_EPISODE_STEPS:,} steps. "
                "Set env.max_episode_steps."
            )
        yield episode


def _iter_episodes(
    function: PolicyFunction,
    name: str,
    descriptor: EnvDescriptor,
    seeds: np.ndarray,
    truncate_at: int | None,
) -> Iterator[Episode]:
    policy = FunctionPolicy(function, descriptor.action_space, name)
    with closing(descriptor.create_instance(StepCounter())) as instance:
        for index, seed in enumerate(seeds.tolist()):
            if index and not descriptor.reuse_instances:
                instance.recreate_env()
            with seed_global_generators(seed):
                episode = _run_episode(policy, instance, seed, truncate_at)
            yield episode


def _run_episode(
    policy: FunctionPolicy, instance: AnyEnvInstance, seed: int, truncate_at: int | None
) -> Episode:
    observation, mask = instance.reset(seed)
    policy.reset()
    episode_return = 0.0
    length = 0
    action_checksum = 0
    episode_info = None
    while episode_info is None and length != truncate_at:
        action = policy.compute_flat_action(observation, mask)
        action_checksum = zlib.crc32(action.data, action_checksum)
        observation, mask, reward, _, episode_info = instance.step(action)
        episode_return += reward
        length += 1
    return Episode(episode_return, length, episode_info or {}, action_checksum)


def _iter_vector_episodes(
    function: PolicyFunction,
    name: str,
    descriptor: EnvDescriptor,
    seeds: np.ndarray,
    truncate_at: int | None,
) -> Iterator[Episode]:
    """Use the batches of `VectorEnvRunner`, since a sub-env's episode may depend on its row."""
    shared_policy = FunctionPolicy(function, descriptor.action_space, name)

    def create_policy() -> FunctionPolicy:
        if not shared_policy.is_stateful:
            return shared_policy
        function_copy = copy.deepcopy(function)
        if function_copy is function:
            raise ConfigError(
                f"{name} has a `reset` method, so each sub-env of the vector env {descriptor.id} "
                "needs a copy of it, and a function cannot be copied. Define it as a class."
            )
        return FunctionPolicy(function_copy, descriptor.action_space, name)

    adapters_by_size: dict[int, VectorEnvAdapter] = {}
    with ExitStack() as stack:
        for batch in split_into_batches(len(seeds), get_episode_batch_size(descriptor)):
            batch_seeds = seeds[batch]
            size = len(batch_seeds)
            if size not in adapters_by_size:
                adapters_by_size[size] = descriptor.factory(num_envs=size).adapter
                stack.callback(adapters_by_size[size].close)
            policies = [create_policy() for _ in range(size)]
            with seed_global_generators(int(batch_seeds[0])):
                episodes = _run_batch(policies, adapters_by_size[size], batch_seeds, truncate_at)
            yield from episodes


def _run_batch(
    policies: list[FunctionPolicy],
    adapter: VectorEnvAdapter,
    seeds: np.ndarray,
    truncate_at: int | None,
) -> list[Episode]:
    """Run one episode in each sub-env."""
    observations, masks = adapter.reset(seeds)
    for policy in policies:
        policy.reset()
    action_size = len(ActionTransform.from_space(adapter.env.single_action_space).low)
    actions = np.zeros((len(seeds), action_size))
    returns = np.zeros(len(seeds))
    episodes: dict[int, Episode] = {}
    length = 0
    while len(episodes) < len(seeds):
        for row, policy in enumerate(policies):
            mask: Any = None if masks is None else masks[row]
            # A finished sub-env repeats its last action, unless a mask could forbid that action.
            if row not in episodes or mask is not None:
                observation = copy_observation(get_row(observations, row))
                actions[row] = policy.compute_flat_action(observation, mask)
        step = adapter.step(actions, keep_final_observations=False)
        observations = step.observations
        masks = step.masks
        returns += step.rewards
        length += 1
        is_done = step.done | (length in (truncate_at, MAX_EPISODE_STEPS))
        for row in np.flatnonzero(is_done).tolist():
            episode = Episode(float(returns[row]), length, step.episode_infos.get(row, {}))
            episodes.setdefault(row, episode)
    return [episodes[row] for row in range(len(seeds))]
