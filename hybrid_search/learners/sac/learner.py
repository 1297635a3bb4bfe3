"""The SAC training loop: collect steps into the replay buffer, then run the due updates."""

import math
from collections import defaultdict
from statistics import fmean
from typing import Self

from torch import Tensor

from hybrid_search._utils.state import StateDict
from hybrid_search.errors import ConfigError, DivergenceError
from hybrid_search.learners.base import Learner, suggest_stable_settings
from hybrid_search.learners.collector import RolloutCollector
from hybrid_search.learners.optimizers import compute_learning_rate
from hybrid_search.learners.replay.buffer import ReplayBuffer, create_row_dtype
from hybrid_search.learners.replay.return_scale import ReturnScale
from hybrid_search.learners.replay.segments import iter_segments
from hybrid_search.learners.sac.optimizer import SacOptimizer
from hybrid_search.learners.sac.validation import (
    reserve_memory,
    validate_action_space,
    validate_step_budget,
)
from hybrid_search.rollouts.types import Segment
from hybrid_search.runtime.context import RunContext
from hybrid_search.settings.optimizer import OptimizerSettings
from hybrid_search.settings.sac import SacSettings


class SacLearner(Learner):
    """Trains one policy with SAC, on its own steps and on any episodes that it is given.

    Args:
        context: The run's network, envs, counters and random streams.
        settings: SAC's settings.
        optimizer_settings: The optimizer, its learning rate and its schedule.
        use_kernel: Whether to run the updates in the compiled kernel where that is possible.
        is_warm_start: Whether the policy comes from `init_from`, so the critics must catch up.

    Attributes:
        optimizer: Holds the critics, and runs the updates.
        buffer: The replay buffer.

    Raises:
        ConfigError: If the actions do not suit SAC, or its buffers would not fit in memory.
    """

    def __init__(
        self,
        context: RunContext,
        settings: SacSettings,
        optimizer_settings: OptimizerSettings,
        *,
        use_kernel: bool,
        is_warm_start: bool,
    ) -> None:
        self._context = context
        self._settings = settings
        self._optimizer_settings = optimizer_settings
        architecture = context.architecture
        validate_action_space(context, settings)
        warmup_steps = settings.count_warmup_steps(is_warm_start=is_warm_start)
        validate_step_budget(context, settings, warmup_steps)
        row_dtype = create_row_dtype(architecture.observation, architecture.action.size)
        reserve_memory(context, settings, row_dtype)

        self.buffer = ReplayBuffer(row_dtype, settings.buffer_size)
        # Each env is one stream of segments, and the episodes of `add_episode` are the last.
        self._return_scale = ReturnScale(stream_count=settings.num_envs + 1)
        self._collector = RolloutCollector(context, 1, settings.num_envs, settings.horizon)
        self.optimizer = SacOptimizer(
            context,
            settings,
            optimizer_settings,
            use_kernel=use_kernel,
            actor_delay=int(settings.updates_per_step * (warmup_steps - settings.learning_starts)),
        )
        self.variables = self.optimizer.variables
        self.train_return: float | None = None
        self.episode_count = 0

    def train(
        self,
        parameters: Tensor,
        iterations: int = 1,
        fresh_optimizer: bool = False,  # noqa: FBT001, FBT002
        *,
        progress: float | None = None,
        gamma: float | None = None,
        observe: bool = True,
        lr_factor: float = 1,
    ) -> Tensor:
        """Collect a rollout and update, `iterations` times. `Learner.train` has the arguments.

        Raises:
            ConfigError: If `parameters` has more than one member.
            DivergenceError: If a loss is not finite.
            StepBudgetExhaustedError: If the run has no steps left for a rollout.
        """
        if len(parameters) != 1:
            raise ConfigError(f"a SAC learner trains one policy, and was given {len(parameters)}.")
        context = self._context
        settings = self._settings
        actor_params = self.optimizer.state.actor.params
        actor_params.copy_(parameters)
        if fresh_optimizer:
            self.optimizer.reset_moments()
        if progress is None:
            progress = context.counters.progress
        if gamma is None:
            gamma = settings.gamma
        lr = lr_factor * compute_learning_rate(self._optimizer_settings, progress)

        metric_values: defaultdict[str, list[float]] = defaultdict(list)
        return_sum = 0.0
        self.episode_count = 0
        for remaining_count in range(iterations, 0, -1):
            horizon = context.step_budget.allocate_horizon(
                settings.num_envs, settings.horizon, remaining_count
            )
            collected = self._collector.collect_rollout(
                actor_params, horizon, gamma, update_obs_stats=observe
            )
            return_sum += collected.return_sum
            self.episode_count += collected.episode_count
            for env_index in range(settings.num_envs):
                for segment in iter_segments(collected.rollout, env_index):
                    self._add_segment(segment, env_index, gamma)
            for name, value in self._run_due_updates(lr, gamma).items():
                metric_values[name].append(value)

        metrics = context.metrics.values
        metrics |= {name: fmean(values) for name, values in metric_values.items()}
        self.train_return = return_sum / self.episode_count if self.episode_count else None
        if self.train_return is not None:
            metrics["train_return"] = self.train_return
        return actor_params.clone()

    def add_episode(self, episode: Segment) -> None:
        """Add another policy's episode to the buffer. The next `train` runs its updates."""
        self._add_segment(episode, self._settings.num_envs, self._settings.gamma)

    def _add_segment(self, segment: Segment, stream_index: int, gamma: float) -> None:
        self.buffer.add_segment(segment)
        if self._settings.normalize_rewards:
            self._return_scale.add_segment(segment, stream_index, gamma)

    def _run_due_updates(self, lr: float, gamma: float) -> dict[str, float]:
        """Keep the updates at `algo.updates_per_step`, and return the metrics of any that ran."""
        settings = self._settings
        step_count = self.buffer.added_step_count - settings.learning_starts
        due_count = math.floor(settings.updates_per_step * step_count) - self.optimizer.update_count
        if due_count <= 0:
            return {}
        statistics = self.optimizer.run_updates(
            self.buffer,
            due_count,
            lr=lr,
            gamma=gamma,
            reward_scale=self.reward_scale,
        )
        if not math.isfinite(sum(statistics.values())):
            raise DivergenceError(f"SAC's loss is not finite. {suggest_stable_settings(settings)}")
        return statistics | {"lr": lr}

    @property
    def reward_scale(self) -> float:
        """The divisor of rewards, which is the unit of the critics' values."""
        return self._return_scale.compute_scale()

    @property
    def is_compiled(self) -> bool:
        """Whether the updates run in the compiled kernel."""
        return self.optimizer.is_compiled

    @property
    def has_restored_episodes(self) -> bool:
        """False if `load_state_dict` had to replace an unfinished episode by a new one."""
        return self._collector.has_restored_episodes

    def begin_iteration(self) -> None:
        """Do nothing. The reward scale follows the buffer, and is applied when sampling."""

    def scale_input_weights(self, weight_factors: Tensor) -> None:
        """Scale the weights of the critics, and of their targets, that read the observation."""
        self.optimizer.scale_input_weights(weight_factors)

    def take_over(self, other: Self) -> None:
        """Copy the critics, the temperature, the optimizers, the buffer and its reward scale."""
        self._load_training_state(other._get_training_state())

    def state_dict(self) -> StateDict:
        """Return everything that an exact resume needs."""
        return self._get_training_state() | {"collector": self._collector.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        self._load_training_state(state)
        self._collector.load_state_dict(state["collector"])

    def _get_training_state(self) -> StateDict:
        """Return the state that belongs with the parameters, as opposed to the envs."""
        return {
            "optimizer": self.optimizer.state_dict(),
            "buffer": self.buffer.state_dict(),
            "return_scale": self._return_scale.state_dict(),
        }

    def _load_training_state(self, state: StateDict) -> None:
        self.optimizer.load_state_dict(state["optimizer"])
        self.buffer.load_state_dict(state["buffer"])
        self._return_scale.load_state_dict(state["return_scale"])
