"""Runs the deterministic episodes that count as training steps, within the run's step limit."""

from collections.abc import Callable

import numpy as np
from torch import Tensor

from hybrid_search.envs.probe import MAX_EPISODE_STEPS
from hybrid_search.rollouts.types import EpisodeResults, Segment
from hybrid_search.runtime.context import RunContext
from hybrid_search.runtime.step_budget import StepBudgetExhaustedError

type EpisodeConsumer = Callable[[Segment], None]
"""Receives the transitions of an episode, as `SacLearner.add_episode` does."""

_EPISODE_LENGTH_MARGIN = 4
"""Near the step limit, each episode of a batch is allowed this multiple of the expected length."""


def run_episodes(
    context: RunContext,
    population: Tensor,
    seeds: np.ndarray,
    *,
    record_moments: bool = False,
    on_episode: EpisodeConsumer | None = None,
) -> EpisodeResults:
    """Run one deterministic episode per seed, and count every step against the training budget.

    Args:
        context: The run's context.
        population: The candidates, of shape `[members, P]`.
        seeds: The episodes' seeds: the first candidate's, then equally many for each other one.
        record_moments: Whether to record each episode's sums of observations and of their squares.
        on_episode: Is called with the transitions of every counted step, one episode at a time.
            That includes an episode that the step limit truncates. With None, none are recorded.

    Raises:
        StepBudgetExhaustedError: If the episodes do not end within the step limit. The return of
            an unfinished episode is never reported.
    """
    episodes_per_member = len(seeds) // len(population)
    members = np.arange(len(population)).repeat(episodes_per_member)
    policy = context.get_policy_params(population)

    def run_batch(indices: np.ndarray | slice, max_steps: int | None) -> EpisodeResults:
        batch = context.executor.run_episodes(
            policy,
            members[indices],
            seeds[indices],
            record_moments=record_moments,
            record_transitions=on_episode is not None,
            max_steps=max_steps,
        )
        step_count = sum(batch.lengths.tolist())
        context.counters.env_steps += step_count
        context.counters.fitness_steps += step_count
        if on_episode:
            for segment in batch.segments:
                on_episode(segment)
        return batch

    if _has_steps_for_longest_episodes(context, len(seeds)):
        episodes = run_batch(slice(None), None)
    else:
        episodes = _run_in_batches(context, run_batch, len(seeds))
    context.step_budget.record_episode_length(sum(episodes.lengths.tolist()) / len(seeds))
    context.metrics.episode_infos += episodes.episode_infos
    return episodes


def can_finish_episodes(context: RunContext, episode_count: int) -> bool:
    """Return whether that many episodes fit the step limit, even if they are unusually long."""
    if _has_steps_for_longest_episodes(context, episode_count):
        return True
    return context.step_budget.has_steps_for_episodes(_EPISODE_LENGTH_MARGIN * episode_count)


def _has_steps_for_longest_episodes(context: RunContext, episode_count: int) -> bool:
    max_step_count = episode_count * _get_max_episode_length(context)
    return context.counters.env_steps + max_step_count <= context.step_budget.limit


def _get_max_episode_length(context: RunContext) -> int:
    executor = context.executor
    return executor.descriptor.time_limit or executor.truncate_at or MAX_EPISODE_STEPS


def _run_in_batches(
    context: RunContext,
    run_batch: Callable[[np.ndarray, int], EpisodeResults],
    episode_count: int,
) -> EpisodeResults:
    """Run episodes that could exceed the step limit if all of them had the maximum length.

    The episodes of a batch run in parallel, so each is truncated at an equal share of the
    remaining steps. A truncated episode is repeated in a smaller batch.

    Args:
        context: The run's context.
        run_batch: Runs the episodes with the given indices, for at most the given steps each.
        episode_count: The number of episodes.
    """
    budget = context.step_budget
    counters = context.counters
    max_length = _get_max_episode_length(context)
    # Episodes that are not expected to finish get none of the tolerance above the budget.
    is_expected_to_fit = budget.has_steps_for_episodes(episode_count)
    limit = int(budget.limit if is_expected_to_fit else budget.max_env_steps)
    min_share = min(max_length, int(_EPISODE_LENGTH_MARGIN * budget.episode_length))
    if context.executor.descriptor.backend == "vector":
        min_share = 1  # Each batch size needs a vector env of its own.

    pending_indices = np.arange(episode_count)
    batches: list[EpisodeResults] = []
    result_rows = np.zeros(episode_count, np.intp)
    row_count = 0
    while len(pending_indices):
        remaining_steps = limit - counters.env_steps
        if remaining_steps <= 0:
            raise StepBudgetExhaustedError
        batch_size = max(1, remaining_steps // min_share)
        indices = pending_indices[:batch_size]
        pending_indices = pending_indices[batch_size:]
        share = remaining_steps // len(indices)
        batch = run_batch(indices, share)
        batches.append(batch)
        result_rows[indices] = np.arange(row_count, row_count + len(indices))
        row_count += len(indices)
        if share < max_length and batch.lengths.max() == share:
            if counters.env_steps >= budget.max_env_steps:
                raise StepBudgetExhaustedError
            pending_indices = np.concatenate([indices[batch.lengths == share], pending_indices])
            min_share = max_length

    if len(batches) == 1:
        return batches[0]
    results = EpisodeResults.concatenate(batches)
    return results._replace(
        returns=results.returns[result_rows],
        lengths=results.lengths[result_rows],
        observation_moments=results.observation_moments[result_rows],
        segments=[results.segments[row] for row in result_rows.tolist()]
        if results.segments
        else (),
    )
