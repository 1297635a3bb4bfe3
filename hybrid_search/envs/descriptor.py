"""Turns env settings into a validated, picklable description from which instances are built."""

import dataclasses
import json
import logging
from functools import cached_property, partial
from typing import Literal, Self

import gymnasium as gym
import numpy as np

from hybrid_search.envs.actions import ActionLayout
from hybrid_search.envs.factory import EnvFactory, create_env_factory
from hybrid_search.envs.fingerprint import Fingerprint, compute_digest, get_closure_signature
from hybrid_search.envs.instance import AnyEnvInstance, EnvInstance, IsolatedEnvInstance
from hybrid_search.envs.observation_filter import include_wrappers_in_remedy
from hybrid_search.envs.observations import ObservationLayout
from hybrid_search.envs.probe import (
    MAX_EPISODE_STEPS,
    REASON_IGNORES_SEED,
    REASON_STATE_LEAK,
    ProbeResult,
    probe_env,
)
from hybrid_search.envs.pytree import iter_leaves
from hybrid_search.envs.seeded_pool import import_envpool
from hybrid_search.envs.spaces import serialize_space
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.envs.trace import EnvSpaces, Trace
from hybrid_search.errors import ConfigError, convert_exit_to_error
from hybrid_search.settings.env import EnvSettings, Purpose
from hybrid_search.settings.network import NetworkSettings
from hybrid_search.tasks import COMPILED_FACTORIES

logger = logging.getLogger(__name__)

FALLBACK_TIME_LIMIT = 10_000
"""The time limit that is applied to an env whose episodes may never end."""

type Backend = Literal["gymnasium", "envpool", "compiled", "vector"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class EnvDescriptor:
    """Everything that is known about an env, and the factory that builds it in any process.

    Attributes:
        id: The value of `env.id`.
        factory: Builds one wrapped `gymnasium.Env`.
        backend: What steps the env.
        compiled_factory: Builds a compiled equivalent of the env for training, if there is one.
        fixed_num_envs: The size of a vector env whose size cannot be chosen.
        reuse_instances: Whether an instance is reset for a new episode instead of being rebuilt.
        is_isolated: Whether each instance runs in its own process.
        process_bytes: The memory of a process with one instance, if instances are isolated.
        time_limit: The maximum episode length, or None if the env ends its own episodes.
        is_endless: Whether `time_limit` is `FALLBACK_TIME_LIMIT`, because the env ended no episode.
        first_episode_length: The steps of the probe's first episode, or a lower bound if the
            episode outlasted the trace. It is None if the env is endless.
        observation_space: The observation space of a single env.
        action_space: The action space of a single env.
        observation_layout: How observations are split into features and images.
        action_layout: The components of a flat action.
        use_masks: Whether action masks are read.
        reward_threshold: The return at which the env's spec considers it solved.
        observation_offset: Subtracted from flat observations before they are rounded to float32.
        trace: The env's responses to the probe's seeds and actions.
        probe_step_count: The calls of the env's `step` that the probe made, in all processes.
        nondeterminism_reason: Why an episode is not a function of its seed and actions alone, or
            None if the probe found no such reason.
        is_known_deterministic: Whether the env is deterministic by construction, rather than only
            as far as the probe could observe.
        fingerprint: The stored identity of the env.
        versions: The version of each third-party or user module that the env comes from.
        tensor_device_type: The device type of a vector env's observations, if they are tensors.
        policy_device_type: The device type of the policy, or None if it is on the CPU.
    """

    id: str
    factory: EnvFactory
    backend: Backend
    compiled_factory: EnvFactory | None
    fixed_num_envs: int | None
    reuse_instances: bool
    is_isolated: bool
    process_bytes: int
    time_limit: int | None
    is_endless: bool
    first_episode_length: int | None
    observation_space: gym.Space
    action_space: gym.Space
    observation_layout: ObservationLayout
    action_layout: ActionLayout
    use_masks: bool
    reward_threshold: float | None
    observation_offset: np.ndarray | None
    trace: Trace
    probe_step_count: int
    nondeterminism_reason: str | None
    is_known_deterministic: bool
    fingerprint: Fingerprint
    versions: dict[str, str]
    tensor_device_type: str | None
    policy_device_type: str | None = None

    @property
    def spaces(self) -> EnvSpaces:
        """The observation space and the action space."""
        return self.observation_space, self.action_space

    @cached_property
    def is_gpu_resident(self) -> bool:
        """Whether observations and actions can stay on the policy's device."""
        if not self.policy_device_type or self.policy_device_type != self.tensor_device_type:
            return False
        if self.is_isolated or self.observation_offset is not None:
            return False
        leaves = iter_leaves(self.observation_space)
        return all(isinstance(leaf_space, gym.spaces.Box) for _, leaf_space in leaves)

    def with_network_layout(self, network: NetworkSettings) -> Self:
        """Return a copy whose observation layout keeps images whole if `network` can use them.

        The compiled backend supports only an MLP, so any other network gets Gymnasium's.
        """
        layout = ObservationLayout.from_settings(self.observation_space, network)
        descriptor = dataclasses.replace(self, observation_layout=layout)
        if layout.is_raw:
            descriptor = descriptor.with_offset(None)
        if self.backend == "compiled" and not network.is_mlp:
            return descriptor._with_gymnasium_backend()
        return descriptor

    def with_offset(self, observation_offset: np.ndarray | None) -> Self:
        """Return a copy with another observation offset."""
        return dataclasses.replace(self, observation_offset=observation_offset)

    def with_reference_backend(self) -> Self:
        """Return a descriptor of the env that the user named, and not of a faster equivalent.

        The final evaluation uses it.
        """
        if self.backend == "envpool" or self.compiled_factory:
            return self._with_gymnasium_backend()
        return self

    def _with_gymnasium_backend(self) -> Self:
        return dataclasses.replace(self, backend="gymnasium", compiled_factory=None)

    def round_up_episode_count(self, episode_count: int) -> int:
        """Round up to a multiple of `fixed_num_envs`, if the env has a fixed size.

        The sub-envs of a vector env may differ, so each must contribute equally many episodes.
        """
        if not self.fixed_num_envs:
            return episode_count
        return episode_count + -episode_count % self.fixed_num_envs

    def create_instance(self, step_counter: StepCounter) -> AnyEnvInstance:
        """Build one instance of the env, in its own process if `is_isolated`."""
        instance_class = IsolatedEnvInstance if self.is_isolated else EnvInstance
        return instance_class(self.factory, step_counter, use_masks=self.use_masks)


def open_env(
    settings: EnvSettings, factory: EnvFactory | None = None, purpose: Purpose = "train"
) -> EnvDescriptor:
    """Build and probe an env, so that anything wrong with it shows before training.

    Args:
        settings: The `env` group of a run's settings.
        factory: The user's factory, or None to look up `settings.id`.
        purpose: Whether to apply the kwargs and wrappers for training or for evaluation.

    Returns:
        The descriptor. Its observation layout treats images as features until
        `with_network_layout` is called.

    Raises:
        ConfigError: If the settings are invalid, or the env is not supported.
    """
    has_envpool_substitute = is_envpool_substitute(settings)
    shared_wrappers = settings.wrappers
    settings = settings.resolve_for_purpose(purpose)
    is_unmodified = not _is_modified(settings)
    compiled_factory = None
    if is_unmodified and settings.backend == "auto":
        compiled_factory = COMPILED_FACTORIES.get(settings.id)
    if has_envpool_substitute:
        # Gymnasium's env is the reference, so it is the one to probe.
        settings = settings.model_copy(update={"backend": "gymnasium"})

    initial_signature = get_closure_signature(factory) if factory else {}
    step_counter = StepCounter()
    with convert_exit_to_error(), include_wrappers_in_remedy(shared_wrappers):
        env_factory = create_env_factory(settings, factory)
        probe = probe_env(
            env_factory,
            step_counter,
            use_masks=settings.use_masks,
            isolate=settings.isolate,
            is_known_deterministic=bool(compiled_factory),
        )
    properties = probe.properties

    backend: Backend = properties.kind
    if has_envpool_substitute and is_unmodified:
        backend = "envpool"
    elif compiled_factory:
        backend = "compiled"
    elif backend == "compiled" and (probe.is_isolated or settings.backend == "gymnasium"):
        backend = "gymnasium"

    time_limit = _resolve_time_limit(settings.id, probe, backend)
    if properties.time_limit is None and backend != "vector":
        env_factory = partial(_create_limited_env, env_factory, time_limit or MAX_EPISODE_STEPS)

    is_deterministic_kernel = properties.kind == "compiled" and not probe.nondeterminism_reason
    descriptor = EnvDescriptor(
        id=settings.id,
        factory=env_factory,
        backend=backend,
        compiled_factory=compiled_factory,
        fixed_num_envs=properties.fixed_num_envs,
        reuse_instances=settings.reuse_instances,
        is_isolated=probe.is_isolated,
        process_bytes=properties.process_bytes,
        time_limit=time_limit,
        is_endless=probe.is_endless,
        first_episode_length=probe.first_episode_length,
        observation_space=properties.observation_space,
        action_space=properties.action_space,
        observation_layout=ObservationLayout.from_space(
            properties.observation_space, keep_images=False
        ),
        action_layout=ActionLayout.from_space(properties.action_space, is_masked=probe.is_masked),
        use_masks=settings.use_masks,
        reward_threshold=properties.reward_threshold,
        observation_offset=None,
        trace=probe.trace,
        probe_step_count=step_counter.count,
        nondeterminism_reason=_resolve_nondeterminism_reason(settings, probe),
        is_known_deterministic=bool(compiled_factory) or is_deterministic_kernel,
        fingerprint=_compute_fingerprint(probe, factory, initial_signature),
        versions=properties.versions,
        tensor_device_type=properties.tensor_device_type,
    )
    if backend == "envpool":
        _validate_envpool_substitute(descriptor)
    if backend == "envpool" or compiled_factory:
        return descriptor
    return descriptor.with_offset(probe.observation_offset)


def _resolve_time_limit(env_id: str, probe: ProbeResult, backend: Backend) -> int | None:
    """Return the env's own limit, or the fallback with a warning if its episodes never end."""
    if not probe.is_endless:
        return probe.properties.time_limit
    if backend == "vector":
        raise ConfigError(
            f"{env_id} did not end an episode in {MAX_EPISODE_STEPS:,} steps. The sub-envs of a "
            "vector env cannot be reset from outside, so give the env a time limit."
        )
    warn_about_truncation(env_id)
    return FALLBACK_TIME_LIMIT


def warn_about_truncation(env_id: str) -> None:
    """Warn that the episodes of an env without a time limit are truncated."""
    logger.warning(
        f"{env_id} declares no time limit, and an episode reached {MAX_EPISODE_STEPS:,} steps, so "
        f"episodes are truncated at {FALLBACK_TIME_LIMIT:,} steps. Set env.max_episode_steps to "
        "choose another limit."
    )


def _create_limited_env(factory: EnvFactory, time_limit: int) -> gym.Env:
    return gym.wrappers.TimeLimit(factory(), time_limit)


def _resolve_nondeterminism_reason(settings: EnvSettings, probe: ProbeResult) -> str | None:
    """Return the probe's reason, unless a new instance for every episode removes it."""
    if probe.nondeterminism_reason == REASON_STATE_LEAK and not settings.reuse_instances:
        logger.warning(
            f"{settings.id} keeps state between episodes, which env.reuse_instances=false "
            "discards. If it iterates over data or levels, only the first ones are ever used."
        )
        return None
    return probe.nondeterminism_reason


def _compute_fingerprint(
    probe: ProbeResult, factory: EnvFactory | None, initial_signature: dict[str, str]
) -> Fingerprint:
    """Compute the fingerprint. `initial_signature` is the factory's from before the probe."""
    properties = probe.properties
    serialized_spaces = [
        serialize_space(properties.observation_space),
        serialize_space(properties.action_space),
    ]
    factory_digest = None
    if factory:
        # A value that changes when an instance is built, such as a counter, is not part of the
        # env's identity.
        stable_entries = initial_signature.items() & get_closure_signature(factory).items()
        factory_digest = compute_digest(repr(sorted(stable_entries)))
    return Fingerprint(
        spaces=compute_digest(json.dumps(serialized_spaces)),
        time_limit=properties.time_limit,
        factory=factory_digest,
        trace=None if probe.nondeterminism_reason == REASON_IGNORES_SEED else probe.trace,
    )


def _is_modified(settings: EnvSettings) -> bool:
    """Return whether the settings rule out a faster equivalent of the registered env."""
    return bool(settings.kwargs or settings.wrappers or settings.isolate)


def is_envpool_substitute(settings: EnvSettings) -> bool:
    """Return whether EnvPool only replaces a Gymnasium env during training.

    In that case Gymnasium's env gives the final returns. In any other case with
    `env.backend=envpool`, EnvPool's env is the env itself, and is run like any vector env.
    """
    spec = gym.registry.get(settings.id)
    is_gymnasium_env = spec is not None and str(spec.entry_point).startswith("gymnasium.")
    is_unmodified = not _is_modified(settings.resolve_for_purpose("train"))
    return settings.backend == "envpool" and is_gymnasium_env and is_unmodified


def _validate_envpool_substitute(descriptor: EnvDescriptor) -> None:
    import_envpool(descriptor.id)
    has_box_observations = isinstance(descriptor.observation_space, gym.spaces.Box)
    if descriptor.action_layout.is_masked or not has_box_observations:
        raise ConfigError(
            f"EnvPool's {descriptor.id} lacks the action mask or the observations of Gymnasium's. "
            "Use env.backend=gymnasium."
        )
