"""The ME-TRPO agent with each preset family, on a linear-quadratic task with a known optimum."""

from typing import NamedTuple

import keras
import numpy as np
import pytest
from builders import SMALL_FAST, build_small_agent, compute_mean_return
from systems import compute_riccati_return

from metrpo_tf.agents.metrpo import Agent

pytestmark = pytest.mark.slow

DEVICE = "CPU:1"  # Not the default device.
# The fast presets maximise a discounted return, while the Riccati return is undiscounted.
MAX_COST_RATIOS = {"paper": 1.05, "fast": 1.1}


class DeviceRecorder:
    """A `MetricsWriter` that records the device on which a compiled function runs in each phase."""

    def __init__(self, agent):
        self._agent, self.devices = agent, {}

    def write_step(self, phase, metrics):
        if phase not in self.devices:
            scores = self._agent.judge.compute_member_scores(self._agent.policy.get_parameters())
            self.devices[phase] = scores.device


class TrainingResult(NamedTuple):
    agent: Agent
    max_cost_ratio: float
    untrained_return: float
    phase_devices: dict[str, str]


@pytest.fixture(scope="module", params=MAX_COST_RATIOS)
def trained(request):
    bindings, files = ["StoppingRule.max_updates = 150"], []
    if request.param == "fast":
        bindings, files = [*SMALL_FAST, "Task.copies = 10"], ["fast/default.gin"]
    bindings.append(f"Agent.device = '{DEVICE}'")
    agent = build_small_agent("LinearQuadratic-v0", *bindings, files=files)
    untrained_return = compute_mean_return(agent.evaluate_policy(50))
    for _ in range(4):
        agent.train_iteration(10**6)
    agent.train_iteration(10**6, recorder := DeviceRecorder(agent))
    return TrainingResult(agent, MAX_COST_RATIOS[request.param], untrained_return, recorder.devices)


def test_return_approaches_riccati_optimum(trained):
    episodes = trained.agent.evaluate_policy(50)
    optimum = compute_riccati_return(np.stack([episode.observation[0] for episode in episodes]), 20)
    assert trained.untrained_return < 3 * optimum
    assert trained.max_cost_ratio * optimum < compute_mean_return(episodes) <= optimum


def test_variables_are_on_configured_device(trained):
    agent = trained.agent
    buffers = agent.data.training.rows, agent.data.validation.rows, agent.data.episode_starts
    variables = keras.tree.flatten(agent.state()) + [buffer.table for buffer in buffers]
    assert agent.device == DEVICE
    assert {variable.device[-5:] for variable in variables} == {DEVICE}


def test_phases_run_on_configured_device(trained):
    devices = {phase: device[-5:] for phase, device in trained.phase_devices.items()}
    assert devices == {"fit": DEVICE, "improve": DEVICE}
