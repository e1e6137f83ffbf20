"""Tests signal handling in small subprocesses that do not import TensorFlow."""

import signal
import sys

import pytest
from launching import run_command

pytestmark = pytest.mark.slow

PROGRAM = """
import ctypes, multiprocessing, os, signal, subprocess, threading, time
from metrpo_tf import interruption

interruption._UNWIND_TIMEOUT, interruption._CLEANUP_TIMEOUT = 0.2, 0.2
interruption._KILL_TIMEOUT = 2

def schedule_sigterm():
    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGTERM)).start()

def run_cleanup():
    print("cleanup in", "main" if threading.current_thread().name == "MainThread" else "thread")
    {cleanup}

with interruption.handle_termination(), interruption.register_cleanup(run_cleanup):
    {body}
print("finished")
"""
HANG = "time.sleep(60)"
SLEEP_IN_PYTHON = f"schedule_sigterm(); {HANG}"
SLEEP_IN_C = """schedule_sigterm(); signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    ctypes.CDLL(None).sleep(60)"""
HOLD_GIL = """sender = subprocess.Popen(["sh", "-c", "sleep 0.2; kill $PPID"])
    ctypes.PyDLL(None).system(b"exec sleep 4 >/dev/null 2>&1")"""
TERMINATE_CHILD = """fork_context = multiprocessing.get_context("fork")
    child = fork_context.Process(target=time.sleep, args=[60])
    child.start(); time.sleep(0.1); child.terminate(); child.join(); time.sleep(0.5)"""


def run_program(body, cleanup=""):
    return run_command(sys.executable, "-u", "-c", PROGRAM.format(body=body, cleanup=cleanup))


@pytest.mark.parametrize(
    ("body", "cleanup", "expected_output"),
    [
        (SLEEP_IN_PYTHON, "", "cleanup in main\n"),
        (SLEEP_IN_C, "", "cleanup in thread\n"),
        (SLEEP_IN_PYTHON, HANG, "cleanup in main\n"),
    ],
    ids=["in_python", "blocked_in_c", "cleanup_hangs"],
)
def test_sigterm_runs_cleanup_before_exit(body, cleanup, expected_output):
    result = run_program(body, cleanup)
    assert (result.returncode, result.stdout) == (-signal.SIGTERM, expected_output)


def test_watchdog_kills_process_that_holds_gil():
    result = run_program(HOLD_GIL)
    assert (result.returncode, result.stdout) == (-signal.SIGKILL, "")


def test_sigterm_to_forked_child_does_not_end_parent():
    result = run_program(TERMINATE_CHILD)
    assert (result.returncode, result.stdout) == (0, "cleanup in main\nfinished\n")


def test_hung_cleanup_after_keyboard_interrupt_is_aborted():
    body = "signal.signal(signal.SIGINT, signal.default_int_handler); raise KeyboardInterrupt"
    assert run_program(body, HANG).stderr.count("KeyboardInterrupt") == 2
