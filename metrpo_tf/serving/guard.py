"""Input validation inside an exported graph: a row with an invalid reading gets a NaN action."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from metrpo_tf.serving.policy_description import PolicySpec
from metrpo_tf.tasks.readings import ValidRange


def trace_serving_function(
    compute_action: Callable[[tf.Tensor], tf.Tensor], bounds: tf.Variable, indices: Sequence[int]
) -> tf.types.experimental.ConcreteFunction:
    """Traces the serving signature, which validates windows `[B, W]` and returns actions `[B, A]`.

    Args:
        compute_action: The policy, with the same shapes.
        bounds: The four fields `[4, W]` of the window's `ValidRange`.
        indices: The window columns that the policy reads. Other columns are not validated.
    """

    def serve_actions(observation: tf.Tensor) -> dict[str, tf.Tensor]:
        valid_range = ValidRange(*tf.unstack(tf.gather(bounds, indices, axis=1)))
        is_valid = valid_range.mark_valid(tf.gather(observation, indices, axis=1))
        is_valid = tf.reduce_all(is_valid, 1, keepdims=True)
        return {"action": tf.where(is_valid, compute_action(observation), np.nan)}

    input_spec = tf.TensorSpec([None, bounds.shape[1]], name="observation")
    return tf.function(serve_actions, autograph=False).get_concrete_function(input_spec)


def save_with_valid_range(model: tf.Module, spec: PolicySpec, directory: Path) -> None:
    """Saves a loaded SavedModel to `directory`, with its valid range replaced by that of `spec`."""
    signature = model.signatures["serving_default"]
    if hasattr(model, "bounds"):
        model.bounds.assign(np.array(spec.valid_range))
    else:  # The graph of a format 1 policy has no input validation.
        policy, model = signature, tf.Module()
        model.weights = [*policy.variables]
        model.bounds = tf.Variable(np.array(spec.valid_range), trainable=False)
        signature = trace_serving_function(
            lambda windows: policy(observation=windows)["action"], model.bounds, spec.used_indices
        )
    tf.saved_model.save(model, str(directory), {"serving_default": signature})
