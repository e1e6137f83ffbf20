"""Times each compiled program, against the time that its matrix products alone would take.

The `limit` column is that lower bound in seconds, and `share` is `limit / seconds`.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import gin
import numpy as np
import pandas as pd
import tensorflow as tf

from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.agents.validators import EnsembleJudge
from metrpo_tf.config import parsing
from metrpo_tf.device import compiled
from metrpo_tf.dynamics import sampling
from metrpo_tf.dynamics.best_weights import BestWeights
from metrpo_tf.dynamics.ensemble import Ensemble
from metrpo_tf.dynamics.trainers import EarlyStopping, WarmStart
from metrpo_tf.optimizers.single_path import SinglePath

from .sizes import SEED, SIZES, build_initialized_agent
from .timing import MATMUL_FLOP, build_matmul_job, measure_median_seconds, measure_seconds

ROUND_COUNT = 3
# Fewer rollouts than in `paper/`, so that a call at the largest size takes only seconds.
REDUCED_ROLLOUT_BINDINGS = "SinglePath.rollouts = 200", "EnsembleJudge.rollouts = 20"
OPTIMIZER_VARIANTS = "vpg", "bptt", "vine"


class Program(NamedTuple):
    name: str
    function: tf.types.experimental.PolymorphicFunction
    arguments: tuple[tf.Tensor, ...]
    flop: float  # Counts only the matrix products that the algorithm requires.


class ProgramBuilder:
    """Builds an agent's programs. Gin must hold the agent's settings when this is constructed."""

    def __init__(self, agent: Agent) -> None:
        # The operation counts depend on the built-in implementations of the components.
        assert isinstance(agent.ensemble, Ensemble) and isinstance(agent.estimator, SinglePath)
        self._agent, self._estimator = agent, agent.estimator
        self._settings = parsing.parse_settings(gin.operative_config_str())
        self._member_count, kernels = agent.ensemble.members, agent.ensemble.network.kernels
        self._member_flop = _count_flop(kernels) / self._member_count
        self._first_layer_flop = _count_flop(kernels[:1]) / self._member_count
        self._policy_flop = _count_flop(agent.policy.parts())
        final_states: tf.Variable = agent.estimator.state()["final_states"]
        self._start_count = final_states.shape[0]
        self._rollout_steps = self._start_count * agent.imagination.horizon

    def build_fit(self, step_count: int) -> Program:
        """Returns `step_count` gradient steps of the model trainer."""
        trainer = self._agent.fitter
        assert isinstance(trainer, EarlyStopping | WarmStart)
        batch_size = int(self._settings[f"{type(trainer).__name__}.batch_size"])
        row_count = self._member_count * batch_size * step_count
        # The gradient with respect to the first layer's input is not needed.
        row_flop = 3 * self._member_flop - self._first_layer_flop
        function = compiled(lambda steps, seed: trainer.train(steps, seed))
        return Program("fit", function, (tf.constant(step_count), SEED), row_count * row_flop)

    def build_validation_loss(self) -> Program:
        """Returns the computation of each member's loss on the validation set."""
        best_weights = BestWeights(self._agent.ensemble, 1000)
        buffer = self._agent.data.validation_buffer
        function = compiled(lambda: best_weights.compute_losses(buffer))
        flop = int(buffer.size) * self._member_count * self._member_flop
        return Program("held-out loss", function, (), flop)

    def build_rollouts(self, mode: sampling.Sampling, uses_all_members: bool = False) -> Program:
        """Returns one batch of model rollouts with the sampling mode `mode`.

        Args:
            uses_all_members: Whether `mode` evaluates every member on each row, instead of one.
        """
        generator = self._agent.imagination
        starts = self._agent.starts.sample(self._start_count, SEED)
        function = compiled(
            lambda x, seed: generator.generate_rollouts(x, seed, sampling=mode).reward
        )
        members_per_step = self._member_count if uses_all_members else 1
        step_flop = self._member_flop * members_per_step + self._policy_flop
        return Program(mode.__name__, function, (starts, SEED), step_flop * self._rollout_steps)

    def build_policy_validation(self) -> Program:
        """Returns the computation of the policy's mean return in each member."""
        validator, parameters = self._agent.judge, self._agent.policy.get_parameters()
        assert isinstance(validator, EnsembleJudge)
        rollout_count = int(self._settings["EnsembleJudge.rollouts"]) * self._member_count
        flop = rollout_count * validator.horizon * (self._member_flop + self._policy_flop)
        return Program("judge", validator.compute_member_scores, (parameters,), flop)

    def build_update(self, name: str = "trpo") -> Program:
        """Returns one policy update, including its rollouts.

        A backward pass counts as two forward passes, and a Fisher-vector product as four.

        Args:
            name: The agent's optimiser: "trpo" or one of `OPTIMIZER_VARIANTS`.
        """
        optimizer, settings = self._agent.optimizer, self._settings
        row_count = self._rollout_steps * self._estimator.rollouts_per_state
        member_passes, policy_passes = 2 if name == "bptt" else 1, 3.0
        if "TRPO.cg_steps" in settings:
            fisher_products = int(settings["TRPO.cg_steps"]) / int(settings["TRPO.fisher_stride"])
            policy_passes += 1 + 4 * fisher_products
        flop = row_count * (member_passes * self._member_flop + policy_passes * self._policy_flop)
        if "Critic.steps" in settings:
            critic_flop = _count_flop(tf.nest.flatten(self._estimator.baseline.state()["network"]))
            fit_row_count = int(settings["Critic.steps"]) * int(settings["Critic.batch_size"])
            flop += critic_flop * (row_count + 3 * fit_row_count)
        # The closure keeps the optimiser alive. A compiled method has only a weak reference to it.
        return Program(name, compiled(lambda seed: optimizer.update(seed)), (SEED,), flop)


def build_programs(
    preset: str, bindings: Sequence[str], stored_steps: int = 0
) -> Iterator[Program]:
    """Yields a preset's programs, followed by the update of each of `OPTIMIZER_VARIANTS`.

    Args:
        stored_steps: The size of the dataset, except for the validation loss and the variants.
    """
    builder = ProgramBuilder(build_initialized_agent([preset], bindings, stored_steps))
    is_paper = preset.startswith("paper/")
    yield builder.build_fit(2 if is_paper else 20)
    yield builder.build_policy_validation()
    yield builder.build_update()
    if is_paper:
        yield ProgramBuilder(build_initialized_agent([preset], bindings)).build_validation_loss()
        for mode in sampling.step_rand, sampling.eps_rand, sampling.one_model:
            yield builder.build_rollouts(mode)
        for mode in sampling.model_mean, sampling.model_med, sampling.model_mean_std:
            yield builder.build_rollouts(mode, uses_all_members=True)
    for name in OPTIMIZER_VARIANTS:
        gin_files = [preset, f"variants/{name}.gin"]
        yield ProgramBuilder(build_initialized_agent(gin_files, bindings)).build_update(name)


def time_program(program: Program) -> tuple[float, float, float]:
    """Returns the seconds of compilation, the seconds of one call, and a call's lower bound."""
    job = functools.partial(program.function, *program.arguments)
    first_call_seconds = measure_seconds(job)
    seconds = measure_median_seconds({"program": job, "matmul": build_matmul_job()}, ROUND_COUNT)
    lower_bound = program.flop / MATMUL_FLOP * seconds["matmul"]
    return first_call_seconds - seconds["program"], seconds["program"], lower_bound


def run_benchmark() -> pd.DataFrame:
    rows = []
    for name, size in SIZES.items():
        for recipe, recipe_bindings in ("paper", REDUCED_ROLLOUT_BINDINGS), ("fast", ()):
            bindings = [*size.to_bindings(), *recipe_bindings]
            for program in build_programs(f"{recipe}/default.gin", bindings, size.stored_steps):
                rows.append((name, recipe, program.name, *time_program(program)))
    table = pd.DataFrame(rows, columns=["size", "recipe", "program", "compile", "seconds", "limit"])
    return table.assign(share=table.limit / table.seconds)


def _count_flop(weights: Sequence[tf.Variable]) -> float:
    """Returns the floating-point operations of multiplying one row by each kernel in `weights`."""
    return 2.0 * sum(np.prod(weight.shape) for weight in weights if len(weight.shape) > 1)
