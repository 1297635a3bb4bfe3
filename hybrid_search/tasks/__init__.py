"""Built-in compiled envs.

Importing this package registers `DeepSea-v0` and `UWall-v0`, two small deceptive tasks with known
optima. It also provides compiled versions of Gymnasium's envs.
"""

import gymnasium as gym

from hybrid_search.tasks.cartpole import create_cartpole
from hybrid_search.tasks.deep_sea import MAX_SIZE

COMPILED_FACTORIES = {"CartPole-v0": create_cartpole, "CartPole-v1": create_cartpole}
"""Factories of compiled envs, by the id of the Gymnasium env that each replaces in training.

The final evaluation uses Gymnasium's env.
"""

gym.register(
    "DeepSea-v0", f"{__name__}.deep_sea:DeepSea", reward_threshold=0.9, max_episode_steps=MAX_SIZE
)
gym.register("UWall-v0", f"{__name__}.u_wall:UWall", reward_threshold=0.9, max_episode_steps=100)
