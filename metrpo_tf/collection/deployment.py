"""Decides which parameters are deployed. No other class changes the deployed policy."""

import numpy as np
import tensorflow as tf

from metrpo_tf.data.dataset import Dataset
from metrpo_tf.policy import Policy
from metrpo_tf.settings import Count, Natural, configurable_as

_TOLERANCE = 0.1  # The accepted drop in return, as a fraction of the reference return's magnitude.
_NO_REFERENCE = -1e300  # Finite, like every value in a valid checkpoint.


@configurable_as("Trials")
class Deployment:
    """Real-environment validation of a candidate policy before it is deployed.

    In a task with terminal states, one rare failure can halve the return, and long model rollouts
    often miss it. So trials begin once a real episode has terminated. A trial is one deterministic
    episode. The candidate is deployed unless its return is more than 10% below that of the best
    earlier trial. Trial steps count as real steps, and are added to the dataset.

    Args:
        every: Trial interval, in real steps. With None, there are no trials, and validation on the
            models alone decides.
        after: Trial start: the number of real steps before the first trial.
    """

    def __init__(
        self, policy: Policy, *, every: Count | None = None, after: Natural = 30_000
    ) -> None:
        self.policy, self._every, self._after = policy, every, after
        self._candidate = policy.create_parameter_copy()
        self._is_pending = tf.Variable(False, trainable=False)
        self._reference_return = tf.Variable(_NO_REFERENCE, dtype=tf.float64, trainable=False)
        self._data: Dataset | None = None

    def enable_trials(self, data: Dataset) -> None:
        """Enables trials. Offline runs and control loops cannot run one, and leave them off."""
        self._data = data

    def deploy(self, parameters: tf.Tensor) -> None:
        """Deploys `parameters` `[P]` with no trial."""
        self.policy.deployed.assign(parameters)

    def propose(self, parameters: tf.Tensor) -> None:
        """Deploys `parameters` `[P]`, or keeps them for the next trial if trials have begun."""
        data = self._data
        if not (
            self._every and data and data.step_count >= self._after and data.terminal_states.size
        ):
            self.deploy(parameters)
        elif tf.reduce_any(parameters != self.policy.deployed):
            self._candidate.assign(parameters)
            self._is_pending.assign(True)

    def get_due_candidate(self, steps_before: int, steps_after: int) -> np.ndarray | None:
        """Returns any pending parameters `[P]` if the step count reaches a multiple of `every`."""
        is_due = self._every and steps_after // self._every > steps_before // self._every
        return self._candidate.numpy() if is_due and self._is_pending else None

    def finish_trial(self, real_return: float) -> None:
        """Deploys or discards the candidate, given the `real_return` of its trial."""
        reference = float(self._reference_return)
        if real_return >= reference - _TOLERANCE * abs(reference):
            self.deploy(self._candidate)
            # With the latest return as the reference, successive drops would compound.
            self._reference_return.assign(max(reference, real_return))
        self._is_pending.assign(False)

    def reset_reference_return(self) -> None:
        """Clears the reference return, which may be unreachable in a different environment."""
        self._reference_return.assign(_NO_REFERENCE)

    def state(self) -> dict[str, object]:
        return {
            "candidate": self._candidate,
            "is_pending": self._is_pending,
            "reference_return": self._reference_return,
        }
