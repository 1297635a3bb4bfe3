"""Initialization of a run from another run's policy, which `init_from` names."""

from typing import TYPE_CHECKING, Any

import numpy as np

from hybrid_search._utils.state import StateDict
from hybrid_search.config.source_run import get_inherited_settings, locate_source_run
from hybrid_search.envs.descriptor import EnvDescriptor
from hybrid_search.envs.fingerprint import compute_digest
from hybrid_search.envs.spaces import are_spaces_compatible
from hybrid_search.errors import ConfigError, CorruptFileError
from hybrid_search.settings.base import format_value
from hybrid_search.settings.network import CRITIC_KEYS
from hybrid_search.settings.run import RunSettings
from hybrid_search.training.teacher import load_teacher

if TYPE_CHECKING:  # Checking a source run needs no torch.
    from hybrid_search.algorithms.operators import WarmStart
    from hybrid_search.networks.module_spec import ModuleSpec
    from hybrid_search.runtime.context import RunContext


def check_init_from(settings: RunSettings, env: EnvDescriptor) -> ModuleSpec | None:
    """Load the run or the function that `init_from` names, to raise any error that it would.

    Returns:
        The user's network module that the new run inherits, if any.
    """
    assert settings.init_from is not None
    if settings.has_teacher:
        load_teacher(settings.init_from)
        return None
    return SourceRun(settings, env).policy.architecture.module


class SourceRun:
    """The run that `init_from` names.

    Attributes:
        policy: Its best or last policy, as `init_from` and `init_from_best` select.
    """

    def __init__(self, settings: RunSettings, env: EnvDescriptor) -> None:
        """Load the policy, and check it against the `settings` and the `env` of the new run.

        Raises:
            ConfigError: If there is no policy, or it would act differently in the new run.
        """
        from hybrid_search.storage.policy import read_policy

        assert settings.init_from is not None
        self._override = f"init_from={settings.init_from}"
        self._network_settings = settings.network
        location = locate_source_run(settings.init_from, best=bool(settings.init_from_best))
        self._directory = location.directory
        self._is_best = location.is_best
        try:
            self.policy = read_policy(location)
        except ConfigError as error:
            raise ConfigError(f"init_from: {error}") from None
        self._check_env(env)
        self._check_settings(normalize_observations=settings.algo.normalize_observations)

    def load_into(self, context: RunContext) -> tuple[WarmStart, dict[str, Any]]:
        """Copy the policy's observation statistics into `context`, and build the start parameters.

        The critic is transferred too if the source's checkpoint has a matching critic for exactly
        this policy. Otherwise the critic is newly initialized.

        Returns:
            The start of the new run, and the `init_from` entry of its summary.
        """
        import torch

        from hybrid_search.algorithms.operators import WarmStart, get_reward_stats

        architecture = context.architecture
        checkpoint = self._read_checkpoint()
        params = context.sample_initial_params().cpu().numpy()
        reward_stats = {}
        if checkpoint and architecture.has_critic:
            stored_params = self._find_stored_params(checkpoint, params)
            if stored_params is not None:
                params[:] = stored_params
                # The critic's values are in units of the normalized rewards.
                reward_stats = get_reward_stats(checkpoint["operators"])
        params[:, : architecture.actor_param_count] = self.policy.parameters
        if architecture.is_stochastic and self.policy.log_std is not None:
            if not self.policy.architecture.has_std_layer:
                params[:, architecture.log_std_bias_slice] = self.policy.log_std
            elif architecture.has_std_layer:
                params[:, architecture.log_std_slice] = self.policy.log_std
        if context.observation_stats:
            context.observation_stats.scaling[:] = self.policy.scaling
        warm_start = WarmStart(
            params=torch.from_numpy(params).to(context.device), reward_stats=reward_stats
        )
        return warm_start, self._build_summary_entry(checkpoint)

    def _check_env(self, env: EnvDescriptor) -> None:
        policy = self.policy
        if not are_spaces_compatible(env.spaces, (policy.observation_space, policy.action_space)):
            observation_space, action_space = env.spaces
            raise ConfigError(
                f"{self._override} was made for the spaces {policy.observation_space} and "
                f"{policy.action_space}, but this env has {observation_space} and {action_space}."
            )
        if policy.architecture.action.binary_dim != env.action_layout.binary_dim:
            raise ConfigError(
                f"{self._override} has another policy head for binary actions, since only one of "
                "the two runs uses action masks. Give both the same env.use_masks."
            )

    def _check_settings(self, *, normalize_observations: bool) -> None:
        source_values = get_inherited_settings(
            self.policy.network.model_dump(), normalize_observations=self.policy.scaling is not None
        )
        new_values = get_inherited_settings(
            self._network_settings.model_dump(), normalize_observations=normalize_observations
        )
        for key, source_value in source_values.items():
            if source_value != new_values[key]:
                raise ConfigError(
                    f"{self._override} has {key}={format_value(source_value)}, not "
                    f"{format_value(new_values[key])}. Remove {key}, so that the run inherits it."
                )

    def _read_checkpoint(self) -> StateDict | None:
        """Return the source's checkpoint if it is readable. The policy can be used without it."""
        try:
            return self._directory.read_checkpoint()
        except ConfigError, CorruptFileError:
            return None

    def _find_stored_params(
        self, checkpoint: StateDict, new_params: np.ndarray
    ) -> np.ndarray | None:
        """Return the checkpoint's parameters that add a suitable critic to the policy, if any.

        A finished run's best policy may be its last, so both of the checkpoint's are candidates.
        """
        best = checkpoint["evaluator"]["best"]
        candidates = [checkpoint["params"]]
        if self._is_best and best:
            candidates.append(best["params"])
        return next(
            (params for params in candidates if self._has_matching_critic(params, new_params)), None
        )

    def _has_matching_critic(self, stored_params: np.ndarray, new_params: np.ndarray) -> bool:
        """Return whether `stored_params` belong to the policy and suit the new run's critic."""
        policy = self.policy
        stored_actor_params = stored_params[:, : policy.architecture.actor_param_count]
        has_same_critic_settings = all(
            getattr(policy.network, key) == getattr(self._network_settings, key)
            for key in CRITIC_KEYS
        )
        return (
            stored_params.shape == new_params.shape
            and has_same_critic_settings
            and np.array_equal(stored_actor_params, policy.parameters)
        )

    def _build_summary_entry(self, checkpoint: StateDict | None) -> dict[str, Any]:
        config = self._directory.read_config() if self._directory.config_path.exists() else None
        return {
            "folder": str(self._directory.path),
            "policy": "best" if self._is_best else "last",
            "weights": compute_digest(self.policy.parameters.tobytes()),
            "algo": config["algo"]["name"] if config else None,
            "env": config["env"]["id"] if config else None,
            "env_steps": _count_total_env_steps(checkpoint) if checkpoint else None,
        }


def _count_total_env_steps(checkpoint: StateDict) -> int | None:
    """Return the env steps of a run and of all the runs before it, or None if some are unknown."""
    earlier_steps = checkpoint["init_from"]["env_steps"] if checkpoint["init_from"] else 0
    if earlier_steps is None:
        return None
    return checkpoint["context"]["counters"]["env_steps"] + earlier_steps
