"""Regeneration of ES candidates from generator states."""

import pickle

import numpy as np
import torch

from hybrid_search.rollouts.noise_seeds import PerturbationSpec, sample_population

SIGMA = 0.3
MAX_MESSAGE_BYTES = 16_000


def test_any_candidates_are_regenerated_from_a_message_of_bounded_size():
    rng = np.random.default_rng(0)
    for seed in range(60):
        population_size = 2 * int(rng.integers(1, 60))
        mirrored = seed % 2 == 1
        mean_shape = (rng.choice([1, 2, 3]), rng.choice([1, 5, 17, 5003]))
        mean = torch.tensor(rng.normal(size=mean_shape).astype(np.float32))
        generator = torch.Generator().manual_seed(seed)
        # An earlier draw of odd size leaves a cached normal value in the generator's state.
        mean.new_empty(seed % 5).normal_(generator=generator)
        perturbation = PerturbationSpec(
            mean.numpy(),
            population_size,
            SIGMA,
            mirrored=mirrored,
            generator_state=generator.get_state().numpy().tobytes(),
        )
        population = sample_population(
            mean, population_size, SIGMA, mirrored=mirrored, generator=generator
        )

        members = np.unique(rng.integers(population_size, size=3))
        perturbation_slice = perturbation.select_members(members)
        regenerated_candidates = perturbation_slice.regenerate_candidates(mean.numpy())
        np.testing.assert_array_equal(regenerated_candidates, population.numpy()[members])
        assert len(pickle.dumps(perturbation_slice)) < MAX_MESSAGE_BYTES
