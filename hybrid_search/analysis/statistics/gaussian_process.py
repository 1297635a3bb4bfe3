"""Gaussian process regression on a finite set of points (Rasmussen and Williams, 2006)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

_MIN_SLOPE = 1e-12


@dataclass(frozen=True, kw_only=True)
class GaussianBelief:
    """A multivariate normal distribution over a function's values at `N` points.

    Attributes:
        mean: The expected values, of shape `[N]`.
        covariance: Their covariance, of shape `[N, N]`.
        noise_variance: The variance of an observation around the function's value.
    """

    mean: np.ndarray
    covariance: np.ndarray
    noise_variance: float = 0.0

    def condition_on(
        self,
        point_indices: np.ndarray,
        values: np.ndarray,
        *,
        shared_noise: np.ndarray,
        noise_variances: Sequence[float],
    ) -> Self:
        """Return the posterior after `M` noisy observations. A point may be observed repeatedly.

        Args:
            point_indices: The point of each observation, of shape `[M]`.
            values: The observed values, of shape `[M]`.
            shared_noise: The covariance of the noise that observations share, of shape `[M, M]`.
            noise_variances: The possible variances of the independent noise. The posterior uses
                their geometric mean, weighted by their marginal likelihoods.
        """
        observed_covariance = self.covariance[np.ix_(point_indices, point_indices)] + shared_noise
        eigenvalues, eigenvectors = np.linalg.eigh(observed_covariance)
        residuals = eigenvectors.T @ (values - self.mean[point_indices])

        variances = np.add.outer(noise_variances, eigenvalues)
        log_likelihoods = -0.5 * (residuals**2 / variances + np.log(variances)).sum(axis=1)
        weights = np.exp(log_likelihoods - log_likelihoods.max())
        noise_variance = math.exp(np.average(np.log(noise_variances), weights=weights))

        stds = np.sqrt(eigenvalues + noise_variance)
        gains = self.covariance[:, point_indices] @ eigenvectors / stds
        return replace(
            self,
            mean=self.mean + gains @ (residuals / stds),
            covariance=self.covariance - gains @ gains.T,
            noise_variance=noise_variance,
        )

    def assume_observation(self, point_index: int) -> Self:
        """Return the belief after an observation of a point that equals its expected value."""
        column = self.covariance[point_index]
        reduction = np.outer(column, column) / (column[point_index] + self.noise_variance)
        return replace(self, covariance=self.covariance - reduction)

    def compute_difference_stds(self, point_index: int) -> np.ndarray:
        """Return the standard deviation of each point's value minus that of one point, `[N]`."""
        column = self.covariance[point_index]
        variances = self.covariance.diagonal() - 2 * column + column[point_index]
        return np.sqrt(np.maximum(variances, 0))

    def compute_knowledge_gradients(self) -> np.ndarray:
        """Return by how much one observation of each point is expected to raise the highest mean.

        This is the knowledge gradient of Frazier et al. (2009). It is approximated from below, by
        the one point that is expected to gain most on the point with the highest mean.

        Returns:
            An array of shape `[N]`.
        """
        from scipy.special import ndtr

        leader = self.mean.argmax()
        # `slopes[i, j]` is the standard deviation of the change in `mean[i] - mean[leader]` that
        # an observation of point `j` causes.
        observation_stds = np.sqrt(self.covariance.diagonal() + self.noise_variance)
        slopes = np.abs(self.covariance - self.covariance[leader]) / observation_stds + _MIN_SLOPE
        z_scores = (self.mean - self.mean[leader])[:, None] / slopes
        densities = np.exp(-0.5 * z_scores**2) / math.sqrt(2 * math.pi)
        return (slopes * (z_scores * ndtr(z_scores) + densities)).max(axis=0)
