"""Early resets: they end an exploration episode that is in a far worse state than a new one."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.device import compiled
from metrpo_tf.protocols import Baseline
from metrpo_tf.settings import Count, NonNegative, configurable
from metrpo_tf.tasks.spec import TaskSpec

# Maps an episode's history windows `[W]` so far to whether the episode must be truncated.
TruncationRule = Callable[[list[np.ndarray]], bool]

_SAMPLE_SIZE, _RESET_QUANTILE = 512, 0.05


@configurable
class EarlyReset:
    """Value-based truncation of exploration episodes.

    A robot that falls on its back, in a task that does not terminate, fills the dataset with such
    states, and the policy then learns to move on its back. So an episode is truncated once the
    critic values its states below the initial states of nearly all episodes. Evaluation episodes
    and trials are never truncated. It needs a `Critic`, and does not apply with logs,
    `Collector.controller` or `Collector.max_noise`.

    Args:
        steps: Check interval, in real steps. An episode is truncated if every state since the last
            check is below the threshold. With None, no episode is truncated.
        margin: Threshold offset: how far it is below the 5th percentile of the initial states'
            values, in standard deviations of the values of all real states.
    """

    def __init__(
        self,
        task: TaskSpec,
        data: Dataset,
        baseline: Baseline,
        *,
        steps: Count | None = None,
        margin: NonNegative = 0.5,
    ) -> None:
        self._task, self._data, self._baseline = task, data, baseline
        self._steps, self._margin = steps, margin

    def build_rule(self) -> TruncationRule | None:
        """Returns the rule for the current critic, or None if no episode is to be truncated."""
        if not (steps := self._steps) or self._data.is_empty:
            return None
        initial_values, values = self._sample_values().numpy()
        threshold = np.quantile(initial_values, _RESET_QUANTILE) - self._margin * values.std()

        def should_truncate(windows: list[np.ndarray]) -> bool:
            if len(windows) % steps:
                return False
            states = self._task.select_state_columns(np.stack(windows[-steps:]))
            return bool(self._compute_max_value(tf.constant(states, tf.float32)) < threshold)

        return should_truncate

    @compiled
    def _sample_values(self) -> tf.Tensor:
        """Returns the values `[2, B]` of initial states, and of states of any real step."""
        seed = tf.constant([0, 0])
        initial_states = self._data.episode_starts.sample([_SAMPLE_SIZE], seed)
        states = self._data.training.sample([_SAMPLE_SIZE], seed).observation
        return self._baseline.compute_values(tf.stack([initial_states, states]))

    @compiled
    def _compute_max_value(self, states: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(self._baseline.compute_values(states[None]))
