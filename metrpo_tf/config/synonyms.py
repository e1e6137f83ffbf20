"""Suggests a setting for a misspelled name, or for another library's term."""

import difflib

from metrpo_tf.settings import SETTINGS

# Argument names in Stable-Baselines3, sb3-contrib and mbrl-lib, and general terms.
SYNONYMS = {
    "gamma": "SinglePath.discount",
    "discount_factor": "SinglePath.discount",
    "lam": "SinglePath.gae_lambda",
    "target_kl": "TRPO.max_kl",
    "cg_max_steps": "TRPO.cg_steps",
    "cg_damping": "TRPO.damping",
    "line_search_max_iter": "TRPO.backtracks",
    "line_search_shrinking_factor": "TRPO.backtrack_ratio",
    "sub_sampling_factor": "TRPO.fisher_stride",
    "n_critic_updates": "Critic.steps",
    "net_arch": "Policy.hidden",
    "log_std_init": "Policy.initial_std",
    "total_timesteps": "Run.real_steps",
    "num_steps": "Run.real_steps",
    "n_eval_episodes": "Run.eval_episodes",
    "eval_freq": "Run.eval_every",
    "reward_threshold": "Run.target_return",
    "n_envs": "Task.copies",
    "env_kwargs": "Task.arguments",
    "max_episode_steps": "Task.horizon",
    "n_stack": "Task.history",
    "n_steps": "Collector.steps",
    "freq_train_model": "Collector.steps",
    "learning_starts": "Collector.first_steps",
    "initial_exploration_steps": "Collector.first_steps",
    "buffer_size": "Dataset.training_rows",
    "validation_ratio": "Dataset.hold_out_every",
    "ensemble_size": "Ensemble.members",
    "hid_size": "Ensemble.hidden",
    "propagation_method": "Imagination.sampling",
    "rollout_length": "Imagination.horizon",
    "antithetic": "SinglePath.twins",
}


def suggest_setting(name: str) -> str:
    """Returns " Did you mean ...?" for the unknown setting `name`, or "" if none is similar."""
    argument = name.rpartition(".")[2].lower()
    same_argument = [setting for setting in SETTINGS if setting.endswith(f".{argument}")]
    matches = (
        [SYNONYMS[argument]]
        if argument in SYNONYMS
        else difflib.get_close_matches(name, same_argument, 1, cutoff=0)
        or difflib.get_close_matches(name, SETTINGS, 1)
    )
    return "".join(f" Did you mean {match}?" for match in matches)
