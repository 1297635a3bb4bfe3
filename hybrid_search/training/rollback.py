"""Undoes an iteration that the step limit has interrupted."""

from hybrid_search.training.checkpointing import copy_state
from hybrid_search.training.components import RunComponents


class RollbackPoint:
    """A copy of the policy and of the algorithm's own state, taken before an iteration.

    The built-in operators are not copied. One that raises `StepBudgetExhaustedError` does so before
    it uses an incomplete result, so its state is as valid as between any two calls.

    Args:
        components: The run's components.
    """

    def __init__(self, components: RunComponents) -> None:
        self._components = components
        self._params = components.params.clone()
        self._algorithm_state = copy_state(components.algorithm.state_dict())
        self._tracked_states = [
            (arrays, copy_state(arrays.state_dict()))
            for arrays in components.operators.tracked_arrays
        ]
        observation_stats = components.context.observation_stats
        self._stats_state = copy_state(observation_stats.state_dict()) if observation_stats else {}

    def restore_state(self) -> None:
        """Restore the copy, and drop the iteration's metrics. Its env steps remain counted."""
        components = self._components
        components.params = self._params
        for arrays, state in self._tracked_states:
            arrays.load_state_dict(state)
        components.algorithm.load_state_dict(self._algorithm_state)
        if components.context.observation_stats:
            components.context.observation_stats.load_state_dict(self._stats_state)
        components.context.metrics.reset()
