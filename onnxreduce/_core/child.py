"""A Python process of ours that trades pickles with its parent, and never outlives it.

`multiprocessing` would not do: it needs a `__main__` guard in the user's script.
"""

import contextlib
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

import psutil

from onnxreduce._hosted.pipes import read_frame, take_standard_streams, write_frame
from onnxreduce._runners.command import describe_exit

# Appended, so that the child finds this package without shadowing any other.
_BOOT = (
    "import sys, importlib; _, home, lifeline, module, *rest = sys.argv; "
    "sys.path = [p for p in sys.path if p] + [home]; from onnxreduce._core.child import Parent; "
    "parent = Parent(int(lifeline)); importlib.import_module(module).main(parent, *rest)"
)


class Child:
    """Runs `module.main(parent, *arguments)`. Whatever it prints goes to `log`."""

    def __init__(
        self, module: str, arguments: Sequence[str], variables: Mapping[str, str], log: IO[bytes]
    ) -> None:
        lifeline, self._lifeline = os.pipe()
        home = str(Path(__file__).parents[2])
        self._process = subprocess.Popen(
            [sys.executable, "-c", _BOOT, home, str(lifeline), module, *arguments],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            # ONNX Runtime would otherwise report on the models that it loads.
            env={"ORT_DISABLE_TELEMETRY": "1", **os.environ, **variables},
            pass_fds=[lifeline] if os.name == "posix" else [],
            # Ctrl-C is for the main process alone.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
        os.close(lifeline)
        # Not a SimpleQueue: its timed wait never ends if a signal handler outlasts the time.
        self._replies: queue.Queue[Any] = queue.Queue()
        threading.Thread(target=self._read_replies, daemon=True).start()

    def send(self, message: object) -> None:
        """If the child is dead, `receive` says so."""
        assert self._process.stdin
        with contextlib.suppress(OSError):
            pickle.dump(message, self._process.stdin, protocol=5)
            self._process.stdin.flush()

    def receive(self, seconds: float) -> Any:
        """The next message, or None if none came in time. Raises `EOFError` if it died."""
        try:
            reply = self._replies.get(timeout=seconds)
        except queue.Empty:
            return None
        if reply is EOFError:
            raise EOFError
        return reply

    def cause_of_death(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        return describe_exit(self._process.returncode or 0)

    def resident_bytes(self) -> int:
        """The memory of the child itself; 0 once it has ended."""
        with contextlib.suppress(psutil.Error):
            if self._process.poll() is None:
                return psutil.Process(self._process.pid).memory_info().rss
        return 0

    def close(self) -> None:
        kill_family(self._process)
        os.close(self._lifeline)
        with contextlib.suppress(OSError):
            assert self._process.stdin
            self._process.stdin.close()

    def _read_replies(self) -> None:
        assert self._process.stdout
        with self._process.stdout as replies, contextlib.suppress(Exception):
            read_frame(replies)  # Skips what a sitecustomize.py printed as that Python started.
            while True:
                self._replies.put(pickle.load(replies))
        self._replies.put(EOFError)


class Parent:
    """The child's end of the pipes."""

    def __init__(self, lifeline: int) -> None:
        self._requests, self._replies = take_standard_streams()
        write_frame(self._replies, "ready")
        _die_when_closed(lifeline)
        self._messages: queue.Queue[Any] = queue.Queue()
        self._reader = threading.Thread(target=self._read_requests, daemon=True)

    def send(self, message: object) -> None:
        pickle.dump(message, self._replies, protocol=5)
        self._replies.flush()

    def receive(self) -> Any:
        """The next message. The process ends when the parent does."""
        # Not started earlier, since unpickling imports modules that may still be loading.
        if self._reader.ident is None:
            self._reader.start()
        return self._messages.get()

    def _read_requests(self) -> None:
        try:
            while True:
                self._messages.put(pickle.load(self._requests))
        finally:
            with contextlib.suppress(psutil.Error):
                for each in psutil.Process().children(recursive=True):
                    each.kill()
            os._exit(1)


def kill_family(child: "subprocess.Popen[bytes]") -> None:
    for each in _family(child):
        with contextlib.suppress(psutil.Error):
            each.kill()
    child.wait()


def _family(child: "subprocess.Popen[bytes]") -> list[psutil.Process]:
    """The child and its descendants; none once it has ended."""
    with contextlib.suppress(psutil.Error):
        if child.poll() is None:
            process = psutil.Process(child.pid)
            return [process, *process.children(recursive=True)]
    return []


def _die_when_closed(pipe: int) -> None:
    """Have the kernel end this process group with the parent, even while native code hangs."""
    if sys.platform == "linux":
        import fcntl

        # Some sandboxes lack this; `Parent` still sees its requests end.
        with contextlib.suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETSIG, signal.SIGKILL)
            fcntl.fcntl(pipe, fcntl.F_SETOWN, -os.getpgrp())
            fcntl.fcntl(pipe, fcntl.F_SETFL, os.O_ASYNC)
