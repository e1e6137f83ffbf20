"""The learned termination model, for tasks that have no termination function."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.descent import Descent
from metrpo_tf.device import compiled
from metrpo_tf.networks.mlp import Network, build_mlp
from metrpo_tf.randomness import draw_graph_seed, split_seed
from metrpo_tf.settings import Count, Widths, configurable
from metrpo_tf.tasks.spec import TaskSpec

_UNIFORM_ROWS, _TERMINAL_ROWS = 448, 64  # Per minibatch. Terminal states are rare, so oversampled.


@configurable
class LearnedTermination:
    """Termination classifier of next states. It predicts none until a real episode terminates.

    Args:
        hidden: Hidden layer widths of the classifier.
        steps: Number of Adam steps per iteration.
    """

    def __init__(
        self,
        task: TaskSpec,
        rng: np.random.Generator,
        *,
        hidden: Widths = (64, 64),
        steps: Count = 300,
    ) -> None:
        self._steps, self._has_terminations = steps, tf.Variable(False, trainable=False)
        layers = build_mlp([task.observation_size, *hidden, 1], "relu", rng, 1.0)
        self._network = Network(task.observation_size, layers)
        self._descent = Descent(self._network.layers.trainable_weights, 3e-3)

    def predict_termination(self, next_state: tf.Tensor) -> tf.Tensor:
        """Returns whether `[B]` each of the next states `[B, O]` is terminal."""
        return (self._network(next_state)[:, 0] > 0) & self._has_terminations

    def fit(self, data: Dataset, rng: np.random.Generator) -> None:
        """Trains the classifier, if `data` has any terminal state."""
        if data.terminal_states.size:
            self._train_classifier(data, draw_graph_seed(rng))

    def update_normalizers(self, rows: Transitions, masked_columns: Sequence[int] = ()) -> None:
        if np.any(rows.terminated):
            self._has_terminations.assign(True)
        self._network.normalizer.update(rows.next_observation, masked_columns)

    def state(self) -> dict[str, object]:
        return {"network": self._network.state(), "adam": self._descent.state()}

    @compiled
    def _train_classifier(self, data: Dataset, seed: tf.Tensor) -> tf.Tensor:
        def compute_loss(seed: tf.Tensor) -> tf.Tensor:
            uniform_seed, terminal_seed = split_seed(seed, 2)
            rows = data.training.sample([_UNIFORM_ROWS], uniform_seed)
            terminal_states = data.terminal_states.sample([_TERMINAL_ROWS], terminal_seed)
            logits = self._network(tf.concat([rows.next_observation, terminal_states], 0))[:, 0]
            labels = tf.concat([rows.terminated, tf.ones([_TERMINAL_ROWS])], 0)
            return tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(labels, logits))

        return self._descent.run(compute_loss, self._steps, seed, anneal=True)
