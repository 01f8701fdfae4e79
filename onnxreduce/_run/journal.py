"""Every finished trial, appended to a file: cache, history and resume in one."""

import json
import threading
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from onnxreduce._core.conform import restored
from onnxreduce._core.trial import Observation, Trial

# The version of the rules for judging. Raise it when they change what a check says: the whole
# model is then checked again, as is whatever ended in an error. The other answers stay, unless a
# model that is checked again now gets another verdict.
_RULES = 9
_OPTIONAL = ("forgiven", "void", "is_cut_short", "fused", "stand_in", "pinned", "scores", "refused")


class Journal:
    """Observations by the trial's key, in the order they were made."""

    def __init__(self, path: Path | None = None) -> None:
        self._path = path
        self._entries: dict[str, list[Observation]] = {}
        self._outdated: dict[str, Observation] = {}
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

    def forget_outdated(self, sample_keys: Iterable[str]) -> None:
        """Have the trials of these whole models run again, if older rules judged them."""
        # The key of an experiment on a sample, or of a changed model, holds this much of its own.
        marks = [key[:16] for key in sample_keys]
        for key in (key for key in self._outdated if any(mark in key for mark in marks)):
            self._entries.pop(key, None)

    def add(self, trial: Trial, observation: Observation) -> None:
        seen = {name: value for name, value in asdict(observation).items() if value is not None}
        seen = {name: v for name, v in seen.items() if v or name not in _OPTIONAL}
        entry = {"key": trial.key, "nodes": trial.size.nodes, "observation": seen, "rules": _RULES}
        entry |= {"experiment": True} if trial.is_experiment else {}
        with self._lock:
            # A check that ran out of memory is not finished: a later run may have more.
            if self._path is not None and not observation.unresolved:
                with self._path.open("a", encoding="utf-8", newline="\n") as file:
                    file.write(json.dumps(entry) + "\n")
            self._remember(entry, observation)

    def _remember(self, entry: dict[str, Any], observation: Observation) -> None:
        if not entry.get("experiment"):
            self.nodes_built += entry["nodes"]
            self.checks += 1
        key = entry["key"]
        if entry.get("rules", 1) < _RULES:
            if any(each.kind == "error" for each in observation.failures):
                return
            self._outdated.setdefault(key, observation)
        elif earlier := self._outdated.pop(key, None):
            self._entries.pop(key, None)
            if _failure_of(earlier) != _failure_of(observation):
                while self._outdated:
                    self._entries.pop(self._outdated.popitem()[0], None)
        self._entries.setdefault(key, []).append(observation)

    def _read(self, path: Path) -> None:
        with path.open("r+b") as file:
            *lines, torn = file.read().split(b"\n")
            # A kill or a full disk may have left half a line, which would spoil the next.
            file.truncate(file.tell() - len(torn))
        for line in lines:
            try:
                entry = json.loads(line)
                self._remember(entry, restored(Observation, entry["observation"]))
            except (ValueError, KeyError, TypeError):
                continue  # A damaged line costs only its own check.


def _failure_of(observation: Observation) -> list[tuple[str, bool]]:
    return [(each.signature, each.rounding) for each in observation.failures[:1]]
