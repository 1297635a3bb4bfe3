"""The base class of all algorithms."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from hybrid_search.settings.algo import AlgoSettings

if TYPE_CHECKING:  # Importing torch here would delay every config error by seconds.
    from torch import Tensor

    from hybrid_search._utils.state import StateDict
    from hybrid_search.algorithms.operators import Operators


class Around(NamedTuple):
    """The log-uniform search range `[default / factor, default * factor]` of a setting."""

    factor: float


class Algorithm(ABC):
    """Improves a policy by one iteration at a time.

    The trainer handles budgets, evaluation, logging and checkpoints. A subclass implements
    `iterate`, and creates its stateful operators in `setup`.

    Args:
        settings: The `algo` group of the run's settings, as an instance of `Settings`.
        operators: The building blocks, bound to this run.

    Attributes:
        Settings: The pydantic model of the algorithm's settings.
        needs_budget: Whether the algorithm plans by `operators.progress`. If so, a run must have a
            step or iteration budget.
        scores_every_iteration: Whether an iteration evaluates the fitness of `algo.population`
            candidates, if the algorithm has that setting. If so, the step budget must have room
            for their episodes, and the last rollouts leave steps for them.
        search_space: What `-cn tune` varies, written like a sweep's `params`. Settings that the
            algorithm does not have are ignored.
    """

    Settings: ClassVar[type[AlgoSettings]]
    needs_budget: ClassVar[bool] = False
    scores_every_iteration: ClassVar[bool] = True
    search_space: ClassVar[dict[str, Any]] = {
        "optimizer.lr": Around(10),
        "es_optimizer.lr": Around(10),
        "algo.gamma": [0.9, 0.95, 0.97, 0.99, 0.995, 0.999, 0.9999],
        "algo.gae_lambda": "interval(0.8, 1.0)",
        "algo.horizon": Around(4),
        "algo.epochs": [3, 5, 10, 20],
        "algo.clip": "interval(0.1, 0.4)",
        "algo.entropy_coef": [0.0, 0.001, 0.01, 0.025],
        "network.initial_std": Around(3),
        "algo.sigma2": Around(30),
        "algo.population": Around(4),
    }

    def __init__(self, settings: AlgoSettings, operators: Operators) -> None:
        self.settings = settings
        self.operators = operators
        self.setup()

    def setup(self) -> None:  # noqa: B027
        """Create the stateful operators and the algorithm's initial state."""

    @abstractmethod
    def iterate(self, params: Tensor, /) -> Tensor:
        """Run one iteration.

        Args:
            params: The current policy's parameters, of shape `[1, P]`.

        Returns:
            The next policy's parameters, of shape `[1, P]`.
        """

    def state_dict(self) -> StateDict:
        """Return the algorithm's own state for a checkpoint. Operators are saved separately.

        Returns:
            A nested dict with string keys, whose leaves are tensors, arrays or JSON values.
        """
        return {}

    def load_state_dict(self, state: StateDict) -> None:  # noqa: B027
        """Restore the state that `state_dict` returned. Tensors come back as NumPy arrays."""
