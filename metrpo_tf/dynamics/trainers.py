"""Model trainers, which fit the ensemble to the real transitions."""

import functools
import math
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.descent import Descent
from metrpo_tf.device import compiled
from metrpo_tf.dynamics.best_weights import BestWeights
from metrpo_tf.metrics import Metrics
from metrpo_tf.protocols import DynamicsEnsemble
from metrpo_tf.randomness import draw_graph_seed
from metrpo_tf.settings import (
    Count,
    Natural,
    NonNegative,
    Positive,
    RowCount,
    check_size,
    configurable,
)

_STEPS_PER_REPORT = 500
_MAX_SHORTAGE = 20  # A stronger weight decay would leave the models nearly constant.


class _MinibatchTrainer:
    """The minibatch loss that both trainers minimise. `name` is the trainer's name in gin."""

    def __init__(
        self, name: str, ensemble: DynamicsEnsemble, data: Dataset, batch_size: int
    ) -> None:
        settings = f"{name}.batch_size, Ensemble.members and Ensemble.hidden"
        check_size(settings, batch_size, ensemble.members, ensemble.max_layer_width)
        self._ensemble, self._data, self._batch_size = ensemble, data, batch_size

    def _compute_loss(self, seed: tf.Tensor, recent_rows: int = 0) -> tf.Tensor:
        """Returns each member's mean loss `[K]` on an independently sampled minibatch."""
        shape = [self._ensemble.members, self._batch_size]
        batch = self._data.training.sample(shape, seed, recent_rows)
        return tf.reduce_mean(self._ensemble.compute_losses(batch), 1)


@configurable
class EarlyStopping(_MinibatchTrainer):
    """Model trainer with early stopping: it runs until no member's validation loss decreases.

    Each fit resets Adam's state. An epoch, which the settings call a pass, is the number of steps
    that samples as many rows as the training set has.

    Args:
        learning_rate: Adam learning rate.
        batch_size: Minibatch size of each member. Rows are sampled with replacement.
        validate_every: Validation interval, in epochs.
        patience: Early-stopping threshold: the number of epochs in which no member improves, after
            which the fit stops.
        max_passes: Maximum number of epochs per fit.
        reinitialize_every: Weight reinitialisation interval, in iterations.
    """

    def __init__(
        self,
        ensemble: DynamicsEnsemble,
        data: Dataset,
        *,
        learning_rate: Positive = 1e-3,
        batch_size: RowCount = 1000,
        validate_every: Count = 5,
        patience: Count = 25,
        max_passes: Count = 2000,
        reinitialize_every: Count = 5,
    ) -> None:
        super().__init__("EarlyStopping", ensemble, data, batch_size)
        self._validate_every, self._max_plateau_epochs = validate_every, patience
        self._max_epochs, self._reinitialize_every = max_passes, reinitialize_every
        self._descent = Descent(ensemble.trainable_weights, learning_rate, beta_2=0.999)
        self.best_weights = BestWeights(ensemble, batch_size)

    def fit(self, iteration: int, rng: np.random.Generator) -> Iterator[Metrics]:
        """Trains, yields metrics at each validation, and restores each member's best weights."""
        steps_per_epoch = math.ceil(int(self._data.training.size) / self._batch_size)
        if iteration % self._reinitialize_every == 0:
            self._ensemble.initialize_weights(draw_graph_seed(rng))
        self._descent.restart()
        self.best_weights.start_tracking(self._data.validation_buffer)

        epoch = best_epoch = 0
        while epoch < self._max_epochs and epoch - best_epoch < self._max_plateau_epochs:
            epoch_count = min(self._validate_every, self._max_epochs - epoch)
            loss = self.train(tf.constant(epoch_count * steps_per_epoch), draw_graph_seed(rng))
            epoch += epoch_count
            if self.best_weights.update_best():
                best_epoch = epoch
            metrics = {"fit_steps": epoch * steps_per_epoch, "training_loss": float(loss)}
            yield metrics | {"validation_loss": float(self.best_weights.losses.mean())}
        self.best_weights.restore_best()

    @compiled
    def train(self, steps: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Takes `steps` Adam steps, and returns the last step's loss, averaged over members."""
        return self._descent.run(self._compute_loss, steps, seed)

    def get_effective_fits(self, iterations: int) -> range:
        """Returns the indices below `iterations` from the last weight reinitialisation onwards."""
        interval = self._reinitialize_every
        return range((iterations - 1) // interval * interval, iterations)

    def state(self) -> dict[str, object]:
        return {}  # Adam's state is reset at each fit.


@configurable
class WarmStart(_MinibatchTrainer):
    """Warm-start model trainer: a fixed number of steps from the previous iteration's weights.

    The cost of a fit therefore does not grow with the amount of data.

    Args:
        steps: Number of Adam steps per iteration. The first iteration takes four times as many. On
            logs, it trains in rounds instead, and doubles the steps of a round, up to five times,
            while any member's validation loss decreases.
        learning_rate: Adam learning rate at the start of each fit. It decays linearly to zero.
        weight_decay: Decoupled weight decay coefficient, as in AdamW.
        rows_per_input: Small-data threshold, in transitions per input of the models. Below it,
            `weight_decay` is multiplied by the threshold divided by the training set's size, since
            the models would overfit and be overconfident. It does not apply to runs with logs.
        batch_size: Minibatch size of each member. Rows are sampled with replacement.
        recent_rows: Recency window, in transitions. Half of each minibatch is sampled from this
            many of the newest transitions.
    """

    def __init__(
        self,
        ensemble: DynamicsEnsemble,
        data: Dataset,
        *,
        steps: Count = 500,
        learning_rate: Positive = 0.01,
        weight_decay: NonNegative = 0.05,
        rows_per_input: Natural = 0,
        batch_size: RowCount = 128,
        recent_rows: RowCount = 10_000,
    ) -> None:
        super().__init__("WarmStart", ensemble, data, batch_size)
        self._steps, self._recent_rows = steps, recent_rows
        self._min_weight_decay = weight_decay
        self._small_row_count = rows_per_input * ensemble.input_size
        self._weight_decay = tf.Variable(float(weight_decay), trainable=False)
        self._descent = Descent(ensemble.trainable_weights, learning_rate, self._weight_decay)

    def fit(self, iteration: int, rng: np.random.Generator) -> Iterator[Metrics]:
        """Trains, and yields metrics at the end. The first fit on logs also yields its progress."""
        steps = self._steps
        if not self._data.logged_step_count:
            shortage = self._small_row_count / int(self._data.training.size)
            self._weight_decay.assign(self._min_weight_decay * min(max(shortage, 1), _MAX_SHORTAGE))
        if iteration == 0:
            # Larger hidden weights reach the activation's nonlinear range within a short fit.
            self._ensemble.initialize_weights(draw_graph_seed(rng), gains=(2.0, 0.1))
            if self._data.logged_step_count:
                yield from self._fit_logs(rng)
                return
            steps *= 4
        loss = self.train(tf.constant(steps), draw_graph_seed(rng))
        yield {"fit_steps": steps, "training_loss": float(loss)}

    @compiled
    def train(self, steps: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Takes `steps` Adam steps, and returns the last step's loss, averaged over members."""
        compute_loss = functools.partial(self._compute_loss, recent_rows=self._recent_rows)
        return self._descent.run(compute_loss, steps, seed, anneal=True)

    def get_effective_fits(self, iterations: int) -> range:
        """Returns all indices below `iterations`, since the weights are never reinitialised."""
        return range(iterations)

    def state(self) -> dict[str, object]:
        return {"adam": self._descent.state()}

    @compiled
    def _train_range(self, steps: tf.Tensor, bounds: tf.Tensor, seed: tf.Tensor) -> tf.Tensor:
        """Takes the steps `bounds` = `[start, stop]` of a `steps`-step fit, on uniform samples."""
        step_range = bounds[0], bounds[1]
        return self._descent.run(
            self._compute_loss, steps, seed, anneal=True, step_range=step_range
        )

    def _fit_logs(self, rng: np.random.Generator) -> Iterator[Metrics]:
        best_weights, completed_steps = BestWeights(self._ensemble, self._batch_size), 0
        best_weights.start_tracking(self._data.validation_buffer)
        for round_index in range(6):
            steps, seed = self._steps * 2**round_index, draw_graph_seed(rng)
            # A round is split into ranges, so that a long fit reports its progress.
            for start in range(0, steps, _STEPS_PER_REPORT):
                stop = min(start + _STEPS_PER_REPORT, steps)
                loss = self._train_range(tf.constant(steps), tf.constant([start, stop]), seed)
                metrics = {"fit_steps": completed_steps + stop, "training_loss": float(loss)}
                if stop < steps:
                    yield metrics
            completed_steps += steps
            has_improved = best_weights.update_best()
            yield metrics | {"validation_loss": float(best_weights.losses.mean())}
            if not has_improved:
                break
        best_weights.restore_best()
