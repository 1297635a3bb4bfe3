"""A house that is heated under a time-of-use tariff, and the thermostat that controls it today.

The house has two heat capacities, its air and its walls. One step is one hour, and one episode is
four days. `python heating.py` writes the two weather files that the tutorial uses.
"""

from typing import Any

import gymnasium as gym
import numpy as np

HOURS_PER_DAY = 24
EPISODE_HOURS = 4 * HOURS_PER_DAY
MAX_POWER_KW = 12.0
MIN_COMFORT_CELSIUS = 20.0
MAX_COMFORT_CELSIUS = 24.0
AIR_CAPACITY_KWH_PER_KELVIN = 4.0
WALL_CAPACITY_KWH_PER_KELVIN = 20.0
WALL_CONDUCTANCE_KW_PER_KELVIN = 1.5
PEAK_HOURS = (7, 8, 17, 18, 19, 20)
OFF_PEAK_PRICE = 0.10
PEAK_PRICE = 0.45


def generate_weather(mean_celsius: float, seed: int, day_count: int = 120) -> np.ndarray:
    """Return the outdoor temperature and the price per kWh of each hour, of shape `[hours, 2]`."""
    rng = np.random.default_rng(seed)
    days = np.arange(day_count * HOURS_PER_DAY) / HOURS_PER_DAY
    daily_means = rng.normal(mean_celsius, 3, day_count)
    daily_cycle = -4 * np.cos(2 * np.pi * (days - 3 / HOURS_PER_DAY))
    outdoor_celsius = np.interp(days, np.arange(day_count), daily_means) + daily_cycle
    is_peak = np.tile(np.isin(np.arange(HOURS_PER_DAY), PEAK_HOURS), day_count)
    prices = np.where(is_peak, PEAK_PRICE, OFF_PEAK_PRICE) + rng.uniform(0, 0.03, len(days))
    return np.column_stack([outdoor_celsius, prices])


class HeatingEnv(gym.Env):
    """The action is the heater's power in kW. The reward is minus the bill and the discomfort.

    Each step's `info` has that hour's `bill`, its `discomfort` in kelvin outside the comfort range,
    and its `power_kw`.

    Args:
        data_path: A CSV file in the format of `generate_weather`. None is a mild winter.
        heat_loss: The conductance between the air and the outdoors, in kW per kelvin.
        comfort_weight: The penalty for one kelvin-hour of discomfort.
    """

    observation_space = gym.spaces.Box(-np.inf, np.inf, (6,), np.float32)
    action_space = gym.spaces.Box(0, MAX_POWER_KW, (1,), np.float32)

    def __init__(
        self, data_path: str | None = None, heat_loss: float = 0.25, comfort_weight: float = 1.0
    ) -> None:
        if data_path is None:
            self.weather = generate_weather(mean_celsius=4, seed=0)
        else:
            self.weather = np.loadtxt(data_path, delimiter=",")
        self.heat_loss = heat_loss
        self.comfort_weight = comfort_weight

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        """Start at midnight of a random day, in a house that is within the comfort range."""
        super().reset(seed=seed)
        start_day_count = (len(self.weather) - EPISODE_HOURS) // HOURS_PER_DAY
        self.hour = HOURS_PER_DAY * int(self.np_random.integers(start_day_count))
        self.air_celsius = self.np_random.uniform(20, 22)
        self.wall_celsius = self.air_celsius
        return self._get_observation(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        """Heat for one hour."""
        power_kw = min(max(float(action[0]), 0.0), MAX_POWER_KW)
        outdoor_celsius, price = self.weather[self.hour].tolist()
        to_outdoors_kw = self.heat_loss * (self.air_celsius - outdoor_celsius)
        to_walls_kw = WALL_CONDUCTANCE_KW_PER_KELVIN * (self.air_celsius - self.wall_celsius)
        self.air_celsius += (power_kw - to_outdoors_kw - to_walls_kw) / AIR_CAPACITY_KWH_PER_KELVIN
        self.wall_celsius += to_walls_kw / WALL_CAPACITY_KWH_PER_KELVIN
        self.hour += 1

        bill = power_kw * price
        discomfort = max(
            0.0, MIN_COMFORT_CELSIUS - self.air_celsius, self.air_celsius - MAX_COMFORT_CELSIUS
        )
        reward = -bill - self.comfort_weight * discomfort
        info = {"bill": bill, "discomfort": discomfort, "power_kw": power_kw}
        return self._get_observation(), reward, False, False, info

    def _get_observation(self) -> np.ndarray:
        """Return the air, wall and outdoor temperatures, the price, and the time of day."""
        outdoor_celsius, price = self.weather[self.hour]
        angle = 2 * np.pi * self.hour / HOURS_PER_DAY
        temperatures = [self.air_celsius, self.wall_celsius, outdoor_celsius]
        return np.array([*temperatures, price, np.sin(angle), np.cos(angle)], np.float32)


def compute_thermostat_action(observation: np.ndarray) -> np.ndarray:
    """Return the power of a proportional controller that lowers its setpoint at peak prices."""
    air_celsius, _, outdoor_celsius, price = observation[:4]
    is_peak = price > (OFF_PEAK_PRICE + PEAK_PRICE) / 2
    setpoint_celsius = 20.2 if is_peak else 22.0
    expected_loss_kw = 0.25 * (air_celsius - outdoor_celsius)
    power_kw = expected_loss_kw + 3 * (setpoint_celsius - air_celsius)
    return np.clip([power_kw], 0, MAX_POWER_KW).astype(np.float32)


gym.register("Heating-v0", HeatingEnv, max_episode_steps=EPISODE_HOURS)

if __name__ == "__main__":
    for path, mean_celsius, seed in [("mild.csv", 4, 1), ("cold.csv", -6, 2)]:
        weather = generate_weather(mean_celsius, seed)
        np.savetxt(path, weather, fmt="%.3f", delimiter=",", header="outdoor_celsius,price")
