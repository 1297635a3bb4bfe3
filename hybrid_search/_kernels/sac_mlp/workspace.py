"""The buffers in which the kernel runs SAC's updates, and the records that point into them."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hybrid_search._kernels.barrier import ABORTED, create_barrier_counters
from hybrid_search._kernels.block_memory import (
    BlockMemory,
    LayerBuffers,
    RecordFields,
    create_layer_record,
    create_record,
    write_fields,
)
from hybrid_search._kernels.constants import LINEAR
from hybrid_search._kernels.gemm import TILE_WIDTH
from hybrid_search._kernels.optimizer_rules import OPTIMIZER_NAMES
from hybrid_search._kernels.optimizer_step import get_parameter_fields
from hybrid_search._kernels.sac_mlp.records import (
    JOB_RECORD,
    PART_COUNT,
    STATISTIC_COUNT,
    VECTOR_RECORD,
)
from hybrid_search._kernels.sac_mlp.spec import ParameterVector, UpdateBatch, UpdateSpec
from hybrid_search._kernels.sac_mlp.updates import run_sac_updates
from hybrid_search._kernels.simd import SIMD_WIDTH, round_up

MAX_BLOCK_SIZE = 64
"""The most samples that pass through a network together."""


class _ThreadRecords(NamedTuple):
    """The record arguments of `run_sac_updates` for one thread."""

    job: np.ndarray
    vectors: np.ndarray
    actor: np.ndarray
    critics: np.ndarray


class Workspace:
    """The memory for updating one actor, its critics and its temperature.

    Call `load_batch`, then either `run_all_parts` or, concurrently, `run_part` for both parts, and
    then `sum_statistics`.

    Args:
        spec: The networks, the batch size and the optimizer.
        actor: The actor's parameters.
        critics: The parameters of each of the two critics, with their targets.
        log_temperature: The logarithm of the entropy's weight.
    """

    def __init__(
        self,
        spec: UpdateSpec,
        actor: ParameterVector,
        critics: Sequence[ParameterVector],
        log_temperature: ParameterVector,
    ) -> None:
        self._spec = spec
        self._vectors = (*critics, actor, log_temperature)
        half_size = round_up(spec.batch_size, PART_COUNT * TILE_WIDTH) // PART_COUNT
        block_size = min(MAX_BLOCK_SIZE, round_up(spec.batch_size, TILE_WIDTH))
        self._memory = memory = BlockMemory(block_size)
        self._barrier_counters = create_barrier_counters()

        output_count = spec.critic_layers[-1].output_size
        atoms = memory.allocate_matrix(1, output_count)
        atoms[:] = np.linspace(-spec.max_atom_value, spec.max_atom_value, output_count)
        target_stride = PART_COUNT * half_size + SIMD_WIDTH
        actor_gradient_stride = round_up(len(actor.params))
        shared_fields: RecordFields = {
            "feature_dim": spec.actor_layers[0].input_size,
            "action_size": spec.log_std_layer.output_size,
            "batch_size": spec.batch_size,
            "half_size": half_size,
            "block_size": block_size,
            "stride": memory.stride,
            "targets": memory.allocate_matrix(output_count, target_stride),
            "target_stride": target_stride,
            "actor_gradients": memory.allocate_matrix(PART_COUNT, actor_gradient_stride),
            "actor_gradient_stride": actor_gradient_stride,
            "atoms": atoms,
            "layer_norm_eps": spec.layer_norm_eps,
            "jacobian_eps": spec.jacobian_eps,
        }
        self._part_records = [
            self._create_thread_records(part, shared_fields) for part in range(PART_COUNT)
        ]
        # A single thread uses the first part's buffers, and is its own peer at the barrier.
        job = self._part_records[0].job.copy()
        job["end_part"] = PART_COUNT
        job["peer_barrier_counter"] = job["barrier_counter"]
        self._single_thread_records = self._part_records[0]._replace(job=job)

    def load_batch(self, batch: UpdateBatch, target_entropy: float) -> None:
        """Set the inputs of the next updates, and reset the statistics and the barrier."""
        update_count = len(batch.is_actor_update)
        self._statistics = np.zeros((PART_COUNT, update_count, STATISTIC_COUNT), np.float32)
        self._arguments = (self._statistics, float(target_entropy), *batch)
        self._barrier_counters[:] = 0

    def run_all_parts(self) -> None:
        """Run the loaded updates on the calling thread, without holding the GIL."""
        run_sac_updates(*self._single_thread_records, *self._arguments)

    def run_part(self, part: int) -> None:
        """Run part 0 or 1 of the loaded updates, while another thread runs the other."""
        run_sac_updates(*self._part_records[part], *self._arguments)

    def abort_barrier(self, part: int) -> None:
        """Stop the other thread from waiting for `part`'s, until the next `load_batch`."""
        self._barrier_counters[part] = ABORTED

    def sum_statistics(self) -> np.ndarray:
        """Return `[STATISTIC_COUNT]` sums, over the updates, of the minibatch means."""
        return self._statistics.sum((0, 1))

    def _create_vector_record(self, vector: ParameterVector) -> np.ndarray:
        fields: RecordFields = {
            **get_parameter_fields(vector.params, vector.moments),
            "optimizer": OPTIMIZER_NAMES.index(self._spec.optimizer_name),
            "average": 0 if vector.target is None else vector.target,
            "average_rate": self._spec.tau,
            "size": len(vector.params),
        }
        return create_record(VECTOR_RECORD, fields)

    def _create_actor_records(self, inputs: np.ndarray) -> np.ndarray:
        """Allocate the actor's rows, and return its `LAYER_RECORD`s."""
        *hidden_layers, mean_layer = self._spec.actor_layers
        records = []
        source: LayerBuffers | np.ndarray = inputs
        for layer in hidden_layers:
            buffers = self._memory.allocate_layer_buffers(layer)
            records.append(create_layer_record(layer, buffers, source))
            source = buffers
        for layer in (mean_layer, self._spec.log_std_layer):
            buffers = self._memory.allocate_layer_buffers(layer)
            # The backward pass of the `log_std` layer runs first.
            accumulates = layer is mean_layer
            records.append(
                create_layer_record(layer, buffers, source, accumulates_input_gradient=accumulates)
            )
        return np.concatenate(records)

    def _create_critic_records(self, inputs: np.ndarray) -> np.ndarray:
        """Allocate one critic's rows, and return its `LAYER_RECORD`s."""
        records = []
        source: LayerBuffers | np.ndarray = inputs
        for layer in self._spec.critic_layers:
            buffers = self._memory.allocate_layer_buffers(layer)
            if self._spec.has_layer_norm and layer.activation != LINEAR:
                # `layer_norm` applies the ReLU itself, and needs no rows for its derivative.
                record = create_layer_record(replace(layer, activation=LINEAR), buffers, source)
                normalization_rows = {
                    "normalized": buffers.activation_derivative,
                    "inverse_std": self._memory.allocate_rows(1),
                }
                write_fields(record, normalization_rows)
            else:
                record = create_layer_record(layer, buffers, source)
            records.append(record)
            source = buffers
        return np.concatenate(records)

    def _create_thread_records(self, part: int, shared_fields: RecordFields) -> _ThreadRecords:
        """Allocate the buffers of the thread that runs `part`, and return its records."""
        spec = self._spec
        memory = self._memory
        feature_dim = spec.actor_layers[0].input_size
        action_size = spec.log_std_layer.output_size
        actor_inputs = memory.allocate_rows(feature_dim + 1, fill_value=1)
        critic_inputs = memory.allocate_rows(feature_dim + action_size + 1, fill_value=1)
        layers = (*spec.actor_layers, *spec.critic_layers)
        fields: RecordFields = {
            **shared_fields,
            "first_part": part,
            "end_part": part + 1,
            "actor_inputs": actor_inputs,
            "critic_inputs": critic_inputs,
            "actions": critic_inputs[feature_dim],
            "action_gradient": memory.allocate_rows(action_size),
            "noise": memory.allocate_rows(action_size),
            "rewards": memory.allocate_rows(1),
            "discounts": memory.allocate_rows(1),
            "log_prob": memory.allocate_rows(1),
            "sample_weights": memory.allocate_rows(1),
            "gradient": memory.allocate_matrix(1, len(self._vectors[0].params)),
            **memory.allocate_transposition(max(layer.output_size for layer in layers)),
            "barrier_counter": self._barrier_counters[part:],
            "peer_barrier_counter": self._barrier_counters[1 - part :],
        }
        return _ThreadRecords(
            job=create_record(JOB_RECORD, fields),
            vectors=np.concatenate(list(map(self._create_vector_record, self._vectors))),
            actor=self._create_actor_records(actor_inputs),
            critics=np.stack(
                [self._create_critic_records(critic_inputs) for _ in range(PART_COUNT)]
            ),
        )
