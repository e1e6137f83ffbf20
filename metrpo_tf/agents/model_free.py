"""The model-free baseline: the same policy optimiser, applied to real episodes."""

import dataclasses
from collections.abc import Sequence

from metrpo_tf.agents.base import BaseAgent
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.metrics import NULL_WRITER, Metrics, MetricsWriter, measure_seconds
from metrpo_tf.optimizers.on_policy import RealPath
from metrpo_tf.randomness import Stream


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class ModelFreeAgent(BaseAgent):
    """An on-policy agent with no dynamics model."""

    estimator: RealPath

    def learn_from_episodes(
        self, episodes: Sequence[Transitions], writer: MetricsWriter = NULL_WRITER
    ) -> Metrics:
        """Makes one policy update. The first iteration only initialises the normalisers."""
        metrics: Metrics = {}
        with self.use_device(), measure_seconds(metrics, "improve_seconds"):
            rows = self.data.add_episodes(episodes)
            if self.iteration and rows is not None:
                self.estimator.on_policy_row_count.assign(len(rows.reward))
                metrics |= self._update_policy(self._create_rng(Stream.IMPROVEMENT))
                metrics["updates"] = 1
                writer.write_step("improve", metrics)
                self.deployment.deploy(self.policy.get_parameters())
            # After the update, which needs exactly the policy that collected the episodes.
            self.update_normalizers(rows)
        self.iteration += 1
        return metrics
