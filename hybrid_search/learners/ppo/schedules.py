"""The warm-up schedules of the discount factor γ and of GAE's λ."""

INITIAL_HORIZON_FRACTION = 0.2
"""The effective horizon 1 / (1 − γ) at the start of the warm-up, relative to its final value."""

MIN_WARMUP_GAMMA = 0.9


def compute_gamma(final_gamma: float, warmup_fraction: float | None, progress: float) -> float:
    """Return the discount factor, whose effective horizon 1 / (1 − γ) grows linearly.

    With a long horizon from the start, a policy tends to converge to merely avoiding termination.

    Args:
        final_gamma: γ after the warm-up.
        warmup_fraction: The fraction of the budget that the warm-up takes, or None for no warm-up.
        progress: The fraction of the budget that has been used.
    """
    if not warmup_fraction or progress >= warmup_fraction:
        return final_gamma
    horizon_growth = (1 - INITIAL_HORIZON_FRACTION) * progress / warmup_fraction
    horizon_fraction = INITIAL_HORIZON_FRACTION + horizon_growth
    return max(1 - (1 - final_gamma) / horizon_fraction, min(final_gamma, MIN_WARMUP_GAMMA))


def compute_gae_lambda(final_lambda: float, warmup_steps: int | None, env_steps: int) -> float:
    """Return GAE's λ, which decreases linearly from 1 while the critic is still inaccurate.

    Args:
        final_lambda: λ after the warm-up.
        warmup_steps: The env steps that the warm-up takes, or None for no warm-up.
        env_steps: The run's env steps so far.
    """
    if not warmup_steps or env_steps >= warmup_steps:
        return final_lambda
    return 1 - (1 - final_lambda) * env_steps / warmup_steps
