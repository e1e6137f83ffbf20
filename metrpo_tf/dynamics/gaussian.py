"""The ensemble of probabilistic dynamics models."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from metrpo_tf.data.transitions import Transitions
from metrpo_tf.device import compiled
from metrpo_tf.dynamics.ensemble import Ensemble
from metrpo_tf.dynamics.output_bounds import OutputBounds
from metrpo_tf.dynamics.unit_vectors import UnitVectors
from metrpo_tf.randomness import sample_normal
from metrpo_tf.settings import Fraction, NonNegative, configurable
from metrpo_tf.tasks.spec import TaskSpec

_MIN_LOG_SCALE, _MAX_LOG_SCALE = -6.0, 1.0  # For normalised targets.
_DEGREES_OF_FREEDOM = 5  # Of the Student's t distribution in the loss.


@configurable
class GaussianEnsemble(Ensemble):
    """Probabilistic dynamics ensemble: swish networks that predict each column's mean and scale.

    Model rollouts sample outcomes from a Gaussian. `Ensemble`'s settings give the size and the
    precision of the networks.

    Args:
        noise: Model noise multiplier: the Gaussian's standard deviation divided by the predicted
            scale. About 1.1 matches Gaussian prediction errors. A larger value makes the policy
            more conservative where the predictions are inaccurate.
        beta: Exponent of the beta-NLL loss: a prediction's weight is its variance to this power.
            With a small value, the precisely predicted steps dominate the gradient, and rare
            events, such as touching an object, are fitted as noise.
        unit_vectors: Unit vector normalisation. If True, columns that form a vector of constant
            length in the data, such as a sine and cosine or a quaternion, keep that length in
            predictions.
    """

    activation = staticmethod(tf.nn.silu)
    outputs_per_column = 2
    use_skip_connection = True

    def __init__(
        self,
        task: TaskSpec,
        *,
        noise: NonNegative = 1.5,
        beta: Fraction = 0.25,
        unit_vectors: bool = False,
    ) -> None:
        super().__init__(task)
        self._beta = beta
        self._noise_multiplier, self._noise_size = noise, len(task.layout.predicted)
        outcome_size = self.target_normalizer.mean.shape[0]
        self._output_bounds = OutputBounds(outcome_size)
        self._unit_vectors = UnitVectors(outcome_size) if unit_vectors else None
        # The reward's column stays zero, since reward noise only adds variance to the advantages.
        self._mixing_matrix = tf.Variable(tf.eye(self._noise_size, outcome_size), trainable=False)

    def predict_outcome(
        self, observation: tf.Tensor, action: tf.Tensor, seed: tf.Tensor
    ) -> tf.Tensor:
        """Samples outcomes `[k, B, D]`, clipped to near the range of the data."""
        targets, log_scale = self._predict_distribution(observation, action)
        if self._noise_multiplier:
            noise = sample_normal([*observation.shape[:-1], self._noise_size], seed)
            correlated_noise = noise @ self._mixing_matrix
            targets += self._noise_multiplier * tf.exp(log_scale) * correlated_noise
        return self._compute_outcome(observation, targets)

    def compute_validation_losses(self, batch: Transitions) -> tf.Tensor:
        """Returns the NLL `[K, B]` without the beta-NLL weights, which change during a fit."""
        mean, log_scale = self._predict_distribution(batch.observation, batch.action)
        nll = _compute_student_t_nll(self._compute_scaled_errors(batch, mean, log_scale), log_scale)
        return tf.reduce_mean(self._mask_constant_columns(nll), -1)

    def detect_divergence(self, observation: tf.Tensor) -> tf.Tensor:
        """Flags no rollout `[B]`: outcomes are clipped, and an angle's wrap is not a divergence."""
        return tf.zeros(observation.shape[1], tf.bool)

    def detect_extrapolation(self, observation: tf.Tensor) -> tf.Tensor:
        """Flags `[B]` the states `[B, O]` at which a predicted column is clipped, or nearly so."""
        values = self._select_outcome_columns(observation, tf.zeros_like(observation[:, 0]))
        is_extrapolated = self._output_bounds.mark_extrapolated(values)
        return tf.reduce_any(is_extrapolated[:, : self._noise_size], -1)

    def calibrate(self, batch: Transitions) -> None:
        """Also gives the noise the errors' correlations, so that samples stay physically valid."""
        super().calibrate(batch)
        size = self._noise_size
        errors = self._compute_calibration_errors(batch).numpy()[..., :size]
        errors = errors.reshape(-1, size).astype(np.float64).clip(-4, 4)
        moments = errors.T @ errors / len(errors) + 1e-6 * np.eye(size)
        factor = np.linalg.cholesky(moments).T / np.sqrt(moments.diagonal())
        self._mixing_matrix[:, :size].assign(factor.astype(np.float32))

    def update_normalizers(self, rows: Transitions, masked_columns: Sequence[int] = ()) -> None:
        values = self._select_outcome_columns(rows.observation, rows.reward)
        next_values = self._select_outcome_columns(rows.next_observation, rows.reward)
        self._output_bounds.update(np.asarray(values), np.asarray(next_values))
        super().update_normalizers(rows, masked_columns)
        if self._unit_vectors:
            is_predicted = self.target_normalizer.std.numpy() > 0
            is_predicted[self._noise_size :] = False  # The reward is not a part of the state.
            self._unit_vectors.update(np.asarray(next_values), is_predicted)

    def state(self) -> dict[str, object]:
        bounds = self._output_bounds.state()
        return {**super().state(), "ranges": bounds, "mixing": self._mixing_matrix}

    def _compute_prediction_losses(self, batch: Transitions) -> tf.Tensor:
        """Returns the NLL `[K, B]` of a Student's t, which is robust to outliers such as impacts.

        The NLL is weighted as a beta-NLL: Seitzer et al. (2022), arXiv 2203.09168.
        If `Ensemble.loss` is set, it fits the means, and the NLL fits only the scales.
        """
        mean, log_scale = self._predict_distribution(batch.observation, batch.action)
        nll_mean = tf.stop_gradient(mean) if self._custom_loss else mean
        error = self._compute_scaled_errors(batch, nll_mean, log_scale)
        weight = tf.stop_gradient(self._mask_constant_columns(tf.exp(2 * self._beta * log_scale)))
        losses = tf.reduce_mean(weight * _compute_student_t_nll(error, log_scale), -1)
        if self._custom_loss:
            losses += self._compute_custom_losses(self._compute_normalized_targets(batch), mean)
        return losses

    def _mask_constant_columns(self, values: tf.Tensor) -> tf.Tensor:
        """Zeroes constant columns, since fitting them ever more exactly degrades the other ones."""
        return tf.where(self.target_normalizer.std > 0, values, 0.0)

    def _compute_outcome(self, observation: tf.Tensor, normalized_targets: tf.Tensor) -> tf.Tensor:
        outcome = super()._compute_outcome(observation, normalized_targets)
        if self._unit_vectors:
            outcome = self._unit_vectors.normalize(outcome)
        return self._output_bounds.clip_to_bounds(outcome)

    def _compute_targets(self, rows: Transitions) -> tf.Tensor:
        return self._output_bounds.wrap_angle_difference(super()._compute_targets(rows))

    @compiled  # Only XLA has the bfloat16 product.
    def _compute_calibration_errors(self, batch: Transitions) -> tf.Tensor:
        mean, log_scale = self._predict_distribution(batch.observation, batch.action)
        return self._compute_scaled_errors(batch, mean, log_scale)

    def _compute_scaled_errors(
        self, batch: Transitions, mean: tf.Tensor, log_scale: tf.Tensor
    ) -> tf.Tensor:
        """Returns the prediction errors `[K, B, D]` divided by the predicted scales."""
        return (mean - self._compute_normalized_targets(batch)) * tf.exp(-log_scale)

    def _predict_distribution(self, observation: tf.Tensor, action: tf.Tensor) -> list[tf.Tensor]:
        """Predicts the mean and the log scale `[k, B, D]` of the normalised targets."""
        mean, scale_logit = tf.split(self(observation, action), 2, -1)
        # The offset makes an untrained member's scale about the targets' standard deviation.
        fraction = tf.sigmoid(scale_logit / 2 + 1.5)
        return [mean, _MIN_LOG_SCALE + (_MAX_LOG_SCALE - _MIN_LOG_SCALE) * fraction]


def _compute_student_t_nll(scaled_error: tf.Tensor, log_scale: tf.Tensor) -> tf.Tensor:
    """Returns the negative log-likelihood (NLL) of a Student's t, up to a constant."""
    log_term = tf.math.log1p(tf.square(scaled_error) / _DEGREES_OF_FREEDOM)
    return (_DEGREES_OF_FREEDOM + 1) / 2 * log_term + log_scale
