"""Trains another library's algorithm, and records its learning curve.

`sb3` and `sbx` are SAC with default settings. `trpo` is sb3-contrib's, with the RL Zoo's settings.

pip install '.[peers]'
python benchmarks/peers.py sb3 Hopper-v5 benchmarks/results/sb3/hopper-11.csv --seed=11
"""

import argparse
import time
from pathlib import Path
from typing import TYPE_CHECKING

import gymnasium as gym
import pandas as pd

if TYPE_CHECKING:
    from sb3_contrib import TRPO
    from stable_baselines3.common.base_class import BaseAlgorithm


def create_sb3_sac(env_id: str, seed: int) -> "BaseAlgorithm":
    from stable_baselines3 import SAC

    return SAC("MlpPolicy", env_id, seed=seed)


def create_sbx_sac(env_id: str, seed: int) -> "BaseAlgorithm":
    from sbx import SAC

    return SAC("MlpPolicy", env_id, seed=seed)


def create_sb3_trpo(env_id: str, seed: int) -> "TRPO":
    from sb3_contrib import TRPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    return TRPO(
        "MlpPolicy",
        VecNormalize(make_vec_env(env_id, 2, seed)),
        target_kl=0.04 if "HalfCheetah" in env_id else 0.01,
        n_steps=1024,
        cg_max_steps=25,
        n_critic_updates=20,
        seed=seed,
    )


PEER_FACTORIES = {"sb3": create_sb3_sac, "sbx": create_sbx_sac, "trpo": create_sb3_trpo}


def record_learning_curve(
    model: "BaseAlgorithm", env_id: str, real_steps: int, eval_interval: int, eval_episodes: int
) -> pd.DataFrame:
    """Trains `model`, and returns one row for each evaluation, every `eval_interval` real steps.

    The `seconds` column includes imports, compilation and training, and excludes evaluations. It is
    CPU time, so other processes on the same core do not increase it.
    """
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    normalizer = model.get_vec_normalize_env()

    def make_eval_env() -> gym.Env:
        env = gym.make(env_id)
        if normalizer:
            return gym.wrappers.TransformObservation(env, normalizer.normalize_obs, None)
        return env

    eval_env, rows, eval_seconds = make_vec_env(make_eval_env, seed=10_000), [], 0.0
    while model.num_timesteps < real_steps:
        model.learn(eval_interval, reset_num_timesteps=False)
        eval_start_time = time.process_time()
        mean_return, _ = evaluate_policy(model, eval_env, eval_episodes)
        rows.append((model.num_timesteps, eval_start_time - eval_seconds, mean_return))
        eval_seconds += time.process_time() - eval_start_time
    return pd.DataFrame(rows, columns=["real_steps", "seconds", "eval_return"]).round(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEER_FACTORIES)
    parser.add_argument("env", help="Gymnasium id")
    parser.add_argument("out", type=Path, help="output CSV file")
    parser.add_argument("--seed", type=int, default=11)
    parser.add_argument("--real_steps", type=int, default=100_000)
    parser.add_argument("--every", type=int, default=5000, help="real steps between evaluations")
    parser.add_argument("--episodes", type=int, default=3, help="episodes per evaluation")
    args = parser.parse_args()
    model = PEER_FACTORIES[args.peer](args.env, args.seed)
    curve = record_learning_curve(model, args.env, args.real_steps, args.every, args.episodes)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    curve.to_csv(args.out, index=False)


if __name__ == "__main__":
    main()
