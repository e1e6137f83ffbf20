"""Trains offline on the logs of a noisy, partly trained behaviour policy, and evaluates both.

python benchmarks/offline.py half_cheetah 41 42 43

In the results, `logger` is the behaviour policy.
"""

import argparse
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
import pandas as pd
from paths import REPOSITORY_ROOT, RESULTS_DIRECTORY
from suites import TASKS

import metrpo_tf
from metrpo_tf.serving.loader import LoadedPolicy

LOGGED_STEPS, NOISE_STD, EVALUATION_EPISODES = 50_000, 0.2, 20
# Training of the behaviour policy stops at this return.
TARGET_RETURNS = {"half_cheetah": 1500, "hopper": 700}


def record_episode(env: gym.Env, policy: LoadedPolicy, noise_std: float, seed: int) -> pd.DataFrame:
    """Returns one row per step of an episode. As in most logs, the final observation is omitted."""
    rng, observation, rows = np.random.default_rng(seed), env.reset(seed=seed)[0], []
    while True:
        action = policy.serve(observation[None].astype(np.float32))[0]
        action = np.clip(action + noise_std * rng.standard_normal(len(action)), -1, 1)
        next_observation, reward, terminated, truncated, _ = env.step(action)
        rows.append([seed, *observation, *action, reward, terminated])
        if terminated or truncated:
            names = [f"s{i}" for i in range(len(observation))]
            names += [f"a{i}" for i in range(len(action))]
            return pd.DataFrame(rows, columns=["episode", *names, "reward", "fell"])
        observation = next_observation


def evaluate_policy(env: gym.Env, policy: LoadedPolicy, noise_std: float) -> float:
    """Returns the mean return over episodes whose seeds do not occur in the log."""
    seeds = range(10**6, 10**6 + EVALUATION_EPISODES)
    returns = [record_episode(env, policy, noise_std, seed).reward.sum() for seed in seeds]
    return float(np.mean(returns))


def export_litert_policy(learner: metrpo_tf.Learner) -> LoadedPolicy:
    """Exports a learner's last policy next to its run directory, and loads the LiteRT file."""
    # One directory per learner: `export` rejects a version whose column names differ from the last.
    output_directory = learner.root_dir.with_name(f"{learner.root_dir.name}-export")
    return metrpo_tf.load_policy(learner.export(output_directory, litert=True) / "model.tflite")


def run_benchmark(task: str, seed: int, runs_directory: Path, results_directory: Path) -> None:
    """Trains the behaviour policy, logs it, trains offline on the log, and writes the returns."""
    env, directory = gym.make(TASKS[task].env_id), runs_directory / f"offline-{task}-{seed}"
    settings = {"Run.eval_every": 1, "Run.target_return": TARGET_RETURNS[task]}
    behavior_learner = metrpo_tf.Learner(
        None, f"fast/{task}.gin", settings=settings, seed=seed, root_dir=directory / "logger"
    )
    behavior_learner.train()
    behavior_policy = export_litert_policy(behavior_learner)
    episodes: list[pd.DataFrame] = []
    while sum(map(len, episodes)) < LOGGED_STEPS:
        episodes.append(record_episode(env, behavior_policy, NOISE_STD, len(episodes)))
    log = pd.concat(episodes)[:LOGGED_STEPS]
    log.to_csv(directory / "log.csv", index=False, float_format="%.6g")

    column_settings = {
        "Columns.observations": [*log.filter(regex=r"^s\d")],
        "Columns.actions": dict.fromkeys(log.filter(regex=r"^a\d"), (-1, 1)),
        "Columns.reward": "reward",
        "Columns.episode": "episode",
        "Columns.terminated": "fell",
    }
    start_time = time.process_time()
    learner = metrpo_tf.Learner(
        settings=column_settings,
        logs=directory / "log.csv",
        seed=seed,
        root_dir=directory / "offline",
    )
    learner.train()
    row = {
        "seconds": time.process_time() - start_time,
        "imagined": learner.metrics().imagined_return.iloc[-1],
        "logger": evaluate_policy(env, behavior_policy, NOISE_STD),
        "logger_without_noise": evaluate_policy(env, behavior_policy, 0),
        "offline": evaluate_policy(env, export_litert_policy(learner), 0),
    }
    print(table := pd.DataFrame([row]).round())
    results_directory.mkdir(parents=True, exist_ok=True)
    table.to_csv(results_directory / f"{task}-{seed}.csv", index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TARGET_RETURNS)
    parser.add_argument("seeds", type=int, nargs="+")
    parser.add_argument("--runs", type=Path, default=REPOSITORY_ROOT / "runs")
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY / "offline")
    args = parser.parse_args()
    for seed in args.seeds:
        run_benchmark(args.task, seed, args.runs, args.results)


if __name__ == "__main__":
    main()
