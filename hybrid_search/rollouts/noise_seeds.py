"""Gaussian perturbations of a mean, described by the generator states that reproduce them.

A cluster's workers regenerate their candidates from these states, so the size of a message does not
grow with the number of parameters (Salimans et al., 2017, Algorithm 2).
"""

import zlib
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

if TYPE_CHECKING:
    from torch import Generator, Tensor

_BLOCK_ROW_COUNT = 16
"""torch generates normal values 16 at a time, so a block of 16 rows can be sampled separately."""


def sample_population(
    mean: Tensor, population_size: int, sigma: float, *, mirrored: bool, generator: Generator
) -> Tensor:
    """Sample candidates from a Gaussian: `mean[0] + sigma * noise * prod(mean[1:])`.

    Args:
        mean: `[1 + scale_count, P]`. The first row is the mean, and each further row multiplies
            the noise elementwise.
        population_size: The number of candidates.
        sigma: The standard deviation of the noise before that scaling.
        mirrored: Whether the second half of the candidates has the negated noise of the first.
        generator: The random generator, which is advanced.

    Returns:
        The candidates, `[population_size, P]`.
    """
    import torch

    population = mean.new_empty(population_size, mean.shape[1])
    noise = population[: population_size // 2] if mirrored else population
    noise.normal_(0, sigma, generator=generator)
    for noise_scale in mean[1:]:
        noise *= noise_scale
    if mirrored:
        torch.neg(noise, out=population[len(noise) :])
    return population.add_(mean[0])


def compute_checksum(params: np.ndarray) -> int:
    """Return the CRC-32 of the array's bytes."""
    return zlib.crc32(np.ascontiguousarray(params).data)


class NoiseBlock(NamedTuple):
    """Consecutive rows of independent noise.

    Attributes:
        generator_state: The state of the torch generator before the first row.
        row_count: The number of rows, without their mirror images.
    """

    generator_state: bytes
    row_count: int

    def create_generator(self) -> Generator:
        """Return a CPU generator that is positioned at the block's first row."""
        import torch

        generator = torch.Generator()
        generator.set_state(torch.frombuffer(bytearray(self.generator_state), dtype=torch.uint8))
        return generator

    def sample_candidates(self, mean: np.ndarray, sigma: float, *, mirrored: bool) -> np.ndarray:
        """Return the block's candidates, followed by their mirror images if `mirrored`."""
        import torch

        candidate_count = 2 * self.row_count if mirrored else self.row_count
        candidates = sample_population(
            torch.tensor(mean),
            candidate_count,
            sigma,
            mirrored=mirrored,
            generator=self.create_generator(),
        )
        return candidates.numpy()

    def compute_next_state(self, mean: np.ndarray, sigma: float) -> bytes:
        """Return the state of the generator after the block's last row."""
        import torch

        generator = self.create_generator()
        sample_population(
            torch.tensor(mean), self.row_count, sigma, mirrored=False, generator=generator
        )
        return generator.get_state().numpy().tobytes()


class CandidateLocation(NamedTuple):
    """A candidate's block, and its row in the output of `NoiseBlock.sample_candidates`."""

    block_index: int
    row_index: int


class PerturbationSlice(NamedTuple):
    """Everything except the mean that is needed to regenerate a subset of a population.

    Attributes:
        blocks: The blocks that contain the subset, by index.
        locations: The location of each candidate of the subset.
        sigma: The standard deviation of the noise.
        mirrored: Whether the population is mirrored.
    """

    blocks: dict[int, NoiseBlock]
    locations: list[CandidateLocation]
    sigma: float
    mirrored: bool

    def regenerate_candidates(self, mean: np.ndarray) -> np.ndarray:
        """Return the subset's candidates around `mean`, `[candidates, P]`."""
        candidates_by_block = {
            block_index: block.sample_candidates(mean, self.sigma, mirrored=self.mirrored)
            for block_index, block in self.blocks.items()
        }
        return np.stack(
            [
                candidates_by_block[location.block_index][location.row_index]
                for location in self.locations
            ]
        )


class PerturbationSpec:
    """The arguments of one call of `sample_population`, from which it can be repeated in part."""

    def __init__(
        self,
        mean: np.ndarray,
        population_size: int,
        sigma: float,
        *,
        mirrored: bool,
        generator_state: bytes,
    ) -> None:
        """Store the call's arguments.

        Args:
            mean: The mean and any noise scales, `[1 + scale_count, P]`.
            population_size: The number of candidates.
            sigma: The standard deviation of the noise.
            mirrored: Whether the population is mirrored.
            generator_state: The state of the CPU generator before the call.
        """
        self.mean = mean
        self._sigma = sigma
        self._mirrored = mirrored
        self._noise_row_count = population_size // 2 if mirrored else population_size
        self._generator_state = generator_state

    @cached_property
    def _blocks(self) -> list[NoiseBlock]:
        """The noise in blocks of 16 rows. The last block also contains the remainder."""
        leading_block_count = max(1, self._noise_row_count // _BLOCK_ROW_COUNT) - 1
        blocks = []
        generator_state = self._generator_state
        for _ in range(leading_block_count):
            block = NoiseBlock(generator_state, _BLOCK_ROW_COUNT)
            blocks.append(block)
            generator_state = block.compute_next_state(self.mean, self._sigma)
        remaining_row_count = self._noise_row_count - leading_block_count * _BLOCK_ROW_COUNT
        blocks.append(NoiseBlock(generator_state, remaining_row_count))
        return blocks

    def _locate_candidate(self, member: int) -> CandidateLocation:
        noise_row = member % self._noise_row_count
        block_index = min(noise_row // _BLOCK_ROW_COUNT, len(self._blocks) - 1)
        row_index = noise_row - block_index * _BLOCK_ROW_COUNT
        is_mirror_image = member >= self._noise_row_count
        if is_mirror_image:
            row_index += self._blocks[block_index].row_count
        return CandidateLocation(block_index, row_index)

    def select_members(self, members: np.ndarray) -> PerturbationSlice:
        """Return what a worker needs to regenerate the candidates with these indices."""
        locations = [self._locate_candidate(member) for member in members.tolist()]
        blocks = {
            location.block_index: self._blocks[location.block_index] for location in locations
        }
        return PerturbationSlice(
            blocks=blocks, locations=locations, sigma=self._sigma, mirrored=self._mirrored
        )
