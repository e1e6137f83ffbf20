"""An ensemble of K user-defined Keras models, with the same interface as `StackedMLP`."""

import functools
from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from metrpo_tf.errors import UserError
from metrpo_tf.networks.custom_models import ModelFactory, build_custom_model
from metrpo_tf.randomness import draw_integer_seed

_WeightConstraint = Callable[[tf.Tensor], tf.Tensor]


def _stack_constraint(constraint: _WeightConstraint | None) -> _WeightConstraint | None:
    """Returns a constraint that applies `constraint` to each slice of a weight `[K, ...]`."""
    return constraint and (lambda stack: tf.stack([*map(constraint, tf.unstack(stack))]))


class StackedKerasModel(keras.Layer):
    """Calls one template model K times, each time with one member's slice of stacked weights."""

    def __init__(
        self, members: int, factory: ModelFactory, input_size: int, output_size: int
    ) -> None:
        super().__init__()
        self._member_count = members
        self._build_model = functools.partial(
            build_custom_model, "Ensemble.member", factory, input_size, output_size
        )
        model, other = self._build_model(seed=0), self._build_model(seed=1)
        if members > 1 and all(map(np.array_equal, model.get_weights(), other.get_weights())):
            raise UserError(
                "Ensemble.member returns the same initial weights on every call, so all members "
                "would be identical. Create its layers and initialisers inside it, with no seed."
            )
        # Keras would track the template's weights if `model` itself were an attribute.
        self._call_model = model.stateless_call
        for weight in model.trainable_variables:
            constraint = _stack_constraint(weight.constraint)
            self.add_weight((members, *weight.shape), "zeros", weight.dtype, constraint=constraint)
        self.built = True

    def initialize(self, seed: tf.Tensor, gains: tuple[float, float] = (1.0, 1.0)) -> None:
        """Reinitialises the weights with the model's own initialisers. `gains` is ignored."""
        rng = np.random.default_rng(seed.numpy())
        models = [self._build_model(draw_integer_seed(rng)) for _ in range(self._member_count)]
        for index, stack in enumerate(self.weights):
            stack.assign(tf.stack([model.trainable_variables[index].value for model in models]))

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        """Maps inputs `[k, B, input]` to outputs `[k, B, output]` with the first k members."""
        return tf.stack([tf.cast(x, tf.float32) for x, _, _ in self._call_members(inputs)])

    def compute_penalties(self, inputs: tf.Tensor) -> tf.Tensor:
        """Returns each member's sum `[k]` of regularisation losses and `add_loss` terms."""
        return tf.stack([sum(losses, tf.zeros([])) for _, _, losses in self._call_members(inputs)])

    def state(self) -> dict[str, object]:
        return {"weights": [stack.value for stack in self.weights]}

    def _call_members(self, inputs: tf.Tensor) -> list[tuple[tf.Tensor, object, list[tf.Tensor]]]:
        """Returns the outputs, non-trainable variables and losses of the first k members."""
        members = zip(tf.unstack(inputs), *map(tf.unstack, self.weights), strict=False)
        return [self._call_model(weights, [], x, return_losses=True) for x, *weights in members]
