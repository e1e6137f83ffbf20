"""Runs `metrpo` in a subprocess, and compares run directories."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import gin
import numpy as np
import pandas as pd
from builders import SMALL

from metrpo_tf import load_policy
from metrpo_tf.config import parsing
from metrpo_tf.importers.stored import StoredLogs
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.tasks.task import Task
from metrpo_tf.training import resume
from metrpo_tf.training.run_settings import RunSettings

TESTS = Path(__file__).parent
METRPO = Path(sys.executable).with_name("metrpo")
BINDINGS = [*SMALL, "Run.eval_episodes = 2", "KL = 0.01", "TRPO.max_kl = %KL"]
EPISODE_FILES = "checkpoints/episodes/*.npz"
ENV, FAULT_ENV = "systems:EdgeCase-v0", "systems:FaultInjection-v0"
EAGER = {"Agent.eager": True}  # Compilation would take longer than a few steps do.
ENVIRONMENT_VARIABLES = {"PYTHONPATH": str(TESTS)}


def copy_stored_run(name, directory):
    return shutil.copytree(TESTS / "stored" / name, directory / name)


def start_command(*command, **variables):
    """Starts a command as a user would: with none of this process's TensorFlow settings.

    An environment variable whose value in `variables` is None is unset.
    """
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("TF_", "KERAS_"))}
    environment |= ENVIRONMENT_VARIABLES | variables
    environment = {k: v for k, v in environment.items() if v is not None}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, text=True, env=environment, **pipes)


def run_command(*command, **variables):
    process = start_command(*command, **variables)
    output = process.communicate()
    return subprocess.CompletedProcess(command, process.returncode, *output)


def build_train_command(root, env=ENV, *bindings):
    """The command of a small run of three iterations, which has 60 steps of evaluation too."""
    flags = [f"--root_dir={root}", f"--env={env}", "--seed=3", "--real_steps=750"]
    flags += [f"--gin_file={TESTS / 'empty.gin'}"]
    return METRPO, "train", *flags, *(f"--gin_bindings={x}" for x in (*BINDINGS, *bindings))


def read_learning_metrics(root):
    table = pd.read_csv(root / "metrics.csv")
    return table.drop(columns=table.filter(like="seconds").columns)


def read_files(root, pattern="**/*"):
    paths = (path for path in root.glob(pattern) if path.is_file())
    return {path.relative_to(root): path.read_bytes() for path in paths}


def assert_same_run(actual, expected, iteration):
    pd.testing.assert_frame_equal(
        read_learning_metrics(actual), read_learning_metrics(expected), check_exact=True
    )
    first, second = (np.load(root / f"checkpoints/{iteration}.npz") for root in (actual, expected))
    for name in set(first) - {"progress"}:
        np.testing.assert_array_equal(first[name], second[name], name)
    assert read_files(actual, EPISODE_FILES) == read_files(expected, EPISODE_FILES) != {}
    policies = [load_policy(root) for root in (actual, expected)]
    rows = np.float32(policies[0].description["observation"]["highest_seen"])[None]
    np.testing.assert_array_equal(*(policy.serve(rows) for policy in policies))


def load_agent(root):
    """The agent of a run's last finished iteration."""
    gin.clear_config()
    parsing.configure([root / "config.gin"])
    directory = RunDirectory(root)
    agent = (
        RunSettings()
        .create_builder()
        .build_agent(Task(), StoredLogs.load(directory.logs_path).episodes)
    )
    resume.restore_agent(agent, directory)
    return agent
