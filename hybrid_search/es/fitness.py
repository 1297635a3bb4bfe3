"""Fitness evaluation: the undiscounted returns of candidates on deterministic episodes."""

import math

import numpy as np
import torch
from torch import Tensor

from hybrid_search.es.episodes import EpisodeConsumer, can_finish_episodes, run_episodes
from hybrid_search.runtime.context import RunContext
from hybrid_search.runtime.counters import Counters
from hybrid_search.runtime.metrics import IterationMetrics
from hybrid_search.settings.algo import ScoreSettings

_MIN_COMPARISON_SEEDS = 2
_SEEDS_PER_COMPARISON_ROUND = 4
_SIGNIFICANT_STANDARD_ERRORS = 2


def is_fitness_budget_available(counters: Counters, settings: ScoreSettings) -> bool:
    """Return whether fitness episodes are within `algo.max_fitness_step_fraction` of all steps."""
    max_fraction = settings.max_fitness_step_fraction
    return max_fraction is None or counters.fitness_steps <= max_fraction * counters.env_steps


def has_steps_for_fitness(context: RunContext, settings: ScoreSettings) -> bool:
    """Return whether a fitness evaluation is within both its own budget and the step limit."""
    episode_count = settings.population * settings.episodes
    is_within_limit = context.step_budget.has_steps_for_episodes(episode_count)
    return is_within_limit and is_fitness_budget_available(context.counters, settings)


def evaluate_fitness(
    context: RunContext,
    population: Tensor,
    settings: ScoreSettings,
    *,
    update_observation_stats: bool,
    on_episode: EpisodeConsumer | None = None,
) -> np.ndarray:
    """Return each candidate's mean return over `settings.episodes` episodes, of shape `[members]`.

    Args:
        context: The run's context.
        population: The candidates, of shape `[members, P]`.
        settings: The number of episodes, and whether all candidates get the same seeds.
        update_observation_stats: Whether the episodes' observations enter the running statistics.
        on_episode: Is called with the transitions of each episode.
    """
    member_count = len(population)
    if settings.shared_seeds:
        seeds = np.tile(context.rng.sample_seeds(settings.episodes), member_count)
    else:
        seeds = context.rng.sample_seeds(member_count * settings.episodes)

    observation_stats = context.observation_stats if update_observation_stats else None
    episodes = run_episodes(
        context, population, seeds, record_moments=bool(observation_stats), on_episode=on_episode
    )
    if observation_stats:
        sums, square_sums = episodes.observation_moments.sum(0)
        observation_stats.update(sum(episodes.lengths.tolist()), sums, square_sums)

    fitness = episodes.returns
    if settings.episodes > 1:
        fitness = fitness.reshape(member_count, settings.episodes).mean(1)
    log_fitness(context.metrics, fitness)
    return fitness


def log_fitness(metrics: IterationMetrics, fitness: np.ndarray) -> None:
    """Log the mean, standard deviation, minimum and maximum of a population's fitness."""
    # For a small population on a compiled env, NumPy's reductions take longer than the episodes.
    values = fitness.tolist()
    mean = sum(values) / len(values)
    metrics.values.update(
        population_mean=mean,
        population_std=math.dist(values, [mean] * len(values)) / math.sqrt(len(values)),
        population_min=min(values),
        population_max=max(values),
    )


def is_significantly_better(
    context: RunContext, candidate: Tensor, incumbent: Tensor, *, max_episodes: int
) -> bool:
    """Run a sequential paired comparison of two policies on the same seeds.

    Seeds are added in rounds of four. The comparison ends as soon as the mean difference is not
    positive, or exceeds two standard errors. A single seed has no standard error, so with
    `max_episodes=1` the higher return wins.

    Args:
        context: The run's context.
        candidate: The parameters under test, of shape `[1, P]`.
        incumbent: The parameters to compare with, of shape `[1, P]`.
        max_episodes: The maximum number of episodes per policy.

    Returns:
        Whether the candidate's mean return exceeds the incumbent's by two standard errors.
    """
    if candidate.equal(incumbent):
        return False
    differences = np.zeros(0)
    while len(differences) < max_episodes:
        seed_count = min(_SEEDS_PER_COMPARISON_ROUND, max_episodes - len(differences))
        candidate_returns, incumbent_returns = _run_paired_episodes(
            context, candidate, incumbent, seed_count
        )
        differences = np.append(differences, candidate_returns - incumbent_returns)
        if differences.mean() <= 0:
            return False
        if len(differences) == 1 or _is_mean_significant(differences):
            return True
    return False


def compare_policies(
    context: RunContext,
    first: Tensor,
    second: Tensor,
    *,
    max_episodes: int,
    on_episode: EpisodeConsumer | None = None,
) -> tuple[float, float]:
    """Estimate the returns of two policies on the same new seeds, with as few episodes as possible.

    The comparison starts with two seeds. It adds one at a time until the mean difference exceeds
    two standard errors in either direction, or until the step limit has no room for another.

    Args:
        context: The run's context.
        first: Parameters of shape `[1, P]`.
        second: Parameters of shape `[1, P]`.
        max_episodes: The maximum number of episodes per policy.
        on_episode: Is called with the transitions of each episode.

    Returns:
        The mean returns of `first` and of `second`.
    """
    seed_count = min(_MIN_COMPARISON_SEEDS, max_episodes)
    returns = _run_paired_episodes(context, first, second, seed_count, on_episode)
    while returns.shape[1] < max_episodes and can_finish_episodes(context, len(returns)):
        if _is_mean_significant(returns[0] - returns[1]):
            break
        returns = np.hstack([returns, _run_paired_episodes(context, first, second, 1, on_episode)])
    first_return, second_return = returns.mean(1).tolist()
    return first_return, second_return


def _run_paired_episodes(
    context: RunContext,
    first: Tensor,
    second: Tensor,
    seed_count: int,
    on_episode: EpisodeConsumer | None = None,
) -> np.ndarray:
    """Return the `[2, seed_count]` returns of two `[1, P]` policies on the same new seeds."""
    pair = torch.cat([first, second])
    seeds = np.tile(context.rng.sample_seeds(seed_count), len(pair))
    returns = run_episodes(context, pair, seeds, on_episode=on_episode).returns
    return returns.reshape(len(pair), seed_count)


def _is_mean_significant(differences: np.ndarray) -> bool:
    standard_error = differences.std(ddof=1) / math.sqrt(len(differences))
    return abs(differences.mean()) > _SIGNIFICANT_STANDARD_ERRORS * standard_error
