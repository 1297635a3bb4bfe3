"""The settings of cloning the function that `init_from` names."""

from pydantic import Field

from hybrid_search.settings.base import LenientInt, Settings


class CloningSettings(Settings):
    """How a run imitates a teacher function, and how it continues from the clone."""

    max_env_steps: LenientInt = Field(
        ge=1,
        description="The most env steps of cloning. They count towards `stop.max_env_steps`, and "
        "are at most a quarter of it.",
    )
    tolerance: float = Field(
        ge=0,
        description="Cloning ends once the clone's action error on new steps is below this. An "
        "error of 1 is that of the teacher's actions in a random order. 0 uses all steps.",
    )
    dagger: bool = Field(
        description="The clone acts after the first round, as in DAgger. With false the teacher "
        "always acts, which is plain behaviour cloning."
    )
    updates_per_round: LenientInt = Field(
        ge=1, description="Gradient steps after each round. A round doubles the dataset."
    )
    lr: float = Field(gt=0, description="Adam's learning rate at the start of each round.")
    action_std: float = Field(
        gt=0,
        description="The standard deviation with which the clone explores continuous actions. It "
        "replaces `network.initial_std`.",
    )
    entropy_coef: float = Field(
        ge=0,
        description="Weight of an entropy bonus in the cloning loss, which keeps the clone "
        "exploring discrete actions.",
    )
    warm_up_critic: bool = Field(
        description="Fit PPO's critic and reward statistics to the cloning steps."
    )
    es_step_scale: float = Field(
        gt=0,
        description="In an algorithm without PPO, a factor on the standard deviation of the "
        "parameter noise and on the learning rate.",
    )
