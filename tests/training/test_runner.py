"""Complete runs, and the files that they write."""

import collections
import re

import numpy as np
import pandas as pd
import pytest
from builders import UNCOMPILED
from launching import BINDINGS, ENV, assert_same_run
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from metrpo_tf.training.command import train
from metrpo_tf.training.evaluation import evaluate

pytestmark = pytest.mark.slow

FAST_BINDINGS = [
    *UNCOMPILED,
    "Collector.first_steps = 100",
    "Collector.steps = 50",
    "SinglePath.steps = 500",
    "Ensemble.hidden = (16,)",
    "AveragingRule.updates = 2",
    "Run.eval_every = 1",
    "Run.keep_policies = 2",
    "Task.columns = [0, 1, 3]",
    "Task.horizon = 30",
    "KL = 0.02",
    "TRPO.max_kl = %KL",
]


def train_fast_preset(root, real_steps):
    train(root, ["fast/default.gin"], FAST_BINDINGS, "InvertedPendulum-v5", real_steps=real_steps)
    return root


@pytest.fixture(scope="module")
def fast_run(tmp_path_factory):
    """The directory of an uninterrupted run of the fast preset, with three iterations."""
    return train_fast_preset(tmp_path_factory.mktemp("fast"), 200)


@pytest.fixture
def metrics(completed_run):
    return pd.read_csv(completed_run[0] / "metrics.csv")


def test_each_function_is_compiled_once(completed_run):
    paths = completed_run[0].parent.glob("programs/*inference_*before_optimizations.txt")
    counts = collections.Counter(re.search(r"inference_(\w+?)_\d+", x.name)[1] for x in paths)
    # The training set and the validation set may each have a program for their losses.
    assert counts.pop("compute_losses") <= 2
    assert {"train", "update", "compute_member_scores"} <= set(counts)
    assert set(counts.values()) == {1}, counts


def test_step_counts_are_exact(metrics):
    assert metrics.real_steps.tolist() == [300, 600, 750]
    assert metrics.eval_steps.tolist() == [20, 40, 60]


def test_wall_time_covers_all_phases(metrics):
    phase_seconds = metrics.filter(like="_seconds").drop(columns="wall_seconds")
    assert metrics.wall_seconds.iloc[-1] > phase_seconds.sum().sum()


def test_tensorboard_matches_metrics(completed_run, metrics):
    events = EventAccumulator(str(completed_run[0] / "tensorboard")).Reload()
    returns = events.Scalars("iteration/eval_return")
    assert [event.step for event in returns] == [300, 600, 750]
    np.testing.assert_allclose([event.value for event in returns], metrics.eval_return, rtol=1e-5)
    assert len(events.Scalars("improve/kl")) == metrics.updates.sum()


def test_config_file_preserves_macros(completed_run):
    assert "max_kl = %KL" in (completed_run[0] / "config.gin").read_text()


def test_config_file_reproduces_run(fast_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    train(tmp_path, [fast_run / "config.gin"])
    assert_same_run(tmp_path, fast_run, 3)


def test_extended_run_equals_uninterrupted_run(fast_run, tmp_path):
    train_fast_preset(tmp_path, 150)
    train_fast_preset(tmp_path, 200)
    assert_same_run(tmp_path, fast_run, 3)


def test_run_on_column_subset_can_be_evaluated(fast_run):
    assert len(evaluate(fast_run, 2)) == 2


def test_checkpoint_size_is_constant(fast_run):
    first_size, second_size = (path.stat().st_size for path in fast_run.glob("checkpoints/*.npz"))
    assert abs(first_size - second_size) < 200


def test_target_return_ends_run(tmp_path):
    bindings = [*BINDINGS, *UNCOMPILED, "Run.target_return = -1000"]
    for _ in range(2):  # The resume must not train further either.
        assert train(tmp_path, [], bindings, ENV) == tmp_path / "policy/1"
