"""JSON serialisation of Gymnasium spaces, for run manifests and exported policies."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium import spaces

from metrpo_tf.tasks.spaces import CompositeSpace, iterate_leaf_spaces, iterate_subspaces

_LEAF_CLASSES = spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary


def serialize_space(space: gym.Space) -> dict[str, Any]:
    """Returns a JSON-compatible description of `space`, with None for infinite bounds."""
    if isinstance(space, CompositeSpace):
        parts = [[key, serialize_space(subspace)] for key, subspace in iterate_subspaces(space)]
        return {"type": "Dict" if isinstance(space, spaces.Dict) else "Tuple", "parts": parts}
    if isinstance(space, spaces.Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"type": "MultiDiscrete", "nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.array(space.n).tolist()}
    box = space if isinstance(space, spaces.Box) else spaces.flatten_space(space)
    assert isinstance(box, spaces.Box)
    low, high = (np.where(np.isfinite(x), x, np.array(None)) for x in (box.low, box.high))
    return {"type": "Box", "dtype": box.dtype.name, "low": low.tolist(), "high": high.tolist()}


def deserialize_space(description: dict[str, Any]) -> gym.Space:
    """Inverts `serialize_space`. Unlisted types, such as `Text`, become their flattened `Box`."""
    fields = dict(description)
    type_name = fields.pop("type")
    if type_name in ("Dict", "Tuple"):
        parts = [(key, deserialize_space(part)) for key, part in fields["parts"]]
        return (
            spaces.Dict(parts) if type_name == "Dict" else spaces.Tuple([part for _, part in parts])
        )
    if type_name == "Box":
        for name, infinity in ("low", -np.inf), ("high", np.inf):
            bound = np.array(fields[name], object)
            bound[bound == np.array(None)] = infinity
            fields[name] = bound.astype(fields["dtype"])
    return {cls.__name__: cls for cls in _LEAF_CLASSES}[type_name](**fields)


def generate_column_names(space: gym.Space, name: str) -> list[str]:
    """Returns a name for each column of a flattened value, such as `observation.joints[2]`."""
    leaves = iterate_leaf_spaces(space, name)
    return [f"{path}[{index}]" for path, leaf in leaves for index in range(spaces.flatdim(leaf))]
