"""Published mean returns at the benchmark's step budgets."""

from typing import NamedTuple


class Reference(NamedTuple):
    method: str
    source: str
    returns: dict[str, float]  # By task name.


# By suite. A suite's first reference normalises its scores.
REFERENCES = {
    "gymnasium": [
        Reference(
            "DHMBPO",
            "`results/` in `4kubo/erl_lib`, 5 to 8 seeds at 50,000 steps, on its rewrites of the "
            "v4 tasks",
            {
                "half_cheetah": 7356,
                "hopper": 3470,
                "walker2d": 4264,
                "ant": 4690,
                "humanoid": 4077,
            },
        ),
        Reference(
            "DHMBPO ×2",
            "the same, with two updates per step",
            {
                "half_cheetah": 9150,
                "hopper": 3364,
                "walker2d": 6150,
                "ant": 5225,
                "humanoid": 6379,
            },
        ),
    ],
    "control": [
        Reference(
            "BRO",
            "the result files of `DAVIAN-Robotics/SimbaV2`, at 100,000 simulator steps without "
            "action repeat",
            {
                "acrobot-swingup": 107,
                "cartpole-swingup_sparse": 797,
                "cheetah-run": 531,
                "finger-turn_hard": 516,
                "hopper-stand": 862,
                "quadruped-walk": 810,
                "walker-run": 672,
                "finger-spin": 979,
                "fish-swim": 194,
                "reacher-hard": 889,
            },
        ),
        Reference(
            "TD-MPC2",
            "the result files of `nicklashansen/tdmpc2`, at 100,000 simulator steps",
            {
                "acrobot-swingup": 179,
                "cartpole-swingup_sparse": 0,
                "cheetah-run": 519,
                "finger-turn_hard": 484,
                "hopper-stand": 28,
                "quadruped-walk": 487,
                "walker-run": 723,
                "finger-spin": 948,
                "fish-swim": 205,
                "reacher-hard": 414,
            },
        ),
    ],
    "small": [],
}
