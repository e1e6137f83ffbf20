"""The base class of the ME-TRPO and model-free agents, which is the interface the runner uses."""

import abc
import contextlib
import dataclasses
from collections.abc import Sequence

import numpy as np

from metrpo_tf.collection.collector import Collector
from metrpo_tf.collection.episode_recorder import EpisodeStore
from metrpo_tf.data.dataset import Dataset
from metrpo_tf.data.transitions import Episode, Transitions
from metrpo_tf.device import use_device
from metrpo_tf.metrics import NULL_WRITER, Metrics, MetricsWriter, measure_seconds
from metrpo_tf.policy import Policy
from metrpo_tf.protocols import PolicyOptimizer
from metrpo_tf.randomness import Stream, create_generator, draw_graph_seed
from metrpo_tf.tasks.task import Task


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class BaseAgent(abc.ABC):
    """An agent that collects real episodes and learns from them. It does no file I/O.

    Each attribute that has a `state` method is checkpointed under the attribute's name.
    """

    task: Task
    seed: int
    device: str
    eager: bool
    data: Dataset
    policy: Policy
    collector: Collector
    optimizer: PolicyOptimizer
    iteration: int = 0

    def __post_init__(self) -> None:
        self.exploration, self.deployment = self.collector.exploration, self.collector.deployment

    @abc.abstractmethod
    def learn_from_episodes(
        self, episodes: Sequence[Transitions], writer: MetricsWriter = NULL_WRITER
    ) -> Metrics:
        """Runs the part of an iteration that follows collection, and increments `iteration`."""

    def train_iteration(
        self,
        max_steps: int,
        writer: MetricsWriter = NULL_WRITER,
        episode_store: EpisodeStore | None = None,
    ) -> tuple[list[Episode], Metrics]:
        """Collects real episodes and learns from them. Returns the episodes and the metrics.

        Args:
            max_steps: The maximum number of real steps in this iteration.
            writer: Receives the metrics of each model fitting step and policy update.
            episode_store: Receives each episode when it ends, and supplies the episodes that an
                interrupted iteration has already collected.
        """
        metrics: Metrics = {}
        with self.use_device(), measure_seconds(metrics, "collect_seconds"):
            episodes = self.collector.collect_episodes(self.data, max_steps, episode_store)
        return episodes, metrics | self.learn_from_episodes(episodes, writer)

    def add_episodes(self, episodes: Sequence[Transitions]) -> None:
        """Adds real episodes to the dataset, and updates the normalisers on the training split."""
        with self.use_device():
            self.update_normalizers(self.data.add_episodes(episodes))

    def evaluate_policy(
        self, episode_count: int, episode_store: EpisodeStore | None = None
    ) -> list[Episode]:
        """Returns real episodes of the deployed, deterministic policy. They are not trained on."""
        with self.use_device():
            return self.collector.collect_evaluation_episodes(episode_count, episode_store)

    def use_device(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that runs operations on `device`, uncompiled if `eager` is True."""
        return use_device(self.device, self.eager)

    def update_normalizers(self, rows: Transitions | None) -> None:
        """Passes new training transitions `[B]`, if any, to each component with normalisers."""
        for component in vars(self).values():
            if rows is not None and hasattr(component, "update_normalizers"):
                component.update_normalizers(rows, self.data.masked_columns)

    def state(self) -> dict[str, object]:
        """Returns the variables that, with the episodes and `iteration`, resume a run exactly."""
        return {name: x.state() for name, x in vars(self).items() if hasattr(x, "state")}

    def _update_policy(self, rng: np.random.Generator) -> Metrics:
        return {name: float(x) for name, x in self.optimizer.update(draw_graph_seed(rng)).items()}

    def _create_rng(self, stream: Stream) -> np.random.Generator:
        return create_generator(self.seed, stream, self.iteration)
