"""Log sources passed to `Learner`."""

import numpy as np
import pytest
from plants import generate_log

from metrpo_tf import Learner

pytestmark = pytest.mark.slow

SETTINGS = {
    "Columns.observations": ["target", "level"],
    "Columns.actions": {"valve": (0, 1), "heater": (0, 900)},
    "Columns.reward": "reward",
    "Columns.time": "time",
}


def count_logged_steps(learner):
    """Opens the run, which reads and stores the logs, but does not train."""
    with learner.use_configuration(), (runner := learner.create_runner()).open_run():
        return runner.agent.data.logged_step_count


def test_run_from_a_data_frame_reopens_without_it(tmp_path):
    learner = Learner(settings=SETTINGS, logs=generate_log(), root_dir=tmp_path)
    assert count_logged_steps(learner) == 399
    assert count_logged_steps(Learner(root_dir=tmp_path)) == 399


def test_several_files_are_one_log(tmp_path):
    paths = [tmp_path / "a.csv", tmp_path / "b.parquet"]
    generate_log()[200:].to_csv(paths[0])
    generate_log()[:200].to_parquet(paths[1])
    assert count_logged_steps(Learner(settings=SETTINGS, logs=paths)) == 399


@pytest.mark.parametrize("env", [None, "Pendulum-v1"])
def test_dataset_needs_no_observation_names(tmp_path, env):
    values = np.random.default_rng(0).uniform(-1, 1, [200, 5])
    arrays = {"observations": values[:, :3], "actions": values[:, 3], "rewards": values[:, 4]}
    np.savez(tmp_path / "data.npz", **arrays)
    settings = {} if env else {"Columns.actions": {"torque": (-2, 2)}}
    assert count_logged_steps(Learner(env, settings=settings, logs=tmp_path / "data.npz")) == 199
