"""The benchmark's tasks, with their presets, step budgets and seeds."""

from typing import NamedTuple

FIRST_TEST_SEED = 1001  # Lower seeds are for tuning and ablations.


class Task(NamedTuple):
    name: str
    env_id: str
    preset: str = "fast/default.gin"
    real_steps: int = 50_000  # Decisions, of `action_repeat` simulator steps each.
    action_repeat: int = 1

    @property
    def title(self) -> str:
        return self.env_id.removeprefix("dm_control/").removesuffix("-v0")


class Suite(NamedTuple):
    title: str
    tasks: list[Task]
    seeds: range


_GYMNASIUM_ENV_IDS = {
    "half_cheetah": "HalfCheetah-v5",
    "hopper": "Hopper-v5",
    "walker2d": "Walker2d-v5",
    "ant": "Ant-v5",
    "humanoid": "Humanoid-v5",
    "swimmer": "Swimmer-v5",
}
# The Control Suite's other tasks are a held-out test set. Do not add them.
_CONTROL_TASK_NAMES = (
    "acrobot-swingup",
    "cartpole-swingup_sparse",
    "cheetah-run",
    "finger-turn_hard",
    "hopper-stand",
    "quadruped-walk",
    "walker-run",
    "finger-spin",
    "fish-swim",
    "reacher-hard",
)
SUITES = {
    "gymnasium": Suite(
        "Gymnasium",
        [Task(name, env_id, f"fast/{name}.gin") for name, env_id in _GYMNASIUM_ENV_IDS.items()],
        range(FIRST_TEST_SEED, FIRST_TEST_SEED + 10),
    ),
    "control": Suite(
        "Control Suite",
        [Task(name, f"dm_control/{name}-v0", action_repeat=2) for name in _CONTROL_TASK_NAMES],
        range(FIRST_TEST_SEED, FIRST_TEST_SEED + 3),
    ),
    "small": Suite(
        "Small tasks",
        [
            Task("pendulum", "Pendulum-v1", "fast/pendulum.gin", real_steps=2400),
            Task("inverted_pendulum", "InvertedPendulum-v5", real_steps=5000),
        ],
        range(FIRST_TEST_SEED, FIRST_TEST_SEED + 3),
    ),
}
TASKS = {task.name: task for suite in SUITES.values() for task in suite.tasks}
