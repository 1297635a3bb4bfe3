"""The replay that produces the figures in docs/results/tuning.md."""

import copy

import numpy as np
import pytest
from helpers import ROOT


@pytest.fixture
def replay(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from experiments import replay

    return replay


@pytest.mark.filterwarnings("ignore::optuna.exceptions.ExperimentalWarning")
def test_tuners_beat_median_trial_without_reading_test_seeds(replay):
    tuning_seeds = [4, 0, 2]
    test_seeds = [1, 3, 5]
    for search in (replay.Search(), *replay.BASELINES.values()):
        table = copy.copy(replay.load_table("heating", *search.overrides))
        max_steps = 16 * table.mean_run_steps
        winner = search.tuner(table, max_steps, tuning_seeds, 0)
        mean_returns = table.final_returns.mean(axis=1)
        assert mean_returns[winner] > np.median(mean_returns)

        table.final_returns = table.final_returns.copy()
        table.final_returns[:, test_seeds] = np.nan
        table.curves = [{seed: curves[seed] for seed in tuning_seeds} for curves in table.curves]
        assert search.tuner(table, max_steps, tuning_seeds, 0) == winner


def test_16_runs_recover_most_of_the_gain_on_heating(replay):
    gains = replay.evaluate_search("heating", replay.Search(), 16, repeat_count=10)
    assert gains.mean() > 0.8 * replay.compute_available_gain("heating")
