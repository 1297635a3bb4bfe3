"""Non-finite values and exceptions during training."""

import numpy as np
import pytest
from helpers import QUICK_OVERRIDES, get_small_overrides, run_command, train_quickly

from hybrid_search import load_policy
from hybrid_search.errors import DivergenceError
from hybrid_search.storage.run_directory import RunDirectory

STICKY = ["env.id=toy_envs:Sticky-v0", "optimizer.schedule=null"]
RUN = RunDirectory("run")


@pytest.mark.parametrize("algo", ["ppo", "es"])
@pytest.mark.parametrize("value", ["nan", "inf"])
@pytest.mark.parametrize("quantity", ["observation", "reward"])
def test_non_finite_env_output_stops_the_run_and_keeps_the_checkpoint(
    algo, value, quantity, monkeypatch
):
    def train_until(iteration_count):
        # With one-step episodes, a resume has no steps to replay.
        overrides = [*STICKY, *get_small_overrides(algo), "env.max_episode_steps=1"]
        budget = f"stop.max_iterations={iteration_count}"
        return train_quickly(algo, "gym", *overrides, budget, run_dir="run")

    train_until(2)
    checkpoint_bytes = RUN.checkpoint_path.read_bytes()
    monkeypatch.setenv("TOY_FAILURE", f"{value}_{quantity}")
    with pytest.raises(DivergenceError, match=f"iteration 3: .*{quantity} that is not finite"):
        train_until(4)
    assert RUN.checkpoint_path.read_bytes() == checkpoint_bytes
    assert not RUN.summary_path.exists()
    assert quantity in RUN.read_failure()
    assert np.isfinite(load_policy("run", best=False).parameters).all()

    monkeypatch.delenv("TOY_FAILURE")
    assert train_until(4).summary["iterations"] == 4
    assert RUN.read_failure() is None


@pytest.mark.parametrize("algo", ["ppo", "es"])
def test_non_finite_observation_within_an_episode_never_becomes_an_action(algo):
    overrides = ["env.kwargs.failure=nan_observation", "env.kwargs.after_steps=3", "workers=2"]
    with pytest.raises(DivergenceError, match="an observation that is not finite"):
        train_quickly(algo, "gym", *STICKY, *get_small_overrides(algo), *overrides)


@pytest.mark.parametrize(
    ("algo", "overrides", "message"),
    [
        ("ppo", [*STICKY, "env.kwargs.failure=huge_reward"], "loss is not finite"),
        ("ppo", ["optimizer=sgd", "optimizer.lr=1e20"], "not finite"),
        ("es", ["optimizer.lr=1e38"], "finite"),
    ],
)
def test_diverged_run_has_no_summary_or_policy(algo, overrides, message):
    with pytest.raises(DivergenceError, match=message):
        train_quickly(algo, None, *get_small_overrides(algo), *overrides, run_dir="run")
    assert not RUN.summary_path.exists()
    assert not RUN.policy_path.exists()


@pytest.mark.parametrize("worker_count", [1, 2])
def test_exception_in_the_env_prints_the_user_traceback(worker_count):
    process = run_command(
        "algo=es", *QUICK_OVERRIDES, *STICKY, "env.kwargs.failure=raise", f"workers={worker_count}"
    )
    assert process.returncode == 1
    assert 'toy_envs.py", line' in process.stderr
    assert "ZeroDivisionError: the user's own bug" in process.stderr
