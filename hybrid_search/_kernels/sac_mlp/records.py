"""The records through which `workspace` passes sizes and addresses to the kernel."""

import numpy as np

from hybrid_search._kernels.optimizer_step import PARAMETER_FIELDS

PART_COUNT = 2
"""Every phase of an update has two independent parts: two critics, or two halves of an array."""

STATISTIC_COUNT = 4
VALUE_LOSS, Q_VALUE, POLICY_LOSS, ENTROPY = range(STATISTIC_COUNT)

VECTOR_RECORD = np.dtype([*PARAMETER_FIELDS, ("size", np.int64)], align=True)
"""A parameter vector and its optimizer's state. A critic's `average` is its target critic."""

# Indices into an array of `VECTOR_RECORD`s, which starts with the two critics.
ACTOR = 2
LOG_TEMPERATURE = 3

JOB_RECORD = np.dtype(
    [
        # The range of the parts that this thread runs.
        ("first_part", np.int64),
        ("end_part", np.int64),
        # Sizes. The first half of the batch has `half_size` samples, a multiple of `TILE_WIDTH`.
        ("feature_dim", np.int64),
        ("action_size", np.int64),
        ("batch_size", np.int64),
        ("half_size", np.int64),
        # The most samples in a block, and the floats between its rows.
        ("block_size", np.int64),
        ("stride", np.int64),
        # Addresses of this thread's rows. `actor_inputs` and `critic_inputs` start with the
        # features and end with a row of ones, and `actions` lies between them in `critic_inputs`.
        ("actor_inputs", np.int64),
        ("critic_inputs", np.int64),
        ("actions", np.int64),
        ("action_gradient", np.int64),
        ("noise", np.int64),
        ("rewards", np.int64),
        ("discounts", np.int64),
        ("log_prob", np.int64),
        # Each sample's weight in the minibatch mean. Padding has weight 0.
        ("sample_weights", np.int64),
        # Addresses of this thread's other scratch. `gradient` is a critic's or the temperature's.
        ("gradient", np.int64),
        ("transposed_gradient", np.int64),
        ("identity_indices", np.int64),
        # Shared matrices and the floats between their rows: the critics' `[outputs, batch]` target,
        # and the actor's gradient with a row for each half of the batch.
        ("targets", np.int64),
        ("target_stride", np.int64),
        ("actor_gradients", np.int64),
        ("actor_gradient_stride", np.int64),
        # The address of the value of each atom.
        ("atoms", np.int64),
        # Addresses of the barrier's counters.
        ("barrier_counter", np.int64),
        ("peer_barrier_counter", np.int64),
        # Fields of the `UpdateSpec`.
        ("layer_norm_eps", np.float32),
        ("jacobian_eps", np.float32),
    ],
    align=True,
)
"""The work of one thread. Numba takes a record from Python as an array of length 1."""
