import os
import re
import shutil
import subprocess
import tempfile
import threading
from types import SimpleNamespace

import filelock
import pandas as pd
import pytest
from launching import (
    BINDINGS,
    ENV,
    FAULT_ENV,
    METRPO,
    TESTS,
    assert_same_run,
    copy_stored_run,
    run_command,
)

from metrpo_tf.errors import UserError
from metrpo_tf.storage import atomic_io
from metrpo_tf.sweeps.job import run_job
from metrpo_tf.sweeps.sweep import run_sweep
from metrpo_tf.training.command import train

# Runs a command in new network and PID namespaces.
UNSHARE_COMMAND = (
    "unshare",
    "--map-root-user",
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
)
UNUSED_BINDING = "VPG.learning_rate = 1"
VALID_RUN = "TRPO.cg_steps=10/seed-3"


def build_sweep_command(root_dir, env, *flags):
    """Returns a sweep command whose base configuration is that of the `completed_run` fixture."""
    flags = f"--root_dir={root_dir}", f"--env={env}", "--seeds=3", "--real_steps=750", *flags
    flags += ("--presets=none",)
    return METRPO, "sweep", *flags, *(f"--gin_bindings={binding}" for binding in BINDINGS)


def repeat_valid_run(root_dir, *bindings):
    """Runs the part of the `finished_sweep` fixture that succeeded, and returns the table."""
    bindings = [UNUSED_BINDING, *BINDINGS, *bindings]
    arguments = {"env": FAULT_ENV, "real_steps": 750, "seeds": [3], "gin_bindings": bindings}
    return run_sweep(root_dir, presets=["none"], vary=["TRPO.cg_steps = 10"], **arguments)


@pytest.fixture(scope="module")
def finished_sweep(completed_run, tmp_path_factory):
    """A sweep of a valid run, which is killed once, and a run with an invalid setting."""
    root_dir = tmp_path_factory.mktemp("sweep")
    flags = "--vary=TRPO.cg_steps = 10, -1", f"--gin_bindings={UNUSED_BINDING}"
    result = run_command(*build_sweep_command(root_dir, FAULT_ENV, *flags), FAULT="kill 600")
    log = (root_dir / VALID_RUN / "sweep.log").read_text()
    return SimpleNamespace(root_dir=root_dir, result=result, valid_run_log=log)


def test_killed_run_resumes_to_same_result(finished_sweep, completed_run):
    assert "Resuming after iteration 1" in finished_sweep.valid_run_log
    assert_same_run(finished_sweep.root_dir / VALID_RUN, completed_run[0], 3)


def test_table_summarizes_each_configuration(finished_sweep):
    metrics = pd.read_csv(finished_sweep.root_dir / VALID_RUN / "metrics.csv")
    eval_return = f"{metrics.eval_return.iloc[-1]:.5g}"
    assert [line.split()[:7] for line in finished_sweep.result.stdout.splitlines()[-2:]] == [
        ["TRPO.cg_steps=10", "1", "0", eval_return, eval_return, eval_return, "750"],
        ["TRPO.cg_steps=-1", "0", "1", "-", "-", "-", "-"],
    ]


def test_failed_run_is_reported_with_its_error(finished_sweep):
    log_path = finished_sweep.root_dir / "TRPO.cg_steps=-1/seed-3/sweep.log"
    _, _, report = finished_sweep.result.stdout.partition(f"Failed: {log_path}\n")
    assert "TRPO.cg_steps" in report.splitlines()[0]


def test_failed_run_sets_exit_status(finished_sweep):
    assert finished_sweep.result.returncode == 1
    assert finished_sweep.result.stderr.splitlines()[-1].startswith("Error: 1 ")


def test_unused_setting_is_reported_once_by_sweep(finished_sweep):
    (warning,) = finished_sweep.result.stderr.splitlines()[:-1]
    assert warning.startswith("Warning: VPG.learning_rate")
    assert "Warning" not in finished_sweep.valid_run_log


def test_repeated_sweep_skips_finished_run(finished_sweep):
    assert repeat_valid_run(finished_sweep.root_dir).finished.item() == 1
    log = (finished_sweep.root_dir / VALID_RUN / "sweep.log").read_text()
    assert log == finished_sweep.valid_run_log


def test_repeated_sweep_rejects_changed_setting(finished_sweep, tmp_path, monkeypatch, capsys):
    def run_job_in_process(root_dir, *options):
        try:
            train(root_dir, [str(root_dir / "sweep.gin")])
        except UserError as error:
            return error.message

    monkeypatch.setattr("metrpo_tf.sweeps.local_executor.run_job", run_job_in_process)
    root_dir = shutil.copytree(finished_sweep.root_dir, tmp_path / "sweep")
    assert repeat_valid_run(root_dir, "TRPO.damping = 1").failed.item() == 1
    assert re.search("TRPO.damping.*1e-05", capsys.readouterr().out)


def test_sweep_rejects_locked_directory(tmp_path):
    with atomic_io.lock_directory(tmp_path, ""), pytest.raises(UserError, match=f"={tmp_path}"):
        run_sweep(tmp_path, env=ENV)


def test_job_reports_run_directory_missing_on_worker(tmp_path):
    assert str(tmp_path / "run/sweep.gin") in run_job(tmp_path / "run", 1, 0, {})


def test_run_of_killed_ray_worker_resumes_to_same_result(completed_run, tmp_path):
    try:
        subprocess.run([*UNSHARE_COMMAND, "ip", "link"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Cannot create a network namespace.")
    with tempfile.TemporaryDirectory() as ray_directory:  # Ray's sockets need a short path.
        command = build_sweep_command(tmp_path, ENV, "--ray_address=auto")
        script = TESTS / "kill_ray_worker.sh", tmp_path / "seed-3/checkpoints/1.npz"
        path = os.pathsep.join([str(METRPO.parent), os.environ["PATH"]])
        variables = {"PATH": path, "RAY_TMPDIR": ray_directory, "HOME": ray_directory}
        result = run_command(*UNSHARE_COMMAND, "sh", *script, *command, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Resuming after iteration" in (tmp_path / "seed-3/sweep.log").read_text()
    assert_same_run(tmp_path / "seed-3", completed_run[0], 3)


@pytest.mark.slow
def test_train_waits_for_lock_within_timeout(tmp_path):
    root_dir = copy_stored_run("format-1-model-free", tmp_path)
    lock = filelock.FileLock(root_dir / ".lock", thread_local=False)
    lock.acquire()
    threading.Timer(0.5, lock.release).start()
    assert train(root_dir, lock_timeout=60) == root_dir / "policy/2"
