"""Cloning a Stable-Baselines3 model, as docs/guides/warm_start.md shows it: `make test-envs`."""

import re
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT
from stable_baselines3 import PPO

import hybrid_search
from hybrid_search.storage.code_version import CodeChangedError

OVERRIDES = ["workers=1", "stop.max_iterations=1", "eval.episodes=1", "eval.final_episodes=1"]
SHORT_CLONING = ["cloning.max_env_steps=20", "cloning.updates_per_round=1"]


def create_model(seed):
    return PPO("MlpPolicy", "Pendulum-v1", seed=seed, device="cpu")


def train_clone(teacher, *overrides):
    return hybrid_search.train(
        "ppo", "Pendulum-v1", [*OVERRIDES, *overrides], "run", quiet=True, init_from=teacher
    )


def test_guide_clones_saved_model_and_detects_another(monkeypatch):
    page = (ROOT / "docs/guides/warm_start.md").read_text("utf-8")
    source = re.search(r"# sb3_teacher.py\n(.*?)```", page, re.DOTALL)[1]
    Path("sb3_teacher.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    model = create_model(seed=0)
    model.policy.action_net.weight.data *= 100  # An untrained model's actions are almost 0.
    model.save("ppo_pendulum.zip")

    overrides = ["optimizer.lr=1e-9", "cloning.max_env_steps=1024"]
    policy = train_clone("sb3_teacher:predict", *overrides).policy
    env = policy.create_env()
    observations = np.array([env.reset(seed=seed)[0] for seed in range(50)])
    expected_actions, _ = model.predict(observations, deterministic=True)
    assert (
        np.mean((policy.batch(observations) - expected_actions) ** 2) < expected_actions.var() / 4
    )

    create_model(seed=1).save("ppo_pendulum.zip")
    with pytest.raises(CodeChangedError, match=r"ppo_pendulum\.zip changed"):
        train_clone("sb3_teacher:predict", *overrides)


def test_predict_method_of_another_model_is_another_run():
    model = create_model(seed=0)
    summary = train_clone(model.predict, *SHORT_CLONING).summary
    assert train_clone(model.predict, *SHORT_CLONING).summary == summary
    with pytest.raises(CodeChangedError, match="callable:predict changed"):
        train_clone(create_model(seed=1).predict, *SHORT_CLONING)


def test_policy_of_another_run_is_a_teacher():
    def train_source(seed):
        overrides = [*OVERRIDES, f"seed={seed}"]
        return hybrid_search.train("es", "Pendulum-v1", overrides, f"{seed}", quiet=True).policy

    policy = train_source(seed=0)
    summary = train_clone(policy, *SHORT_CLONING).summary
    assert train_clone(policy, *SHORT_CLONING).summary == summary
    with pytest.raises(CodeChangedError, match="callable:Policy changed"):
        train_clone(train_source(seed=1), *SHORT_CLONING)
