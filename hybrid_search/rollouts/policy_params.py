"""A population's policies as plain arrays, in the form that kernels and worker processes take."""

from typing import NamedTuple, Self

import numpy as np

from hybrid_search._kernels.mlp_params import MlpParams
from hybrid_search.envs.actions import ActionLayout
from hybrid_search.networks.kernel_params import create_mlp_params
from hybrid_search.networks.layout import Architecture
from hybrid_search.rollouts.noise_seeds import PerturbationSpec

OBSERVATION_CLIP = 10.0
"""The bound on the absolute value of normalized features."""


class PolicyParams(NamedTuple):
    """Everything that is needed to compute the actions of a population.

    Attributes:
        mlp: The parameter matrix, with the tables that describe the actor's dense layers.
        architecture: The architecture that all members share.
        observation_scaling: The mean and the inverse standard deviation of the observations,
            `[2, stats_dim]`. For an MLP the inference kernel applies it, and otherwise the trunk.
        observation_clip: The bound on the normalized features.
        perturbation: How the parameters were sampled, if a cluster's workers can regenerate them.
    """

    mlp: MlpParams
    architecture: Architecture
    observation_scaling: np.ndarray
    observation_clip: float
    perturbation: PerturbationSpec | None = None

    @classmethod
    def create(
        cls,
        architecture: Architecture,
        params: np.ndarray,
        action_map: np.ndarray,
        observation_scaling: np.ndarray | None,
    ) -> Self:
        """Create the record without copying any array.

        Args:
            architecture: The architecture of each member.
            params: The float32 parameters, `[members, P]`.
            action_map: The output of `ActionTransform.to_array`, `[4, action_size]`.
            observation_scaling: The running statistics, `[2, stats_dim]`. With None, or a raw
                observation layout, observations get their default scaling and are not clipped.

        Returns:
            The population's policies.
        """
        if observation_scaling is None or architecture.observation.is_raw:
            observation_scaling = architecture.observation.get_default_scaling()
            observation_clip = np.inf
        else:
            observation_clip = OBSERVATION_CLIP
        mlp = create_mlp_params(
            architecture, params, action_map, observation_scaling, observation_clip
        )
        return cls(
            mlp=mlp,
            architecture=architecture,
            observation_scaling=observation_scaling,
            observation_clip=observation_clip,
        )

    @property
    def params(self) -> np.ndarray:
        """The parameter matrix, `[members, P]`."""
        return self.mlp.params

    def with_params(self, params: np.ndarray) -> PolicyParams:
        """Return a copy that has another `[members, P]` matrix, and so no `perturbation`."""
        return PolicyParams(
            mlp=self.mlp.with_params(params),
            architecture=self.architecture,
            observation_scaling=self.observation_scaling,
            observation_clip=self.observation_clip,
        )

    def with_perturbation(self, perturbation: PerturbationSpec) -> PolicyParams:
        """Return a copy that records how its parameters were sampled."""
        return self._replace(perturbation=perturbation)

    def select_members(self, members: slice | np.ndarray) -> PolicyParams:
        """Copy these members without their critics, which keeps a message to a worker small."""
        policy_params = self.params[members, : self.architecture.policy_param_count]
        return self.with_params(policy_params.copy())


def sample_exploration_noise(
    action_layout: ActionLayout, shape: tuple[int, ...], rng: np.random.Generator
) -> np.ndarray:
    """Sample the noise that turns the mode of an action distribution into a sample from it.

    The noise is added to the distribution parameters before the mode is taken. It is logistic for
    binary actions, Gumbel for categorical ones (the Gumbel-max trick), and standard normal for
    continuous ones, where the policy multiplies it by its standard deviation.

    Args:
        action_layout: The layout of the env's actions.
        shape: The leading axes of the result, usually `(envs, horizon)`.
        rng: The random generator.

    Returns:
        A float32 array, `[*shape, head_size]`.
    """
    components = []
    if action_layout.binary_dim:
        components.append(rng.logistic(size=(*shape, action_layout.binary_dim)))
    if action_layout.category_sizes:
        components.append(rng.gumbel(size=(*shape, sum(action_layout.category_sizes))))
    if action_layout.continuous_dim:
        components.append(rng.standard_normal(size=(*shape, action_layout.continuous_dim)))
    return np.concatenate(components, axis=-1, dtype=np.float32)
