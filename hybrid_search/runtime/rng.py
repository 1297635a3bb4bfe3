"""The random number generators of a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from hybrid_search._utils.state import StateDict
from hybrid_search.rollouts.episode_seeds import TRAINING_SEED_RANGE

_TRAINING_STREAM_ID = 1


class RandomStreams:
    """The generators from which the training process draws all randomness that affects training.

    Workers receive their seeds and noise from here, so their number cannot change a result.

    Args:
        seed: The run's seed.
        device: The device on which parameter noise is drawn.

    Attributes:
        numpy: The generator for episode seeds, exploration noise and minibatch order.
        torch: The generator for parameter noise.
    """

    def __init__(self, seed: int, device: torch.device) -> None:
        self.numpy = np.random.default_rng([seed, _TRAINING_STREAM_ID])
        self.torch = torch.Generator(device).manual_seed(self.sample_seeds(1).item())

    def sample_seeds(self, count: int) -> np.ndarray:
        """Return `count` seeds from the range that evaluation never uses."""
        return self.numpy.integers(*TRAINING_SEED_RANGE, count)

    @contextmanager
    def fork_numpy(self) -> Iterator[None]:
        """Replace the NumPy generator by an independent child for the duration of the block."""
        parent = self.numpy
        (self.numpy,) = parent.spawn(1)
        try:
            yield
        finally:
            self.numpy = parent

    def state_dict(self) -> StateDict:
        """Return the states of both generators."""
        return {"numpy": self.numpy.bit_generator.state, "torch": self.torch.get_state().numpy()}

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the states of both generators."""
        self.numpy.bit_generator.state = state["numpy"]
        self.torch.set_state(torch.from_numpy(state["torch"]))
