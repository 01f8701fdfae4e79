"""A TOML manifest, turned into jobs. Every mistake in it is reported at once."""

import codecs
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxreduce._batch import plan
from onnxreduce._batch.options import Spellings, absolute, anchored, read_options
from onnxreduce._batch.plan import Job
from onnxreduce._core.errors import InputError
from onnxreduce._core.words import suggestion

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT = {"format": "onnxreduce-manifest", "version": 1}
_LARGEST_BYTES = 16 << 20
_MOST_PROBLEMS_SHOWN = 20
_SECTIONS = (*FORMAT, "defaults", "matrix", "models")


def from_manifest(
    path: Path, flags: Mapping[str, Any], output: Path, spellings: Spellings
) -> list[Job]:
    reader = _Reader(path.absolute().parent, anchored(flags, Path.cwd()), output, spellings)
    reader.read(_parse(path))
    if problems := reader.problems:
        more = len(problems) - _MOST_PROBLEMS_SHOWN
        lines = problems[:_MOST_PROBLEMS_SHOWN] + ([f"... and {more} more."] if more > 0 else [])
        raise InputError("\n  ".join([f"The manifest {path} cannot be used.", *lines]))
    return list(reader.jobs.values())


def _parse(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(_LARGEST_BYTES + 1)
        if len(data) > _LARGEST_BYTES:
            raise InputError(f"{path} is over 16 MiB. Name its models with globs, or split it.")
        # Windows PowerShell's `>` writes UTF-16.
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        return dict(tomllib.loads(data.decode("utf-16" if is_wide else "utf-8-sig")))
    except OSError as error:
        raise InputError(f"The manifest {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"The manifest {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (ValueError, RecursionError) as error:
        about_escapes = any(word in str(error) for word in ("escape", "hex value"))
        hint = " Put paths with backslashes in single quotes." if about_escapes else ""
        raise InputError(f"The manifest {path} is not valid TOML: {error}.{hint}") from None


class _Reader:
    def __init__(
        self, home: Path, flags: dict[str, Any], output: Path, spellings: Spellings
    ) -> None:
        self.jobs: dict[str, Job] = {}
        self.problems: list[str] = []
        self._home = home
        self._flags = flags
        self._output = output
        self._spellings = spellings
        self._defaults: dict[str, Any] = {}
        self._matrix: dict[str, dict[str, Any]] = {}
        self._listed: set[Path] = set()

    def read(self, document: dict[str, Any]) -> None:
        for key, value in document.items():
            if key not in _SECTIONS:
                hint = suggestion(key, _SECTIONS) or " Options belong under [defaults]."
                self.problems.append(f"There is no section {key!r}.{hint}")
            elif value != FORMAT.get(key, value):
                self.problems.append(f"This onnxreduce reads {key} {FORMAT[key]}, not {value!r}.")
        self._defaults = self._options("[defaults]", document.get("defaults", {}))
        with self._about("[matrix]"):
            for variant, table in _table(document.get("matrix", {})).items():
                self._matrix[variant] = self._options(f"[matrix.{variant}]", table)
        entries = document.get("models")
        if not isinstance(entries, list) or not entries:
            self.problems.append("It lists no models. Add [[models]] entries, each with a path.")
            return
        paths = (each.get("path") for each in entries if isinstance(each, dict))
        self._listed = {absolute(each, self._home) for each in paths if isinstance(each, str)}
        for number, entry in enumerate(entries, 1):
            self._read_entry(f"[[models]] entry {number}", entry)

    def _read_entry(self, label: str, entry: Any) -> None:
        if not isinstance(entry, dict) or not isinstance(path := entry.pop("path", None), str):
            self.problems.append(f'{label}: It needs a path, as in path = "model.onnx".')
            return
        label += f" ({path})"
        name, variants = entry.pop("name", None), entry.pop("matrix", list(self._matrix))
        own = self._options(label, entry)
        with self._about(label):
            if not isinstance(variants, list) or any(v not in [*self._matrix] for v in variants):
                raise InputError(f"matrix must list some of {[*self._matrix]}, not {variants!r}.")
            for base, model in self._models(path, name):
                for variant in variants or [None]:
                    with self._about(f"{label} under [matrix.{variant}]" if variant else label):
                        written = self._defaults | own | self._matrix.get(variant or "", {})
                        self._add(f"{base}@{variant}" if variant else base, model, written)

    def _models(self, path: str, name: Any) -> list[tuple[str, Path]]:
        root, models = plan.find_models(path, self._home, self._output)
        is_single = models == [absolute(path, self._home)]
        if name is not None:
            if not (is_single and isinstance(name, str) and name):
                raise InputError("name must be a string, and goes with the path of a single file.")
            return [(name, models[0])]
        root = self._home if Path(os.path.normpath(root)).is_relative_to(self._home) else root
        # A model with an entry of its own is an exception to the globs that match it.
        kept = [each for each in models if is_single or each not in self._listed]
        return [(plan.name_of(each, root), each) for each in kept]

    def _add(self, name: str, model: Path, written: dict[str, Any]) -> None:
        # A command runs in the folder that its relative paths were written for.
        home = self._home if "check" in written else Path.cwd()
        job = plan.make_job(name, model, self._flags | written, home)
        if self.jobs.setdefault(os.path.normcase(job.folder), job) is not job:
            raise InputError(f'Another job is named {name!r} too. Give one a name = "...".')

    def _options(self, label: str, table: Any) -> dict[str, Any]:
        with self._about(label):
            return anchored(read_options(_table(table), self._spellings), self._home)
        return {}

    @contextmanager
    def _about(self, label: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if (problem := f"{label}: {error}") not in self.problems[-_MOST_PROBLEMS_SHOWN:]:
                self.problems.append(problem)


def _table(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InputError(f"It must be a table of its own, under a [header], not {value!r}.")
    return value
