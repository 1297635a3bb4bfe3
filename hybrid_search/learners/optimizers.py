"""Learning-rate schedules, optimizer state and optimizer steps on flat parameter tensors."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hybrid_search._kernels.optimizer_rules import (
    compute_adam_update,
    compute_rmsprop_update,
    compute_sgd_update,
)
from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.networks.torch_network import create_zeros
from hybrid_search.settings.optimizer import (
    AdamSettings,
    OptimizerSettings,
    RmsPropSettings,
    SgdSettings,
)

_MOMENT_COUNTS = {"adam": 2, "rmsprop": 1, "sgd": 1}
_UPDATE_RULES: dict[str, Callable[..., tuple[Tensor, ...]]] = {
    "adam": compute_adam_update,
    "rmsprop": compute_rmsprop_update,
    "sgd": compute_sgd_update,
}


def compute_learning_rate(settings: OptimizerSettings, progress: float) -> float:
    """Return the scheduled learning rate.

    Args:
        settings: The initial learning rate and its schedule.
        progress: The fraction of the budget that has been used. It is clamped to [0, 1].
    """
    progress = min(max(progress, 0), 1)
    if settings.schedule == "linear":
        return settings.lr * (1 - progress)
    if settings.schedule == "cosine":
        return settings.lr * (1 + math.cos(math.pi * progress)) / 2
    return settings.lr


def compute_hyperparams(settings: OptimizerSettings, lr: float, step: Any) -> tuple[Any, ...]:
    """Return the arguments that the optimizer's update rule takes after its moments.

    Args:
        settings: The optimizer and its constants.
        lr: The learning rate.
        step: The number of the optimizer step, counted from 1, for Adam's bias correction. With an
            array of steps, each hyperparameter that depends on the step is an array.

    Raises:
        TypeError: If `settings` belongs to no known optimizer.
    """
    match settings:
        case AdamSettings(beta1=beta1, beta2=beta2, eps=eps):
            bias_correction = (1 - beta2**step) ** 0.5
            step_size = lr * bias_correction / (1 - beta1**step)
            return step_size, 1 - beta1, 1 - beta2, eps * bias_correction
        case RmsPropSettings(alpha=alpha, eps=eps):
            return lr, 1 - alpha, eps
        case SgdSettings(momentum=momentum):
            return lr, momentum
    raise TypeError(f"settings={settings!r} must be the settings of Adam, RMSprop or SGD.")


def compute_update(
    name: str, gradient: Tensor, moments: Sequence[Tensor], hyperparams: Sequence[Any]
) -> Tensor:
    """Apply an optimizer's update rule.

    Args:
        name: `adam`, `rmsprop` or `sgd`.
        gradient: `[members, P]`.
        moments: The optimizer's `[members, P]` moments, which are updated in place.
        hyperparams: The result of `compute_hyperparams`, as floats or scalar tensors.

    Returns:
        The `[members, P]` update to subtract from the parameters.
    """
    update, *_ = _UPDATE_RULES[name](gradient, *moments, *hyperparams)
    return update


class OptimizerState:
    """The moments and the step count of one optimizer, for all members.

    Args:
        name: `adam`, `rmsprop` or `sgd`.
        member_count: The number of independent parameter vectors.
        parameter_count: The length P of each.
        device: Where the moments are stored.

    Attributes:
        moments: `[members, P]` tensors, in the order of the update rule's arguments.
        step_count: The optimizer steps since the last reset.
    """

    def __init__(
        self, name: str, member_count: int, parameter_count: int, device: torch.device
    ) -> None:
        self.moments = [
            create_zeros(member_count, parameter_count, device=device)
            for _ in range(_MOMENT_COUNTS[name])
        ]
        self.step_count = 0

    def reset(self) -> None:
        """Return to the state before the first step."""
        self.step_count = 0
        for moment in self.moments:
            moment.zero_()

    def state_dict(self) -> StateDict:
        """Return the step count and the moments, which are not copied."""
        state: StateDict = {"step_count": self.step_count}
        for index, moment in enumerate(self.moments):
            state[f"moment{index}"] = moment
        return state

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`, copying into the existing moments."""
        for index, moment in enumerate(self.moments):
            load_array(state, f"moment{index}", moment)
        self.step_count = state["step_count"]
