"""The learned reward model, for tasks that have no reward function."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.descent import Descent
from metrpo_tf.device import compiled
from metrpo_tf.dynamics.output_bounds import OutputBounds
from metrpo_tf.networks.mlp import Network, build_mlp
from metrpo_tf.networks.normalizer import Normalizer
from metrpo_tf.randomness import draw_graph_seed
from metrpo_tf.settings import Count, Widths, configurable
from metrpo_tf.tasks.spec import TaskSpec

_BATCH_SIZE, _RECENT_ROW_COUNT = 384, 10_000


@configurable
class LearnedReward:
    """Reward model: a network from a whole transition to its reward, fitted by squared error.

    It replaces the ensemble's reward output. A robust loss, as in `GaussianEnsemble`, discards rare
    rewards as outliers, and a sparse reward is a simpler function of the next state.

    Args:
        hidden: Hidden layer widths of the network.
        steps: Number of Adam steps per iteration. The first iteration takes four times as many.
    """

    def __init__(
        self,
        task: TaskSpec,
        rng: np.random.Generator,
        *,
        hidden: Widths = (64, 64),
        steps: Count = 600,
    ) -> None:
        self._layout, self._visible_columns, self._steps = task.layout, task.visible_columns, steps
        input_size = len(task.visible_columns) + len(task.columns) + task.action_size
        self._network = Network(input_size, build_mlp([input_size, *hidden, 1], "silu", rng, 0.1))
        self._descent = Descent(self._network.layers.trainable_weights, 0.01, weight_decay=0.05)
        self._target_normalizer, self._output_bounds = Normalizer(1), OutputBounds(1)

    def predict_reward(
        self, state: tf.Tensor, action: tf.Tensor, next_state: tf.Tensor
    ) -> tf.Tensor:
        """Returns rewards `[B]` for states `[B, O]`, actions `[B, A]` and next states `[B, O]`."""
        outputs = self._network(self._build_inputs(state, action, next_state))
        reward = self._target_normalizer.denormalize(outputs)
        return self._output_bounds.clip_to_bounds(reward)[:, 0]

    def fit(self, data: Dataset, iteration: int, rng: np.random.Generator) -> None:
        """Continues training on the training set of `data`."""
        steps = self._steps if iteration else 4 * self._steps
        self._train_network(data, tf.constant(steps), draw_graph_seed(rng))

    def update_normalizers(self, rows: Transitions, masked_columns: Sequence[int] = ()) -> None:
        source_columns = [*self._visible_columns, *range(self._layout.window.frame_size)]
        masked_inputs = np.flatnonzero(np.isin(source_columns, masked_columns)).tolist()
        inputs = self._build_inputs(rows.observation, rows.action, rows.next_observation)
        self._network.normalizer.update(inputs, masked_inputs)
        rewards = np.asarray(rows.reward)[:, None]
        self._target_normalizer.update(rewards)
        self._output_bounds.update(rewards, rewards)

    def state(self) -> dict[str, object]:
        return {
            "network": self._network.state(),
            "adam": self._descent.state(),
            "targets": self._target_normalizer.state(),
            "ranges": self._output_bounds.state(),
        }

    def _build_inputs(
        self, state: tf.Tensor, action: tf.Tensor, next_state: tf.Tensor
    ) -> tf.Tensor:
        """Joins the next state, the change of the observation, and the action."""
        visible = tf.gather(next_state, tf.constant(self._visible_columns, tf.int32), axis=-1)
        return tf.concat(
            [visible, self._layout.select_newest_frame(next_state - state), action], -1
        )

    @compiled
    def _train_network(self, data: Dataset, steps: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        def compute_loss(seed: tf.Tensor) -> tf.Tensor:
            rows = data.training.sample([_BATCH_SIZE], seed, _RECENT_ROW_COUNT)
            inputs = self._build_inputs(rows.observation, rows.action, rows.next_observation)
            target = self._target_normalizer.normalize(rows.reward[:, None])
            return tf.reduce_mean(tf.square(self._network(inputs) - target))

        return self._descent.run(compute_loss, steps, seed, anneal=True)
