import numpy as np
import pytest
import tensorflow as tf
from builders import generate_transitions

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.dynamics.reward import LearnedReward
from metrpo_tf.tasks.task import Task


def predict_rewards(model, rows):
    inputs = rows.observation, rows.action, rows.next_observation
    return model.predict_reward(*map(tf.constant, inputs)).numpy()


@pytest.mark.slow
def test_reward_of_one_step_in_two_hundred_is_learned_in_its_own_units():
    task, rng = Task(env="EdgeCase-v0"), np.random.default_rng(0)
    data, model = Dataset(task), LearnedReward(task, rng)
    rows = generate_transitions(task, 4000)
    rows = rows._replace(reward=np.float32(1e-4 * (rows.next_observation[:, 0] > 2.576)))
    data.training.add(rows)
    model.update_normalizers(rows)
    model.fit(data, 0, rng)
    new_rows = generate_transitions(task, 20_000, seed=1)
    position, predicted = new_rows.next_observation[:, 0], predict_rewards(model, new_rows)
    assert predicted[position > 2.8].mean() == pytest.approx(1e-4, rel=0.2)
    assert abs(predicted[position < 2.3]).mean() < 1e-6


def test_hidden_and_masked_columns_are_not_inputs():
    task = Task(env="Pendulum-v1", hidden_columns=[0])
    model, rows = LearnedReward(task, np.random.default_rng(0)), generate_transitions(task, 50)
    model.update_normalizers(rows, masked_columns=[1])

    def predict_shifted(shift, next_shift):
        observations = rows.observation + shift, rows.next_observation + next_shift
        before, after = map(np.float32, observations)
        return predict_rewards(model, rows._replace(observation=before, next_observation=after))

    expected = predict_rewards(model, rows)
    np.testing.assert_allclose(predict_shifted([5, 0, 0], [5, 3, 0]), expected, atol=1e-5)
    assert not np.allclose(predict_shifted([0, 0, 0], [5, 0, 0]), expected, atol=1e-3)
    assert not np.allclose(predict_shifted([0, 0, 5], [0, 0, 5]), expected, atol=1e-3)


def test_predictions_stay_near_the_observed_range():
    task = Task(env="Pendulum-v1")
    model, rows = LearnedReward(task, np.random.default_rng(0)), generate_transitions(task, 50)
    model.update_normalizers(rows._replace(reward=np.linspace(10, 20, 50, dtype=np.float32)))
    predicted = predict_rewards(
        model, rows._replace(action=1e6 * rows.action, next_observation=1e6 * rows.next_observation)
    )
    assert (predicted.min(), predicted.max()) == pytest.approx((8, 22))
