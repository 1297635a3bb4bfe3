"""The ask-and-tell interface of an evolution strategy, and what all strategies have in common."""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.es.noise import compute_noise_scales, sample_population
from hybrid_search.learners.optimizers import compute_learning_rate
from hybrid_search.networks.batch_norm import replace_running_statistics
from hybrid_search.runtime.context import RunContext
from hybrid_search.settings.algo import RecombineSettings
from hybrid_search.settings.optimizer import OptimizerSettings

_CACHE_BLOCK_FLOAT_COUNT = 2**16


def compute_weighted_noise_sum(mean: Tensor, population: Tensor, weights: np.ndarray) -> Tensor:
    """Return Σ w_i (θ_i - θ), of shape `[1, P]`.

    The noise is recovered from the candidates, because PPO may have trained them since they were
    sampled. On a CPU, a large population is summed in blocks that fit in the cache.

    Args:
        mean: The mean θ, of shape `[1, P]`.
        population: The candidates θ_i, of shape `[members, P]`.
        weights: The weights w_i, of shape `[members]`.
    """
    weight_row = torch.from_numpy(weights[None].astype(np.float32)).to(population.device)
    block_size = max(1, _CACHE_BLOCK_FLOAT_COUNT // mean.numel())
    if not population.is_cpu or block_size >= len(weights):
        return weight_row @ (population - mean)
    total = torch.zeros_like(mean)
    weight_blocks = weight_row.split(block_size, 1)
    population_blocks = population.split(block_size)
    for weight_block, population_block in zip(weight_blocks, population_blocks, strict=True):
        total.addmm_(weight_block, population_block - mean)
    return total


class Strategy(ABC):
    """An evolution strategy: `ask` samples a population, and `tell` applies the ES update.

    A subclass implements `compute_update`, and `state_dict` and `load_state_dict` if it has state.

    Args:
        context: The run's context.
        settings: The ES settings of the `algo` group.
        optimizer_settings: The learning rate and its schedule.
    """

    def __init__(
        self,
        context: RunContext,
        settings: RecombineSettings,
        optimizer_settings: OptimizerSettings,
    ) -> None:
        self._context = context
        self._settings = settings
        self._optimizer_settings = optimizer_settings
        self._sigma = math.sqrt(settings.sigma2)

    def ask(self, centre: Tensor) -> Tensor:
        """Sample a `[population, P]` tensor of candidates around the `[1, P]` mean `centre`."""
        return sample_population(self._context, centre, self._settings)

    def tell(
        self, centre: Tensor, samples: Tensor, returns: np.ndarray, *, progress: float | None = None
    ) -> Tensor:
        """Apply the ES update.

        Args:
            centre: The mean of the search distribution, of shape `[1, P]`.
            samples: The candidates, of shape `[population, P]`.
            returns: The candidates' fitness, of shape `[population]`.
            progress: The position in the learning rate's schedule, from 0 to 1. By default it is
                the run's progress.

        Returns:
            The new mean, of shape `[1, P]`.
        """
        metrics = self._context.metrics.values
        if progress is None:
            progress = self._context.counters.progress
        lr = compute_learning_rate(self._optimizer_settings, progress)
        if self._settings.has_learning_rate:
            metrics["es_lr"] = lr
        if self._settings.compares_candidates and returns.min() == returns.max():
            metrics["es_step_norm"] = 0.0
            return centre

        # Running statistics are not searched: the new mean takes those of the trained candidates.
        architecture = self._context.architecture
        centre = replace_running_statistics(architecture, centre, samples)
        samples = replace_running_statistics(architecture, samples, centre)
        if self._settings.scale_noise:
            # The update is computed in coordinates in which the noise is isotropic.
            scales = compute_noise_scales(architecture.layout, self._context.device)
            unscaled_noise = (samples - centre).div_(scales)
            zero_mean = torch.zeros_like(centre)
            update = scales * self.compute_update(zero_mean, unscaled_noise, returns, lr)
        else:
            update = self.compute_update(centre, samples, returns, lr)
        metrics["es_step_norm"] = torch.linalg.vector_norm(update).item()
        return centre + update

    @abstractmethod
    def compute_update(
        self, mean: Tensor, population: Tensor, fitness: np.ndarray, lr: float
    ) -> Tensor:
        """Update the strategy's state, and return the `[1, P]` change of the mean.

        Args:
            mean: The mean of the search distribution, of shape `[1, P]`.
            population: The candidates, of shape `[members, P]`.
            fitness: The candidates' returns, of shape `[members]`.
            lr: The current learning rate.
        """

    def state_dict(self) -> StateDict:
        """Return the state that a checkpoint must hold."""
        return {}

    def load_state_dict(self, state: StateDict) -> None:  # noqa: B027
        """Restore the state that `state_dict` returned."""


class DiagonalGaussianEs(Strategy):
    """A strategy that adapts one standard deviation per parameter and needs no learning rate.

    A learning-rate schedule shortens only the mean's updates, which averages out noisy fitness.

    Attributes:
        std: The standard deviations of the search distribution, of shape `[1, P]`.
    """

    def __init__(
        self,
        context: RunContext,
        settings: RecombineSettings,
        optimizer_settings: OptimizerSettings,
    ) -> None:
        super().__init__(context, settings, optimizer_settings)
        shape = (1, context.architecture.param_count)
        self.std = torch.full(shape, self._sigma, dtype=torch.float32, device=context.device)

    def ask(self, centre: Tensor) -> Tensor:
        """Sample a `[population, P]` tensor of candidates around the `[1, P]` mean `centre`."""
        self._context.metrics.values["es_sigma"] = self.std.mean().item()
        return sample_population(self._context, centre, self._settings, self.std / self._sigma)

    def compute_update(
        self, mean: Tensor, population: Tensor, fitness: np.ndarray, lr: float
    ) -> Tensor:
        """Adapt the distribution, and return the change of the mean after the schedule."""
        schedule_factor = lr / self._optimizer_settings.lr
        return self.adapt_distribution(mean, population, fitness) * schedule_factor

    @abstractmethod
    def adapt_distribution(self, mean: Tensor, population: Tensor, fitness: np.ndarray) -> Tensor:
        """Update `std`, and return the `[1, P]` change of the mean before the schedule."""

    @staticmethod
    def _compute_weighted_square_sum(
        mean: Tensor, population: Tensor, weights: np.ndarray
    ) -> Tensor:
        """Return Σ w_i (θ_i - θ)², of shape `[1, P]`."""
        squared_noise = (population - mean).square_()
        return compute_weighted_noise_sum(torch.zeros_like(mean), squared_noise, weights)

    def state_dict(self) -> StateDict:
        """Return the standard deviations."""
        return {"std": self.std}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the standard deviations."""
        load_array(state, "std", self.std)
