"""The Gaussian policy."""

import math
from collections.abc import Callable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf
from tensorflow_probability import distributions as tfd

from metrpo_tf.console import logger
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.networks.custom_models import build_custom_model
from metrpo_tf.networks.mlp import Network, build_mlp
from metrpo_tf.randomness import draw_integer_seed
from metrpo_tf.settings import NonNegative, Positive, Widths, configurable
from metrpo_tf.tasks.spec import TaskSpec


@configurable
class Policy(keras.Model):
    """Diagonal Gaussian policy, with a tanh MLP for its mean. Actions are scaled to [-1, 1].

    TRPO and exploration treat all parameters as one vector `[P]`, whose last A entries are the
    log standard deviations. `deployed` holds the parameters that validation last accepted. Those
    are the parameters that are evaluated and exported.

    Args:
        hidden: Hidden layer sizes of the mean network.
        initial_std: Initial action standard deviation, on the [-1, 1] scale. The standard
            deviation is reset to this value, after `std_decay`, before each iteration's updates.
        std_decay: Standard deviation decay rate. At iteration i, `initial_std` is divided by
            1 + i * std_decay.
        normalize_inputs: Observation normalisation. If True, the network receives z-scores. If
            False, it receives observations in their original units.
        network: Custom mean network, which replaces `hidden`. A function that takes the input size
            and the output size, and returns a Keras model. With `normalize_inputs`, the statistics
            are frozen after the first batch of data.
    """

    def __init__(
        self,
        task: TaskSpec,
        rng: np.random.Generator,
        *,
        hidden: Widths = (32, 32),
        initial_std: Positive = 1.0,
        std_decay: NonNegative = 0.0,
        normalize_inputs: bool = False,
        network: Callable[..., object] | None = None,
    ) -> None:
        super().__init__()
        self._select_state_columns = task.select_state_columns
        self._initial_std, self._std_decay = initial_std, std_decay
        self._normalize_inputs, self._has_custom_network = normalize_inputs, network is not None
        self.window_steps = task.window.history + 1  # The number of steps in a history window.
        widths = [task.observation_size, *hidden, task.action_size]
        if network:
            self.mean_layers = build_custom_model(
                "Policy.network", network, widths[0], widths[-1], draw_integer_seed(rng)
            )
            weights = self.mean_layers.trainable_weights
            if any(weight.regularizer or weight.constraint for weight in weights):
                logger.warning(
                    "Policy.network has regularisers or constraints, which TRPO does not apply."
                )
        else:
            self.mean_layers = build_mlp(widths, "tanh", rng, 0.1)
        self._network, self.max_layer_width = Network(widths[0], self.mean_layers), max(widths)
        self._network.normalizer.mask_columns(task.layout.step_index_columns)
        self.log_std = self.add_weight(shape=[task.action_size], initializer="zeros")
        self.built = True
        self.reset_std(0)
        self._weight_variables = [weight.value for weight in self.parts()]
        self._parameter_copies: list[tf.Variable] = []
        self.deployed = self.create_parameter_copy()

    def call(self, observation: tf.Tensor) -> tfd.Distribution:
        """Returns the distribution of actions `[B, A]` for observations `[B, O]`."""
        return self.build_distribution(observation, self.get_parameters())

    def build_distribution(self, observation: tf.Tensor, parameters: tf.Tensor) -> tfd.Distribution:
        """Like `call`, but with the given `parameters` `[P]`."""
        std = tf.exp(parameters[-self.log_std.shape[0] :])
        return tfd.Independent(tfd.Normal(self.compute_mean(observation, parameters), std), 1)

    def compute_mean(self, observation: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        """Returns mean actions `[B, A]` for states `[B, O]`, without TensorFlow Probability."""
        return self._network(observation, self.unflatten(parameters)[:-1])

    def compute_window_mean(self, windows: tf.Tensor, parameters: tf.Tensor) -> tf.Tensor:
        """Returns mean actions `[B, A]` for history windows `[B, W]` of full observations."""
        return self.compute_mean(self._select_state_columns(windows), parameters)

    def parts(self) -> list[keras.Variable]:
        """Returns the trainable weights, in their order in the parameter vector."""
        return [*self.mean_layers.trainable_weights, self.log_std]

    def get_parameters(self) -> tf.Tensor:
        """Returns a copy `[P]` of the parameters."""
        return _flatten_tensors(self._weight_variables)

    def assign(self, parameters: tf.Tensor) -> None:
        """Sets the parameters from `[P]`."""
        for weight, value in zip(self._weight_variables, self.unflatten(parameters), strict=True):
            weight.assign(value)

    def create_parameter_copy(self) -> tf.Variable:
        """Returns a new variable `[P]` that is initialised to the current parameters.

        `update_normalizers` adjusts the variable, so that it keeps producing the same actions.
        """
        self._parameter_copies.append(tf.Variable(self.get_parameters(), trainable=False))
        return self._parameter_copies[-1]

    def reset_std(self, iteration: int) -> None:
        """Resets the standard deviations to their initial value for `iteration`."""
        std = self._initial_std / (1 + iteration * self._std_decay)
        self.log_std.assign(tf.fill(self.log_std.shape, math.log(std)))

    def limit_std(self, max_std: tf.Tensor) -> None:
        """Lowers the standard deviations to at most `max_std` `[A]`."""
        self.log_std.assign(tf.minimum(self.log_std, tf.math.log(max_std)))

    def update_normalizers(self, rows: Transitions, masked_columns: Sequence[int] = ()) -> None:
        """Updates the input normaliser with transitions `[B]`, if `normalize_inputs` is set.

        `deployed` and the other parameter copies are adjusted so that their actions do not change.
        """
        normalizer = self._network.normalizer
        if not self._normalize_inputs:
            return
        if self._has_custom_network:  # It may lack a dense first layer to absorb later updates.
            if not normalizer.rows_seen:
                normalizer.update(rows.observation, masked_columns)
            return
        mean, std = normalizer.mean, normalizer.std
        normalizer.update(rows.observation, masked_columns)
        for copy in self._parameter_copies:
            copy.assign(self._renormalize(copy, mean, std))

    def create_snapshot(self) -> dict[str, np.ndarray]:
        """Returns the deployed `parameters` `[P]`, and the normaliser's `mean` and `std` `[O]`."""
        normalizer = self._network.normalizer
        tensors = {"parameters": self.deployed, "mean": normalizer.mean, "std": normalizer.std}
        return {name: tensor.numpy() for name, tensor in tensors.items()}

    def restore_snapshot(self, snapshot: Mapping[str, np.ndarray]) -> tf.Tensor:
        """Restores the mean network from `snapshot`. Returns the parameters `[P]` to deploy."""
        parameters = tf.constant(snapshot["parameters"])
        if self._normalize_inputs and not self._has_custom_network:
            parameters = self._renormalize(parameters, snapshot["mean"], snapshot["std"])
        # Keep the current standard deviation for exploration.
        self.assign(tf.concat([parameters[: -self.log_std.shape[0]], self.log_std], 0))
        return parameters

    def state(self) -> dict[str, object]:
        network = self._network.state()
        return {"network": network, "log_std": self.log_std.value, "deployed": self.deployed}

    def unflatten(self, parameters: tf.Tensor) -> list[tf.Tensor]:
        """Splits a vector `[P]` into tensors with the shapes of `parts()`."""
        shapes = [weight.shape for weight in self._weight_variables]
        segments = tf.split(parameters, [shape.num_elements() for shape in shapes])
        return [tf.reshape(x, shape) for x, shape in zip(segments, shapes, strict=True)]

    def _renormalize(self, parameters: tf.Tensor, mean: tf.Tensor, std: tf.Tensor) -> tf.Tensor:
        """Converts `parameters` `[P]` from an earlier normaliser's `mean` and `std` `[O]`.

        With the current normaliser, the result produces the same actions as `parameters` did.
        """
        normalizer, inverse_std = self._network.normalizer, tf.math.reciprocal_no_nan(std)
        kernel, bias, *rest = self.unflatten(parameters)
        bias += tf.linalg.matvec(kernel, (normalizer.mean - mean) * inverse_std, transpose_a=True)
        return _flatten_tensors([kernel * (normalizer.std * inverse_std)[:, None], bias, *rest])


def _flatten_tensors(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)
