"""Saving and restoring checkpoints.

A checkpoint is one nested state dict with these keys:

| Key | Content |
| --- | --- |
| `params` | The current parameters, of shape `[1, P]`. |
| `context`, `operators`, `algorithm`, `evaluator`, `provenance` | The `state_dict()` of each. |
| `settings` | The settings that the run was trained with, with secrets unresolved. |
| `seconds` | The training time. |
| `total_env_steps` | All calls of the env's `step` so far. Earlier formats lack it. |
| `metrics_size` | The number of bytes of `metrics.jsonl` that the checkpoint covers. |
| `info_names` | The names of the `info` values that have become metrics. |
| `stop_request` | The reason of a callback's persistent stop request, or None. |
| `callbacks` | The states of the user's callbacks and their env updates, if it has callbacks. |
| `observation_offset` | The offset that is subtracted from observations, or None. |
| `module` | The constants and the metadata of a user's network module, or None. |
| `start_params`, `init_from` | The parameters from a source run and their origin, or None. |

The last four are fixed at the start of a run, and `create_components` reads them.
"""

import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from hybrid_search._utils.state import StateDict, Stateful
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.callbacks.base import TrainingState
from hybrid_search.training.components import RunComponents
from hybrid_search.training.evaluation import BestPolicy
from hybrid_search.training.step_counts import count_steps, count_stored_steps


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    """The state of a run between two iterations.

    Attributes:
        checkpoint: The checkpoint, without `module`, `provenance` and `total_env_steps`, which are
            added on writing.
        observation_scaling: The observation scaling of the current policy, or None.
        best: The best policy so far, or None.
    """

    checkpoint: StateDict
    observation_scaling: np.ndarray | None
    best: BestPolicy | None


class Checkpointer:
    """Saves and restores a run's checkpoint, and saves its policy files."""

    def __init__(
        self,
        components: RunComponents,
        run_directory: RunDirectory,
        stored_settings: dict[str, Any],
        user_callbacks: Stateful,
    ) -> None:
        """Create the checkpointer. `stored_settings` must not contain resolved secrets."""
        self._components = components
        self._run_directory = run_directory
        self._stored_settings = stored_settings
        self._user_callbacks = user_callbacks
        self._has_saved_best = False
        self._saved_best: BestPolicy | None = None

    def take_snapshot(
        self, state: TrainingState, metrics_size: int, *, deep_copy: bool = False
    ) -> Snapshot:
        """Collect the state of every component.

        Args:
            state: The trainer's state.
            metrics_size: The size of `metrics.jsonl` in bytes.
            deep_copy: Whether to copy the arrays. Otherwise they are views, which the next
                iteration changes.
        """
        components = self._components
        start_params = components.start_params
        checkpoint = {
            "params": components.params.cpu().numpy(),
            "context": components.context.state_dict(),
            "operators": components.operators.state_dict(),
            "algorithm": components.algorithm.state_dict(),
            "evaluator": components.evaluator.state_dict(),
            "settings": self._stored_settings,
            "seconds": state.seconds,
            "metrics_size": metrics_size,
            "info_names": components.info_aggregator.names,
            "stop_request": state.persistent_stop_reason,
            "observation_offset": components.envs.train.observation_offset,
            "start_params": None if start_params is None else start_params.cpu().numpy(),
            "init_from": components.init_from,
        }
        if self._stored_settings.get("callbacks"):
            checkpoint["callbacks"] = self._user_callbacks.state_dict()
        scaling = components.observation_scaling
        if deep_copy:
            checkpoint = copy_state(checkpoint)
            scaling = copy_state(scaling)
        return Snapshot(
            checkpoint=checkpoint, observation_scaling=scaling, best=components.evaluator.best
        )

    def write_snapshot(self, snapshot: Snapshot) -> None:
        """Write the checkpoint, then the best policy if it has changed, then the last policy."""
        components = self._components
        run_directory = self._run_directory
        run_directory.write_checkpoint(
            snapshot.checkpoint
            | {
                "module": self._get_module_state(),
                "provenance": components.provenance.state_dict(),
                "total_env_steps": count_steps(components)["total_env_steps"],
            }
        )
        last_policy = components.create_policy(
            snapshot.checkpoint["params"], snapshot.observation_scaling
        )
        best = snapshot.best
        if not self._has_saved_best or self._saved_best is not best:
            best_policy = components.create_best_policy(best) if best else last_policy
            best_policy.save(run_directory.best_policy_path)
            self._has_saved_best = True
            self._saved_best = best
        last_policy.save(run_directory.policy_path)

    def restore_checkpoint(self, checkpoint: StateDict) -> TrainingState:
        """Load a checkpoint into the components, and return the trainer's state at that point.

        Raises:
            ConfigError: If the algorithm or the env has changed since the checkpoint.
            CorruptFileError: If `metrics.jsonl` lacks rows that the checkpoint covers.
        """
        components = self._components
        context = components.context
        previous_metrics = self._run_directory.read_metrics(checkpoint["metrics_size"])
        components.params = torch.from_numpy(checkpoint["params"]).to(context.device).clone()
        components.info_aggregator.names = checkpoint["info_names"]
        components.evaluator.load_state_dict(checkpoint["evaluator"])
        components.provenance.load_state_dict(checkpoint["provenance"])
        if "callbacks" in checkpoint:  # The operators' episodes are replayed with the env updates.
            self._user_callbacks.load_state_dict(checkpoint["callbacks"])
        components.operators.load_state_dict(checkpoint["operators"])
        components.algorithm.load_state_dict(checkpoint["algorithm"])
        # The context comes last, because replaying the operators' episodes may change it.
        context.load_state_dict(checkpoint["context"])
        context.prior_step_count += count_stored_steps(checkpoint, self._run_directory)
        if not components.operators.has_restored_episodes:
            components.provenance.record_replay_mismatch(self._run_directory)
        return TrainingState(
            iteration=context.counters.iteration,
            env_steps=context.counters.env_steps,
            seconds=checkpoint["seconds"],
            previous_metrics=previous_metrics,
            stop_reason=checkpoint["stop_request"],
            persistent_stop_reason=checkpoint["stop_request"],
        )

    def _get_module_state(self) -> StateDict | None:
        module = self._components.context.architecture.module
        if module is None:
            return None
        arrays, values = module.to_stored()
        return {"arrays": arrays, "values": values}


def copy_state(state: Any) -> Any:
    """Return a deep copy of a state dict or one of its values, with tensors as NumPy arrays."""
    if isinstance(state, dict):
        return {key: copy_state(value) for key, value in state.items()}
    if isinstance(state, np.ndarray):
        return state.copy()
    if isinstance(state, torch.Tensor):
        # `copy.deepcopy` would copy the whole storage of a view, and on the tensor's device.
        return state.detach().cpu().numpy().copy()
    return copy.deepcopy(state)
