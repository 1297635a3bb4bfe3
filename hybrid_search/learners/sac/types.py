"""The state and the inputs of SAC's updates, and the interface of their two implementations."""

from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.learners.optimizers import OptimizerState
from hybrid_search.learners.replay.buffer import Transitions

CRITIC_STATISTIC_NAMES = ("value_loss", "q_value")
"""The critics' loss, and their mean value of the sampled transitions, in normalized units."""
ACTOR_STATISTIC_NAMES = ("policy_loss", "entropy")
"""The actor's loss, and the mean of −log π."""
STATISTIC_NAMES = CRITIC_STATISTIC_NAMES + ACTOR_STATISTIC_NAMES


class TrainableVector:
    """A flat parameter vector and the state of its optimizer. Updates change both in place.

    Args:
        params: The `[1, size]` initial values, which are not copied.
        optimizer_name: `adam`, `rmsprop` or `sgd`.
    """

    def __init__(self, params: Tensor, optimizer_name: str) -> None:
        self.params = params
        self.optimizer = OptimizerState(optimizer_name, 1, params.shape[1], params.device)

    def state_dict(self) -> StateDict:
        """Return the parameters and the optimizer's state."""
        return {"params": self.params, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict` in place."""
        load_array(state, "params", self.params)
        self.optimizer.load_state_dict(state["optimizer"])


class SacState(NamedTuple):
    """Everything that an update changes. The tensors keep their addresses for the whole run.

    Attributes:
        actor: The `[1, P]` policy, which ends with its `log_std` layer.
        critics: The `[1, C]` critics.
        log_temperature: The `[1, 1]` logarithm of the entropy's weight α.
        target_critics: The `[1, C]` moving average of the critics.
    """

    actor: TrainableVector
    critics: TrainableVector
    log_temperature: TrainableVector
    target_critics: Tensor


class UpdateInputs(NamedTuple):
    """The inputs of consecutive updates. Every array but the pixels is C-contiguous.

    Attributes:
        transitions: `[updates, batch, ...]`, with normalized features and rewards, and raw pixels.
        next_action_noise: float32 `[updates, batch, action_size]`, for the critics' target.
        action_noise: float32 `[actor updates, batch, action_size]`, for the actor's loss.
        is_actor_update: bool `[updates]`: whether the actor and the temperature are updated too.
        critic_hyperparams: float32 `[updates, count]` arguments of the optimizer's update rule.
        actor_hyperparams: float32 `[actor updates, count]`, for the actor and the temperature.
        observation_scaling: The `[2, stats_dim]` statistics with which to normalize the pixels.
        target_entropy: The entropy towards which the temperature steers the policy.
    """

    transitions: Transitions
    next_action_noise: np.ndarray
    action_noise: np.ndarray
    is_actor_update: np.ndarray
    critic_hyperparams: np.ndarray
    actor_hyperparams: np.ndarray
    observation_scaling: np.ndarray
    target_entropy: float


class SacBackend(Protocol):
    """Updates one `SacState` in place. The caller advances the optimizers' step counts."""

    def run_updates(self, inputs: UpdateInputs) -> np.ndarray:
        """Run the updates in order, and return the sums of `STATISTIC_NAMES` over them."""
