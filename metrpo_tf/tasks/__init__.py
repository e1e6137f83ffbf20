"""Task definitions: environments, spaces, and reward and termination functions."""

import gymnasium as gym

_HORIZONS = {
    "Swimmer": 200,
    "Snake": 200,
    "HalfCheetah": 100,
    "Hopper": 100,
    "Ant": 100,
    "Humanoid": 100,
}


def register_paper_tasks() -> None:
    """Registers the paper's tasks as `metrpo/Swimmer-v0` and so on, without importing MuJoCo."""
    for name, horizon in _HORIZONS.items():
        entry_point = f"metrpo_tf.tasks.paper:{name}"
        gym.register(f"metrpo/{name}-v0", entry_point, max_episode_steps=horizon)
