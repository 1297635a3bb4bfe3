"""The settings of the `env` group."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field

from hybrid_search.settings.base import LenientInt, Settings

FACTORY_PREFIX = "factory/"
"""The prefix of `env.id` in a run whose env comes from a Python callable."""

Purpose = Literal["train", "eval"]


class WrapperSettings(Settings):
    """One Gymnasium wrapper."""

    name: str = Field(description="A class in `gymnasium.wrappers`, or `module:Class`.")
    kwargs: dict[str, Any] = Field(default={}, description="Keyword arguments for the wrapper.")


def _expand_wrapper_name(wrapper: Any) -> Any:
    return {"name": wrapper} if isinstance(wrapper, str) else wrapper


Wrappers = list[Annotated[WrapperSettings, BeforeValidator(_expand_wrapper_name)]]


class EnvSettings(Settings):
    """Which env to build, and how to step it."""

    id: str = Field(description="A Gymnasium id, or `module:Id` to import the module first.")
    kwargs: dict[str, Any] = Field(
        default={}, description="Keyword arguments for the env's constructor."
    )
    train_kwargs: dict[str, Any] = Field(
        default={}, description="Keyword arguments for training only. They override `kwargs`."
    )
    eval_kwargs: dict[str, Any] = Field(
        default={}, description="Keyword arguments for evaluation only. They override `kwargs`."
    )
    wrappers: Wrappers = Field(
        default=[],
        description="Wrappers, innermost first: `Name`, `module:Class` or `{name:…,kwargs:{…}}`.",
    )
    train_wrappers: Wrappers = Field(
        default=[], description="Wrappers for training only, applied outside `wrappers`."
    )
    eval_wrappers: Wrappers = Field(
        default=[], description="Wrappers for evaluation only, applied outside `wrappers`."
    )
    max_episode_steps: LenientInt | None = Field(
        default=None,
        ge=1,
        description="A time limit that replaces the env's. null keeps the env's time limit.",
    )
    backend: Literal["auto", "gymnasium", "vector", "envpool"] = Field(
        description="What steps the env in training. `auto` fuses a compiled env with the policy."
    )
    reuse_instances: bool = Field(
        description="Build an instance once and reset it. false builds one for every episode."
    )
    isolate: bool | None = Field(
        default=None,
        description="Run each instance in a separate process. null does so if a probe finds that "
        "instances interfere with each other.",
    )
    use_masks: bool = Field(
        default=False, description="Apply the env's action mask, if it has one."
    )
    find_hidden_masks: bool | None = Field(
        default=None,
        description="Also use a mask that is nested in the observation, that a wrapper removes "
        "from it, or that a vector wrapper provides. null is false.",
    )
    convert_lists: bool | None = Field(
        default=None,
        description="Pass a list in the arguments of the env or a wrapper as a tuple or an array, "
        "if the parameter's annotation or default is one. null is false.",
    )

    def resolve_for_purpose(self, purpose: Purpose) -> Self:
        """Return a copy in which `kwargs` and `wrappers` hold all that applies to `purpose`."""
        is_training = purpose == "train"
        extra_kwargs = self.train_kwargs if is_training else self.eval_kwargs
        extra_wrappers = self.train_wrappers if is_training else self.eval_wrappers
        return self.model_copy(
            update={
                "kwargs": self.kwargs | extra_kwargs,
                "train_kwargs": {},
                "eval_kwargs": {},
                "wrappers": self.wrappers + extra_wrappers,
                "train_wrappers": [],
                "eval_wrappers": [],
            }
        )
