"""The PPO training loop: collect a rollout, compute advantages, update, apply the controllers."""

import math
from collections import Counter
from typing import NamedTuple, Self

from torch import Tensor

from hybrid_search._utils.state import StateDict
from hybrid_search.errors import DivergenceError
from hybrid_search.learners.base import Learner, suggest_stable_settings
from hybrid_search.learners.collector import CollectorOutput, RolloutCollector
from hybrid_search.learners.optimizers import compute_learning_rate
from hybrid_search.learners.ppo.advantages import AdvantageEstimator, TrainingData
from hybrid_search.learners.ppo.buffer import RolloutHistoryBuffer, Transitions
from hybrid_search.learners.ppo.controllers import adapt_lr_scale, clamp_log_std
from hybrid_search.learners.ppo.critic import CriticEvaluator
from hybrid_search.learners.ppo.loss import STATISTIC_NAMES, LossFunction, ppo_loss
from hybrid_search.learners.ppo.memory import reserve_memory, validate_image_count
from hybrid_search.learners.ppo.normalization import normalize_rewards
from hybrid_search.learners.ppo.optimizer import PpoOptimizer
from hybrid_search.learners.ppo.schedules import compute_gae_lambda, compute_gamma
from hybrid_search.runtime.context import RunContext
from hybrid_search.runtime.normalization import RunningMeanStd
from hybrid_search.settings.algo import RefineSettings
from hybrid_search.settings.optimizer import OptimizerSettings


class _IterationResult(NamedTuple):
    """The metrics of one PPO iteration, and the episodes that ended in it."""

    metrics: dict[str, float]
    return_sum: float
    episode_count: int


class PpoLearner(Learner):
    """Trains each member of a population with PPO, in envs of its own.

    Members share nothing but the normalization statistics and, with `algo.reuse_rollouts`, their
    rollouts. The constructor draws the envs' seeds from `context.rng`.

    Args:
        context: The run's network, envs, counters and random streams.
        settings: PPO's settings, in which disabled schedules are None.
        optimizer_settings: The optimizer, its learning rate and its schedule.
        member_count: The number of parameter vectors that `train` takes.
        use_kernel: Whether to run the update in the compiled kernel where that is possible.
        bptt_length: The consecutive steps in a training sequence, or 1 without a GRU.
        loss: The per-sample loss.

    Attributes:
        optimizer: Runs the epochs of minibatches.
        parameters: The `[members, P]` tensor that acts and that `optimizer` updates in place.

    Raises:
        ConfigError: If the rollouts would not fit in memory, or `loss` has the wrong shape.
    """

    def __init__(
        self,
        context: RunContext,
        settings: RefineSettings,
        optimizer_settings: OptimizerSettings,
        *,
        member_count: int,
        use_kernel: bool,
        bptt_length: int,
        loss: LossFunction = ppo_loss,
    ) -> None:
        self._context = context
        self._settings = settings
        self._optimizer_settings = optimizer_settings
        self._member_count = member_count
        architecture = context.architecture
        rollout_count = settings.get_rollout_count(architecture.observation)
        reserve_memory(context.memory_budget, architecture, settings, member_count, rollout_count)
        validate_image_count(architecture.observation, settings, member_count)

        # To the optimizer, each reused rollout is one more group of envs.
        self.optimizer = PpoOptimizer(
            context.network,
            settings.model_copy(update={"num_envs": rollout_count * settings.num_envs}),
            optimizer_settings,
            member_count=member_count,
            device=context.device,
            use_kernel=use_kernel,
            thread_pool=context.thread_pool,
            bptt_length=bptt_length,
            loss=loss,
        )
        self.parameters = self.optimizer.parameters
        self.variables = self.optimizer.variables
        self.train_return: float | None = None
        self.episode_count = 0
        self._adaptive_lr_scale = 1.0

        self._reward_stats = RunningMeanStd(1) if settings.normalize_rewards else None
        self._collector = RolloutCollector(
            context, member_count, settings.num_envs, settings.horizon, self._reward_stats
        )
        self._history = None
        if rollout_count > 1:
            self._history = RolloutHistoryBuffer(
                architecture,
                rollout_count=rollout_count,
                member_count=member_count,
                num_envs=settings.num_envs,
                horizon=settings.horizon,
            )
        kernel = self.optimizer.compute_values if self.is_compiled else None
        self._advantage_estimator = AdvantageEstimator(
            context.network,
            self.parameters,
            CriticEvaluator(context.network, self.parameters, context.thread_pool, kernel),
            normalize_observations=context.observation_stats is not None,
        )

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
        """Run `iterations` PPO iterations for every member. `Learner.train` has the arguments.

        Raises:
            DivergenceError: If the loss is not finite.
            StepBudgetExhaustedError: If the run has no steps left for a rollout.
        """
        self.parameters.copy_(parameters)
        if fresh_optimizer:
            self.optimizer.state.reset()
        if progress is None:
            progress = self._context.counters.progress
        final_gamma = self._settings.gamma if gamma is None else gamma
        gamma = compute_gamma(final_gamma, self._settings.gamma_warmup, progress)
        lr = lr_factor * compute_learning_rate(self._optimizer_settings, progress)

        env_count = self._member_count * self._settings.num_envs
        results = []
        for remaining_count in range(iterations, 0, -1):
            horizon = self._context.step_budget.allocate_horizon(
                env_count, self._settings.horizon, remaining_count
            )
            results.append(
                self._run_iteration(horizon, lr, gamma, progress, update_obs_stats=observe)
            )
        self._record_metrics(results)
        return self.parameters.clone()

    def _run_iteration(
        self,
        horizon: int,
        scheduled_lr: float,
        gamma: float,
        progress: float,
        *,
        update_obs_stats: bool,
    ) -> _IterationResult:
        """Run one PPO iteration. Its rollout is freed on return, before the next is collected."""
        settings = self._settings
        lr = scheduled_lr * self._adaptive_lr_scale
        optimizer = self.optimizer
        if horizon < settings.horizon:
            optimizer = optimizer.with_rollout_shape(settings.num_envs, horizon)
            # A few samples give a noisy gradient, which must not get the step of a whole minibatch.
            lr *= optimizer.minibatch_step.batch_size / self.optimizer.minibatch_step.batch_size
        previous_log_std = self.parameters[:, self._context.architecture.log_std_slice].clone()

        collected = self.collect_rollout(gamma, horizon, update_obs_stats=update_obs_stats)
        data = self.compute_advantages(collected, gamma)
        statistics = self._update(optimizer, data, lr)
        self._apply_controllers(statistics["clip_fraction"], previous_log_std, progress)

        metrics = statistics | {"explained_variance": data.explained_variance, "lr": lr}
        return _IterationResult(metrics, collected.return_sum, collected.episode_count)

    def collect_rollout(
        self, gamma: float, horizon: int | None = None, *, update_obs_stats: bool = True
    ) -> CollectorOutput:
        """Take `horizon` steps in every env with the stochastic policy.

        Args:
            gamma: The discount factor of the returns by which rewards are normalized.
            horizon: The steps per env. None means `algo.horizon`.
            update_obs_stats: Whether the observations update the observation statistics.
        """
        return self._collector.collect_rollout(
            self.parameters,
            horizon or self._settings.horizon,
            gamma,
            update_obs_stats=update_obs_stats,
        )

    def compute_advantages(self, collected: CollectorOutput, gamma: float) -> TrainingData:
        """Turn a new rollout, and any reused ones, into a batch with GAE advantages.

        Args:
            collected: The result of `collect_rollout`, with the parameters unchanged since.
            gamma: The discount factor.
        """
        context = self._context
        settings = self._settings
        behaviour_log_prob = self._advantage_estimator.compute_behaviour_log_prob(collected.rollout)
        transitions = Transitions.from_rollout(collected.rollout, behaviour_log_prob)
        # The history holds whole rollouts only, so a shortened one is trained on alone.
        is_whole_rollout = transitions.rewards.shape[1] == settings.horizon
        history = self._history if is_whole_rollout else None
        if history is not None:
            history.add_transitions(transitions)
            transitions = history.get_transitions()
        if self._reward_stats is not None:
            transitions = normalize_rewards(
                transitions, self._reward_stats, context.architecture, self._member_count, gamma
            )
        gae_lambda = compute_gae_lambda(
            settings.gae_lambda, settings.lambda_warmup_steps, context.counters.env_steps
        )
        data = self._advantage_estimator.compute_advantages(
            transitions,
            collected.policy_params,
            gamma,
            gae_lambda,
            is_on_policy=history is None,
        )
        if data.mean_importance_weight is not None:
            context.metrics.values["replay_weight"] = data.mean_importance_weight
        return data

    def _update(self, optimizer: PpoOptimizer, data: TrainingData, lr: float) -> dict[str, float]:
        """Run the epochs of minibatches, and return the loss statistics by name."""
        rng = self._context.rng.numpy
        statistics = optimizer.update(data.packed_batch, data.images, lr, rng)
        if not math.isfinite(statistics.sum()):
            advice = suggest_stable_settings(self._settings)
            raise DivergenceError(f"PPO's loss is not finite. {advice}")
        return dict(zip(STATISTIC_NAMES, statistics.tolist(), strict=True))

    def _apply_controllers(
        self, clip_fraction: float, previous_log_std: Tensor, progress: float
    ) -> None:
        """Apply `algo.max_clip_fraction` and `algo.min_action_std`, where they are set."""
        settings = self._settings
        architecture = self._context.architecture
        if settings.max_clip_fraction:
            self._adaptive_lr_scale = adapt_lr_scale(
                self._adaptive_lr_scale, clip_fraction, settings.max_clip_fraction
            )
        if settings.min_action_std and architecture.action.continuous_dim:
            log_std = self.parameters[:, architecture.log_std_slice]
            clamp_log_std(log_std, previous_log_std, settings.min_action_std, progress)

    def _record_metrics(self, results: list[_IterationResult]) -> None:
        """Log the mean of the iterations' metrics, and the mean return of their episodes."""
        metric_sums: Counter[str] = Counter()
        return_sum = 0.0
        self.episode_count = 0
        for result in results:
            metric_sums.update(result.metrics)
            return_sum += result.return_sum
            self.episode_count += result.episode_count

        metrics = self._context.metrics.values
        for name, metric_sum in metric_sums.items():
            metrics[name] = metric_sum / len(results)
        self.train_return = None
        if self.episode_count:
            self.train_return = return_sum / self.episode_count
            metrics["train_return"] = self.train_return

    @property
    def is_compiled(self) -> bool:
        """Whether the update runs in the compiled kernel."""
        return self.optimizer.is_compiled

    @property
    def has_restored_episodes(self) -> bool:
        """False if `load_state_dict` had to replace an unfinished episode by a new one."""
        return self._collector.has_restored_episodes

    def begin_iteration(self) -> None:
        """Recompute the reward scale, which is constant within one of the run's iterations."""
        if self._reward_stats is not None:
            self._reward_stats.commit()

    def scale_input_weights(self, weight_factors: Tensor) -> None:
        """Do nothing, because the critic is part of the parameters."""

    def take_over(self, other: Self) -> None:
        """Copy the optimizer state, learning-rate scale, reward statistics and rollout history."""
        self._load_training_state(other._get_training_state())

    def load_reward_stats(self, state: StateDict) -> None:
        """Start from another learner's `state_dict()["reward_stats"]`, if rewards are scaled."""
        if self._reward_stats is not None:
            self._reward_stats.load_state_dict(state)

    def state_dict(self) -> StateDict:
        """Return everything that an exact resume needs, except the parameters."""
        return self._get_training_state() | {"collector": self._collector.state_dict()}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        self._load_training_state(state)
        self._collector.load_state_dict(state["collector"])

    def _get_training_state(self) -> StateDict:
        """Return the state that belongs with the parameters, as opposed to the envs."""
        state = {
            "optimizer": self.optimizer.state.state_dict(),
            "lr_scale": self._adaptive_lr_scale,
        }
        if self._reward_stats is not None:
            state["reward_stats"] = self._reward_stats.state_dict()
        if self._history is not None:
            state["history"] = self._history.state_dict()
        return state

    def _load_training_state(self, state: StateDict) -> None:
        """Restore the result of `_get_training_state`. Only the parts in use are read."""
        self.optimizer.state.load_state_dict(state["optimizer"])
        if self._settings.max_clip_fraction:
            self._adaptive_lr_scale = state["lr_scale"]
        if self._reward_stats is not None:
            self._reward_stats.load_state_dict(state["reward_stats"])
        if self._history is not None:
            self._history.load_state_dict(state["history"])
