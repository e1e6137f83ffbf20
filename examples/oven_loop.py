"""Trains on the oven's log, then online in a control loop. Running it again resumes the run.

cd examples && python oven.py oven.csv && python oven_loop.py ../runs/oven-loop oven.csv
"""

import sys
from pathlib import Path

from oven import Oven

import metrpo_tf

PRESET = Path(__file__).with_name("oven.gin")


def run_episode(loop: metrpo_tf.ControlLoop, oven: Oven, steps: int = 1000) -> float:
    """Controls `oven` for `steps` steps, and returns the mean reward."""
    total_reward, applied = 0.0, oven.initial_power
    for _ in range(steps):
        action = loop.act(oven.read(), applied=applied)
        applied, reward = oven.apply(action[0])
        loop.record(applied, oven.read(), reward)
        total_reward += reward
    return total_reward / steps


if __name__ == "__main__":
    root_dir, logs, *overlays = sys.argv[1:]
    with metrpo_tf.ControlLoop(root_dir, [PRESET, *overlays], logs=logs) as loop:
        loop.improve()
        for episode in range(3):
            print(f"Mean reward: {run_episode(loop, Oven(seed=100 + episode)):.3f}")
            loop.improve()
