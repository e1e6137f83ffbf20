"""The terminal output of the `metrpo` command."""

import pytest
from launching import METRPO, run_command

from metrpo_tf.serving.exporter import export_policy
from metrpo_tf.storage.manifest import RunNotFound


def test_successful_run_prints_nothing_to_stderr(completed_run):
    _, result = completed_run
    assert (result.returncode, result.stderr) == (0, "")


def test_stdout_has_one_line_per_iteration(completed_run):
    root, result = completed_run
    device_line, *iteration_lines, return_line, policy_line = result.stdout.splitlines()
    assert "PU:0" in device_line
    assert [line.split(",")[0] for line in iteration_lines] == [
        "iteration 1: 300 real steps",
        "iteration 2: 600 real steps",
        "iteration 3: 750 real steps",
    ]
    assert return_line.startswith("Return: ")
    assert policy_line == f"Policy: {root / 'policy/3'}"


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["trian"], "'trian'"),
        (["train"], "root_dir"),
        (["export", "--root_dir=x", "--out=y", "--which=first"], "last|best"),
        (["train", "--root_dir=x", "--sed=1"], "seed"),
        (["train", "--root_dir=x", "fast/pendulum.gin"], "fast/pendulum.gin"),
        pytest.param(
            ["train", "--root_dir=x", "--env=Pendulum-v1", "--gin_bindings=TRPO.max_kl=0"],
            "TRPO.max_kl",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_invalid_command_prints_short_error(arguments, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = run_command(METRPO, *arguments)
    assert result.returncode != 0
    assert expected in result.stderr
    assert len(result.stderr.splitlines()) <= 4
    assert not list(tmp_path.iterdir())


def test_export_requires_run(tmp_path):
    with pytest.raises(RunNotFound, match="root_dir=.*nowhere"):
        export_policy(tmp_path / "nowhere", tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_help_lists_commands():
    assert "evaluate" in run_command(METRPO, "--help").stdout


def test_command_help_lists_flags():
    assert "--gin_bindings" in run_command(METRPO, "train", "--help").stdout
