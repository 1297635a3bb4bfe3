"""The settings of one run, and which of them determine its results."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SerializeAsAny, model_validator

from hybrid_search._utils.imports import is_function_reference
from hybrid_search.settings.algo import AlgoSettings
from hybrid_search.settings.base import LenientInt, Settings, flatten_dict
from hybrid_search.settings.callbacks import CallbackEntries
from hybrid_search.settings.cloning import CloningSettings
from hybrid_search.settings.env import EnvSettings
from hybrid_search.settings.evaluation import EvalSettings
from hybrid_search.settings.network import NetworkSettings
from hybrid_search.settings.optimizer import OptimizerSettings
from hybrid_search.settings.stop import StopSettings

OPTIMIZER_GROUPS = ("optimizer", "es_optimizer")
MAX_INITIAL_SAC_STD = 7
"""SAC clamps its standard deviations to e², where they get no gradient."""

_OPERATIONAL_SETTINGS = ("workers", "cluster", "checkpoint", "tracker", "accept_code_change")
_NULLABLE_FLAGS = (
    "env.convert_lists",
    "env.find_hidden_masks",
    "init_from_best",
    "adapt_inherited_stats",
)
"""The flags for which null means false."""
_CONSTRUCTOR_ARGUMENT_PREFIXES = (
    "env.kwargs.",
    "env.train_kwargs.",
    "env.eval_kwargs.",
    "network.kwargs",
    "callbacks.",
)


class CheckpointSettings(Settings):
    """When checkpoints are saved."""

    every_seconds: float = Field(
        ge=0, description="Time between checkpoints. 0 saves after every iteration."
    )


class TrackerSettings(Settings):
    """The experiment tracker."""

    name: Literal["none", "tensorboard", "wandb"] = Field(description="Set by the group's choice.")


class WandbSettings(TrackerSettings):
    """The settings of the Weights & Biases tracker."""

    project: str | None = Field(
        default=None, description="The W&B project. null uses `WANDB_PROJECT`, or `hybrid-search`."
    )
    entity: str | None = Field(
        default=None, description="The W&B entity. null uses `WANDB_ENTITY`, or your default."
    )
    tags: list[str] = Field(default=[], description="Tags, added to those in `WANDB_TAGS`.")
    video: bool = Field(default=False, description="Also log a video of the final policy.")


def to_absolute_path(path: str) -> str:
    """Expand `~` in `path` and make it absolute, without following symbolic links."""
    return os.path.abspath(Path(path).expanduser())  # noqa: PTH100


def normalize_init_from(init_from: str) -> str:
    """Return a `module:function` reference unchanged, and a path as an absolute one."""
    return init_from if is_function_reference(init_from) else to_absolute_path(init_from)


def is_teacher_reference(init_from: object) -> bool:
    """Return whether a value of `init_from` names a function to clone."""
    return isinstance(init_from, str) and is_function_reference(init_from)


class RunSettings(Settings):
    """All settings of one run."""

    preset: str = Field(description="The set of default values that was applied.")
    seed: LenientInt = Field(ge=0, description="The seed of all of the run's random numbers.")
    device: Literal["cpu", "cuda"] = Field(
        description="The device that stores and trains the population."
    )
    workers: LenientInt | None = Field(
        default=None,
        ge=1,
        le=1024,
        description="Cores for envs and large updates. null uses all available cores when that is "
        "faster. Results do not depend on it.",
    )
    cluster: str | None = Field(
        default=None,
        min_length=1,
        description="The address of a Dask scheduler whose workers step the env. Results do not "
        "depend on it.",
    )
    compile: bool = Field(description="Train an MLP in a compiled kernel instead of in torch.")
    init_from: Annotated[str, AfterValidator(normalize_init_from)] | None = Field(
        default=None,
        description="A run directory, or its `best.safetensors` or `policy.safetensors`, whose "
        "policy warm-starts the run. `module:function` clones that function instead.",
    )
    init_from_best: bool | None = Field(
        default=None,
        description="If `init_from` is a directory, start from its best policy, not its last.",
    )
    adapt_inherited_stats: bool | None = Field(
        default=None,
        description="With `init_from`, keep adapting to the range of the observations. Otherwise "
        "the inherited statistics are frozen.",
    )
    accept_code_change: bool = Field(
        default=False,
        exclude=True,
        description="Continue a stored run or sweep although your code or data has changed, and "
        "treat both versions as one. It applies to one command and is not stored.",
    )
    callbacks: CallbackEntries = Field(
        default=None,
        description="By name, each callback's `_target_` class and its constructor's arguments.",
    )
    env: EnvSettings
    algo: SerializeAsAny[AlgoSettings]
    network: NetworkSettings
    optimizer: SerializeAsAny[OptimizerSettings] | None = None
    es_optimizer: SerializeAsAny[OptimizerSettings] | None = None
    cloning: CloningSettings | None = None
    stop: StopSettings
    eval: EvalSettings
    checkpoint: CheckpointSettings
    tracker: SerializeAsAny[TrackerSettings]

    @property
    def has_teacher(self) -> bool:
        """Whether `init_from` names a function to clone."""
        return is_teacher_reference(self.init_from)

    @model_validator(mode="after")
    def _validate_cloning(self) -> Self:
        if self.has_teacher and self.cloning is None:
            raise ValueError(
                f"init_from={self.init_from} needs the `cloning` settings, which this config "
                "lacks. Copy them from the output of --cfg job."
            )
        return self

    @model_validator(mode="after")
    def _validate_sac_network(self) -> Self:
        if not self.algo.needs_std_layer:
            return self
        if self.network.gru_hidden_size:
            raise ValueError(
                f"algo={self.algo.name} samples single transitions, which cannot train the GRU of "
                f"network.gru_hidden_size={self.network.gru_hidden_size}. Use algo=ppo, or stack "
                "observations with a wrapper."
            )
        if self.network.initial_std > MAX_INITIAL_SAC_STD:
            raise ValueError(
                f"network.initial_std={self.network.initial_std:g} is beyond the range in which "
                f"algo={self.algo.name} learns it. Use at most {MAX_INITIAL_SAC_STD}."
            )
        if not self.network.squash:
            raise ValueError(
                f"algo={self.algo.name} passes its actions through tanh, and needs "
                "network.squash=true. To start from a policy that was trained without that, clone "
                "it with init_from=module:function."
            )
        return self

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as nested dicts, without the optional groups that are None."""
        optional_groups = (*OPTIMIZER_GROUPS, "cloning")
        unused_groups = {group for group in optional_groups if getattr(self, group) is None}
        return self.model_dump(exclude=unused_groups)


def is_operational_key(key: str) -> bool:
    """Return whether a dotted key affects only how a run is executed, never its results."""
    return key.partition(".")[0] in _OPERATIONAL_SETTINGS


def is_constructor_argument(key: str) -> bool:
    """Return whether a dotted key is a constructor argument of an env, module or callback."""
    return key.startswith(_CONSTRUCTOR_ARGUMENT_PREFIXES)


def get_identity_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values that determine a run's results.

    A setting that is None or an empty list is omitted, so that it compares equal to a config
    without that setting. A constructor argument is always included, because omitting it would
    select the constructor's default.

    Args:
        values: A run's settings as nested dicts.

    Returns:
        The values by dotted key.
    """
    has_teacher = is_teacher_reference(values.get("init_from"))
    flat_values = flatten_dict(values if has_teacher else {**values, "cloning": None})
    if flat_values.get("eval.every_steps") != "auto":
        flat_values.pop("eval.max_interval_steps", None)
    for key in _NULLABLE_FLAGS:
        flat_values[key] = flat_values.get(key) or None
    if not flat_values.get("init_from"):
        flat_values.pop("init_from_best", None)
        flat_values.pop("adapt_inherited_stats", None)
    return {
        key: value
        for key, value in flat_values.items()
        if not is_operational_key(key) and (value not in (None, []) or is_constructor_argument(key))
    }
