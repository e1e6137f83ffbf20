"""The exploration bonus, which rewards model rollouts for what the ensemble does not know."""

from collections.abc import Sequence

import tensorflow as tf

from metrpo_tf.data.transitions import Transitions
from metrpo_tf.networks.normalizer import Normalizer
from metrpo_tf.protocols import DynamicsEnsemble
from metrpo_tf.settings import Count, NonNegative, configurable

_DISAGREEMENT_UNIT = 0.1
_MIN_REWARD_SCALE = 1e-6  # While all rewards are equal, any positive scale gives the same policy.


@configurable
class DisagreementBonus:
    """Exploration bonus: an intrinsic reward in model rollouts for the members' disagreement.

    A step's bonus is log(1 + 10 d), where d is the RMS difference of two members' normalised
    predictions, so it vanishes once a system is well modelled. The batch's mean bonus is
    subtracted, so that survival is neither rewarded nor penalised. Validation ignores the bonus.
    There is none with logs, `Collector.controller` or `Collector.max_noise`.

    Args:
        weight: Initial bonus weight, in standard deviations of the real rewards.
        iterations: Annealing period: the number of iterations over which the weight falls to zero.
    """

    def __init__(
        self, ensemble: DynamicsEnsemble, *, weight: NonNegative = 0.0, iterations: Count = 20
    ) -> None:
        self._ensemble, self.initial_weight, self._iterations = ensemble, weight, iterations
        self._rewards, self._scale = Normalizer(1), tf.Variable(0.0, trainable=False)

    def update_normalizers(self, rows: Transitions, masked_columns: Sequence[int] = ()) -> None:
        self._rewards.update(rows.reward[:, None])

    def anneal_weight(self, iteration: int) -> None:
        """Sets the weight for the policy updates of `iteration`."""
        weight = self.initial_weight * max(1 - iteration / self._iterations, 0)
        self._scale.assign(weight * tf.maximum(self._rewards.std[0], _MIN_REWARD_SCALE))

    def compute_bonus(self, state: tf.Tensor, action: tf.Tensor, alive: tf.Tensor) -> tf.Tensor:
        """Returns bonuses `[B]` for states `[B, O]` and actions `[B, A]`; 0 where not `alive`."""

        def compute_nonzero_bonus() -> tf.Tensor:
            disagreement = self._ensemble.compute_pair_disagreement(state, action)
            bonus = tf.math.multiply_no_nan(tf.math.log1p(disagreement / _DISAGREEMENT_UNIT), alive)
            mean = tf.reduce_sum(bonus) / tf.reduce_sum(alive)
            return self._scale * (bonus - mean * alive)

        return tf.cond(self._scale > 0, compute_nonzero_bonus, lambda: tf.zeros_like(alive))
