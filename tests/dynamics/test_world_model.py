"""`WorldModel` on a bare `TaskSpec`, with no policy, dataset or environment."""

from types import SimpleNamespace

import numpy as np
import tensorflow as tf
from builders import SEED
from gymnasium.spaces import Box

from metrpo_tf.data.transitions import RingBuffer
from metrpo_tf.dynamics.ensemble import Ensemble
from metrpo_tf.dynamics.sampling import Seeds, one_model
from metrpo_tf.dynamics.world_model import WorldModel
from metrpo_tf.tasks.spec import TaskSpec

STATES = [[1.0, 2.0], [3.0, 4.0]]
ACTIONS = [[-1.0], [0.5]]  # These are 10 and 25 in the task's units.


def build_world_model(targets, termination_model=None, external_buffer=None, **spec_fields):
    """A model of the columns x and y whose ensemble always predicts `targets` `[D]`."""
    spaces = Box(-np.inf, np.inf, (2,)), Box(10, 30, (1,))
    spec = TaskSpec(*spaces, ["x", "y"], ["u"], np.arange(2), horizon=10, **spec_fields)
    ensemble = Ensemble(spec, members=1, hidden=())
    ensemble.network.biases[-1].assign([[targets]])
    return WorldModel(spec, ensemble, termination_model, external_buffer)


def predict_step(model, states=STATES):
    seeds = Seeds(SEED, SEED, SEED)
    return model.predict_step(tf.constant(states), tf.constant(ACTIONS), seeds, one_model)


def test_next_state_is_state_plus_predicted_change():
    step = predict_step(build_world_model([0.5, -1.0, 7.0]))
    np.testing.assert_array_equal(step.next_state, [[1.5, 1], [3.5, 3]])


def test_reward_is_last_outcome_column_without_reward_function():
    np.testing.assert_array_equal(predict_step(build_world_model([0.5, -1.0, 7.0])).reward, [7, 7])


def test_reward_function_receives_transition_in_task_units():
    def compute_reward(observation, action, next_observation):
        return 1000 * observation[:, 0] + 100 * next_observation[:, 1] + action[:, 0]

    step = predict_step(build_world_model([0.5, -1.0], reward=compute_reward))
    np.testing.assert_allclose(step.reward, [1110, 3325])


def test_nothing_terminates_without_termination_source():
    assert predict_step(build_world_model([0.0] * 3)).terminated.numpy().tolist() == [False, False]


def test_termination_model_receives_next_state():
    classifier = SimpleNamespace(predict_termination=lambda state: state[:, 0] > 3.2)
    step = predict_step(build_world_model([0.5, 0.0, 0.0], classifier))
    assert step.terminated.numpy().tolist() == [False, True]


def test_termination_function_overrides_termination_model():
    classifier = SimpleNamespace(predict_termination=lambda state: state[:, 0] > 0)
    model = build_world_model([0.0] * 3, classifier, termination=lambda _, u, __: u[:, 0] < 20)
    assert predict_step(model).terminated.numpy().tolist() == [True, False]


def test_external_column_is_read_from_buffer_by_step_index():
    buffer = RingBuffer(width=2, limit=8)
    buffer.add(np.float32([[50, 1], [60, 2], [70, 2]]))  # The next y, and the next step index.
    model = build_world_model([0.5, 0.0], external_buffer=buffer, external_names=["y"])
    step = predict_step(model, [[1.0, 2.0, 1.0], [3.0, 4.0, 0.0]])
    np.testing.assert_array_equal(step.next_state, [[1.5, 60, 2], [3.5, 50, 1]])
