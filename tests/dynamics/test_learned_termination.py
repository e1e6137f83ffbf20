import numpy as np
import pytest
from builders import build_small_agent, generate_transitions

from metrpo_tf.dynamics.termination import LearnedTermination
from metrpo_tf.tasks.task import Task


def test_no_state_is_terminal_before_first_real_termination():
    task = Task(env="EdgeCase-v0")
    termination = LearnedTermination(task, np.random.default_rng(0))
    termination.state()["network"]["weights"][-1].assign([100.0])  # All logits are positive.
    rows = generate_transitions(task, 20)
    termination.update_normalizers(rows)
    assert not np.any(termination.predict_termination(rows.next_observation))
    termination.update_normalizers(rows._replace(terminated=np.float32(np.arange(20) == 19)))
    assert np.all(termination.predict_termination(rows.next_observation))


@pytest.mark.slow
def test_classifier_learns_termination_threshold():
    agent = build_small_agent("InvertedPendulum-v5", "Collector.steps = 1500")
    agent.add_episodes(agent.collector.collect_episodes(agent.data, 1500))
    agent.termination.fit(agent.data, np.random.default_rng(0))
    states = np.zeros((4, 4), np.float32)
    states[:, 1] = [-0.3, -0.1, 0.1, 0.3]  # An episode terminates at a pole angle beyond 0.2.
    terminated = agent.termination.predict_termination(states)
    assert terminated.numpy().tolist() == [True, False, False, True]
