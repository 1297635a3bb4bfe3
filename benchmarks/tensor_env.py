"""Gymnasium's Pendulum as a vector env whose arrays stay on a GPU, as Isaac Lab's do."""

import math

import gymnasium as gym
import torch
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

MAX_TORQUE = 2
MAX_ANGULAR_VELOCITY = 8


class TensorPendulum(VectorEnv):
    """Pendulum on torch tensors. All sub-envs are truncated and reset at the same step."""

    def __init__(self, num_envs=1, device="cuda", max_episode_steps=200):
        """Create `num_envs` pendulums whose state is on `device`."""
        self.num_envs = num_envs
        self.device = device
        self.max_episode_steps = max_episode_steps
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        reference_env = gym.make("Pendulum-v1")
        self.single_observation_space = reference_env.observation_space
        self.single_action_space = reference_env.action_space
        self.observation_space = batch_space(reference_env.observation_space, num_envs)
        self.action_space = batch_space(reference_env.action_space, num_envs)
        self.generator = torch.Generator(device)
        self.all_false = torch.zeros(num_envs, dtype=torch.bool, device=device)

    def _get_observations(self):
        return torch.stack([self.angle.cos(), self.angle.sin(), self.angular_velocity], 1)

    def reset(self, *, seed=None, options=None):
        """Give every pendulum a random angle and angular velocity."""
        if seed is not None:
            self.generator.manual_seed(seed)
        uniforms = torch.rand(2, self.num_envs, generator=self.generator, device=self.device)
        unit_angle, self.angular_velocity = uniforms * 2 - 1
        self.angle = math.pi * unit_angle
        self.step_count = 0
        return self._get_observations(), {}

    def step(self, actions):
        """Apply `[num_envs, 1]` torques, or autoreset if the previous step ended the episodes."""
        if self.step_count == self.max_episode_steps:
            observations, info = self.reset()
            return observations, torch.zeros_like(self.angle), self.all_false, self.all_false, info
        torque = actions[:, 0].clamp(-MAX_TORQUE, MAX_TORQUE)
        wrapped_angle = (self.angle + math.pi) % math.tau - math.pi
        cost = wrapped_angle**2 + 0.1 * self.angular_velocity**2 + 0.001 * torque**2
        angular_velocity = self.angular_velocity + 0.75 * self.angle.sin() + 0.15 * torque
        self.angular_velocity = angular_velocity.clamp(-MAX_ANGULAR_VELOCITY, MAX_ANGULAR_VELOCITY)
        self.angle = self.angle + 0.05 * self.angular_velocity
        self.step_count += 1
        truncated = ~self.all_false if self.step_count == self.max_episode_steps else self.all_false
        return self._get_observations(), -cost, self.all_false, truncated, {}


gym.register("TensorPendulum-v0", vector_entry_point=TensorPendulum, max_episode_steps=200)
