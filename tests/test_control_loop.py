import contextlib
import io
import re
import shutil
import signal
import sys
from types import SimpleNamespace

import gin
import numpy as np
import pytest
import tensorflow as tf
from builders import UNCOMPILED, parse_bindings
from launching import EAGER, copy_stored_run, run_command
from plants import SMALL_PLANT, compute_control_action, step_plant

from metrpo_tf import ControlLoop, UserError, load_policy
from metrpo_tf.agents.model_errors import OrderedSteps
from metrpo_tf.collection.policy_actor import InvalidAction
from metrpo_tf.control_loop import InvalidCallOrder
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.tasks.spaces import InvalidObservation

pytestmark = pytest.mark.slow  # Each test builds an agent, or shares one.

CLONING_STEPS = "metrpo_tf.agents.behavior_cloning._CLONING_STEP_RANGE"
# Rollouts that continue earlier ones need a long initial unroll, which is slow in eager mode.
FAST_BINDINGS = [*UNCOMPILED, "SinglePath.carry_on = 0.0"]
CRASH_SCRIPT = """
import os, sys, metrpo_tf
loop = metrpo_tf.ControlLoop(sys.argv[1], sys.argv[2:])
for step in range(7):
    loop.act([1, step])
    loop.record([0.1 * step, 30], [1, step + 1], -step)
loop.act([1, 7])
os.kill(os.getpid(), 9)
"""
# The arguments of a call, the exception that it raises, and what the message must name.
INVALID_ACT_CALLS = [
    ([[0, np.nan]], InvalidObservation, "nan.*level"),
    ([[0, 1, 2]], UserError, r"observation=\[0, 1, 2\]"),
    ([{"target": 1}], UserError, "observation.*'level'"),
]
INVALID_RECORD_CALLS = [
    ([[0, 950], [1, 3], 0], UserError, r"heater=950.*\[0, 900\]"),
    ([[np.nan, 9], [1, 3], 0], UserError, "valve=nan"),
    ([[0, 9], [1, 1e60], 0], InvalidObservation, "inf.*level"),
    ([[0, 9], [1, -9999], 0], InvalidObservation, "-9999.*level"),
    ([[0, 9], [1, 3], np.nan], UserError, "reward=nan"),
    ([[0, 9], [1, 3]], UserError, "Columns.reward"),
]


@gin.register
def hold_heater_constant(observation, heater=100.0):
    return [0.5, heater]


@gin.register
def compute_tracking_reward(observation, action, next_observation, weight=1.0):
    return -weight * abs(next_observation[:, 1] - observation[:, 0])


def write_gin_file(path, *lines):
    path.write_text("\n".join(lines))
    return path


def open_logged_run(directory, settings=None):
    """Opens a copy of a run on 199 logged steps, with a history of 2 and a level within ±1."""
    return ControlLoop.load(copy_stored_run("format-1-logs", directory), EAGER | (settings or {}))


def get_agent(loop):
    return loop._runner.agent


def record_steps(loop, step_count, **options):
    """Controls the plant from level 0 with target 0.5, and returns the actions."""
    level, actions = 0.0, []
    for _ in range(step_count):
        actions.append(loop.act([0.5, level], **options))
        level = step_plant(level, actions[-1])
        loop.record(actions[-1], [0.5, level], -abs(level - 0.5))
    return np.array(actions)


@pytest.fixture(scope="module")
def preset(tmp_path_factory):
    lines = ["include 'fast/default.gin'", *SMALL_PLANT, "Task.history = 1", "Trials.after = 0"]
    path = tmp_path_factory.mktemp("preset") / "plant.gin"
    return write_gin_file(path, *lines, "Collector.max_noise = [0.5, 450]")


@pytest.fixture(scope="module")
def shared_loop(preset, tmp_path_factory):
    with ControlLoop(tmp_path_factory.mktemp("shared"), preset) as loop:
        yield loop


@pytest.fixture
def idle_loop(shared_loop):
    """An untrained loop with no episode in progress. Other tests may have recorded episodes."""
    shared_loop.end_episode()
    return shared_loop


@pytest.fixture(scope="module")
def closed_loop(preset, tmp_path_factory):
    """A closed loop that recorded one episode, with rejected calls between the accepted ones."""

    def assert_rejected(method, *arguments):
        with pytest.raises(UserError):
            method(*arguments)

    with ControlLoop(tmp_path_factory.mktemp("closed"), preset) as loop:
        assert_rejected(loop.record, [0, 0], [0, 0], 0)
        for arguments, _, _ in INVALID_ACT_CALLS:
            assert_rejected(loop.act, *arguments)
        loop.act({"level": 2, "target": 1, "other": 3})
        assert_rejected(loop.act, [1, 2])
        assert_rejected(loop.improve)
        for arguments, _, _ in INVALID_RECORD_CALLS:
            assert_rejected(loop.record, *arguments)
        loop.record({"heater": 9, "valve": 0.25}, [1, 3], -2)
        assert_rejected(loop.act, [1, 4])
        loop.act([1, 3])
        loop.record([1, 0], [1, 5], -4, terminated=True)
        loop.act([0, 0])
    return loop


def test_rejected_calls_do_not_change_stored_episode(closed_loop):
    expected = [[1, 2], [1, 3]], [[0.25, 9], [1, 0]], [-2, -4], [[1, 3], [1, 5]], [0, 1]
    episode = RunDirectory(closed_loop.root_dir).episodes[0]
    assert tuple(field.tolist() for field in episode) == expected


def test_close_discards_unrecorded_action(closed_loop):
    assert RunDirectory(closed_loop.root_dir).episodes.list_indices() == [0]


def test_closed_loop_rejects_act(closed_loop):
    with pytest.raises(InvalidCallOrder):
        closed_loop.act([0, 0])


def test_load_rejects_directory_without_run(tmp_path):
    with pytest.raises(UserError, match=f"root_dir={tmp_path}"):
        ControlLoop.load(tmp_path)


def test_load_rejects_locked_run(idle_loop):
    with pytest.raises(UserError, match=str(idle_loop.root_dir)):
        ControlLoop.load(idle_loop.root_dir)


def test_record_requires_pending_action(idle_loop):
    with pytest.raises(InvalidCallOrder):
        idle_loop.record([0, 0], [0, 0], 0)


def test_improve_requires_data(tmp_path, preset):
    with ControlLoop(tmp_path, preset, settings=EAGER) as loop, pytest.raises(InvalidCallOrder):
        loop.improve()


@pytest.mark.parametrize(
    ("method", "arguments"), [("act", [[1, 2]]), ("improve", []), ("rollback", [])]
)
def test_pending_action_blocks_other_calls(idle_loop, method, arguments):
    idle_loop.act([1, 2])
    with pytest.raises(InvalidCallOrder, match=rf"{method}\(\)"):
        getattr(idle_loop, method)(*arguments)


@pytest.mark.parametrize(("arguments", "error_type", "pattern"), INVALID_ACT_CALLS)
def test_act_rejects_invalid_observation(idle_loop, arguments, error_type, pattern):
    with pytest.raises(error_type, match=pattern):
        idle_loop.act(*arguments)


@pytest.mark.parametrize(("arguments", "error_type", "pattern"), INVALID_RECORD_CALLS)
def test_record_rejects_invalid_argument(idle_loop, arguments, error_type, pattern):
    idle_loop.act([1, 2])
    with pytest.raises(error_type, match=pattern):
        idle_loop.record(*arguments)


def test_act_rejects_observation_that_differs_from_recorded_one(idle_loop):
    idle_loop.record(idle_loop.act([1, 2]), [1, 3], 0)
    with pytest.raises(UserError, match=r"next_observation=\[1. 3.\]"):
        idle_loop.act([1, 4])


def test_act_rejects_change_of_explore_within_episode(idle_loop):
    idle_loop.record(idle_loop.act([1, 2]), [1, 3], 0)
    with pytest.raises(UserError, match="explore=False"):
        idle_loop.act([1, 3], explore=False)


@pytest.fixture(scope="module")
def recovered(preset, tmp_path_factory):
    """A run that was killed after 7 steps, reopened, extended to 68 steps, and improved twice."""
    directory = tmp_path_factory.mktemp("crash")
    root_dir, overlay = directory / "run", write_gin_file(directory / "eager.gin", *FAST_BINDINGS)
    result = run_command(sys.executable, "-c", CRASH_SCRIPT, root_dir, preset, overlay)
    assert result.returncode == -signal.SIGKILL, result.stderr
    with (root_dir / "checkpoints/episodes/0.jsonl").open("a") as file:
        file.write("[[1.0, 7")  # A write that the crash truncated.

    with ControlLoop.load(root_dir) as loop, pytest.MonkeyPatch.context() as patch:
        patch.setattr(CLONING_STEPS, (20, 20))
        record_steps(loop, 60)
        loop.end_episode()
        loop.act([0, 0])
        loop.record([0, 0], [0, -1], -1, terminated=True)
        policy = loop.improve(2)
        loop.save(directory / "copy")
        noisy_actions = record_steps(loop, 5)
        loop.end_episode()
        deterministic_actions = record_steps(loop, 5, explore=False)
    return SimpleNamespace(
        loop=loop,
        copy_path=directory / "copy",
        policy=policy,
        noisy_actions=noisy_actions,
        deterministic_actions=deterministic_actions,
    )


def test_crash_loses_no_recorded_step(recovered):
    episode = RunDirectory(recovered.loop.root_dir).episodes[0]
    np.testing.assert_array_equal(episode.action[:, 0], np.float32(0.1 * np.arange(7)))


def test_improve_trains_on_steps_from_before_crash(recovered):
    assert recovered.loop.metrics().real_steps.tolist() == [68, 68]


def test_improve_deploys_policy_without_trial_episode(recovered):
    with np.load(recovered.loop.root_dir / "checkpoints/2.npz") as arrays:
        assert not arrays["deployment/is_pending"]  # A control loop never runs a trial.


def test_explore_adds_noise(recovered):
    assert not np.allclose(recovered.noisy_actions, recovered.deterministic_actions)


@pytest.mark.parametrize("is_exported", [False, True])
def test_saved_policy_reproduces_deterministic_actions(recovered, tmp_path, is_exported):
    policy = load_policy(recovered.loop.export(tmp_path)) if is_exported else recovered.policy
    level = 0.0
    for expected in recovered.deterministic_actions:
        action, _ = policy.predict({"level": level, "target": 0.5})
        np.testing.assert_allclose(action, expected, rtol=1e-4)
        level = step_plant(level, expected)


def test_saved_copy_reproduces_exploration(recovered):
    with ControlLoop.load(recovered.copy_path) as loop:
        np.testing.assert_array_equal(record_steps(loop, 5), recovered.noisy_actions)


def test_zero_max_noise_disables_exploration(recovered, tmp_path):
    root_dir = shutil.copytree(recovered.loop.root_dir, tmp_path / "run")
    with ControlLoop.load(root_dir, {"Collector.max_noise": 0}) as loop:
        np.testing.assert_array_equal(record_steps(loop, 5), recovered.deterministic_actions)


def test_start_from_inherits_policy(recovered, tmp_path):
    with ControlLoop(tmp_path, settings={"Run.start_from": recovered.loop.root_dir}) as loop:
        actions = record_steps(loop, 5, explore=False)
    np.testing.assert_array_equal(actions, recovered.deterministic_actions)


@pytest.fixture(scope="module")
def controller_run(preset, tmp_path_factory):
    """The directory of a run whose controller is a Python object, and the run's first action."""
    settings = {
        "Collector.controller": lambda observation: compute_control_action(*observation),
        "Collector.max_noise": 0,
    }
    with ControlLoop(tmp_path_factory.mktemp("controller"), preset, settings=settings) as loop:
        return loop.root_dir, loop.act([1, 0.5])


def test_controller_acts_before_first_improve(controller_run):
    np.testing.assert_allclose(controller_run[1], compute_control_action(1, 0.5), rtol=1e-6)


def test_load_requires_python_controller_again(controller_run):
    with pytest.raises(UserError, match="Collector.controller"):
        ControlLoop.load(controller_run[0])


def test_bindings_of_user_functions_survive_reopening(tmp_path, preset, capsys):
    overlay = write_gin_file(
        tmp_path / "functions.gin",
        "Collector.controller = @hold_heater_constant",
        "hold_heater_constant.heater = 800",
        "Columns.reward = @compute_tracking_reward",
        "compute_tracking_reward.weight = 10",
    )
    ControlLoop(tmp_path / "run", [preset, overlay], settings=EAGER).close()
    with ControlLoop.load(tmp_path / "run") as loop:
        assert loop.act([1, 0], explore=False).tolist() == pytest.approx([0.5, 800])
        loop.record([0.5, 800], [1, 0.5])
    assert RunDirectory(tmp_path / "run").episodes[0].reward.tolist() == [-5]
    assert "hold_heater_constant" not in capsys.readouterr().err  # No unused-setting warning.


def test_act_requires_max_noise_without_logs_or_controller(tmp_path, preset):
    overlay = write_gin_file(tmp_path / "unlimited.gin", "Collector.max_noise = None")
    with ControlLoop(tmp_path / "run", [preset, overlay], settings=EAGER) as loop:
        for explore in True, False:
            with pytest.raises(UserError, match="Collector.max_noise"):
                loop.act([0, 0], explore)


def test_first_exploration_stays_near_applied_action(tmp_path, preset):
    with ControlLoop(tmp_path, preset, settings=EAGER | {"Collector.max_noise": [0.01, 5]}) as loop:
        action = loop.act([0, 0], applied=[0.9, 100])
    assert (abs(action - [0.9, 100]) <= [0.0101, 5.01]).all()


def test_first_policy_without_logs_stays_near_applied_action(tmp_path, preset, monkeypatch):
    monkeypatch.setattr(CLONING_STEPS, (100, 100))
    settings = parse_bindings(FAST_BINDINGS) | {"Collector.max_noise": [0.02, 20]}
    with ControlLoop(tmp_path, preset, settings=settings) as loop:
        record_steps(loop, 60, applied=[0.8, 200])
        action, _ = loop.improve(2).predict([0.5, 0.0], applied=[0.8, 200])
    np.testing.assert_array_less(abs(action - [0.8, 200]), [0.06, 60])


@pytest.fixture(scope="module")
def shared_logged_loop(tmp_path_factory):
    with open_logged_run(tmp_path_factory.mktemp("logged")) as loop:
        yield loop


@pytest.fixture
def logged_loop(shared_logged_loop):
    """A loop trained on logs with no episode in progress. Tests must not call `improve` on it."""
    shared_logged_loop.end_episode()
    return shared_logged_loop


@pytest.mark.parametrize("reading", [-9999, 9999, 40, 1e30])
def test_invalid_reading_enters_neither_history_nor_data(logged_loop, reading):
    store = RunDirectory(logged_loop.root_dir).episodes
    index = len(store.list_indices())
    with pytest.raises(InvalidObservation, match="level"):
        logged_loop.act([0.5, reading])
    first_action = logged_loop.act([0.5, 0.0], explore=False, applied=[0.5, 400])
    with pytest.raises(InvalidObservation, match="level"):
        logged_loop.record(first_action, [0.5, reading], -1)
    logged_loop.record(first_action, [0.5, 0.1], -0.4)
    second_action = logged_loop.act([0.5, 0.1], explore=False)
    logged_loop.end_episode()

    windows = np.float32([[0.5, 0.1, 0.5, 0.0, *first_action, 0.5, 0.0, 0.5, 400]])
    np.testing.assert_allclose(second_action, logged_loop.policy().serve(windows)[0], rtol=1e-5)
    np.testing.assert_allclose(store[index].next_observation, [[0.5, 0.1]])


def test_rejected_record_does_not_widen_valid_range(logged_loop):
    action = logged_loop.act([0.5, 0.0])
    with pytest.raises(UserError, match="reward=nan"):
        logged_loop.record(action, [0.5, 9.0], np.nan)
    with pytest.raises(InvalidObservation):
        logged_loop.record(action, [0.5, 60.0], -1)


def test_starting_episode_does_not_list_stored_episodes(logged_loop):
    store = RunDirectory(logged_loop.root_dir).episodes
    episode_count = len(store.list_indices())
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr("metrpo_tf.storage.atomic_io.list_numbered")
        for _ in range(3):
            record_steps(logged_loop, 1)
            logged_loop.end_episode()
    assert store.list_indices() == [*range(episode_count + 3)]


def test_rollback_requires_earlier_improve(logged_loop):
    with pytest.raises(UserError, match="rollback"):
        logged_loop.rollback()


def test_act_rejects_nan_policy_output(tmp_path):
    with open_logged_run(tmp_path) as loop:
        deployed = get_agent(loop).policy.deployed
        deployed.assign(tf.fill(deployed.shape, np.nan))
        with pytest.raises(InvalidAction):
            loop.act([0.5, 0.0], explore=False)


@pytest.fixture(scope="module")
def improved(tmp_path_factory):
    """The logged run after one `improve`, and its first action when `applied` is not given."""
    observation = [0.8, -0.3]
    with open_logged_run(tmp_path_factory.mktemp("improved")) as loop:
        policy = loop.improve(1)
        action = loop.act(observation, explore=False)
    regression = policy.description["initial_action"]
    return SimpleNamespace(
        root_dir=loop.root_dir,
        policy=policy,
        observation=observation,
        action=action,
        estimate=np.dot(observation, regression["weights"]) + regression["bias"],
    )


def test_initial_action_estimate_approximates_logged_controller(improved):
    expected = compute_control_action(*improved.observation)
    np.testing.assert_allclose(improved.estimate, expected, rtol=0.05)


def test_act_initializes_history_with_estimated_action(improved):
    windows = np.float32([improved.observation + [*improved.observation, *improved.estimate] * 2])
    np.testing.assert_allclose(improved.policy.serve(windows)[0], improved.action, rtol=1e-5)


def test_predict_estimates_same_initial_action_as_act(improved):
    action, _ = improved.policy.predict(improved.observation)
    np.testing.assert_allclose(action, improved.action, rtol=1e-5)


@pytest.fixture(scope="module")
def ranged_loop(improved, tmp_path_factory):
    """The improved run, reopened with `Columns.valid_ranges` set for the level."""
    root_dir = shutil.copytree(improved.root_dir, tmp_path_factory.mktemp("ranged") / "run")
    settings = EAGER | {"Columns.valid_ranges": {"level": (-0.5, 100)}}
    with ControlLoop.load(root_dir, settings) as loop:
        yield loop


def test_valid_ranges_override_default_range_in_act(ranged_loop):
    with pytest.raises(InvalidObservation, match="-0.5.*100"):
        ranged_loop.act([0.5, -0.6])
    assert np.isfinite(ranged_loop.act([0.5, 90])).all()


def test_valid_ranges_override_default_range_in_export(ranged_loop, tmp_path):
    policy = load_policy(ranged_loop.export(tmp_path))
    assert np.isfinite(policy.predict([0.5, 90])[0]).all()
    with pytest.raises(InvalidObservation, match="-0.5.*100"):
        policy.predict([0.5, -0.6])


@pytest.mark.parametrize("is_episode_finished", [True, False])
def test_training_data_includes_stored_initial_action(tmp_path, is_episode_finished):
    with open_logged_run(tmp_path) as loop:
        record_steps(loop, 2, applied=[0.9, 70])
        if is_episode_finished:
            loop.end_episode()
        loop.save(tmp_path / "copy")  # An unfinished episode is stored as after a crash.
    with ControlLoop.load(tmp_path / "copy", EAGER) as loop:
        loop.improve(1)
        buffers = get_agent(loop).data.training, get_agent(loop).data.validation
        states = [OrderedSteps.from_newest(buffer, 2).rows.observation[0] for buffer in buffers]
    expected = [0.5, 0] + [0.5, 0, 0.9, 70] * 2
    assert pytest.approx(expected) in [state[:10].tolist() for state in states]


@pytest.fixture(scope="module")
def rolled_back(tmp_path_factory):
    """A logged run after 40 real steps, three calls of `improve` and three of `rollback`."""
    directory, output = tmp_path_factory.mktemp("rollback"), io.StringIO()
    with open_logged_run(directory, {"Run.keep_policies": 2}) as loop:
        original_policy = loop.policy()
        record_steps(loop, 40)  # These steps change the normalizer.
        for _ in range(3):
            with contextlib.redirect_stdout(output):
                loop.improve(1)
            deployed = get_agent(loop).policy.deployed
            deployed.assign(deployed + 0.1)  # The policy differs even if no update was accepted.
        is_original_kept = original_policy.path.exists()
        for _ in range(3):
            loop.rollback()
    return SimpleNamespace(
        loop=loop,
        original_policy=original_policy,
        is_original_kept=is_original_kept,
        improve_output=output.getvalue(),
    )


def test_improve_logs_real_versus_imagined_reward_per_step(rolled_back):
    row = rolled_back.loop.metrics().set_index("iteration").loc[3]
    real, imagined = row.collected_return / 40, row.imagined_return / 3
    pattern = f"{re.escape(f'{real:.4g}')}.*{re.escape(f'{imagined:.4g}')}"
    assert re.search(pattern, rolled_back.improve_output)


def test_pruning_keeps_policy_that_last_controlled_plant(rolled_back):
    assert rolled_back.is_original_kept


def test_each_rollback_undoes_one_improve(rolled_back):
    assert rolled_back.loop.metrics().restored_iteration.tolist()[-3:] == [4, 3, 2]


def test_rollback_saves_original_policy(rolled_back):
    windows = np.float32([[0.5, level] + [0.5, level, 0.4, 500] * 2 for level in (-0.5, 0, 0.5)])
    expected = rolled_back.original_policy.serve(windows)
    np.testing.assert_allclose(rolled_back.loop.policy().serve(windows), expected, rtol=1e-4)


def test_reopened_loop_acts_with_restored_policy(rolled_back):
    expected = rolled_back.original_policy.serve(np.float32([[0.5, 0] + [0.5, 0, 0.4, 500] * 2]))
    with ControlLoop.load(rolled_back.loop.root_dir, EAGER) as loop:
        action = loop.act([0.5, 0], explore=False, applied=[0.4, 500])
    np.testing.assert_allclose(action, expected[0], rtol=1e-4)
