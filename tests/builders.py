"""Factories for small agents, policies and data."""

import ast

import gin
import numpy as np
import systems  # noqa: F401
import tensorflow as tf

from metrpo_tf.agents.builder import AgentBuilder
from metrpo_tf.config import parsing
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.policy import Policy
from metrpo_tf.tasks.task import Task

SEED = tf.constant([1, 2])

# The paper's algorithm at a size that trains in seconds.
SMALL = [
    "Task.copies = 10",
    "Collector.steps = 300",
    "Ensemble.hidden = (32, 32)",
    "EarlyStopping.batch_size = 64",
    "EarlyStopping.max_passes = 60",
    "Policy.hidden = (8,)",
    "SinglePath.steps = 2000",
    "EnsembleJudge.rollouts = 20",
    "StoppingRule.max_updates = 20",
]
SMALL_FAST = [
    "Collector.first_steps = 300",
    "Collector.steps = 100",
    "Ensemble.hidden = (32, 32)",
    "Policy.hidden = (16,)",
    "Critic.hidden = (32, 32)",
    "SinglePath.steps = 3000",
]
# For tests that do not check learning. Compilation would take far longer than these few steps.
UNCOMPILED = [
    "Agent.eager = True",
    "EarlyStopping.max_passes = 1",
    "WarmStart.steps = 1",
    "LearnedTermination.steps = 2",
    "LearnedReward.steps = 2",
    "Critic.steps = 2",
    "Imagination.horizon = 3",
    "TRPO.cg_steps = 2",
    "StoppingRule.max_updates = 1",
    "AveragingRule.updates = 1",
    "EnsembleJudge.horizon = 3",
]


def parse_bindings(bindings):
    """Literal gin bindings as `Learner`'s settings."""
    return {name: ast.literal_eval(x) for name, x in (b.split(" = ") for b in bindings)}


def build_small_agent(env, *bindings, files=()):
    gin.clear_config()
    parsing.configure(files, [*(() if files else SMALL), *bindings])
    return AgentBuilder().build_agent(Task(env=env))


def build_random_policy(env, seed=0, hidden=(4,), **settings):
    """A policy with random parameters. A new policy's output layer is almost zero."""
    rng = np.random.default_rng(seed)
    policy = Policy(Task(env=env), rng, hidden=hidden, **settings)
    policy.assign(tf.constant(rng.normal(0, 0.5, policy.get_parameters().shape), tf.float32))
    policy.deployed.assign(policy.get_parameters())
    return policy


def generate_transitions(task, count, seed=0):
    rng = np.random.default_rng(seed)
    shapes = [(task.observation_size,), (task.action_size,), (), (task.observation_size,)]
    fields = [rng.normal(size=(count, *shape)).astype(np.float32) for shape in shapes]
    return Transitions(*fields, np.zeros(count, np.float32))


def compute_mean_return(episodes):
    return np.mean([episode.reward.sum() for episode in episodes])


def compute_numerical_jacobian(function, theta, step=1e-5):
    """The Jacobian, with parameters last."""
    perturbations = step * np.eye(len(theta))
    return np.stack(
        [(function(theta + d) - function(theta - d)) / (2 * step) for d in perturbations], -1
    )
