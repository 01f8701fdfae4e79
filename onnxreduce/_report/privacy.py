"""Reports are made to be posted, so local paths and the user's and host's names are taken out."""

import contextlib
import functools
import getpass
import os
import re
import shlex
import socket
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any, TypeVar

from onnxreduce._core.options import command_words
from onnxreduce._core.renaming import with_texts
from onnxreduce._core.results import FixResult, Result

# These identify nobody, and are common words in a log.
_GENERIC = frozenset(["root", "user", "admin", "ubuntu", "nvidia", "runner", "localhost"])
_REST = r"[^\s'\"`<>|;,:()\[\]{}]*"
_START = r"(?:(?<=file://)|(?<![\w.~/\\>-]))(?:[A-Za-z]:[\\/]|\\\\\w|~?/[\w.])"
_NEXT_WORD = re.compile(f" {_REST}")
_MOST_SPACES = 4
# All other fields hold fixed words, numbers, or names from the model, which must match its file.
_FREE_TEXT = {"model", "signature", "message", "notes", "summary", "question", "evidence", "data"}
_FREE_TEXT |= {"description", "why", "reason", "anonymization", "build_command"}
_Result = TypeVar("_Result", Result, FixResult)


class Scrubber:
    """Takes local paths and the user's and host's names out of text, and spares the model's."""

    def __init__(self, names: Iterable[str], folders: Iterable[Path]) -> None:
        """`names` are the model's, which only look like paths; `folders` are surely local."""
        self._names = set(names)
        known = {str(each.absolute()) for each in folders} | {os.path.expanduser("~")}
        self._folders = tuple(sorted((f for f in known if len(f) > 3), key=len, reverse=True))
        starts = [rf"(?<![\w.]){re.escape(each)}" for each in self._folders]
        self._path = re.compile(f"(?:{'|'.join([*starts, _START])}){_REST}")
        self._is_top_folder = functools.cache(lambda name: os.path.isdir(f"/{name}"))

    def text(self, text: str) -> str:
        if text in self._names:
            return text
        parts, done = [], 0
        for match in self._path.finditer(text):
            if match.start() >= done and self._is_local(match[0]):
                end = _end_of_path(text, match.start(), match.end())
                parts += [text[done : match.start()], _without_folders(text[match.start() : end])]
                done = end
        text = "".join([*parts, text[done:]])
        for name, label in _identities():
            if name in text:
                text = re.sub(rf"(?<![^\W_]){re.escape(name)}(?![^\W_])", label, text)
        return text

    def result(self, result: _Result) -> _Result:
        def scrubbed(field: str, text: str) -> str:
            return self.text(text) if field in _FREE_TEXT else text

        options, clean = self._options(result.options), with_texts(result, scrubbed)
        field = "further" if isinstance(result, Result) else "faults"
        others: Any = tuple(
            replace(e, options=self._options(e.options)) for e in getattr(clean, field)
        )
        return replace(clean, options=options, **{field: others})

    def _options(self, given: dict[str, Any]) -> dict[str, Any]:
        options = dict(given)
        if "check" in options and options["check"] != "<function>":
            options["check"] = shlex.join(map(self._word, command_words(options["check"])))
        if "fail_regex" in options:
            options["fail_regex"] = [self.text(each) for each in options["fail_regex"]]
        return options

    def _word(self, word: str) -> str:
        """Scrub one word of a command, in which a relative path can be recognised too."""
        flag, equals, value = word.rpartition("=")
        if os.path.isdir(os.path.dirname(value)):
            value = _without_folders(value)
        return self.text(flag + equals + value)

    def _is_local(self, path: str) -> bool:
        """Whether the path is this machine's, and not a node's name or a runtime's source file."""
        if path in self._names or path.rstrip(".") in self._names:
            return False
        if path.startswith(self._folders) or not path.startswith("/"):
            return True
        return self._is_top_folder(path.split("/")[1])


def _end_of_path(text: str, start: int, end: int) -> int:
    """Where a path ends: past its spaces, if the disk shows that they are in a folder's name."""
    reach = end
    for _ in range(_MOST_SPACES):
        word = _NEXT_WORD.match(text, reach)
        if word is None:
            break
        reach = word.end()
        folder = os.path.dirname(text[start:reach])
        if start + len(folder) > end and os.path.isdir(folder):
            return _end_of_path(text, start, reach)
    return end


def _without_folders(path: str) -> str:
    return "<path>" if os.path.isdir(path) else f"<path>/{PureWindowsPath(path).name}"


def _identities() -> list[tuple[str, str]]:
    host = socket.gethostname()
    names = [(host, "<host>"), (host.partition(".")[0], "<host>")]
    with contextlib.suppress(OSError, KeyError, ImportError):
        names.append((getpass.getuser(), "<user>"))
    return [(name, label) for name, label in names if len(name) > 1 and name not in _GENERIC]
