"""Finds settings that a constructor reads, but that have no effect given the other settings."""

import copy
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import gin

from metrpo_tf.agents.base import BaseAgent
from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.dynamics.gaussian import GaussianEnsemble
from metrpo_tf.optimizers.bptt import BPTT
from metrpo_tf.optimizers.single_path import SinglePath
from metrpo_tf.optimizers.vine import Vine
from metrpo_tf.optimizers.vpg import VPG
from metrpo_tf.settings import CLASSES, SETTINGS

# Presets bind these keys, so a user who binds only the disabling setting is warned too.
_DISABLED_BY = {
    "Dataset.mute_spikes": "Policy.normalize_inputs",
    "SinglePath.warm_up": "SinglePath.discount",
}
_MODEL_BASED_SETTINGS = (
    "Agent.ensemble Agent.fitter Agent.starts Agent.estimator Agent.judge Agent.stopping_rule "
    "Task.reward Task.termination Task.hidden_columns Policy.std_decay Trials.every Trials.after "
    "Run.check_new_steps Agent.separate_reward"
)
_DISAGREEMENT_SETTINGS = "SinglePath.caution SafeStart.doubt_penalty DisagreementBonus.weight"
_HORIZON_SETTINGS = "Collector.first_horizon Collector.horizon_growth"
_COLLECTION_SETTINGS = (
    "Run.real_steps Run.target_return Collector.steps Collector.first_steps Trials.every "
    f"Trials.after {_HORIZON_SETTINGS}"
)
_ENVIRONMENT_SETTINGS = "Run.eval_episodes Run.eval_every ResetStarts.fresh_resets Task.wrappers"
_Rule = tuple[str, str]  # Space-separated setting names, and the reason that they have no effect.


def find_ineffective_settings(agent: BaseAgent, external_collection: bool) -> dict[str, str]:
    """Returns the reason for each ineffective setting that is bound to a non-default value.

    Args:
        agent: An agent that was built from the current gin configuration.
        external_collection: Whether the caller supplies the episodes, as a control loop does.
    """
    defaults = {name: parameter.default for name, parameter in SETTINGS.items()}
    bound_values = {
        f"{class_name}.{name}": _resolve_macro(value)
        for class_name, cls in CLASSES.items()
        for name, value in gin.get_bindings(cls, resolve_references=False).items()
    }
    values = defaults | bound_values
    rules = [*_generate_data_rules(agent, external_collection, values)]
    if isinstance(agent, Agent):
        rules += _generate_model_rules(agent, values)
    else:
        rules.append((_MODEL_BASED_SETTINGS, "ModelFree does not use it"))
    return {
        name: reason
        for names, reason in reversed(rules)  # The first rule for a setting takes precedence.
        for name in names.split()
        if name in bound_values and values[name] != defaults[name]
    }


def describe_ineffective(user_settings: Collection[str], reasons: Mapping[str, str]) -> list[str]:
    """Returns a warning for each entry of `reasons` that concerns one of `user_settings`."""
    return [
        f"{name} has no effect: {reason}."
        for name, reason in sorted(reasons.items())
        if name in user_settings or _DISABLED_BY.get(name) in user_settings
    ]


def _resolve_macro(value: object) -> object:
    if isinstance(value, gin.config.ConfigurableReference) and value.selector == "gin.macro":
        return copy.deepcopy(value)  # Gin evaluates a reference when it is copied.
    return value


def _generate_data_rules(
    agent: BaseAgent, external_collection: bool, values: Mapping[str, Any]
) -> Iterator[_Rule]:
    """Yields the rules about collection, logs and the policy that apply to this run."""
    task, has_logs = agent.task, bool(agent.data.logged_step_count)
    if external_collection or not task.has_env:
        yield _COLLECTION_SETTINGS, "the run does not collect episodes itself"
    if not task.has_env:
        yield _ENVIRONMENT_SETTINGS, "the run has no environment"
    if not has_logs:
        log_settings = " ".join(name for name in SETTINGS if name.startswith("Logs."))
        yield f"Run.offline_iterations {log_settings}", "the run has no logs"
    if not (has_logs or external_collection):
        yield "Columns.time Columns.episode Columns.terminated", "the run has no logs"
        if task.column_settings.reward:
            yield "Columns.reward", "the run has no logs"
    if task.time_limit and task.time_limit < task.horizon:
        yield "Task.horizon", f"the environment's TimeLimit of {task.time_limit} steps is shorter"
    if has_logs:
        yield "Collector.first_steps", "the logs replace the first collection"
    if has_logs or agent.collector.controller:
        yield _HORIZON_SETTINGS, "a cloned policy always runs full-length episodes"
    if not values["Collector.first_horizon"]:
        yield _HORIZON_SETTINGS, "Collector.first_horizon is None"
    elif values["Collector.first_horizon"] >= task.horizon:
        yield _HORIZON_SETTINGS, f"Collector.first_horizon covers the horizon of {task.horizon}"
    if not values["Run.eval_episodes"]:
        yield "Run.eval_every", "Run.eval_episodes is 0"
    if not values["Trials.every"]:
        yield "Trials.after", "Trials.every is None"
    if not agent.data.has_validation_split:
        yield "Dataset.validation_rows", "Dataset.hold_out_every is None"
    if task.layout.external:
        yield "ResetStarts.fresh_resets", "the task has external columns"
    if values["Policy.network"]:
        yield "Policy.hidden", "Policy.network overrides it"
    if values["Task.reward"] and task.column_settings.reward_function:
        yield "Columns.reward", "Task.reward overrides it"
    if not values["Policy.normalize_inputs"]:
        yield "Dataset.mute_spikes", "Policy.normalize_inputs = False leaves policy inputs unmasked"


def _generate_model_rules(agent: Agent, values: Mapping[str, Any]) -> Iterator[_Rule]:
    """Yields the rules about the ensemble, rollouts and validation that apply to this run."""
    if values["Ensemble.member"]:
        yield "Ensemble.hidden Ensemble.bfloat16", "Ensemble.member overrides it"
    if values["Ensemble.loss"] or isinstance(agent.ensemble, GaussianEnsemble):
        yield "Ensemble.normalize_loss", "Ensemble.loss and GaussianEnsemble always normalise"
    if agent.ensemble.members == 1:
        yield _DISAGREEMENT_SETTINGS, "a single member has no disagreement"
    if not agent.bonus:
        reason = (
            "exploration is limited" if values["DisagreementBonus.weight"] else "the weight is 0"
        )
        yield "DisagreementBonus.weight DisagreementBonus.iterations", reason
    if agent.collector.early_reset and not values["EarlyReset.steps"]:
        yield "EarlyReset.margin", "EarlyReset.steps is None"
    if agent.task.reward:
        yield "Agent.separate_reward", "the task has a reward function"
    if agent.data.logged_step_count:
        yield "WarmStart.rows_per_input", "the run has logs"
    if isinstance(agent.optimizer, BPTT | VPG) or isinstance(agent.estimator, Vine):
        yield "SinglePath.pathwise", "BPTT, VPG and Vine have their own gradient estimates"
    if not values["SinglePath.caution"]:
        yield "SinglePath.caution_floor SinglePath.range_excess", "SinglePath.caution is 0"
    if not isinstance(agent.ensemble, GaussianEnsemble):
        yield "SinglePath.range_excess", "only GaussianEnsemble clips its predictions"
    if values["SinglePath.rollouts"]:
        yield "SinglePath.steps", "SinglePath.rollouts overrides it"
    if isinstance(agent.estimator, SinglePath) and not 1 - 1 / 30 < agent.estimator.discount < 1:
        discount = agent.estimator.discount
        yield "SinglePath.warm_up", f"the discount is {discount:.4g}, not between 0.967 and 1"
    if isinstance(agent.estimator, Vine):
        yield "SinglePath.twins", "Vine uses branches instead of antithetic pairs"
    if isinstance(agent.optimizer, BPTT):
        yield "SinglePath.gae_lambda", "BPTT does not use advantages"
    if (values["EnsembleJudge.horizon"] or 0) > agent.task.horizon:
        yield "EnsembleJudge.horizon", f"the task's horizon of {agent.task.horizon} is shorter"
    if values["StoppingRule.patience"] > values["StoppingRule.max_updates"]:
        yield "StoppingRule.patience", "StoppingRule.max_updates is smaller"
    if values["StoppingRule.check_every"] > values["StoppingRule.patience"]:
        yield "StoppingRule.check_every", "StoppingRule.patience forces an earlier validation"
