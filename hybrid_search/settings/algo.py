"""The settings of the shared operators.

An algorithm's settings class inherits from the classes of the operators that it uses.
"""

from typing import TYPE_CHECKING, ClassVar, Literal, Self

from pydantic import Field, model_validator

from hybrid_search.settings.base import LenientInt, Settings

if TYPE_CHECKING:
    from hybrid_search.envs.observations import ObservationLayout

MAX_REUSED_OBSERVATION_VALUES = 2**23
"""The limit on the observation values, per member, in the rollouts that PPO reuses."""


class AlgoSettings(Settings):
    """The settings that every algorithm has.

    Attributes:
        needs_critic: Whether the network has a state-value critic and action noise, as in PPO.
        needs_std_layer: Whether the actor computes its action noise from the state, as in SAC.
        needs_strategy: Whether ES updates need an optimizer. It is the `es_optimizer` group if
            the algorithm takes gradients, and the `optimizer` group otherwise.
    """

    needs_critic: ClassVar[bool] = False
    needs_std_layer: ClassVar[bool] = False
    needs_strategy: ClassVar[bool] = False

    name: str = Field(
        description="A registered algorithm, or `module:name` to import its module first."
    )
    normalize_observations: bool = Field(
        description="Standardize observations by their running mean and variance."
    )

    @classmethod
    def takes_gradients(cls) -> bool:
        """Return whether the algorithm has a learner, which the `optimizer` group configures."""
        return cls.needs_critic or cls.needs_std_layer

    def count_warmup_steps(self, *, is_warm_start: bool) -> int:
        """Return the env steps at the start of a run during which the policy does not change."""
        return 0

    def without_warmup(self) -> Self:
        """Return the settings with which a run's first steps cost as much as its later ones."""
        return self


class RefineSettings(AlgoSettings):
    """The settings of the PPO learner."""

    needs_critic: ClassVar[bool] = True

    horizon: LenientInt = Field(ge=1, description="Steps per env in one PPO rollout.")
    num_envs: LenientInt = Field(ge=1, description="Parallel envs of each policy that PPO trains.")
    batch_size: LenientInt = Field(
        ge=1, description="Transitions per minibatch; the last minibatch may be smaller."
    )
    epochs: LenientInt = Field(ge=1, description="Passes over each rollout.")
    reuse_rollouts: LenientInt | None = Field(
        default=None,
        ge=1,
        description="The number of rollouts that a member trains on: its current one, then the "
        "most recent ones of other members and earlier iterations. null means 1. It is also 1 "
        "with image observations, or if the rollouts would exceed 8 million observation values.",
    )
    min_action_std: float | None = Field(
        default=None,
        gt=0,
        description="With n continuous actions, each keeps a standard deviation of at least this "
        "value divided by √n. The minimum decays linearly to 15% over the budget. null or "
        "`optimizer.schedule=null` disables it.",
    )
    clip: float = Field(
        gt=0, description="PPO's clip range: how far the probability ratio may move from 1."
    )
    max_clip_fraction: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="The learning rate decreases while more than this fraction of the ratios is "
        "clipped, and recovers while less is. null leaves the learning rate to its schedule.",
    )
    gamma: float = Field(ge=0, le=1, description="Discount factor.")
    gamma_warmup: float | None = Field(
        default=None,
        gt=0,
        le=1,
        description="The fraction of the budget over which the effective horizon 1 / (1 − γ) "
        "grows to its final value, from a fifth of that value or from 10. null, "
        "`optimizer.schedule=null` or `init_from` keeps γ constant.",
    )
    gae_lambda: float = Field(
        ge=0, le=1, description="GAE's λ; 1 gives bootstrapped Monte Carlo returns."
    )
    lambda_warmup_steps: LenientInt | None = Field(
        default=None,
        ge=1,
        description="Env steps over which λ decreases from 1 to `gae_lambda`, so that advantages "
        "rely less on an untrained critic. null keeps λ constant, and so does a critic that "
        "cloning has warmed up.",
    )
    entropy_coef: float = Field(ge=0, description="Weight of the entropy bonus.")
    bound_coef: float | None = Field(
        default=None,
        gt=0,
        description="Weight of a penalty on action means outside the bounds of the action space. "
        "null disables it.",
    )
    value_coef: float = Field(ge=0, description="Weight of the squared value error.")
    max_grad_norm: float | None = Field(
        default=None,
        gt=0,
        description="Each member's gradient is clipped to this norm. null disables clipping.",
    )
    normalize_rewards: bool = Field(
        description="Divide rewards by the running standard deviation of the discounted return."
    )

    def can_reuse_rollouts(self, layout: ObservationLayout) -> bool:
        """Return whether `reuse_rollouts` rollouts with this observation layout may be stored.

        Stored rollouts are part of every checkpoint, which images or very large observations
        would make too large.
        """
        transition_count = (self.reuse_rollouts or 1) * self.num_envs * self.horizon
        value_count = transition_count * layout.feature_dim
        return not layout.images and value_count <= MAX_REUSED_OBSERVATION_VALUES

    def get_rollout_count(self, layout: ObservationLayout) -> int:
        """Return the number of rollouts that a member trains on, with this observation layout."""
        if self.reuse_rollouts and self.can_reuse_rollouts(layout):
            return self.reuse_rollouts
        return 1

    @model_validator(mode="after")
    def _validate_rollout_size(self) -> Self:
        if self.horizon * self.num_envs < 2:
            raise ValueError(
                "algo.horizon=1 with algo.num_envs=1 gives a single advantage, which "
                "standardizes to zero. Increase either setting."
            )
        return self


class ScoreSettings(AlgoSettings):
    """The settings of fitness evaluation."""

    population: LenientInt = Field(
        ge=1, description="Candidates that are evaluated in each generation."
    )
    episodes: LenientInt = Field(
        ge=1, description="Deterministic episodes per fitness evaluation of one candidate."
    )
    shared_seeds: bool = Field(
        description="Evaluate all candidates of an iteration on the same seeds."
    )
    max_fitness_step_fraction: float | None = Field(
        default=None,
        gt=0,
        lt=1,
        description="While fitness episodes exceed this fraction of all env steps, the learner "
        "continues and fitness evaluation is deferred. null never defers it.",
    )


class PerturbSettings(ScoreSettings):
    """The settings of Gaussian parameter noise."""

    sigma2: float = Field(
        gt=0, description="Variance (not standard deviation) of the parameter noise."
    )
    mirrored: bool = Field(description="Sample the noise in antithetic pairs.")
    scale_noise: bool = Field(
        default=False,
        description="Multiply the noise and the ES update by 250 divided by the actor's "
        "parameter count, clipped to between 0.15 and 1. Biases get a quarter of that factor.",
    )

    @model_validator(mode="after")
    def _validate_mirrored_population(self) -> Self:
        if self.mirrored and self.population % 2:
            raise ValueError(
                f"algo.population={self.population} is odd, and algo.mirrored=true samples pairs. "
                f"Use algo.population={self.population + 1} or algo.mirrored=false."
            )
        return self


class RecombineSettings(PerturbSettings):
    """The settings of the evolution strategy's update."""

    needs_strategy: ClassVar[bool] = True

    shaping: Literal["none", "zscore", "rank", "robust"] = Field(
        description="Fitness shaping: raw returns, z-scores, centred ranks, or clipped z-scores "
        "around the median."
    )
    strategy: Literal["ars", "pgpe", "sep_cma"] | None = Field(
        default=None,
        description="Update the mean as in ARS, PGPE with ClipUp or separable CMA-ES. With null, "
        "the optimizer follows the gradient estimate from the shaped fitness.",
    )

    @property
    def compares_candidates(self) -> bool:
        """Whether the update depends on the candidates' relative fitness only."""
        return self.strategy is not None or self.shaping != "none"

    @property
    def has_learning_rate(self) -> bool:
        """Whether the strategy uses the optimizer's learning rate."""
        return self.strategy in (None, "ars")

    @model_validator(mode="after")
    def _validate_strategy(self) -> Self:
        if self.compares_candidates and self.population < 2:
            key = "strategy" if self.strategy else "shaping"
            raise ValueError(
                f"algo.population={self.population} is too small for "
                f"algo.{key}={getattr(self, key)}, which compares candidates. Use at least 2."
            )
        if self.strategy == "ars" and not self.mirrored:
            raise ValueError("algo.strategy=ars compares antithetic pairs. Use algo.mirrored=true.")
        return self


class NoveltySearchSettings(PerturbSettings):
    """The settings of novelty search."""

    archive_size: LenientInt = Field(
        ge=1, description="Policies that novelty search keeps as possible parents."
    )
    novelty_sigma2: float = Field(
        gt=0,
        description="The largest variance of the mutation noise in novelty search. The smallest "
        "is a hundredth of it.",
    )


class RefinedSampleSettings(PerturbSettings, RefineSettings):
    """The settings of a population of perturbed candidates that PPO trains."""

    ppo_iterations: LenientInt = Field(
        ge=0, description="PPO iterations that train each candidate."
    )
    keep_optimizer_state: bool = Field(
        default=False,
        description="Keep PPO's optimizer state from one generation to the next.",
    )
    apply_mean_update: bool = Field(
        default=False,
        description="ES-PPO also shifts the ES mean by the candidates' average PPO update.",
    )
