"""Trust Region Policy Optimization: Schulman et al. (2015), arXiv 1502.05477, appendix C."""

from collections.abc import Callable

import tensorflow as tf

from metrpo_tf.device import compiled
from metrpo_tf.optimizers.advantages import Estimator, Samples
from metrpo_tf.optimizers.masking import weighted_mean
from metrpo_tf.policy import Policy
from metrpo_tf.settings import Count, Fraction, NonNegative, Positive, configurable

LinearMap = Callable[[tf.Tensor], tf.Tensor]


def _dot(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    return tf.reduce_sum(a * b)


def _compute_bound_violation(mean: tf.Tensor) -> tf.Tensor:
    """Returns the squared distance `[B]` of mean actions `[B, A]` from [-1, 1]."""
    return tf.reduce_sum(tf.square(tf.nn.relu(abs(mean) - 1)), -1)


def solve_conjugate_gradient(multiply: LinearMap, target: tf.Tensor, max_steps: int) -> tf.Tensor:
    """Approximately solves `multiply(x) = target` for x `[P]`, given a positive definite map."""

    def run_step(x: tf.Tensor, residual: tf.Tensor, direction: tf.Tensor) -> tuple[tf.Tensor, ...]:
        product, squared_norm = multiply(direction), _dot(residual, residual)
        alpha = tf.math.divide_no_nan(squared_norm, _dot(direction, product))
        residual -= alpha * product
        beta = tf.math.divide_no_nan(_dot(residual, residual), squared_norm)
        return x + alpha * direction, residual, residual + beta * direction

    def should_continue(x: tf.Tensor, residual: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
        return _dot(residual, residual) > 1e-12 * _dot(target, target)

    loop_variables = tf.zeros_like(target), target, target
    return tf.while_loop(should_continue, run_step, loop_variables, maximum_iterations=max_steps)[0]


def build_fisher_product(policy: Policy, observation: tf.Tensor, weight: tf.Tensor) -> LinearMap:
    """Returns the map v -> F v `[P]`, where F is the Hessian of the mean KL on states `[B, O]`."""
    parameters = policy.get_parameters()
    old = policy.build_distribution(observation, parameters)
    # The tape is persistent, so that no product repeats the forward and backward passes.
    with tf.GradientTape(persistent=True, watch_accessed_variables=False) as outer_tape:
        outer_tape.watch(parameters)
        with tf.GradientTape(watch_accessed_variables=False) as inner_tape:
            inner_tape.watch(parameters)
            new = policy.build_distribution(observation, parameters)
            kl = weighted_mean(old.kl_divergence(new), weight)
        kl_gradient = inner_tape.gradient(kl, parameters)
    return lambda vector: outer_tape.gradient(kl_gradient, parameters, output_gradients=vector)


@configurable
class TRPO:
    """Trust Region Policy Optimization: maximises the surrogate objective under a KL constraint.

    The surrogate objective is the mean importance-weighted advantage. With `SinglePath.pathwise`,
    it is mixed with a first-order model of the advantage.

    Args:
        max_kl: Trust region size: the maximum mean KL divergence of an update. With a
            `Task.history` of N, it applies to N + 1 steps together, so it is divided by N + 1.
        cg_steps: Maximum number of conjugate gradient iterations.
        damping: Conjugate gradient damping, which is added to the Fisher matrix's diagonal.
        backtracks: Maximum number of step sizes that the line search tries.
        backtrack_ratio: Line search shrinking factor: each step size divided by the previous one.
        fisher_stride: Fisher subsampling factor. The Fisher matrix uses one in this many samples.
        bound_penalty: Action bound penalty weight. It multiplies the squared distance of the mean
            action from its bounds. Beyond them, clipping makes the policy gradient vanish.
        std_threshold: Soft threshold on the gradient of each log standard deviation, for
            standardised advantages. If set, a standard deviation never grows, and shrinks only
            while its noise costs more than this. With None, it follows the whole gradient.
    """

    def __init__(
        self,
        policy: Policy,
        estimator: Estimator,
        *,
        max_kl: Positive = 0.01,
        cg_steps: Count = 10,
        damping: NonNegative = 1e-5,
        backtracks: Count = 15,
        backtrack_ratio: Fraction = 0.8,
        fisher_stride: Count = 1,
        bound_penalty: NonNegative = 0.0,
        std_threshold: NonNegative | None = None,
    ) -> None:
        self._policy, self._estimator = policy, estimator
        self._max_kl = max_kl / policy.window_steps
        self._cg_steps, self._damping = cg_steps, damping
        self._backtracks, self._backtrack_ratio = backtracks, backtrack_ratio
        self._fisher_stride, self._bound_penalty = fisher_stride, bound_penalty
        self._std_threshold = std_threshold

    @compiled
    def update(self, seed: tf.Tensor) -> dict[str, tf.Tensor]:
        """Samples a batch and takes one step, in a single XLA program."""
        samples, mean_return = self._estimator.sample(seed)
        return {"sampled_return": mean_return, **self.step(samples)}

    def step(self, samples: Samples) -> dict[str, tf.Tensor]:
        """Updates the policy, unless the line search fails. Returns scalar metrics.

        The metric `gain` is the increase of the surrogate objective.
        """
        policy, parameters = self._policy, self._policy.get_parameters()
        old = policy.build_distribution(samples.observation, parameters)
        old_log_prob = old.log_prob(samples.action)

        def compute_gain_and_kl(new_parameters: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            new = policy.build_distribution(samples.observation, new_parameters)
            gains = tf.math.expm1(new.log_prob(samples.action) - old_log_prob) * samples.advantage
            if samples.pathwise:
                # The first-order gain when each action keeps its noise under the new policy.
                noise = (samples.action - old.mean()) / old.stddev()
                change = new.mean() - old.mean() + (new.stddev() - old.stddev()) * noise
                pathwise_gains = tf.reduce_sum(change * samples.pathwise.action_gradient, -1)
                gains += samples.pathwise.weight * (pathwise_gains - gains)
            if self._bound_penalty:
                violation = _compute_bound_violation(new.mean())
                gains -= self._bound_penalty * (violation - _compute_bound_violation(old.mean()))
            kls = old.kl_divergence(new)
            return weighted_mean(gains, samples.weight), weighted_mean(kls, samples.weight)

        # 1. The policy gradient.
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(parameters)
            gain, _ = compute_gain_and_kl(parameters)
        gradient = self._threshold_std_gradient(tape.gradient(gain, parameters))

        # 2. The natural gradient, scaled so that the KL's quadratic approximation equals max_kl.
        subset = slice(None, None, self._fisher_stride)
        multiply = build_fisher_product(policy, samples.observation[subset], samples.weight[subset])
        direction = solve_conjugate_gradient(
            lambda vector: multiply(vector) + self._damping * vector, gradient, self._cg_steps
        )
        # The residual is orthogonal to its iterate, so x·(F + damping I)x = x·g.
        full_step = direction * tf.sqrt(2 * self._max_kl / _dot(direction, gradient))

        # 3. The largest fraction of that step with a positive gain and a KL of at most max_kl.
        fraction, gain, kl = self._run_line_search(
            lambda fraction: compute_gain_and_kl(parameters + fraction * full_step)
        )
        policy.assign(tf.where(fraction > 0, parameters + fraction * full_step, parameters))
        entropy = weighted_mean(old.entropy(), samples.weight)
        return {"step_fraction": fraction, "gain": gain, "kl": kl, "entropy": entropy}

    def state(self) -> dict[str, object]:
        return {}  # TRPO keeps no state between updates.

    def _threshold_std_gradient(self, gradient: tf.Tensor) -> tf.Tensor:
        """Applies `std_threshold` to the last A entries of `gradient` `[P]`."""
        if self._std_threshold is None:
            return gradient
        action_size = self._policy.log_std.shape[0]
        std_gradient = tf.minimum(gradient[-action_size:] + self._std_threshold, 0.0)
        return tf.concat([gradient[:-action_size], std_gradient], 0)

    def _run_line_search(self, evaluate: Callable[..., tuple[tf.Tensor, ...]]) -> list[tf.Tensor]:
        """Backtracking line search. `evaluate` maps a step fraction to its gain and its KL.

        Returns the accepted step fraction, its gain and its KL, or zeros if none is accepted.
        """

        def try_fraction(fraction: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            gain, kl = evaluate(fraction)
            accepted = (gain > 0) & (kl <= self._max_kl)  # NaN fails both comparisons.
            return fraction * self._backtrack_ratio, tf.where(accepted, [fraction, gain, kl], 0.0)

        _, result = tf.while_loop(
            lambda _, result: result[0] == 0,
            try_fraction,
            (1.0, tf.zeros([3])),
            maximum_iterations=self._backtracks,
        )
        return tf.unstack(result)
