import numpy as np
import pandas as pd
import pytest
from launching import TESTS

from metrpo_tf import UserError, load_policy
from metrpo_tf.storage.atomic_io import ReadFailure
from metrpo_tf.tasks.spaces import InvalidObservation


@pytest.fixture
def policy():
    """A policy with a history of 2, observations (target, level) and actions (valve, heater)."""
    return load_policy(TESTS / "stored/format-1-logs")


def test_load_policy_rejects_directory_without_policy(tmp_path):
    with pytest.raises(UserError, match=f"path={tmp_path}"):
        load_policy(tmp_path)


def test_load_policy_reports_dangling_version_link(tmp_path):
    (tmp_path / "1").symlink_to("pruned")
    with pytest.raises(ReadFailure):
        load_policy(tmp_path)


def test_predict_names_missing_column(policy):
    with pytest.raises(InvalidObservation, match=r"\['level'\]"):
        policy.predict({"target": 0.0})


def test_predict_reads_series_by_column_name(policy):
    action, _ = policy.predict(pd.Series({"level": 0.1, "target": 0.5}))
    np.testing.assert_array_equal(action, policy.predict([0.5, 0.1], episode_start=True)[0])


@pytest.mark.parametrize("applied", [[0.9, 70], {"heater": 70, "valve": 0.9}])
def test_predict_initializes_history_with_applied_action(policy, applied):
    expected = policy.serve(np.float32([[0.5, 0.1] + [0.5, 0.1, 0.9, 70] * 2]))[0]
    policy.predict([0.0, 0.0])
    policy.reset()
    np.testing.assert_array_equal(policy.predict([0.5, 0.1], applied=applied)[0], expected)


def test_predict_rejects_applied_action_out_of_bounds(policy):
    with pytest.raises(InvalidObservation, match="applied="):
        policy.predict([0.5, 0.1], applied=[0.5, 2000])
