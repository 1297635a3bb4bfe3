"""Bare stepping: a run's exact episodes, replayed by processes that only call Gymnasium."""

import functools
import multiprocessing
import tempfile
import time
from typing import Any, NamedTuple
from unittest import mock

import gymnasium as gym

import hybrid_search
from benchmarks.measure import Measurement
from hybrid_search.envs.instance import EnvInstance
from hybrid_search.training.trainer import Trainer


class Episode(NamedTuple):
    """The seed of an episode, and the actions that the env received."""

    seed: int
    actions: list[Any]


@functools.cache
def _record_training_episodes(overrides: str) -> list[Episode]:
    """Train once and record its episodes. Runs are deterministic, so the timed run has the same."""
    episodes: list[Episode] = []
    current_episodes: dict[EnvInstance, Episode] = {}
    original_reset = EnvInstance.reset
    original_step = EnvInstance.step
    original_run_iteration = Trainer._run_iteration

    def record_reset(instance: EnvInstance, seed: int, **kwargs: Any) -> Any:
        episode = Episode(seed, actions=[])
        episodes.append(episode)
        current_episodes[instance] = episode
        return original_reset(instance, seed, **kwargs)

    def record_step(instance: EnvInstance, action: Any) -> Any:
        current_episodes[instance].actions.append(instance._convert_action(action))
        return original_step(instance, action)

    def record_iteration(trainer: Trainer) -> Any:
        with mock.patch.object(EnvInstance, "step", record_step):
            return original_run_iteration(trainer)

    with (
        tempfile.TemporaryDirectory() as run_directory,
        mock.patch.object(EnvInstance, "reset", record_reset),
        mock.patch.object(Trainer, "_run_iteration", record_iteration),
    ):
        hybrid_search.train(
            overrides=[*overrides.split(), "workers=1"], run_dir=run_directory, quiet=True
        )
    return [episode for episode in episodes if episode.actions]


def _replay_episodes(env_id: str, episodes: list[Episode], barrier: Any, rate_queue: Any) -> None:
    env = gym.make(env_id)
    step_count = sum(len(episode.actions) for episode in episodes)
    barrier.wait()
    start_time = time.perf_counter()
    for episode in episodes:
        env.reset(seed=episode.seed)
        for action in episode.actions:
            env.step(action)
    rate_queue.put(step_count / (time.perf_counter() - start_time))


def measure_bare_stepping(env_id: str, overrides: str, process_count: int) -> Measurement:
    """Measure how fast Gymnasium alone replays the episodes of a run.

    Args:
        env_id: The run's env.
        overrides: The run's overrides, separated by spaces.
        process_count: The number of processes among which the episodes are split.
    """
    episodes = _record_training_episodes(overrides)
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(process_count)
    rate_queue = context.SimpleQueue()
    processes = [
        context.Process(
            target=_replay_episodes,
            args=(env_id, episodes[index::process_count], barrier, rate_queue),
        )
        for index in range(process_count)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
        assert process.exitcode == 0
    return Measurement(rate=sum(rate_queue.get() for _ in processes))
