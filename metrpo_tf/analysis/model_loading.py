"""Loads or refits the models to diagnose, and selects real steps to test them on."""

import tqdm

from metrpo_tf.agents.metrpo import Agent
from metrpo_tf.agents.model_errors import OrderedSteps
from metrpo_tf.console import logger
from metrpo_tf.data.transitions import count_steps
from metrpo_tf.errors import UserError
from metrpo_tf.storage.checkpoints import Checkpoint
from metrpo_tf.storage.run_directory import RunDirectory


def load_models(agent: Agent, directory: RunDirectory, refit: bool) -> OrderedSteps:
    """Restores a run's models into a new `agent`, and returns the test steps for them.

    The test steps are the validation set. A run without one uses the second-newest checkpoint,
    and the steps that were collected after it. If neither exists, the training set is used.

    Args:
        agent: An untrained agent.
        directory: The run directory.
        refit: If True, fits the agent's models to the run's data instead of restoring weights.
    """
    newest = checkpoint = directory.checkpoints.read_newest()
    if not newest.iteration:
        raise UserError(f"root_dir={directory.root} has no models yet: no iteration has finished.")
    if not agent.data.has_validation_split:
        previous = directory.checkpoints.read_newest(before=newest.iteration)
        checkpoint = previous if previous.iteration else newest
    if refit:
        _refit_models(agent, checkpoint)
    else:
        checkpoint.restore(agent, directory.config_path)

    later_episodes = [x for batch in newest.batches[len(checkpoint.batches) :] for x in batch]
    if agent.data.validation.size:
        steps = OrderedSteps.from_newest(agent.data.validation)
        source = f"{len(steps.step_index)} held-out steps"
    elif later_episodes and (rows := agent.data.add_episodes(later_episodes)) is not None:
        steps = OrderedSteps.from_newest(agent.data.training, count_steps([rows]))
        source = f"the {len(steps.step_index)} steps that came after that iteration"
    else:
        steps = OrderedSteps.from_newest(agent.data.training)
        source = "their training data, since no steps are held out yet"
    logger.info(f"The models of iteration {checkpoint.iteration}, on {source}.")
    return steps


def _refit_models(agent: Agent, checkpoint: Checkpoint) -> None:
    """Replays the run's episodes and fits in order, so equal settings reproduce its models."""
    fit_iterations = agent.fitter.get_effective_fits(checkpoint.iteration)
    if not all(checkpoint.batches):  # Some iterations had no new data, and skipped their fit.
        fit_iterations = range(checkpoint.iteration)
    inherited_batch_count = len(checkpoint.batches) - checkpoint.iteration
    batches = tqdm.tqdm(checkpoint.batches, "Fitting", leave=False, disable=None)
    for iteration, batch in enumerate(batches, -inherited_batch_count):
        agent.add_episodes(batch)
        agent.iteration = iteration
        if iteration in fit_iterations and agent.has_new_data:
            agent.fit_models()
