"""Builds an agent from the component classes that are bound in gin."""

import functools
from collections.abc import Callable, Sequence
from typing import Annotated, Protocol

import numpy as np
import tensorflow as tf

from metrpo_tf.agents.base import BaseAgent
from metrpo_tf.agents.behavior_cloning import CloningSelector
from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.agents.model_free import ModelFreeAgent
from metrpo_tf.agents.policy_selection import StoppingRule
from metrpo_tf.agents.validators import EnsembleJudge
from metrpo_tf.collection.collector import Collector
from metrpo_tf.collection.deployment import Deployment
from metrpo_tf.collection.early_reset import EarlyReset
from metrpo_tf.collection.exploration import PolicyNoise
from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.function_validation import check_functions
from metrpo_tf.data.transitions import Transitions
from metrpo_tf.device import select_device, use_device
from metrpo_tf.dynamics.ensemble import Ensemble
from metrpo_tf.dynamics.reward import LearnedReward
from metrpo_tf.dynamics.termination import LearnedTermination
from metrpo_tf.dynamics.trainers import EarlyStopping
from metrpo_tf.dynamics.world_model import WorldModel
from metrpo_tf.errors import UserError
from metrpo_tf.optimizers.advantages import Estimator
from metrpo_tf.optimizers.critic import Critic
from metrpo_tf.optimizers.on_policy import RealPath
from metrpo_tf.optimizers.single_path import SinglePath
from metrpo_tf.optimizers.trpo import TRPO
from metrpo_tf.policy import Policy
from metrpo_tf.protocols import (
    DynamicsEnsemble,
    InitialStateSampler,
    ModelTrainer,
    PolicyOptimizer,
    PolicySelector,
    PolicyValidator,
    RolloutEstimator,
)
from metrpo_tf.randomness import Stream, create_generator
from metrpo_tf.rollouts.bonus import DisagreementBonus
from metrpo_tf.rollouts.generator import Imagination
from metrpo_tf.rollouts.initial_states import ResetStarts
from metrpo_tf.rollouts.safe_start import SafeStart
from metrpo_tf.settings import Natural, check_attributes, configurable_as, implements
from metrpo_tf.tasks.spec import TaskSpec
from metrpo_tf.tasks.task import Task

# The constructor signature of each replaceable component.
_Rng = np.random.Generator
_NewEnsemble = Callable[[TaskSpec], DynamicsEnsemble]
_NewTrainer = Callable[[DynamicsEnsemble, Dataset], ModelTrainer]
_NewSampler = Callable[[Task, Dataset, _Rng], InitialStateSampler]
_NewEstimator = Callable[[Imagination, InitialStateSampler, _Rng], RolloutEstimator]
_NewOptimizer = Callable[[Policy, Estimator], PolicyOptimizer]
_NewValidator = Callable[[Imagination, InitialStateSampler, Collector, _Rng], PolicyValidator]
_NewSelector = Callable[[Deployment], PolicySelector]


class Builder(Protocol):
    """The interface of the class that is bound to `Run.agent`."""

    def build_agent(self, task: Task, logs: Sequence[Transitions] = ()) -> BaseAgent:
        """Returns a new agent for `task`, with the offline episodes `logs` in its dataset."""


@configurable_as("Agent")
class AgentBuilder:
    """The ME-TRPO agent: its seed, its device, and the class of each component.

    Args:
        seed: Random seed. All random draws derive from it.
        device: TensorFlow device, such as 'CPU:0'. With None, the first GPU, or else the CPU.
        eager: Eager execution. If True, nothing is compiled, so a debugger or `print` shows tensor
            values.
        ensemble: Dynamics ensemble class.
        fitter: Model trainer class. It fits the ensemble to the real transitions.
        separate_reward: Separate reward model. If True and the task has no reward function,
            `LearnedReward` predicts the reward. If False, the ensemble does.
        starts: Initial-state sampler class. It provides the start states of model rollouts.
        estimator: Advantage estimator class. It also generates each update's model rollouts.
        optimizer: Policy optimiser class.
        judge: Policy validator class. It scores a candidate policy.
        stopping_rule: Policy selector class. It runs an iteration's policy updates, and uses the
            validation scores to select the policy to deploy.
    """

    def __init__(
        self,
        *,
        seed: Natural = 0,
        device: str | None = None,
        eager: bool = False,
        ensemble: Annotated[_NewEnsemble, implements(DynamicsEnsemble)] = Ensemble,
        fitter: Annotated[_NewTrainer, implements(ModelTrainer)] = EarlyStopping,
        separate_reward: bool = False,
        starts: Annotated[_NewSampler, implements(InitialStateSampler)] = ResetStarts,
        estimator: Annotated[_NewEstimator, implements(RolloutEstimator)] = SinglePath,
        optimizer: Annotated[_NewOptimizer, implements(PolicyOptimizer)] = TRPO,
        judge: Annotated[_NewValidator, implements(PolicyValidator)] = EnsembleJudge,
        stopping_rule: Annotated[_NewSelector, implements(PolicySelector)] = StoppingRule,
    ) -> None:
        self.seed, self.device, self.eager = seed, select_device(device), eager
        self.create_optimizer, self._create_selector = optimizer, stopping_rule
        self._create_ensemble, self._create_trainer = ensemble, fitter
        self._create_sampler, self._create_estimator = starts, estimator
        self._create_validator, self._separate_reward = judge, separate_reward

    def build_agent(self, task: Task, logs: Sequence[Transitions] = ()) -> Agent:
        """Returns a new agent for `task`, with the offline episodes `logs` in its dataset."""
        create_rng = functools.partial(create_generator, self.seed)
        with use_device(self.device, self.eager):
            data, policy = Dataset(task), Policy(task, create_rng(Stream.WEIGHTS))
            collector = Collector(task, policy, self.seed)
            if logs and collector.controller:
                raise UserError(
                    "Collector.controller cannot be combined with logs, because the initial policy "
                    "is cloned from the logs. Remove Collector.controller."
                )
            if task.uses_py_function and not tf.config.functions_run_eagerly():
                raise UserError(
                    "Task.reward and Task.termination are compiled, so they cannot use "
                    "tf.py_function or tf.numpy_function. Use TensorFlow operations, or omit them."
                )
            logged_rows = data.add_logs(logs) if logs else None

            ensemble = self._create_ensemble(task)
            check_attributes("Agent.ensemble", ensemble, DynamicsEnsemble)
            trainer, termination = self._create_trainer(ensemble, data), None
            if not task.termination:
                termination = LearnedTermination(task, create_rng(Stream.TERMINATION))
            reward_model = None
            if self._separate_reward and not task.reward:
                reward_model = LearnedReward(task, create_rng(Stream.REWARD))
            world_model = WorldModel(
                task, ensemble, termination, data.external_buffer, reward_model
            )

            safe_start = None
            if logs or collector.controller or not task.has_env:
                safe_start = SafeStart(world_model, data, policy)
            # A system that limits exploration must not be led to unknown states.
            may_explore = collector.is_unconstrained and not safe_start
            configured_bonus = DisagreementBonus(ensemble)
            bonus = configured_bonus if may_explore and configured_bonus.initial_weight else None
            generator = Imagination(world_model, policy, [safe_start] if safe_start else [], bonus)
            sampler = self._create_sampler(task, data, create_rng(Stream.RESETS))
            estimator = self._create_estimator(generator, sampler, create_rng(Stream.CRITIC))
            optimizer = self.create_optimizer(policy, estimator)
            critic = getattr(estimator, "baseline", None)
            if may_explore and isinstance(critic, Critic):
                collector.early_reset = EarlyReset(task, data, critic)

            rng, deployment = create_rng(Stream.VALIDATION), collector.deployment
            validator = self._create_validator(generator, sampler, collector, rng)
            check_attributes("Agent.judge", validator, PolicyValidator)
            selector = self._create_selector(deployment)
            if safe_start:
                rng = create_rng(Stream.IMPROVEMENT)
                selector = CloningSelector(selector, safe_start, deployment, data, estimator, rng)

            agent = Agent(
                task=task,
                seed=self.seed,
                device=self.device,
                eager=self.eager,
                data=data,
                policy=policy,
                collector=collector,
                optimizer=optimizer,
                world_model=world_model,
                ensemble=ensemble,
                termination=termination,
                reward_model=reward_model,
                fitter=trainer,
                imagination=generator,
                starts=sampler,
                estimator=estimator,
                judge=validator,
                stopping_rule=selector,
                safe_start=safe_start,
                bonus=bonus,
                pending_checks=[functools.partial(check_functions, task)],
            )
            agent.update_normalizers(logged_rows)
            return agent


@configurable_as("ModelFree")
class ModelFreeBuilder:
    """Model-free, on-policy baseline: one policy update on each iteration's real episodes.

    It uses `Agent.seed`, `Agent.device`, `Agent.eager` and `Agent.optimizer`, and no other `Agent`
    setting. The first iteration takes random actions, and only initialises the normalisers.
    """

    def build_agent(self, task: Task, logs: Sequence[Transitions] = ()) -> ModelFreeAgent:
        """Returns a new agent for `task`. `logs` must be empty."""
        builder = AgentBuilder()
        create_rng = functools.partial(create_generator, builder.seed)
        with use_device(builder.device, builder.eager):
            data, policy = Dataset(task), Policy(task, create_rng(Stream.WEIGHTS))
            collector = Collector(task, policy, builder.seed, on_policy=True)
            if not isinstance(collector.exploration, PolicyNoise):
                raise UserError(
                    "ModelFree is on-policy, so it needs Collector.exploration = @PolicyNoise, not "
                    f"@{type(collector.exploration).__name__}. variants/model_free.gin sets it."
                )
            if logs or not collector.is_unconstrained:
                raise UserError(
                    "ModelFree is on-policy, so it cannot be used with logs, Collector.controller "
                    "or Collector.max_noise."
                )
            estimator = RealPath(task, data, policy, collector.steps, create_rng(Stream.CRITIC))
            return ModelFreeAgent(
                task=task,
                seed=builder.seed,
                device=builder.device,
                eager=builder.eager,
                data=data,
                policy=policy,
                collector=collector,
                optimizer=builder.create_optimizer(policy, estimator),
                estimator=estimator,
            )
