"""Scores a SavedModel on a task's unmodified environment, without importing `metrpo_tf`.

python benchmarks/score_policy.py hopper runs/hopper/policy/49

The last line of output is a JSON object.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from suites import TASKS, Task

EVALUATION_SEEDS = range(10_000, 10_020)
_HALF_CHEETAH_PITCH_COLUMN = 1


def run_episode(
    env: gym.Env, select_action: Callable[[Any], np.ndarray], seed: int, action_repeat: int = 1
) -> tuple[float, Any]:
    """Runs one episode from `env.reset(seed=seed)`. Returns its return and last observation."""
    observation, done, total_reward = env.reset(seed=seed)[0], False, 0.0
    while not done:
        action = select_action(observation)
        for _ in range(action_repeat):
            observation, reward, terminated, truncated, _ = env.step(action)
            total_reward += float(reward)
            if done := terminated or truncated:
                break
    return total_reward, observation


def is_flipped(observation: np.ndarray) -> bool:
    """Returns whether HalfCheetah's torso is over 90° from level. The pitch is not wrapped."""
    return bool(np.cos(observation[_HALF_CHEETAH_PITCH_COLUMN]) < 0)


def score_saved_model(task: Task, path: Path) -> dict[str, float]:
    """Returns the mean return as `score`, and for HalfCheetah also `flipped_episodes`."""
    import tensorflow as tf

    model = tf.saved_model.load(str(path))
    # The prefix makes Gymnasium import Shimmy, which registers the Control Suite.
    env = gym.make(task.env_id.replace("dm_control/", "shimmy:dm_control/"))

    def select_action(observation: Any) -> np.ndarray:
        batch = np.array([gym.spaces.flatten(env.observation_space, observation)], np.float32)
        return model.signatures["serving_default"](observation=batch)["action"].numpy()[0]

    with env:
        episodes = [
            run_episode(env, select_action, x, task.action_repeat) for x in EVALUATION_SEEDS
        ]
    returns, last_observations = zip(*episodes, strict=True)
    scores = {"score": float(np.mean(returns))}
    if task.name == "half_cheetah":
        scores["flipped_episodes"] = sum(map(is_flipped, last_observations))
    return scores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("saved_model", type=Path)
    args = parser.parse_args()
    print(json.dumps(score_saved_model(TASKS[args.task], args.saved_model)))


if __name__ == "__main__":
    main()
