"""Runs that are killed or signalled, or whose disk or environment fails."""

import contextlib
import io
import os
import signal
import subprocess
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from builders import UNCOMPILED, build_small_agent
from launching import (
    BINDINGS,
    ENV,
    EPISODE_FILES,
    FAULT_ENV,
    METRPO,
    assert_same_run,
    build_train_command,
    read_files,
    run_command,
    start_command,
)
from systems import FaultInjectionEnv

from metrpo_tf.collection.driver import EnvironmentFailure
from metrpo_tf.errors import UserError
from metrpo_tf.serving.exporter import export_policy
from metrpo_tf.storage.atomic_io import DirectoryLocked
from metrpo_tf.storage.run_directory import RunDirectory
from metrpo_tf.training.command import train
from metrpo_tf.training.evaluation import evaluate

pytestmark = pytest.mark.slow

IN_MOUNT_NAMESPACE = "unshare", "--map-root-user", "--mount"


def read_episode_lengths(root):
    episodes = RunDirectory(root).episodes
    return [len(episodes[index].reward) for index in episodes.list_indices()]


@pytest.fixture(scope="module")
def uninterrupted_run(tmp_path_factory):
    """The directory of the run of `build_train_command` with the `UNCOMPILED` bindings."""
    root = tmp_path_factory.mktemp("uninterrupted")
    train(root, [], [*BINDINGS, *UNCOMPILED], ENV, seed=3, real_steps=750)
    return root


@pytest.fixture(scope="module")
def killed_run(tmp_path_factory):
    """A run that gets SIGKILL three times, and is then finished in another directory.

    `kills` has its state after each kill.
    """
    directory = tmp_path_factory.mktemp("killed")
    root, kills = directory / "run", []
    start = build_train_command(root, FAULT_ENV, *UNCOMPILED)
    resume = METRPO, "train", f"--root_dir={root}"
    for command, step in (start, 195), (resume, 181), (start, 305):
        result = run_command(*command, FAULT=f"kill {step}")
        assert result.returncode == -signal.SIGKILL, result.stderr
        state = SimpleNamespace(
            episode_lengths=read_episode_lengths(root),
            episode_mtimes={x: x.stat().st_mtime_ns for x in root.glob(EPISODE_FILES)},
            iteration_count=len(RunDirectory(root).read_metrics(3)),
        )
        kills.append(state)
    train(moved_root := root.rename(directory / "moved"))
    return SimpleNamespace(root=moved_root.rename(root), kills=kills)


@pytest.mark.parametrize(
    ("kill_index", "episode_count", "iteration_count"),
    [
        # Ten episodes step in parallel. At step 195, four of the second ten have just ended.
        (0, 14, 0),
        # 160 steps finish the first collection, 20 evaluate, and one starts the second collection.
        (1, 30, 1),
        # 300 steps are the second collection, and the kill is in its evaluation, after the fit.
        (2, 60, 1),
    ],
)
def test_sigkill_preserves_finished_work(killed_run, kill_index, episode_count, iteration_count):
    state = killed_run.kills[kill_index]
    assert state.episode_lengths == [10] * episode_count
    assert state.iteration_count == iteration_count


def test_killed_run_equals_uninterrupted_run(killed_run, uninterrupted_run):
    assert_same_run(killed_run.root, uninterrupted_run, 3)


def test_killed_run_never_rewrites_episodes(killed_run):
    for state in killed_run.kills:
        assert {x: x.stat().st_mtime_ns for x in state.episode_mtimes} == state.episode_mtimes


def test_wall_time_accumulates_across_resumes(killed_run):
    assert pd.read_csv(killed_run.root / "metrics.csv").wall_seconds.is_monotonic_increasing


@pytest.fixture(scope="module")
def hung_run(tmp_path_factory):
    """The results of other commands while a trainer hangs in `env.step`, and then of SIGINT."""
    directory = tmp_path_factory.mktemp("hung")
    run = SimpleNamespace(root=directory / "run", close_log=directory / "closed")
    command = build_train_command(run.root, FAULT_ENV, *UNCOMPILED, "Task.copies = 1")
    # A shell's background job ignores SIGINT, and the subprocess would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with start_command(*command, FAULT="hang 397", CLOSE_LOG=str(run.close_log)) as process:
        signal.signal(signal.SIGINT, previous_handler)
        try:
            assert any("hung" in line for line in process.stdout), process.stderr.read()
            with pytest.raises(UserError) as error_info:
                train(run.root)
            run.train_error = error_info.value
            run.returns = evaluate(run.root, 1)
            run.export_path = export_policy(run.root, directory / "export")
            process.send_signal(signal.SIGINT)
            run.returncode = process.wait(60)
        finally:
            process.kill()
    return run


def test_second_trainer_is_rejected(hung_run):
    assert isinstance(hung_run.train_error, DirectoryLocked)


def test_evaluate_works_during_training(hung_run):
    assert len(hung_run.returns) == 1


def test_export_works_during_training(hung_run):
    assert hung_run.export_path.name == "1"


def test_sigint_ends_hung_trainer(hung_run):
    assert hung_run.returncode == -signal.SIGINT
    with RunDirectory(hung_run.root).lock():
        assert hung_run.close_log.exists()


def test_sigint_saves_partial_episode(hung_run):
    assert read_episode_lengths(hung_run.root) == [10] * 37 + [6]


def test_sigterm_ends_compiled_fit(tmp_path):
    endless_fit = "Agent.fitter = @WarmStart", "WarmStart.steps = 500000000"
    command = build_train_command(tmp_path / "run", FAULT_ENV, *endless_fit)
    close_log, dump_directory = tmp_path / "closed", tmp_path / "programs"
    xla_flags = f"{os.environ['XLA_FLAGS']} --xla_dump_to={dump_directory}"
    with start_command(*command, CLOSE_LOG=str(close_log), XLA_FLAGS=xla_flags) as process:
        try:
            while not any(dump_directory.glob("*train*after_optimizations*")):
                assert process.poll() is None
                time.sleep(0.2)
            time.sleep(2)  # Code generation follows the dump.
            process.terminate()
            assert process.wait(60) == -signal.SIGTERM
            assert close_log.exists()
        finally:
            process.kill()


@pytest.fixture(scope="module")
def full_disk_run(tmp_path_factory):
    """A copy of a run whose disk filled during the first collection, and the command's result."""
    directory = tmp_path_factory.mktemp("full_disk")
    (mount_point := directory / "disk").mkdir()
    mount = 'mount -t tmpfs -o size=4m tmpfs "$0"'
    try:
        probe = *IN_MOUNT_NAMESPACE, "sh", "-c", mount, mount_point
        subprocess.run(probe, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("Cannot mount a tmpfs in a user namespace.")
    shell = *IN_MOUNT_NAMESPACE, "sh", "-c", f'{mount}; "$@"; cp -r "$0/run" "$0/.."', mount_point
    command = build_train_command(mount_point / "run", FAULT_ENV, *UNCOMPILED)
    # The first collection finishes in its reserved space, and the second cannot reserve any.
    result = run_command(*shell, *command, FAULT=f"fill_disk 150 {mount_point / 'filler'}")
    return directory / "run", result


def test_full_disk_prints_short_error(full_disk_run):
    _, result = full_disk_run
    error_lines = [line for line in result.stderr.splitlines() if not line.startswith("Warning:")]
    assert len(error_lines) == 2
    assert "No space left on device" in error_lines[0]


def test_full_disk_loses_no_step(full_disk_run, uninterrupted_run, inject_fault):
    root, _ = full_disk_run
    assert read_episode_lengths(root) == [10] * 30
    inject_fault("none 0")
    train(root)
    assert FaultInjectionEnv.steps == 450 + 40
    assert_same_run(root, uninterrupted_run, 3)


@pytest.fixture(scope="module")
def failed_run(tmp_path_factory):
    """A run whose environment raises in the first collection, and on resume in an evaluation."""
    run = SimpleNamespace(root=tmp_path_factory.mktemp("failed"))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("FAULT", "fail 145")
        FaultInjectionEnv.steps = 0
        with pytest.raises(EnvironmentFailure) as run.error_info:
            train(run.root, [], [*BINDINGS, *UNCOMPILED], FAULT_ENV, real_steps=600)
        run.episode_lengths = read_episode_lengths(run.root)
        run.episode_files = read_files(run.root, EPISODE_FILES)

        monkeypatch.setenv("FAULT", f"fail {300 - 144 + 5}")
        FaultInjectionEnv.steps = 0
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            train(run.root)
    run.resume_stderr, run.resume_steps = stderr.getvalue(), FaultInjectionEnv.steps
    return run


def test_environment_error_reports_location(failed_run):
    failed_run.error_info.match(r"step 5 of episode 14.*RuntimeError: the valve .*systems\.py")


def test_environment_error_saves_partial_episodes(failed_run):
    assert failed_run.episode_lengths == [10] * 10 + [5] * 4 + [4] * 6


def test_resume_after_environment_error_repeats_no_step(failed_run):
    assert failed_run.resume_steps == 600 - 144 + 5 + 20
    assert failed_run.episode_files.items() < read_files(failed_run.root, EPISODE_FILES).items()


def test_evaluation_error_does_not_stop_run(failed_run):
    assert "iteration 1" in failed_run.resume_stderr
    metrics = pd.read_csv(failed_run.root / "metrics.csv")
    assert metrics.real_steps.tolist() == [300, 600]
    assert metrics.eval_steps.tolist() == [4, 24]
    assert np.isnan(metrics.eval_return).tolist() == [True, False]


@pytest.mark.parametrize(("copies", "expected_lengths"), [(1, [10, 4]), (3, [])])
def test_interrupt_saves_partial_episode_only_with_one_copy(inject_fault, copies, expected_lengths):
    agent, episode_store = build_small_agent("FaultInjection-v0", f"Task.copies = {copies}"), {}
    inject_fault("interrupt 15")
    with pytest.raises(KeyboardInterrupt):
        agent.collector.collect_episodes(agent.data, 100, episode_store)
    assert [len(episode.reward) for episode in episode_store.values()] == expected_lengths
