import gc
import json
import math
import shutil
from types import SimpleNamespace

import gin
import gymnasium as gym
import numpy as np
import pandas as pd
import pytest
from builders import SMALL_FAST, UNCOMPILED, parse_bindings
from launching import assert_same_run
from systems import EdgeCaseEnv

from metrpo_tf import Learner, UserError
from metrpo_tf.analysis.learning_curves import read_curves
from metrpo_tf.config.python_bindings import convert_settings
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.training.command import train
from metrpo_tf.training.evaluation import evaluate

PRESETS = "fast/default.gin", "variants/model_free.gin"  # The cheapest iterations.
SETTINGS = {
    "Agent.eager": True,
    "Agent.optimizer": "@VPG",
    "Collector.steps": 100,
    "Critic.steps": 1,
    "Run.eval_every": 1,
}
NO_EVALUATION = {"Run.eval_episodes": 0}


class CountingEnv(EdgeCaseEnv):
    """Counts its steps, and raises `KeyboardInterrupt` at step `interrupt_step`."""

    def __init__(self, interrupt_step=None):
        super().__init__()
        self.step_count, self.interrupt_step, self.is_closed = 0, interrupt_step, False

    def step(self, action):
        self.step_count += 1
        if self.step_count == self.interrupt_step:
            raise KeyboardInterrupt
        return super().step(action)

    def close(self):
        self.is_closed = True


def create_learner(env, settings=NO_EVALUATION, root_dir=None):
    env = gym.wrappers.TimeLimit(env, 10)
    return Learner(env, PRESETS, settings=SETTINGS | settings, seed=1, root_dir=root_dir)


def compute_wrong_reward(observation, action, next_observation):
    return action[:, 0]


@gin.configurable
def read_gain(gain=1.0, limit=0.0):
    return gain


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Two learners with one seed, trained alternately to 500 steps under a locked gin config.

    A callback stops `stopped` after two iterations, and an interrupt stops `interrupted`.
    """
    gin.clear_config()
    gin.bind_parameter("VPG.learning_rate", 123.0)
    gin.finalize()
    envs, rows = (CountingEnv(), CountingEnv(interrupt_step=245)), []  # During an evaluation.
    stopped = create_learner(envs[0], {}, tmp_path_factory.mktemp("learner"))
    interrupted = create_learner(envs[1], {"Run.keep_policies": 2})

    def stop_after_two_iterations(row):
        rows.append(row)
        return np.equal(row["iteration"], 2)  # A NumPy boolean must also stop training.

    stopped.train(400, stop_after_two_iterations)
    first_agent = stopped.agent
    with pytest.raises(KeyboardInterrupt):
        interrupted.train(500)
    policy = stopped.train(500)
    interrupted.train()
    yield SimpleNamespace(
        stopped=stopped,
        interrupted=interrupted,
        envs=envs,
        step_count=envs[0].step_count,
        eval_step_count=stopped.metrics().eval_steps.iloc[-1],
        callback_rows=rows,
        first_agent=first_agent,
        policy=policy,
        global_gin_state=(gin.query_parameter("VPG.learning_rate"), gin.config_is_locked()),
    )
    shutil.rmtree(interrupted.root_dir)  # The interrupt has cancelled its deletion.


@pytest.mark.slow
def test_callback_stops_training(trained):
    assert [row["real_steps"] for row in trained.callback_rows] == [100, 200]


@pytest.mark.slow
def test_second_train_call_reuses_agent(trained):
    assert trained.stopped.agent is trained.first_agent


@pytest.mark.slow
def test_interrupted_run_equals_uninterrupted_run(trained):
    assert_same_run(trained.stopped.root_dir, trained.interrupted.root_dir, 5)


@pytest.mark.slow
def test_metrics_count_every_environment_step(trained):
    assert trained.step_count == 500 + trained.eval_step_count


@pytest.mark.slow
def test_environment_object_stays_open(trained):
    assert [env.is_closed for env in trained.envs] == [False, False]


@pytest.mark.slow
def test_train_returns_policy_with_valid_actions(trained):
    action, _ = trained.policy.predict(EdgeCaseEnv().reset(seed=0)[0])
    assert EdgeCaseEnv.action_space.contains(action)


@pytest.mark.slow
def test_learners_have_separate_settings(trained):
    assert len([*trained.stopped.root_dir.glob("policy/*")]) == 5
    assert len([*trained.interrupted.root_dir.glob("policy/*")]) <= 3


@pytest.mark.slow
def test_learners_preserve_global_gin_config(trained):
    assert trained.global_gin_state == (123.0, True)


@pytest.mark.slow
def test_learning_curve_is_named_after_environment_class(trained):
    assert read_curves([trained.stopped.root_dir])[0].task == "CountingEnv"


@pytest.mark.slow
def test_resume_rejects_added_reward_function(trained):
    settings = {"Task.reward": compute_wrong_reward}
    with pytest.raises(UserError, match="Task.reward.*None.*compute_wrong_reward"):
        create_learner(CountingEnv(), settings, trained.stopped.root_dir).train(600)


@pytest.mark.slow
@pytest.mark.parametrize("command", [train, evaluate])
def test_commands_reject_run_with_python_objects(trained, command):
    with pytest.raises(UserError, match="Task.env.*<CountingEnv>"):
        command(trained.stopped.root_dir)


@pytest.mark.slow
def test_evaluate_returns_distinct_episode_returns(trained):
    assert len(set(trained.stopped.evaluate(3))) == 3


@pytest.mark.slow
def test_smaller_budget_returns_last_policy(trained):
    assert trained.stopped.train(100).description["real_steps"] == 500


@pytest.mark.slow
def test_resume_without_preset_uses_stored_settings(trained):
    env = gym.wrappers.TimeLimit(CountingEnv(), 10)
    assert Learner(env, root_dir=trained.stopped.root_dir).train().path == trained.policy.path


@pytest.mark.slow
def test_run_that_rejected_reward_function_resumes_without_it():
    env = gym.wrappers.TimeLimit(CountingEnv(), 10)
    settings = parse_bindings([*SMALL_FAST, *UNCOMPILED, "SinglePath.carry_on = 0.0"])
    settings |= {"Collector.first_steps": 50}
    with pytest.raises(UserError, match="reward") as caught:
        Learner(env, settings=settings | {"Task.reward": compute_wrong_reward}).train()
    root_dir = caught.value.__notes__[0].split("'")[-2]
    del caught
    gc.collect()  # Deletes the learner, whose temporary directory must remain.

    env.unwrapped.interrupt_step = 51  # The next real step, which follows a whole iteration.
    with pytest.raises(KeyboardInterrupt):
        Learner(env, settings=settings | {"Task.reward": None}, root_dir=root_dir).train()
    assert len(pd.read_csv(f"{root_dir}/metrics.csv")) == 1
    shutil.rmtree(root_dir)


@pytest.mark.parametrize("value", [0.1, print])
def test_constructor_rejects_unknown_setting(value):
    with pytest.raises(UserError, match="TRPO.max_kl"):
        Learner("Pendulum-v1", settings={"TRPO.maxkl": value})


@pytest.mark.slow
def test_temporary_run_is_deleted_with_learner():
    learner = create_learner(CountingEnv())
    learner.train(20)
    root_dir = learner.root_dir
    del learner
    gc.collect()
    assert not root_dir.exists()


@pytest.mark.slow
def test_interrupt_keeps_temporary_run(capsys):
    learner = create_learner(CountingEnv(interrupt_step=18))
    with pytest.raises(KeyboardInterrupt):
        learner.train(100)
    root_dir = learner.root_dir
    del learner
    gc.collect()
    assert str(root_dir) in capsys.readouterr().err
    episodes = RunDirectory(root_dir).episodes
    assert [len(episodes[index].reward) for index in episodes.list_indices()] == [10, 7]
    shutil.rmtree(root_dir)


@pytest.mark.slow
def test_environment_created_from_id_is_closed_after_each_train_call():
    def create_env():
        envs.append(CountingEnv())
        return envs[-1]

    envs = []
    gym.register("ClosedCounting-v0", create_env, max_episode_steps=10)
    learner = Learner("ClosedCounting-v0", PRESETS, settings=SETTINGS | NO_EVALUATION)
    learner.train(20)
    learner.train(40)
    assert [(env.step_count, env.is_closed) for env in envs] == [(20, True), (20, True)]


def test_metrics_are_empty_before_first_iteration():
    assert Learner("Pendulum-v1").metrics().eval_return.tolist() == []


@pytest.fixture(scope="module")
def gain_run(tmp_path_factory):
    """A run whose environment reads a binding of the program, which a callback doubles."""

    class GainEnv(CountingEnv):
        def step(self, action):
            gains.add(read_gain())
            return super().step(action)

    def double_gain(row):
        gin.bind_parameter("read_gain.gain", 2 * read_gain())

    gin.clear_config()
    gin.parse_config("GAIN = 3.0\nread_gain.gain = %GAIN")
    gains, learner = set(), create_learner(GainEnv(), root_dir=tmp_path_factory.mktemp("gain"))
    learner.train(200, double_gain)
    learner.train(220)
    return SimpleNamespace(root_dir=learner.root_dir, step_gains=gains, final_gain=read_gain())


@pytest.mark.slow
def test_program_bindings_apply_in_environment_steps(gain_run):
    assert gain_run.step_gains == {3.0, 6.0, 12.0}


@pytest.mark.slow
def test_callback_changes_program_bindings(gain_run):
    assert gain_run.final_gain == 12.0


@pytest.mark.slow
def test_program_bindings_are_not_stored(gain_run):
    assert "read_gain" not in (gain_run.root_dir / "config.gin").read_text()


@pytest.mark.slow
def test_infinite_settings_are_stored(tmp_path):
    settings = {"ClipReward.min_reward": -math.inf, "ClipReward.max_reward": np.float64("inf")}
    settings |= SETTINGS | NO_EVALUATION
    (tmp_path / "wrappers.gin").write_text("Task.wrappers = [@ClipReward]")
    gin_files = [*PRESETS, tmp_path / "wrappers.gin"]
    Learner("EdgeCase-v0", gin_files, settings=settings, root_dir=tmp_path / "run").train(20)
    gin.parse_config((tmp_path / "run/config.gin").read_text())
    assert gin.get_bindings("ClipReward") == {"min_reward": -math.inf, "max_reward": math.inf}


@pytest.mark.slow
def test_format_1_run_that_stored_infinity_as_object_resumes(tmp_path):
    def train_policy(real_steps):
        settings = SETTINGS | NO_EVALUATION | {"Task.arguments": {"g": math.inf}}
        learner = Learner("InfiniteArgument-v0", PRESETS, settings=settings, root_dir=tmp_path)
        return learner.train(real_steps)

    gym.register("InfiniteArgument-v0", lambda g: CountingEnv(), max_episode_steps=10)
    train_policy(20)
    manifest = json.loads((path := tmp_path / "checkpoints/run.json").read_text())
    manifest["settings"]["Task.arguments"] = "<g=inf>"
    path.write_text(json.dumps(manifest | {"format": 1}))
    assert train_policy(40).description["real_steps"] == 40


def test_environment_object_is_identified_by_arguments_with_wrappers():
    env = gym.wrappers.ClipReward(gym.make("Pendulum-v1", g=2.0, render_mode="rgb_array"), -1, 0)
    _, objects = convert_settings({"Task.env": env})
    assert repr(objects["Task.env"]) == "<Pendulum-v1 g=2.0 ClipReward>"


def test_numpy_scalars_become_gin_literals():
    bindings, _ = convert_settings({"Task.arguments": {"g": [np.float32(2)]}})
    assert bindings == ["Task.arguments = {'g': [2.0]}"]


@pytest.mark.parametrize(
    ("name", "value", "expected"),
    [
        ("Columns.time", "@timestamp", "'@timestamp'"),
        ("Columns.time", "@Vine", "'@Vine'"),
        ("Columns.reward", "@profit", "'@profit'"),
        ("Columns.reward", "@hopper_fell", "@hopper_fell"),
        ("Agent.estimator", "@Vine", "@Vine"),
        ("Agent.estimator", "@Vine\nimport os", "'@Vine\\nimport os'"),
    ],
)
def test_string_becomes_gin_reference_only_if_setting_accepts_it(name, value, expected):
    assert convert_settings({name: value}) == ([f"{name} = {expected}"], {})
