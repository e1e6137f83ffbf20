import json

import numpy as np
import pytest

from metrpo_tf.errors import UserError
from metrpo_tf.storage.policy_versions import DESCRIPTION_PATH, PolicyVersions


def add_version(directory, number, eval_return):
    path = directory / str(number) / DESCRIPTION_PATH
    path.parent.mkdir(parents=True)
    path.write_text(json.dumps({"eval_return": eval_return}))


def test_best_policy_requires_evaluation(tmp_path):
    add_version(tmp_path, 1, None)
    with pytest.raises(UserError, match="Run.eval_episodes"):
        PolicyVersions(tmp_path).select_version("best")


def test_pruning_keeps_best_policy_also_without_newest(tmp_path):
    versions, rng, returns = PolicyVersions(tmp_path), np.random.default_rng(0), {}
    add_version(tmp_path, 1, None)
    for number in range(2, 60):
        returns[number] = rng.normal(number / 20)
        add_version(tmp_path, number, returns[number])
        versions.prune(2)
        kept_numbers = {int(path.name) for path in tmp_path.iterdir()}
        assert len(kept_numbers) <= 3
        assert versions.select_version("best").name == str(max(returns, key=returns.get))
        # A resume that falls back to the previous checkpoint deletes the newest policy.
        assert number == 2 or max(range(2, number), key=returns.get) in kept_numbers


def test_read_retries_if_policy_is_pruned_concurrently(tmp_path):
    versions = PolicyVersions(tmp_path)
    add_version(tmp_path, 1, None)

    def read_description(path):
        if path.name == "1":
            add_version(tmp_path, 2, 5.0)
            versions.prune(1)
        return json.loads((path / DESCRIPTION_PATH).read_text())

    assert versions.read("last", read_description) == {"eval_return": 5.0}
