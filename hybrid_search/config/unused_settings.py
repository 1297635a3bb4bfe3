"""The table of conditions under which a setting has no effect.

A preset may set an unused setting, but overriding one is an error, and tuning does not search it.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from hybrid_search.errors import ConfigError
from hybrid_search.settings.adaptive import AdaptivePpoSettings
from hybrid_search.settings.algo import (
    AlgoSettings,
    RecombineSettings,
    RefineSettings,
    ScoreSettings,
)
from hybrid_search.settings.base import flatten_dict, format_value
from hybrid_search.settings.cloning import CloningSettings
from hybrid_search.settings.erl import ErlSettings
from hybrid_search.settings.network import CRITIC_KEYS
from hybrid_search.settings.run import RunSettings
from hybrid_search.settings.sac import SacSettings

if TYPE_CHECKING:
    from hybrid_search.envs.descriptor import EnvDescriptor


@dataclass(frozen=True, kw_only=True)
class _RunFacts:
    """What a predicate may read. `algo` and `env` have the types that its rule requires."""

    settings: RunSettings
    algo: Any
    env: Any
    explicit_keys: Collection[str]

    @property
    def has_cloned_critic(self) -> bool:
        """Whether cloning a teacher fits the critic before PPO's first update."""
        cloning = self.settings.cloning
        return bool(self.settings.has_teacher and cloning and cloning.warm_up_critic)

    @property
    def es_start_progress(self) -> float:
        """The fraction of the budget at which adaptive PPO switches to ES."""
        return self.algo.get_es_start_progress(self.settings.stop)


@dataclass(frozen=True)
class _Rule:
    """A row of the table: `keys` are unused for `reason` whenever `predicate` holds.

    Attributes:
        keys: Dotted keys.
        predicate: The condition.
        reason: A format string, which may refer to `algo` and `env`.
        algo_type: The rule applies only to algorithms whose settings are of this class.
        needs_env: Whether the rule reads the env, and so can be checked only once it is probed.
        is_static: Whether the predicate reads only the algorithm's name and class attributes.
    """

    keys: tuple[str, ...]
    predicate: Callable[[_RunFacts], object]
    reason: str
    algo_type: type = object
    needs_env: bool = False
    is_static: bool = False


def _build_keys(group: str, *names: str) -> tuple[str, ...]:
    return tuple(f"{group}.{name}" for name in names)


_SCHEDULE_NAMES = ("gamma_warmup", "min_action_std")
_OPTIMIZER_COEFFICIENTS = ("beta1", "beta2", "eps", "momentum", "alpha")
_ES_PHASE_KEYS = ("algo.sigma2", "algo.shaping", "algo.episodes", "es_optimizer.lr")
_STRATEGY_REASON = "algo.strategy={algo.strategy} has its own rule for that"
_MIN_PPO_STEPS = "unless it is set to null, algo.min_ppo_steps={algo.min_ppo_steps}"

# If several rules apply to a key, the first gives the reason.
_RULES = (
    # ES strategies. Their optimizer is `es_optimizer` if PPO uses `optimizer`.
    _Rule(("algo.shaping",), lambda run: run.algo.strategy, _STRATEGY_REASON, RecombineSettings),
    _Rule(
        _build_keys("optimizer", *_OPTIMIZER_COEFFICIENTS),
        lambda run: run.algo.strategy and not run.algo.takes_gradients(),
        _STRATEGY_REASON,
        RecombineSettings,
    ),
    _Rule(
        ("optimizer.lr",),
        lambda run: not run.algo.has_learning_rate and not run.algo.takes_gradients(),
        _STRATEGY_REASON,
        RecombineSettings,
    ),
    _Rule(
        _build_keys("es_optimizer", *_OPTIMIZER_COEFFICIENTS),
        lambda run: run.algo.strategy and run.algo.takes_gradients(),
        _STRATEGY_REASON,
        RecombineSettings,
    ),
    _Rule(
        ("es_optimizer.lr",),
        lambda run: not run.algo.has_learning_rate and run.algo.takes_gradients(),
        _STRATEGY_REASON,
        RecombineSettings,
    ),
    _Rule(
        ("algo.max_fitness_step_fraction",),
        lambda run: not run.algo.takes_gradients(),
        "algo={algo.name} has no learner to wait for",
        ScoreSettings,
        is_static=True,
    ),
    _Rule(
        ("algo.apply_mean_update",),
        lambda run: run.algo.name == "max_ppo",
        "algo=max_ppo selects the best candidate and has no mean to update",
        is_static=True,
    ),
    # Adaptive PPO
    _Rule(
        ("algo.max_fitness_step_fraction",),
        lambda run: True,
        "adaptive PPO's phases divide the budget",
        AdaptivePpoSettings,
        is_static=True,
    ),
    _Rule(
        ("algo.archive_size", "algo.novelty_sigma2"),
        lambda run: run.algo.plateau_threshold is None,
        "algo.plateau_threshold is null",
        AdaptivePpoSettings,
    ),
    _Rule(
        ("algo.min_ppo_steps",),
        lambda run: run.settings.stop.max_env_steps is None,
        "stop.max_env_steps is null",
        AdaptivePpoSettings,
    ),
    _Rule(
        ("algo.ppo_budget_fraction",),
        # If the user sets both, they form one rule that suits any budget.
        lambda run: (
            run.es_start_progress > run.algo.ppo_budget_fraction
            and "algo.min_ppo_steps" not in run.explicit_keys
        ),
        f"{_MIN_PPO_STEPS} gives PPO more",
        AdaptivePpoSettings,
    ),
    _Rule(
        _ES_PHASE_KEYS,
        lambda run: run.algo.ppo_budget_fraction == 1,
        "algo.ppo_budget_fraction=1 leaves nothing for ES",
        AdaptivePpoSettings,
    ),
    _Rule(
        _ES_PHASE_KEYS,
        lambda run: run.es_start_progress == 1,
        f"{_MIN_PPO_STEPS} leaves nothing for ES",
        AdaptivePpoSettings,
    ),
    # ERL
    _Rule(
        ("algo.archive_size", "algo.novelty_sigma2"),
        lambda run: "novelty" not in run.algo.searches,
        "algo.searches does not include novelty",
        ErlSettings,
    ),
    _Rule(
        (
            *_build_keys("algo", "sigma2", "shaping", "strategy", "scale_noise", "episodes"),
            *_build_keys("es_optimizer", "lr", "schedule", *_OPTIMIZER_COEFFICIENTS),
        ),
        lambda run: "es" not in run.algo.searches,
        "algo.searches does not include es",
        ErlSettings,
    ),
    _Rule(
        ("algo.min_learner_steps",),
        lambda run: run.algo.min_learner_gain is None,
        "algo.min_learner_gain is null",
        ErlSettings,
    ),
    # PPO's schedules. `get_disabled_schedules` turns these off, whatever their values.
    _Rule(
        ("algo.gamma_warmup",),
        lambda run: run.algo.needs_critic and run.settings.init_from,
        "a lower initial gamma would make the policy from init_from unlearn long-term behavior",
    ),
    _Rule(
        _build_keys("algo", *_SCHEDULE_NAMES),
        # With nothing scheduled, an extended run equals one that had the larger budget all along.
        lambda run: (
            run.algo.needs_critic and run.settings.optimizer and not run.settings.optimizer.schedule
        ),
        "with optimizer.schedule=null nothing is scheduled over the budget",
    ),
    _Rule(
        ("algo.lambda_warmup_steps",),
        lambda run: run.algo.needs_critic and run.has_cloned_critic,
        "cloning.warm_up_critic=true has already trained the critic",
    ),
    # The network
    _Rule(
        ("network.encoder_dim",),
        lambda run: run.settings.network.is_mlp,
        "network.convolutions and network.gru_hidden_size are null",
    ),
    _Rule(
        ("network.input_gain",),
        lambda run: not run.settings.network.is_mlp,
        "the network is not a plain MLP",
    ),
    _Rule(
        ("network.bptt_length",),
        lambda run: not run.settings.network.gru_hidden_size,
        "network.gru_hidden_size is null",
    ),
    _Rule(
        ("network.bptt_length",),
        lambda run: not run.algo.needs_critic,
        "algo={algo.name} takes no gradients through time",
        is_static=True,
    ),
    _Rule(
        _build_keys("network", *CRITIC_KEYS),
        lambda run: True,
        "algo.critic_hidden defines the critics of algo={algo.name}",
        SacSettings,
        is_static=True,
    ),
    _Rule(
        _build_keys("network", *CRITIC_KEYS),
        lambda run: not run.algo.needs_critic,
        "algo={algo.name} has no critic",
        is_static=True,
    ),
    _Rule(
        ("network.initial_std",),
        lambda run: not run.algo.takes_gradients(),
        "algo={algo.name} never samples actions",
        is_static=True,
    ),
    _Rule(
        _build_keys("network", "activation", "critic_width", "critic_activation", "input_gain"),
        lambda run: not run.settings.network.hidden,
        "network.hidden is empty",
    ),
    _Rule(
        ("algo.normalize_observations",),
        lambda run: run.settings.network.input_scaling == "raw" and run.algo.normalize_observations,
        "network.input_scaling=raw applies no statistics, unlike per_channel",
    ),
    # Warm starts
    _Rule(
        ("init_from_best", "adapt_inherited_stats"),
        lambda run: not run.settings.init_from,
        "init_from is null",
    ),
    _Rule(("init_from_best",), lambda run: run.settings.has_teacher, "init_from is a function"),
    _Rule(
        ("network.initial_std",),
        lambda run: run.settings.has_teacher,
        "a clone starts with cloning.action_std",
    ),
    _Rule(
        _build_keys("cloning", *CloningSettings.model_fields),
        lambda run: not run.settings.has_teacher,
        "init_from names no function",
    ),
    _Rule(
        _build_keys("cloning", "action_std", "warm_up_critic"),
        lambda run: not run.algo.takes_gradients(),
        "algo={algo.name} has neither action noise nor a critic",
    ),
    _Rule(
        ("cloning.warm_up_critic",),
        lambda run: True,
        "algo={algo.name} trains its own critics before it changes the clone",
        SacSettings,
    ),
    _Rule(
        ("cloning.es_step_scale",),
        lambda run: run.algo.takes_gradients(),
        "it applies only to an algorithm without a learner",
    ),
    # Stopping, evaluation and the env backend
    _Rule(
        ("stop.target_streak",),
        lambda run: run.settings.stop.target_return is None,
        "stop.target_return is null",
    ),
    _Rule(
        ("eval.max_interval_steps",),
        lambda run: run.settings.eval.every_steps != "auto",
        "eval.every_steps is not auto",
    ),
    _Rule(
        ("env.reuse_instances",),
        lambda run: run.settings.env.backend == "envpool",
        "EnvPool builds its own instances",
    ),
    # The env's spaces
    _Rule(
        ("network.squash", "network.initial_std", "algo.min_action_std", "algo.bound_coef"),
        lambda run: not run.env.action_layout.continuous_dim,
        "the action space is {env.action_space}, not a Box",
        needs_env=True,
    ),
    _Rule(
        ("algo.reuse_rollouts",),
        lambda run: run.env.observation_layout.images,
        "earlier rollouts with images would take too much memory",
        RefineSettings,
        needs_env=True,
    ),
    _Rule(
        ("algo.reuse_rollouts",),
        lambda run: not run.algo.can_reuse_rollouts(run.env.observation_layout),
        "earlier rollouts of this size would take too much memory",
        RefineSettings,
        needs_env=True,
    ),
    _Rule(
        ("network.convolutions",),
        lambda run: not run.env.observation_layout.images,
        "the observation space {env.observation_space} has no image",
        needs_env=True,
    ),
    _Rule(
        ("network.channel_axis",),
        lambda run: not run.env.observation_layout.images,
        "the network receives no image",
        needs_env=True,
    ),
)


def find_unused_settings(
    settings: RunSettings, explicit_keys: Collection[str] = (), env: EnvDescriptor | None = None
) -> dict[str, str]:
    """Find the settings that have no effect on a run.

    Args:
        settings: The run's settings.
        explicit_keys: The dotted keys that the user overrode.
        env: The training env. If it is given, the rules about its spaces are applied instead of
            those that depend on the settings alone.

    Returns:
        The reason why each setting is unused, by dotted key.
    """
    reasons: dict[str, str] = {}
    for rule in _iter_matching_rules(settings, explicit_keys, env):
        reason = rule.reason.format(algo=settings.algo, env=env)
        for key in rule.keys:
            reasons.setdefault(key, reason)
    return reasons


def find_inapplicable_keys(algo_name: str, algo_model: type[AlgoSettings]) -> set[str]:
    """Return the dotted keys that have no effect on an algorithm, whatever the other settings."""
    algo = algo_model.model_construct(name=algo_name)
    facts = _RunFacts(settings=RunSettings.model_construct(), algo=algo, env=None, explicit_keys=())
    return {
        key
        for rule in _RULES
        if rule.is_static and isinstance(algo, rule.algo_type) and rule.predicate(facts)
        for key in rule.keys
    }


def check_no_unused_settings(
    settings: RunSettings, explicit_keys: Collection[str], env: EnvDescriptor | None = None
) -> None:
    """Raise `ConfigError` if the user overrode an unused setting; see `find_unused_settings`."""
    for key, reason in find_unused_settings(settings, explicit_keys, env).items():
        if key not in explicit_keys:
            continue
        value = flatten_dict(settings.to_dict())[key]
        # Turning off an unused setting is harmless, and sweeps over algorithms need to do it.
        if value:
            raise ConfigError(
                f"{key}={format_value(value)} would have no effect: {reason}. Remove it."
            )


def get_disabled_schedules(settings: RunSettings) -> list[str]:
    """Return the names of PPO's scheduled `algo` settings that this run must treat as null."""
    unused_settings = find_unused_settings(settings)
    names = (*_SCHEDULE_NAMES, "lambda_warmup_steps")
    return [name for name in names if f"algo.{name}" in unused_settings]


def _iter_matching_rules(
    settings: RunSettings, explicit_keys: Collection[str], env: EnvDescriptor | None
) -> Iterator[_Rule]:
    facts = _RunFacts(settings=settings, algo=settings.algo, env=env, explicit_keys=explicit_keys)
    has_env = env is not None
    for rule in _RULES:
        is_applicable = rule.needs_env == has_env and isinstance(settings.algo, rule.algo_type)
        if is_applicable and rule.predicate(facts):
            yield rule
