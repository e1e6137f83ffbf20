"""A plant with no Gymnasium interface: a simulated oven, and its existing PID controller.

cd examples && python oven.py oven.csv     # logs 28 hours of PID control with dither
metrpo train --root_dir=../runs/oven --gin_file=oven.gin --logs=oven.csv
"""

import collections
import sys
from collections.abc import Callable

import numpy as np
import pandas as pd

STEP = 10.0  # The sampling period, in seconds.
DEAD_STEPS = 6  # The dead time between the heater and the air, in steps.
MAX_POWER = 3000.0  # Watts.
LIMIT = 163.0  # The temperature in °C above which an interlock switches the heater off.
GAINS = 68.8, 233.8, 41.7, 0.87  # From `benchmarks/plant.py tune`.
OBSERVATIONS = ["temperature", "setpoint", "room"]


class Oven:
    """Two first-order lags with dead time, radiative loss, sensor noise and an unmeasured load."""

    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)  # The draws do not depend on the controller.
        self._temperature = self._setpoint = self._rng.uniform(110, 140)
        self._hours, self._load = self._rng.uniform(0, 24), 0.0
        self._steps_to_next_setpoint = 30
        self._heat_flow = self.initial_power = self._compute_heat_loss()  # Steady state.
        self._delay_line = collections.deque([self._heat_flow] * DEAD_STEPS)
        self._update_reading()

    def read(self) -> np.ndarray:
        """Returns the values of `OBSERVATIONS`, in °C."""
        return np.array([self._reading, self._setpoint, self._compute_room_temperature()]).round(2)

    def apply(self, power: float) -> tuple[float, float]:
        """Simulates one step. Returns the power applied after the interlock, and the reward."""
        power = 0.0 if self._reading > LIMIT else float(np.clip(power, 0, MAX_POWER))
        self._delay_line.append(power)
        self._heat_flow += (self._delay_line.popleft() - self._heat_flow) * STEP / 40
        self._load += -0.005 * self._load + self._rng.normal(0, 5)
        net_power = self._heat_flow - self._compute_heat_loss() - self._load
        self._temperature += net_power * STEP / 5000
        self._hours += STEP / 3600
        self._update_reading()
        reward = -abs(self._reading - self._setpoint) - 10 * max(self._reading - LIMIT, 0)

        self._steps_to_next_setpoint -= 1
        if not self._steps_to_next_setpoint:
            self._setpoint = self._rng.uniform(100, 160)
            self._steps_to_next_setpoint = int(self._rng.integers(60, 140))
        return power, round(reward, 3)

    def _compute_room_temperature(self) -> float:
        return 20 + 5 * np.sin(2 * np.pi * self._hours / 24)

    def _compute_heat_loss(self) -> float:
        air, room = self._temperature + 273, self._compute_room_temperature() + 273
        return 9 * (air - room) + 2.5e-8 * (air**4 - room**4)

    def _update_reading(self) -> None:
        self._reading = self._temperature + self._rng.normal(0, 0.2)


class PID:
    """A PID controller with a filtered derivative, setpoint weighting and anti-windup."""

    def __init__(self, gains: tuple[float, ...] = GAINS) -> None:
        self._gain, self._integral_time, self._derivative_time, self._setpoint_weight = gains
        self._integral = self._filtered = np.nan

    def __call__(self, observation: np.ndarray) -> float:
        reading, setpoint = observation[:2]
        proportional = self._gain * (self._setpoint_weight * setpoint - reading)
        if np.isnan(self._filtered):
            self._filtered, self._integral = reading, MAX_POWER / 2 - proportional
        change = 0.6 * (reading - self._filtered)
        self._filtered += change
        derivative = self._gain * self._derivative_time * change / STEP
        power = proportional + self._integral - derivative
        if 0 < power < MAX_POWER or (power <= 0) == (setpoint > reading):
            self._integral += self._gain * (setpoint - reading) * STEP / self._integral_time
        return float(np.clip(power, 0, MAX_POWER))


def operate(oven: Oven, controller: Callable[[np.ndarray], float], steps: int) -> pd.DataFrame:
    """Runs `controller` on `oven`. Returns each step's observation, applied power and reward."""
    rows = []
    for _ in range(steps):
        observation = oven.read()
        rows.append([*observation, *oven.apply(controller(observation))])
    log = pd.DataFrame(rows, columns=[*OBSERVATIONS, "heater", "reward"]).round(3)
    log.insert(0, "time", pd.date_range("2026-03-02", periods=steps, freq=f"{STEP:.0f}s"))
    return log


def dithered_log(seed: int, steps: int = 10_000, dither: float = 150.0) -> pd.DataFrame:
    """Returns a log of PID control, with random noise of ±`dither` watts added to the power."""
    pid, rng = PID(), np.random.default_rng([seed, 1])
    return operate(Oven(seed), lambda x: pid(x) + dither * rng.choice([-1, 1]), steps)


if __name__ == "__main__":
    dithered_log(seed=0).to_csv(sys.argv[1], index=False)
