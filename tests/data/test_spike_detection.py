import numpy as np
import pytest
import tensorflow as tf
from builders import SEED, build_small_agent, generate_transitions

from metrpo_tf.data.spike_detection import SpikeDetector


def test_only_unpredictable_spikes_are_marked():
    rng, time = np.random.default_rng(0), np.arange(2001)
    action = rng.normal(0, 3, 2001).clip(-1, 1)
    columns = {
        "contact": 1e6 + (rng.random(2001) < 0.05) * rng.uniform(1, 9, 2001),
        "velocity after impacts": np.convolve(time % 50 == 9, 0.2 ** np.arange(9))[:2001],
        "constant": np.full(2001, 3.0),
        "noise": rng.normal(size=2001),
        "setpoint": rng.normal(size=21)[time // 100],
        "stored action": np.roll(action, 1),
        "late ramp": np.maximum(time - 1990, 0),
        **{f"phase {k}": time % 4 == k for k in range(4)},
    }
    table, detector = np.column_stack(list(columns.values())), SpikeDetector(len(columns), 1)
    for indices in np.split(time[:-1], 2):
        detector.update(table[indices], action[indices, None], table[indices + 1])
        assert np.array(list(columns))[detector.marked].tolist() == ["contact"]


def test_mark_is_cleared_when_column_becomes_smooth():
    detector, action = SpikeDetector(1, 1), np.zeros((100, 1))
    for values, expected in [(np.arange(101) == 50, True), (np.linspace(0, 3, 101), False)]:
        detector.update(values[:-1, None], action, values[1:, None])
        assert detector.marked[0] == expected


@pytest.mark.slow
def test_networks_ignore_only_spiky_column():
    agent = build_small_agent("EdgeCase-v0", "Ensemble.hidden = (8,)", files=["fast/default.gin"])
    rows = generate_transitions(agent.task, 200)
    rows.observation[:, 0], rows.next_observation[:, 0] = 0, 0
    rows.observation[1::20, 0], rows.next_observation[::20, 0] = 5, 5
    agent.add_episodes([rows])
    agent.ensemble.initialize_weights(SEED)
    assert agent.data.masked_columns == [0]

    def compute_outputs(observation):
        observation, action = tf.constant([observation]), tf.zeros([1, 1, 2])
        model_outputs = agent.ensemble(observation[None], action)[0]
        return np.concatenate([agent.policy(observation).mean(), model_outputs], -1)

    np.testing.assert_array_equal(compute_outputs([5.0, 1.0]), compute_outputs([0.0, 1.0]))
    assert (compute_outputs([0.0, 2.0]) != compute_outputs([0.0, 1.0])).all()
