"""The connection to a Python that a command of the user's starts, here or on another machine.

execnet would not do: it passes its code as an argument, which `ssh` hands to a shell, and it takes
the banner of an NGC container for a broken answer.
"""

import base64
import contextlib
import itertools
import json
import os
import queue
import subprocess
import tempfile
import threading
import time
import zlib
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import IO, Any, cast

from onnxreduce._core.budget import Budget
from onnxreduce._core.child import kill_family
from onnxreduce._core.errors import SetupError
from onnxreduce._core.side import Side
from onnxreduce._hosted.pipes import BEAT_SECONDS, read_frame, write_frame

# A container's image may have to be pulled first.
_START_SECONDS = 600
_MOST_SILENT_BEATS = 30
_POLL_SECONDS = 0.05
_CLOSE_SECONDS = 5
_PIECE = 4 << 20
# With -i, Python runs each line as it comes, so no code has to get past a shell. The empty script
# keeps the current folder, which may be a stranger's bundle, off the path of imports.
_FLAGS = ("-q", "-i", "/dev/null")
# Any release of Python can read this.
_FIRST_LINE = (
    "import base64, os, sys, zlib; "
    "sys.excepthook = lambda *e: (sys.__excepthook__(*e), os._exit(1)); "
    "_ = sys.version_info >= (3, 8) or sys.exit('It is Python ' + sys.version.split()[0]); "
    "exec(zlib.decompress(base64.b64decode('{}')))\n"
)
_INSTALL = """
import pathlib, tempfile
folder = tempfile.mkdtemp(prefix="onnxreduce-agent-")
for name, text in {}.items():
    path = pathlib.Path(folder, "onnxreduce", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, "utf-8")
sys.path.insert(0, folder)
from onnxreduce._hosted.agent import main
main(folder)
"""

Inbox = queue.Queue[tuple[str, Any]]
_SECONDS_BEFORE_TRIES = (0, 2, 8)


class LinkLost(Exception):
    """The pipe closed or fell silent, which says nothing about any model."""


class Link:
    """One pipe to the agent in `_hosted`. All workers of a Python share it, and its files."""

    def __init__(self, python: Sequence[str], flag: str, budget: Budget) -> None:
        """Raises `SetupError`, naming `flag`, if the command starts no usable Python."""
        self.is_lost = False
        self._budget = budget
        self._sending, self._asking, self._copying = (threading.Lock() for _ in range(3))
        self._answers: Inbox = queue.Queue()
        self._inboxes = {0: self._answers}
        self._numbers = itertools.count(1)
        self._folders: dict[Path, int] = {}
        self._copies: dict[str, tuple[int, int]] = {}
        self._silent_beats = 0
        with tempfile.TemporaryFile() as log:
            self._process = _start(python, flag, log)
            self._pipe = cast(IO[bytes], self._process.stdin)
            threading.Thread(target=self._read, daemon=True).start()
            try:
                self.facts: dict[str, Any] = self._answer(_START_SECONDS)
            except BaseException as error:
                self.close()
                if not isinstance(error, LinkLost):
                    raise
                log.seek(0)
                said = log.read().decode(errors="replace").replace(">>> ", "").strip()[-1000:]
                raise SetupError(
                    f"{flag} did not start a Python of 3.8 or later. It must ask for no password, "
                    f"and docker run needs -i and no -t. It said: {said or 'nothing'}"
                ) from None
        for task in (self._send_beats, self._count_silence):
            threading.Thread(target=task, daemon=True).start()

    def new_inbox(self) -> tuple[int, Inbox]:
        """A number for a worker, and where its frames arrive."""
        number = next(self._numbers)
        return number, self._inboxes.setdefault(number, queue.Queue())

    def send(self, kind: str, worker: int = 0, payload: bytes = b"") -> None:
        try:
            with self._sending:
                write_frame(self._pipe, kind, worker, payload)
        except (OSError, ValueError):
            self.is_lost = True
            raise LinkLost from None

    def ask(self, kind: str, worker: int = 0, payload: bytes = b"") -> Any:
        with self._asking:
            self.send(kind, worker, payload)
            return self._answer()

    def copy(self, path: Path) -> str:
        """Have the file there, beside its neighbours, and return its path. It is sent only once."""
        stat, name = path.stat(), self._name_for(path.parent, path.name)
        with self._copying:
            if self._copies.get(name) != (stamp := (stat.st_size, stat.st_mtime_ns)):
                self._copies.pop(name, None)
                self.remove(name)
                self._write(path, name)
                self._copies[name] = stamp
        return self.path_of(name)

    def lend(self, path: Path) -> str:
        """The same for a file that serves one request. It returns a name for `remove`."""
        name = self._name_for(path.parent, f"lent-{next(self._numbers)}{path.suffix}")
        self._write(path, name)
        return name

    def remove(self, name: str) -> None:
        self.send("remove", payload=name.encode())

    def path_of(self, name: str) -> str:
        return f"{self.facts['folder']}/{name}"

    def close(self) -> None:
        """Give the agent the time to remove its files."""
        self.is_lost = True
        threading.Thread(target=self._close_pipe, daemon=True).start()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLOSE_SECONDS)
        self._cut()

    def _close_pipe(self) -> None:
        with contextlib.suppress(OSError):
            self._pipe.close()

    def _cut(self) -> None:
        self.is_lost = True
        kill_family(self._process)

    def _name_for(self, folder: Path, name: str) -> str:
        return f"{self._folders.setdefault(folder, next(self._numbers))}/{name}"

    def _write(self, path: Path, name: str) -> None:
        with path.open("rb") as file:
            for _ in range(0, os.fstat(file.fileno()).st_size + 1, _PIECE):
                self._budget.enforce_within_a_check()
                self.send("append", payload=b"%s\0%s" % (name.encode(), file.read(_PIECE)))

    def _answer(self, seconds: float | None = None) -> Any:
        """Only the first, for which there is a limit, may be given up: others would get mixed."""
        started = time.monotonic()
        while True:
            with contextlib.suppress(queue.Empty):
                return json.loads(self._answers.get(timeout=_POLL_SECONDS)[1])
            if self.is_lost or (seconds and time.monotonic() - started > seconds):
                raise LinkLost
            if seconds:
                self._budget.enforce_within_a_check()

    def _read(self) -> None:
        def heard() -> None:
            self._silent_beats = 0

        replies = cast(IO[bytes], self._process.stdout)
        with replies, contextlib.suppress(EOFError, OSError, ValueError, KeyError):
            self._pipe.write(_first_line())
            self._pipe.flush()
            while True:
                kind, worker, payload = read_frame(replies, heard)
                if kind != "beat":
                    self._inboxes[0 if kind == "answer" else worker].put((kind, payload))
        self.is_lost = True

    def _send_beats(self) -> None:
        with contextlib.suppress(LinkLost):
            while not self.is_lost:
                self.send("beat")
                time.sleep(BEAT_SECONDS)

    def _count_silence(self) -> None:
        """In beats and not by the clock, so that it stands still while this process does."""
        while not self.is_lost:
            time.sleep(BEAT_SECONDS)
            self._silent_beats += 1
            if self._silent_beats >= _MOST_SILENT_BEATS:
                self._cut()


def _start(python: Sequence[str], flag: str, log: IO[bytes]) -> "subprocess.Popen[bytes]":
    try:
        return subprocess.Popen(
            [*python, *_FLAGS],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            # Ctrl-C is for the main process alone.
            start_new_session=True,
            creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
        )
    except OSError as error:
        raise SetupError(
            f"{flag} cannot start {python[0]!r}: {error.strerror}. Give a command such as "
            "old/bin/python or 'ssh orin python3'."
        ) from None


def _first_line() -> bytes:
    sources = {"__init__.py": ""} | {
        f"{package}/{each.name}": each.read_text("utf-8")
        for package in ("_hosted", "_runners")
        for each in resources.files(f"onnxreduce.{package}").iterdir()
        if each.name.endswith(".py")
    }
    program = zlib.compress(_INSTALL.format(ascii(sources)).encode())
    return _FIRST_LINE.format(base64.b64encode(program).decode()).encode()


class Links:
    """Safe from many threads."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._links: dict[tuple[str, ...], Link] = {}
        self._given_up: dict[tuple[str, ...], str] = {}
        self._lock = threading.Lock()

    def to(self, side: Side) -> Link:
        """Raises `SetupError` if its Python does not start, or cannot be reached any more."""
        with self._lock:
            link = self._links.get(side.python)
            if link is None:
                link = Link(side.python, side.python_flag, self._budget)
            elif link.is_lost:
                link.close()
                link = self._again(side)
            self._links[side.python] = link
        if "numpy" not in link.facts["packages"]:
            raise SetupError(f"The Python of {side.python_flag} has no NumPy. Install it there.")
        return link

    def close(self) -> None:
        while self._links:
            self._links.popitem()[1].close()

    def _again(self, side: Side) -> Link:
        reason = self._given_up.get(side.python)
        for seconds in () if reason else _SECONDS_BEFORE_TRIES:
            for _ in range(10 * seconds):
                self._budget.enforce_within_a_check()
                time.sleep(0.1)
            try:
                return Link(side.python, side.python_flag, self._budget)
            except SetupError as error:
                reason = str(error).partition("It said: ")[2] or str(error)
        self._given_up[side.python] = str(reason)
        raise SetupError(
            f"The connection to {side.python_flag} was lost, and could not be made again "
            f"({reason}). That says nothing about the model. Once the connection is back, run the "
            "same command to resume."
        )
