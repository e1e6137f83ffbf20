import keras
import tensorflow as tf

from metrpo_tf.descent import Descent


def train_weight(*step_ranges):
    """Returns a weight, initially 1, after the given ranges of a four-step schedule."""
    weight = keras.Variable([1.0])
    descent = Descent([weight], 0.1)

    def compute_loss(seed):
        return (weight - tf.random.stateless_normal([1], seed)) ** 2

    for step_range in step_ranges:
        descent.run(compute_loss, 4, tf.constant([0, 1]), anneal=True, step_range=step_range)
    return weight.numpy()


def test_split_schedule_equals_whole_schedule():
    assert train_weight((0, 1), (1, 4)) == train_weight(None) != 1
