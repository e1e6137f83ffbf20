"""Pathwise gradients: the derivative of each step's λ-return by its action, through the models."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from metrpo_tf.optimizers.masking import weighted_mean
from metrpo_tf.optimizers.rollout_batch import RolloutBatch
from metrpo_tf.protocols import Baseline
from metrpo_tf.randomness import fold_in, sample_normal, split_seed
from metrpo_tf.rollouts.generator import Imagination

_MAX_NORM_RATIO = 3.0  # A row's largest gradient norm, relative to the batch's mean.
_DIRECTION_COUNT = 4
# Smoothing widths: in standard deviations of a state's change, and where actions span [-1, 1].
_STATE_WIDTH, _ACTION_WIDTH = 0.5, 0.25


def compute_action_gradients(
    imagination: Imagination,
    baseline: Baseline,
    batch: RolloutBatch,
    trace_decay: float,
    is_exact: bool = False,
) -> tf.Tensor:
    """Returns the gradient `[T, B, A]` of each step's λ-return with respect to its action.

    Later actions follow the policy. All noise, and the steps at which rollouts end, are constants.
    Each step is recomputed, since a tape over the loop would store the models' weights T times.

    Args:
        imagination: The generator of the rollouts.
        baseline: The value function that bootstraps the returns.
        batch: The rollouts.
        trace_decay: λ. With 1, only the final state is bootstrapped.
        is_exact: If False, two changes make the estimate robust. Each step's largest gradients are
            clipped, because they explode at contacts. A reward function is smoothed, because its
            derivative misses thresholds and may be NaN.
    """
    rollouts, spec, policy = batch.rollouts, imagination.world_model.spec, imagination.policy
    horizon, alive = rollouts.reward.shape[0], rollouts.alive[..., None]
    parameters = policy.get_parameters()
    predict_step = imagination.build_step_function(batch.seed, horizon)
    value_gradients = _compute_value_gradients(baseline, batch, trace_decay)
    reward_gradients = None
    if spec.reward and not is_exact:
        reward_gradients = _estimate_reward_gradients(imagination, batch)
    state_scale = tf.math.reduce_std(rollouts.observation[0], 0)

    def backpropagate_step(
        later: tuple[tf.Tensor, tf.Tensor], time: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        state, sampled_action = rollouts.observation[time], rollouts.action[time]
        next_gradient = batch.discount * (value_gradients[time] + trace_decay * later[0])
        next_gradient = tf.math.multiply_no_nan(next_gradient, alive[time + 1])
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(state)
            mean = policy.compute_mean(state, parameters)
            action = sampled_action + (mean - tf.stop_gradient(mean))
            blocks = (tf.split(x, batch.block_count) for x in (state, action))
            steps = [predict_step(time, *block) for block in zip(*blocks, strict=True)]
            next_state, reward, _ = (tf.concat(x, 0) for x in zip(*steps, strict=True))
            if reward_gradients:
                frames = map(spec.layout.select_newest_frame, (state, next_state))
                inputs = *frames, spec.actions.clip_unit(action)
                pairs = zip(inputs, reward_gradients, strict=True)
                reward = sum(tf.reduce_sum(x * gradient[time], -1) for x, gradient in pairs)
            objective = tf.reduce_sum(next_state * next_gradient, -1) + reward
            objective -= imagination.compute_penalty(state, action)
        gradients = tape.gradient(objective, (state, action))
        state_gradient, action_gradient = (
            tf.math.multiply_no_nan(gradient, alive[time]) for gradient in gradients
        )
        if is_exact:
            return state_gradient, action_gradient
        return clip_row_norms(state_gradient, state_scale), clip_row_norms(action_gradient, 1.0)

    zeros = tf.zeros_like(rollouts.observation[0]), tf.zeros_like(rollouts.action[0])
    return tf.scan(backpropagate_step, tf.range(horizon), zeros, reverse=True)[1]


def clip_row_norms(rows: tf.Tensor, scale: tf.Tensor | float) -> tf.Tensor:
    """Limits each norm of `rows * scale` `[B, N]` to a multiple of the mean nonzero norm.

    A row whose norm is not finite becomes zero.
    """
    norms = tf.norm(rows * scale, axis=-1, keepdims=True)
    is_valid = tf.math.is_finite(norms)
    limit = _MAX_NORM_RATIO * weighted_mean(norms, tf.cast(is_valid & (norms > 0), tf.float32))
    return tf.where(is_valid, rows * tf.where(norms > limit, limit / norms, 1.0), 0.0)


def estimate_smoothed_gradients(
    function: Callable[..., tf.Tensor],
    inputs: Sequence[tf.Tensor],
    widths: Sequence[tf.Tensor | float],
    seed: tf.Tensor,
) -> list[tf.Tensor]:
    """Estimates the gradients of `function`, convolved with a Gaussian, by central differences.

    Args:
        function: Maps `inputs` to values `[B]`. A difference that is not finite counts as zero.
        inputs: Its arguments, each `[B, N]`.
        widths: The Gaussian's standard deviations `[N]` for each argument. A column whose width is
            zero has a zero gradient.
        seed: The seed of the random directions.
    """
    seeds = split_seed(seed, len(inputs))
    directions = [
        sample_normal([_DIRECTION_COUNT, *x.shape], key)
        for x, key in zip(inputs, seeds, strict=True)
    ]
    points = (
        tf.reshape([x + width * direction, x - width * direction], [-1, x.shape[-1]])
        for x, width, direction in zip(inputs, widths, directions, strict=True)
    )
    values = tf.reshape(tf.cast(function(*points), tf.float32), [2, _DIRECTION_COUNT, -1, 1])
    slope = (values[0] - values[1]) / 2
    slope = tf.where(tf.math.is_finite(slope), slope, 0.0)
    return [
        tf.math.divide_no_nan(tf.reduce_mean(slope * direction, 0), width)
        for direction, width in zip(directions, widths, strict=True)
    ]


def _compute_value_gradients(
    baseline: Baseline, batch: RolloutBatch, trace_decay: float
) -> tf.Tensor:
    """Returns the gradients `[T, B, O]` of the next states' values, weighted as in a λ-return."""
    alive = batch.rollouts.alive
    states = tf.math.multiply_no_nan(batch.rollouts.observation, alive[..., None])
    weights = tf.concat([(1 - trace_decay) * alive[:-1], [batch.bootstrap_weight]], 0)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(states)
        values = baseline.compute_values(states) * weights
    return tape.gradient(values, states, unconnected_gradients="zero")[1:]


def _estimate_reward_gradients(imagination: Imagination, batch: RolloutBatch) -> list[tf.Tensor]:
    """Returns the smoothed reward function's gradients by frames, next frames and actions.

    Their shapes are `[T, B, F]`, `[T, B, F]` and `[T, B, A]`.
    """
    spec, rollouts = imagination.world_model.spec, batch.rollouts
    frames = spec.layout.select_newest_frame(rollouts.observation)
    change = tf.math.multiply_no_nan(frames[1:] - frames[:-1], rollouts.alive[:-1, :, None])
    # External columns are replayed exactly, so a reward function may compare them for equality.
    is_predicted = np.isin(range(change.shape[-1]), spec.layout.predicted)
    width = tf.where(is_predicted, _STATE_WIDTH * tf.math.reduce_std(change, [0, 1]), 0.0)

    def compute_reward(frame: tf.Tensor, next_frame: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        assert spec.reward
        return spec.reward(frame, spec.actions.from_unit(action), next_frame)

    inputs = frames[:-1], frames[1:], spec.actions.clip_unit(rollouts.action)
    gradients = estimate_smoothed_gradients(
        compute_reward,
        [tf.reshape(x, [-1, x.shape[-1]]) for x in inputs],
        [width, width, _ACTION_WIDTH],
        fold_in(batch.seed, 2),
    )
    return [tf.reshape(gradient, x.shape) for gradient, x in zip(gradients, inputs, strict=True)]
