"""Policy validators: validation on the ensemble, and the paper's ablations of it."""

import numpy as np
import tensorflow as tf

from metrpo_tf.collection.collector import Collector
from metrpo_tf.device import compiled
from metrpo_tf.dynamics.sampling import sample_each_member
from metrpo_tf.protocols import InitialStateSampler, ValidationResult
from metrpo_tf.randomness import draw_graph_seed
from metrpo_tf.rollouts.generator import Imagination
from metrpo_tf.settings import Count, RowCount, check_size, configurable


@configurable
class EnsembleJudge:
    """Policy validation on the ensemble.

    Each member scores the deterministic policy by its mean return from a fixed set of initial
    states.

    Args:
        rollouts: Number of validation rollouts per member, one from each initial state.
        horizon: Validation horizon: the maximum number of steps in a rollout. It is limited to the
            task's horizon, which None selects.
    """

    def __init__(
        self,
        imagination: Imagination,
        starts: InitialStateSampler,
        collector: Collector,
        rng: np.random.Generator,
        *,
        rollouts: RowCount = 500,
        horizon: Count | None = None,
    ) -> None:
        spec, members = imagination.world_model.spec, imagination.world_model.ensemble.members
        self.horizon = min(horizon or spec.horizon, spec.horizon)
        settings = "EnsembleJudge.rollouts, EnsembleJudge.horizon and Ensemble.members"
        check_size(settings, rollouts, self.horizon, members, spec.observation_size)
        self._generator, self._sampler, self._collector = imagination, starts, collector
        self._rollout_count, self._member_count = rollouts, members
        self._reset_seed, self._rollout_seed = draw_graph_seed(rng), draw_graph_seed(rng)

    def score_policy(self, parameters: tf.Tensor) -> ValidationResult:
        """Scores the deterministic policy with `parameters` `[P]`."""
        scores = self.compute_member_scores(parameters).numpy()
        return ValidationResult(self._select_scores(parameters, scores), float(np.mean(scores)))

    @compiled
    def compute_member_scores(self, parameters: tf.Tensor) -> tf.Tensor:
        """Returns each member's mean return `[K]`, or NaN if one of its rollouts diverged."""
        starts = self._sampler.sample_resets(self._rollout_count, self._reset_seed)
        starts = tf.tile(starts, [self._member_count, 1])
        rollouts = self._generator.generate_rollouts(
            starts, self._rollout_seed, 0.0, parameters, sample_each_member, self.horizon
        )
        returns = tf.where(rollouts.diverged, np.nan, tf.reduce_sum(rollouts.reward, 0))
        return tf.reduce_mean(tf.reshape(returns, [self._member_count, -1]), 1)

    def _select_scores(self, parameters: tf.Tensor, member_scores: np.ndarray) -> np.ndarray:
        """Returns the scores that decide whether the policy is accepted."""
        return member_scores


@configurable
class OneModelJudge(EnsembleJudge):
    """Policy validation on a single model: only the score of member 0 counts."""

    def _select_scores(self, parameters: tf.Tensor, member_scores: np.ndarray) -> np.ndarray:
        return member_scores[:1]


@configurable
class MeanJudge(EnsembleJudge):
    """Policy validation by the mean return of the ensemble's members."""

    def _select_scores(self, parameters: tf.Tensor, member_scores: np.ndarray) -> np.ndarray:
        return member_scores.mean(keepdims=True)


@configurable
class RealJudge(EnsembleJudge):
    """Policy validation by the return of one real episode.

    The episode's steps count as real steps, but no model is trained on them. Offline iterations
    collect no episodes, so they use the members' scores.
    """

    def _select_scores(self, parameters: tf.Tensor, member_scores: np.ndarray) -> np.ndarray:
        if not self._collector.has_collected:
            return member_scores
        return np.array([self._collector.evaluate_candidate(parameters.numpy())])
