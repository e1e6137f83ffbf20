import json

import numpy as np
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from metrpo_tf.tasks.space_serialization import (
    deserialize_space,
    generate_column_names,
    serialize_space,
)

NESTED_SPACE = Dict(joints=Box(0, 1, (2,)), switches=Tuple([Discrete(2), Box(0, 1, ())]))


@pytest.mark.parametrize(
    "space",
    [
        Box(np.array([-np.inf, 0]), np.array([1, np.inf]), dtype=np.float64),
        Box(-np.inf, np.inf, ()),
        Discrete(3, start=1),
        MultiDiscrete([2, 3]),
        MultiBinary(2),
        NESTED_SPACE,
    ],
    ids=["box", "scalar_box", "discrete", "multi_discrete", "multi_binary", "nested"],
)
def test_space_survives_json_round_trip(space):
    text = json.dumps(serialize_space(space), allow_nan=False)
    assert deserialize_space(json.loads(text)) == space


def test_column_names_include_keys_of_nested_spaces():
    expected = ["joints[0]", "joints[1]", "switches.0[0]", "switches.0[1]", "switches.1[0]"]
    assert generate_column_names(NESTED_SPACE, "x") == [f"x.{name}" for name in expected]
