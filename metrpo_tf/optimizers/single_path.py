"""The single-path advantage estimator, which applies GAE to a batch of model rollouts."""

from collections.abc import Callable, Sequence
from typing import Annotated

import numpy as np
import tensorflow as tf

from metrpo_tf.data.transitions import Transitions
from metrpo_tf.optimizers.advantages import Pathwise, Samples, compute_generalized_advantages
from metrpo_tf.optimizers.baselines import LinearBaseline
from metrpo_tf.optimizers.masking import standardize, weighted_std
from metrpo_tf.optimizers.pathwise import compute_action_gradients
from metrpo_tf.optimizers.rollout_batch import RolloutBatch
from metrpo_tf.protocols import Baseline, InitialStateSampler
from metrpo_tf.randomness import sample_uniform, split_seed
from metrpo_tf.rollouts.generator import Imagination, Rollouts
from metrpo_tf.settings import (
    Fraction,
    Natural,
    NonNegative,
    RowCount,
    check_size,
    configurable,
    implements,
)
from metrpo_tf.tasks.spec import TaskSpec

_BaselineFactory = Callable[[TaskSpec, np.random.Generator], Baseline]


@configurable
class SinglePath:
    """Single-path advantage estimator: each advantage comes from the rest of the same rollout.

    Args:
        steps: Batch size, in model steps per policy update. It is rounded up to whole rollouts.
        rollouts: Batch size, in initial states per policy update. If set, it overrides `steps`.
        discount: Discount factor (gamma). If None, the effective horizon 1 / (1 - discount) is a
            fifth of the task's horizon, clipped to between 20 and 200 steps.
        warm_up: Discount warm-up, in policy updates. Over these, the effective horizon grows
            geometrically from 30 steps to its full length. With a long horizon from the start, a
            policy learns to avoid termination by not moving. The warm-up is skipped after
            behaviour cloning if the data have terminations.
        gae_lambda: GAE lambda. 1 gives Monte Carlo returns; a smaller value relies more on the
            baseline. With a `Task.history` of N, its (N + 1)²-th root is used.
        baseline: Value function class.
        baseline_lambda: TD lambda of the baseline's regression targets. `Task.history` adjusts it
            as it does `gae_lambda`.
        twins: Antithetic sampling. If True, each start state gets two rollouts with opposite
            action noise. The variance due to start states and model noise then cancels in the
            gradient.
        pathwise: Pathwise gradient weight. This fraction of TRPO's policy gradient comes from
            backpropagating each step's λ-return through the models and the baseline. The rest is
            the likelihood-ratio estimate, whose variance is about 100 times larger.
        carry_on: Rollout continuation probability: the probability that a rollout which has not
            terminated continues in the next update. The baseline is then trained on the states at
            which it bootstraps.
        caution: Bootstrap pessimism coefficient. A final state's value is interpolated between the
            batch's lowest value and its predicted value, which has the weight exp(-caution * d).
            Here d is the relative excess of the members' disagreement over that on real
            transitions. A rollout whose weight is below 1 does not continue in the next update.
        caution_floor: Minimum reference disagreement for `caution`, in standard deviations of the
            models' targets. On the data of a policy that stands still, the members agree almost
            exactly, and relative to that, every movement would be penalised.
        range_excess: Excess disagreement that `caution` adds at a final state outside the data's
            range. `GaussianEnsemble` clips its predictions there, so a drift away from the data
            would otherwise look stable, although the members agree.
    """

    def __init__(
        self,
        imagination: Imagination,
        state_sampler: InitialStateSampler,
        rng: np.random.Generator,
        rollouts_per_state: int = 1,
        *,
        steps: RowCount = 50_000,
        rollouts: RowCount | None = None,
        discount: Fraction | None = 1.0,
        warm_up: Natural = 0,
        gae_lambda: Fraction = 1.0,
        baseline: Annotated[_BaselineFactory, implements(Baseline)] = LinearBaseline,
        baseline_lambda: Fraction = 1.0,
        twins: bool = False,
        pathwise: Fraction = 0.0,
        carry_on: Fraction = 0.0,
        caution: NonNegative = 0.0,
        caution_floor: NonNegative = 0.0,
        range_excess: NonNegative = 0.0,
    ) -> None:
        """A subclass that generates several rollouts from each state sets `rollouts_per_state`."""
        self.imagination, self._world_model = imagination, imagination.world_model
        self._state_sampler, self.rollouts_per_state = (
            state_sampler,
            2 if twins else rollouts_per_state,
        )
        self._continuation_probability, self._pessimism = carry_on, caution
        self._pathwise_weight, self._min_reference_disagreement = pathwise, caution_floor
        self._range_excess = range_excess
        task, policy = self._world_model.spec, imagination.policy
        self._state_count = count = rollouts or -(
            -steps // (imagination.horizon * self.rollouts_per_state)
        )
        shape = count, imagination.horizon, self.rollouts_per_state, policy.max_layer_width
        check_size("SinglePath.steps, Imagination.horizon and Policy.hidden", *shape)
        if discount is None:
            discount = 1 - 1 / min(max(task.horizon / 5, 20), 200)
        self.discount = discount
        # A critic learns the delayed effects of actions slowly, so a history raises the lambdas.
        self._lambdas = [x ** (1 / policy.window_steps**2) for x in (gae_lambda, baseline_lambda)]
        self._warm_up_updates, self._update_count = warm_up, tf.Variable(0.0, trainable=False)
        self.baseline = baseline(task, rng)
        self._final_states = tf.Variable(tf.zeros([count, task.observation_size]), trainable=False)
        self._continuation_mask = tf.Variable(tf.zeros([count]), trainable=False)

    def sample(self, seed: tf.Tensor) -> tuple[Samples, tf.Tensor]:
        """Returns a batch with standardised advantages, and the mean return of its rollouts."""
        batch = self.generate_rollouts(seed)
        alive = batch.rollouts.alive[:-1]
        samples = batch.to_samples(standardize(batch.advantage, alive))
        if self._pathwise_weight:
            gradient = compute_action_gradients(
                self.imagination, self.baseline, batch, self._lambdas[0]
            )
            # With the advantages' scale, both estimators have the same expectation.
            gradient = tf.math.divide_no_nan(gradient, weighted_std(batch.advantage, alive))
            gradient = tf.reshape(gradient, samples.action.shape)
            samples = samples._replace(pathwise=Pathwise(gradient, self._pathwise_weight))
        return samples, batch.compute_mean_return()

    def generate_rollouts(self, seed: tf.Tensor) -> RolloutBatch:
        """Generates rollouts and estimates their advantages. Then refits the baseline."""
        state_seed, rollout_seed, baseline_seed = split_seed(seed, 3)
        initial_states = self._sample_initial_states(state_seed)
        rollouts, step_weight = self._unroll_policy(initial_states, rollout_seed)
        states = rollouts.observation
        diverged = rollouts.diverged | self._world_model.ensemble.detect_divergence(states)
        alive = rollouts.alive * tf.cast(~diverged, tf.float32)

        value = self.baseline.compute_values(states)
        bootstrap_weight = self._compute_bootstrap_weight(rollouts)
        if self._pessimism:
            min_value = tf.reduce_min(tf.where(alive > 0, value, value.dtype.max))
            final_value = min_value + bootstrap_weight * (value[-1] - min_value)
            value = tf.concat([value[:-1], [final_value]], 0)
        self._final_states.assign(states[-1, : self._state_count])
        can_continue = tf.where(bootstrap_weight == 1, alive[-1], 0.0)
        self._continuation_mask.assign(can_continue[: self._state_count])

        discount = self._advance_discount_schedule()
        reward = self.imagination.compute_training_rewards(rollouts)
        advantage, value_residual = (
            compute_generalized_advantages(reward, value, alive, discount, gae_lambda)
            for gae_lambda in self._lambdas
        )
        self.baseline.fit(states[:-1], value[:-1] + value_residual, alive[:-1], baseline_seed)
        advantage = tf.math.multiply_no_nan(advantage, step_weight)
        rollouts = rollouts._replace(alive=alive)
        return RolloutBatch(
            rollouts, rollout_seed, advantage, discount, bootstrap_weight, self.rollouts_per_state
        )

    def update_normalizers(self, rows: Transitions, masked_columns: Sequence[int] = ()) -> None:
        self.baseline.update_normalizers(rows, masked_columns)

    def end_warm_up(self) -> None:
        self._update_count.assign(self._warm_up_updates)

    def state(self) -> dict[str, object]:
        return {
            "baseline": self.baseline.state(),
            "final_states": self._final_states,
            "continuation_mask": self._continuation_mask,
            "updates": self._update_count,
        }

    def _unroll_policy(self, states: tf.Tensor, seed: tf.Tensor) -> tuple[Rollouts, tf.Tensor]:
        """Returns rollouts from `states`, and the steps' gradient weights: `[T, B]` or a scalar."""
        if self.rollouts_per_state == 1:
            return self.imagination.generate_rollouts(states, seed), 1.0
        signs = tf.constant([1.0, -1.0])
        return self.imagination.generate_noise_variants(states, seed, signs, 0 * signs), 1.0

    def _advance_discount_schedule(self) -> tf.Tensor | float:
        """Counts one update of the warm-up, and returns the discount for that update."""
        if not self._warm_up_updates:
            return self.discount
        progress = tf.minimum(self._update_count.assign_add(1) / self._warm_up_updates, 1.0)
        inverse_horizon = 1 - self.discount
        return 1 - max(inverse_horizon, 1 / 30) ** (1 - progress) * inverse_horizon**progress

    def _sample_initial_states(self, seed: tf.Tensor) -> tf.Tensor:
        """Returns new initial states, some replaced by final states of the previous update."""
        if not self._continuation_probability:
            return self._state_sampler.sample(self._state_count, seed)
        state_seed, continuation_seed = split_seed(seed, 2)
        probability = self._continuation_probability * self._continuation_mask
        continues = sample_uniform([self._state_count], continuation_seed, 0.0, 1.0) < probability
        new_states = self._state_sampler.sample(self._state_count, state_seed)
        return tf.where(continues[:, None], self._final_states, new_states)

    def _compute_bootstrap_weight(self, rollouts: Rollouts) -> tf.Tensor:
        if not self._pessimism:
            return tf.ones_like(rollouts.reward[-1])
        action = self._world_model.spec.actions.clip_unit(rollouts.action[-1])
        ensemble, states = self._world_model.ensemble, rollouts.observation
        excess = ensemble.compute_excess_disagreement(
            states[-2], action, self._min_reference_disagreement
        )
        if self._range_excess:
            excess += tf.where(ensemble.detect_extrapolation(states[-1]), self._range_excess, 0.0)
        return tf.exp(-self._pessimism * excess)
