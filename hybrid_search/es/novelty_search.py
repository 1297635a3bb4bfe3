"""Novelty search (Lehman and Stanley, 2011), for escaping a local optimum."""

import numpy as np
import torch
from torch import Tensor

from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.es.episodes import EpisodeConsumer, run_episodes
from hybrid_search.es.fitness import log_fitness
from hybrid_search.networks.batch_norm import create_weight_mask
from hybrid_search.networks.torch_network import create_zeros
from hybrid_search.rollouts.types import EpisodeResults
from hybrid_search.runtime.context import RunContext
from hybrid_search.runtime.normalization import RunningMeanStd
from hybrid_search.settings.algo import NoveltySearchSettings

_OFFSPRING_PER_PARENT = 4
_MAX_TO_MIN_SIGMA_RATIO = 10
"""Each offspring draws its σ log-uniformly from this range, because no one σ suits all tasks."""
_FLOATS_PER_OBSERVATION_FEATURE = 8
"""A behaviour descriptor has two float64 values per feature, and ranking copies them."""


def compute_novelty(descriptors: np.ndarray, observation_stats: RunningMeanStd) -> np.ndarray:
    """Return each episode's squared z-score, summed over features and averaged over steps.

    For one-hot observations, this approximates the mean inverse frequency of the visited states.

    Args:
        descriptors: The behaviour descriptors, of shape `[episodes, 2, features]`: each episode's
            mean observation and mean squared observation.
        observation_stats: The statistics of all episodes so far.
    """
    mean, inv_std = observation_stats.scaling.astype(float)
    episode_means = descriptors[:, 0]
    episode_mean_squares = descriptors[:, 1]
    return (episode_mean_squares - 2 * mean * episode_means + mean**2) @ inv_std**2


class NoveltySearch:
    """Evolves an archive of actors, selecting those whose episodes reach unusual observations.

    Every episode has the same seed, so that only the policy distinguishes one from another.

    Args:
        context: The run's context.
        settings: The population size, the archive size and the mutation variance.
        initial_params: The `[1, P]` parameters from which the first generation is sampled.

    Attributes:
        fitness: The `[population]` returns of the last call of `run_generation`.
    """

    def __init__(
        self, context: RunContext, settings: NoveltySearchSettings, initial_params: Tensor
    ) -> None:
        self._context = context
        self._settings = settings
        self._initial_params = initial_params
        architecture = context.architecture
        capacity = settings.archive_size
        feature_count = architecture.observation.stats_dim
        descriptor_size = _FLOATS_PER_OBSERVATION_FEATURE * feature_count
        context.memory_budget.reserve(
            capacity * (architecture.policy_param_count + descriptor_size),
            f"algo.archive_size={capacity}",
        )
        self._actors = create_zeros(capacity, architecture.actor_param_count, device=context.device)
        self._actors[0] = initial_params[0, : architecture.actor_param_count]
        self._descriptors = np.zeros((capacity, 2, feature_count))
        self._entry_count = 0
        self._ranking = np.arange(capacity)
        """The archive's rows: `_entry_count` in order of decreasing novelty, then the free ones."""
        self._episode_seed = context.rng.sample_seeds(1)
        self._observation_stats = RunningMeanStd(feature_count)
        self.fitness = np.zeros(0)

    def run_generation(
        self,
        incumbent: Tensor,
        *,
        archive_incumbent: bool = False,
        on_episode: EpisodeConsumer | None = None,
    ) -> Tensor | None:
        """Evaluate one generation, and add its most novel candidates to the archive.

        Args:
            incumbent: The `[1, P]` parameters to compare the candidates' returns with.
            archive_incumbent: Whether the incumbent competes for the archive too, and so may become
                a parent.
            on_episode: Is called with the transitions of each episode.

        Returns:
            The `[1, P]` parameters of the candidate with the highest return, or None if that
            return does not exceed the incumbent's. Its critic is untrained.
        """
        context = self._context
        offspring = self._sample_offspring()
        seeds = self._episode_seed.repeat(len(offspring))
        episodes = run_episodes(
            context, offspring, seeds, record_moments=True, on_episode=on_episode
        )
        log_fitness(context.metrics, episodes.returns)
        self.fitness = episodes.returns
        self._archive_episodes(offspring, episodes)

        baseline = run_episodes(
            context,
            incumbent,
            self._episode_seed,
            record_moments=archive_incumbent,
            on_episode=on_episode,
        )
        if archive_incumbent:
            self._archive_episodes(incumbent[:, : context.architecture.actor_param_count], baseline)
        best_index = int(episodes.returns.argmax())
        if episodes.returns[best_index] <= baseline.returns[0]:
            return None
        best_params = self._initial_params.clone()
        best_params[0, : context.architecture.actor_param_count] = offspring[best_index]
        return best_params

    def _archive_episodes(self, actors: Tensor, episodes: EpisodeResults) -> None:
        """Add one episode of each actor to the statistics, and offer the actors to the archive."""
        descriptors = episodes.observation_moments / episodes.lengths[:, None, None]
        sums, square_sums = descriptors.sum(0)
        self._observation_stats.update(len(actors), sums, square_sums)
        self._observation_stats.commit()
        self._update_archive(actors, descriptors)

    def _sample_offspring(self) -> Tensor:
        """Mutate the most novel actors, and return `[population, actor parameters]` offspring."""
        rng = self._context.rng
        offspring_count = self._settings.population
        parent_count = max(1, min(offspring_count // _OFFSPRING_PER_PARENT, self._entry_count))
        parent_ranks = rng.numpy.integers(parent_count, size=offspring_count)
        offspring = self._actors[self._ranking[parent_ranks]]
        max_sigma = self._settings.novelty_sigma2**0.5
        sigmas = max_sigma / _MAX_TO_MIN_SIGMA_RATIO ** rng.numpy.random((offspring_count, 1))
        noise = torch.empty_like(offspring).normal_(generator=rng.torch)
        architecture = self._context.architecture
        if architecture.batch_norm_slices:  # A mutated running variance could be negative.
            noise *= create_weight_mask(architecture, offspring.device)[:, : offspring.shape[1]]
        return offspring.addcmul_(noise, torch.from_numpy(sigmas).to(offspring))

    def _update_archive(self, offspring: Tensor, descriptors: np.ndarray) -> None:
        """Keep the most novel actors among the offspring and the archive's entries."""
        offspring_count = len(offspring)
        occupied_rows = self._ranking[: self._entry_count]
        all_descriptors = np.concatenate([descriptors, self._descriptors[occupied_rows]])
        novelty = compute_novelty(all_descriptors, self._observation_stats)
        # Of equal behaviours only the newest survives, or duplicates would fill the archive.
        _, ranked_indices = np.unique(-novelty, return_index=True)
        survivor_indices = ranked_indices[: self._settings.archive_size]

        is_offspring = survivor_indices < offspring_count
        offspring_indices = survivor_indices[is_offspring]
        retained_rows = occupied_rows[survivor_indices[~is_offspring] - offspring_count]
        available_rows = np.setdiff1d(self._ranking, retained_rows)
        offspring_rows, free_rows = np.split(available_rows, [len(offspring_indices)])
        self._actors[offspring_rows] = offspring[offspring_indices]
        self._descriptors[offspring_rows] = descriptors[offspring_indices]

        survivor_rows = np.empty_like(survivor_indices)
        survivor_rows[is_offspring] = offspring_rows
        survivor_rows[~is_offspring] = retained_rows
        self._ranking = np.concatenate([survivor_rows, free_rows])
        self._entry_count = len(survivor_rows)

    def state_dict(self) -> StateDict:
        """Return the archive, or `{}` before the first generation.

        Most runs never start the search, and the archive is many times larger than the rest of a
        checkpoint.
        """
        if not self._entry_count:
            return {}
        return {
            "actors": self._actors,
            "descriptors": self._descriptors,
            "ranking": self._ranking,
            "entry_count": self._entry_count,
            "observation_stats": self._observation_stats.state_dict(),
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the state that `state_dict` returned."""
        if not state:
            return
        load_array(state, "actors", self._actors)
        load_array(state, "descriptors", self._descriptors)
        load_array(state, "ranking", self._ranking)
        self._entry_count = state["entry_count"]
        self._observation_stats.load_state_dict(state["observation_stats"])
