"""Policy selectors: they run an iteration's updates, and select the policy to deploy."""

from collections.abc import Callable, Iterator

import numpy as np
import tensorflow as tf

from metrpo_tf.collection.deployment import Deployment
from metrpo_tf.metrics import Metrics
from metrpo_tf.protocols import PolicyValidator
from metrpo_tf.settings import Count, Fraction, configurable


def compute_acceptance_fraction(candidate: np.ndarray, incumbent: np.ndarray) -> float:
    """Returns the fraction of `candidate` scores `[K]` that are not below those of `incumbent`.

    A NaN in `candidate` never counts. Any other score counts against a NaN in `incumbent`.
    """
    return float(np.mean(~np.isnan(candidate) & ~(candidate < incumbent)))


@configurable
class StoppingRule:
    """Early stopping of policy updates, by validation on the ensemble.

    A candidate is accepted if enough members score it at least as high as the last accepted policy.
    When the updates stop, the last accepted policy is restored.

    Args:
        check_every: Validation interval, in policy updates.
        agreement: Acceptance threshold: the minimum fraction of members that must score a candidate
            at least as high as the last accepted policy.
        patience: Early-stopping patience: the number of updates after the last accepted candidate
            at which the iteration stops.
        max_updates: Maximum number of policy updates per iteration.
    """

    def __init__(
        self,
        deployment: Deployment,
        *,
        check_every: Count = 5,
        agreement: Fraction = 0.7,
        patience: Count = 25,
        max_updates: Count = 400,
    ) -> None:
        self._deployment, self._check_every, self._agreement = deployment, check_every, agreement
        self._patience, self._max_updates = patience, max_updates

    def run_updates(
        self, iteration: int, update: Callable[[], Metrics], validator: PolicyValidator
    ) -> Iterator[Metrics]:
        """Yields each update's metrics. Then restores and proposes the last accepted policy."""
        policy = self._deployment.policy
        best_parameters, best_update = policy.get_parameters(), 0
        best = validator.score_policy(best_parameters)
        update_count, last_update = 0, min(self._patience, self._max_updates)
        while update_count < last_update:
            update_count += 1
            metrics = {**update(), "updates": update_count}
            if update_count % self._check_every == 0 or update_count == last_update:
                result = validator.score_policy(policy.get_parameters())
                if compute_acceptance_fraction(result.scores, best.scores) >= self._agreement:
                    best, best_parameters, best_update = (
                        result,
                        policy.get_parameters(),
                        update_count,
                    )
                    last_update = min(best_update + self._patience, self._max_updates)
            # `kept_updates` counts the updates up to the last accepted policy.
            yield metrics | {"kept_updates": best_update, "imagined_return": best.imagined_return}
        policy.assign(best_parameters)
        self._deployment.propose(best_parameters)

    def restart(self) -> None:
        """Does nothing, because this selector keeps no state between iterations."""

    def state(self) -> dict[str, object]:
        return {}


@configurable
class AveragingRule:
    """Polyak averaging of the policy, with a fixed number of updates. It suits short rollouts.

    One update on short rollouts gains too little for validation on whole episodes to detect, and a
    rollback would leave the critic fitted to a discarded policy. So all updates are kept, and
    validation decides only whether a running average of the parameters replaces the deployed ones.

    Args:
        updates: Number of policy updates per iteration.
        agreement: Acceptance threshold: the minimum fraction of members that must score the
            averaged policy at least as high as the deployed policy.
    """

    def __init__(
        self, deployment: Deployment, *, updates: Count = 30, agreement: Fraction = 0.7
    ) -> None:
        self._deployment, self._policy = deployment, deployment.policy
        self._update_count, self._agreement = updates, agreement
        self._average = tf.Variable(tf.zeros_like(self._policy.get_parameters()), trainable=False)

    def run_updates(
        self, iteration: int, update: Callable[[], Metrics], validator: PolicyValidator
    ) -> Iterator[Metrics]:
        """Yields each update's metrics. The last update's include the validation results."""
        for update_count in range(1, self._update_count + 1):
            metrics = {**update(), "updates": update_count}
            if update_count == self._update_count:
                metrics |= self._select_policy(iteration, validator)
            yield metrics

    def restart(self) -> None:
        """Resets the average, so that a policy that was rolled back no longer contributes to it."""
        self._average.assign(tf.zeros_like(self._average))

    def state(self) -> dict[str, object]:
        return {"average": self._average}

    def _select_policy(self, iteration: int, validator: PolicyValidator) -> Metrics:
        # With this decay, the mean age of the averaged parameters is a ninth of the run. An empty
        # average is overwritten at any iteration, since the policy may come from another run.
        decay = iteration / (iteration + 8) if np.any(self._average) else 0.0
        self._average.assign(decay * self._average + (1 - decay) * self._policy.get_parameters())
        incumbent = validator.score_policy(self._policy.deployed.value())
        candidate = validator.score_policy(self._average.value())
        fraction = compute_acceptance_fraction(candidate.scores, incumbent.scores)
        if fraction >= self._agreement or iteration == 0:  # The first incumbent is untrained.
            self._deployment.propose(self._average.value())
            incumbent = candidate
        # `support` is the fraction of the members that accept the candidate.
        return {"support": fraction, "imagined_return": incumbent.imagined_return}
