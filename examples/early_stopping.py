"""Early stopping: hybrid-search train callbacks.stop._target_=early_stopping.EarlyStopping"""

import math

from hybrid_search import Callback


class EarlyStopping(Callback):
    """Stops after `max_stale_evaluations` evaluations in a row without a new best return."""

    def __init__(self, max_stale_evaluations=5):
        self.max_stale_evaluations = max_stale_evaluations
        self.best_return = -math.inf
        self.stale_count = 0

    def on_evaluation(self, state, metrics):
        if metrics["eval_return"] > self.best_return:
            self.best_return = metrics["eval_return"]
            self.stale_count = 0
        else:
            self.stale_count += 1
        metrics["stale_evaluations"] = self.stale_count
        if self.stale_count >= self.max_stale_evaluations:
            state.request_stop("early_stopping")

    def state_dict(self):
        return {"best_return": self.best_return, "stale_count": self.stale_count}

    def load_state_dict(self, state):
        self.best_return = state["best_return"]
        self.stale_count = state["stale_count"]
