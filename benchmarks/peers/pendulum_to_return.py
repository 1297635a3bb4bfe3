"""A peer's PPO with its published settings for Pendulum, until ten episodes average -200.

Usage: pendulum_to_return.py stable_baselines3|sbx|rltools SEED

Stable-Baselines3 and SBX have RL Zoo's settings, except that SBX lacks gSDE. RLtools has those of
its Python example. Each iteration is 4,096 steps. The rate covers the whole training, including
the evaluations.
"""

import importlib
import json
import sys
import time

import gymnasium as gym
import numpy as np

MAX_ITERATIONS = 75
ENV_COUNT = 4
HORIZON = 1024
STEPS_PER_ITERATION = ENV_COUNT * HORIZON
TARGET_RETURN = -200
EVALUATION_EPISODES = 10
EPISODE_LENGTH = 200

library = sys.argv[1]
seed = int(sys.argv[2])


def create_env():
    """Create Pendulum. RLtools expects actions from -1 to 1."""
    env = gym.make("Pendulum-v1")
    if library == "rltools":
        env = gym.wrappers.RescaleAction(env, np.float32(-1), np.float32(1))
    return env


class RltoolsAgent:
    """RLtools' PPO."""

    def __init__(self):
        """Compile the algorithm, or load it from RLtools' cache."""
        from rltools import PPO

        self._state = PPO(
            create_env,
            interface_name="published_pendulum",
            enable_evaluation=False,
            ACTION_ENTROPY_COEFFICIENT=0.0,
            N_EPOCHS=2,
            GAMMA=0.9,
            BATCH_SIZE=256,
            ON_POLICY_RUNNER_STEPS_PER_ENV=HORIZON,
            N_ENVIRONMENTS=ENV_COUNT,
            STEP_LIMIT=MAX_ITERATIONS,
        ).State(seed)

    def run_iteration(self):
        """Collect one rollout, and update the policy."""
        self._state.step()

    def predict_actions(self, observations):
        """Return an action for each observation."""
        return [self._state.action(observation) for observation in observations]


class StableBaselinesAgent:
    """The PPO of Stable-Baselines3 or of SBX."""

    def __init__(self):
        """Create the model and its envs."""
        from stable_baselines3.common.env_util import make_vec_env

        hyperparams = {"n_steps": HORIZON, "gamma": 0.9, "learning_rate": 1e-3, "seed": seed}
        if library == "stable_baselines3":
            hyperparams |= {"use_sde": True, "sde_sample_freq": 4}
        ppo_class = importlib.import_module(library).PPO
        self._model = ppo_class("MlpPolicy", make_vec_env(create_env, ENV_COUNT), **hyperparams)

    def run_iteration(self):
        """Collect one rollout, and update the policy."""
        self._model.learn(STEPS_PER_ITERATION, reset_num_timesteps=False)

    def predict_actions(self, observations):
        """Return the deterministic action for each observation."""
        actions, _ = self._model.predict(np.array(observations), deterministic=True)
        return actions


def evaluate_agent(agent, envs, iteration):
    """Run one episode in each env, on seeds that depend on `iteration`, and average the returns."""
    first_seed = 10_000 * seed + len(envs) * iteration
    observations = [env.reset(seed=first_seed + index)[0] for index, env in enumerate(envs)]
    reward_sum = 0.0
    for _ in range(EPISODE_LENGTH):
        actions = agent.predict_actions(observations)
        for index, (env, action) in enumerate(zip(envs, actions, strict=True)):
            observations[index], reward, *_ = env.step(action)
            reward_sum += reward
    return reward_sum / len(envs)


def main():
    """Train until the target or `MAX_ITERATIONS`, and print the result as JSON."""
    agent = RltoolsAgent() if library == "rltools" else StableBaselinesAgent()
    evaluation_envs = [create_env() for _ in range(EVALUATION_EPISODES)]
    start_time = time.perf_counter()
    for iteration in range(1, MAX_ITERATIONS + 1):
        agent.run_iteration()
        has_reached_target = evaluate_agent(agent, evaluation_envs, iteration) >= TARGET_RETURN
        if has_reached_target:
            break
    seconds = time.perf_counter() - start_time
    rate = STEPS_PER_ITERATION * iteration / seconds
    print(json.dumps({"rate": rate, "training": seconds, "reached": bool(has_reached_target)}))


if __name__ == "__main__":
    main()
