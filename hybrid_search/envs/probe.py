"""Runs an env on scripted actions before training, to detect how it must be run.

The probe records a trace of one instance, and then tries to reproduce it:

1. On the same instance. If that fails, the env keeps state between episodes.
2. On a new instance, while a second one runs other episodes. If that fails but a new instance
   reproduces the trace when it is alone, instances interfere and each needs its own process.
   Otherwise the env ignores its seed, and `interference` checks for a shared simulator.
"""

import itertools
import logging
import math
import pickle
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial

import numpy as np

from hybrid_search.envs.factory import EnvFactory, iter_wrapper_chain
from hybrid_search.envs.instance import (
    AnyEnvInstance,
    EnvInstance,
    EnvProperties,
    IsolatedEnvInstance,
)
from hybrid_search.envs.interference import do_instances_interfere
from hybrid_search.envs.step_counter import StepCounter
from hybrid_search.envs.trace import (
    MAX_TRACE_STEPS,
    EnvSpaces,
    ProbeStep,
    ScriptedPolicy,
    Trace,
    compute_trace_entry,
    is_deterministic,
    suppress_env_errors,
)
from hybrid_search.errors import (
    ConfigError,
    HybridSearchError,
    WorkerError,
)

logger = logging.getLogger(__name__)

MAX_EPISODE_STEPS = 250_000
"""If an env without a time limit reaches this episode length, the episode counts as endless."""

REASON_IGNORES_SEED = "new instances respond differently to the same seeds and actions"
REASON_STATE_LEAK = "an instance keeps state between episodes"

_MIN_TRACE_STEPS = 16
_TRACE_TIMEOUT_SECONDS = 0.5
_EPISODE_TIMEOUT_SECONDS = 2
_RESET_CHECK_TIMEOUT_SECONDS = 0.1
_RESET_CHECK_STEPS = 3
_RESET_CHECK_SEEDS = 64
_SLOW_PROBE_WARNING_SECONDS = 20
# float32 starts to lose a feature whose magnitude exceeds this multiple of its spread.
_MAX_MAGNITUDE_TO_SPREAD = 1000


@dataclass(frozen=True, kw_only=True)
class ProbeResult:
    """What the probe has detected.

    Attributes:
        properties: The properties of the first instance.
        trace: The responses of the first instance to the scripted seeds and actions.
        nondeterminism_reason: Why the trace could not be reproduced, or None if it could.
        is_isolated: Whether each instance runs in its own process.
        is_endless: Whether the env has no time limit and ended no episode in `MAX_EPISODE_STEPS`.
        first_episode_length: The steps of the first scripted episode, or None if it did not end.
        is_masked: Whether the env provides action masks.
        observation_offset: What to subtract from flat observations before they are rounded to
            float32, or None if no feature needs that.
    """

    properties: EnvProperties
    trace: Trace
    nondeterminism_reason: str | None
    is_isolated: bool
    is_endless: bool
    first_episode_length: int | None
    is_masked: bool
    observation_offset: np.ndarray | None


class _IsolationRequiredError(Exception):
    """Instances of the env may work only if each has its own process."""


def _measure_first_episode(
    trace: Trace, steps: Iterator[ProbeStep], *, has_time_limit: bool
) -> int | None:
    """Return the length of the trace's first episode, or None if it does not end.

    The episode continues beyond the trace, on the rest of `steps`. With a time limit it is known to
    end, so after a timeout the steps so far are returned as a lower bound.
    """
    for length, (_, _, done) in enumerate(trace):  # The first entry belongs to the reset.
        if done:
            return length
    deadline = time.monotonic() + _EPISODE_TIMEOUT_SECONDS if has_time_limit else math.inf
    warning_time = time.monotonic() + _SLOW_PROBE_WARNING_SECONDS
    for length, step in enumerate(itertools.islice(steps, MAX_EPISODE_STEPS), len(trace)):
        if step.done or time.monotonic() > deadline:
            return length
        if time.monotonic() > warning_time:
            warning_time = math.inf
            logger.warning(
                "Checking whether the env ever ends an episode. Set env.max_episode_steps to skip "
                "this check."
            )
    return None


def _is_reset_stateless(instance: AnyEnvInstance, policy: ScriptedPolicy) -> bool:
    """Start many episodes twice, since leaked state such as a sticky action shows in only a few."""
    deadline = time.monotonic() + _RESET_CHECK_TIMEOUT_SECONDS

    def trace_episode_start(seed: int) -> Trace:
        steps = policy.iter_steps(instance, first_seed=seed, first_action_index=seed)
        return [compute_trace_entry(step) for step in itertools.islice(steps, _RESET_CHECK_STEPS)]

    with suppress_env_errors():
        for seed in range(_RESET_CHECK_SEEDS):
            if time.monotonic() >= deadline:
                break
            first_trace = trace_episode_start(seed)
            if trace_episode_start(seed) != first_trace:
                return False
        return True
    return False


def probe_env(
    factory: EnvFactory,
    step_counter: StepCounter,
    *,
    use_masks: bool,
    isolate: bool | None,
    is_known_deterministic: bool,
) -> ProbeResult:
    """Build a few instances of an env, and detect how the env must be run.

    Args:
        factory: A factory from `create_env_factory`.
        step_counter: The counter to which the steps of all instances are added.
        use_masks: Whether to read the env's action masks.
        isolate: Whether each instance gets its own process, or None to detect if that is needed.
        is_known_deterministic: If True, the search for state that survives a reset is skipped.

    Returns:
        The findings of the probe.

    Raises:
        ConfigError: If the env violates Gymnasium's API, or needs its own process but cannot be
            pickled. An exception from the env itself propagates.
    """
    run_checks = partial(_run_checks, is_known_deterministic=is_known_deterministic)
    first_error: BaseException | None = None
    if not isolate:
        create_instance = _try_create_local_instance if isolate is None else EnvInstance
        try:
            return run_checks(
                partial(create_instance, factory, step_counter, use_masks=use_masks),
                isolate=isolate,
            )
        except _IsolationRequiredError as error:
            first_error = error.__cause__
    try:
        return run_checks(
            partial(IsolatedEnvInstance, factory, step_counter, use_masks=use_masks), isolate=True
        )
    except (pickle.PicklingError, TypeError) as error:
        first_error = first_error or ConfigError(
            "each instance of the env needs its own process, but the env cannot be pickled "
            f"({error}). Define it in a module, or set env.isolate=false."
        )
    except WorkerError as error:  # Isolation does not help.
        first_error = first_error or error
    raise first_error


def _try_create_local_instance(
    factory: EnvFactory, step_counter: StepCounter, *, use_masks: bool
) -> EnvInstance:
    """Build an instance. A failure may mean that the simulator allows one instance per process."""
    try:
        return EnvInstance(factory, step_counter, use_masks=use_masks)
    except HybridSearchError:
        raise
    except Exception as error:
        raise _IsolationRequiredError from error


def _run_checks(
    create_instance: Callable[[], AnyEnvInstance],
    *,
    isolate: bool | None,
    is_known_deterministic: bool,
) -> ProbeResult:
    with closing(create_instance()) as instance:
        properties = instance.get_properties()
        spaces = (properties.observation_space, properties.action_space)
        policy = ScriptedPolicy(spaces)
        steps = policy.iter_steps(instance)
        trace, observations = _record_initial_trace(steps)
        has_time_limit = bool(properties.time_limit)
        first_episode_length = _measure_first_episode(trace, steps, has_time_limit=has_time_limit)
        # The state of a compiled env is cleared at each reset.
        if is_known_deterministic or properties.kind == "compiled":
            has_state_leak = False
        else:
            has_state_leak = not (
                is_deterministic(instance, spaces, trace) and _is_reset_stateless(instance, policy)
            )

    nondeterminism_reason = None
    if not _are_new_instances_deterministic(create_instance, spaces, trace, isolate=isolate):
        nondeterminism_reason = REASON_IGNORES_SEED
    elif has_state_leak:
        nondeterminism_reason = REASON_STATE_LEAK
    return ProbeResult(
        properties=properties,
        trace=trace,
        nondeterminism_reason=nondeterminism_reason,
        is_isolated=bool(isolate),
        is_endless=not (has_time_limit or first_episode_length),
        first_episode_length=first_episode_length,
        is_masked=policy.has_seen_mask,
        observation_offset=_estimate_observation_offset(observations),
    )


def _record_initial_trace(steps: Iterator[ProbeStep]) -> tuple[Trace, list[np.ndarray]]:
    """Return a trace, which is shorter for a slow env, and its first observations as float64."""
    trace = []
    observations: list[np.ndarray] = []
    deadline = time.monotonic() + _TRACE_TIMEOUT_SECONDS
    for step in itertools.islice(steps, MAX_TRACE_STEPS):
        trace.append(compute_trace_entry(step))
        if len(observations) < _MIN_TRACE_STEPS:
            observations.append(step.observation.astype(float))
        elif time.monotonic() > deadline:
            break
    return trace, observations


def _are_new_instances_deterministic(
    create_instance: Callable[[], AnyEnvInstance],
    spaces: EnvSpaces,
    trace: Trace,
    *,
    isolate: bool | None,
) -> bool:
    """Return whether a new instance reproduces the trace, beside another one.

    Raises:
        _IsolationRequiredError: If `isolate` is None, and instances interfere.
        ConfigError: If instances interfere although each has its own process.
    """
    with ExitStack() as stack:
        instance = stack.enter_context(closing(create_instance()))
        concurrent_instance = stack.enter_context(closing(create_instance()))
        if _is_same_base_env(instance, concurrent_instance):
            raise ConfigError(
                "the env factory returned the same instance twice. "
                "It must build a new env on every call."
            )
        if is_deterministic(instance, spaces, trace, concurrent_instance):
            return True
    if isolate is False:
        return False
    with closing(create_instance()) as sole_instance:
        is_deterministic_alone = is_deterministic(sole_instance, spaces, trace)
    if not (is_deterministic_alone or do_instances_interfere(create_instance, spaces)):
        return False
    if isolate is None:
        raise _IsolationRequiredError
    if not is_deterministic_alone:
        # The statistical test also detects the delay that the other instance causes.
        logger.warning(
            "The env's observations change when another instance is reset, even in a separate "
            "process. That is harmless if they depend on the clock. If the instances share a "
            "server, a file or a device, give each its own."
        )
        return False
    raise ConfigError(
        "instances of the env interfere even in separate processes, so they share a server, a file "
        "or a device. Give each instance its own, or set env.isolate=false to skip this check."
    )


def _is_same_base_env(first: AnyEnvInstance, second: AnyEnvInstance) -> bool:
    if not (isinstance(first, EnvInstance) and isinstance(second, EnvInstance)):
        return False
    *_, first_base_env = iter_wrapper_chain(first.env)
    *_, second_base_env = iter_wrapper_chain(second.env)
    return first_base_env is second_base_env


def _estimate_observation_offset(observations: list[np.ndarray]) -> np.ndarray | None:
    """Return the median of each feature, such as a timestamp, whose changes float32 would lose."""
    with np.errstate(all="ignore"):
        stacked = np.stack(observations)
        loses_precision = (stacked.astype(np.float32) != stacked).any(0)
        low, median, high = np.quantile(stacked, (0.2, 0.5, 0.8), axis=0)
        # A constant feature, such as a goal, needs an offset only if it is large.
        spread = np.where(high > low, high - low, 1)
        is_far_from_zero = np.abs(median) > _MAX_MAGNITUDE_TO_SPREAD * spread
        needs_offset = loses_precision & is_far_from_zero
    return np.where(needs_offset, median, 0) if needs_offset.any() else None
