"""Runs PPO's epochs of minibatches in the compiled kernel, for an MLP on the CPU with `ppo_loss`.

Several members are distributed over the threads. A single member's actor and critic can run on
two threads. The results do not depend on the number of threads.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from hybrid_search._kernels.ppo_mlp.spec import BatchColumns, HeadSpec, MemberUpdate, UpdateSpec
from hybrid_search._kernels.ppo_mlp.workspace import NetworkPart, Workspace
from hybrid_search.learners.compiled_update import (
    ThreadingSelector,
    create_layer_specs,
    pad_hyperparams,
    run_two_parts,
)
from hybrid_search.learners.ppo.batch import ImageBuffer, get_field_widths
from hybrid_search.learners.ppo.loss import STATISTIC_NAMES
from hybrid_search.learners.ppo.minibatch_step import PpoMinibatchStep, TrainState
from hybrid_search.networks.layout import Architecture
from hybrid_search.runtime.thread_pool import ThreadPool

_PARTS_BY_THREAD = (NetworkPart.ACTOR, NetworkPart.CRITIC)


def _create_head_spec(architecture: Architecture, bound_coef: float) -> HeadSpec:
    action_layout = architecture.action
    return HeadSpec(
        binary_dim=action_layout.binary_dim,
        category_sizes=action_layout.category_sizes,
        bound_coefs=tuple(
            0.0 if index in action_layout.unbounded_indices else bound_coef
            for index in range(action_layout.continuous_dim)
        ),
        is_masked=action_layout.is_masked,
        is_squashed=architecture.squash,
    )


def _get_batch_columns(architecture: Architecture) -> BatchColumns:
    first_columns = {}
    column_count = 0
    for name, width in get_field_widths(architecture).items():
        first_columns[name] = column_count
        column_count += width
    return BatchColumns(
        feature_dim=architecture.observation.feature_dim,
        actions=first_columns["actions"],
        masks=first_columns["masks"],
        old_log_prob=first_columns["log_probability"],
        advantages=first_columns["advantages"],
        returns=first_columns["returns"],
        column_count=column_count,
    )


def _create_update_spec(step: PpoMinibatchStep, sample_count: int, epoch_count: int) -> UpdateSpec:
    architecture = step.network.architecture
    layout = architecture.layout
    (log_std_layer,) = create_layer_specs([layout.log_std], architecture.get_activation)
    return UpdateSpec(
        actor_layers=create_layer_specs(layout.actor, architecture.get_activation),
        log_std_layer=log_std_layer,
        critic_layers=create_layer_specs(layout.critic, architecture.get_activation),
        shared_layer_count=architecture.tied_layers,
        policy_param_count=architecture.policy_param_count,
        param_count=architecture.param_count,
        head=_create_head_spec(architecture, step.bound_coef),
        columns=_get_batch_columns(architecture),
        sample_count=sample_count,
        batch_size=step.batch_size,
        epoch_count=epoch_count,
        optimizer_name=step.optimizer_name,
        max_grad_norm=step.max_grad_norm,
    )


class NumbaMlpBackend:
    """Calls the compiled update once for each member.

    Args:
        step: The definition of an optimizer step.
        state: The parameters and moments, which `run_epochs` changes in place.
        thread_pool: The threads for the members, or for one member's actor and critic.
        sample_count: The samples in each member's batch.
        epoch_count: The passes over the batch.
    """

    def __init__(
        self,
        step: PpoMinibatchStep,
        state: TrainState,
        thread_pool: ThreadPool,
        *,
        sample_count: int,
        epoch_count: int,
    ) -> None:
        self._thread_pool = thread_pool
        self._params = state.params.numpy()
        self._moments = [moment.numpy() for moment in state.moments]
        member_count = len(self._params)
        spec = _create_update_spec(step, sample_count, epoch_count)
        self._workspaces = [Workspace(spec) for _ in range(min(member_count, thread_pool.size))]

        has_spare_thread = member_count == 1 and thread_pool.size > 1
        can_split = has_spare_thread and self._workspaces[0].supports_two_threads
        self._threading = ThreadingSelector(can_split=can_split)

    def compute_values(self, features: np.ndarray) -> np.ndarray:
        """Return the `[members, samples]` values of `[members, samples, feature_dim]` features."""
        values = np.empty(features.shape[:2], np.float32)

        def evaluate_member(member: int, workspace: Workspace) -> None:
            values[member] = workspace.compute_values(self._params[member], features[member])

        self._map_members(evaluate_member)
        return values

    def run_epochs(
        self,
        packed_batch: Tensor,
        images: ImageBuffer | None,
        permutations: np.ndarray,
        hyperparams: np.ndarray,
        loss_settings: Mapping[str, Any],
    ) -> np.ndarray:
        """Do what `TorchBackend.run_epochs` does. An MLP has no `images`."""
        packed_array = packed_batch.numpy()
        padded_hyperparams = pad_hyperparams(hyperparams)
        statistic_sums = np.zeros((len(self._params), len(STATISTIC_NAMES)), np.float32)

        def update_member(member: int, workspace: Workspace) -> None:
            update = MemberUpdate(
                params=self._params[member],
                moments=[moment[member] for moment in self._moments],
                hyperparams=padded_hyperparams,
                clip=loss_settings["clip"],
                value_coef=loss_settings["value_coef"],
                entropy_coef=loss_settings["entropy_coef"],
            )
            workspace.load_batch(packed_array[member], permutations[:, member])
            if is_split:
                self._run_split_network(workspace, update)
            else:
                workspace.run_epochs(NetworkPart.ALL, update)
            statistic_sums[member] = workspace.sum_statistics()

        with self._threading.select_mode() as is_split:
            self._map_members(update_member)
        return statistic_sums

    def _run_split_network(self, workspace: Workspace, update: MemberUpdate) -> None:
        """Update the actor on the calling thread, and the critic on another."""
        run_two_parts(
            self._thread_pool,
            lambda index: workspace.run_epochs(_PARTS_BY_THREAD[index], update),
            lambda index: workspace.abort_barrier(_PARTS_BY_THREAD[index]),
        )

    def _map_members(self, function: Callable[[int, Workspace], None]) -> None:
        """Call `function` for every member. Each thread takes the next member when it is free."""
        pending_members = iter(range(len(self._params)))

        def process_members(thread_index: int) -> None:
            for member in pending_members:
                function(member, self._workspaces[thread_index])

        self._thread_pool.run_with_caller(process_members, len(self._workspaces))
