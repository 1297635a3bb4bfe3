"""Compares the replay buffer with a list of all segments, and checks what checkpoints write."""

import numpy as np
import pytest

from hybrid_search.envs.actions import ActionLayout
from hybrid_search.envs.observations import ObservationLayout, PolicyInput
from hybrid_search.errors import CorruptFileError
from hybrid_search.learners.replay.buffer import ReplayBuffer, create_row_dtype
from hybrid_search.learners.replay.return_scale import MAX_NORMALIZED_RETURN, ReturnScale
from hybrid_search.learners.replay.segments import iter_segments
from hybrid_search.rollouts.types import RUNNING, TERMINATED, TRUNCATED, Rollout, Segment
from hybrid_search.storage.run_directory import RunDirectory
from hybrid_search.training.checkpointing import copy_state

LAYOUT = ObservationLayout(feature_dim=1)
GAMMA = 0.9
RUN = RunDirectory("run")


def create_segment(first_position, rewards, *, is_terminated=False):
    """Return a segment whose observations, and the negatives of whose actions, count its rows."""
    positions = first_position + np.arange(len(rewards) + 1, dtype=np.float32)[:, None]
    inputs = PolicyInput.create_empty(len(positions), LAYOUT, 0)._replace(features=positions)
    return Segment(inputs, -positions[:-1], np.array(rewards, float), is_terminated)


class RecordedBuffer:
    """A buffer, and the segment and the step index of every step that it was given."""

    def __init__(self, capacity, seed=0):
        self.buffer = ReplayBuffer(create_row_dtype(LAYOUT, action_size=1), capacity)
        self.rng = np.random.default_rng(seed)
        self.steps_by_position = {}
        self.row_count = 0

    def add_segments(self, count):
        for _ in range(count):
            rewards = self.rng.normal(size=self.rng.integers(1, 12))
            segment = create_segment(self.row_count, rewards, is_terminated=self.rng.random() < 0.5)
            self.buffer.add_segment(segment)
            for step in range(len(rewards)):
                self.steps_by_position[self.row_count + step] = (segment, step)
            self.row_count += len(rewards) + 1


def sample_as_lists(buffer):
    transitions = buffer.sample_transitions((300,), 3, GAMMA, np.random.default_rng(0))
    return [array.tolist() for array in transitions]


@pytest.mark.parametrize("capacity", [2, 5, 33, 100, 1000])
@pytest.mark.parametrize("n_step", [1, 4])
def test_samples_are_the_n_step_transitions_of_the_newest_steps(capacity, n_step):
    recorded = RecordedBuffer(capacity, seed=capacity)
    for _ in range(8):
        recorded.add_segments(4)
        batch = recorded.buffer.sample_transitions((3000,), n_step, GAMMA, recorded.rng)
        positions, first_indices = np.unique(batch.features[:, 0].astype(int), return_index=True)
        for position, index in zip(positions, first_indices, strict=True):
            segment, step = recorded.steps_by_position[position]
            rewards = segment.rewards[step : step + n_step]
            is_terminal = segment.is_terminated and step + n_step >= len(segment.rewards)
            expected_reward = rewards @ GAMMA ** np.arange(len(rewards))
            assert batch.actions[index] == -position
            assert batch.next_features[index] == position + len(rewards)
            assert batch.rewards[index] == pytest.approx(expected_reward, abs=1e-5)
            assert batch.discounts[index] == pytest.approx(
                0 if is_terminal else GAMMA ** len(rewards)
            )

        # The capacity is rounded down to whole chunks, and one chunk may have been dropped.
        assert positions.min() >= recorded.row_count - capacity
        oldest_retained = recorded.row_count - capacity * 7 / 8
        assert {p for p in recorded.steps_by_position if p >= oldest_retained} <= set(positions)


def test_steps_are_sampled_uniformly_whatever_the_length_of_their_segment():
    buffer = RecordedBuffer(100).buffer
    buffer.add_segment(create_segment(0, [0]))
    buffer.add_segment(create_segment(2, [0, 0, 0]))
    batch = buffer.sample_transitions((20_000,), 1, GAMMA, np.random.default_rng(0))
    frequencies = np.bincount(batch.features[:, 0].astype(int)) / 20_000
    assert frequencies == pytest.approx([0.25, 0, 0.25, 0.25, 0.25], abs=0.015)


def test_rollout_splits_at_episode_ends_with_the_final_observation_of_each_truncation():
    first_inputs = PolicyInput.create_empty(1, LAYOUT, 0)
    rollout = Rollout.allocate(ActionLayout(continuous_dim=1), first_inputs, 6, max_truncations=2)
    rollout.inputs.features[0, :, 0] = range(7)
    rollout.final_observations.features[0, :, 0] = [20, 50]
    rollout.rewards[0] = range(10, 16)
    rollout.done_flags[0] = [RUNNING, TRUNCATED, TERMINATED, RUNNING, TRUNCATED, RUNNING]
    segments = [
        (segment.inputs.features[:, 0].tolist(), segment.rewards.tolist(), segment.is_terminated)
        for segment in iter_segments(rollout, 0)
    ]
    assert segments == [
        ([0, 1, 20], [10, 11], False),
        ([2, 3], [12], True),
        ([3, 4, 50], [13, 14], False),
        ([5, 6], [15], False),
    ]


@pytest.mark.parametrize(("is_terminated", "max_return"), [(True, 1.9), (False, 10)])
def test_return_scale_covers_the_bootstrapped_value(is_terminated, max_return):
    scale = ReturnScale(stream_count=1)
    assert scale.compute_scale() == 1
    for _ in range(500):
        scale.add_segment(create_segment(0, [1, 1], is_terminated=is_terminated), 0, GAMMA)
    expected_scale = max(max_return / MAX_NORMALIZED_RETURN, 0.45)
    assert scale.compute_scale() == pytest.approx(expected_scale)


def test_checkpoints_write_each_chunk_once_and_keep_only_those_in_use():
    recorded = RecordedBuffer(160)
    first_inodes = {}
    for _ in range(30):
        previous_samples = sample_as_lists(recorded.buffer) if recorded.row_count else None
        recorded.add_segments(2)
        RUN.write_checkpoint(recorded.buffer.state_dict())
        paths = list(RUN.blob_directory.glob("*"))
        assert len(paths) <= 16 + 3
        assert all(first_inodes.setdefault(p, p.stat().st_ino) == p.stat().st_ino for p in paths)
    assert len(first_inodes) == recorded.row_count // 10 > 2 * 16

    for expected_samples in (sample_as_lists(recorded.buffer), previous_samples):
        restored = RecordedBuffer(160).buffer
        restored.load_state_dict(RUN.read_checkpoint())
        assert sample_as_lists(restored) == expected_samples
        RUN.checkpoint_path.unlink(missing_ok=True)  # The previous checkpoint takes over.


def test_copied_state_survives_the_buffer_wrapping_around():
    recorded = RecordedBuffer(160)
    recorded.add_segments(30)
    expected_samples = sample_as_lists(recorded.buffer)
    state = copy_state(recorded.buffer.state_dict())
    recorded.add_segments(30)
    RUN.write_checkpoint(state)
    recorded.buffer.load_state_dict(RUN.read_checkpoint())
    assert sample_as_lists(recorded.buffer) == expected_samples


def test_corrupt_chunk_is_reported_and_never_reused():
    recorded = RecordedBuffer(160)
    recorded.add_segments(5)
    RUN.write_checkpoint(recorded.buffer.state_dict())
    RUN.write_checkpoint(recorded.buffer.state_dict())
    path = min(RUN.blob_directory.iterdir())
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    restored = RecordedBuffer(160).buffer
    with pytest.raises(CorruptFileError, match=f"{path.name} is corrupt"):
        restored.load_state_dict(RUN.read_checkpoint())
    with pytest.raises(
        CorruptFileError, match=f"{path.name}, which is missing.*from the beginning"
    ):
        RUN.read_checkpoint()

    RUN.write_checkpoint(recorded.buffer.state_dict())
    restored.load_state_dict(RUN.read_checkpoint())
    assert sample_as_lists(restored) == sample_as_lists(recorded.buffer)
