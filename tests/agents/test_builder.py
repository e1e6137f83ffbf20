import keras
import pytest
import tensorflow as tf
from builders import build_small_agent

from metrpo_tf.agents.builder import AgentBuilder, ModelFreeBuilder
from metrpo_tf.errors import UserError
from metrpo_tf.tasks.task import Task


@pytest.mark.parametrize("device", ["GPU:7", "CPU:2", "abacus"])
def test_unusable_device_is_rejected(device):
    with pytest.raises(UserError, match=device) as raised:
        build_small_agent("Cliff-v0", f"Agent.device = '{device}'")
    cause = raised.value.__cause__ or raised.value.__context__.__cause__
    assert " ".join(str(cause).split()) in raised.value.message


def test_py_function_reward_is_rejected():
    def compute_reward(observation, action, next_observation):
        return tf.ensure_shape(tf.numpy_function(abs, [action[:, 0]], tf.float32), action.shape[:1])

    with pytest.raises(UserError, match="Task.reward.*tf.py_function"):
        AgentBuilder().build_agent(Task(env="Cliff-v0", reward=compute_reward))


def test_mixed_precision_is_rejected():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        with pytest.raises(UserError, match="mixed_float16"):
            AgentBuilder().build_agent(Task(env="Cliff-v0"))
    finally:
        keras.config.set_dtype_policy("float32")


@pytest.mark.parametrize(
    ("binding", "setting"),
    [("SinglePath.twins = True", "twins"), ("Agent.estimator = @Vine", "Vine")],
)
def test_bptt_rejects_multiple_rollouts_per_start_state(binding, setting):
    with pytest.raises(UserError, match=f"BPTT.*{setting}"):
        build_small_agent("Cliff-v0", "Agent.optimizer = @BPTT", binding)


def test_model_free_rejects_off_policy_exploration():
    with pytest.raises(UserError, match="Collector.exploration = @PolicyNoise"):
        ModelFreeBuilder().build_agent(Task(env="Cliff-v0"))
