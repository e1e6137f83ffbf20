"""The `metrpo` command-line entry point."""

import importlib
import sys

from absl import flags

from metrpo_tf.process import launch

_COMMANDS = {
    "inspect": "show which rows of a log training would use, without training",
    "train": "train a policy, or resume a run",
    "evaluate": "measure the return of a run's policy in the real environment",
    "export": "export a run's policy as the next version in a directory",
    "diagnose": "measure the prediction error of a run's dynamics models",
    "sweep": "train a grid of seeds and settings, locally or on a Ray cluster",
    "presets": "list the presets",
    "plot": "plot learning curves, grouped by the runs' settings",
}


def main() -> None:
    """Runs the launcher that the first command-line argument names."""
    command = sys.argv[1] if len(sys.argv) > 1 else None
    if command in _COMMANDS:
        sys.argv[:2] = [f"metrpo {command}"]
        # A file named inspect.py would shadow the standard module when a launcher is a script.
        module_name = "inspect_logs" if command == "inspect" else command
        launcher = importlib.import_module(f"metrpo_tf.launchers.{module_name}")
        # absl's --help shows the main module's docstring, and the program name's key flags.
        sys.modules["__main__"] = launcher
        for flag in flags.FLAGS.get_flags_for_module(launcher):
            flags.FLAGS.register_key_flag_for_module(sys.argv[0], flag)
        launch(launcher.main)
    summaries = "".join(f"\n  {name:10}{summary}" for name, summary in _COMMANDS.items())
    usage = f"Usage: metrpo COMMAND [flags]; metrpo COMMAND --help lists the flags.{summaries}"
    if command not in ("-h", "--help", "help"):
        error = f"Unknown command {command!r}. Use one of: {', '.join(_COMMANDS)}."
        sys.exit(usage if command is None else error)
    print(usage)
