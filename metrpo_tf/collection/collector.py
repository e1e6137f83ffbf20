"""Collects real episodes: with exploration for training, and deterministic ones for evaluation."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Annotated, cast

import numpy as np

from metrpo_tf.collection.deployment import Deployment
from metrpo_tf.collection.driver import collect_episodes, compute_returns
from metrpo_tf.collection.early_reset import EarlyReset
from metrpo_tf.collection.episode_recorder import EpisodeStore
from metrpo_tf.collection.exploration import PaperExploration, PolicyNoise
from metrpo_tf.collection.policy_actor import PolicyActor
from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import Episode, count_steps
from metrpo_tf.policy import Policy
from metrpo_tf.protocols import Exploration, ExplorationSample
from metrpo_tf.randomness import Stream
from metrpo_tf.settings import (
    Count,
    InvalidSetting,
    NonNegative,
    RowCount,
    configurable,
    implements,
)
from metrpo_tf.tasks.task import Task

_DEFAULT_DITHER = 0.1  # The default noise limit around a controller, where actions span [-1, 1].
_NewExploration = Callable[[Policy], Exploration]


@configurable
class Collector:
    """Data collection in the real environment. Each episode's seed derives from its index.

    Args:
        steps: Real environment steps per iteration.
        first_steps: Initial collection size: real steps in the first iteration. With None, `steps`.
        first_horizon: Initial episode time limit, in steps. With None, the task's horizon. Short
            episodes keep a poor policy from filling the dataset with states that it cannot leave.
        horizon_growth: Growth rate of that time limit, in steps per real step collected.
        exploration: Exploration strategy class. It samples each episode's parameters and noise.
        max_noise: Exploration noise limit: the maximum deviation from the action of the deployed
            policy or the controller, in the actions' units. One value, or one for each action.
        controller: Behaviour policy of the first iteration, from which the policy is cloned. It is
            a function from a flattened observation to an action, or a class of such callables,
            which is instantiated for each episode.
    """

    def __init__(
        self,
        task: Task,
        policy: Policy,
        seed: int,
        on_policy: bool = False,
        *,
        steps: RowCount = 3000,
        first_steps: RowCount | None = None,
        first_horizon: Count | None = None,
        horizon_growth: NonNegative = 0.0,
        exploration: Annotated[_NewExploration, implements(Exploration)] = PaperExploration,
        max_noise: NonNegative | Sequence[NonNegative] | None = None,
        controller: Callable[..., object] | None = None,
    ) -> None:
        """With `on_policy`, no collection after the first takes random actions."""
        self._max_noise: np.ndarray | None = None  # In units where actions span [-1, 1].
        if max_noise is not None:
            if np.size(max_noise) not in (1, task.action_size):
                raise InvalidSetting(
                    f"Collector.max_noise = {max_noise} is invalid: expected one value, or one for "
                    f"each of the {task.action_size} action(s)."
                )
            self._max_noise = task.actions.scale_difference(np.array(max_noise))
        self._task, self._policy, self._on_policy = task, policy, on_policy
        self.steps, self._first_steps = steps, first_steps or steps
        self._first_horizon, self._horizon_growth = first_horizon or task.horizon, horizon_growth
        self.controller = controller
        self.is_unconstrained = controller is None and max_noise is None
        self.exploration, self.deployment = exploration(policy), Deployment(policy)
        self.early_reset: EarlyReset | None = None  # The builder sets it, once there is a critic.
        self._actor = PolicyActor(task, policy, seed)
        # The last collection's dataset and real step limit. A control loop sets neither.
        self._data: Dataset | None = None
        self._step_limit = 0

    @property
    def has_collected(self) -> bool:
        return self._data is not None

    def get_step_budget(self, data: Dataset, max_steps: int) -> int:
        """Returns the number of real steps in the next collection, which is at most `max_steps`."""
        return min(self._first_steps if data.is_empty else self.steps, max_steps)

    def collect_episodes(
        self, data: Dataset, max_steps: int, episode_store: EpisodeStore | None = None
    ) -> list[Episode]:
        """Returns the episodes after those in `data`: a trial if one is due, then exploration."""
        self._data, self._step_limit = data, data.step_count + max_steps
        self.deployment.enable_trials(data)
        steps = self.get_step_budget(data, max_steps)
        trials = []
        candidate = self.deployment.get_due_candidate(data.step_count, data.step_count + self.steps)
        if candidate is not None and steps == self.steps:
            trials = self._run_trial(candidate, data.episode_count, steps, episode_store)
            if not trials[0].interrupted:  # A partial episode's return is not comparable.
                self.deployment.finish_trial(*compute_returns(trials))
            steps -= count_steps(trials)

        horizon = self._task.horizon
        if not (
            self.controller or data.logged_step_count
        ):  # A cloned policy needs no short episodes.
            horizon = min(
                self._first_horizon + int(self._horizon_growth * data.step_count), horizon
            )
        actor, indices = self.create_actor(data), itertools.count(data.episode_count + len(trials))
        rule = self.early_reset.build_rule() if self.early_reset else None
        return trials + collect_episodes(
            self._task, actor, indices, steps, horizon, episode_store, rule
        )

    def create_actor(
        self, data: Dataset, explore: bool = True, held_action: np.ndarray | None = None
    ) -> PolicyActor:
        """Returns the actor for the episodes after those in `data`.

        Args:
            data: The dataset so far.
            explore: If False, the actions have no exploration noise.
            held_action: A constant action `[A]` to explore around, if `data` is empty and there is
                no controller.
        """
        sample = functools.partial(self._sample_exploration, data, explore, held_action)
        return self._actor.set_exploration(Stream.EPISODE, sample)

    def evaluate_candidate(self, parameters: np.ndarray) -> float:
        """Returns the return of one real, deterministic episode with `parameters` `[P]`.

        Its steps are counted but not stored. The result is NaN if a whole episode would exceed the
        `max_steps` of the last collection.
        """
        if not self._data or self._data.step_count + self._task.horizon > self._step_limit:
            return np.nan
        episodes = self._run_trial(parameters, 0, self._task.horizon, None)
        self._data.add_unstored_steps(count_steps(episodes))
        return compute_returns(episodes)[0]

    def collect_evaluation_episodes(
        self, episode_count: int, episode_store: EpisodeStore | None = None
    ) -> list[Episode]:
        """Returns whole episodes of the deployed, deterministic policy, from fixed reset seeds."""
        actor = self._create_deterministic_actor(Stream.EVALUATION, self._policy.deployed.numpy())
        task, indices = self._task, range(episode_count)
        max_steps = episode_count * task.horizon
        return collect_episodes(task, actor, indices, max_steps, task.horizon, episode_store)

    def _sample_exploration(
        self, data: Dataset, explore: bool, held_action: np.ndarray | None, rng: np.random.Generator
    ) -> ExplorationSample:
        # After a goal first changes, the policy still tracks the old one, so the models need
        # another random collection to learn about new goals.
        may_restart = self.is_unconstrained and not (data.logged_step_count or self._on_policy)
        is_first = data.is_empty or (data.has_new_goal and may_restart)
        sample = self.exploration.sample_exploration(rng, is_first)

        max_noise, controller = self._max_noise if explore else 0.0, self.controller
        if data.is_empty and controller:
            if inspect.isclass(controller):
                controller = cast(Callable[..., object], controller())
            sample = sample._replace(controller=controller)
            max_noise = _DEFAULT_DITHER if max_noise is None else max_noise
        elif data.is_empty and held_action is not None:
            sample = sample._replace(controller=lambda _: held_action)
        is_cloned = controller or data.logged_step_count
        if max_noise is None and is_cloned:
            # The safe start limits `policy.log_std`. Only `PolicyNoise` samples with it, so the
            # noise of other strategies is clipped to it.
            is_limited = isinstance(self.exploration, PolicyNoise)
            max_noise = np.inf if is_limited else np.exp(self._policy.log_std.numpy())
        if max_noise is None:
            return sample
        return sample._replace(
            parameters=self._policy.deployed.numpy(),
            noise=lambda: sample.noise().clip(-max_noise, max_noise),
        )

    def _run_trial(
        self, parameters: np.ndarray, index: int, max_steps: int, store: EpisodeStore | None
    ) -> list[Episode]:
        """Runs one deterministic episode. Trials share a reset seed, so their returns compare."""
        actor = self._create_deterministic_actor(Stream.TRIAL, parameters)
        return collect_episodes(self._task, actor, [index], max_steps, self._task.horizon, store)

    def _create_deterministic_actor(self, stream: Stream, parameters: np.ndarray) -> PolicyActor:
        sample = ExplorationSample(parameters, lambda: np.zeros(self._task.action_size))
        return self._actor.set_exploration(stream, lambda _: sample)
