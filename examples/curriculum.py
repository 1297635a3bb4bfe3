"""A curriculum that makes the training env harder as the policy improves."""

from hybrid_search import Callback


class Curriculum(Callback):
    """Sets `attribute` to the next of `values` whenever the policy masters the current one.

    That is when `window_size` iterations have a mean training return of at least `min_return`.
    """

    def __init__(self, attribute, values, min_return, window_size=5):
        self.attribute = attribute
        self.values = values
        self.min_return = min_return
        self.window_size = window_size
        self.level = 0
        self.recent_returns = []

    def on_train_start(self, state):
        state.train_envs.set_attr(self.attribute, self.values[self.level])

    def on_iteration_end(self, state, metrics):
        metrics["curriculum_level"] = self.level
        if "train_return" not in metrics or self.level == len(self.values) - 1:
            return
        self.recent_returns = [*self.recent_returns, metrics["train_return"]][-self.window_size :]
        is_window_full = len(self.recent_returns) == self.window_size
        if is_window_full and sum(self.recent_returns) / self.window_size >= self.min_return:
            self.level += 1
            self.recent_returns = []
            state.train_envs.set_attr(self.attribute, self.values[self.level])

    def state_dict(self):
        return {"level": self.level, "recent_returns": self.recent_returns}

    def load_state_dict(self, state):
        self.level = state["level"]
        self.recent_returns = state["recent_returns"]
