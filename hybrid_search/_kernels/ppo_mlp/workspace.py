"""The buffers in which the kernel updates one member, and the records that point into them."""

import enum
import itertools
from typing import NamedTuple

import numpy as np

from hybrid_search._kernels.barrier import ABORTED, create_barrier_counters
from hybrid_search._kernels.block_memory import (
    BlockMemory,
    create_layer_record,
    create_record,
    write_fields,
)
from hybrid_search._kernels.dense import LayerSpec
from hybrid_search._kernels.gemm import TILE_WIDTH
from hybrid_search._kernels.optimizer_rules import OPTIMIZER_NAMES
from hybrid_search._kernels.optimizer_step import get_parameter_fields
from hybrid_search._kernels.ppo_mlp.clipping import NORM_BUFFER_COUNT, NORM_BUFFER_SIZE
from hybrid_search._kernels.ppo_mlp.epochs import JOB_RECORD, compute_values, run_ppo_epochs
from hybrid_search._kernels.ppo_mlp.loss_gradient import LOSS_RECORD, STATISTIC_COUNT
from hybrid_search._kernels.ppo_mlp.spec import MemberUpdate, UpdateSpec
from hybrid_search._kernels.simd import round_up

MAX_BLOCK_SIZE = 64
"""The most samples that pass through the network together."""


class NetworkPart(enum.Enum):
    """The layers that one thread updates."""

    ALL = enum.auto()
    ACTOR = enum.auto()
    CRITIC = enum.auto()


# The indices of the barrier counters. A thread that updates all layers is its own peer.
_COUNTER_INDICES = {NetworkPart.ALL: 0, NetworkPart.ACTOR: 0, NetworkPart.CRITIC: 1}
_PEER_COUNTER_INDICES = {NetworkPart.ALL: 0, NetworkPart.ACTOR: 1, NetworkPart.CRITIC: 0}


class _ThreadRecords(NamedTuple):
    """The record arguments of `run_ppo_epochs` for one thread."""

    job: np.ndarray
    layers: np.ndarray
    loss: np.ndarray


class Workspace:
    """The memory for updating one member at a time.

    Call `load_batch`, then `run_epochs` either once with `NetworkPart.ALL` or concurrently with
    `ACTOR` and `CRITIC`, and then `sum_statistics`.

    Args:
        spec: The network, the batch layout and the optimizer.
    """

    def __init__(self, spec: UpdateSpec) -> None:
        self._spec = spec
        self._block_size = min(MAX_BLOCK_SIZE, round_up(spec.batch_size, TILE_WIDTH))
        self._memory = BlockMemory(self._block_size)
        self._category_sizes = np.array(spec.head.category_sizes, np.int64)
        self._bound_coefs = np.array(spec.head.bound_coefs, np.float32)

        # A column of ones is inserted after the features, for the first layers' biases.
        self._padded_column_count = round_up(spec.columns.column_count + 1)
        self._padded_batch = self._memory.allocate_matrix(
            spec.sample_count, self._padded_column_count
        )
        self._padded_batch[:, spec.columns.feature_dim] = 1
        order_size = spec.epoch_count * spec.sample_count + self._block_size
        self._sample_order = np.zeros(order_size, np.int64)

        layers = (*spec.actor_layers, spec.log_std_layer, *spec.critic_layers)
        self._layer_buffers = {
            layer: self._memory.allocate_layer_buffers(layer) for layer in layers
        }
        self._ones_row = self._memory.allocate_rows(1, fill_value=1)
        self._max_output_size = max(layer.output_size for layer in layers)
        self._gradient = self._memory.allocate_matrix(1, spec.param_count + TILE_WIDTH)
        self._squared_norms = self._memory.allocate_matrix(NORM_BUFFER_COUNT, NORM_BUFFER_SIZE)
        self._barrier_counters = create_barrier_counters()
        self._statistics = self._memory.allocate_rows(STATISTIC_COUNT)

        input_block = self._memory.allocate_rows(self._padded_column_count)
        self._records = {NetworkPart.ALL: self._create_thread_records(NetworkPart.ALL, input_block)}
        shared_layers = self._create_actor_records(input_block)[: spec.shared_layer_count]
        self._value_layers = np.concatenate(
            shared_layers + self._create_critic_records(input_block)
        )
        if self.supports_two_threads:
            critic_input_block = self._memory.allocate_rows(self._padded_column_count)
            part_blocks = {NetworkPart.ACTOR: input_block, NetworkPart.CRITIC: critic_input_block}
            for part, block in part_blocks.items():
                self._records[part] = self._create_thread_records(part, block)

    @property
    def supports_two_threads(self) -> bool:
        """Whether the actor and the critic can be updated concurrently: they share no layer."""
        return self._spec.shared_layer_count == 0

    def compute_values(self, params: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Run one member's critic.

        Args:
            params: `[P]` contiguous float32.
            features: `[samples, feature_dim]`.

        Returns:
            `[samples]` float32 values.
        """
        sample_count, feature_dim = features.shape
        padded_shape = (round_up(sample_count, self._block_size), round_up(feature_dim + 1))
        padded_features = np.ones(padded_shape, np.float32)
        padded_features[:sample_count, :feature_dim] = features
        values = np.empty(sample_count, np.float32)
        job = self._records[NetworkPart.ALL].job
        job["params"] = params.ctypes.data
        compute_values(job, self._value_layers, padded_features, values)
        return values

    def load_batch(self, packed_batch: np.ndarray, permutations: np.ndarray) -> None:
        """Copy one member's samples in, and reset the statistics and the barrier.

        Args:
            packed_batch: `[samples, columns]`.
            permutations: `[epochs, samples]`: the order of the samples in each epoch.
        """
        feature_dim = self._spec.columns.feature_dim
        column_count = self._spec.columns.column_count
        self._padded_batch[:, :feature_dim] = packed_batch[:, :feature_dim]
        self._padded_batch[:, feature_dim + 1 : column_count + 1] = packed_batch[:, feature_dim:]
        self._sample_order[: permutations.size] = permutations.ravel()
        self._statistics[:] = 0
        self._barrier_counters[:] = 0

    def run_epochs(self, part: NetworkPart, update: MemberUpdate) -> None:
        """Update one part of a member in place from the loaded batch, without holding the GIL."""
        job, layers, loss = self._records[part]
        write_fields(job, get_parameter_fields(update.params, update.moments))
        loss["clip"] = update.clip
        loss["value_coef"] = update.value_coef
        loss["entropy_coef"] = update.entropy_coef
        run_ppo_epochs(
            job, layers, loss, self._category_sizes, self._bound_coefs, update.hyperparams
        )

    def abort_barrier(self, part: NetworkPart) -> None:
        """Stop the other thread from waiting for `part`'s, until the next `load_batch`."""
        self._barrier_counters[_COUNTER_INDICES[part]] = ABORTED

    def sum_statistics(self) -> np.ndarray:
        """Return `[STATISTIC_COUNT]` sums, over all optimizer steps, of the minibatch means."""
        return self._statistics.sum(1)

    def _get_last_shared_layer(self) -> LayerSpec | None:
        shared_layers = self._spec.actor_layers[: self._spec.shared_layer_count]
        return shared_layers[-1] if shared_layers else None

    def _create_layer_record(
        self,
        layer: LayerSpec,
        previous_layer: LayerSpec | None,
        first_inputs: np.ndarray,
        *,
        accumulates_input_gradient: bool = False,
    ) -> np.ndarray:
        """Return the record of a layer that reads `previous_layer`, or else `first_inputs`."""
        return create_layer_record(
            layer,
            self._layer_buffers[layer],
            first_inputs if previous_layer is None else self._layer_buffers[previous_layer],
            accumulates_input_gradient=accumulates_input_gradient,
        )

    def _create_actor_records(self, input_block: np.ndarray) -> list[np.ndarray]:
        """Return the records of the actor's layers, and of the log standard deviations if any."""
        spec = self._spec
        last_shared_layer = self._get_last_shared_layer()
        records = [self._create_layer_record(spec.actor_layers[0], None, input_block)]
        for previous_layer, layer in itertools.pairwise(spec.actor_layers):
            # The critic's backward pass runs first, so the actor adds to the shared gradient.
            accumulates = previous_layer == last_shared_layer
            records.append(
                self._create_layer_record(
                    layer, previous_layer, input_block, accumulates_input_gradient=accumulates
                )
            )
        if spec.log_std_layer.output_size:
            records.append(self._create_layer_record(spec.log_std_layer, None, self._ones_row))
        return records

    def _create_critic_records(self, input_block: np.ndarray) -> list[np.ndarray]:
        """Return the records of the layers that only the critic has."""
        records = []
        previous_layer = self._get_last_shared_layer()
        for layer in self._spec.critic_layers:
            records.append(self._create_layer_record(layer, previous_layer, input_block))
            previous_layer = layer
        return records

    def _create_loss_record(self, input_block: np.ndarray) -> np.ndarray:
        """Return the `LOSS_RECORD` of the thread that reads `input_block`."""
        spec = self._spec
        head_size = spec.actor_layers[-1].output_size
        continuous_dim = spec.log_std_layer.output_size
        head_buffers = self._layer_buffers[spec.actor_layers[-1]]
        log_std_buffers = self._layer_buffers[spec.log_std_layer]
        value_buffers = self._layer_buffers[spec.critic_layers[-1]]
        # The row of ones after the features shifts every later column of the batch by one.
        batch_rows = input_block[1:]
        fields: dict[str, float | np.ndarray] = {
            "stride": self._memory.stride,
            "binary_dim": spec.head.binary_dim,
            "continuous_dim": continuous_dim,
            "action_size": spec.head.binary_dim + len(spec.head.category_sizes) + continuous_dim,
            "head_size": head_size,
            "is_masked": spec.head.is_masked,
            "is_squashed": spec.head.is_squashed,
            "actions": batch_rows[spec.columns.actions],
            "masks": batch_rows[spec.columns.masks],
            "old_log_prob": batch_rows[spec.columns.old_log_prob],
            "advantages": batch_rows[spec.columns.advantages],
            "returns": batch_rows[spec.columns.returns],
            "sample_weights": self._memory.allocate_rows(1),
            "head": head_buffers.outputs,
            "log_std": log_std_buffers.outputs,
            "value": value_buffers.outputs,
            "head_gradient": head_buffers.output_gradient,
            "log_std_gradient": log_std_buffers.output_gradient,
            "value_gradient": value_buffers.output_gradient,
            "head_score": self._memory.allocate_rows(head_size),
            "log_std_score": self._memory.allocate_rows(continuous_dim),
            "statistics": self._statistics,
        }
        return create_record(LOSS_RECORD, fields)

    def _create_thread_records(self, part: NetworkPart, input_block: np.ndarray) -> _ThreadRecords:
        """Return the records of the thread that updates `part`."""
        spec = self._spec
        updates_actor = part is not NetworkPart.CRITIC
        updates_critic = part is not NetworkPart.ACTOR
        layer_records = []
        if updates_actor:
            layer_records += self._create_actor_records(input_block)
        if updates_critic:
            layer_records += self._create_critic_records(input_block)

        fields: dict[str, float | np.ndarray] = {
            "updates_actor": updates_actor,
            "updates_critic": updates_critic,
            "policy_param_count": spec.policy_param_count,
            "param_count": spec.param_count,
            "sample_count": spec.sample_count,
            "batch_size": spec.batch_size,
            "optimizer": OPTIMIZER_NAMES.index(spec.optimizer_name),
            "block_size": self._block_size,
            "stride": self._memory.stride,
            "padded_batch": self._padded_batch,
            "padded_column_count": self._padded_column_count,
            "sample_order": self._sample_order,
            "gradient": self._gradient,
            "input_block": input_block,
            **self._memory.allocate_transposition(self._max_output_size),
            "squared_norms": self._squared_norms,
            "barrier_counter": self._barrier_counters[_COUNTER_INDICES[part] :],
            "peer_barrier_counter": self._barrier_counters[_PEER_COUNTER_INDICES[part] :],
            "max_grad_norm": spec.max_grad_norm or 0,
        }
        return _ThreadRecords(
            job=create_record(JOB_RECORD, fields),
            layers=np.concatenate(layer_records),
            loss=self._create_loss_record(input_block),
        )
