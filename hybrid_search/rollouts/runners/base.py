"""The base class of env runners."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import closing

import numpy as np

from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.observations import PolicyInput
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.envs.trace import is_deterministic
from hybrid_search.rollouts.inference import CpuPolicy
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.types import (
    EpisodeOptions,
    EpisodeResults,
    Rollout,
    RolloutSampler,
    SamplerState,
)


class EnvRunner(ABC):
    """Runs an env within one process: the training process, a local worker or a cluster's worker.

    Samplers are addressed by ID, so that an executor can drive them from another process.
    """

    def __init__(
        self,
        descriptor: EnvDescriptor,
        parallel_env_count: int,
        thread_count: int,
        step_counter: StepCounter,
    ) -> None:
        """Create a runner without samplers.

        Args:
            descriptor: The env.
            parallel_env_count: The number of instances that run whole episodes in lockstep.
            thread_count: The number of threads for EnvPool and compiled envs.
            step_counter: The counter to which all calls of the env's `step` are added.
        """
        self._descriptor = descriptor
        self._parallel_env_count = parallel_env_count
        self._thread_count = thread_count
        self._step_counter = step_counter
        self._samplers: dict[Hashable, RolloutSampler] = {}
        self._deferred_pixels: list[np.ndarray] = []
        self._env_updates: list[str] = []

    @abstractmethod
    def run_episodes(
        self,
        policy: PolicyParams,
        members: np.ndarray,
        seeds: np.ndarray,
        options: EpisodeOptions,
    ) -> EpisodeResults:
        """Run whole episodes with deterministic actions.

        Args:
            policy: The parameters of the members.
            members: The member that runs each episode, `[episodes]`.
            seeds: The env seed of each episode, `[episodes]`.
            options: What to record, and where to truncate.

        Returns:
            The results, in the order of `seeds`.

        Raises:
            EndlessEpisodeError: If an env without a time limit reaches `MAX_EPISODE_STEPS`.
            DivergenceError: If an observation, a reward or the policy's output is not finite.
        """

    @abstractmethod
    def create_sampler(
        self, sampler_id: Hashable, members: np.ndarray, seeds: np.ndarray, hidden_size: int
    ) -> None:
        """Create a sampler and its envs.

        Args:
            sampler_id: The key by which later calls refer to the sampler.
            members: The member that acts in each env, `[envs]`.
            seeds: The seed of each env's first episode, `[envs]`.
            hidden_size: The size of the policy's hidden state, or 0 if it is not recurrent.
        """

    @abstractmethod
    def close(self) -> None:
        """Close all env instances. The runner remains usable, and then creates new instances."""

    def replace_env_updates(self, start: int, entries: Sequence[str]) -> None:
        """Replace the log of env updates from index `start` on.

        Each instance applies new entries before its next step. Removing entries requires `close`.
        """
        self._env_updates[start:] = entries

    def close_sampler(self, sampler_id: Hashable) -> None:
        """Discard a sampler and close its envs."""
        del self._samplers[sampler_id]

    def warm_up(self, policy: PolicyParams) -> None:
        """Compile or load the kernels that `policy` needs, by calling them on zero envs."""
        inputs = PolicyInput.create_empty(
            row_count=0,
            layout=self._descriptor.observation_layout,
            mask_size=0,
            hidden_size=policy.architecture.gru_hidden_size,
        )
        cpu_policy = CpuPolicy(policy, inputs)
        no_indices = np.zeros(0, np.int64)
        env_actions = np.zeros((0, 0))
        cpu_policy.act_deterministic(no_indices, no_indices, cpu_policy.empty_moments, env_actions)
        empty_buffer = np.zeros((0, 0, 0), np.float32)
        cpu_policy.sample_actions(
            members=no_indices,
            step=0,
            noise=empty_buffer,
            dist_params=empty_buffer,
            actions=empty_buffer,
            env_actions=env_actions,
        )

    def collect_rollout(
        self, sampler_id: Hashable, policy: PolicyParams, noise: np.ndarray
    ) -> Rollout:
        """Call `RolloutSampler.collect_rollout` on a sampler."""
        return self._samplers[sampler_id].collect_rollout(policy, noise)

    def collect_rollout_without_pixels(
        self, sampler_id: Hashable, policy: PolicyParams, noise: np.ndarray
    ) -> Rollout:
        """Collect a rollout, and keep its images for `pop_env_pixels`.

        A message between processes is copied in transit. Sending the images one env at a time
        keeps those copies small.
        """
        rollout = self.collect_rollout(sampler_id, policy, noise)
        pixels = rollout.inputs.pixels
        self._deferred_pixels = list(pixels) if pixels.size else []
        return rollout.with_pixels(pixels[..., :0].copy())

    def pop_env_pixels(self) -> np.ndarray:
        """Return the next env's images of the last rollout, `[horizon + 1, pixel_count]`."""
        return self._deferred_pixels.pop(0)

    def get_sampler_state(self, sampler_id: Hashable) -> SamplerState:
        """Return a sampler's state dict."""
        return self._samplers[sampler_id].state_dict()

    def load_sampler_state(self, sampler_id: Hashable, state: SamplerState) -> bool:
        """Load a sampler's state dict, and return whether all of its episodes were restored."""
        sampler = self._samplers[sampler_id]
        sampler.load_state_dict(state)
        return sampler.has_restored_episodes

    def ping(self) -> None:  # noqa: B027
        """Do nothing. A reply to this call shows that a worker has imported the env's modules."""

    def is_env_consistent(self) -> bool:
        """Return whether the env reproduces the trace that the training process recorded.

        A worker imports the env's modules again, so it lacks anything that the user's script set
        in them, such as a class attribute. An env without a comparable trace counts as consistent.
        """
        descriptor = self._descriptor
        if descriptor.backend == "envpool":
            return True
        with closing(descriptor.create_instance(self._step_counter)) as instance:
            if descriptor.fingerprint["trace"] is None:
                return True
            return is_deterministic(instance, descriptor.spaces, descriptor.trace)

    def has_state_leak(self) -> bool:
        """Return whether an instance's past episodes have changed how it responds."""
        return False
