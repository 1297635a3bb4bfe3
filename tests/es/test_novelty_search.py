from contextlib import closing

import numpy as np
import pytest
from helpers import compose_settings, create_context_from_settings

from hybrid_search.es.episodes import run_episodes
from hybrid_search.es.novelty_search import NoveltySearch, compute_novelty
from hybrid_search.runtime.normalization import RunningMeanStd


def test_novelty_is_mean_squared_z_score():
    rng = np.random.default_rng(0)
    past_observations = rng.normal(3, 2, (500, 4))
    episodes = rng.normal(size=(6, 9, 4))
    observation_stats = RunningMeanStd(4)
    observation_stats.update(500, past_observations.sum(0), (past_observations**2).sum(0))
    observation_stats.commit()
    descriptors = np.stack([episodes.mean(1), (episodes**2).mean(1)], axis=1)
    z_scores = (episodes - past_observations.mean(0)) / past_observations.std(0)
    expected_novelty = (z_scores**2).sum(2).mean(1)
    assert compute_novelty(descriptors, observation_stats) == pytest.approx(expected_novelty, 1e-5)


def test_archive_is_sorted_by_novelty_and_descriptors_match_actors():
    episode_length = 14
    settings = compose_settings(
        "algo=adaptive_ppo", "env=deep_sea", "algo.archive_size=10", "workers=1"
    )
    with closing(create_context_from_settings(settings)) as context:
        search = NoveltySearch(context, settings.algo, context.sample_initial_params())
        incumbent = context.sample_initial_params()
        for _ in range(12):
            search.run_generation(incumbent)
            state = search.state_dict()
            occupied_rows = state["ranking"][: state["entry_count"]]
            descriptors = state["descriptors"][occupied_rows]
            assert sorted(state["ranking"]) == list(range(10))
            assert (np.diff(compute_novelty(descriptors, search._observation_stats)) < 0).all()
            seeds = search._episode_seed.repeat(len(occupied_rows))
            episodes = run_episodes(
                context, state["actors"][occupied_rows], seeds, record_moments=True
            )
            assert np.array_equal(episodes.observation_moments / episode_length, descriptors)
    assert len(occupied_rows) == 10


def test_mutation_leaves_batch_norm_statistics_unchanged():
    settings = compose_settings(
        "algo=erl",
        "env.id=toy_envs:Sticky-v0",
        "network.target=modules:InputBatchNorm",
        "workers=1",
    )
    with closing(create_context_from_settings(settings)) as context:
        params = context.sample_initial_params()
        search = NoveltySearch(context, settings.algo, params)
        search.run_generation(params)
    state = search.state_dict()
    actors = state["actors"][state["ranking"][: state["entry_count"]]]
    is_mutated = (actors != params[:, : actors.shape[1]]).any(0)
    statistics_columns = np.r_[*context.architecture.batch_norm_slices]
    assert np.flatnonzero(~is_mutated.numpy()).tolist() == statistics_columns.tolist() != []
