"""Times model rollouts and fitting at the paper's sizes, against an eager Keras loop.

The `share` column is the throughput as a fraction of that of large matrix products.
"""

import functools

import keras
import pandas as pd
import tensorflow as tf

from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.dynamics.ensemble import Ensemble
from metrpo_tf.dynamics.sampling import step_rand

from .programs import ProgramBuilder
from .sizes import SEED, build_initialized_agent
from .timing import MATMUL_FLOP, Job, build_matmul_job, measure_median_seconds, measure_seconds

ROUND_COUNT, ROLLOUT_COUNT, FIT_STEPS = 7, 500, 10


def build_eager_rollout_job(agent: Agent, initial_states: tf.Tensor) -> Job:
    """Returns a naive implementation of the rollouts: K eager Keras models, each on every row."""
    task, ensemble, reward_function = agent.task, agent.ensemble, agent.task.reward
    assert reward_function and isinstance(ensemble, Ensemble)
    members = [
        keras.Sequential(
            [keras.layers.Dense(1024, "relu") for _ in range(2)]
            + [keras.layers.Dense(task.observation_size)]
        )
        for _ in range(ensemble.members)
    ]

    def generate_rollouts() -> tf.Tensor:
        states, returns = initial_states, 0.0
        for _ in range(task.horizon):
            means = agent.policy.mean_layers(states)
            actions = tf.clip_by_value(means + tf.random.normal(means.shape), -1.0, 1.0)
            inputs = ensemble.input_normalizer.normalize(tf.concat([states[:, 1:], actions], -1))
            outputs = tf.stack([member(inputs) for member in members], 1)
            member_indices = tf.random.uniform([ROLLOUT_COUNT], 0, len(members), tf.int32)
            selected_outputs = tf.gather(outputs, member_indices, batch_dims=1)
            deltas = ensemble.target_normalizer.denormalize(selected_outputs)
            returns += reward_function(states, actions, states + deltas)
            states += deltas
        return returns

    return generate_rollouts


def run_benchmark() -> pd.DataFrame:
    jobs, flop = {"matrix product": build_matmul_job()}, {"matrix product": float(MATMUL_FLOP)}
    for precision in "bfloat16", "float32":
        bindings = [f"Ensemble.bfloat16 = {precision == 'bfloat16'}"]
        agent = build_initialized_agent(["paper/half_cheetah.gin"], bindings)
        builder = ProgramBuilder(agent)
        for program in builder.build_rollouts(step_rand), builder.build_fit(FIT_STEPS):
            name = f"{program.name}, {precision}"
            jobs[name] = functools.partial(program.function, *program.arguments)
            flop[name] = program.flop
    jobs["plain loop"] = build_eager_rollout_job(agent, agent.starts.sample(ROLLOUT_COUNT, SEED))
    flop["plain loop"] = flop["step_rand, float32"]
    for job in jobs.values():
        measure_seconds(job)  # Warm-up, which includes compilation.
    table = pd.DataFrame({"seconds": measure_median_seconds(jobs, ROUND_COUNT)})
    table["gflops"] = pd.Series(flop) / table.seconds / 1e9
    table["share"] = table.gflops / table.gflops["matrix product"]
    return table.rename_axis("what").reset_index()
