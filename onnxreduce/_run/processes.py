"""A worker's process: in our own Python, or at the far end of a link."""

import contextlib
import json
import os
import queue
import tempfile
from dataclasses import replace
from pathlib import Path

from onnxreduce._core import files
from onnxreduce._core.child import Child
from onnxreduce._core.files import WEIGHTS
from onnxreduce._core.request import Request, Run
from onnxreduce._hosted import messages
from onnxreduce._hosted.pipes import take_log
from onnxreduce._run.link import Link, LinkLost
from onnxreduce._run.own_worker import store


class Died(Exception):
    """The process has ended. The message is the signal's name, or the exit code."""


class OwnProcess:
    """A child of this process, which reads our files where they lie."""

    def __init__(self, runtime: str, variables: dict[str, str], folder: Path) -> None:
        handle, self._log = tempfile.mkstemp(".log", "worker-", folder)
        os.close(handle)
        with open(self._log, "ab") as log:
            self._child = Child("onnxreduce._run.own_worker", [runtime, self._log], variables, log)

    def send(self, request: Request) -> None:
        self._child.send(request)

    def receive(self, seconds: float) -> Run | str | None:
        """Its answer, or the stage that it has entered, or None if nothing came in time."""
        try:
            reply: Run | str | None = self._child.receive(seconds)
        except EOFError:
            raise Died(self._child.cause_of_death()) from None
        return reply

    def take_log(self) -> str:
        """What it has printed since the last call."""
        return take_log(self._log)

    def resident_bytes(self) -> int:
        return self._child.resident_bytes()

    def close(self) -> None:
        self._child.close()
        with contextlib.suppress(OSError):
            os.unlink(self._log)


class FarProcess:
    """The same, with every file sent over the link. Any call but `close` may raise `LinkLost`."""

    def __init__(self, runtime: str, variables: dict[str, str], link: Link) -> None:
        self._link = link
        self._number, self._inbox = link.new_inbox()
        self._model = self._store = ""
        link.send("start", self._number, json.dumps([runtime, variables]).encode())

    def send(self, request: Request) -> None:
        link, settings, self._store = self._link, dict(request.settings), request.store
        if request.model:
            model = Path(request.model)
            for data in filter(Path.exists, (model.with_name(WEIGHTS), Path(f"{model}.data"))):
                link.copy(data)
            self._model = link.lend(model)
        if "plugins" in settings:
            settings["plugins"] = list(map(self._library, settings["plugins"]))
        if "timing_cache" in settings:
            settings["timing_cache"] = link.copy(Path(settings["timing_cache"]))
        # It may have no ml_dtypes, and runners take these types widened too.
        feeds = {name: files.portable(each) for name, each in request.feeds.items()}
        fields = request.action, settings, link.path_of(self._model), feeds
        link.send("request", self._number, messages.encode(fields))

    def receive(self, seconds: float) -> Run | str | None:
        try:
            kind, payload = self._inbox.get(timeout=seconds)
        except queue.Empty:
            if self._link.is_lost:
                raise LinkLost from None
            return None
        if kind == "died":
            raise Died(payload.decode())
        if isinstance(reply := messages.decode(payload), str):
            return reply
        self._return_model()
        run = Run(**reply)
        outputs = store(run.outputs, self._store) if self._store else run.outputs
        return replace(run, outputs=outputs, message=self._without_paths(run.message))

    def take_log(self) -> str:
        return self._without_paths(self._link.ask("log", self._number))

    def close(self) -> None:
        with contextlib.suppress(LinkLost):
            self._link.send("kill", self._number)
            self._return_model()

    def _library(self, path: str) -> str:
        """One that is there already was built for that machine, and may need its neighbours."""
        is_there = self._link.ask("exists", self._number, path.encode())
        return path if is_there or not os.path.isfile(path) else self._link.copy(Path(path))

    def _return_model(self) -> None:
        if self._model:
            self._link.remove(self._model)
            self._model = ""

    def _without_paths(self, text: str) -> str:
        """Reports are scrubbed only of this machine's."""
        for folder in (self._link.facts["folder"], self._link.facts["home"]):
            text = text.replace(f"{folder}/", "<path>/") if len(folder) > 1 else text
        return text
