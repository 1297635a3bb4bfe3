"""The interface between an algorithm and a gradient-based learner."""

from abc import abstractmethod
from typing import Protocol, Self

from torch import Tensor

from hybrid_search._utils.state import StateDict
from hybrid_search.settings.algo import AlgoSettings


def suggest_stable_settings(settings: AlgoSettings) -> str:
    """Return the advice for a loss that is not finite, without a final period."""
    overrides = [
        f"algo.{name}=true"
        for name in ("normalize_rewards", "normalize_observations")
        if not getattr(settings, name)
    ]
    return "Lower optimizer.lr" + (f", or set {' and '.join(overrides)}" if overrides else "")


class Learner(Protocol):
    """Improves the parameters of every member of a population by interacting with envs.

    A learner owns its envs and optimizer state, which persist between calls of `train`. The
    algorithm owns the parameters, and may change them between calls.

    Attributes:
        variables: The loss coefficients by name. An algorithm may change them before `train`.
        train_return: The mean return of the episodes that ended during the last `train`, or None
            if none ended.
        episode_count: The number of those episodes.
    """

    variables: dict[str, float]
    train_return: float | None
    episode_count: int

    @property
    @abstractmethod
    def is_compiled(self) -> bool:
        """Whether the update runs in a compiled kernel instead of torch."""

    @property
    @abstractmethod
    def has_restored_episodes(self) -> bool:
        """False if `load_state_dict` had to replace an unfinished episode by a new one."""

    @abstractmethod
    def train(
        self,
        parameters: Tensor,
        iterations: int = 1,
        fresh_optimizer: bool = False,  # noqa: FBT001, FBT002
        *,
        progress: float | None = None,
        gamma: float | None = None,
        observe: bool = True,
        lr_factor: float = 1,
    ) -> Tensor:
        """Train every member, and log the mean of the iterations' metrics.

        Args:
            parameters: `[members, P]`. They are not modified.
            iterations: The number of times to collect experience and update.
            fresh_optimizer: Whether to reset the optimizer's state first.
            progress: The fraction of the budget that schedules use, instead of the run's.
            gamma: The discount factor, instead of `algo.gamma`.
            observe: Whether the collected observations update the observation statistics.
            lr_factor: A factor on the scheduled learning rate.

        Returns:
            The new `[members, P]` parameters.
        """

    def __call__(
        self,
        parameters: Tensor,
        iterations: int = 1,
        fresh_optimizer: bool = False,  # noqa: FBT001, FBT002
        *,
        progress: float | None = None,
        gamma: float | None = None,
        observe: bool = True,
        lr_factor: float = 1,
    ) -> Tensor:
        """Call `train`, as `torch.nn.Module.__call__` calls `forward`."""
        return self.train(
            parameters,
            iterations,
            fresh_optimizer,
            progress=progress,
            gamma=gamma,
            observe=observe,
            lr_factor=lr_factor,
        )

    @abstractmethod
    def begin_iteration(self) -> None:
        """Recompute the learner's normalization statistics, before each of the run's iterations."""

    @abstractmethod
    def scale_input_weights(self, weight_factors: Tensor) -> None:
        """Compensate for rescaled observations in any network that is not part of the parameters.

        Args:
            weight_factors: The `[P]` factors by which the policy's parameters are multiplied.
        """

    @abstractmethod
    def take_over(self, other: Self) -> None:
        """Copy the training state of `other`, such as its optimizer's, for PBT's exploit step.

        Neither the parameters nor the states of the envs are copied.
        """

    @abstractmethod
    def state_dict(self) -> StateDict:
        """Return everything that an exact resume needs, except the parameters."""

    @abstractmethod
    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
