"""Behaviour cloning of the controller that produced the data: the safe start's first stage."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from metrpo_tf.collection.deployment import Deployment
from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.excitation import measure_open_loop_fractions
from metrpo_tf.data.regression import predict_held_out_half
from metrpo_tf.data.transitions import Transitions, compute_continuation_mask
from metrpo_tf.descent import Descent
from metrpo_tf.device import compiled
from metrpo_tf.metrics import Metrics
from metrpo_tf.protocols import PolicySelector, PolicyValidator, RolloutEstimator
from metrpo_tf.randomness import draw_graph_seed
from metrpo_tf.rollouts.safe_start import SafeStart

_MIN_DITHER, _SATURATION = 0.01, 0.999  # In units where actions span [-1, 1].
_BATCH_SIZE = 256
_CLONING_STEP_RANGE = 500, 16_000  # The minimum and maximum number of Adam steps.


@dataclasses.dataclass(frozen=True, eq=False)
class CloningSelector:
    """A `PolicySelector` that replaces the first iteration's updates with behaviour cloning.

    Later iterations relax the `safe_start` constraint and delegate to `selector`. Behaviour cloning
    is not in the paper.
    """

    selector: PolicySelector
    safe_start: SafeStart
    deployment: Deployment
    data: Dataset
    estimator: RolloutEstimator
    rng: np.random.Generator

    def run_updates(
        self, iteration: int, update: Callable[[], Metrics], validator: PolicyValidator
    ) -> Iterator[Metrics]:
        policy = self.deployment.policy
        if iteration:
            policy.limit_std(self.safe_start.relax_penalties())
            yield from self.selector.run_updates(iteration, update, validator)
            return
        self.clone_controller(draw_graph_seed(self.rng))
        # The warm-up's low discount would favour immediate reward over avoiding terminal states.
        if self.data.terminal_states.size:
            self.estimator.end_warm_up()
        result = validator.score_policy(policy.get_parameters())
        yield {"updates": 0, "imagined_return": result.imagined_return}

    def clone_controller(self, seed: tf.Tensor) -> None:
        """Fits the policy's mean to the data's actions and its std to the dither; deploys it."""
        policy = self.deployment.policy
        self._fit_mean(int(np.clip(2 * int(self.data.training.size), *_CLONING_STEP_RANGE)), seed)
        rows = self.data.training.read_segments()
        dither, action_std = self._estimate_dither(rows), rows.action.numpy().std(0)
        # A step or multisine test excites the system, although past actions predict its actions.
        open_loop = measure_open_loop_fractions(self.safe_start.spec, rows)
        dither = np.maximum(dither, open_loop * action_std)
        dither_fraction = np.where(open_loop > 0, 1.0, dither / np.maximum(action_std, _MIN_DITHER))
        policy.log_std.assign(np.log(np.maximum(dither, _MIN_DITHER)))
        self.safe_start.set_controller(policy.get_parameters(), dither_fraction, rows)
        self.deployment.deploy(policy.get_parameters())

    def restart(self) -> None:
        self.selector.restart()

    def state(self) -> Mapping[str, object]:
        return self.selector.state()

    def _fit_mean(self, step_count: int, seed: tf.Tensor) -> None:
        policy = self.deployment.policy
        descent = Descent(policy.mean_layers.trainable_weights, 0.01, weight_decay=0.05)

        def compute_loss(seed: tf.Tensor) -> tf.Tensor:
            rows = self.data.training.sample([_BATCH_SIZE], seed)
            error = policy.compute_mean(rows.observation, policy.get_parameters()) - rows.action
            # A saturated controller's unclipped output may be anywhere beyond the bound.
            is_saturated = (abs(rows.action) > _SATURATION) & (error * rows.action > 0)
            return tf.reduce_mean(tf.square(error) * tf.where(is_saturated, 0.01, 1.0))

        compiled(lambda seed: descent.run(compute_loss, step_count, seed, anneal=True))(seed)

    def _estimate_dither(self, rows: Transitions) -> np.ndarray:
        """Returns the std `[A]` of the actions' regression residual, on consecutive `rows` `[B]`.

        The controller may have internal state that the history window lacks, so the two preceding
        steps are regressors too.
        """
        policy, spec = self.deployment.policy, self.safe_start.spec
        action = rows.action.numpy()
        cloned = spec.actions.clip_unit(
            policy.compute_mean(rows.observation, policy.get_parameters())
        ).numpy()
        frame = spec.layout.select_newest_frame(rows.observation).numpy()
        continuation_mask = compute_continuation_mask(rows).numpy()
        indices = 2 + np.flatnonzero(continuation_mask[:-2] * continuation_mask[1:-1])
        lagged = [x[indices - lag] for x in (frame, action) for lag in (1, 2)]
        features = np.hstack([cloned[indices], frame[indices], *lagged])
        dither = (action - cloned).std(0)
        for column, values in enumerate(action[indices].T):
            if (unsaturated := abs(values) < _SATURATION).sum() > 20 * features.shape[1]:
                targets = values[unsaturated, None]
                real, predicted = predict_held_out_half(targets, features[unsaturated])
                dither[column] = (real - predicted).std()
        return dither
