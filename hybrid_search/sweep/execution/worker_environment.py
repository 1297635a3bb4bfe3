"""The objects that a script or a notebook has defined, and that a sweep's workers need too."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, Self

import cloudpickle
import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from hybrid_search.algorithms.registry import ALGORITHMS
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.errors import ConfigError
from hybrid_search.networks.module_spec import register_module_class
from hybrid_search.training.callbacks.instances import NO_INSTANCES, CallbackInstances
from hybrid_search.training.teacher import TEACHERS


@dataclass(frozen=True, kw_only=True)
class WorkerEnvironment:
    """The state of the calling process that is copied to each local worker.

    Attributes:
        env_factory: The user's env factory, if any.
        network_class: The user's `torch.nn.Module` class, if any.
        env_specs: By id, the registered Gymnasium envs that the sweep uses.
        pickled_algorithms: By name, the registered algorithms.
        teachers: By their `init_from` value, the callables that the sweep clones.
        pickled_callbacks: The callbacks that were passed as objects, or None if there are none.
        environment_variables: The caller's variables. The fork server outlives a sweep, and has
            only the variables that it was started with.
    """

    env_factory: EnvFactory | None = None
    network_class: type | None = None
    env_specs: Mapping[str, EnvSpec] = field(default_factory=dict)
    pickled_algorithms: Mapping[str, bytes] = field(default_factory=dict)
    teachers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    pickled_callbacks: bytes | None = None
    environment_variables: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def from_current_process(
        cls,
        env_factory: EnvFactory | None,
        network_class: type | None,
        config_text: str,
        callbacks: CallbackInstances = NO_INSTANCES,
    ) -> Self:
        """Capture the registries and the environment variables of this process.

        Args:
            env_factory: The user's env factory, if any.
            network_class: The user's `torch.nn.Module` class, if any.
            config_text: The sweep's config as text. Only envs whose id occurs in it are captured.
            callbacks: The callbacks that were passed as objects.

        Raises:
            ConfigError: If `callbacks` cannot be pickled.
        """
        env_specs = {env_id: spec for env_id, spec in gym.registry.items() if env_id in config_text}
        return cls(
            env_factory=env_factory,
            network_class=network_class,
            env_specs=env_specs,
            pickled_algorithms={name: cloudpickle.dumps(item) for name, item in ALGORITHMS.items()},
            teachers={name: teacher for name, teacher in TEACHERS.items() if name in config_text},
            pickled_callbacks=_pickle_callbacks(callbacks) if callbacks else None,
            environment_variables=dict(os.environ),
        )

    def install(self) -> None:
        """Add the captured state to the registries and variables of this process."""
        os.environ.update(self.environment_variables)
        gym.registry.update(self.env_specs)
        for name, pickled_algorithm in self.pickled_algorithms.items():
            # Its module may have left `sys.path`, which matters only to a sweep that uses it.
            with suppress(ModuleNotFoundError):
                ALGORITHMS[name] = cloudpickle.loads(pickled_algorithm)
        TEACHERS.update(self.teachers)
        if self.network_class:
            register_module_class(self.network_class)

    def copy_callbacks(self) -> CallbackInstances:
        """Return new copies of the callbacks, so that no run inherits another's state."""
        return cloudpickle.loads(self.pickled_callbacks) if self.pickled_callbacks else {}


def _pickle_callbacks(callbacks: CallbackInstances) -> bytes:
    try:
        return cloudpickle.dumps(callbacks)
    except Exception as error:
        raise ConfigError(
            f"the callbacks {list(callbacks)} cannot be sent to the sweep's workers ({error}). "
            "Create that object in on_train_start instead."
        ) from None
