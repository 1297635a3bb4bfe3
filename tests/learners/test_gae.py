"""GAE and running returns, on worked examples."""

import numpy as np

from hybrid_search._kernels.constants import RUNNING, TERMINATED, TRUNCATED
from hybrid_search._kernels.gae import accumulate_returns, compute_gae

GAMMA = 0.5
REWARDS = [1, 2, 3]
VALUES = [1, 2, 4, 8]


def compute_advantages(done_flags, values, gae_lambda, importance_weights=(1, 1, 1)):
    advantages = np.zeros((1, len(REWARDS)))
    compute_gae(
        np.float64([REWARDS]),
        np.int8([done_flags]),
        np.float32([values]),
        GAMMA,
        gae_lambda,
        np.float64([importance_weights]),
        advantages,
    )
    return advantages[0].tolist()


def test_gae_with_lambda_one_is_bootstrapped_return_minus_value():
    # The returns are 3 + 8/2 = 7, 2 + 7/2 = 5.5 and 1 + 5.5/2 = 3.75.
    assert compute_advantages([RUNNING] * 3, VALUES, 1.0) == [2.75, 3.5, 3.0]


def test_gae_lambda_discounts_later_td_errors():
    # The TD errors are 1 + 1 - 1 = 1, 2 + 2 - 2 = 2 and 3 + 4 - 4 = 3, and γλ = 0.25.
    assert compute_advantages([RUNNING] * 3, VALUES, 0.5) == [1.6875, 2.75, 3.0]


def test_gae_scales_trace_by_importance_weight():
    # The TD errors 1, 2 and 3 give 2 + 0.5 * 0.5 * 3 = 2.75 and 1 + 0.5 * 0 * 2.75 = 1.
    assert compute_advantages([RUNNING] * 3, VALUES, 1.0, (0.3, 0, 0.5)) == [1, 2.75, 3]


def test_gae_does_not_bootstrap_termination():
    assert compute_advantages([RUNNING, TERMINATED, TERMINATED], VALUES, 1.0) == [1.0, 0.0, -1.0]


def test_gae_bootstraps_each_truncation_from_its_final_observation():
    # The returns are 1 + 10/2 = 6, and in the second episode 3 + 20/2 = 13 and 2 + 13/2 = 8.5.
    values = [*VALUES, 10, 20, 99]
    assert compute_advantages([TRUNCATED, RUNNING, TRUNCATED], values, 1.0) == [5, 6.5, 9]


def test_running_returns_continue_across_rollouts():
    running_returns = np.array([[10.0, 4.0]])
    return_sum, episode_count, discounted_sum, discounted_square_sum = accumulate_returns(
        np.array([[1.0, 2.0]]), np.int8([[TERMINATED, RUNNING]]), GAMMA, running_returns
    )
    assert return_sum == 11
    assert episode_count == 1
    assert discounted_sum == 3 + 2
    assert discounted_square_sum == 9 + 4
    assert running_returns.tolist() == [[2, 2]]
