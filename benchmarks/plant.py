"""Compares three controllers on the example oven: its PID, an offline policy and an online policy.

The offline policy is trained on one log of the PID. The online policy continues from the offline
policy in a control loop.

python benchmarks/plant.py tune            # optimises the PID gains
python benchmarks/plant.py run 1001 1002 1003
python benchmarks/plant.py draw
"""

import argparse
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from paths import FIGURES_DIRECTORY, REPOSITORY_ROOT, RESULTS_DIRECTORY

import metrpo_tf
from metrpo_tf.serving.loader import LoadedPolicy

sys.path.insert(0, str(REPOSITORY_ROOT / "examples"))
import oven
import oven_loop

TUNING_SEEDS, TEST_SEEDS, ONLINE_EPISODES = range(1000, 1008), range(3000, 3100), 4
Controller = Callable[[np.ndarray], float]


def run_episodes(create_controller: Callable[[], Controller], seeds: Sequence[int]) -> pd.DataFrame:
    """Runs a new controller for 1000 steps on each seed's oven. Returns the concatenated logs."""
    logs = {seed: oven.operate(oven.Oven(seed), create_controller(), 1000) for seed in seeds}
    return pd.concat(logs, names=["oven", "step"])


def create_policy_controller(policy: LoadedPolicy) -> Controller:
    """Resets `policy`, and returns a controller that passes it the power that was last applied."""
    policy.reset()
    applied_power = None

    def select_power(observation: np.ndarray) -> float:
        nonlocal applied_power
        requested_power = policy.predict(observation, applied=applied_power)[0][0]
        # The interlock switches the heater off above the temperature limit.
        applied_power = 0.0 if observation[0] > oven.LIMIT else requested_power
        return requested_power

    return select_power


def tune_pid() -> None:
    """Maximises the mean reward over the logarithms of the gains, by the cross-entropy method."""
    rng, mean, std = np.random.default_rng(0), np.log([60, 250, 30, 0.8]), np.full(4, 0.5)
    for _ in range(12):
        candidates = rng.normal(mean, std, [30, 4])
        rewards = [
            run_episodes(partial(oven.PID, np.exp(log_gains)), TUNING_SEEDS).reward.mean()
            for log_gains in candidates
        ]
        elites = candidates[np.argsort(rewards)[-6:]]
        mean, std = elites.mean(0), (std + elites.std(0)) / 2
        print(np.exp(mean).round(2), f"{max(rewards):.3f}")


def run_benchmark(seed: int, runs_directory: Path, results_directory: Path) -> None:
    """Trains both policies, and writes each controller's scores and one sample trajectory."""
    root_dir, start_time = runs_directory / f"oven-{seed}", time.process_time()
    runs_directory.mkdir(parents=True, exist_ok=True)
    log_path = root_dir.with_suffix(".csv")
    oven.dithered_log(seed).to_csv(log_path, index=False)
    with metrpo_tf.ControlLoop(root_dir, oven_loop.PRESET, logs=log_path, seed=seed) as loop:
        policies = {"offline": loop.improve()}
        seconds = {"offline": time.process_time() - start_time}
        for episode in range(ONLINE_EPISODES):
            oven_loop.run_episode(loop, oven.Oven(100 * seed + episode))
            policies["online"] = loop.improve()
        seconds["online"] = time.process_time() - start_time

    logs = {"PID": run_episodes(oven.PID, TEST_SEEDS)}
    for name, policy in policies.items():
        logs[name] = run_episodes(partial(create_policy_controller, policy), TEST_SEEDS)
    rows = [
        (name, log.reward.mean(), (log.temperature > oven.LIMIT).sum(), seconds.get(name))
        for name, log in logs.items()
    ]
    scores = pd.DataFrame(rows, columns=["controller", "reward", "violations", "seconds"]).round(3)
    print(scores)
    results_directory.mkdir(parents=True, exist_ok=True)
    scores.to_csv(results_directory / f"scores-{seed}.csv", index=False)
    samples = pd.concat({name: log.loc[TEST_SEEDS[0]][:400] for name, log in logs.items()})
    samples = samples[["setpoint", "temperature", "heater"]].rename_axis(["controller", "step"])
    samples.round(1).to_csv(results_directory / f"trajectories-{seed}.csv")


def plot_trajectories(results_directory: Path) -> None:
    """Plots each seed's temperatures, and the first seed's heater power."""
    import matplotlib.pyplot as plt

    paths = sorted(results_directory.glob("trajectories-*.csv"))
    figure, panels = plt.subplots(
        len(paths) + 1, figsize=(10, 9), sharex=True, layout="constrained"
    )
    for panel, path in zip(panels, paths, strict=False):
        for name, log in pd.read_csv(path).groupby("controller", sort=False):
            minutes = log.step * oven.STEP / 60
            panel.plot(minutes, log.temperature, label=name, linewidth=1.2)
            if path == paths[0]:
                panels[-1].plot(minutes, log.heater, linewidth=0.8)
        panel.step(minutes, log.setpoint, "k--", where="post", linewidth=0.8, label="setpoint")
        panel.set(ylabel=f"°C, seed {path.stem.rpartition('-')[2]}")
    panels[-1].set(xlabel="minutes", ylabel="heater power (W), first seed")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside upper center", ncols=4)
    figure.savefig(FIGURES_DIRECTORY / "oven.png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["tune", "run", "draw"])
    parser.add_argument("seeds", type=int, nargs="*", help="training seeds for `run`")
    parser.add_argument("--runs", type=Path, default=REPOSITORY_ROOT / "runs")
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY / "oven")
    args = parser.parse_args()
    if args.command == "tune":
        tune_pid()
    elif args.command == "draw":
        plot_trajectories(args.results)
    else:
        for seed in args.seeds:
            run_benchmark(seed, args.runs, args.results)


if __name__ == "__main__":
    main()
