"""Runs cleanup code before SIGINT or SIGTERM ends the process, whatever the main thread is doing.

Python runs a signal's handler only between bytecodes of the main thread, which may be inside a
compiled program or a hung environment. Termination therefore has three stages:

1. The handler raises `Terminated` in the main thread, which runs the cleanups as it unwinds.
2. After `_UNWIND_TIMEOUT`, a background thread runs the remaining cleanups.
3. After `_KILL_TIMEOUT`, a watchdog process sends SIGKILL, in case a C call holds the GIL.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import IO, NoReturn

_UNWIND_TIMEOUT, _CLEANUP_TIMEOUT, _KILL_TIMEOUT = 1.0, 5.0, 8.0  # Seconds.
_HANDLED_SIGNALS = signal.SIGINT, signal.SIGTERM

# The watchdog echoes the signal numbers from the parent's wakeup descriptor, and exits at EOF.
_WATCHDOG_PROGRAM = """
import os, signal, sys, time
parent_pid, timeout, *fatal_signals = map(int, sys.argv[1:])
while signal_byte := os.read(0, 1):
    os.write(1, signal_byte)
    if signal_byte[0] in fatal_signals:
        for _ in range(10 * timeout):
            time.sleep(0.1)
            if os.getppid() != parent_pid:
                sys.exit()
        os.kill(parent_pid, signal.SIGKILL)
"""


class Terminated(BaseException):
    """Unwinds the main thread after a signal that ends the process."""


class _Cleanup:
    """Calls a function once. A concurrent caller blocks until that call has finished."""

    def __init__(self, function: Callable[[], object]) -> None:
        self._function, self.lock, self._is_done = function, threading.Lock(), False

    def run(self) -> None:
        with self.lock:
            if not self._is_done:
                self._function()
                self._is_done = True


_cleanups: list[_Cleanup] = []
_received_signals: list[int] = []  # Fatal signals, in order of arrival.
_uninstallers: list[Callable[[], None]] = []


@contextlib.contextmanager
def register_cleanup(function: Callable[[], object]) -> Iterator[None]:
    """Calls `function` when the block ends, or before a handled signal ends the process."""
    _cleanups.append(cleanup := _Cleanup(function))
    # Under Python's SIGINT handler there is no watchdog, so a second SIGINT aborts a hung cleanup.
    timer = threading.Timer(_CLEANUP_TIMEOUT, os.kill, (os.getpid(), signal.SIGINT))
    try:
        yield
    except KeyboardInterrupt:
        if os.name == "posix":
            timer.start()
        raise
    finally:
        try:
            cleanup.run()
        finally:
            timer.cancel()
            _cleanups.remove(cleanup)


def raise_if_terminated() -> None:
    """Raises `Terminated` if a fatal signal has arrived, in case user code has caught it."""
    if _received_signals:
        raise Terminated


@contextlib.contextmanager
def handle_termination() -> Iterator[None]:
    """Within the block, SIGINT and SIGTERM run the registered cleanups before ending the process.

    Only signals with the default disposition are handled. Signals that the program handles or
    ignores are unaffected, including SIGINT if it raises KeyboardInterrupt.
    """
    fatal_signals = [x for x in _HANDLED_SIGNALS if signal.getsignal(x) is signal.SIG_DFL]
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (fatal_signals and os.name == "posix" and is_main_thread):
        yield
        return
    arguments = (str(int(x)) for x in (os.getpid(), _KILL_TIMEOUT, *fatal_signals))
    watchdog = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _WATCHDOG_PROGRAM, *arguments],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        bufsize=0,
        start_new_session=True,  # So that the terminal's Ctrl-C does not signal the watchdog.
    )
    assert watchdog.stdin and watchdog.stdout
    os.set_blocking(watchdog.stdin.fileno(), False)
    previous_descriptor = signal.set_wakeup_fd(watchdog.stdin.fileno())

    def restore_handlers() -> None:
        _uninstallers.clear()
        for signal_number in fatal_signals:
            signal.signal(signal_number, signal.SIG_DFL)
        signal.set_wakeup_fd(previous_descriptor)

    _uninstallers.append(restore_handlers)
    watcher_args = watchdog.stdout, fatal_signals, previous_descriptor
    (thread := threading.Thread(target=_watch_signals, args=watcher_args, daemon=True)).start()
    try:
        for signal_number in fatal_signals:
            signal.signal(signal_number, _raise_terminated)
        yield
    finally:
        if _received_signals:
            _exit_by_signal(_received_signals[0])
        restore_handlers()
        with watchdog:
            watchdog.kill()
            thread.join()


def _raise_terminated(signal_number: int, frame: object) -> None:
    _received_signals.append(signal_number)
    for handled in _HANDLED_SIGNALS:
        signal.signal(handled, lambda *_: None)  # A second Ctrl-C must not abort the cleanups.
    if not any(cleanup.lock.locked() for cleanup in _cleanups):
        raise Terminated


def _watch_signals(pipe: IO[bytes], fatal_signals: list[int], previous_descriptor: int) -> None:
    while signal_byte := pipe.read(1):
        if signal_byte[0] in fatal_signals:
            _received_signals.append(signal_byte[0])
            time.sleep(_UNWIND_TIMEOUT)
            (thread := threading.Thread(target=_run_cleanups, daemon=True)).start()
            thread.join(_CLEANUP_TIMEOUT)
            _exit_by_signal(signal_byte[0])
        elif previous_descriptor >= 0:  # An asyncio event loop may be reading that descriptor.
            os.write(previous_descriptor, signal_byte)


def _run_cleanups() -> None:
    with contextlib.ExitStack() as stack:
        for cleanup in [*_cleanups]:
            stack.callback(cleanup.run)


def _exit_by_signal(signal_number: int) -> NoReturn:
    # Restore SIG_DFL through the C API, because `signal.signal` works only in the main thread.
    ctypes.pythonapi.PyOS_setsig(int(signal_number), None)
    signal.raise_signal(signal_number)
    os._exit(128 + signal_number)  # Linux does not deliver the signal to PID 1 of a container.


def _uninstall_in_child() -> None:
    """Restores the handlers after a fork, so that signalling the child does not end the parent."""
    for uninstall in [*_uninstallers]:
        uninstall()


if os.name == "posix":
    os.register_at_fork(after_in_child=_uninstall_in_child)
