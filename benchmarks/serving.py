"""Measures a policy's latency in each export format, and evaluates it with Stable-Baselines3.

pip install stable-baselines3 ai-edge-litert
python benchmarks/serving.py runs/hopper
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from functools import partial

import gymnasium as gym
import numpy as np
from score_policy import EVALUATION_SEEDS, run_episode

import metrpo_tf
from metrpo_tf import process
from metrpo_tf.serving.exporter import export_policy
from metrpo_tf.serving.loader import LoadedPolicy

CALL_COUNT, EPISODE_COUNT = 5000, 4


def measure_latency(function: Callable[[], object]) -> str:
    """Returns the latency of `function` in microseconds, as "median (99th percentile)"."""
    durations = []
    for _ in range(CALL_COUNT):
        start_time = time.perf_counter()
        function()
        durations.append(time.perf_counter() - start_time)
    return "{:.0f} ({:.0f})".format(*1e6 * np.percentile(durations, [50, 99]))


def evaluate_directly(policy: LoadedPolicy, seed: int) -> float:
    """Returns one episode's return, from a Gymnasium loop that calls `policy.predict`."""
    env = gym.make(policy.description["env"])
    return run_episode(env, lambda observation: policy.predict(observation)[0], seed)[0]


def evaluate_with_sb3(policy: LoadedPolicy, seed: int) -> float:
    """Returns one episode's return, from Stable-Baselines3's `evaluate_policy`."""
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    env = make_vec_env(partial(gym.make, policy.description["env"]), seed=seed)
    return evaluate_policy(policy, env, 1)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root_dir", help="run directory")
    root_dir = parser.parse_args().root_dir
    process.configure_tensorflow_logging()
    with tempfile.TemporaryDirectory() as directory:
        version_path = export_policy(root_dir, directory, litert=True)
        paths = {"SavedModel": version_path, "LiteRT": version_path / "model.tflite"}
        policies = {name: metrpo_tf.load_policy(path) for name, path in paths.items()}
        print(f"model.tflite has {paths['LiteRT'].stat().st_size} bytes.")

    description = policies["LiteRT"].description["observation"]
    low, high = description["lowest_seen"], description["highest_seen"]
    batch = np.random.default_rng(0).uniform(low, high, (1000, len(low))).astype(np.float32)
    difference = policies["SavedModel"].serve(batch) - policies["LiteRT"].serve(batch)
    print(f"SavedModel and LiteRT actions differ by at most {abs(difference).max():.1e}.")
    for name, policy in policies.items():
        observation = gym.spaces.unflatten(policy.observation_space, batch[0])
        calls: dict[str, Callable[[], object]] = {
            "serve": partial(policy.serve, batch[:1]),
            "predict": partial(policy.predict, observation),
            "1000 rows": partial(policy.serve, batch),
        }
        latencies = [f"{label} {measure_latency(call)};" for label, call in calls.items()]
        print(f"{name}, µs:", *latencies)

    seeds = EVALUATION_SEEDS[:EPISODE_COUNT]
    for name, policy in policies.items():
        expected = np.array([evaluate_directly(policy, seed) for seed in seeds])
        actual = np.array([evaluate_with_sb3(policy, seed) for seed in seeds])
        print(f"{name}: returns {expected.round(2)}, and by evaluate_policy {actual.round(2)}")
        np.testing.assert_allclose(actual, expected, rtol=1e-5)


if __name__ == "__main__":
    main()
