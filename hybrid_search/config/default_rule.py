"""The rule that suits a run's defaults to its spaces, its episode length and its step budget.

The rule selects only choices of config groups. The presets hold the values that go with them, under
`_when_`. docs/guides/configuration.md states the rule, and docs/results/defaults.md measures it.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from hybrid_search.config.overrides import ExplicitOverrides
from hybrid_search.config.unused_settings import find_unused_settings
from hybrid_search.settings.run import RunSettings
from hybrid_search.settings.sac import SacSettings

if TYPE_CHECKING:
    from hybrid_search.envs.descriptor import EnvDescriptor
    from hybrid_search.envs.instance import EnvProperties

MAX_SMALL_BUDGET = 50_000
MAX_SMALL_DISCRETE_BUDGET = 15_000
"""With discrete actions, any higher budget is large: the standard values already suit it."""
MIN_LARGE_BUDGET = 200_000
MAX_SHORT_EPISODE_LENGTH = 200
_MIN_WARMUP_MULTIPLE = 4
_PPO_PRESET_DIRECTORIES = ("preset/ppo/", "preset/adaptive_ppo/")

GENERAL_ALGORITHM = "adaptive_ppo"
"""The default of `preset=tuned`, which accepts every space and network."""
SAMPLE_EFFICIENT_ALGORITHM = "sac"
"""It replaces `GENERAL_ALGORITHM` for continuous control on a budget that is too low for PPO."""


class AutoChoice(NamedTuple):
    """The choice of one config group that the user left open.

    Attributes:
        group: The config group, such as `algo`.
        choice: The selected choice, such as `sac`.
        reason: Why it was selected, as a phrase for the user.
    """

    group: str
    choice: str
    reason: str

    @property
    def override(self) -> str:
        """The override that makes the same choice."""
        return f"{self.group}={self.choice}"


def format_auto_choices(choices: Sequence[AutoChoice]) -> str:
    """Return each choice's override, followed by its reason in parentheses."""
    return ", ".join(f"{choice.override} ({choice.reason})" for choice in choices)


class EnvTraits(NamedTuple):
    """All that the rule knows about an env.

    Attributes:
        has_images: Whether the observation space contains an image.
        has_continuous_actions: Whether every action component is continuous.
        has_bounded_actions: Whether every action component has two finite bounds.
        time_limit: The maximum episode length, if the env declares one.
        has_fixed_num_envs: Whether it is a vector env whose size cannot be chosen.
    """

    has_images: bool
    has_continuous_actions: bool
    has_bounded_actions: bool
    time_limit: int | None
    has_fixed_num_envs: bool

    @classmethod
    def from_env(cls, env: EnvDescriptor | EnvProperties) -> Self:
        """Read the traits of a run's probed env, or of an env that a sweep has only built."""
        from hybrid_search.envs.actions import ActionLayout
        from hybrid_search.envs.observations import ObservationLayout

        observations = ObservationLayout.from_space(env.observation_space, keep_images=True)
        actions = ActionLayout.from_space(env.action_space)
        return cls(
            has_images=bool(observations.images),
            has_continuous_actions=actions.continuous_dim == actions.size,
            has_bounded_actions=not actions.unbounded_indices,
            time_limit=env.time_limit,
            has_fixed_num_envs=env.fixed_num_envs is not None,
        )


def choose_budget_size(max_env_steps: int, envs: Sequence[EnvTraits]) -> AutoChoice:
    """Return the choice of `budget_size` for a budget below `MIN_LARGE_BUDGET`."""
    if all(env.has_continuous_actions for env in envs):
        choice = "small" if max_env_steps <= MAX_SMALL_BUDGET else "medium"
    else:
        choice = "small" if max_env_steps <= MAX_SMALL_DISCRETE_BUDGET else "large"
    return AutoChoice("budget_size", choice, f"{max_env_steps:,} steps")


def choose_episode_length(envs: Sequence[EnvTraits]) -> AutoChoice:
    """Return the choice of `episode_length` for the longest time limit of `envs`."""
    time_limits = [env.time_limit for env in envs if env.time_limit is not None]
    if not envs or len(time_limits) < len(envs):
        return AutoChoice("episode_length", "long", "no time limit")
    choice = "short" if max(time_limits) <= MAX_SHORT_EPISODE_LENGTH else "long"
    return AutoChoice("episode_length", choice, f"at most {max(time_limits):,} steps")


def find_budget_obstacle(group_choices: Mapping[str, str]) -> str | None:
    """Return why the budget suffices for PPO, which takes less time than SAC, if it does."""
    budget_size = group_choices.get("budget_size", "large")
    if budget_size == "large":
        return "the budget is large"
    if budget_size == "medium" and group_choices.get("episode_length") == "short":
        return "a medium budget suffices for short episodes"
    return None


def find_env_obstacle(envs: Sequence[EnvTraits]) -> str | None:
    """Return why SAC does not suit one of `envs`, or None if it suits them all."""
    if not envs or not all(env.has_continuous_actions and env.has_bounded_actions for env in envs):
        return "the actions are not all continuous and bounded"
    if any(env.has_images for env in envs):
        return "the observations have images"
    if any(env.has_fixed_num_envs for env in envs):
        return "the vector env has a fixed size"
    return None


def compute_min_useful_budget(settings: RunSettings) -> int:
    """Return the lowest budget of which the steps before the first update are only a small part."""
    warmup_steps = settings.algo.count_warmup_steps(is_warm_start=bool(settings.init_from))
    return _MIN_WARMUP_MULTIPLE * warmup_steps


def find_foreign_key(explicit: ExplicitOverrides) -> str | None:
    """Return a setting or a group that the user set and that SAC does not have, if there is one."""
    return min(filter(_is_foreign_key, [*explicit.keys, *explicit.groups]), default=None)


def _is_foreign_key(key: str) -> bool:
    group, _, name = key.partition(".")
    if group == "algo":
        return bool(name) and name not in SacSettings.model_fields
    return group == "es_optimizer"


def find_foreign_file(explicit: ExplicitOverrides) -> str | None:
    """Return a file of the user's that adaptive PPO loads and SAC does not, if there is one."""
    paths = [path for path in explicit.files if path.startswith(_PPO_PRESET_DIRECTORIES)]
    return f"{min(paths)}.yaml" if paths else None


def is_foreign_condition(key: str, values: Collection[object]) -> bool:
    """Return whether the condition that `key` has one of `values` holds only for adaptive PPO."""
    if key in ("algo", "algo.name"):
        return GENERAL_ALGORITHM in values and SAMPLE_EFFICIENT_ALGORITHM not in values
    return _is_foreign_key(key)


def find_unused_key(sac_settings: RunSettings, explicit_keys: Collection[str]) -> str | None:
    """Return one of `explicit_keys` that has no effect in `sac_settings`, if there is one."""
    unused_keys = find_unused_settings(sac_settings, explicit_keys).keys()
    return min(unused_keys & set(explicit_keys), default=None)
