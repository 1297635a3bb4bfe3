"""Any Gymnasium env either trains, or is rejected with a message that names the setting."""

import itertools
import shutil
import sys

import gymnasium as gym
import numpy as np
import pytest
import toy_envs
from helpers import (
    ROOT,
    get_small_overrides,
    mark_slow_except,
    read_run_output,
    run_command,
    run_plain_episodes,
    train_quickly,
)

from hybrid_search import load_policy
from hybrid_search.envs.actions import ActionTransform, create_action_converter
from hybrid_search.envs.spaces import (
    create_observation_flattener,
    deserialize_space,
    serialize_space,
)
from hybrid_search.errors import ConfigError
from hybrid_search.rollouts.episode_seeds import sample_final_seeds
from hybrid_search.rollouts.policy_params import OBSERVATION_CLIP

ACTION_NAMES = [name for name in toy_envs.ACTION_SPACES if name != "unsupported"]
OBSERVATION_NAMES = [name for name in toy_envs.OBSERVATION_SPACES if name != "unsupported"]
SHORT_RUN = [*get_small_overrides("max_ppo"), "stop.max_iterations=2"]


def compute_reference_action(policy, observation):
    """Run a tanh MLP policy in plain NumPy, on Gymnasium's own flattening of the observation."""
    architecture = policy.architecture
    activations = gym.spaces.flatten(policy.observation_space, observation).astype(float)
    mean, inv_std = policy.scaling
    activations = np.clip((activations - mean) * inv_std, -OBSERVATION_CLIP, OBSERVATION_CLIP)
    for layer in architecture.layout.actor:
        # The last row holds the biases.
        matrix = policy.parameters[0, layer.offset : layer.end].reshape(-1, layer.output_size)
        outputs = np.append(activations, 1) @ matrix
        activations = np.tanh(outputs)

    layout = architecture.action
    boundaries = np.cumsum([layout.binary_dim, *layout.category_sizes])
    binary_logits, *category_logits, means = np.split(outputs, boundaries)
    if architecture.squash:
        means = np.tanh(means)
    categories = [logits.argmax() for logits in category_logits]
    flat_action = np.concatenate([binary_logits > 0, categories, means])
    transform = ActionTransform.from_space(policy.action_space)
    env_action = (transform.offset + transform.scale * flat_action).clip(
        transform.low, transform.high
    )
    return create_action_converter(policy.action_space)(env_action)


@pytest.mark.parametrize(
    ("action_name", "observation_name"),
    list(zip(ACTION_NAMES, itertools.cycle(OBSERVATION_NAMES), strict=False)),
)
def test_policy_trained_on_any_spaces_matches_numpy_reference(action_name, observation_name):
    env_id = "toy_envs:ConfigurableSpaces-v0"
    result = train_quickly(
        "max_ppo",
        "gym",
        f"env.id={env_id}",
        f"env.kwargs.action={action_name}",
        f"env.kwargs.observation={observation_name}",
        *SHORT_RUN,
        "network.activation=tanh",
        # Without squashing, training would push a single bounded action to a constant: its bound.
        f"network.squash={action_name == 'scalar'}",
        # Large weights make even a discrete action depend on the observation.
        "algo.sigma2=0.1",
        "algo.scale_noise=false",
    )
    policy = load_policy(result.folder, best=False)
    env = gym.make(env_id, action=action_name, observation=observation_name)

    distinct_actions = set()
    for seed in range(50):
        observation, _ = env.reset(seed=seed)
        action = policy(observation)
        assert env.action_space.contains(action)
        flat_action = gym.spaces.flatten(env.action_space, action)
        expected_action = compute_reference_action(policy, observation)
        expected_flat_action = gym.spaces.flatten(env.action_space, expected_action)
        np.testing.assert_allclose(flat_action, expected_flat_action, atol=1e-3)
        distinct_actions.add(tuple(flat_action))
    assert len(distinct_actions) > 1

    returns = run_plain_episodes(env, policy, sample_final_seeds(0, 3))
    assert result.summary["final_return"] == pytest.approx(np.mean(returns))


@pytest.mark.parametrize("name", OBSERVATION_NAMES)
def test_deserialized_space_flattens_like_original(name):
    space = toy_envs.OBSERVATION_SPACES[name]
    flatten_observation = create_observation_flattener(deserialize_space(serialize_space(space)))
    space.seed(0)
    for _ in range(20):
        observation = space.sample()
        expected = gym.spaces.flatten(space, observation)
        assert flatten_observation(observation).tolist() == expected.tolist()


def test_kwargs_and_wrappers_apply_in_workers():
    wrappers = [
        "toy_envs:ScaledReward",
        "{name:toy_envs:ScaledReward,kwargs:{factor:5}}",
        "TimeAwareObservation",
    ]
    result = train_quickly(
        "max_ppo",
        "gym",
        "env.id=toy_envs:Probe-v0",
        "env.kwargs={length:3,reward:constant}",
        f"env.wrappers=[{','.join(wrappers)}]",
        *SHORT_RUN,
        "workers=2",
    )
    assert result.summary["final_return"] == result.metrics[-1]["train_return"] == 3 * 2 * 5
    assert result.policy.architecture.observation.feature_dim == 3


def test_wrapped_cartpole_uses_gymnasium_backend():
    overrides = ["env.wrappers=[toy_envs:ScaledReward]", "stop.max_iterations=1"]
    assert train_quickly("es", "cartpole", *overrides).summary["backend"] == "gymnasium"


@pytest.mark.slow
@pytest.mark.parametrize("env", mark_slow_except(["bipedal_walker"], ["acrobot", "bipedal_walker"]))
def test_reused_instances_give_same_run_as_new_instances(env):
    overrides = [*SHORT_RUN, "env.max_episode_steps=150", "algo.episodes=6", "algo.sigma2=1.0"]
    with_reuse = train_quickly("max_ppo", env, *overrides, "env.reuse_instances=true")
    without_reuse = train_quickly("max_ppo", env, *overrides, "env.reuse_instances=false")
    assert read_run_output(with_reuse.folder) == read_run_output(without_reuse.folder)
    assert with_reuse.summary["repeatable"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("env.id=LunarLandr-v3", "env.id=LunarLandr-v3: .*Did you mean: `LunarLander`"),
        ("env.id=LunarLander-v2", "env.id=LunarLander-v2: .*LunarLander-v3"),
        ("env.id=no_module:Env-v0", "no module 'no_module'.*PYTHONPATH"),
        ("env.id=Ant-v5", "env.id=Ant-v5: .*mujoco"),
        (
            "env.id=toy_envs:ConfigurableSpaces-v0 env.kwargs.action=unsupported",
            "action space contains Text.*wrapper",
        ),
        (
            "env.id=toy_envs:ConfigurableSpaces-v0 env.kwargs.observation=unsupported",
            "Sequence.*wrapper",
        ),
        ("env.id=Pendulum-v1 env.kwargs.gravity=3", "env.kwargs={gravity:3}.*takes render_mode, g"),
        ("env.id=Pendulum-v1 env.wrappers=[Nope]", "env.wrappers=Nope"),
        (
            "env.id=Pendulum-v1 env.wrappers=[TimeLimit]",
            "env.wrappers=TimeLimit.*max_episode_steps",
        ),
        ("env.id=Pendulum-v1 env.wrappers=[NormalizeObservation]", "algo.normalize_observations"),
        ("env.id=Pendulum-v1 env.kwargs.g=3 env.backend=envpool", "kwargs.g. It takes.*version"),
        ("env.id=toy_envs:Sticky-v0 env.backend=envpool", "envpool does not have"),
        (
            "env.id=Acrobot-v1 network.initial_std=0.5",
            "network.initial_std=0.5 would have no effect",
        ),
        ("algo.population=1e9", "algo.population=1000000000 .* GiB"),
        ("algo.horizon=1e11", "algo.horizon=100000000000.* GiB"),
        ("network.hidden=[1e6,1e6]", r"network.hidden=\[1000000,1000000\] .* GiB"),
        ("eval.final_episodes=1e12", "eval.final_episodes=1000000000000"),
    ],
)
def test_invalid_run_is_rejected_before_any_file_is_written(
    overrides, message, tmp_path, monkeypatch
):
    monkeypatch.setitem(sys.modules, "mujoco", None)  # The benchmarks install it.
    with pytest.raises(ConfigError, match=message):
        train_quickly("max_ppo", None, *overrides.split(), run_dir="run")
    assert not (tmp_path / "run").exists()


def test_cuda_without_gpu_is_rejected(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    with pytest.raises(ConfigError, match=r"device=cuda.*Use device=cpu"):
        train_quickly("es", "cartpole", "device=cuda")


def test_missing_envpool_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "envpool", None)
    with pytest.raises(ConfigError, match=r"pip install '.\[envpool\]'"):
        train_quickly("es", "bipedal_walker", "preset=tuned")


@pytest.mark.slow
def test_ppo_learns_example_env_from_working_directory(tmp_path):
    shutil.copy(ROOT / "examples/corridor.py", tmp_path)
    process = run_command(
        "algo=ppo",
        "env.id=corridor:Corridor-v0",
        "env.kwargs.length=6",
        "stop.max_env_steps=8e3",
        "optimizer.lr=5e-3",
        "compile=false",
        "workers=2",
        "hydra.run.dir=run",
    )
    assert process.returncode == 0, process.stderr
    assert read_run_output("run").summary["final_return"] >= -6
    assert process.stdout.splitlines()[-1] == f"run directory: {tmp_path / 'run'}"
    assert "\r" not in process.stderr
