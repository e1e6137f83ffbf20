"""ME-TRPO: algorithm 2 of Kurutach, Clavera, Duan, Tamar and Abbeel (2018), arXiv 1802.10592.

The lines of the algorithm, and the code that implements each:

 1, 2  Initialise a policy, K models and an empty dataset.   builder.py
 3     Repeat:                                               train_iteration
 4         Run the policy on the real system.                    collector.collect_episodes
           Store the transitions.                                add_episodes
 5         Fit every model to the data.                          fit_models
 6         Repeat:                                               improve_policy
 7, 8          Sample model rollouts, and take a TRPO step.          optimizer.update
 9             Score the policy in each model.                       judge.score_policy
10         Until the scores stop improving.                      stopping_rule
11     Until the real return is sufficient.                  training/runner.py
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from metrpo_tf.agents.base import BaseAgent
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.dynamics.divergence import replace_diverged_members, sample_calibration_batch
from metrpo_tf.dynamics.reward import LearnedReward
from metrpo_tf.dynamics.termination import LearnedTermination
from metrpo_tf.dynamics.world_model import WorldModel
from metrpo_tf.metrics import NULL_WRITER, Metrics, MetricsWriter, measure_seconds, run_phase
from metrpo_tf.protocols import (
    DynamicsEnsemble,
    InitialStateSampler,
    ModelTrainer,
    PolicySelector,
    PolicyValidator,
    RolloutEstimator,
)
from metrpo_tf.randomness import Stream, draw_graph_seed
from metrpo_tf.rollouts.bonus import DisagreementBonus
from metrpo_tf.rollouts.generator import Imagination
from metrpo_tf.rollouts.safe_start import SafeStart

# Raises to reject new real episodes. Returns True if it must run on the next episodes too.
EpisodeCheck = Callable[[Sequence[Transitions]], bool | None]


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class Agent(BaseAgent):
    """The ME-TRPO agent. Each replaceable component has the name of its `Agent` gin setting."""

    world_model: WorldModel
    ensemble: DynamicsEnsemble
    termination: LearnedTermination | None
    reward_model: LearnedReward | None
    fitter: ModelTrainer
    imagination: Imagination
    starts: InitialStateSampler
    estimator: RolloutEstimator
    judge: PolicyValidator
    stopping_rule: PolicySelector
    safe_start: SafeStart | None
    bonus: DisagreementBonus | None
    pending_checks: list[EpisodeCheck]  # They run on the next real episodes.

    def learn_from_episodes(
        self, episodes: Sequence[Transitions], writer: MetricsWriter = NULL_WRITER
    ) -> Metrics:
        """Lines 4 to 10, after collection: stores `episodes`, fits the models and the policy."""
        metrics: Metrics = {}
        with self.use_device(), measure_seconds(metrics, "fit_seconds"):
            if episodes:
                self.pending_checks = [check for check in self.pending_checks if check(episodes)]
            self.add_episodes(episodes)
            metrics |= self.fit_models(writer) if self.has_new_data else {}
        with measure_seconds(metrics, "improve_seconds"):
            metrics |= self.improve_policy(writer)
        self.iteration += 1
        return metrics

    def fit_models(self, writer: MetricsWriter = NULL_WRITER) -> Metrics:
        """Line 5: fits the ensemble, and any termination model and reward model."""
        with self.use_device():
            rng = self._create_rng(Stream.FITTING)
            metrics = run_phase("fit", self.fitter.fit(self.iteration, rng), writer)
            if self.termination:
                self.termination.fit(self.data, rng)
            if self.reward_model:
                self.reward_model.fit(self.data, self.iteration, rng)
            batch = sample_calibration_batch(self.ensemble, self.data, draw_graph_seed(rng))
            trainer_state = self.fitter.state()
            metrics["replaced_members"] = replace_diverged_members(
                self.ensemble, trainer_state, batch
            )
            self.ensemble.calibrate(batch)
            return metrics

    def improve_policy(self, writer: MetricsWriter = NULL_WRITER) -> Metrics:
        """Lines 6 to 10: updates the policy on model rollouts until `stopping_rule` stops."""
        with self.use_device():
            rng = self._create_rng(Stream.IMPROVEMENT)
            self.policy.reset_std(self.iteration)
            if self.bonus:
                self.bonus.anneal_weight(self.iteration)
            initial_parameters = self.policy.get_parameters()
            updates = self.stopping_rule.run_updates(
                self.iteration, lambda: self._update_policy(rng), self.judge
            )
            metrics = run_phase("improve", updates, writer)
            self.exploration.record_parameter_change(
                self.policy.get_parameters() - initial_parameters
            )
            return metrics

    def roll_back(self, snapshot: Mapping[str, np.ndarray]) -> None:
        """Deploys a `snapshot` from `Policy.create_snapshot`, as an iteration with no learning."""
        self.add_episodes([])
        with self.use_device():
            self.deployment.deploy(self.policy.restore_snapshot(snapshot))
            self.stopping_rule.restart()
        self.iteration += 1

    @property
    def has_new_data(self) -> bool:
        """Whether the dataset has transitions that no earlier iteration had."""
        return self.data.has_new_data or not self.iteration
