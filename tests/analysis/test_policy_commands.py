"""The commands that use a saved policy: `eval`, `play` and `export`."""

from pathlib import Path

import imageio.v2 as imageio
import numpy as np
import onnxruntime
import pytest
import toy_envs
from gymnasium import spaces
from helpers import get_small_overrides, train_quickly

from hybrid_search import cli

SHORT_RUN_OVERRIDES = [*get_small_overrides("ppo"), "stop.max_iterations=3", "network.init=torch"]


def train_short_run(env, *overrides):
    return train_quickly("ppo", env, *SHORT_RUN_OVERRIDES, *overrides, run_dir="run")


def test_eval_reproduces_final_return(capsys):
    summary = train_short_run("pendulum").summary
    cli.main(["eval", "run", "--episodes", "3"])
    assert f"return {summary['final_return']:.1f} ±" in capsys.readouterr().out


@pytest.mark.parametrize("video_path", ["out.mp4", "videos/out.gif"])
def test_video_is_recorded_without_display(video_path, monkeypatch):
    monkeypatch.delenv("DISPLAY", raising=False)
    train_short_run("pendulum", "env.max_episode_steps=7")
    cli.main(["play", "run", "--video", video_path])
    frames = imageio.mimread(video_path)
    assert len(frames) == 8
    assert not np.array_equal(frames[0], frames[-1])


@pytest.mark.parametrize(
    ("action_kind", "observation_kind"),
    [("asymmetric", "dict"), ("multi_discrete", "image"), ("binary_with_start", "vector")],
)
def test_onnx_model_matches_policy(action_kind, observation_kind):
    policy = train_short_run(
        "gym",
        "env.id=toy_envs:ConfigurableSpaces-v0",
        f"env.kwargs.action={action_kind}",
        f"env.kwargs.observation={observation_kind}",
    ).policy
    cli.main(["export", "run", "policy.onnx"])
    env = toy_envs.ConfigurableSpaces(action_kind, observation_kind)
    observations = [env.reset(seed=seed)[0] for seed in range(9)]
    flat_observations = np.float32(
        [spaces.flatten(env.observation_space, observation) for observation in observations]
    )
    session = onnxruntime.InferenceSession("policy.onnx")
    (actions,) = session.run(None, {"observation": flat_observations})
    np.testing.assert_allclose(actions, list(map(policy, observations)), atol=1e-5)
    assert all(env.action_space.contains(action) for action in actions)
    assert b"hybrid_search/" not in Path("policy.onnx").read_bytes()


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("eval nowhere", "not a run directory"),
        ("resume nowhere", "not a run directory"),
        ("export nowhere p.onnx", "no policy"),
        ("export run p.pt", "must end in .onnx"),
        ("play run --video out.avi", "must end in .mp4 or .gif"),
        ("play run", "cannot be recorded"),
        ("resume run env.kwargs.after_steps=1", "a run with env.kwargs.after_steps=unset, not 1"),
        ("resume run algo.clip=0.5", "a run with algo.clip=0.2"),
    ],
)
def test_invalid_command_exits_with_message(command_line, message, capsys):
    train_short_run("gym", "env.id=toy_envs:Sticky-v0")
    with pytest.raises(SystemExit, match="2"):
        cli.main(command_line.split())
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("observation", [np.zeros(5), np.zeros((2, 3)), np.full(3, np.nan)])
def test_policy_rejects_invalid_observation(observation):
    policy = train_short_run("pendulum").policy
    with pytest.raises(ValueError, match="observation"):
        policy(observation)
