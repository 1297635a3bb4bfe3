"""Splits a rollout into segments, which is the form in which a replay buffer takes steps."""

from collections.abc import Iterator

import numpy as np

from hybrid_search.envs.observations import PolicyInput
from hybrid_search.rollouts.types import TERMINATED, TRUNCATED, Rollout, Segment


def iter_segments(rollout: Rollout, env_index: int) -> Iterator[Segment]:
    """Split one env's part of a rollout at the ends of its episodes."""
    done_flags = rollout.done_flags[env_index]
    ends = sorted({*(np.flatnonzero(done_flags) + 1).tolist(), len(done_flags)})
    truncation_index = 0
    for start, end in zip([0, *ends], ends, strict=False):
        inputs = PolicyInput._make(array[env_index, start : end + 1] for array in rollout.inputs)
        if done_flags[end - 1] == TRUNCATED:
            # The rollout's next observation is the first of the next episode.
            inputs = inputs.map_arrays(np.copy)
            for array, final_array in zip(inputs, rollout.final_observations, strict=True):
                array[-1] = final_array[env_index, truncation_index]
            truncation_index += 1
        yield Segment(
            inputs=inputs,
            actions=rollout.actions[env_index, start:end],
            rewards=rollout.rewards[env_index, start:end],
            is_terminated=bool(done_flags[end - 1] == TERMINATED),
        )
