"""The package versions that a run has trained with, and whether it is deterministic."""

import functools
import logging
import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

from hybrid_search._utils.state import StateDict
from hybrid_search.envs.probe import REASON_STATE_LEAK
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.run_envs import RunEnvs, raise_env_changed

logger = logging.getLogger(__name__)

_RECORDED_PACKAGES = (
    "hybrid-search",
    "torch",
    "gymnasium",
    "box2d",
    "envpool",
    "mujoco",
    "numba",
    "numpy",
)
_SIMULATION_PACKAGES = ("gymnasium", "box2d", "mujoco", "envpool")


class Provenance:
    """The facts that determine whether a run can be reproduced exactly.

    Attributes:
        versions: The current version of Python and of each relevant package, and the hash of a
            user's env module.
        version_history: Each set of `versions` that the run has had, with the env step from which
            it applied.
        nondeterminism_reason: Why the run cannot be reproduced exactly, or None if it can.
    """

    def __init__(self, envs: RunEnvs) -> None:
        """Create the provenance of a run on `envs`, with an empty `version_history`."""
        self._train_env = envs.train
        self._env_versions = envs.eval.versions | envs.train.versions
        self._checkpoint_versions: dict[str, str] = {}
        self.versions = _get_package_versions() | self._env_versions
        self.version_history: list[dict[str, Any]] = []
        self.nondeterminism_reason: str | None = None

    def record_versions(self, env_steps: int) -> None:
        """Add the current versions to the history, unless the checkpoint had the same."""
        if self.versions != self._checkpoint_versions:
            self.version_history.append({"from_env_steps": env_steps, "versions": self.versions})

    def record_nondeterminism(self, reason: str | None) -> None:
        """Store `reason` and log a warning, unless it is None or the run already has a reason."""
        if not reason or self.nondeterminism_reason:
            return
        self.nondeterminism_reason = reason
        message = (
            f"This run is not deterministic: in {self._train_env.id}, {reason}. Its results are "
            "valid, but a resume or another value of `workers` will give different ones."
        )
        if reason == REASON_STATE_LEAK:
            message += " If that is unintended, set env.reuse_instances=false."
        logger.warning(message)

    def record_replay_mismatch(self, run_directory: RunDirectory) -> None:
        """Record that the checkpoint's unfinished episodes diverged when they were replayed.

        Raises:
            ConfigError: If the env was deterministic and the version of its code has changed.
        """
        if not (self.nondeterminism_reason or self._train_env.nondeterminism_reason):
            for package in (*self._env_versions, *_SIMULATION_PACKAGES):
                stored_version = self._checkpoint_versions.get(package)
                current_version = self.versions.get(package)
                if stored_version and stored_version != current_version:
                    raise_env_changed(
                        run_directory,
                        f"{package} was {stored_version} and is {current_version}, and the stored "
                        "episodes diverge when replayed",
                    )
        self.record_nondeterminism(self._train_env.nondeterminism_reason or REASON_STATE_LEAK)

    def state_dict(self) -> StateDict:
        """Return the version history and the nondeterminism reason."""
        return {
            "version_history": self.version_history,
            "nondeterminism_reason": self.nondeterminism_reason,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the result of `state_dict`."""
        self.version_history = list(state["version_history"])
        self.nondeterminism_reason = state["nondeterminism_reason"]
        if self.version_history:
            self._checkpoint_versions = self.version_history[-1]["versions"]


@functools.cache
def _get_package_versions() -> dict[str, str]:
    """Return the versions of Python and of the recorded packages that are installed."""
    versions = {"python": platform.python_version()}
    for package in _RECORDED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return versions
