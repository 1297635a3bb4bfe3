"""An estimate of PPO's peak memory, so that a run that cannot fit fails before it allocates."""

from hybrid_search.envs.observations import ObservationLayout
from hybrid_search.errors import ConfigError
from hybrid_search.networks.layout import Architecture
from hybrid_search.runtime.memory import MemoryBudget, describe_network_size
from hybrid_search.settings.algo import RefineSettings

MAX_IMAGE_COUNT = 2**24
"""A packed batch stores an image's index as a float32, which is exact up to this value."""

# Approximate numbers of float32 copies that exist at the same time.
_PARAMETER_COPIES = 8
_TRANSITION_COPIES = 8
_HIDDEN_LAYER_COPIES = 2
_MINIBATCH_ACTIVATION_COPIES = 3

_FLOATS_PER_SHUFFLED_SAMPLE = 6
"""The order of the samples in every epoch exists as three int64 arrays."""
_FLOATS_PER_OPTIMIZER_STEP = 24
"""The update rule's arguments are computed for all steps of an update at once."""
_SCALARS_PER_TRANSITION = 4
_UINT8_PIXELS_PER_FLOAT = 2
"""Half of the four that fit, to allow for one copy of the images."""


def reserve_memory(
    memory_budget: MemoryBudget,
    architecture: Architecture,
    settings: RefineSettings,
    member_count: int,
    rollout_count: int,
) -> None:
    """Add one PPO learner's estimated memory to the run's budget.

    Args:
        memory_budget: The run's budget.
        architecture: The network.
        settings: The sizes of a rollout and of a minibatch.
        member_count: The number of members that the learner trains.
        rollout_count: The number of rollouts that each member trains on.

    Raises:
        ConfigError: If the budget then exceeds the available memory.
    """
    layout = architecture.observation
    transition_size = layout.feature_dim + architecture.action.head_size
    transition_size += architecture.gru_hidden_size + _SCALARS_PER_TRANSITION
    max_layer_width = max(0, architecture.critic_width, *architecture.hidden)
    image_floats = layout.pixel_count
    if layout.pixel_dtype == "uint8":
        image_floats //= _UINT8_PIXELS_PER_FLOAT
    floats_per_transition = (
        _TRANSITION_COPIES * transition_size + _HIDDEN_LAYER_COPIES * max_layer_width + image_floats
    )

    transition_count = rollout_count * settings.num_envs * settings.horizon
    minibatch_size = min(settings.batch_size, transition_count)
    floats_per_member = (
        _PARAMETER_COPIES * architecture.param_count
        + transition_count * floats_per_transition
        + _MINIBATCH_ACTIVATION_COPIES * minibatch_size * architecture.activation_count
    )
    rollout_settings = f"algo.horizon={settings.horizon}, algo.num_envs={settings.num_envs}"
    if rollout_count > 1:
        rollout_settings += f", algo.reuse_rollouts={rollout_count}"
    memory_budget.reserve(
        member_count * floats_per_member,
        f"PPO on {member_count:,} member(s) with {rollout_settings} and "
        f"{describe_network_size(architecture)}",
    )
    floats_per_epoch = member_count * transition_count * _FLOATS_PER_SHUFFLED_SAMPLE
    floats_per_epoch += transition_count // minibatch_size * _FLOATS_PER_OPTIMIZER_STEP
    memory_budget.reserve(
        settings.epochs * floats_per_epoch,
        f"algo.epochs={settings.epochs} with {transition_count:,} samples per epoch",
    )


def validate_image_count(
    layout: ObservationLayout, settings: RefineSettings, member_count: int
) -> None:
    """Raise `ConfigError` if a rollout would hold more than `MAX_IMAGE_COUNT` images."""
    image_count = member_count * settings.num_envs * (settings.horizon + 1)
    if layout.images and image_count > MAX_IMAGE_COUNT:
        raise ConfigError(
            f"The rollout has {image_count:,} image observations ({member_count} members × "
            f"algo.num_envs={settings.num_envs} × (algo.horizon={settings.horizon} + 1)); the "
            f"limit is {MAX_IMAGE_COUNT:,}. Reduce algo.horizon or algo.num_envs."
        )
