"""A Lagrangian penalty that holds the mean cost of an episode under a limit."""

import numpy as np

from hybrid_search import Callback

TARGET_FRACTION = 0.5  # The cost fluctuates around its target, so that is below the limit.
COST_SMOOTHING_RATE = 0.2
MAX_ERROR = 2.0
MAX_INTEGRAL = 7.0


class LagrangianPenalty(Callback):
    """Sets the weight of a penalty with a PI controller on the logarithm of the cost.

    Args:
        attribute: The env's attribute by which it multiplies the cost in its reward.
        cost_key: The cost's key in `info`. An episode's cost is the sum over its steps.
        limit: The maximum mean cost of an episode. It must be positive.
        initial_weight: The weight in the first iteration.
        integral_gain: How fast the weight drifts while the cost misses its target.
    """

    def __init__(self, attribute, cost_key, limit, initial_weight=1.0, integral_gain=0.03):
        if limit <= 0:
            raise ValueError(f"limit={limit} must be positive.")
        self.attribute = attribute
        self.cost_name = f"{cost_key}_sum"
        self.limit = limit
        self.initial_weight = initial_weight
        self.integral_gain = integral_gain
        self.cost_ratio = 1.0
        self.integral = 0.0

    def on_train_start(self, state):
        state.train_envs.set_attr(self.attribute, self.initial_weight)

    def on_iteration_end(self, state, metrics):
        cost = metrics.get(f"train_info/{self.cost_name}")
        if cost is None:  # No episode has ended in this iteration.
            return
        cost_ratio = cost / (TARGET_FRACTION * self.limit)
        self.cost_ratio += COST_SMOOTHING_RATE * (cost_ratio - self.cost_ratio)
        error = np.log(np.clip(self.cost_ratio, np.exp(-MAX_ERROR), np.exp(MAX_ERROR)))
        self.integral += self.integral_gain * error
        self.integral = np.clip(self.integral, -MAX_INTEGRAL, MAX_INTEGRAL)
        # The policy lags behind the weight. Without `error`, the two would oscillate.
        weight = self.initial_weight * float(np.exp(self.integral + error))
        state.train_envs.set_attr(self.attribute, weight)
        metrics["penalty_weight"] = weight

    def is_policy_feasible(self, info):
        return info[self.cost_name] <= self.limit

    def state_dict(self):
        return {"cost_ratio": self.cost_ratio, "integral": self.integral}

    def load_state_dict(self, state):
        self.cost_ratio = state["cost_ratio"]
        self.integral = state["integral"]
