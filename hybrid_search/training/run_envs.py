"""The training and evaluation envs of a run, and the checks that they suit it."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple, NoReturn

import numpy as np

from hybrid_search.config.overrides import get_override_key
from hybrid_search.config.unused_settings import check_no_unused_settings
from hybrid_search.envs.descriptor import EnvDescriptor, open_env
from hybrid_search.envs.factory import EnvFactory
from hybrid_search.envs.fingerprint import Fingerprint, describe_difference
from hybrid_search.envs.spaces import are_spaces_compatible
from hybrid_search.errors import ConfigError
from hybrid_search.settings.env import EnvSettings
from hybrid_search.settings.run import RunSettings
from hybrid_search.storage.code_version import CodeVersion
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.user_code import read_user_code


class RunEnvs(NamedTuple):
    """The descriptors of a run's training env and evaluation env.

    Attributes:
        train: The training env.
        eval: The evaluation env.
        modified_state: The user's files and variables that the envs modified when probed.
    """

    train: EnvDescriptor
    eval: EnvDescriptor
    modified_state: frozenset[str] = frozenset()

    @property
    def fingerprints(self) -> dict[str, Fingerprint]:
        """The fingerprint of each env, by purpose."""
        return {"train": self.train.fingerprint, "eval": self.eval.fingerprint}

    def with_offset(self, observation_offset: np.ndarray | None) -> RunEnvs:
        """Return both descriptors with the offset that is subtracted from observations."""
        return self._replace(
            train=self.train.with_offset(observation_offset),
            eval=self.eval.with_offset(observation_offset),
        )


def open_envs(settings: EnvSettings, factory: EnvFactory | None = None) -> RunEnvs:
    """Probe the training env and, if its settings differ, the evaluation env.

    Raises:
        ConfigError: If an env cannot be created, or one policy cannot act in both.
    """
    user_code = read_user_code({"env": settings.model_dump()}, factory)
    envs = _probe_envs(settings, factory)
    return envs._replace(modified_state=user_code.find_modified_state())


def _probe_envs(settings: EnvSettings, factory: EnvFactory | None) -> RunEnvs:
    train_env = open_env(settings, factory)
    if settings.resolve_for_purpose("train") == settings.resolve_for_purpose("eval"):
        return RunEnvs(train=train_env, eval=train_env)
    eval_env = open_env(settings, factory, "eval")
    if not are_spaces_compatible(train_env.spaces, eval_env.spaces):
        raise ConfigError(
            f"training has the spaces {train_env.observation_space} and {train_env.action_space}, "
            f"but evaluation has {eval_env.observation_space} and {eval_env.action_space}. Move "
            "what changes them into env.kwargs or env.wrappers."
        )
    if train_env.action_layout != eval_env.action_layout:
        raise ConfigError(
            "only one of training and evaluation has an action mask. Move what provides it "
            "into env.kwargs or env.wrappers."
        )
    return RunEnvs(train=train_env, eval=eval_env).with_offset(train_env.observation_offset)


def bind_envs(envs: RunEnvs, settings: RunSettings, overrides: Sequence[str]) -> RunEnvs:
    """Return the descriptors with the observation layout and the device of the run's network.

    Raises:
        ConfigError: If the network does not suit the env, or one of `overrides` sets a setting
            that the env leaves unused.
    """
    network = settings.network
    device_type = None if settings.device == "cpu" else settings.device

    def bind_env(env: EnvDescriptor) -> EnvDescriptor:
        return dataclasses.replace(env.with_network_layout(network), policy_device_type=device_type)

    train_env = bind_env(envs.train)
    is_cnn = network.convolutions is not None and not network.gru_hidden_size
    if is_cnn and not train_env.observation_layout.images:
        raise ConfigError(
            f"network=cnn does not fit: the observation space {train_env.observation_space} has "
            "no image, which is a Box with sides of at least 5 and with channels or an integer "
            "dtype. Use network=mlp, or a wrapper that reshapes it."
        )
    check_no_unused_settings(settings, set(map(get_override_key, overrides)), train_env)
    return envs._replace(train=train_env, eval=bind_env(envs.eval))


def check_same_envs(
    run_directory: RunDirectory, fingerprints: Mapping[str, Fingerprint], code: CodeVersion
) -> None:
    """Raise `ConfigError` if the stored run's envs have other fingerprints than these.

    If `code` has accepted an edit, the envs must still behave alike, but the factories may differ.
    """
    for purpose, stored_fingerprint in run_directory.read_metadata().get("envs", {}).items():
        difference = describe_difference(
            stored_fingerprint, fingerprints[purpose], ignore_factory=code.has_accepted_changes
        )
        if difference:
            raise_env_changed(run_directory, difference)


def check_same_task(run_directory: RunDirectory, envs: RunEnvs, code: CodeVersion) -> None:
    """Raise `ConfigError` if `envs` are not those of the stored run.

    Without `run.json` there are no fingerprints, so the spaces of the stored policy are compared.
    """
    check_same_envs(run_directory, envs.fingerprints, code)
    if not run_directory.metadata_path.exists() and run_directory.policy_path.exists():
        from hybrid_search.storage.policy import load_policy

        policy = load_policy(run_directory.path, best=False)
        policy_spaces = (policy.observation_space, policy.action_space)
        if not are_spaces_compatible(envs.train.spaces, policy_spaces):
            raise_env_changed(run_directory, "its spaces differ")


def raise_env_changed(run_directory: RunDirectory, difference: str) -> NoReturn:
    """Raise the `ConfigError` for a stored run whose env has changed as `difference` says."""
    raise ConfigError(
        f"{run_directory.path} holds a run on another env: {difference}. Undo the change to the "
        "env's code, data or packages, or choose another directory."
    )
