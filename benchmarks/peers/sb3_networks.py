"""RecurrentPPO, MaskablePPO and CnnPolicy at the settings of `preset=classic`.

Usage: sb3_networks.py recurrent|masked|pong ITERATIONS TORCH_THREADS serial|processes DEVICE

The rate excludes the first iteration.
"""

import json
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import gymnasium as gym
import torch
import yaml
from sb3_contrib import MaskablePPO, RecurrentPPO
from sb3_contrib.common.wrappers import ActionMasker
from stable_baselines3 import PPO
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecNormalize

ROOT = Path(__file__).parents[2]
WIDTH = 64

sys.path.append(str(ROOT))  # For the envs in `experiments.tasks`.


class DenseEncoder(BaseFeaturesExtractor):
    """One ReLU layer, like the encoder of `network=gru`."""

    def __init__(self, observation_space):
        """Create the layer for a one-dimensional `Box`."""
        super().__init__(observation_space, WIDTH)
        self.layer = torch.nn.Linear(observation_space.shape[0], WIDTH)

    def forward(self, observations):
        """Encode a batch of observations."""
        return self.layer(observations).relu()


def create_masked_taxi():
    """Create Taxi with the `action_masks` method that MaskablePPO needs."""
    return ActionMasker(gym.make("Taxi-v4"), lambda env: env.unwrapped.action_mask(env.unwrapped.s))


class Workload(NamedTuple):
    """How the peer runs one workload. `network` names the equivalent choice in this library."""

    algorithm_class: type
    policy_name: str
    env_factory: Callable[[], gym.Env]
    network: str
    policy_kwargs: dict


WORKLOADS = {
    "recurrent": Workload(
        algorithm_class=RecurrentPPO,
        policy_name="MlpLstmPolicy",
        env_factory=lambda: gym.make("experiments.tasks:PendulumNoVel-v0"),
        network="gru",
        policy_kwargs={
            "lstm_hidden_size": WIDTH,
            "shared_lstm": True,
            "enable_critic_lstm": False,
            "net_arch": [WIDTH],
            "features_extractor_class": DenseEncoder,
        },
    ),
    "masked": Workload(
        algorithm_class=MaskablePPO,
        policy_name="MlpPolicy",
        env_factory=create_masked_taxi,
        network="mlp",
        policy_kwargs={},
    ),
    "pong": Workload(
        algorithm_class=PPO,
        policy_name="CnnPolicy",
        env_factory=lambda: gym.make("experiments.tasks:StackedPong-v0"),
        network="cnn",
        policy_kwargs={},
    ),
}


def load_classic_settings(network):
    """Read the `algo` settings of `algo=ppo preset=classic` for a network."""
    preset = yaml.safe_load((ROOT / "conf/preset/ppo/classic.yaml").read_bytes())
    if network == "mlp":
        return preset["algo"]
    return preset["algo"] | preset["_when_"][f"network={network}"]["algo"]


workload_name, iterations, thread_count, vectorization, device = sys.argv[1:]
torch.set_num_threads(int(thread_count))
torch.distributions.Distribution.set_default_validate_args(False)
workload = WORKLOADS[workload_name]
settings = load_classic_settings(workload.network)

env_factories = [workload.env_factory] * settings["num_envs"]
if vectorization == "serial":
    envs = DummyVecEnv(env_factories)
else:
    envs = SubprocVecEnv(env_factories, "fork")
envs = VecNormalize(envs, norm_obs=workload_name == "recurrent")
model = workload.algorithm_class(
    workload.policy_name,
    envs,
    n_steps=settings["horizon"],
    batch_size=settings["batch_size"],
    n_epochs=settings["epochs"],
    gamma=settings["gamma"],
    gae_lambda=settings["gae_lambda"],
    ent_coef=settings["entropy_coef"],
    policy_kwargs=workload.policy_kwargs | {"optimizer_kwargs": {"fused": True}},
    seed=0,
    device=device,
)
model.learn(1)  # Runs one whole iteration.

steps_per_iteration = model.num_timesteps
start_time = time.perf_counter()
model.learn((int(iterations) - 1) * steps_per_iteration, reset_num_timesteps=False)
seconds = time.perf_counter() - start_time
print(json.dumps({"rate": (model.num_timesteps - steps_per_iteration) / seconds}))
envs.close()
