"""Action masks are found through wrappers, frame stacks and nesting."""

from functools import partial

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
from gymnasium import spaces, wrappers
from gymnasium.vector import SyncVectorEnv, VectorWrapper
from helpers import compose_settings, get_small_overrides, run_plain_episodes, train_quickly
from rich_envs import MaskedChoice

from hybrid_search.analysis.export import export_onnx
from hybrid_search.envs.descriptor import open_env
from hybrid_search.envs.masks import MaskConverter
from hybrid_search.envs.observation_masks import create_mask_extractor

SMALL_RUN = [*get_small_overrides("ppo"), "stop.max_iterations=2"]
# Only one of its two actions is legal, and the other one raises.
create_observed_env = partial(MaskedChoice, "observation", action_count=2)


class LegalFlagsWrapper(VectorWrapper):
    def action_masks(self):
        return np.stack(self.unwrapped.get_attr("legal_flags"))


def create_nested_env():
    env = create_observed_env()
    nested_space = spaces.Tuple([spaces.Dict(agent=env.observation_space)])
    return wrappers.TransformObservation(env, lambda inner: ({"agent": inner},), nested_space)


def create_stacked_env():
    return wrappers.FrameStackObservation(create_observed_env(), 3)


def create_flattened_env():
    return wrappers.FlattenObservation(create_stacked_env())


def create_wrapped_vector_env():
    env = SyncVectorEnv([partial(MaskedChoice, "nowhere", action_count=2)] * 2)
    return wrappers.vector.ClipReward(LegalFlagsWrapper(env), 0, 1)


ENV_FACTORIES = {
    "stacked": create_stacked_env,
    "nested": create_nested_env,
    "flattened": create_flattened_env,
    "filtered": lambda: wrappers.FilterObservation(create_observed_env(), ["view"]),
    "vector wrapper": create_wrapped_vector_env,
    "stacked sub-envs": lambda: SyncVectorEnv([create_stacked_env] * 2),
    "flattened sub-envs": lambda: SyncVectorEnv([create_flattened_env] * 2),
    "flattened vector env": lambda: wrappers.vector.FlattenObservation(
        SyncVectorEnv([create_stacked_env] * 2)
    ),
}


@pytest.mark.parametrize("name", ENV_FACTORIES)
def test_training_and_evaluation_take_only_legal_actions(name):
    result = train_quickly("ppo", ENV_FACTORIES[name], *SMALL_RUN)
    assert result.metrics[-1]["train_return"] == result.summary["final_return"] == 4


@pytest.mark.parametrize("name", ["stacked", "nested"])
def test_loaded_policy_reads_mask_from_observation(name):
    policy = train_quickly("ppo", ENV_FACTORIES[name], *SMALL_RUN).policy
    assert run_plain_episodes(ENV_FACTORIES[name](), policy, range(5)) == [4] * 5


@pytest.mark.parametrize("name", ["flattened", "vector wrapper"])
def test_settings_of_earlier_runs_leave_hidden_masks_unused(name):
    settings = compose_settings("env=gym", "env.id=factory/env").env
    settings = settings.model_copy(update={"find_hidden_masks": None})
    with pytest.raises(AssertionError, match="is illegal"):
        open_env(settings, ENV_FACTORIES[name])


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        ([[1, 0, 0], [0, 1, 1]], [0, 1, 1]),
        ([1, 0, 0, 0, 1, 1], [0, 1, 1]),
        ([[1, 0], [0, 1], [0, 1]], [0, 1, 1]),
        ([[1, 0, 0], [0, 1, 0], [1, 1, 0]], [1, 1, 0]),
    ],
)
def test_last_frame_is_selected_on_any_stacking_axis(stack, expected):
    space = spaces.Dict(action_mask=spaces.MultiBinary(np.shape(stack)))
    extract_mask = create_mask_extractor(space, spaces.Discrete(3))
    assert extract_mask({"action_mask": np.array(stack)}).tolist() == expected


def test_masks_of_several_agents_follow_order_of_actions():
    agent_space = spaces.Dict(action_mask=spaces.MultiBinary(2))
    observation_space = spaces.Dict([("blue", agent_space), ("red", agent_space)])
    action_space = spaces.Dict([("red", spaces.Discrete(2)), ("blue", spaces.Discrete(2))])
    extract_mask = create_mask_extractor(observation_space, action_space)
    observation = {"blue": {"action_mask": [1, 0]}, "red": {"action_mask": [0, 1]}}
    assert extract_mask(observation).tolist() == [0, 1, 1, 0]


class Squad(gym.Env):
    """A 2×2 grid of units. Each has one legal action, or none if it is inactive."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.MultiDiscrete([[2, 3], [2, 3]])

    def _sample_observation(self):
        self.legal_actions = self.np_random.integers(-1, self.action_space.nvec)
        return np.zeros(1, np.float32)

    def action_masks(self):
        return tuple(
            (np.int8(np.arange(2) == left), np.int8(np.arange(3) == right))
            for left, right in self.legal_actions
        )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.step_count = 0
        return self._sample_observation(), {}

    def step(self, action):
        reward = float(np.array_equal(action, self.legal_actions.clip(0)))
        self.step_count += 1
        return self._sample_observation(), reward, self.step_count == 5, False, {}


@pytest.mark.parametrize("factory", [Squad, lambda: SyncVectorEnv([Squad] * 2)])
def test_ragged_mask_with_empty_components_trains(factory):
    result = train_quickly("ppo", factory, *SMALL_RUN)
    assert result.metrics[-1]["train_return"] == result.summary["final_return"] == 5
    assert result.metrics[-1]["entropy"] == 0
    mask = (([0, 1], [0, 0, 0]), ([0, 0], [0, 0, 1]))
    assert result.policy(np.zeros(1), mask).tolist() == [[1, 0], [0, 2]]


def test_filling_empty_component_leaves_mask_of_env_unchanged():
    mask = np.array([0, 0, 0, 1], bool)
    assert MaskConverter(spaces.MultiDiscrete([2, 2])).convert_mask(mask).tolist() == [1, 0, 0, 1]
    assert not mask[0]


@pytest.mark.slow
def test_exported_policy_takes_first_category_of_empty_component(tmp_path):
    export_onnx(train_quickly("ppo", Squad, *SMALL_RUN).policy, tmp_path / "policy.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    inputs = {
        "observation": np.zeros((1, 1), np.float32),
        "action_mask": np.array([[0, 1, 0, 0, 0, 0, 0, 0, 0, 1]], bool),
    }
    assert session.run(None, inputs)[0].tolist() == [[[1, 0], [0, 2]]]


def test_masks_of_two_players_are_not_joined():
    player_space = spaces.Dict(action_mask=spaces.MultiBinary(4))
    observation_space = spaces.Dict(player=player_space, opponent=player_space)
    assert create_mask_extractor(observation_space, spaces.Discrete(4)) is None
