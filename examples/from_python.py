"""Trains on an environment object from Python, with a preset and no gin file of its own.

python examples/from_python.py [REAL_STEPS]
"""

import sys

import gymnasium as gym

import metrpo_tf

real_steps = int(sys.argv[1]) if sys.argv[1:] else 2400

env = gym.make("Pendulum-v1", g=9.81)
learner = metrpo_tf.Learner(env, "fast/pendulum.gin", settings={"TRPO.max_kl": 0.04})
# The callback stops training once the evaluation return exceeds -150.
policy = learner.train(real_steps, callback=lambda row: (row["eval_return"] or -999) > -150)
action, _ = policy.predict(env.reset(seed=0)[0])

print(f"The first action is {action[0]:.3f}.")
