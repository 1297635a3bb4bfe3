"""How far a run has come."""

from dataclasses import dataclass

from hybrid_search._utils.state import StateDict


@dataclass(slots=True)
class Counters:
    """The run's iteration and step counts.

    Attributes:
        iteration: The current iteration, counted from 1.
        env_steps: All env steps taken for training so far.
        fitness_steps: Those of `env_steps` that were taken in complete, deterministic episodes.
        progress: The fraction of the budget that earlier iterations used.
    """

    iteration: int = 0
    env_steps: int = 0
    fitness_steps: int = 0
    progress: float = 0.0

    def state_dict(self) -> StateDict:
        """Return the counts. `progress` is left out, because a resume can change the budget."""
        return {
            "iteration": self.iteration,
            "env_steps": self.env_steps,
            "fitness_steps": self.fitness_steps,
        }

    def load_state_dict(self, state: StateDict) -> None:
        """Restore the counts."""
        self.iteration = state["iteration"]
        self.env_steps = state["env_steps"]
        self.fitness_steps = state["fitness_steps"]
