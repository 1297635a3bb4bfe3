"""Adjustments after each PPO update: an adaptive learning rate and a minimum of action noise."""

import math

from torch import Tensor

LR_ADAPTATION_RATE = 0.3
"""Small enough that the sampling noise of one rollout barely changes the learning rate."""

MIN_STD_DECAY = 0.85
"""The fraction by which the minimum standard deviation decreases over the whole budget."""


def adapt_lr_scale(lr_scale: float, clip_fraction: float, max_clip_fraction: float) -> float:
    """Return the next factor on the learning rate, which is at most 1.

    Args:
        lr_scale: The current factor.
        clip_fraction: The fraction of the last update's probability ratios that were clipped.
        max_clip_fraction: The factor decreases above this fraction, and recovers below it.
    """
    return min(1.0, lr_scale * math.exp(LR_ADAPTATION_RATE * (max_clip_fraction - clip_fraction)))


def clamp_log_std(
    log_std: Tensor, previous_log_std: Tensor, min_action_std: float, progress: float
) -> None:
    """Keep an update from lowering the actions' standard deviations below their minimum.

    With n actions, the minimum is `min_action_std / √n * (1 − MIN_STD_DECAY * progress)`. A value
    that was already below it, as after a warm start, is not raised to it.

    Args:
        log_std: `[members, n]` log standard deviations after the update, clamped in place.
        previous_log_std: Their values before the update.
        min_action_std: The setting `algo.min_action_std`.
        progress: The fraction of the budget that has been used.
    """
    initial_min_std = min_action_std / math.sqrt(log_std.shape[1])
    min_log_std = math.log(initial_min_std * (1 - MIN_STD_DECAY * min(progress, 1)))
    log_std.clamp_(min=previous_log_std.clamp(max=min_log_std))
