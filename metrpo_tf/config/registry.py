"""Lists the modules whose classes and functions a gin file can reference."""

import importlib

# Default components are imported transitively. Add the module of a new alternative component here.
_MODULES = (
    "metrpo_tf.dynamics.gaussian",
    "metrpo_tf.importers.table",
    "metrpo_tf.optimizers.bptt",
    "metrpo_tf.optimizers.critic",
    "metrpo_tf.optimizers.vine",
    "metrpo_tf.optimizers.vpg",
    "metrpo_tf.tasks.termination_functions",
    "metrpo_tf.training.run_settings",
)


def register_configurables() -> None:
    """Imports each module, which registers its configurables with gin."""
    for name in _MODULES:
        importlib.import_module(name)
