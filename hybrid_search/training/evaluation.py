"""Periodic evaluation during training, and the best policy that it has found."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from hybrid_search._utils.state import StateDict
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.info import EpisodeInfo
from hybrid_search.rollouts.episode_seeds import EVALUATION_SEED_RANGE
from hybrid_search.rollouts.executors.base import RolloutExecutor
from hybrid_search.rollouts.executors.factory import create_executor, run_final_episodes
from hybrid_search.rollouts.policy_params import PolicyParams
from hybrid_search.rollouts.types import EpisodeResults
from hybrid_search.runtime.context import RunContext
from hybrid_search.settings.evaluation import EVALUATIONS_PER_BUDGET, EvalSettings, EvaluationPlan
from hybrid_search.settings.stop import StopSettings

_LOG_STEP_GROWTH = math.log(1.1)
_RETURN_SMOOTHING_RATE = 0.2
# The distance between the evaluation seeds of runs with consecutive values of `seed`.
_SEED_STRIDE = 1_000_003


def create_evaluation_plan(
    settings: EvalSettings, stop: StopSettings, env: EnvDescriptor
) -> EvaluationPlan:
    """Resolve the `auto` values of `settings` for a budget and the evaluation env."""
    return settings.create_plan(stop, env.time_limit or env.first_episode_length or 1)


def is_evaluation_due(
    settings: EvalSettings,
    plan: EvaluationPlan,
    stop: StopSettings,
    iteration: int,
    previous_steps: int,
    env_steps: int,
) -> bool:
    """Return whether to evaluate after an iteration.

    The result never depends on the clock, so the same command gives the same evaluations.

    Args:
        settings: The run's `eval` settings.
        plan: The same settings with `auto` resolved.
        stop: The run's budget.
        iteration: The number of the iteration, from 1. Cloning is iteration 0.
        previous_steps: The run's env steps before the iteration.
        env_steps: The run's env steps after it.
    """
    step_interval = plan.step_interval
    if not step_interval or iteration <= 1:
        return True
    if env_steps // step_interval > previous_steps // step_interval:
        return True
    if settings.every_steps != "auto":
        return False
    iteration_interval = (stop.max_iterations or math.inf) / EVALUATIONS_PER_BUDGET
    if iteration // iteration_interval > (iteration - 1) // iteration_interval:
        return True
    if not stop.max_seconds and (stop.max_env_steps or stop.max_iterations):
        return False
    # The length of the run is unknown. With geometric spacing, its evaluations are at most a tenth
    # of its steps apart wherever it ends.
    previous_level = math.log1p(previous_steps) // _LOG_STEP_GROWTH
    return math.log1p(env_steps) // _LOG_STEP_GROWTH > previous_level


@dataclass(frozen=True, kw_only=True)
class BestPolicy:
    """The policy with the highest evaluation return so far.

    Attributes:
        params: Its parameters, of shape `[1, P]`.
        scaling: Its observation mean and inverse standard deviation, of shape `[2, size]`, or None
            if observations are not normalized.
        mean_return: The mean return of its evaluation.
        smoothed_return: The moving average of evaluation returns, up to that evaluation.
        env_steps: The run's env steps at that evaluation.
    """

    params: np.ndarray
    scaling: np.ndarray | None
    mean_return: float
    smoothed_return: float
    env_steps: int


class Evaluator:
    """Runs deterministic episodes in separate envs, so that evaluation cannot affect training.

    Attributes:
        plan: The numbers of episodes and the evaluation interval.
        executor: The executor of the evaluation envs.
        eval_steps: The env steps of all periodic evaluations.
        final_steps: The env steps of the final evaluation.
        episode_infos: The numeric `info` values of the latest evaluation's episodes.
        best: The best policy so far, or None before the first evaluation.
        is_feasible: Returns whether the policy of some episodes may become the best policy.
    """

    def __init__(
        self,
        context: RunContext,
        env: EnvDescriptor,
        settings: EvalSettings,
        *,
        seed: int,
        worker_count: int | None,
    ) -> None:
        """Create the evaluator of the run with `context` and `seed`, on the evaluation `env`."""
        self._context = context
        self.plan = create_evaluation_plan(settings, context.stop, env)
        self._replaced_executor_steps = 0
        self._seed = seed
        self._worker_count = worker_count
        self._smoothed_return: float | None = None
        self.executor = self._create_executor(env, is_local=False)
        self.eval_steps = 0
        self.final_steps = 0
        self.episode_infos: Sequence[EpisodeInfo] = ()
        self.best: BestPolicy | None = None
        self.is_feasible: Callable[[EpisodeResults], bool] = lambda _: True

    @property
    def step_count(self) -> int:
        """All calls of the env's `step` that this object has made, whatever their purpose."""
        return self._replaced_executor_steps + self.executor.step_count

    def evaluate(self, params: Tensor) -> float:
        """Return the mean return of `params`, of shape `[1, P]`, and update `best`."""
        episode_count = self.executor.descriptor.round_up_episode_count(self.plan.episodes)
        policy = self._context.get_policy_params(params)
        members = np.zeros(episode_count, np.int64)
        episodes = self.executor.run_episodes(policy, members, self._compute_seeds(episode_count))
        self.eval_steps += sum(episodes.lengths.tolist())
        self.episode_infos = episodes.episode_infos
        mean_return = sum(episodes.returns.tolist()) / episode_count
        if self.is_feasible(episodes):
            self._update_best(policy, mean_return)
        return mean_return

    def evaluate_final(self, policy: PolicyParams, *, sequential: bool) -> EpisodeResults:
        """Run `eval.final_episodes` episodes on seeds that training and `evaluate` never use.

        Args:
            policy: The policy to evaluate.
            sequential: Whether to run the episodes in order in one local env instance, as a
                nondeterministic env needs.
        """
        previous_executor = self.executor
        env = previous_executor.descriptor.with_reference_backend()
        if env is not previous_executor.descriptor or (sequential and self._context.cluster):
            previous_executor.close()
            self._replaced_executor_steps += previous_executor.step_count
            self.executor = self._create_executor(env, is_local=sequential)
            self.executor.truncate_at = previous_executor.truncate_at
        episodes = run_final_episodes(
            self.executor, policy, self._seed, self.plan.final_episodes, sequential=sequential
        )
        self.final_steps += sum(episodes.lengths.tolist())
        return episodes

    def state_dict(self) -> StateDict:
        """Return the step count, the executor's truncation limit and the best policy."""
        return {
            "eval_steps": self.eval_steps,
            "truncate_at": self.executor.truncate_at,
            "smoothed_return": self._smoothed_return,
            "best": dict(vars(self.best)) if self.best else None,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        self.eval_steps = state["eval_steps"]
        self.executor.truncate_at = state["truncate_at"]
        self._smoothed_return = state["smoothed_return"]
        self.best = BestPolicy(**state["best"]) if state["best"] else None

    def close(self) -> None:
        """Close the evaluation envs."""
        self.executor.close()

    def _create_executor(self, env: EnvDescriptor, *, is_local: bool) -> RolloutExecutor:
        return create_executor(
            env,
            self._worker_count,
            is_evaluation=True,
            cluster=None if is_local else self._context.cluster,
            module_spec=self._context.architecture.module,
        )

    def _compute_seeds(self, episode_count: int) -> np.ndarray:
        """Return episode seeds that depend only on the run's seed and the iteration."""
        low, high = EVALUATION_SEED_RANGE
        offset = self._seed * _SEED_STRIDE + self._context.counters.iteration * episode_count
        first_seed = low + offset % (high - low)
        return np.arange(first_seed, first_seed + episode_count)

    def _update_best(self, policy: PolicyParams, mean_return: float) -> None:
        smoothed_return = mean_return if self._smoothed_return is None else self._smoothed_return
        smoothed_return += _RETURN_SMOOTHING_RATE * (mean_return - smoothed_return)
        self._smoothed_return = smoothed_return
        # Many policies tie where the return has an upper bound. The smoothed return breaks the tie,
        # because a policy that reached the bound by chance follows poor evaluations.
        best = self.best
        if best and (mean_return, smoothed_return) < (best.mean_return, best.smoothed_return):
            return
        observation_stats = self._context.observation_stats
        self.best = BestPolicy(
            params=policy.params.copy(),
            scaling=observation_stats.scaling.copy() if observation_stats else None,
            mean_return=mean_return,
            smoothed_return=smoothed_return,
            env_steps=self._context.counters.env_steps,
        )
