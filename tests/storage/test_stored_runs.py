"""Run directories that releases wrote. Each has that release's outputs in `expected.json`."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from launching import EAGER, TESTS, copy_stored_run, load_agent

from metrpo_tf import ControlLoop, Learner, load_policy
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.training import resume

pytestmark = pytest.mark.slow

RUN_NAMES = sorted(path.name for path in (TESTS / "stored").iterdir() if path.is_dir())


@pytest.fixture(scope="module", params=RUN_NAMES)
def stored_run(request, tmp_path_factory):
    """A copy of a stored run, its restored agent and its expected outputs."""
    root = copy_stored_run(request.param, tmp_path_factory.mktemp("stored"))
    agent, expected = load_agent(root), json.loads((root / "expected.json").read_text())
    states = agent.task.select_state_columns(np.float32(expected["windows"]))
    return SimpleNamespace(root=root, agent=agent, states=states, expected=expected)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def test_stored_configuration_is_resumable(stored_run):
    task = load_agent(stored_run.root).task  # This also restores gin's operative config.
    resume.validate_resume_config(RunDirectory(stored_run.root), task, 10**6)


def test_stored_counters_are_restored(stored_run):
    agent, expected = stored_run.agent, stored_run.expected
    counters = agent.iteration, agent.data.step_count, agent.data.logged_step_count
    assert counters == (expected["iteration"], expected["real_steps"], expected["logged_steps"])


def test_stored_saved_model_gives_expected_actions(stored_run):
    policy, expected = load_policy(stored_run.root), stored_run.expected
    assert_close([policy.predict(x)[0] for x in expected["observations"]], expected["actions"])
    assert_close(policy.serve(np.float32(expected["windows"])), expected["actions"])


def test_stored_checkpoint_gives_expected_outputs(stored_run):
    agent, states, expected = stored_run.agent, stored_run.states, stored_run.expected
    unit_actions = agent.policy.compute_mean(states, agent.policy.deployed)
    assert_close(agent.task.actions.from_unit(unit_actions), expected["actions"])
    if "outcomes" in expected:  # A model-free run has no ensemble.
        inputs = states, agent.task.actions.to_unit(np.float32(expected["actions"]))
        member_inputs = map(agent.ensemble.tile_for_members, inputs)
        assert_close(agent.ensemble.predict_mean_outcome(*member_inputs), expected["outcomes"])


@pytest.mark.parametrize(
    ("name", "settings", "expected_real_steps"),
    [
        ("format-1-logs", {"Run.offline_iterations": 3}, [0, 0, 0]),
        ("format-2-logs", {"Run.offline_iterations": 3}, [0, 0, 0]),
        ("format-1-custom-network", {"Run.real_steps": 80}, [40, 80]),
        ("format-1-model-free", {"Run.real_steps": 120}, [40, 80, 120]),
    ],
)
def test_stored_run_continues_training(tmp_path, name, settings, expected_real_steps):
    learner = Learner(root_dir=copy_stored_run(name, tmp_path), settings=EAGER | settings)
    assert learner.train().description["iteration"] == len(expected_real_steps)
    assert learner.metrics().real_steps.tolist() == expected_real_steps


def test_stored_control_loop_trains_on_unfinished_episode(tmp_path):
    with ControlLoop.load(copy_stored_run("format-1-control-loop", tmp_path), EAGER) as loop:
        loop.improve(1)
        assert loop.metrics().real_steps.tolist() == [50, 50 + 9 + 7]
