import json
import sys

import gymnasium as gym
import numpy as np
import pytest
from builders import build_small_agent, generate_transitions
from gymnasium import spaces
from launching import run_command
from systems import register_spaces
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from metrpo_tf import load_policy
from metrpo_tf.serving.saved_model import PolicyWriter
from metrpo_tf.tasks.space_serialization import (
    deserialize_space,
    generate_column_names,
    serialize_space,
)

NESTED_SPACE = spaces.Dict(
    [
        ("z", spaces.Box(-np.inf, np.array([[1, np.inf], [2, 3]]), dtype=np.float64)),
        ("mode", spaces.Discrete(3, start=1)),
        ("a", spaces.Tuple([spaces.Box(5, 6, ()), spaces.MultiBinary(2)])),
        ("gears", spaces.MultiDiscrete([2, 3])),
    ]
)


def save_untrained_policy(agent, path):
    agent.add_episodes([generate_transitions(agent.task, 10)])
    PolicyWriter(agent, "").save(path, None)


@pytest.fixture(scope="module")
def saved_agent(tmp_path_factory):
    """An agent with bfloat16 models on a second device, and the path of its SavedModel."""
    agent = build_small_agent("EdgeCase-v0", "Agent.device = 'CPU:1'", "Ensemble.bfloat16 = True")
    save_untrained_policy(agent, path := tmp_path_factory.mktemp("policy") / "1")
    return agent, path


@pytest.mark.slow
def test_saved_model_runs_with_only_tensorflow(saved_agent):
    script = """
import json, sys
sys.modules.update(metrpo_tf=None, tensorflow_probability=None)
import tensorflow as tf
tf.config.set_soft_device_placement(False)
serve = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
print(json.dumps(serve(observation=tf.constant(json.loads(sys.argv[2])))["action"].numpy().tolist()))
"""
    (agent, path), observations = saved_agent, [[x, 7.0] for x in (-1e3, -1.0, 0.0, 0.5, 1e3)]
    result = run_command(sys.executable, "-c", script, path, json.dumps(observations))
    means = agent.policy(np.float32(observations)).mean().numpy().clip(-1, 1)
    np.testing.assert_allclose(json.loads(result.stdout), [0.3, 20] + [0.4, 10] * means, 1e-5)


@pytest.mark.slow
def test_graph_has_no_xla_bfloat16_or_device_placement(saved_agent):
    graph = SavedModel.FromString((saved_agent[1] / "saved_model.pb").read_bytes()).meta_graphs[0]
    functions = graph.graph_def.library.function
    nodes = [*graph.graph_def.node, *(node for function in functions for node in function.node_def)]
    assert "Tanh" in {node.op for node in nodes}
    assert "Xla" not in str(graph) and "BFLOAT16" not in str(nodes) and "CPU:1" not in str(graph)


@pytest.mark.slow
def test_predict_maps_nested_observations_to_matrix_actions(tmp_path):
    agent = build_small_agent(register_spaces("Mixed-v0", NESTED_SPACE, spaces.Box(2, 3, (2, 3))))
    save_untrained_policy(agent, tmp_path / "1")
    policy, batch_space = load_policy(tmp_path), gym.vector.utils.batch_space(NESTED_SPACE, 3)
    assert policy.observation_space == NESTED_SPACE
    batch_space.seed(0)
    batch = batch_space.sample()
    observations = gym.vector.utils.iterate(batch_space, batch)
    for observation, batch_action in zip(observations, policy.predict(batch)[0], strict=True):
        mean = agent.policy(agent.task.flatten_observation(observation)[None]).mean().numpy()
        expected = 2.5 + mean.reshape(2, 3) / 2
        np.testing.assert_allclose(batch_action, expected, 1e-5)
        np.testing.assert_allclose(policy.predict(observation)[0], expected, 1e-5)


def test_nested_space_round_trips_through_json():
    text = json.dumps(serialize_space(NESTED_SPACE), allow_nan=False)
    space = deserialize_space(json.loads(text))
    assert (space, list(space)) == (NESTED_SPACE, ["z", "mode", "a", "gears"])


def test_nested_space_column_names_follow_flattening_order():
    names = generate_column_names(NESTED_SPACE, "o")
    assert (len(names), names[3:5], names[7]) == (15, ["o.z[3]", "o.mode[0]"], "o.a.0[0]")
