"""Every finished check, appended to a file: cache, history and resume in one."""

import json
import threading
from dataclasses import asdict
from pathlib import Path

from onnxreduce._core.observation import Observation


class Journal:
    """Observations by the key of what was checked, in the order they were made."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._entries: dict[str, list[Observation]] = {}
        self._lock = threading.Lock()
        self.checks = 0
        self.nodes_built = 0
        if path is not None and path.exists():
            self._read(path)
        self.resumed = self.checks

    def get(self, key: str, attempt: int) -> Observation | None:
        entries = self._entries.get(key, ())
        return entries[attempt] if attempt < len(entries) else None

    def count(self, key: str) -> int:
        return len(self._entries.get(key, ()))

    def add(self, key: str, nodes: int, observation: Observation) -> None:
        line = json.dumps({"key": key, "nodes": nodes, "observation": asdict(observation)})
        with self._lock:
            # A check that ran out of memory is not finished: a later run may have more.
            if self._path is not None and not observation.unresolved:
                with self._path.open("a", encoding="utf-8", newline="\n") as file:
                    file.write(line + "\n")
            self._remember(key, nodes, observation)

    def _remember(self, key: str, nodes: int, observation: Observation) -> None:
        self._entries.setdefault(key, []).append(observation)
        self.checks += 1
        self.nodes_built += nodes

    def _read(self, path: Path) -> None:
        with path.open("r+b") as file:
            *lines, torn = file.read().split(b"\n")
            # A kill or a full disk may have left half a line, which would spoil the next.
            file.truncate(file.tell() - len(torn))
        for line in lines:
            try:
                entry = json.loads(line)
                observation = Observation.from_json(entry["observation"])
                self._remember(entry["key"], entry["nodes"], observation)
            except (ValueError, KeyError, TypeError):
                continue  # A damaged line costs only its own check.
