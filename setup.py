"""Packaging. `gin/` and `launchers/` are installed inside `metrpo_tf`."""

import re
from pathlib import Path

from setuptools import find_packages, setup

HERE = Path(__file__).parent
VERSION = re.findall(r'__version__ = "(.*)"', (HERE / "metrpo_tf/__init__.py").read_text())[0]

setup(
    name="metrpo-tf",
    version=VERSION,
    description="Model-Ensemble Trust-Region Policy Optimization in TensorFlow",
    long_description=(HERE / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=[*find_packages(include=["metrpo_tf*"]), "metrpo_tf.launchers", "metrpo_tf.presets"],
    package_dir={
        "metrpo_tf": "metrpo_tf",
        "metrpo_tf.launchers": "launchers",
        "metrpo_tf.presets": "gin",
    },
    package_data={"metrpo_tf.presets": ["*/*.gin"], "metrpo_tf.tasks": ["assets/*.xml"]},
    install_requires=[
        "absl-py>=2.1",
        "annotated-types>=0.7",
        "filelock>=4.7",  # Older ones leave the lock with a forked simulator.
        "gin-config>=0.5,<0.6",
        "gymnasium[mujoco]>=1.4",
        "h5py>=3.11",
        "keras>=3.16",
        "matplotlib>=3.9",
        "mujoco>=4.2",
        "numpy>=2.2",
        "openpyxl>=3.1",
        "pandas>=2.2",
        "pyarrow>=18",
        "pydantic>=2.10",
        "tensorboard>=2.22",
        "tensorflow>=2.22",
        "tensorflow-probability[tf]>=0.25",
        "tqdm>=4.66",
        "typing-extensions>=4.12",
    ],
    extras_require={
        "dm-control": ["dm-control>=1.0.54", "shimmy>=2.1"],
        "gpu": ['tensorflow[and-cuda]>=2.22; sys_platform == "linux"'],
        "litert": ["ai-edge-litert>=2.0"],
        "minari": ["minari[hdf5]>=0.6"],
        "video": ["imageio-ffmpeg>=0.6", "pygame-ce>=2.5"],
        "ray": ["ray>=2.50"],
        "peers": ["sb3-contrib>=2.9", "sbx-rl>=0.28", "stable-baselines3>=2.9"],
        "dev": [
            "metrpo-tf[dm-control,litert,minari,ray,video]",
            "mypy",
            "pytest",
            "pytest-timeout",
            "pytest-xdist",
            "ruff",
        ],
    },
    entry_points={"console_scripts": ["metrpo = metrpo_tf.cli:main"]},
)
