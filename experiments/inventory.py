"""Inventory control with lost sales and a lead time, one of the tuner's tasks."""

from collections import deque
from typing import Any

import gymnasium as gym
import numpy as np

LEAD_TIME_DAYS = 3
MEAN_DEMAND = 5
MAX_ORDER = 10
HOLDING_COST = 0.1
LOST_SALE_COST = 0.9


class InventoryEnv(gym.Env):
    """One step is one day. The action is an order, and the demand is Poisson distributed.

    The observation is the stock, followed by the outstanding orders, the oldest first.
    """

    observation_space = gym.spaces.Box(0, np.inf, (1 + LEAD_TIME_DAYS,), np.float32)
    action_space = gym.spaces.Discrete(MAX_ORDER + 1)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.stock = int(self.np_random.integers(2 * MEAN_DEMAND))
        self.orders = deque(self.np_random.integers(MAX_ORDER + 1, size=LEAD_TIME_DAYS).tolist())
        return self._get_observation(), {}

    def step(self, action: int) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self.stock += self.orders.popleft()
        self.orders.append(int(action))
        demand = int(self.np_random.poisson(MEAN_DEMAND))
        lost_sales = max(0, demand - self.stock)
        self.stock = max(0, self.stock - demand)
        cost = HOLDING_COST * self.stock + LOST_SALE_COST * lost_sales
        return self._get_observation(), -cost, False, False, {}

    def _get_observation(self) -> np.ndarray:
        return np.array([self.stock, *self.orders], np.float32)


gym.register("Inventory-v0", InventoryEnv, max_episode_steps=40)
