"""Population based training (Jaderberg et al., 2017) of PPO learners."""

from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from pydantic import Field

from hybrid_search._utils.state import StateDict, load_array
from hybrid_search.algorithms.base import Algorithm, Around
from hybrid_search.algorithms.registry import register
from hybrid_search.settings.algo import RefineSettings, ScoreSettings
from hybrid_search.settings.base import LenientInt

if TYPE_CHECKING:
    from torch import Tensor

_PERTURBATION_FACTORS = (0.8, 1.2)
_TRUNCATION_FRACTION = 0.25


class HyperparamFactors(NamedTuple):
    """The factors by which one member's hyperparameters differ from the run's settings."""

    lr: float
    one_minus_gamma: float
    clip: float
    entropy_coef: float


_HYPERPARAM_COUNT = len(HyperparamFactors._fields)


class PbtSettings(ScoreSettings, RefineSettings):
    """The settings of PPO and of fitness evaluation, and PBT's own."""

    population: LenientInt = Field(
        ge=2, description="The number of PPO learners, each with its own hyperparameters."
    )
    exploit_every: LenientInt = Field(
        ge=1, description="The number of iterations between exploit-and-explore steps."
    )
    init_perturbation_factor: float = Field(
        ge=1,
        description="All members but the first start with a learning rate, 1 − γ, clip range and "
        "entropy coefficient within this factor of the run's.",
    )
    entropy_coef_scale: float | None = Field(
        default=None,
        gt=0,
        description="No factor changes `entropy_coef=0`, so a member whose factor f exceeds 1 then "
        "uses this value times f − 1. null keeps the coefficient at 0.",
    )


@register("pbt")
class Pbt(Algorithm):
    """Trains several PPO learners, and periodically replaces the worst by copies of the best.

    Attributes:
        member_params: The members' parameters, of shape `[population, P]`.
        hyperparam_factors: One row per member, with the fields of `HyperparamFactors`.
        best_member: The index of the member with the highest fitness at the last evaluation.
    """

    Settings = PbtSettings
    settings: PbtSettings
    scores_every_iteration = False
    search_space = Algorithm.search_space | {"algo.exploit_every": Around(4)}

    def setup(self) -> None:
        """Create one learner per member, and sample the members' hyperparameters."""
        operators = self.operators
        member_count = self.settings.population
        self.learners = [operators.refiner(self.settings, members=1) for _ in range(member_count)]
        self.member_params = operators.starting_parameters().repeat(member_count, 1)
        exponents = operators.random.uniform(-1, 1, (member_count, _HYPERPARAM_COUNT))
        self.hyperparam_factors = self.settings.init_perturbation_factor**exponents
        self.hyperparam_factors[0] = 1
        self.best_member = 0

    def iterate(self, params: Tensor) -> Tensor:
        """Train every member for one PPO iteration, and return the best member's parameters."""
        member_count = self.settings.population
        # The best member trains last, so that the iteration's metrics are those of that member.
        for offset in range(1, member_count + 1):
            self.train_member((self.best_member + offset) % member_count)
        is_exploit_due = self.operators.iteration % self.settings.exploit_every == 0
        if is_exploit_due and self.operators.may_score(self.settings):
            self.exploit_and_explore(self.operators.score(self.member_params, self.settings))
        return self.member_params[self.best_member, None].clone()

    def train_member(self, member: int) -> None:
        """Run one PPO iteration for the member with that index, with its own hyperparameters."""
        factors = HyperparamFactors(*self.hyperparam_factors[member].tolist())
        gamma = max(1 - factors.one_minus_gamma * (1 - self.settings.gamma), 0)
        loss_coefficients = {
            "clip": factors.clip * self.settings.clip,
            "entropy_coef": self._compute_entropy_coef(factors.entropy_coef),
        }
        learner = self.learners[member]
        learner.variables.update(loss_coefficients)
        params = self.member_params[member, None]
        self.member_params[member] = learner.train(params, gamma=gamma, lr_factor=factors.lr)[0]
        self.operators.log(gamma=gamma, **loss_coefficients)

    def _compute_entropy_coef(self, factor: float) -> float:
        """Return the coefficient of a member with that factor. A factor of 1 gives the run's."""
        settings = self.settings
        if settings.entropy_coef == 0 and settings.entropy_coef_scale:
            return settings.entropy_coef_scale * max(factor - 1, 0)
        return factor * settings.entropy_coef

    def exploit_and_explore(self, fitness: np.ndarray) -> None:
        """Apply truncation selection, given each member's fitness.

        Each member of the worst quarter copies the parameters and learner state of a random member
        of the best quarter, and perturbs that member's hyperparameters.
        """
        rng = self.operators.random
        ranking = np.argsort(-fitness, kind="stable")
        self.best_member = int(ranking[0])
        replaced_count = max(1, int(_TRUNCATION_FRACTION * len(ranking)))
        targets = ranking[-replaced_count:]
        sources = rng.choice(ranking[:replaced_count], replaced_count)
        for target, source in zip(targets, sources, strict=True):
            if fitness[source] > fitness[target]:
                self.member_params[target] = self.member_params[source]
                self.learners[target].take_over(self.learners[source])
                perturbation = rng.choice(_PERTURBATION_FACTORS, _HYPERPARAM_COUNT)
                self.hyperparam_factors[target] = self.hyperparam_factors[source] * perturbation

    def state_dict(self) -> StateDict:
        """Return the members' parameters and hyperparameters, and the best member's index."""
        return {
            "member_params": self.member_params,
            "hyperparam_factors": self.hyperparam_factors,
            "best_member": self.best_member,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the state that `state_dict` returned."""
        load_array(state, "member_params", self.member_params)
        load_array(state, "hyperparam_factors", self.hyperparam_factors)
        self.best_member = state["best_member"]
