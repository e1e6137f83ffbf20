"""The settings of the training loop."""

from collections.abc import Callable
from typing import Annotated

from annotated_types import Interval

from metrpo_tf.agents.builder import AgentBuilder, Builder
from metrpo_tf.settings import Count, InvalidSetting, Number, configurable_as, implements


@configurable_as("Run")
class RunSettings:
    """Training loop: the step budget, evaluation, policy retention and warm start.

    Args:
        agent: Algorithm: `@Agent` for ME-TRPO, or `@ModelFree` for the model-free baseline.
        real_steps: Environment step budget: the total number of real steps to train on. Evaluation
            steps and logged steps do not count. A real step is `Task.action_repeat` environment
            steps.
        offline_iterations: Offline training iterations, which use only the logs and precede any
            real step. The first one only fits the models and clones the logged controller.
        target_return: Early-stopping threshold. Training ends when the mean evaluation return
            reaches it.
        eval_episodes: Evaluation episodes of the deterministic policy, per evaluation. 0 disables
            evaluation.
        eval_every: Evaluation interval, in iterations. The iteration that reaches `real_steps` is
            always evaluated.
        keep_policies: Policy retention: the number of newest SavedModels to keep, in addition to
            the best one. With None, all are kept.
        start_from: Warm start: another run's directory, whose data, models and policy are copied.
        check_new_steps: Consistency check. If True, a continued run stops when its first new steps
            contradict the stored ones, for example after a change of the reward.
    """

    def __init__(
        self,
        *,
        agent: Annotated[Callable[[], Builder], implements(Builder)] = AgentBuilder,
        real_steps: Count = 300_000,
        offline_iterations: Count = 20,
        target_return: Number | None = None,
        eval_episodes: Annotated[int, Interval(ge=0, le=10**5)] = 10,
        eval_every: Count = 1,
        keep_policies: Annotated[int, Interval(ge=2, le=10**9)] | None = 5,
        start_from: str | None = None,
        check_new_steps: bool = True,
    ) -> None:
        if target_return is not None and not eval_episodes:
            raise InvalidSetting(f"Run.target_return={target_return} needs Run.eval_episodes > 0.")
        self.create_builder, self.real_steps, self.start_from = agent, real_steps, start_from
        self.offline_iterations, self.target_return = offline_iterations, target_return
        self.eval_episodes, self.eval_every = eval_episodes, eval_every
        self.keep_policies, self.check_new_steps = keep_policies, check_new_steps
