"""The far end of a link: it keeps the files that it is sent, starts workers, and relays for them.

It loads no runtime, so it outlives a worker's crash and can say how that ended. Once the pipe
closes or falls silent, it ends its workers and removes its folder.
"""

from __future__ import annotations

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from typing import IO, Any

from onnxreduce._hosted import system
from onnxreduce._hosted.pipes import (
    BEAT_SECONDS,
    read_frame,
    take_log,
    take_standard_streams,
    write_frame,
)
from onnxreduce._runners.command import describe_exit

_MOST_SILENT_BEATS = 120
_WORKER = (
    "import sys; sys.path[:1] = [sys.argv[1], *filter(None, sys.path[:1])]; "
    "from onnxreduce._hosted.worker import main; main(*sys.argv[2:])"
)


def main(folder: str) -> None:
    requests, replies = take_standard_streams()
    _remove_if_killed(folder, [requests.fileno(), replies.fileno()])
    agent = _Agent(folder, replies)
    for name in {"SIGTERM", "SIGHUP", "SIGINT"} & signal.Signals.__members__.keys():
        signal.signal(getattr(signal, name), lambda *_: agent.end())
    try:
        agent.send("answer", 0, json.dumps(_facts(folder)).encode())
        threading.Thread(target=agent.beat, daemon=True).start()
        while True:
            kind, number, payload = read_frame(requests, agent.heard)
            getattr(agent, f"on_{kind}")(number, payload)
    except EOFError:
        pass
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr)
    finally:
        agent.end()


def _facts(folder: str) -> dict[str, Any]:
    packages = ("numpy", "tensorrt", "tensorrt_rtx")
    return {
        "folder": folder,
        "home": os.path.expanduser("~"),
        "packages": [each for each in packages if importlib.util.find_spec(each)],
        "cores": system.cores(),
        "memory": system.available_memory(),
        "gpus": system.query_gpus("name,memory.total,driver_version"),
        "visible_gpus": os.environ.get("CUDA_VISIBLE_DEVICES"),
        "system": system.describe(with_gpu=True),
    }


def _remove_if_killed(folder: str, streams: list[int]) -> None:
    """Leave a process outside this one's family, which waits for it to end, however it does."""
    if not hasattr(os, "fork"):
        return
    watched, held = os.pipe()
    if child := os.fork():
        os.waitpid(child, 0)
        os.close(watched)
        return
    os.setsid()
    if not os.fork():
        for each in (held, 0, 1, 2, *streams):
            os.close(each)
        os.read(watched, 1)
        shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)


class _Agent:
    """Has a method `on_KIND` for each kind of frame. Workers are known by number."""

    def __init__(self, folder: str, replies: IO[bytes]) -> None:
        self._folder = folder
        self._replies = replies
        self._sending = threading.Lock()
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._silent_beats = 0

    def send(self, kind: str, number: int = 0, payload: bytes | bytearray = b"") -> None:
        with self._sending:
            write_frame(self._replies, kind, number, payload)

    def heard(self) -> None:
        self._silent_beats = 0

    def beat(self) -> None:
        """A cable that is pulled closes no pipe, so each end listens for the other."""

        def send_beats() -> None:
            with contextlib.suppress(OSError):
                while True:
                    self.send("beat")
                    time.sleep(BEAT_SECONDS)

        threading.Thread(target=send_beats, daemon=True).start()
        while self._silent_beats < _MOST_SILENT_BEATS:
            time.sleep(BEAT_SECONDS)
            self._silent_beats += 1
        self.end()

    def end(self) -> None:
        for number in list(self._workers):
            self.on_kill(number, b"")
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(0)

    def on_beat(self, number: int, payload: bytes) -> None:
        pass

    def on_start(self, number: int, payload: bytes) -> None:
        runtime, variables = json.loads(payload)
        flags = ["-E"] * sys.flags.ignore_environment + ["-s"] * sys.flags.no_user_site
        with open(self._log(number), "ab") as log:
            self._workers[number] = worker = subprocess.Popen(
                [sys.executable, *flags, "-c", _WORKER, self._folder, runtime, log.name],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env={**os.environ, **variables},
            )
        threading.Thread(target=self._relay, args=(number, worker), daemon=True).start()

    def on_request(self, number: int, payload: bytes) -> None:
        # If the worker is dead, `_relay` says so.
        with contextlib.suppress(OSError, KeyError, ValueError):
            stream = self._workers[number].stdin
            assert stream
            write_frame(stream, "request", number, payload)

    def on_log(self, number: int, payload: bytes) -> None:
        self.send("answer", number, json.dumps(take_log(self._log(number))).encode())

    def on_exists(self, number: int, path: bytes) -> None:
        self.send("answer", number, json.dumps(os.path.isfile(path.decode())).encode())

    def on_kill(self, number: int, payload: bytes) -> None:
        if worker := self._workers.pop(number, None):
            worker.kill()

    def on_append(self, number: int, payload: bytes) -> None:
        name, _, data = payload.partition(b"\0")
        path = os.path.join(self._folder, name.decode())
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "ab") as file:
            file.write(data)

    def on_remove(self, number: int, name: bytes) -> None:
        with contextlib.suppress(OSError):
            os.unlink(os.path.join(self._folder, name.decode()))

    def _log(self, number: int) -> str:
        return os.path.join(self._folder, f"{number}.log")

    def _relay(self, number: int, worker: subprocess.Popen[bytes]) -> None:
        assert worker.stdout
        with contextlib.suppress(OSError), worker:
            with contextlib.suppress(EOFError):
                while True:
                    self.send("reply", number, read_frame(worker.stdout)[2])
            cause = describe_exit(worker.wait())
            if number in self._workers:
                self.send("died", number, cause.encode())
