"""Minibatch gradient descent as a single loop inside a compiled graph."""

from collections.abc import Callable, Sequence

import keras
import tensorflow as tf

from metrpo_tf.randomness import fold_in


class Descent:
    """Adam optimiser for a list of Keras weights.

    Args:
        weights: The variables to optimise.
        learning_rate: Adam learning rate.
        weight_decay: Decoupled weight decay coefficient, as in AdamW. A variable may change.
        beta_2: Decay rate of the second moments. The default is below the usual 0.999, because
            most fits take only hundreds of steps.
        clip_norm: If given, each weight's gradient is clipped to this norm.
    """

    def __init__(
        self,
        weights: Sequence[keras.Variable],
        learning_rate: float,
        weight_decay: float | tf.Variable | None = None,
        beta_2: float = 0.99,
        clip_norm: float | None = None,
    ) -> None:
        self._weights, self._learning_rate = weights, float(learning_rate)
        self._adam = keras.optimizers.Adam(
            self._learning_rate,
            beta_2=beta_2,
            epsilon=1e-8,
            weight_decay=weight_decay,
            clipnorm=clip_norm,
        )
        self._adam.build(weights)

    def run(
        self,
        loss: Callable[[tf.Tensor], tf.Tensor],
        steps: tf.Tensor | int,
        seed: tf.Tensor,
        anneal: bool = False,
        step_range: tuple[tf.Tensor, tf.Tensor] | None = None,
    ) -> tf.Tensor:
        """Minimises the sum of `loss(step_seed)`, and returns the last step's mean loss.

        Args:
            loss: Maps a step's seed `[2]` to the losses of a minibatch.
            steps: The number of gradient steps in the whole schedule.
            seed: The seed `[2]` from which each step's seed is derived.
            anneal: If True, the learning rate decays linearly towards zero over `steps`.
            step_range: If given, only the steps with indices in `range(*step_range)` are taken.
        """
        start, stop = step_range or (0, steps)

        def take_step(index: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            if anneal:
                remaining = 1 - tf.cast(index, tf.float32) / tf.cast(steps, tf.float32)
                self._adam.learning_rate.assign(self._learning_rate * remaining)
            with tf.GradientTape() as tape:
                losses = loss(fold_in(seed, index))
            self.apply(tape.gradient(losses, self._weights))
            return index + 1, tf.reduce_mean(losses)

        return tf.while_loop(lambda index, _: index < stop, take_step, (start, 0.0))[1]

    def apply(self, gradients: Sequence[tf.Tensor]) -> None:
        """Takes one Adam step, given a gradient for each weight."""
        self._adam.apply(gradients, self._weights)

    def restart(self) -> None:
        """Resets Adam's moments and step count to zero."""
        for variable in self.state():
            variable.assign(tf.zeros_like(variable))

    def state(self) -> list[tf.Variable]:
        return [v.value for v in self._adam.variables if v is not self._adam.learning_rate]
