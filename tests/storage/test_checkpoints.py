"""Reading checkpoints when files are corrupt."""

import numpy as np
import pandas as pd
import pytest
from launching import load_agent

from metrpo_tf.storage.run_directory import RunDirectory


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def truncate_file(path):
    path.write_bytes(b"")


@pytest.mark.parametrize("corrupt_file", [flip_bit, truncate_file])
def test_corrupt_checkpoint_falls_back_to_previous(run_copy, corrupt_file):
    corrupt_file(run_copy / "checkpoints/3.npz")
    assert RunDirectory(run_copy).checkpoints.read_newest().iteration == 2


def test_rewind_deletes_later_iterations_but_no_episodes(run_copy):
    directory = RunDirectory(run_copy)
    directory.rewind_to_iteration(2)
    assert directory.policies.select_version().name == "2"
    assert directory.checkpoints.read_newest().iteration == 2
    assert pd.read_csv(directory.metrics_path).iteration.tolist() == [1, 2]
    assert len(directory.episodes.list_indices()) == 75


def test_corrupt_episode_is_excluded_but_still_counted(run_copy, capsys):
    flip_bit(path := run_copy / "checkpoints/episodes/3.npz")
    agent = load_agent(run_copy)
    assert str(path) in capsys.readouterr().err
    row_count = agent.data.training.size + agent.data.validation.size
    assert (agent.iteration, agent.data.step_count, row_count) == (3, 750, 740)


def test_pickle_is_never_loaded(run_copy, tmp_path):
    marker_path = tmp_path / "unpickled"

    class CreateMarkerOnLoad:
        def __reduce__(self):
            return marker_path.touch, ()

    np.savez(run_copy / "checkpoints/3.npz", batches=np.array([CreateMarkerOnLoad()]))
    assert RunDirectory(run_copy).checkpoints.read_newest().iteration == 2
    assert not marker_path.exists()
