"""The envs of the hard-exploration suite that need more than an id and keyword arguments."""

import importlib

import gymnasium as gym

CHEETAH_GOAL_X = 5.0


class SparseProgressReward(gym.Wrapper):
    """Replaces a locomotion task's reward by 1 for each step beyond `CHEETAH_GOAL_X`."""

    def step(self, action):
        observation, _, terminated, truncated, info = super().step(action)
        return observation, float(info["x_position"] > CHEETAH_GOAL_X), terminated, truncated, {}


def create_sparse_half_cheetah():
    """The observation includes the position, on which the reward depends."""
    env = gym.make("HalfCheetah-v5", exclude_current_positions_from_observation=False)
    return SparseProgressReward(env.unwrapped)


def create_point_maze(map_name, start_cell, goal_cell):
    """Return a PointMaze with one start and one goal cell. The goal pays 1 and ends the episode."""
    maps = importlib.import_module("gymnasium_robotics.envs.maze.maps")
    point_maze = importlib.import_module("gymnasium_robotics.envs.maze.point_maze")
    maze_map = [list(row) for row in getattr(maps, map_name)]
    for (row, column), marker in ((start_cell, maps.RESET), (goal_cell, maps.GOAL)):
        maze_map[row][column] = marker
    return point_maze.PointMazeEnv(maze_map, reward_type="sparse", continuing_task=False)


gym.register("SparseHalfCheetah-v0", create_sparse_half_cheetah, max_episode_steps=500)
# The time limits are those of PointMaze_UMaze-v3 and PointMaze_Medium-v3.
gym.register(
    "PointUMaze-v0",
    create_point_maze,
    max_episode_steps=300,
    kwargs={"map_name": "U_MAZE", "start_cell": (3, 1), "goal_cell": (1, 1)},
)
gym.register(
    "PointMediumMaze-v0",
    create_point_maze,
    max_episode_steps=600,
    kwargs={"map_name": "MEDIUM_MAZE", "start_cell": (1, 1), "goal_cell": (6, 6)},
)
