"""The ensemble of deterministic dynamics models."""

from collections.abc import Callable, Sequence
from typing import Annotated

import keras
import numpy as np
import tensorflow as tf
from annotated_types import Interval

from metrpo_tf.data.transitions import Transitions
from metrpo_tf.device import compiled
from metrpo_tf.networks.mlp import count_weights
from metrpo_tf.networks.normalizer import Normalizer
from metrpo_tf.networks.stacked_keras import StackedKerasModel
from metrpo_tf.networks.stacked_mlp import StackedMLP
from metrpo_tf.settings import InvalidSetting, NonNegative, Widths, check_size, configurable
from metrpo_tf.tasks.spec import TaskSpec

_MAX_Z_SCORE = 1e4  # Among N real steps, no z-score exceeds the square root of N.


@configurable
class Ensemble(keras.Model):
    """Deterministic dynamics ensemble: K networks from normalised (s, a) to normalised s' - s.

    An outcome has D columns: the predicted columns of the next state, then the reward if the task
    has no reward function. A target is an outcome with s' - s in place of s'.

    Args:
        members: Ensemble size K: the number of dynamics models.
        hidden: Hidden layer widths of each member.
        std_floor: Minimum standard deviation by which the input and target normalisers divide.
        normalize_loss: Loss normalisation. If True, prediction errors are z-scores; if False, they
            are in each column's own units.
        bfloat16: Mixed precision. If True, the inputs of matrix products are cast to bfloat16.
        member: Custom network factory, which replaces `hidden` and `bfloat16`. It takes the input
            size and the output size, and returns a Keras model for one member.
        loss: Custom loss function. It takes normalised targets and predictions `[B, D]`, and
            returns losses `[B]`.
    """

    activation = staticmethod(tf.nn.relu)
    outputs_per_column = 1
    use_skip_connection = False

    def __init__(
        self,
        task: TaskSpec,
        *,
        members: Annotated[int, Interval(ge=1, le=1000)] = 5,
        hidden: Widths = (1024, 1024),
        std_floor: NonNegative = 0.0,
        normalize_loss: bool = True,
        bfloat16: bool = False,
        member: Callable[[int, int], object] | None = None,
        loss: Callable[..., tf.Tensor] | None = None,
    ) -> None:
        super().__init__()
        self.members = members
        self._layout, self._input_columns = task.layout, tuple(task.visible_columns)
        self._learns_reward = task.reward is None
        self._normalize_loss, self._custom_loss = normalize_loss, loss
        self.input_size = input_size = len(self._input_columns) + task.action_size
        outcome_size = len(task.layout.predicted) + self._learns_reward
        self.input_normalizer = Normalizer(input_size, std_floor)
        self.target_normalizer = Normalizer(outcome_size, std_floor)
        widths = [input_size, *hidden, outcome_size * self.outputs_per_column]
        check_size("Ensemble.members and Ensemble.hidden", members, count_weights(widths))
        self.max_layer_width = max(widths)
        self.network = (
            StackedKerasModel(members, member, input_size, widths[-1])
            if member
            else StackedMLP(members, widths, self.activation, bfloat16, self.use_skip_connection)
        )
        if loss:
            _check_custom_loss(loss, outcome_size)
        self._reference_disagreement = tf.Variable(0.0, trainable=False)
        self.built = True

    def call(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Predicts normalised targets `[k, B, D]` from states `[k, B, O]`, actions `[k, B, A]`."""
        return self.network(self.input_normalizer.normalize(self._join_inputs(observation, action)))

    def initialize_weights(self, seed: tf.Tensor, gains: tuple[float, float] = (1.0, 1.0)) -> None:
        """Samples new weights. `gains` scales those of the hidden layers and the output layer."""
        self.network.initialize(seed, gains)

    def predict_outcome(
        self, observation: tf.Tensor, action: tf.Tensor, seed: tf.Tensor
    ) -> tf.Tensor:
        """Predicts outcomes `[k, B, D]` with the first k <= K members. Member i gets batch i."""
        return self._compute_outcome(observation, self(observation, action))

    @compiled
    def predict_mean_outcome(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Predicts outcomes `[k, B, D]` as `predict_outcome` does, but without model noise."""
        return self._compute_outcome(observation, self._predict_means(observation, action))

    @compiled
    def compute_targets_and_predictions(self, rows: Transitions) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the unnormalised targets `[B, D]` of `rows`, and the members' mean prediction."""
        inputs = map(self.tile_for_members, (rows.observation, rows.action))
        mean = tf.reduce_mean(self._predict_means(*inputs), 0)
        return self._compute_targets(rows), self.target_normalizer.denormalize(mean)

    def tile_for_members(self, rows: tf.Tensor) -> tf.Tensor:
        """Repeats `rows` `[B, N]` for each member, giving `[K, B, N]`."""
        return tf.tile([rows], [self.members, 1, 1])

    def detect_divergence(self, observation: tf.Tensor) -> tf.Tensor:
        """Flags `[B]` the rollouts `[T + 1, B, O]` with a state change far beyond any real one."""
        mean, std = self.target_normalizer.mean, self.target_normalizer.std
        observation = self._layout.select_predicted(observation)
        max_change = (abs(mean) + std)[: observation.shape[-1]] * _MAX_Z_SCORE
        return tf.reduce_any(abs(observation[1:] - observation[:-1]) > max_change, [0, 2])

    def detect_extrapolation(self, observation: tf.Tensor) -> tf.Tensor:
        """Flags `[B]` none of the states `[B, O]`, since these predictions are never clipped."""
        return tf.zeros(observation.shape[0], tf.bool)

    def compute_losses(self, batch: Transitions) -> tf.Tensor:
        """Returns training losses `[K, B]`, including a custom network's regularisation losses."""
        losses = self._compute_prediction_losses(batch)
        if isinstance(self.network, StackedKerasModel):
            inputs = self._join_inputs(batch.observation, batch.action)
            penalties = self.network.compute_penalties(self.input_normalizer.normalize(inputs))
            losses += penalties[:, None]
        return losses

    def compute_validation_losses(self, batch: Transitions) -> tf.Tensor:
        """Returns the losses `[K, B]` by which early stopping compares a member's weights."""
        return self.compute_losses(batch)

    def compute_excess_disagreement(
        self, observation: tf.Tensor, action: tf.Tensor, min_reference: float = 0.0
    ) -> tf.Tensor:
        """Returns max(disagreement / reference - 1, 0) `[B]`.

        The reference is the larger of `min_reference` and the value that `calibrate` sets.
        """
        # Only XLA has the bfloat16 product, but it cannot differentiate a nested compiled function.
        is_eager = tf.executing_eagerly()
        compute = self._compute_disagreement_in_xla if is_eager else self._compute_disagreement
        disagreement = compute(observation, action)
        reference = tf.maximum(self._reference_disagreement, min_reference)
        return tf.nn.relu(tf.math.divide_no_nan(disagreement, reference) - 1)

    def compute_pair_disagreement(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Returns the RMS difference `[B]` of two members' normalised means for each row.

        It evaluates two members instead of K. Consecutive rows use different pairs.
        """
        row_count = observation.shape[0]
        group_count = -(-row_count // self.members)
        rows = tf.range(group_count) * self.members + tf.range(self.members)[:, None]
        rows = tf.minimum(tf.concat([rows, tf.roll(rows, 1, 0)], 1), row_count - 1)
        means = self._predict_means(tf.gather(observation, rows), tf.gather(action, rows))
        first, second = tf.split(means, 2, 1)
        distance = tf.sqrt(tf.reduce_mean(tf.square(first - tf.roll(second, -1, 0)), -1))
        return tf.reshape(tf.transpose(distance), [-1])[:row_count]

    @compiled
    def compute_prediction_magnitudes(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Returns each member's mean absolute normalised prediction `[K]` on its batch `[K, B]`."""
        return tf.reduce_mean(abs(self._predict_means(observation, action)), [1, 2])

    def calibrate(self, batch: Transitions) -> None:
        """Sets the reference disagreement to its 98th percentile on real transitions `[K, B]`."""
        observation, action = (tf.concat(tf.unstack(x), 0) for x in batch[:2])
        disagreement = self._compute_disagreement_in_xla(observation, action)
        self._reference_disagreement.assign(np.quantile(disagreement, 0.98))

    def update_normalizers(self, rows: Transitions, masked_columns: Sequence[int] = ()) -> None:
        """Adds training transitions `[B]`. `masked_columns` are neither inputs nor predicted."""
        masked_inputs = np.flatnonzero(np.isin(self._input_columns, masked_columns)).tolist()
        masked_targets = np.flatnonzero(np.isin(self._layout.predicted, masked_columns)).tolist()
        inputs = self._join_inputs(rows.observation, rows.action)
        self.input_normalizer.update(inputs, masked_inputs)
        self.target_normalizer.update(self._compute_targets(rows), masked_targets)

    def state(self) -> dict[str, object]:
        return {
            **self.network.state(),
            "inputs": self.input_normalizer.state(),
            "targets": self.target_normalizer.state(),
            "usual_disagreement": self._reference_disagreement,
        }

    def _compute_prediction_losses(self, batch: Transitions) -> tf.Tensor:
        """Returns the squared errors `[K, B]`, or the custom losses if `Ensemble.loss` is set."""
        targets = self._compute_normalized_targets(batch)
        predictions = self(batch.observation, batch.action)
        if self._custom_loss:
            return self._compute_custom_losses(targets, predictions)
        error = predictions - targets
        if not self._normalize_loss:
            error *= self.target_normalizer.std
        return tf.reduce_sum(tf.square(error), -1)

    def _compute_custom_losses(self, targets: tf.Tensor, predictions: tf.Tensor) -> tf.Tensor:
        """Calls `Ensemble.loss` once for each member's batch, and returns the losses `[K, B]`."""
        assert self._custom_loss
        return tf.stack([*map(self._custom_loss, tf.unstack(targets), tf.unstack(predictions))])

    def _compute_disagreement(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Returns the standard deviation `[B]` of the members' means, as an RMS over columns."""
        means = self._predict_means(*map(self.tile_for_members, (observation, action)))
        # The offset keeps the square root differentiable for BPTT where the members agree exactly.
        return tf.sqrt(tf.reduce_mean(tf.math.reduce_variance(means, 0), -1) + 1e-30)

    _compute_disagreement_in_xla = compiled(_compute_disagreement)

    def _predict_means(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Predicts mean normalised targets `[K, B, D]`, with 0 in constant and masked columns."""
        means = tf.split(self(observation, action), self.outputs_per_column, -1)[0]
        return means * tf.sign(self.target_normalizer.std)

    def _join_inputs(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        state_inputs = tf.gather(observation, tf.constant(self._input_columns, tf.int32), axis=-1)
        return tf.concat([state_inputs, action], -1)

    def _compute_targets(self, rows: Transitions) -> tf.Tensor:
        return self._select_outcome_columns(rows.next_observation - rows.observation, rows.reward)

    def _compute_normalized_targets(self, rows: Transitions) -> tf.Tensor:
        return self.target_normalizer.normalize(self._compute_targets(rows))

    def _compute_outcome(self, observation: tf.Tensor, normalized_targets: tf.Tensor) -> tf.Tensor:
        offset = self._select_outcome_columns(observation, tf.zeros_like(observation[..., 0]))
        return offset + self.target_normalizer.denormalize(normalized_targets)

    def _select_outcome_columns(self, states: tf.Tensor, reward: tf.Tensor) -> tf.Tensor:
        """Returns the D outcome columns of `states` `[..., O]` and `reward` `[...]`."""
        columns = self._layout.select_predicted(states)
        return tf.concat([columns, reward[..., None]], -1) if self._learns_reward else columns


def _check_custom_loss(loss: Callable[..., tf.Tensor], outcome_size: int) -> None:
    rows = tf.ones([outcome_size + 1, outcome_size])
    try:
        traced_loss = tf.function(lambda x: loss(x, x), autograph=False)
        if (shape := tuple(traced_loss(rows).shape)) != (outcome_size + 1,):
            raise ValueError(f"inputs of shape {tuple(rows.shape)} gave shape {shape}")
    except Exception as error:
        raise InvalidSetting(
            "Ensemble.loss must take targets and predictions [B, D] and return a value for each "
            f"row, as keras.losses.huber does. {type(error).__name__}: {error}"
        ) from error
