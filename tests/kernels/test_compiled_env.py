"""`CompiledEnv`: its Gymnasium API, its generator, its fused rollouts, its cache and its errors."""

import copy
import subprocess
import sys
from functools import partial
from pathlib import Path

import gymnasium as gym
import numba
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from helpers import ROOT, get_small_overrides, read_run_output, read_training_output, train_quickly

from hybrid_search import CompiledEnv
from hybrid_search.errors import ConfigError, DivergenceError, EnvError
from hybrid_search.tasks.deep_sea import DeepSea

PENDULUM_ID = "pendulum:CompiledPendulum-v0"
ONE_PPO_ITERATION = [*get_small_overrides("ppo"), "stop.max_iterations=1"]


@pytest.fixture(autouse=True)
def add_examples_to_path(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")


def create_env(reset, step, state_size=1, action_space=None):
    env = CompiledEnv(
        reset,
        step,
        state_size=state_size,
        observation_space=gym.spaces.Box(-9, 9, (state_size,), np.float64),
        action_space=action_space or gym.spaces.Discrete(2),
    )
    return gym.wrappers.TimeLimit(env, 5)


def sample_state(state, random):
    state[0] = random.random()
    state[1] = random.normal()
    state[2] = random.integers(0, 10)
    state[3:] = random.uniform(-1.0, 1.0, 2)


def step_randomly(state, action, random):
    sample_state(state, random)
    return np.sum(action * state[:2]), state[0] > 0.8


def create_stochastic_env():
    action_space = gym.spaces.MultiDiscrete([2, 3], start=[0, -1])
    return create_env(sample_state, step_randomly, state_size=5, action_space=action_space)


def test_pendulum_example_and_its_copy_match_gymnasium():
    env = gym.make(PENDULUM_ID, gravity=7.0)
    reference_env = gym.make("Pendulum-v1", g=7.0)
    check_env(env.unwrapped, skip_render_check=True)
    for seed in (0, 2**40):
        observation, _ = env.reset(seed=seed)
        expected_observation, _ = reference_env.reset(seed=seed)
        np.testing.assert_array_equal(observation, expected_observation)
        env_copy = copy.deepcopy(env)
        for action in np.float32(np.random.default_rng(seed).uniform(-2, 2, (30, 1))):
            observation, reward, *_ = env.step(action)
            expected_observation, expected_reward, *_ = reference_env.step(action)
            np.testing.assert_allclose(observation, expected_observation, rtol=1e-3)
            np.testing.assert_allclose(reward, expected_reward, rtol=1e-3)
            _, copy_reward, *_ = env_copy.step(action)
            assert copy_reward == reward


def test_random_argument_matches_numpy_generator():
    env = create_stochastic_env()
    expected_state = np.zeros(5)
    for seed in (0, 1, 2**31 + 5, 2**62):
        rng = np.random.default_rng(seed)
        observations = [env.reset(seed=seed)[0]]
        observations += [env.step([0, 0])[0] for _ in range(4)]
        for observation in observations:
            sample_state(expected_state, rng)
            np.testing.assert_array_equal(observation, expected_state)


@pytest.mark.parametrize("env_override", [f"env.id={PENDULUM_ID}", "env=u_wall", "env=deep_sea"])
def test_fused_rollouts_match_python_stepping(env_override):
    overrides = [
        env_override,
        "env.max_episode_steps=11",
        *get_small_overrides("alt_ppo"),
        "stop.max_iterations=4",
    ]
    for backend in ("auto", "gymnasium"):
        train_quickly("alt_ppo", None, *overrides, f"env.backend={backend}", run_dir=backend)
    fused_output = read_run_output("auto")
    python_output = read_run_output("gymnasium")
    assert fused_output.summary["backend"] == "compiled"
    assert python_output.summary["backend"] == "gymnasium"
    assert fused_output.metrics == python_output.metrics
    assert fused_output.policy_bytes == python_output.policy_bytes


def test_env_generator_is_unchanged_by_resume_and_thread_count(monkeypatch):
    monkeypatch.setattr("hybrid_search.rollouts.sharding.MIN_SECONDS_PER_THREAD", 1e-9)

    def run_es_ppo(*overrides, run_dir):
        return train_quickly(
            "es_ppo",
            create_stochastic_env,
            *get_small_overrides("es_ppo"),
            "optimizer.schedule=null",
            "es_optimizer.schedule=null",
            *overrides,
            run_dir=run_dir,
        )

    result = run_es_ppo("stop.max_iterations=4", run_dir="uninterrupted")
    assert result.summary["backend"] == "compiled"
    run_es_ppo("stop.max_iterations=2", run_dir="resumed")
    run_es_ppo("stop.max_iterations=4", "workers=2", run_dir="resumed")
    assert read_training_output("resumed") == read_training_output("uninterrupted")


def test_checkpoint_from_python_stepping_resumes_in_the_fused_loop():
    def run_ppo(iteration_count, run_dir):
        overrides = [*get_small_overrides("ppo"), "optimizer.schedule=null"]
        budget = f"stop.max_iterations={iteration_count}"
        return train_quickly("ppo", "u_wall", *overrides, budget, run_dir=run_dir)

    run_ppo(4, "uninterrupted")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("hybrid_search.envs.instance._is_plain_compiled_env", lambda env: False)
        assert run_ppo(2, "resumed").summary["backend"] != "compiled"
    assert run_ppo(4, "resumed").summary["backend"] == "compiled"
    assert read_training_output("resumed") == read_training_output("uninterrupted")


def test_wrapper_and_overridden_step_are_not_bypassed():
    class ConstantRewardDeepSea(DeepSea):
        def step(self, action):
            observation, _, terminated, truncated, info = super().step(action)
            return observation, 1.0, terminated, truncated, info

    episode_length = 14
    subclass_result = train_quickly("ppo", ConstantRewardDeepSea, *ONE_PPO_ITERATION)
    assert subclass_result.summary["final_return"] == episode_length
    wrapper_override = "env.wrappers=[{name:ClipReward,kwargs:{min_reward:1}}]"
    wrapper_result = train_quickly("ppo", "deep_sea", wrapper_override, *ONE_PPO_ITERATION)
    assert wrapper_result.summary["final_return"] == episode_length


# Prints the reward before and after a global changes, and "compiling" for each cache miss.
REWARD_SCRIPT = """
import gymnasium as gym

import reward_module
from hybrid_search import CompiledEnv
from hybrid_search._kernels import dynamics

compile_env_function = dynamics.compile_env_function

def log_and_compile(*arguments):
    print("compiling")
    compile_env_function(*arguments)

dynamics.compile_env_function = log_and_compile

def reset(state):
    pass

def step(state):
    return reward_module.compute_reward(), False

for _ in range(2):
    space = gym.spaces.Box(0, 1)
    env = CompiledEnv(reset, step, state_size=1, observation_space=space, action_space=space)
    env.reset()
    print(env.step([0])[1])
    reward_module.REWARDS[0] += 1
"""


def run_reward_script(reward_expression):
    """Return the rewards that `REWARD_SCRIPT` prints, and whether it compiled anything."""
    Path("reward_module.py").write_text(
        "import numpy\n"
        "REWARDS = numpy.array([1.0])\n"
        f"def compute_reward(): return {reward_expression}\n"
    )
    lines = subprocess.check_output([sys.executable, "-B", "-c", REWARD_SCRIPT], text=True).split()
    rewards = [float(line) for line in lines if line != "compiling"]
    return rewards, "compiling" in lines


@pytest.mark.slow
def test_compilation_is_reused_until_code_or_a_global_changes(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_SEARCH_CACHE", str(tmp_path / "cache"))
    assert run_reward_script("REWARDS[0]") == ([1, 2], True)
    assert run_reward_script("REWARDS[0]") == ([1, 2], False)
    assert run_reward_script("-REWARDS[0]") == ([-1, -2], True)


REWARD_TABLE = {"step": 1.0}


def reset_to_zeros(state):
    pass


def look_up_reward():
    return REWARD_TABLE["step"]


def read_global_dict(state):
    return look_up_reward(), False


def call_unknown_method(state):
    return state.summ(), False


def return_only_reward(state):
    return 1.0


def declare_unknown_parameter(state, torque):
    return 1.0, False


def index_out_of_bounds(state, action):
    return state[action + 1], False


def divide_by_zero(state):
    return 1 / state[0], False


COMPILATION_ERROR = r"test_compiled_env.py:\d+ cannot be compiled: "


@pytest.mark.parametrize(
    ("step", "error_type", "message"),
    [
        (
            read_global_dict,
            ConfigError,
            COMPILATION_ERROR + r".*'REWARD_TABLE'.*\n +return REWARD_TABLE",
        ),
        (call_unknown_method, ConfigError, COMPILATION_ERROR + r".*'summ'.*\n +return state.summ"),
        (return_only_reward, ConfigError, r"step returns float64.*\(reward, terminated\)"),
        (declare_unknown_parameter, ConfigError, "`torque`, but only state, action, random are"),
        (index_out_of_bounds, EnvError, r"step at test_compiled_env.py:\d+\) raised IndexError"),
        (divide_by_zero, DivergenceError, "a reward that is not finite"),
    ],
)
def test_invalid_step_function_gives_a_short_error(step, error_type, message):
    with pytest.raises(error_type, match=message) as error_info:
        train_quickly("ppo", lambda: create_env(reset_to_zeros, step), *ONE_PPO_ITERATION)
    assert len(str(error_info.value).splitlines()) <= 3


def write_flat_index(state, action):
    state.flat[int(action[0])] = 5.0
    return 0.0, False


def read_strided_flat_index(state, action):
    state[:] = np.arange(4.0)
    return state[::2].flat[int(action[0])], False


def divide_integers(state, action):
    quotient = 7
    quotient //= int(action[0])
    return quotient + 7 % int(action[1]) + divmod(7, int(action[2]))[0], False


def reset_and_step(step, action):
    env = create_env(reset_to_zeros, step, 4, gym.spaces.Box(-9, 9, (3,)))
    env.reset(seed=0)
    _, reward, *_ = env.step(np.array(action, np.float32))
    return reward, env.unwrapped.state.tolist()


def test_flat_index_is_checked_and_may_be_negative():
    assert reset_and_step(write_flat_index, [-1, 0, 0]) == (0, [0, 0, 0, 5])
    assert reset_and_step(read_strided_flat_index, [-1, 0, 0]) == (2, [0, 1, 2, 3])
    for step, index in [
        (write_flat_index, 4),
        (write_flat_index, -5),
        (read_strided_flat_index, 2),
    ]:
        with pytest.raises(EnvError, match="IndexError"):
            reset_and_step(step, [index, 0, 0])


def test_integer_division_by_zero_raises():
    reward, _ = reset_and_step(divide_integers, [2, 4, -2])
    assert reward == 7 // 2 + 7 % 4 + 7 // -2
    for divisors in 1 - np.eye(3):
        with pytest.raises(EnvError, match="ZeroDivisionError"):
            reset_and_step(divide_integers, divisors)


def test_cfunc_with_another_closure_is_compiled_again():
    for factor in (2.0, 5.0):
        multiply = numba.cfunc("float64(float64)")(lambda value: value * factor)  # noqa: B023
        reward, _ = reset_and_step(lambda state: (multiply(1.0), False), [0, 0, 0])  # noqa: B023
        assert reward == factor


def train_on_goal(goal_offset, backend):
    def sample_goal(state, random):
        state[0] = goal_offset + random.uniform(-1.0, 1.0)

    def reward_goal_sign(state, action):
        return action * (state[0] - goal_offset), False

    overrides = [*get_small_overrides("es"), "stop.max_iterations=3"]
    create_goal_env = partial(create_env, sample_goal, reward_goal_sign)
    if backend == "gymnasium":
        return train_quickly("es", lambda: gym.Wrapper(create_goal_env()), *overrides)
    return train_quickly("es", lambda: create_goal_env(), *overrides)


def test_constant_float64_feature_gets_no_offset():
    result = train_on_goal(0.0, "compiled")
    assert result.summary["backend"] == "compiled"
    assert result.policy.observation_offset is None


def test_fused_loop_subtracts_the_offset_of_a_timestamp():
    fused_result = train_on_goal(1.7e9, "compiled")
    python_result = train_on_goal(1.7e9, "gymnasium")
    assert fused_result.summary["backend"] == "compiled"
    assert python_result.summary["backend"] == "gymnasium"
    assert fused_result.policy.observation_offset == pytest.approx([1.7e9], abs=1)
    assert fused_result.policy.is_equivalent_to(python_result.policy)
