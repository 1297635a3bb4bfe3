"""Turns env settings into a picklable factory that builds one wrapped env."""

import dataclasses
import inspect
import sys
import warnings
from annotationlib import Format
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator
from gymnasium.vector import SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import NormalizeObservation, NormalizeReward, TimeLimit

from hybrid_search._utils.call_arguments import convert_kwargs, get_signature
from hybrid_search._utils.imports import import_user_module, import_user_object
from hybrid_search.envs.box2d import install_world_reset
from hybrid_search.envs.observation_masks import expose_hidden_mask
from hybrid_search.envs.seeded_pool import SeededEnvPool
from hybrid_search.envs.single_env_view import SingleEnvView
from hybrid_search.errors import ConfigError
from hybrid_search.settings.base import format_value
from hybrid_search.settings.env import FACTORY_PREFIX, EnvSettings, WrapperSettings

EnvFactory = Callable[..., Any]
"""A function that builds an env.

A user's factory returns a `gymnasium.Env` or a `VectorEnv`. A factory from `create_env_factory`
always returns a `gymnasium.Env`.
"""

_ENV_ID_HINT = " (use a registered id with its version, or module:Id for your own env)"
_NORMALIZATION_WRAPPERS = (
    NormalizeObservation,
    NormalizeReward,
    gym.wrappers.vector.NormalizeObservation,
    gym.wrappers.vector.NormalizeReward,
)
# A time limit that disables the env's own `TimeLimit` wrappers and adds none.
_UNLIMITED_STEPS = sys.maxsize


def iter_wrapper_chain(env: Any) -> Iterator[Any]:
    """Iterate over the wrappers of `env`, outermost first, and then the base env.

    For a `SyncVectorEnv`, the chain continues into its first sub-env.
    """
    yield env
    if isinstance(env, gym.Wrapper | VectorWrapper):
        yield from iter_wrapper_chain(env.env)
    elif isinstance(env, SingleEnvView):
        yield from iter_wrapper_chain(env.adapter.env)
    elif isinstance(env, SyncVectorEnv):
        yield from iter_wrapper_chain(env.envs[0])


def get_time_limit(env: gym.Env) -> int | None:
    """Return the smallest limit of the env's `TimeLimit` wrappers, or None if it has no limit.

    A vector env without such a wrapper may declare a limit in its `spec`.
    """
    limits = [wrapper._max_episode_steps for wrapper in _find_time_limit_wrappers(env)]
    if limits:
        return min(limits)
    if isinstance(env, SingleEnvView) and env.spec:
        return env.spec.max_episode_steps
    return None


def _find_time_limit_wrappers(env: gym.Env) -> list[TimeLimit]:
    return [layer for layer in iter_wrapper_chain(env) if isinstance(layer, TimeLimit)]


def create_env_factory(settings: EnvSettings, factory: EnvFactory | None) -> EnvFactory:
    """Create a picklable factory that builds the env with its wrappers and time limit.

    Args:
        settings: The env settings, already resolved for one purpose.
        factory: The user's factory, or None to look up `settings.id`.

    Returns:
        A factory that returns a `gymnasium.Env`: a vector env comes in a `SingleEnvView`. Its
        optional argument `num_envs` is the size of a vector env whose size can be chosen.

    Raises:
        ConfigError: If the id, a wrapper or a keyword argument is invalid.
    """
    wrappers = [
        _resolve_wrapper(wrapper, convert_lists=bool(settings.convert_lists))
        for wrapper in settings.wrappers
    ]
    time_limit = settings.max_episode_steps
    if not time_limit and any(wrapper.func is TimeLimit for wrapper in wrappers):
        time_limit = _UNLIMITED_STEPS  # The user's wrapper replaces the env's own limit.
    if factory and time_limit:
        factory = partial(_create_non_vector_env, factory)
    base_factory = factory or _create_registered_factory(settings)
    return partial(
        _build_env,
        env_id=settings.id,
        base_factory=base_factory,
        wrappers=wrappers,
        time_limit=time_limit,
        is_resizable="num_envs" not in settings.kwargs and _accepts_num_envs(base_factory),
        use_masks=settings.use_masks,
        find_hidden_masks=settings.use_masks and bool(settings.find_hidden_masks),
    )


def _accepts_num_envs(factory: EnvFactory) -> bool:
    try:
        return (
            "num_envs" in inspect.signature(factory, annotation_format=Format.FORWARDREF).parameters
        )
    except ValueError:
        return False


def _create_non_vector_env(factory: EnvFactory) -> Any:
    """Call a factory whose env is to get a time limit, which is impossible for a vector env."""
    env = factory()
    if isinstance(env, VectorEnv):
        env.close()
        raise ConfigError(
            "the sub-envs of a vector env cannot be reset from outside, so set its time limit in "
            "its factory instead of with env.max_episode_steps."
        )
    return env


def _build_env(
    num_envs: int = 1,
    *,
    env_id: str,
    base_factory: EnvFactory,
    wrappers: list[partial],
    time_limit: int | None,
    is_resizable: bool,
    use_masks: bool,
    find_hidden_masks: bool,
) -> gym.Env:
    try:
        env = base_factory(num_envs=num_envs) if is_resizable else base_factory()
    except gym.error.DependencyNotInstalled as error:
        raise ConfigError(f"env.id={env_id}: {error}") from None
    if not isinstance(env, gym.Env | VectorEnv):
        raise ConfigError(
            f"the env factory returned {env!r}. It must return a gymnasium.Env or a VectorEnv."
        )
    try:
        if isinstance(env, VectorEnv):
            env = _wrap_vector_env(env, wrappers)
            if find_hidden_masks:
                env = _expose_hidden_vector_masks(env)
            was_resized = is_resizable and env.num_envs == num_envs
            env = SingleEnvView(
                env,
                use_masks=use_masks,
                find_hidden_masks=find_hidden_masks,
                is_resizable=was_resized,
            )
        else:
            install_world_reset(env)
            if time_limit:
                env = _apply_time_limit(env, time_limit)
            for wrapper in wrappers:
                env = wrapper(env)
            if find_hidden_masks:
                env = expose_hidden_mask(env)
        _validate_no_normalization(env_id, env)
    except BaseException:
        env.close()
        raise
    return env


def _wrap_vector_env(env: VectorEnv, wrappers: list[partial]) -> VectorEnv:
    """Apply the wrappers, replacing each of Gymnasium's by its vector version."""
    is_raw_envpool = hasattr(env, "all_env_ids")
    if is_raw_envpool:
        raise ConfigError(
            "an EnvPool pool ignores the seeds that are passed to `reset`. Select it with env.id "
            "and env.backend=envpool instead, and pass its arguments in env.kwargs."
        )
    if isinstance(env.unwrapped, SyncVectorEnv):
        for sub_env in env.unwrapped.envs:
            install_world_reset(sub_env)
    for wrapper in wrappers:
        wrapper_class: Any = wrapper.func
        if wrapper_class.__module__.startswith("gymnasium.wrappers"):
            wrapper_class = getattr(gym.wrappers.vector, wrapper_class.__name__, wrapper_class)
        if inspect.isclass(wrapper_class) and issubclass(wrapper_class, gym.Wrapper):
            raise ConfigError(
                f"env.wrappers={wrapper_class.__name__} wraps a single env, but this is a vector "
                "env. Use one of gymnasium.wrappers.vector, or your own VectorWrapper."
            )
        env = wrapper_class(env, **wrapper.keywords)
    return env


def _expose_hidden_vector_masks(env: VectorEnv) -> VectorEnv:
    """Apply `expose_hidden_mask` to the sub-envs that are in this process, and to `env`."""
    base_env = env.unwrapped
    if isinstance(base_env, SyncVectorEnv):
        base_env.envs = [expose_hidden_mask(sub_env) for sub_env in base_env.envs]
    return expose_hidden_mask(env)


def _apply_time_limit(env: gym.Env, time_limit: int) -> gym.Env:
    """Overwrite the existing limits, since a second `TimeLimit` could only shorten episodes."""
    existing_wrappers = _find_time_limit_wrappers(env)
    for wrapper in existing_wrappers:
        wrapper._max_episode_steps = time_limit
    if existing_wrappers or time_limit == _UNLIMITED_STEPS:
        return env
    return TimeLimit(env, time_limit)


def _validate_no_normalization(env_id: str, env: gym.Env) -> None:
    for layer in iter_wrapper_chain(env):
        if isinstance(layer, _NORMALIZATION_WRAPPERS) and layer.update_running_mean:
            raise ConfigError(
                f"{env_id} is wrapped in {type(layer).__name__}, whose statistics would not be "
                "saved with the policy. Remove it, and use algo.normalize_observations=true or "
                "algo.normalize_rewards=true."
            )


def _create_registered_factory(settings: EnvSettings) -> EnvFactory:
    """Create the factory of an env that Gymnasium's or EnvPool's registry provides."""
    if settings.id.startswith(FACTORY_PREFIX):
        raise ConfigError(
            f"env.id={settings.id} came from a Python factory, which a run directory cannot store. "
            "Pass the same factory as `env` in Python."
        )
    if settings.backend == "envpool":
        pool_kwargs = convert_kwargs(None, settings.kwargs, "env.kwargs")
        if settings.max_episode_steps:
            pool_kwargs["max_episode_steps"] = settings.max_episode_steps
        return partial(SeededEnvPool, settings.id, **pool_kwargs)

    module_name, _, registered_id = settings.id.rpartition(":")
    if module_name:
        import_user_module(module_name, f"env.id={settings.id}")
    try:
        spec: EnvSpec = gym.spec(registered_id)
        is_vector = settings.backend == "vector" or spec.entry_point is None
        entry_point: Any = spec.vector_entry_point if is_vector else spec.entry_point
        # It is resolved here, because a worker has not run the user's `gymnasium.register`.
        if isinstance(entry_point, str):
            entry_point = load_env_creator(entry_point)
    except gym.error.Error as error:
        hint = "" if isinstance(error, gym.error.DependencyNotInstalled) else _ENV_ID_HINT
        raise ConfigError(f"env.id={settings.id}: {str(error).rstrip('.')}{hint}") from None
    if entry_point is None:
        raise ConfigError(f"{settings.id} has no vector_entry_point. Remove env.backend=vector.")

    target = entry_point if settings.convert_lists else None
    kwargs = convert_kwargs(target, settings.kwargs, "env.kwargs", defaults=spec.kwargs)
    spec = dataclasses.replace(
        spec,
        kwargs=spec.kwargs | kwargs,
        max_episode_steps=settings.max_episode_steps or spec.max_episode_steps,
        order_enforce=False,
        disable_env_checker=True,
    )
    setting = f"env.kwargs={format_value(settings.kwargs)}"
    if not is_vector:
        validate_call_signature(entry_point, (), spec.kwargs, setting)
        return partial(gym.make, dataclasses.replace(spec, entry_point=entry_point))

    # `gymnasium.make_vec` passes these in addition to the spec's arguments.
    implicit_kwargs = {"num_envs": 1}
    if spec.max_episode_steps:
        implicit_kwargs["max_episode_steps"] = spec.max_episode_steps
    setting = f"the vector env of {settings.id}, with {setting}"
    validate_call_signature(entry_point, (), implicit_kwargs | spec.kwargs, setting)
    return partial(_make_vector_env, dataclasses.replace(spec, vector_entry_point=entry_point))


def _make_vector_env(spec: EnvSpec, num_envs: int = 1) -> VectorEnv:
    with warnings.catch_warnings():
        # `VectorEnvAdapter` assumes Gymnasium's default mode in that case, and checks it.
        warnings.filterwarnings("ignore", ".*missing AutoresetMode")
        return gym.make_vec(spec, num_envs, "vector_entry_point")


def _resolve_wrapper(wrapper: WrapperSettings, *, convert_lists: bool) -> partial:
    """Import a wrapper class, and bind its keyword arguments."""
    setting = f"env.wrappers={wrapper.name}"
    reference = wrapper.name
    if ":" not in reference:
        module_name, _, class_name = reference.rpartition(".")
        reference = f"{module_name or 'gymnasium.wrappers'}:{class_name}"
    wrapper_class = import_user_object(reference, setting)
    validate_call_signature(wrapper_class, (None,), wrapper.kwargs, setting)
    target = wrapper_class if convert_lists else None
    return partial(wrapper_class, **convert_kwargs(target, wrapper.kwargs, f"{setting}: kwargs"))


def validate_call_signature(
    target: Callable, args: tuple, kwargs: dict[str, Any], setting: str
) -> None:
    """Check that `target(*args, **kwargs)` matches the signature of `target`, without calling it.

    Args:
        target: A function or a class.
        args: Placeholders for the positional arguments that the caller supplies itself.
        kwargs: The user's keyword arguments.
        setting: The setting that the arguments came from, which starts the error message.

    Raises:
        ConfigError: If the arguments do not match. The message lists the accepted ones.
    """
    signature = get_signature(target)
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        accepted_names = ", ".join(list(signature.parameters)[len(args) :]) or "no arguments"
        raise ConfigError(f"{setting}: {error}. It takes {accepted_names}.") from None
