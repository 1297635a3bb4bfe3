"""`make test-envs`: third-party envs, set up as their docs say, compared with a plain loop."""

import ctypes.util
import importlib
from collections.abc import Callable
from typing import NamedTuple

import gymnasium as gym
import imageio.v2 as imageio
import numpy as np
import pytest
from helpers import read_run_output, run_plain_episodes

import hybrid_search
from hybrid_search import cli
from hybrid_search.rollouts.episode_seeds import sample_final_seeds

FINAL_EPISODE_COUNT = 6


def create_atari_env():
    env = gym.wrappers.AtariPreprocessing(gym.make("ale_py:ALE/SpaceInvaders-v5", frameskip=1))
    return gym.wrappers.FrameStackObservation(env, 4)


def create_minigrid_env():
    wrappers = importlib.import_module("minigrid.wrappers")
    return wrappers.ImgObsWrapper(gym.make("MiniGrid-Empty-Random-5x5-v0"))


def create_minatar_env():
    if "MinAtar/Breakout-v1" not in gym.registry:
        importlib.import_module("minatar.gym").register_envs()
    return gym.make("MinAtar/Breakout-v1")


def create_popgym_env():
    wrappers = importlib.import_module("popgym.wrappers")
    return wrappers.PreviousAction(importlib.import_module("popgym.envs").RepeatPreviousEasy())


class EnvCase(NamedTuple):
    """One third-party env.

    Attributes:
        factory: Builds the env as its own users do.
        overrides: The same env as settings, or None to train on `factory`.
        max_env_steps: The training budget.
        is_slow: Whether its steps are too slow for periodic evaluation.
    """

    factory: Callable[[], gym.Env]
    overrides: list[str] | None
    max_env_steps: int
    is_slow: bool = False


ENV_CASES = {
    "mujoco": EnvCase(
        factory=lambda: gym.make("Hopper-v5"),
        overrides=["env.id=Hopper-v5"],
        max_env_steps=20_000,
    ),
    "ale": EnvCase(
        factory=create_atari_env,
        overrides=[
            "env.id=ale_py:ALE/SpaceInvaders-v5",
            "env.kwargs.frameskip=1",
            "env.wrappers=[AtariPreprocessing,{name:FrameStackObservation,kwargs:{stack_size:4}}]",
            "env.train_wrappers=[{name:ClipReward,kwargs:{min_reward:-1,max_reward:1}}]",
        ],
        max_env_steps=2_000,
        is_slow=True,
    ),
    "minigrid": EnvCase(
        factory=create_minigrid_env,
        overrides=[
            "env.id=minigrid:MiniGrid-Empty-Random-5x5-v0",
            "env.wrappers=[minigrid.wrappers:ImgObsWrapper]",
        ],
        max_env_steps=30_000,
    ),
    "highway": EnvCase(
        factory=lambda: gym.make("highway_env:highway-fast-v0", config={"vehicles_count": 5}),
        overrides=["env.id=highway_env:highway-fast-v0", "env.kwargs.config.vehicles_count=5"],
        max_env_steps=1_000,
        is_slow=True,
    ),
    "popgym": EnvCase(
        factory=create_popgym_env,
        overrides=[
            "env.id=popgym:popgym-RepeatPreviousEasy-v0",
            "env.wrappers=[popgym.wrappers:PreviousAction]",
        ],
        max_env_steps=10_000,
    ),
    "minatar": EnvCase(factory=create_minatar_env, overrides=None, max_env_steps=20_000),
}
ALGORITHM_OVERRIDES = {"ppo": ["algo.horizon=64", "compile=false"], "es": ["algo.population=4"]}


@pytest.mark.parametrize("algo", ALGORITHM_OVERRIDES)
@pytest.mark.parametrize("env_name", ENV_CASES)
def test_final_return_matches_plain_loop(env_name, algo):
    case = ENV_CASES[env_name]
    overrides = [
        *(case.overrides or []),
        *ALGORITHM_OVERRIDES[algo],
        f"stop.max_env_steps={case.max_env_steps}",
        "stop.allow_overshoot=true",  # One ES iteration may exceed the budget of a slow env.
        f"eval.final_episodes={FINAL_EPISODE_COUNT}",
        "eval.episodes=1",
    ]
    if case.is_slow:
        overrides.append("eval.every_steps=1e6")
    if env_name == "minigrid" and algo == "es":  # Few deterministic policies reach the goal.
        overrides += ["algo.population=64", "algo.sigma2=0.1", "stop.max_env_steps=1e5"]

    def train_with_workers(worker_count):
        factory = None if case.overrides else case.factory
        return hybrid_search.train(
            algo, factory, [*overrides, f"workers={worker_count}"], quiet=True
        )

    result = train_with_workers(2)
    summary = result.summary
    seeds = sample_final_seeds(0, summary["final_episodes"])
    for summary_key, use_best in (("final_return", False), ("best_return", True)):
        policy = hybrid_search.load_policy(result.folder, best=use_best)
        with case.factory() as env:
            returns = run_plain_episodes(env, policy, seeds)
        assert summary[summary_key] == pytest.approx(np.mean(returns))
    assert summary["best_return"] != 0
    assert summary["episodes_cut_at"] is None
    assert summary["repeatable"] == (env_name != "minatar")
    if summary["repeatable"]:
        assert read_run_output(train_with_workers(1).folder) == read_run_output(result.folder)


def import_object(reference):
    module_name, _, attribute_name = reference.partition(":")
    return getattr(importlib.import_module(module_name), attribute_name)


def get_module_params(policy):
    layer = policy.architecture.layout.module
    return policy.parameters[0, layer.offset : layer.end]


@pytest.mark.parametrize(
    ("env_name", "extractor_name", "has_weights"),
    [
        ("FakeImageEnv", "NatureCNN", True),
        ("SimpleMultiObsEnv", "CombinedExtractor", True),
        ("BitFlippingEnv", "CombinedExtractor", False),  # It only flattens this env's vectors.
    ],
)
def test_sb3_extractors_train_and_export_on_sb3_envs(env_name, extractor_name, has_weights):
    env_class = import_object(f"stable_baselines3.common.envs:{env_name}")
    extractor_class = import_object(f"stable_baselines3.common.torch_layers:{extractor_name}")
    overrides = [
        "algo.horizon=16",
        "algo.epochs=1",
        "optimizer.schedule=null",
        "workers=1",
        "eval.final_episodes=2",
        "eval.episodes=1",
    ]

    def create_env():
        # FakeImageEnv's rewards are all 0, which gives no gradient.
        return gym.wrappers.TransformReward(env_class(), lambda reward: reward + 1)

    def train_until(iteration_count):
        all_overrides = [*overrides, f"stop.max_iterations={iteration_count}"]
        result = hybrid_search.train(
            "ppo", create_env, all_overrides, "run", quiet=True, network=extractor_class
        )
        return hybrid_search.load_policy(result.folder, best=False)

    # The second call resumes the run, so any difference comes from the second update.
    first_policy = train_until(1)
    policy = train_until(2)
    assert np.isfinite(policy.parameters).all()
    assert not np.array_equal(policy.parameters, first_policy.parameters)
    if has_weights:
        assert not np.array_equal(get_module_params(policy), get_module_params(first_policy))

    cli.main(["export", "run", "policy.onnx"])
    env = env_class()
    observation, _ = env.reset()
    assert env.action_space.contains(policy(observation))


@pytest.mark.parametrize(
    ("space_name", "env_kwargs", "category_sizes"),
    [
        ("Discrete", {"dim": 20, "n_invalid_actions": 15}, [20]),
        ("MultiDiscrete", {"dims": [3, 4], "n_invalid_actions": 3}, [3, 4]),
        ("MultiBinary", {"dims": 4, "n_invalid_actions": 2}, [2, 2, 2, 2]),
    ],
)
def test_sb3_contrib_masks_are_applied(space_name, env_kwargs, category_sizes):
    class LegalActionCheck(gym.Wrapper):
        def step(self, action):
            flag_indices = np.cumsum([0, *category_sizes[:-1]]) + action
            assert np.array(self.env.action_masks())[flag_indices].all()
            return super().step(action)

    env_class = import_object(f"sb3_contrib.common.envs:InvalidActionEnv{space_name}")
    overrides = ["stop.max_iterations=2", "compile=false", "workers=1", "eval.final_episodes=2"]
    result = hybrid_search.train(
        "ppo", lambda: LegalActionCheck(env_class(**env_kwargs)), overrides, quiet=True
    )
    assert result.policy.architecture.action.is_masked


def test_mujoco_video_without_display_renders_or_names_missing_library(monkeypatch, capsys):
    monkeypatch.delenv("DISPLAY", raising=False)
    overrides = ["env.id=Hopper-v5", "stop.max_iterations=1", "eval.final_episodes=1"]
    hybrid_search.train("es", None, overrides, "run", quiet=True)
    if any(ctypes.util.find_library(name) for name in ("OSMesa", "EGL")):
        cli.main(["play", "run"])
        last_frame = imageio.mimread("run/episode.mp4")[-1]
        assert np.ptp(last_frame) > 0
    else:
        with pytest.raises(SystemExit, match="2"):
            cli.main(["play", "run"])
        assert "libosmesa6" in capsys.readouterr().err
