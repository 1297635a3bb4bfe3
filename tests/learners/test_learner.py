"""`PpoLearner` as an algorithm uses it: members, state and limits."""

import copy

import numpy as np
import pytest
import torch
from helpers import compose_settings, get_small_overrides
from ppo_reference import open_learner

from hybrid_search.envs.descriptor import open_env
from hybrid_search.errors import ConfigError
from hybrid_search.learners.ppo.memory import MAX_IMAGE_COUNT, validate_image_count

# These settings give the learner every optional part of its state.
STATEFUL_OVERRIDES = [
    "algo=ppo",
    "env=pendulum",
    *get_small_overrides("ppo"),
    "algo.reuse_rollouts=2",
    "algo.max_clip_fraction=0.01",
    "algo.epochs=4",
    "optimizer.lr=0.05",
]


def run_iterations(learner, context, parameters, iteration_count):
    for _ in range(iteration_count):
        context.begin_iteration(0.0)
        learner.begin_iteration()
        parameters = learner.train(parameters)
    return parameters


def to_numpy_state(state):
    """Return a deep copy of a state dict, with its tensors as arrays."""
    if isinstance(state, dict):
        return {key: to_numpy_state(value) for key, value in state.items()}
    return state.numpy().copy() if isinstance(state, torch.Tensor) else copy.deepcopy(state)


def test_member_result_is_independent_of_other_members_parameters():
    def train_pair(second_member_scale):
        overrides = ["algo=ppo", "preset=classic", "compile=false", "algo.horizon=16"]
        with open_learner(*overrides, member_count=2) as (learner, context):
            parameters = context.sample_initial_params()
            members = torch.cat([parameters, second_member_scale * parameters])
            return learner(members, iterations=2)

    baseline = train_pair(1.0)
    modified = train_pair(-30.0)
    assert torch.equal(baseline[0], modified[0])
    assert not torch.equal(baseline[1], modified[1])


def test_restored_learner_continues_identically():
    with open_learner(*STATEFUL_OVERRIDES) as (learner, context):
        parameters = run_iterations(learner, context, context.sample_initial_params(), 3)
        learner_state = to_numpy_state(learner.state_dict())
        context_state = to_numpy_state(context.state_dict())
        expected = run_iterations(learner, context, parameters, 2)
    assert learner_state["lr_scale"] < 1

    with open_learner(*STATEFUL_OVERRIDES) as (learner, context):
        learner.load_state_dict(learner_state)
        context.load_state_dict(context_state)
        assert learner.has_restored_episodes
        assert torch.equal(run_iterations(learner, context, parameters, 2), expected)


def test_take_over_copies_training_state_but_not_envs():
    with (
        open_learner(*STATEFUL_OVERRIDES) as (source, source_context),
        open_learner(*STATEFUL_OVERRIDES) as (destination, _),
    ):
        parameters = source_context.sample_initial_params()
        run_iterations(source, source_context, parameters, 3)
        expected = to_numpy_state(source.state_dict())
        assert expected.keys() == {"optimizer", "lr_scale", "reward_stats", "history", "collector"}
        expected["collector"] = to_numpy_state(destination.state_dict()["collector"])

        destination.take_over(source)
        run_iterations(source, source_context, parameters, 1)  # The copy shares no array.
        np.testing.assert_equal(to_numpy_state(destination.state_dict()), expected)


def test_state_without_rollout_history_is_rejected():
    with open_learner(*STATEFUL_OVERRIDES) as (learner, _):
        state = learner.state_dict()
        del state["history"]
        with pytest.raises(KeyError, match="history"):
            learner.load_state_dict(state)


def test_rollout_with_too_many_images_is_rejected():
    overrides = ["env.id=rich_envs:PixelLocation-v0", "network=cnn", "algo.num_envs=8"]
    settings = compose_settings("algo=ppo", "algo.horizon=127", *overrides)
    layout = open_env(settings.env).with_network_layout(settings.network).observation_layout
    max_member_count = MAX_IMAGE_COUNT // (8 * 128)
    validate_image_count(layout, settings.algo, max_member_count)
    with pytest.raises(ConfigError, match=r"Reduce algo\.horizon or algo\.num_envs"):
        validate_image_count(layout, settings.algo, max_member_count + 1)
