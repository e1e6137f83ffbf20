"""Compares policy optimisers and gradient estimators on one fixed dynamics ensemble.

python benchmarks/same_models.py swimmer 31
"""

import argparse
import time
from collections.abc import Sequence
from pathlib import Path

import figure_runs
import gin
import keras
import numpy as np
import pandas as pd
import tensorflow as tf
from paths import RESULTS_DIRECTORY

from metrpo_tf.agents.builder import AgentBuilder, ModelFreeBuilder
from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.collection.driver import compute_returns
from metrpo_tf.config import parsing
from metrpo_tf.device import compiled
from metrpo_tf.optimizers.bptt import compute_pathwise_gradient
from metrpo_tf.optimizers.single_path import SinglePath
from metrpo_tf.optimizers.vpg import compute_likelihood_ratio_gradient
from metrpo_tf.tasks.task import Task

ROLLOUT_COUNT = 200
# Each method's overlays and number of start states. Vine has four branches per start state, so all
# methods learn from the same number of model steps.
METHODS = {
    "trpo": ([], ROLLOUT_COUNT),
    "vine": (["variants/vine.gin"], ROLLOUT_COUNT // 4),
    "vpg": (["variants/vpg.gin"], ROLLOUT_COUNT),
    "bptt": (["variants/bptt.gin"], ROLLOUT_COUNT),
}
REAL_STEPS, UPDATE_COUNT, EVAL_INTERVAL, ESTIMATE_COUNT = 60_000, 200, 10, 200


class FixedEnsemble:
    """An ensemble of figures.gin's size, fitted once to `REAL_STEPS` steps of model-free TRPO."""

    def __init__(self, task: str, seed: int) -> None:
        self._preset, self._seed = f"paper/{task}.gin", seed
        self._configure_gin(*figure_runs.METHODS["model-free"])
        model_free_agent, self._episodes = ModelFreeBuilder().build_agent(Task()), []
        while model_free_agent.data.step_count < REAL_STEPS:
            self._episodes += model_free_agent.train_iteration(REAL_STEPS)[0]
        agent = self._build_unfitted_agent("trpo")
        agent.fit_models()
        self._weights = [x.numpy() for x in keras.tree.flatten(agent.ensemble.state())]

    def build_agent(self, method: str, *bindings: str) -> Agent:
        """Returns an agent with the fitted ensemble and an untrained policy."""
        agent = self._build_unfitted_agent(method, *bindings)
        variables = keras.tree.flatten(agent.ensemble.state())
        for variable, value in zip(variables, self._weights, strict=True):
            variable.assign(value)
        return agent

    def _build_unfitted_agent(self, method: str, *bindings: str) -> Agent:
        overlays, start_count = METHODS[method]
        self._configure_gin(
            [figure_runs.SIZE_OVERLAY, *overlays],
            [f"SinglePath.rollouts = {start_count}", *bindings],
        )
        agent = AgentBuilder().build_agent(Task())
        agent.add_episodes(self._episodes)
        return agent

    def _configure_gin(self, overlays: Sequence[str], bindings: Sequence[str]) -> None:
        gin.clear_config()
        parsing.configure([self._preset, *overlays], [f"Agent.seed = {self._seed}", *bindings])


def record_learning_curve(agent: Agent) -> pd.DataFrame:
    """Updates the policy without early stopping or rollback. Returns one row per evaluation.

    The `seconds` column is the CPU time of the update before the evaluation.
    """
    rows, seconds = [], np.nan
    for update in range(UPDATE_COUNT + 1):
        if update % EVAL_INTERVAL == 0:
            parameters = agent.policy.get_parameters()
            agent.deployment.deploy(parameters)
            model_return = agent.judge.score_policy(parameters).imagined_return
            eval_return = np.mean(compute_returns(agent.evaluate_policy(10)))
            rows.append((update, seconds, model_return, eval_return))
        start_time = time.process_time()
        float(agent.optimizer.update(tf.constant([0, update]))["sampled_return"])
        seconds = time.process_time() - start_time
    return pd.DataFrame(rows, columns=["updates", "seconds", "imagined_return", "eval_return"])


def sample_gradients(agent: Agent, pathwise: bool) -> np.ndarray:
    """Returns estimates `[ESTIMATE_COUNT, P]` of the gradient of the return.

    Args:
        pathwise: If True, backpropagates through the models. Otherwise uses the likelihood-ratio
            estimator, with advantages that are not standardised.
    """
    estimator = agent.estimator
    assert isinstance(estimator, SinglePath)

    @compiled
    def estimate_gradient(seed: tf.Tensor) -> tf.Tensor:
        batch = estimator.generate_rollouts(seed)
        if pathwise:
            return compute_pathwise_gradient(estimator, batch)
        samples = batch.to_samples(batch.advantage)
        return agent.imagination.horizon * compute_likelihood_ratio_gradient(agent.policy, samples)

    gradients = [estimate_gradient(tf.constant([1, seed])) for seed in range(ESTIMATE_COUNT + 1)]
    # The first call only serves to fit the baseline to this policy.
    return np.stack(gradients[1:])


def compare_gradient_estimators(ensemble: FixedEnsemble) -> pd.DataFrame:
    """Returns the variance of each gradient estimator, and its agreement with single path.

    `variance_over_signal` is the total variance over the squared norm of the mean gradient.
    `gap_over_expected` is the squared distance between the estimator's mean and single path's,
    over the value that sampling error alone would give.
    """
    estimates = {}
    for method in "trpo", "vine", "bptt":
        agent = ensemble.build_agent(method, "Imagination.sampling = @step_rand")
        estimates[method] = sample_gradients(agent, pathwise=method == "bptt")
    reference = estimates["trpo"].astype(np.float64)
    reference_mean, reference_variance = reference.mean(0), reference.var(0).sum()
    squared_norm = np.sum(reference_mean**2) - reference_variance / ESTIMATE_COUNT
    rows = []
    for method, gradients in estimates.items():
        variance = gradients.astype(np.float64).var(0).sum()
        squared_distance = np.sum((gradients.mean(0) - reference_mean) ** 2)
        expected_squared_distance = (variance + reference_variance) / ESTIMATE_COUNT
        rows.append((method, variance / squared_norm, squared_distance / expected_squared_distance))
    return pd.DataFrame(rows, columns=["method", "variance_over_signal", "gap_over_expected"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=figure_runs.MAIN_TASKS)
    parser.add_argument("seed", type=int)
    parser.add_argument("--results", type=Path, default=RESULTS_DIRECTORY / "same-models")
    args = parser.parse_args()
    ensemble = FixedEnsemble(args.task, args.seed)
    tables = {method: record_learning_curve(ensemble.build_agent(method)) for method in METHODS}
    if args.seed == figure_runs.SEEDS[0]:
        tables["variance"] = compare_gradient_estimators(ensemble)
    for name, table in tables.items():
        output_path = args.results / name / f"{args.task}-{args.seed}.csv"
        output_path.parent.mkdir(parents=True, exist_ok=True)
        table.to_csv(output_path, index=False, float_format="%.4g")


if __name__ == "__main__":
    main()
