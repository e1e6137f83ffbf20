import shutil

import matplotlib.image
import numpy as np
import pandas as pd
import pytest
from launching import METRPO, load_agent, run_command

from metrpo_tf.analysis.diagnose import diagnose_run
from metrpo_tf.data.transitions import concatenate_steps
from metrpo_tf.errors import UserError
from metrpo_tf.storage.run_directory import RunDirectory


@pytest.fixture(scope="module")
def diagnosed_run(completed_run, tmp_path_factory):
    """A copy of `completed_run` after `metrpo diagnose`, and the command's `CompletedProcess`."""
    root_dir = shutil.copytree(completed_run[0], tmp_path_factory.mktemp("diagnosed") / "run")
    return root_dir, run_command(METRPO, "diagnose", f"--root_dir={root_dir}")


@pytest.fixture(scope="module")
def errors(diagnosed_run):
    """The one-step error of each column, as the command wrote it."""
    path = diagnosed_run[0] / "diagnostics/errors.csv"
    return pd.read_csv(path, float_precision="round_trip").error


def test_command_reports_size_of_validation_set(diagnosed_run):
    _, result = diagnosed_run
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.startswith("The models of iteration 3, on 250 held-out steps.")


@pytest.mark.parametrize("name", ["errors", "trajectories", "reward", "returns"])
def test_command_writes_plot(diagnosed_run, name):
    assert matplotlib.image.imread(diagnosed_run[0] / f"diagnostics/{name}.png").std() > 0.05


def test_errors_equal_rmse_on_validation_episodes(completed_run, errors):
    agent, episodes = load_agent(completed_run[0]), RunDirectory(completed_run[0]).episodes
    rows = concatenate_steps([episodes[index] for index in range(2, 75, 3)])
    inputs = rows.observation, agent.task.actions.to_unit(rows.action)
    outcomes = agent.ensemble.predict_outcome(*(np.tile(x, [5, 1, 1]) for x in inputs), None)
    predicted = outcomes.numpy().mean(0)[:, :2]
    expected = np.sqrt(np.mean(np.square(predicted - rows.next_observation), 0))
    np.testing.assert_allclose(errors, expected, rtol=1e-3)


def test_refit_with_same_settings_reproduces_error(completed_run, errors, tmp_path):
    assert (
        diagnose_run(completed_run[0], [], ["Ensemble.members = 5"], tmp_path).error[0] == errors[0]
    )


def test_refit_applies_changed_settings(completed_run, errors, tmp_path):
    bindings = ["EarlyStopping.max_passes = 1", "Agent.eager = True"]
    assert diagnose_run(completed_run[0], [], bindings, tmp_path).error[0] > 3 * errors[0]


def test_refit_requires_output_directory(completed_run):
    with pytest.raises(UserError, match="--out"):
        diagnose_run(completed_run[0], [], ["Ensemble.members = 2"])


def test_refit_rejects_changed_validation_split(completed_run, tmp_path):
    with pytest.raises(UserError, match="Dataset.hold_out_every.*3.*2"):
        diagnose_run(completed_run[0], [], ["Dataset.hold_out_every = 2"], tmp_path)
