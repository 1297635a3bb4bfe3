from types import SimpleNamespace

import numpy as np
import pytest
import torch

from hybrid_search.es.fitness import compare_policies, is_significantly_better
from hybrid_search.runtime.counters import Counters
from hybrid_search.runtime.metrics import IterationMetrics
from hybrid_search.runtime.step_budget import StepBudget
from hybrid_search.settings.stop import StopSettings

CANDIDATE = torch.zeros(1, 1)
INCUMBENT = torch.ones(1, 1)


def create_scripted_context(differences, max_env_steps=None):
    """Return a context in which `CANDIDATE` leads by `differences[i]` on the seed `i`."""
    unused_seeds = iter(range(100))

    def run_scripted_episodes(params, member_indices, seeds, **options):
        seed_effect = 1000.0 * seeds  # It cancels only if both policies get the same seeds.
        is_candidate = params.numpy()[member_indices, 0] == 0
        returns = seed_effect + np.where(is_candidate, np.array(differences)[seeds], 0)
        return SimpleNamespace(returns=returns, lengths=np.ones_like(seeds), episode_infos=[])

    def sample_seeds(count):
        return np.array([next(unused_seeds) for _ in range(count)])

    counters = Counters()
    stop = StopSettings(max_env_steps=max_env_steps, allow_overshoot=False)
    return SimpleNamespace(
        counters=counters,
        step_budget=StepBudget(stop, counters, probed_length=1, time_limit=1),
        metrics=IterationMetrics(),
        get_policy_params=lambda params: params,
        rng=SimpleNamespace(sample_seeds=sample_seeds),
        executor=SimpleNamespace(
            run_episodes=run_scripted_episodes, descriptor=SimpleNamespace(time_limit=1)
        ),
    )


@pytest.mark.parametrize(
    ("differences", "is_better", "expected_seed_count"),
    [
        ([5, 6, 5, 4], True, 4),
        ([0, 0, 0, 0], False, 4),
        ([1, 1, 1, -9], False, 4),
        ([9, 0, 0, 0, 3, 3, 3, 3], True, 8),
        ([9, -8, 1, 0, 9, -8, 1, 0, 9, -8], False, 10),
    ],
)
def test_paired_comparison_continues_only_while_difference_is_positive_but_not_significant(
    differences, is_better, expected_seed_count
):
    context = create_scripted_context(differences)
    assert is_significantly_better(context, CANDIDATE, INCUMBENT, max_episodes=10) == is_better
    assert not is_significantly_better(context, CANDIDATE, CANDIDATE, max_episodes=10)
    assert context.counters.env_steps == 2 * expected_seed_count


@pytest.mark.parametrize(
    ("differences", "max_env_steps", "expected_seed_count"),
    [
        ([5, 6], None, 2),
        ([-5, -6], None, 2),
        ([1, 9, 8], None, 3),
        ([0, 0, 0, 0, 0], None, 5),
        ([9, -8, 1, 0, 9], None, 5),
        ([9, -8, 1], 6, 3),
    ],
)
def test_two_sided_comparison_ends_at_significance_or_at_a_limit(
    differences, max_env_steps, expected_seed_count
):
    context = create_scripted_context(differences, max_env_steps)
    first_return, second_return = compare_policies(context, CANDIDATE, INCUMBENT, max_episodes=5)
    assert first_return - second_return == pytest.approx(np.mean(differences))
    assert context.counters.env_steps == 2 * expected_seed_count
