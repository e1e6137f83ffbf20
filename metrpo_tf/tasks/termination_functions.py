"""Termination functions of Gymnasium's v5 locomotion tasks, for next observations `[..., F]`.

There are no matching reward functions. The rewards of these tasks depend on the displacement during
a step, which is not observed, so they are learned.
"""

import gin

from metrpo_tf.tasks.arrays import Array


@gin.register
def hopper_fell(observation: Array, action: Array, next_observation: Array) -> Array:
    """Terminates on the torso's height (column 0) or pitch (column 1)."""
    return (next_observation[..., 0] <= 0.7) | (abs(next_observation[..., 1]) >= 0.2)


@gin.register
def walker_fell(observation: Array, action: Array, next_observation: Array) -> Array:
    """Terminates on the torso's height (column 0) or pitch (column 1)."""
    return (abs(next_observation[..., 0] - 1.4) >= 0.6) | (abs(next_observation[..., 1]) >= 1.0)


@gin.register
def ant_fell(observation: Array, action: Array, next_observation: Array) -> Array:
    """Terminates when the torso's height (column 0) leaves [0.2, 1]."""
    return abs(next_observation[..., 0] - 0.6) > 0.4


@gin.register
def humanoid_fell(observation: Array, action: Array, next_observation: Array) -> Array:
    """Terminates when the torso's height (column 0) leaves (1, 2)."""
    return abs(next_observation[..., 0] - 1.5) >= 0.5
