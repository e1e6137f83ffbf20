"""User-defined environments, reward and termination functions, networks and losses."""

import functools
import random

import gin
import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from builders import SEED, SMALL, generate_transitions
from systems import Cliff

from metrpo_tf.agents.builder import AgentBuilder
from metrpo_tf.collection.collector import Collector
from metrpo_tf.config import parsing
from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.function_validation import check_functions
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.descent import Descent
from metrpo_tf.dynamics.ensemble import Ensemble
from metrpo_tf.dynamics.gaussian import GaussianEnsemble
from metrpo_tf.errors import UserError
from metrpo_tf.policy import Policy
from metrpo_tf.tasks.task import Task

# A terminal Cliff transition in which x was just above 1 before it was rounded to float32.
ROUNDED_STEP = Transitions(*map(np.float32, ([[0.9, 0]], [[3]], [0.76], [[1, 1]], [1])))


def test_environment_is_configured_from_gin():
    bindings = ["Task.arguments = {'g': 1.0}", "FrameStackObservation.stack_size = 2"]
    parsing.configure([], [*bindings, "Task.wrappers = [@FrameStackObservation]"])
    task = Task(env="Pendulum-v1")
    assert (task.observation_size, task.horizon, task.get_instance(3).unwrapped.g) == (6, 200, 1.0)


def test_only_known_simulators_run_in_parallel():
    envs = "Pendulum-v1", "metrpo_tf:metrpo/Ant-v0", "Cliff-v0", gym.make("Pendulum-v1")
    assert [Task(env=env).copies for env in envs] == [10, 10, 1, 1]
    assert Task(env="Pendulum-v1", arguments={"render_mode": "rgb_array"}).copies == 1


def test_unregistered_environment_keeps_its_time_limit():
    assert Task(env=gym.wrappers.TimeLimit(Cliff(), 7)).horizon == 7


def test_reward_function_is_ignored_under_a_wrapper():
    assert Task(env=Cliff()).reward
    assert not Task(env=gym.wrappers.TransformReward(Cliff(), abs)).reward


@pytest.mark.parametrize(
    "wrapper", [gym.wrappers.NormalizeObservation, gym.wrappers.NormalizeReward]
)
def test_wrapper_with_running_statistics_is_rejected(wrapper):
    with pytest.raises(UserError, match=wrapper.__name__):
        Task(env="Pendulum-v1", wrappers=[wrapper, gym.wrappers.RecordEpisodeStatistics])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("functions", "pattern"),
    [
        ({"reward": lambda s, a, n: n[:, 0] - 0.3 * s[:, 0]}, "reward.*step 1 of episode 0"),
        ({"termination": lambda s, a, n: n[:, 0] > 1.1}, "termination.*False.*True"),
    ],
)
def test_incorrect_function_is_rejected_with_an_example(functions, pattern):
    gin.bind_parameter("Ensemble.hidden", ())
    agent = AgentBuilder().build_agent(Task(env="Cliff-v0", **functions))
    with pytest.raises(UserError, match=rf"(?s){pattern}.*observation.\["):
        agent.train_iteration(300)


@pytest.fixture(scope="module")
def cliff_episodes():
    """500 real steps, of which the first has an outlier reward."""
    gin.clear_config()
    task = Task(env="Cliff-v0", copies=10)
    collector = Collector(task, Policy(task, np.random.default_rng(0)), 0)
    episodes = collector.collect_episodes(Dataset(task), 500)
    episodes[0].reward[0] = 1e30
    return episodes


@pytest.mark.slow
def test_function_check_accepts_rounded_steps_with_outliers(cliff_episodes):
    check_functions(Task(env="Cliff-v0"), [*cliff_episodes, ROUNDED_STEP])


@pytest.mark.slow
def test_function_check_detects_a_single_mismatch(cliff_episodes):
    mismatched_step = ROUNDED_STEP._replace(reward=np.float32([0.9]))
    with pytest.raises(UserError, match=r"\b1 of .*501"):
        check_functions(Task(env="Cliff-v0"), [*cliff_episodes, mismatched_step])


def build_linear_network(inputs, outputs, **options):
    return keras.Sequential([keras.layers.Dense(outputs, **options)])


def build_dropout_network(inputs, outputs):
    return keras.Sequential([keras.layers.Dropout(0.1), keras.layers.Dense(outputs)])


def build_ensemble(cls=Ensemble, **settings):
    """Returns an initialised ensemble for Cliff, and a batch `[5, 4]` of random transitions."""
    for name, value in settings.items():
        gin.bind_parameter(f"Ensemble.{name}", value)
    task = Task(env="Cliff-v0")
    ensemble = cls(task)
    ensemble.initialize_weights(SEED)
    rows = generate_transitions(task, 20)
    ensemble.update_normalizers(rows)
    return ensemble, Transitions._make(tf.constant(x.reshape(5, 4, *x.shape[1:])) for x in rows)


def standardize(values):
    return (values - values.mean((0, 1))) / values.std((0, 1))


def test_kernel_constraint_applies_to_each_member():
    member = functools.partial(build_linear_network, kernel_constraint=keras.constraints.UnitNorm())
    ensemble, batch = build_ensemble(member=member)
    Descent(ensemble.trainable_weights, 0.1).run(lambda _: ensemble.compute_losses(batch), 1, SEED)
    np.testing.assert_allclose(np.linalg.norm(ensemble.trainable_weights[0], axis=1), 1, 1e-5)


def test_custom_members_have_distinct_weights():
    kernel = build_ensemble(member=build_linear_network)[0].trainable_weights[0].numpy()
    assert len(np.unique(kernel)) == kernel.size == 5 * 3 * 2


def test_custom_member_weights_are_reproducible():
    first, second = (build_ensemble(member=build_linear_network)[0] for _ in range(2))
    np.testing.assert_array_equal(first.trainable_weights[0], second.trainable_weights[0])


def test_custom_member_initialization_preserves_global_random_state():
    random_state = random.getstate()
    build_ensemble(member=build_linear_network)
    assert random.getstate() == random_state


def test_custom_loss_includes_regularization():
    member = functools.partial(build_linear_network, kernel_regularizer=keras.regularizers.L2(0.5))
    ensemble, batch = build_ensemble(member=member, loss=keras.losses.mean_absolute_error)
    kernel = ensemble.trainable_weights[0].numpy()
    inputs = standardize(np.concatenate([batch.observation, batch.action], -1))
    errors = inputs @ kernel - standardize(np.array(batch.next_observation - batch.observation))
    expected = abs(errors).mean(-1) + 0.5 * np.square(kernel).sum((1, 2))[:, None]
    np.testing.assert_allclose(ensemble.compute_losses(batch), expected, rtol=1e-4)


def test_custom_network_evaluates_a_subset_of_members():
    ensemble, _ = build_ensemble(member=build_linear_network)
    inputs = np.random.default_rng(0).normal(size=(2, 4, 3)).astype(np.float32)
    expected = inputs @ ensemble.trainable_weights[0].numpy()[:2]
    np.testing.assert_allclose(ensemble.network(inputs), expected, atol=1e-5)


def test_likelihood_trains_only_scales_under_custom_loss():
    ensemble, batch = build_ensemble(
        GaussianEnsemble, member=build_linear_network, loss=lambda y, p: 0 * p[:, 0]
    )
    with tf.GradientTape() as tape:
        losses = ensemble.compute_losses(batch)
    gradient = tape.gradient(losses, ensemble.trainable_weights[0])
    mean_gradient, scale_gradient = np.split(gradient, 2, -1)
    assert not mean_gradient.any()
    assert scale_gradient.all()


@pytest.mark.parametrize(
    ("setting", "value", "pattern"),
    [
        pytest.param("member", lambda: None, r"\b3\b.*\b2\b", id="wrong_signature"),
        pytest.param(
            "member",
            lambda inputs, outputs: build_linear_network(inputs, outputs + 1),
            r"\(6, 2\).*\(6, 3\)",
            id="wrong_output_size",
        ),
        pytest.param("member", build_dropout_network, "Dropout", id="stateful_layer"),
        pytest.param(
            "member",
            functools.partial(build_linear_network, kernel_initializer="ones"),
            "initial weights",
            id="constant_initializer",
        ),
        pytest.param("loss", lambda y, p: np.mean(np.abs(y - p), -1), "symbolic", id="numpy_loss"),
        pytest.param("loss", keras.losses.Huber(), r"shape \(\)", id="scalar_loss"),
    ],
)
def test_invalid_ensemble_component_is_rejected(setting, value, pattern):
    with pytest.raises(UserError, match=f"(?s)Ensemble.{setting}.*{pattern}"):
        build_ensemble(**{setting: value})


@pytest.fixture(scope="module")
def iterations_by_eager():
    """Maps `Agent.eager` to one iteration's (metrics, whether each loss input was eager)."""
    is_eager_tensor, results = [], {}

    def compute_loss(targets, predictions):
        is_eager_tensor.append(hasattr(predictions, "numpy"))
        return keras.losses.huber(targets, predictions)

    bindings = "EarlyStopping.max_passes = 2", "StoppingRule.max_updates = 1", "TRPO.cg_steps = 2"
    for eager in False, True:
        gin.clear_config()
        parsing.configure([], [*SMALL, *bindings, f"Agent.eager = {eager}"])
        gin.bind_parameter("Ensemble.loss", compute_loss)
        agent = AgentBuilder().build_agent(Task(env="Cliff-v0"))
        is_eager_tensor.clear()
        results[eager] = agent.train_iteration(100)[1], set(is_eager_tensor)
    return results


@pytest.mark.slow
@pytest.mark.parametrize("eager", [False, True])
def test_custom_loss_receives_eager_tensors_only_in_eager_mode(iterations_by_eager, eager):
    assert iterations_by_eager[eager][1] == {eager}


@pytest.mark.slow
def test_eager_mode_is_restored_after_iteration(iterations_by_eager):
    assert not tf.config.functions_run_eagerly()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["validation_loss", "sampled_return", "imagined_return"])
def test_eager_metrics_match_compiled_metrics(iterations_by_eager, name):
    eager_metrics, compiled_metrics = (iterations_by_eager[eager][0] for eager in (True, False))
    # XLA draws different random numbers from the same seeds.
    assert eager_metrics[name] == pytest.approx(compiled_metrics[name], rel=0.1)
