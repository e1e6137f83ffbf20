"""Exports, and the behaviour of the exported SavedModel and LiteRT files."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
from ai_edge_litert.interpreter import Interpreter
from launching import METRPO, TESTS, load_agent, read_files, run_command
from systems import EdgeCaseEnv

from metrpo_tf import load_policy
from metrpo_tf.errors import UserError
from metrpo_tf.serving.exporter import export_policy
from metrpo_tf.storage.atomic_io import ReadFailure, WriteFailure
from metrpo_tf.storage.policy_versions import DESCRIPTION_PATH
from metrpo_tf.tasks.space_serialization import deserialize_space
from metrpo_tf.tasks.spaces import InvalidObservation

LOGGED_RUN = TESTS / "stored/format-1-logs"


@pytest.fixture(scope="module")
def export_result(completed_run, tmp_path_factory):
    """The version directory that `metrpo export` wrote, and its `CompletedProcess`."""
    out = tmp_path_factory.mktemp("models") / "my policy"
    flags = f"--root_dir={completed_run[0]}", f"--out={out}", "--format=litert"
    return out / "1", run_command(METRPO, "export", *flags)


@pytest.fixture(scope="module")
def version_path(export_result):
    path, result = export_result
    assert result.returncode == 0, result.stderr
    return path


@pytest.fixture(scope="module", params=["", "model.tflite"], ids=["saved_model", "litert"])
def policy(version_path, request):
    return load_policy(version_path / request.param)


@pytest.fixture(scope="module")
def trained_agent(completed_run):
    return load_agent(completed_run[0])


@pytest.fixture(scope="module")
def description(version_path):
    """The exported `policy.json`, which must be strict JSON with no NaN or infinity."""
    return json.loads((version_path / DESCRIPTION_PATH).read_text(), parse_constant=pytest.fail)


def test_export_command_prints_exported_path(export_result):
    path, result = export_result
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines()[1:] == [f"Exported: {path / 'model.tflite'}"]


def test_policy_matches_trained_agent_at_changing_batch_sizes(policy, trained_agent):
    for batch_size in 1, 7, 5000, 0, 1:
        rows = np.random.default_rng(batch_size).normal(0, 3, (batch_size, 2)).astype(np.float32)
        means = trained_agent.policy(rows).mean().numpy().clip(-1, 1)
        actions, state = policy.predict(rows, state=None, episode_start=None, deterministic=True)
        np.testing.assert_allclose(actions, [0.3, 20] + [0.4, 10] * means, rtol=1e-5, atol=1e-5)
        assert state is None


@pytest.mark.parametrize("position", [-20, 0.3, 20])
def test_predicted_action_is_in_action_space(policy, position):
    assert EdgeCaseEnv.action_space.contains(policy.predict([position, 7])[0])


def test_serve_returns_nan_only_for_non_finite_rows(policy):
    rows = np.float32([[0, 7], [np.nan, 7], [0, np.inf], [-np.inf, 7], [0, 7]])
    actions = policy.serve(rows)
    assert np.isnan(actions[1:4]).all()
    np.testing.assert_allclose(actions[[0, 4]], policy.serve(rows[[0, 4]]), 1e-6, equal_nan=False)


def test_predict_rejects_non_finite_row(policy):
    with pytest.raises(ValueError, match=r"row 1.*inf.*observation\[1\]"):
        policy.predict(np.float32([[0, 7], [0, np.inf], [0, 7]]))


def test_predict_rejects_wrong_shape(policy):
    with pytest.raises(InvalidObservation, match=r"\(2,\).*\(3,\)|\(3,\).*\(2,\)"):
        policy.predict(np.zeros(3))


def test_serve_returns_nan_beyond_ten_times_training_range(policy):
    observation = policy.description["observation"]
    low, high = observation["lowest_seen"][0], observation["highest_seen"][0]
    valid = [[low - 9.9 * (high - low), 7], [high + 9.9 * (high - low), 7], [0, 5000]]
    invalid = [[low - 10.1 * (high - low), 7], [high + 10.1 * (high - low), 7], [0, -9999]]
    invalid += [[x, y] for x in (1e30, 3.4e38, -3.4e38) for y in (7, 3.4e38, -3.4e38)]
    is_nan = np.isnan(policy.serve(np.float32(valid + invalid))).all(1)
    assert is_nan.tolist() == [False] * len(valid) + [True] * len(invalid)


def test_litert_policy_runs_without_tensorflow(version_path):
    script = """
import sys
sys.modules.update(tensorflow=None)
import metrpo_tf
print(*metrpo_tf.load_policy(sys.argv[1]).predict([0.5, 7.0])[0])
"""
    result = run_command(sys.executable, "-c", script, version_path / "model.tflite")
    expected, _ = load_policy(version_path).predict([0.5, 7])
    np.testing.assert_allclose(np.float64(result.stdout.split()), expected, 1e-5)


def test_litert_model_uses_only_builtin_operators(version_path):
    details = Interpreter(str(version_path / "model.tflite"))._get_ops_details()
    operators = {operator["op_name"] for operator in details}
    assert "FULLY_CONNECTED" in operators
    assert not [name for name in operators if name.startswith("Flex") or "VAR" in name]


def test_description_identifies_training_run(description):
    assert (description["env"], description["real_steps"]) == ("systems:EdgeCase-v0", 750)


def test_description_defines_interface(description):
    assert deserialize_space(description["action"]["space"]) == EdgeCaseEnv.action_space
    assert description["observation"]["columns"] == ["observation[0]", "observation[1]"]


def test_description_has_range_of_training_observations(completed_run, description):
    episodes = [np.load(path) for path in completed_run[0].glob("checkpoints/episodes/*.npz")]
    fields = "observation", "next_observation"
    observations = np.concatenate([episode[name] for episode in episodes for name in fields])
    assert description["observation"]["lowest_seen"] == observations.min(0).tolist()
    assert description["observation"]["highest_seen"] == observations.max(0).tolist()


def test_export_includes_gin_config(completed_run, version_path):
    expected = (completed_run[0] / "config.gin").read_text()
    assert (version_path / "assets.extra/config.gin").read_text() == expected


def test_export_of_best_copies_policy_with_highest_eval_return(completed_run, tmp_path):
    root_dir = completed_run[0]
    best = pd.read_csv(root_dir / "metrics.csv", index_col="iteration").eval_return.idxmax()
    assert read_files(export_policy(root_dir, tmp_path, "best")) == read_files(
        root_dir / f"policy/{best}"
    )


def test_export_copies_last_policy_by_default(completed_run, tmp_path):
    root_dir = completed_run[0]
    assert read_files(export_policy(root_dir, tmp_path)) == read_files(root_dir / "policy/3")


def test_each_export_becomes_newest_version(completed_run, tmp_path):
    (tmp_path / "9").mkdir()
    for _ in range(2):
        export_policy(completed_run[0], tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["10", "11", "9"]
    assert load_policy(tmp_path).path == tmp_path / "11"


def test_export_rejects_policy_directory_of_run(run_copy):
    with pytest.raises(UserError, match=f"--out={run_copy / 'policy'}"):
        export_policy(run_copy, run_copy / "policy")


def test_export_reports_unwritable_output(completed_run, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(WriteFailure):
        export_policy(completed_run[0], tmp_path / "file")


def test_export_of_corrupt_policy_writes_nothing(run_copy, tmp_path):
    (run_copy / "policy/3/variables/variables.data-00000-of-00001").write_bytes(b"")
    with pytest.raises(ReadFailure, match="policy/3"):
        export_policy(run_copy, tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("role", "columns"), [("observation", ["level", "target"]), ("action", ["heater", "valve"])]
)
def test_export_rejects_columns_that_differ_from_last_version(tmp_path, role, columns):
    path = export_policy(LOGGED_RUN, tmp_path) / DESCRIPTION_PATH
    description = json.loads(path.read_text())
    description[role]["columns"] = columns
    path.write_text(json.dumps(description))
    with pytest.raises(UserError, match=f"{tmp_path / '1'}.*columns"):
        export_policy(LOGGED_RUN, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["1"]


@pytest.mark.slow
def test_format_1_policy_returns_nan_for_sentinel_in_every_form(tmp_path):
    expected = json.loads((LOGGED_RUN / "expected.json").read_text())
    version_path = export_policy(LOGGED_RUN, tmp_path, litert=True)
    windows = np.float32(expected["windows"])
    windows[0, 3] = -9999  # An earlier observation.
    for path in LOGGED_RUN, version_path, version_path / "model.tflite":
        actions = load_policy(path).serve(windows)
        assert np.isnan(actions[0]).all()
        np.testing.assert_allclose(actions[1:], expected["actions"][1:], rtol=1e-4)
