"""The operators from which an algorithm is written. See docs/guides/extending.md."""

from collections.abc import Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from hybrid_search._utils.resources import check_memory
from hybrid_search._utils.state import StateDict, Stateful
from hybrid_search.algorithms.base import Algorithm
from hybrid_search.algorithms.ppo_population import PpoPopulation
from hybrid_search.algorithms.tracked_state import ReassignmentCheck, TrackedArrays
from hybrid_search.errors import ConfigError
from hybrid_search.es import fitness, noise
from hybrid_search.es.base import Strategy
from hybrid_search.es.episodes import EpisodeConsumer, can_finish_episodes
from hybrid_search.es.factory import create_strategy
from hybrid_search.es.novelty_search import NoveltySearch
from hybrid_search.learners.base import Learner
from hybrid_search.learners.collector import update_observation_stats
from hybrid_search.learners.ppo.learner import PpoLearner
from hybrid_search.learners.ppo.loss import LossFunction, ppo_loss
from hybrid_search.learners.replay.buffer import create_row_dtype
from hybrid_search.learners.sac.learner import SacLearner
from hybrid_search.rollouts.types import Segment
from hybrid_search.runtime.context import RunContext
from hybrid_search.runtime.memory import describe_network_size
from hybrid_search.settings.algo import (
    AlgoSettings,
    NoveltySearchSettings,
    PerturbSettings,
    RecombineSettings,
    RefinedSampleSettings,
    RefineSettings,
    ScoreSettings,
)
from hybrid_search.settings.optimizer import OptimizerSettings
from hybrid_search.settings.sac import SacSettings
from hybrid_search.settings.stop import StopSettings

# Estimates of peak memory, in float32 values.
_POLICY_COPY_COUNT = 8
_CANDIDATE_COPY_COUNT = 3
_FLOATS_PER_EPISODE = 8
_FLOATS_PER_EPISODE_FEATURE = 4
_RECORDING_COPY_COUNT = 3


@dataclass(frozen=True, kw_only=True)
class OperatorConfig:
    """The settings that operators need besides those that an algorithm passes to them.

    Attributes:
        algo: The `algo` group.
        optimizer: The `optimizer` group, if the algorithm has one.
        es_optimizer: The `es_optimizer` group, if the algorithm has both PPO and a strategy.
        stop: The run's budget.
        use_kernel: Whether a learner may update an MLP with the compiled kernel.
        bptt_length: The number of steps that PPO backpropagates through a GRU, or 1 without one.
        disabled_schedules: The fields of `algo` that this run treats as null.
    """

    algo: AlgoSettings
    optimizer: OptimizerSettings | None
    es_optimizer: OptimizerSettings | None
    stop: StopSettings
    use_kernel: bool
    bptt_length: int
    disabled_schedules: Collection[str]


@dataclass(frozen=True)
class WarmStart:
    """What a run gets from the run or the function that `init_from` names.

    Attributes:
        params: The parameters to start from, of shape `[1, P]`.
        reward_stats: The reward statistics, which set the scale of the critic's values, by the
            name of the learner. See `get_reward_stats`.
        default_reward_stats: The reward statistics of any learner that `reward_stats` lacks.
    """

    params: Tensor
    reward_stats: dict[str, StateDict] = field(default_factory=dict)
    default_reward_stats: StateDict | None = None


def get_reward_stats(operators_state: StateDict) -> dict[str, StateDict]:
    """Return the reward statistics of each learner in the result of `Operators.state_dict`."""
    return {
        name: state["reward_stats"]
        for name, state in operators_state.items()
        if name.startswith("learner.") and "reward_stats" in state
    }


class Operators:
    """The interface between an algorithm and one run.

    Parameters are tensors of shape `[members, P]`, and no operator modifies those that it is given.
    A stateful operator must be created in `Algorithm.setup`, and is then saved in checkpoints.

    The operators keep the run within `stop.max_env_steps`. A learner shortens its last rollouts,
    and an operator that cannot finish raises `StepBudgetExhaustedError`, which the trainer handles.

    Args:
        context: The run's context.
        config: The settings that operators need.
        warm_start: What the run inherits from `init_from`, if anything.

    Attributes:
        tracked_arrays: The arrays and tensors of each call of `track`.
    """

    def __init__(
        self, context: RunContext, config: OperatorConfig, warm_start: WarmStart | None = None
    ) -> None:
        self._context = context
        self._config = config
        self._warm_start = warm_start
        self._components: dict[str, Stateful] = {}
        self._learners: list[Learner] = []
        self.tracked_arrays: list[TrackedArrays] = []
        self._reassignment_check: ReassignmentCheck | None = None
        self._reserve_memory()

    # The state of the run.

    @property
    def iteration(self) -> int:
        """The current iteration, counted from 1."""
        return self._context.counters.iteration

    @property
    def env_steps(self) -> int:
        """The number of env steps taken for training so far."""
        return self._context.counters.env_steps

    @property
    def progress(self) -> float:
        """The fraction of the step or iteration budget that earlier iterations used."""
        return self._context.counters.progress

    @property
    def stop(self) -> StopSettings:
        """The `stop` group of the settings, which holds the budget."""
        return self._config.stop

    @property
    def budget_is_spent(self) -> bool:
        """Whether the steps so far make this iteration the last one of the budget."""
        return self.stop.compute_progress(self.iteration, self.env_steps) >= 1

    @property
    def random(self) -> np.random.Generator:
        """The run's random number generator, whose state checkpoints hold."""
        return self._context.rng.numpy

    def fork_rng(self) -> AbstractContextManager[None]:
        """Return a context manager for `setup`, within which draws do not affect later ones."""
        return self._context.rng.fork_numpy()

    def log(self, **metrics: float) -> None:
        """Add metrics to this iteration's row of `metrics.jsonl`.

        Raises:
            ConfigError: If a value is not a number, or an array or tensor with one element.
        """
        for name, value in metrics.items():
            self._context.metrics.values[name] = self._convert_metric(name, value)

    def _convert_metric(self, name: str, value: Any) -> float:
        is_array = isinstance(value, np.ndarray | Tensor)
        try:
            return float(value.item() if is_array else value)
        except TypeError, ValueError, RuntimeError:
            description = f"an array of shape {tuple(value.shape)}" if is_array else repr(value)
            raise ConfigError(
                f"algo={self._config.algo.name} calls operators.log with {name} set to "
                f"{description}. A metric must be one number: log a statistic such as the mean, "
                "or each element under its own name."
            ) from None

    # Stateless operators.

    def initial_parameters(self) -> Tensor:
        """Return newly initialized parameters, of shape `[1, P]`."""
        return self._context.sample_initial_params()

    def starting_parameters(self) -> Tensor:
        """Return the `[1, P]` parameters of `init_from`, or else newly initialized ones."""
        if self._warm_start is None:
            return self.initial_parameters()
        return self._warm_start.params.clone()

    def perturb(self, centre: Tensor, settings: PerturbSettings) -> Tensor:
        """Sample `[population, P]` candidates from a Gaussian around the `[1, P]` mean `centre`."""
        return noise.sample_population(self._context, centre, settings)

    def layer_scales(self, centre: Tensor) -> Tensor:
        """Return `[1, P]` noise factors in proportion to each actor layer's weights in `centre`."""
        return noise.compute_layer_scales(self._context.architecture, centre)

    def may_score(self, settings: ScoreSettings) -> bool:
        """Return whether fitness episodes are within `algo.max_fitness_step_fraction`.

        If the algorithm has a learner, which can use the run's last steps instead, the episodes
        must also be expected to fit within `stop.max_env_steps`.
        """
        if self._learners:
            return fitness.has_steps_for_fitness(self._context, settings)
        return fitness.is_fitness_budget_available(self._context.counters, settings)

    def can_finish_episodes(self, episode_count: int) -> bool:
        """Return whether that many episodes fit the step limit, even if they are unusually long."""
        return can_finish_episodes(self._context, episode_count)

    def score(
        self,
        samples: Tensor,
        settings: ScoreSettings,
        observe: bool = True,  # noqa: FBT001, FBT002
        *,
        on_episode: EpisodeConsumer | None = None,
    ) -> np.ndarray:
        """Evaluate the fitness of candidates.

        Args:
            samples: The candidates, of shape `[members, P]`.
            settings: The number of episodes, and whether all candidates get the same seeds.
            observe: Whether the episodes update the observation statistics.
            on_episode: Is called with the transitions of each episode. Pass a SAC learner's
                `add_episode` to fill its replay buffer.

        Returns:
            Each candidate's mean return on deterministic episodes, of shape `[members]`.
        """
        return fitness.evaluate_fitness(
            self._context,
            samples,
            settings,
            update_observation_stats=observe,
            on_episode=on_episode,
        )

    def observe_episode(self, episode: Segment) -> None:
        """Add a recorded episode to the observation statistics, if the run has them."""
        context = self._context
        if context.observation_stats:
            inputs = episode.inputs.map_arrays(lambda array: array[None])
            layout = context.architecture.observation
            update_observation_stats(context.observation_stats, layout, inputs)

    @staticmethod
    def select(samples: Tensor, returns: np.ndarray) -> Tensor:
        """Return a `[1, P]` copy of the first row of `samples` that has the highest return."""
        return samples[int(returns.argmax()), None].clone()

    def is_significantly_better(
        self, candidate: Tensor, incumbent: Tensor, max_episodes: int
    ) -> bool:
        """Compare two `[1, P]` policies on the same seeds, at most `max_episodes` of them.

        Returns:
            Whether the candidate's mean return exceeds the incumbent's by two standard errors.
            With `max_episodes=1`, whether its return is higher.
        """
        return fitness.is_significantly_better(
            self._context, candidate, incumbent, max_episodes=max_episodes
        )

    def compare_policies(
        self,
        first: Tensor,
        second: Tensor,
        max_episodes: int,
        *,
        on_episode: EpisodeConsumer | None = None,
    ) -> tuple[float, float]:
        """Return the mean returns of two `[1, P]` policies on the same new seeds.

        The comparison ends when the difference is significant, or after `max_episodes` seeds.
        `on_episode` is called with the transitions of each episode.
        """
        return fitness.compare_policies(
            self._context, first, second, max_episodes=max_episodes, on_episode=on_episode
        )

    # Stateful operators.

    def refiner(
        self, settings: RefineSettings, members: int, loss: LossFunction = ppo_loss
    ) -> Learner:
        """Create a PPO learner.

        Args:
            settings: PPO's settings.
            members: The number of independent policies that each call of `train` updates.
            loss: The per-sample loss. Any other than `ppo_loss` runs on autograd.
        """
        config = self._config
        assert config.optimizer is not None
        learner = PpoLearner(
            self._context,
            settings.model_copy(update=dict.fromkeys(config.disabled_schedules)),
            config.optimizer,
            member_count=members,
            use_kernel=config.use_kernel,
            bptt_length=config.bptt_length,
            loss=loss,
        )
        name = self._get_next_name("learner")
        start = self._warm_start
        if start and (reward_stats := start.reward_stats.get(name, start.default_reward_stats)):
            learner.load_reward_stats(reward_stats)
        return self._register_learner(learner)

    def create_sac_learner(self, settings: SacSettings) -> SacLearner:
        """Create a SAC learner, which trains one policy and has a replay buffer."""
        assert self._config.optimizer is not None
        if isinstance(settings, ScoreSettings):
            self._check_recording_memory(settings)
        learner = SacLearner(
            self._context,
            settings,
            self._config.optimizer,
            use_kernel=self._config.use_kernel,
            is_warm_start=self._warm_start is not None,
        )
        return self._register_learner(learner)

    def strategy(self, settings: RecombineSettings) -> Strategy:
        """Create the evolution strategy that `settings.strategy` names."""
        optimizer_settings = self._config.es_optimizer or self._config.optimizer
        assert optimizer_settings is not None
        strategy = create_strategy(self._context, settings, optimizer_settings)
        return self._register_component("strategy", strategy)

    def generation(self, settings: RefinedSampleSettings) -> PpoPopulation:
        """Create a population whose candidates PPO trains before their fitness is evaluated."""
        learner = self.refiner(settings, settings.population)
        population = PpoPopulation(self._context, settings, learner)
        return self._register_component("population", population)

    def create_novelty_search(self, settings: NoveltySearchSettings) -> NoveltySearch:
        """Create a novelty search that starts from newly initialized parameters."""
        search = NoveltySearch(self._context, settings, self.initial_parameters())
        return self._register_component("novelty_search", search)

    def track(self, **tensors: Tensor | np.ndarray) -> None:
        """Save tensors or arrays in checkpoints. The algorithm must change them in place."""
        tracked_arrays = TrackedArrays(self._config.algo.name, tensors)
        self.tracked_arrays.append(self._register_component("tracked", tracked_arrays))

    # The trainer's interface.

    def create_algorithm(self, algorithm_class: type[Algorithm]) -> Algorithm:
        """Instantiate the run's algorithm, which calls its `setup`.

        Raises:
            BudgetTooSmallError: If the algorithm's smallest iteration exceeds the step budget.
        """
        settings = self._config.algo
        algorithm = algorithm_class(settings, self)
        step_budget = self._context.step_budget
        if isinstance(settings, ScoreSettings):
            episode_count = settings.population * settings.episodes
            step_budget.declare_episodes(episode_count if algorithm.scores_every_iteration else 0)
        step_budget.check_first_iteration()
        if self.tracked_arrays:
            self._reassignment_check = ReassignmentCheck(algorithm, self.tracked_arrays)
        return algorithm

    @property
    def is_compiled(self) -> bool:
        """Whether a learner updates its parameters with a compiled kernel."""
        return any(learner.is_compiled for learner in self._learners)

    @property
    def has_restored_episodes(self) -> bool:
        """Whether `load_state_dict` could replay every episode that was in progress."""
        return all(learner.has_restored_episodes for learner in self._learners)

    def begin_iteration(self) -> None:
        """Notify the learners that an iteration starts."""
        for learner in self._learners:
            learner.begin_iteration()

    def scale_input_weights(self, weight_factors: Tensor) -> None:
        """Call `Learner.scale_input_weights` on every learner."""
        for learner in self._learners:
            learner.scale_input_weights(weight_factors)

    def check_tracked_state(self) -> None:
        """Raise a `ConfigError` if the algorithm has reassigned something that it tracks."""
        if self._reassignment_check:
            self._reassignment_check.check_references()

    def state_dict(self) -> StateDict:
        """Return the state of every stateful operator, under names such as `learner.0`."""
        return {name: component.state_dict() for name, component in self._components.items()}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the state of every stateful operator.

        Raises:
            ConfigError: If the checkpoint lacks the state of one of them.
        """
        for name, component in self._components.items():
            try:
                component.load_state_dict(state.get(name, {}))
            except KeyError as error:
                raise ConfigError(
                    f"the checkpoint has no {error.args[0]} for {name}, so the algorithm has "
                    "changed since it was written. Undo that change, or choose another directory."
                ) from error

    def _get_next_name(self, kind: str) -> str:
        """Return the checkpoint name `<kind>.<index>` for the next operator of that kind."""
        index = sum(name.startswith(f"{kind}.") for name in self._components)
        return f"{kind}.{index}"

    def _register_component[C: Stateful](self, kind: str, component: C) -> C:
        """Include `component` in checkpoints, and return it."""
        if self.iteration:
            raise ConfigError(
                f"algo={self._config.algo.name} creates or tracks state during an iteration, which "
                "a resumed run could not restore. Do that in `setup`."
            )
        self._components[self._get_next_name(kind)] = component
        return component

    def _register_learner[L: Learner](self, learner: L) -> L:
        """Include `learner` in checkpoints and in `begin_iteration`, and return it."""
        self._learners.append(self._register_component("learner", learner))
        return learner

    def _check_recording_memory(self, settings: ScoreSettings) -> None:
        """Raise `ConfigError` if the recorded episodes of one generation would not fit."""
        context = self._context
        architecture = context.architecture
        episode_length = context.executor.descriptor.time_limit or 0
        episode_count = settings.population * settings.episodes
        step_count = int(min(episode_count * episode_length, context.step_budget.limit))
        row_dtype = create_row_dtype(architecture.observation, architecture.action.size)
        check_memory(
            _RECORDING_COPY_COUNT * step_count * row_dtype.itemsize,
            f"recording the episodes of algo.population={settings.population}",
        )

    def _reserve_memory(self) -> None:
        """Reserve memory for the policy and, if the algorithm has one, for its population."""
        architecture = self._context.architecture
        memory_budget = self._context.memory_budget
        network_setting = describe_network_size(architecture)
        memory_budget.reserve(_POLICY_COPY_COUNT * architecture.param_count, network_setting)
        settings = self._config.algo
        if not isinstance(settings, ScoreSettings):
            return
        feature_count = architecture.observation.stats_dim
        episode_size = _FLOATS_PER_EPISODE + _FLOATS_PER_EPISODE_FEATURE * feature_count
        candidate_size = _CANDIDATE_COPY_COUNT * architecture.param_count
        memory_budget.reserve(
            settings.population * candidate_size,
            f"algo.population={settings.population} with {network_setting}",
        )
        memory_budget.reserve(
            settings.population * settings.episodes * episode_size,
            f"algo.episodes={settings.episodes} with algo.population={settings.population}",
        )
