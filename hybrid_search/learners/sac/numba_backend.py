"""Runs SAC's updates in the compiled kernel, for an MLP on the CPU.

The kernel uses one thread or two. The results do not depend on the number of threads.
"""

import numpy as np
import torch

from hybrid_search._kernels.sac_mlp.spec import ParameterVector, UpdateBatch, UpdateSpec
from hybrid_search._kernels.sac_mlp.workspace import Workspace
from hybrid_search.learners.compiled_update import (
    ThreadingSelector,
    create_layer_specs,
    pad_hyperparams,
    run_two_parts,
)
from hybrid_search.learners.sac.critic import (
    CRITIC_COUNT,
    LAYER_NORM_EPS,
    MAX_ATOM_VALUE,
    CriticLayout,
)
from hybrid_search.learners.sac.loss import JACOBIAN_EPS
from hybrid_search.learners.sac.types import SacState, TrainableVector, UpdateInputs
from hybrid_search.networks.layout import Architecture
from hybrid_search.runtime.thread_pool import ThreadPool


def _view_vector(vector: TrainableVector) -> ParameterVector:
    """Return NumPy views of the parameters and moments of `vector`."""
    moments = [moment.numpy()[0] for moment in vector.optimizer.moments]
    return ParameterVector(vector.params.numpy()[0], moments)


def _view_critics(state: SacState) -> list[ParameterVector]:
    """Return NumPy views of each critic's parameters, moments and target."""
    tensors = (state.critics.params, state.target_critics, *state.critics.optimizer.moments)
    critic_rows = zip(*(tensor.view(CRITIC_COUNT, -1).numpy() for tensor in tensors), strict=True)
    return [ParameterVector(params, moments, target) for params, target, *moments in critic_rows]


class NumbaMlpBackend:
    """Computes what `TorchBackend` does, up to rounding, in one kernel call for all updates.

    Args:
        state: The parameters and moments, which the updates change in place.
        architecture: The actor's architecture, an MLP.
        critic_layout: The critics' layout.
        thread_pool: Provides a second thread, if its size is at least 2.
        optimizer_name: `adam`, `rmsprop` or `sgd`.
        tau: The rate at which the target critics follow the critics.
        batch_size: The transitions of each update.
    """

    def __init__(
        self,
        state: SacState,
        architecture: Architecture,
        critic_layout: CriticLayout,
        thread_pool: ThreadPool,
        *,
        optimizer_name: str,
        tau: float,
        batch_size: int,
    ) -> None:
        layout = architecture.layout
        (log_std_layer,) = create_layer_specs([layout.log_std], architecture.get_activation)
        spec = UpdateSpec(
            actor_layers=create_layer_specs(layout.actor, architecture.get_activation),
            log_std_layer=log_std_layer,
            critic_layers=create_layer_specs(critic_layout.layers, lambda _: "relu"),
            has_layer_norm=critic_layout.has_layer_norm,
            layer_norm_eps=LAYER_NORM_EPS,
            jacobian_eps=JACOBIAN_EPS,
            max_atom_value=MAX_ATOM_VALUE,
            batch_size=batch_size,
            optimizer_name=optimizer_name,
            tau=tau,
        )
        self._workspace = Workspace(
            spec,
            actor=_view_vector(state.actor),
            critics=_view_critics(state),
            log_temperature=_view_vector(state.log_temperature),
        )
        self._thread_pool = thread_pool
        self._threading = ThreadingSelector(can_split=thread_pool.size > 1)

    def run_updates(self, inputs: UpdateInputs) -> np.ndarray:
        """Run the updates in order, and return the sums of `STATISTIC_NAMES` over them."""
        transitions = inputs.transitions
        batch = UpdateBatch(
            features=transitions.features,
            actions=transitions.actions,
            rewards=transitions.rewards,
            discounts=transitions.discounts,
            next_features=transitions.next_features,
            next_action_noise=inputs.next_action_noise,
            action_noise=inputs.action_noise,
            is_actor_update=inputs.is_actor_update,
            critic_hyperparams=pad_hyperparams(inputs.critic_hyperparams),
            actor_hyperparams=pad_hyperparams(inputs.actor_hyperparams),
        )
        workspace = self._workspace
        workspace.load_batch(batch, inputs.target_entropy)
        optimizer_step_count = len(batch.critic_hyperparams) + len(batch.actor_hyperparams)
        # The moments of dead units decay into denormal numbers, which are slow on many processors.
        torch.set_flush_denormal(True)
        try:
            with self._threading.select_mode(optimizer_step_count) as is_split:
                if is_split:
                    run_two_parts(self._thread_pool, workspace.run_part, workspace.abort_barrier)
                else:
                    workspace.run_all_parts()
        finally:
            torch.set_flush_denormal(False)
        return workspace.sum_statistics()
