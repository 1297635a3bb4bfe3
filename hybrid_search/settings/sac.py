"""The settings of the SAC learner."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from hybrid_search.settings.algo import AlgoSettings
from hybrid_search.settings.base import LenientInt

MAX_BUFFER_SIZE = 10**9
MAX_N_STEP = 100


class SacSettings(AlgoSettings):
    """The settings of the SAC learner."""

    needs_std_layer: ClassVar[bool] = True

    horizon: LenientInt = Field(ge=1, description="Steps per env between two rounds of updates.")
    num_envs: LenientInt = Field(ge=1, description="Parallel envs that fill the replay buffer.")
    buffer_size: LenientInt = Field(
        ge=2,
        le=MAX_BUFFER_SIZE,
        description="The most observations in the replay buffer. It drops the oldest.",
    )
    learning_starts: LenientInt = Field(
        ge=0,
        description="Env steps before the first update. With `init_from`, only the critics train "
        "for as many steps again, because untrained critics would mislead the actor.",
    )
    updates_per_step: float = Field(
        gt=0, le=1000, description="Critic updates per transition that enters the replay buffer."
    )
    actor_update_interval: LenientInt = Field(
        ge=1, description="Critic updates per update of the actor and the temperature."
    )
    batch_size: LenientInt = Field(ge=1, description="Transitions per update.")
    gamma: float = Field(ge=0, lt=1, description="Discount factor.")
    n_step: LenientInt = Field(
        ge=1, le=MAX_N_STEP, description="The most rewards in a target before it bootstraps."
    )
    tau: float = Field(
        gt=0, le=1, description="The rate at which the target critics follow the critics."
    )
    critic_hidden: list[Annotated[LenientInt, Field(ge=1)]] = Field(
        min_length=1, description="Widths of the ReLU layers of each of the two critics."
    )
    critic_layer_norm: bool = Field(
        description="Normalize each hidden layer of the critics, without a learned scale or shift."
    )
    atom_count: LenientInt | None = Field(
        default=None,
        ge=2,
        le=1024,
        description="The critics predict a categorical distribution of the return over this many "
        "values. With null they predict its mean, by least squares.",
    )
    initial_temperature: float = Field(gt=0, description="The initial weight α of the entropy.")
    target_entropy_per_action: float = Field(
        lt=0.69,  # A uniform action from -1 to 1 has the entropy log 2.
        description="The temperature adapts until the policy's entropy is this value times the "
        "number of action components.",
    )
    normalize_rewards: bool = Field(
        description="Divide rewards by a running scale of the discounted return."
    )

    def count_warmup_steps(self, *, is_warm_start: bool) -> int:
        """Return the env steps before the actor's first update."""
        return 2 * self.learning_starts if is_warm_start else self.learning_starts

    def without_warmup(self) -> Self:
        """Return a copy whose updates start at once."""
        return self.model_copy(update={"learning_starts": 0})

    @model_validator(mode="after")
    def _validate_atom_range(self) -> Self:
        if self.atom_count and not self.normalize_rewards:
            raise ValueError(
                f"algo.atom_count={self.atom_count} spans a fixed range of normalized returns. "
                "Use algo.normalize_rewards=true or algo.atom_count=null."
            )
        return self
