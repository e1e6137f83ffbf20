"""The interfaces of an agent's replaceable components. `agents/builder.py` connects them.

Each protocol lists every member that its callers use. Methods that take a `seed` run inside
compiled programs, so they must use TensorFlow operations and no other source of randomness.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, Protocol

import keras
import numpy as np
import tensorflow as tf

from metrpo_tf.metrics import Metrics

if TYPE_CHECKING:
    from metrpo_tf.data.transitions import Transitions
    from metrpo_tf.optimizers.advantages import Samples


class Checkpointable(Protocol):
    def state(self) -> Mapping[str, object]:
        """Returns the variables to checkpoint, in nested dictionaries and lists."""


class HasNormalizers(Checkpointable, Protocol):
    def update_normalizers(self, rows: "Transitions", masked_columns: Sequence[int] = ()) -> None:
        """Updates the normalisation statistics with new training transitions `[B]`.

        `masked_columns` are the indices of the state columns that the networks must ignore.
        """


class DynamicsEnsemble(HasNormalizers, Protocol):
    """`Agent.ensemble`: K dynamics models. `Ensemble` documents each method and its shapes."""

    members: int
    input_size: int
    max_layer_width: int
    trainable_weights: Sequence[keras.Variable]

    def initialize_weights(self, seed: tf.Tensor, gains: tuple[float, float] = ...) -> None: ...

    def predict_outcome(
        self, observation: tf.Tensor, action: tf.Tensor, seed: tf.Tensor
    ) -> tf.Tensor: ...

    def predict_mean_outcome(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor: ...

    def tile_for_members(self, rows: tf.Tensor) -> tf.Tensor: ...

    def compute_losses(self, batch: "Transitions") -> tf.Tensor: ...

    def compute_validation_losses(self, batch: "Transitions") -> tf.Tensor: ...

    def compute_targets_and_predictions(
        self, rows: "Transitions"
    ) -> tuple[tf.Tensor, tf.Tensor]: ...

    def compute_prediction_magnitudes(
        self, observation: tf.Tensor, action: tf.Tensor
    ) -> tf.Tensor: ...

    def compute_excess_disagreement(
        self, observation: tf.Tensor, action: tf.Tensor, min_reference: float = 0.0
    ) -> tf.Tensor: ...

    def compute_pair_disagreement(self, observation: tf.Tensor, action: tf.Tensor) -> tf.Tensor: ...

    def detect_divergence(self, observation: tf.Tensor) -> tf.Tensor: ...

    def detect_extrapolation(self, observation: tf.Tensor) -> tf.Tensor: ...

    def calibrate(self, batch: "Transitions") -> None: ...


class ModelTrainer(Checkpointable, Protocol):
    """`Agent.fitter`: trains the ensemble.

    Each variable in `state()` must be a scalar or have a leading axis of size K.
    """

    def fit(self, iteration: int, rng: np.random.Generator) -> Iterator[Metrics]:
        """Fits the ensemble to the dataset. Yields metrics, which always include `fit_steps`."""

    def get_effective_fits(self, iterations: int) -> range:
        """Returns the indices, below `iterations`, of the fits that still affect the weights."""


class InitialStateSampler(Protocol):
    """`Agent.starts`: samples the initial states of model rollouts."""

    def sample(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        """Returns initial states `[count, O]` for training rollouts."""

    def sample_resets(self, count: int, seed: tf.Tensor) -> tf.Tensor:
        """Returns states `[count, O]` in which real episodes begin, for validation rollouts."""


class Constraint(Protocol):
    """A constraint on the policy in model rollouts: a reward penalty and a stop condition.

    No gin setting selects these: the builder passes them to `Imagination`. States are in the
    environment's units, with the newest frame first (`TaskSpec.used_names`). Actions are in
    [-1, 1]. The penalty applies in training only, and the stop condition also in validation.
    Stopping is a penalty only where rewards are positive.
    """

    def compute_penalty(self, state: tf.Tensor, action: tf.Tensor) -> tf.Tensor:
        """Returns the reward penalties `[B]` for states `[B, O]` and actions `[B, A]`."""

    def is_violated(self, state: tf.Tensor) -> tf.Tensor:
        """Returns a mask `[B]` of the states `[B, O]` that end their rollouts."""


class Baseline(HasNormalizers, Protocol):
    """`SinglePath.baseline`: a state-value function."""

    def compute_values(self, observation: tf.Tensor) -> tf.Tensor:
        """Returns the values `[T + 1, B]` of states `[T + 1, B, O]`."""

    def fit(
        self, observation: tf.Tensor, target: tf.Tensor, weight: tf.Tensor, seed: tf.Tensor
    ) -> None:
        """Fits value targets `[T, B]` at the states `[T, B, O]` whose `weight` `[T, B]` is 1."""


class RolloutEstimator(HasNormalizers, Protocol):
    """`Agent.estimator`: generates model rollouts, and estimates their advantages."""

    def sample(self, seed: tf.Tensor) -> "tuple[Samples, tf.Tensor]":
        """Returns a batch from the current policy, and the mean return of its rollouts."""

    def end_warm_up(self) -> None:
        """Ends any warm-up schedule early, because the policy is already trained."""


class PolicyOptimizer(Checkpointable, Protocol):
    """`Agent.optimizer`: updates the policy."""

    def update(self, seed: tf.Tensor) -> Mapping[str, tf.Tensor]:
        """Takes one optimisation step, and returns scalar metrics."""


class ValidationResult(NamedTuple):
    scores: np.ndarray  # The returns that are compared, such as one for each ensemble member.
    imagined_return: float  # The mean model return over all members, whatever `scores` holds.


class PolicyValidator(Protocol):
    """`Agent.judge`: scores a policy, for early stopping and policy selection."""

    horizon: int  # The maximum number of steps that `imagined_return` covers.

    def score_policy(self, parameters: tf.Tensor) -> ValidationResult:
        """Scores the deterministic policy with `parameters` `[P]`."""


class PolicySelector(Checkpointable, Protocol):
    """`Agent.stopping_rule`: runs an iteration's updates, and selects the policy to deploy."""

    def run_updates(
        self, iteration: int, update: Callable[[], Metrics], validator: PolicyValidator
    ) -> Iterator[Metrics]:
        """Calls `update` repeatedly, and yields metrics.

        Every item includes `updates`, and the last item also includes `imagined_return`.
        """

    def restart(self) -> None:
        """Discards any state derived from earlier policies. Called after a rollback."""


class ExplorationSample(NamedTuple):
    """The behaviour policy of one episode: the mean action under `parameters`, plus `noise()`."""

    parameters: np.ndarray  # [P]
    noise: Callable[[], np.ndarray]  # Returns [A], in units where actions span [-1, 1].
    controller: Callable[[np.ndarray], object] | None = None  # If given, it replaces the mean.


class Exploration(Checkpointable, Protocol):
    """`Collector.exploration`: the exploration strategy in real episodes."""

    def sample_exploration(self, rng: np.random.Generator, is_initial: bool) -> ExplorationSample:
        """Samples an episode's behaviour policy.

        `is_initial` is True in the first collection, and in the one that follows a new goal.
        """

    def record_parameter_change(self, change: tf.Tensor) -> None:
        """Receives the change `[P]` in the policy's parameters over one iteration."""
