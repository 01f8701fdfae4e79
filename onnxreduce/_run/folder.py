"""The run folder. Nothing else puts a result into it, or takes one out.

Results are written elsewhere and then moved in together, so a stop or a full disk leaves the
earlier ones whole. run.json lists each with its digest, and only such a file is ever deleted.
"""

import contextlib
import itertools
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from onnxreduce._core import files
from onnxreduce._core.errors import InputError, StoppedBehind

LOCK = ".lock"
_FORMAT = {"format": "onnxreduce-run", "version": 1}
_MARKER, _REPORT, _PREVIOUS = "run.json", "report.json", "previous"


class RunFolder:
    """The folder that one run has locked for its journal and its results."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.scratch = path / files.SCRATCH
        self.journal, self.timings = path / "journal.jsonl", path / "timings"
        self.notes: list[str] = []
        """For the user: where files went that could not stay."""
        self._marker = {**_FORMAT, "fingerprint": None, **read_marker(path / _MARKER, _FORMAT)}
        self._digests = _result_digests(path, self._marker)
        self._own_faults: set[str] = set()

    def expect(self, *, anonymous: bool) -> None:
        """Before a run with --anonymize, move away the results that have the real names."""
        if anonymous and not self._marker.get("anonymous"):
            self._set_aside(self._digests, "This folder held results with your real names, which")
        self._save(anonymous=anonymous)

    def adopt(self, fingerprint: str) -> None:
        """Make this the folder of the run with this fingerprint, and move another run's away."""
        if self._marker["fingerprint"] != fingerprint:
            names = [*self._digests, self.journal.name, self.timings.name]
            self._set_aside(names, "This folder held a different run, whose files")
        self._save(fingerprint=fingerprint)

    def forget_a_pass(self) -> None:
        """If the last run found nothing, have this one check again. No search is lost by that."""
        if _read_json(self.path / _REPORT).get("status") == "passes":
            self.journal.unlink(missing_ok=True)
            self._replace(self.path, self.new_draft())

    @property
    def has_verified_result(self) -> bool:
        return bool(self._merit_at(self.path))

    def is_the_run_in(self, other: Path) -> bool:
        """Whether that folder is of the same model, inputs, settings and runtimes."""
        own = self._marker["fingerprint"]
        return bool(read_marker(other / _MARKER, _FORMAT).get("fingerprint") == own)

    def take_checks_of(self, other: Path) -> None:
        """Go on from another folder of the same run, if that has got further."""
        journal, timings = other / self.journal.name, other / self.timings.name
        if journal.is_file() and journal.stat().st_size > self.journal.stat().st_size:
            # The journal's answers hold only with the tactics that gave them.
            if timings.is_dir():
                shutil.copytree(timings, self.timings, dirs_exist_ok=True)
            files.write_bytes(self.journal, journal.read_bytes())

    def new_draft(self) -> Path:
        """An empty folder to write results into, for `publish` or `checkpoint`."""
        return Path(tempfile.mkdtemp(prefix="draft-", dir=self.scratch))

    def checkpoint(self, draft: Path) -> None:
        """Show the best so far of a run that goes on, unless a verified result is there."""
        if not self._merit_at(self.path):
            self._replace(self.path, draft)
        shutil.rmtree(draft)

    def publish(self, draft: Path, place: Path, stop_reason: str) -> None:
        """Make the draft's files the results at `place`: this folder, or a fault's below it.

        Better results of an earlier run are never deleted. If this run had to stop, they stay and
        `Stopped` is raised; if it finished, they move away.
        """
        if self._merit_at(place) > _merit(_read_json(draft / _REPORT)):
            if stop_reason:
                raise StoppedBehind(
                    f"Stopped ({stop_reason}) before getting as far as the last run. That run's "
                    f"results stay in {place}. Run the same command to resume."
                )
            self._set_aside(self._results_at(place), "The last run had other results, which")
        self._replace(place, draft)
        if place != self.path:
            self._own_faults.update(self._results_at(place))

    def clear_scratch(self) -> None:
        files.partial_path(self.path / _MARKER).unlink(missing_ok=True)
        for each in self.scratch.glob("*"):
            if each.name != files.WEIGHTS or not self._checkpoint_needs_scratch():
                shutil.rmtree(each, ignore_errors=True)
                with contextlib.suppress(OSError):
                    each.unlink()
        with contextlib.suppress(OSError):
            self.scratch.rmdir()

    def require_apart(self, sources: Iterable[object], result_names: Collection[str]) -> None:
        """Refuse to read a file that this run is going to replace."""
        folder = self.path.resolve()
        for source in (Path(each) for each in sources if isinstance(each, str | os.PathLike)):
            names = (*result_names, *self._digests)
            if any(source.resolve().is_relative_to(folder / name) for name in names):
                raise InputError(f"This run would replace {source}. Choose another folder with -o.")

    def _replace(self, place: Path, draft: Path) -> None:
        prefix = place.relative_to(self.path)
        # report.json comes last, as it says that the others are complete.
        drafted = sorted(filter(Path.is_file, draft.rglob("*")), key=lambda e: e.name == _REPORT)
        new = {(prefix / each.relative_to(draft)).as_posix(): each for each in drafted}
        old = self._results_at(place)
        in_the_way = [name for name in dict.fromkeys([*old, *new]) if not self._is_ours(name)]
        self._set_aside(in_the_way, "Files that you had put or changed in this folder")
        digests = {name: files.digest(file) for name, file in new.items()}
        for name in set(old) - new.keys():
            self._remove(name)
        # Until all are in place, a file may have its old content or its new.
        self._digests |= {name: f"{self._digests.get(name, '')} {digests[name]}" for name in new}
        self._save()
        for name, file in new.items():
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            os.replace(file, self.path / name)
        self._digests |= digests
        self._save()

    def _results_at(self, place: Path) -> list[str]:
        listed = (name for name in self._digests if name not in self._own_faults)
        return [name for name in listed if (self.path / name).is_relative_to(place)]

    def _merit_at(self, place: Path) -> tuple[int, ...]:
        names = self._results_at(place)
        is_whole = names and all((self.path / name).exists() for name in names)
        return _merit(_read_json(place / _REPORT)) if is_whole else ()

    def _is_ours(self, name: str) -> bool:
        return _is_unchanged(self.path / name, self._digests.get(name, ""))

    def _remove(self, name: str) -> None:
        self._digests.pop(name, None)
        (self.path / name).unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            os.removedirs((self.path / name).parent)  # Only those that are now empty.

    def _set_aside(self, names: Iterable[str], subject: str) -> None:
        names = list(names)
        if present := [name for name in names if os.path.lexists(self.path / name)]:
            numbered = (self.path / _PREVIOUS / str(number) for number in itertools.count(1))
            archive = next(each for each in numbered if not each.exists())
            archive.mkdir(parents=True)
            shutil.copy(self.path / _MARKER, archive)
            for name in present:
                os.renames(self.path / name, archive / name)
            self.notes.append(f"{subject} are now in {_PREVIOUS}/{archive.name}.")
        for name in names:
            self._digests.pop(name, None)

    def _save(self, **fields: object) -> None:
        self._marker |= {**fields, "files": self._digests}
        files.write_text(self.path / _MARKER, json.dumps(self._marker) + "\n")

    def _checkpoint_needs_scratch(self) -> bool:
        """Whether an unfinished run's repro points at the weights there."""
        repro = self.path / "repro.onnx"
        if not repro.is_file() or repro.stat().st_size > 256 << 20:
            return False
        return files.WEIGHTS_IN_SCRATCH.encode() in repro.read_bytes()


@contextlib.contextmanager
def claim(path: Path) -> Iterator[RunFolder]:
    """Lock the folder for one run. If the run leaves nothing there, it is as it was before."""
    path, existed = path.absolute(), path.exists()
    require_ours(path, _MARKER, _FORMAT, "holds files that onnxreduce did not write")
    lock = locked(path, 0, f"Another run is using {path}. Wait for it, or choose another -o.")
    try:
        folder = RunFolder(path)
        folder._save()
        folder.clear_scratch()
        folder.scratch.mkdir(exist_ok=True)
        try:
            yield folder
        finally:
            folder.clear_scratch()
    finally:
        is_unused = {each.name for each in path.iterdir()} <= {_MARKER, LOCK}
        if is_unused:
            (path / _MARKER).unlink(missing_ok=True)
        lock.release()
        if is_unused:
            with contextlib.suppress(OSError):
                (path / LOCK).unlink(missing_ok=True)
                if not existed:
                    path.rmdir()


def has_all_results(path: Path) -> bool:
    """Whether a run has finished here, and none of the files that it wrote is gone."""
    names = _result_names(path, read_marker(path / _MARKER, _FORMAT))
    return "report.md" in names and all((path / name).exists() for name in names)


def copy_results(run: Path, place: Path, copy: Path, left_out: tuple[str, ...] = ()) -> bool:
    """Copy the results at `place`, in another run's folder. False if one is gone or was changed.

    `left_out` has the starts of the paths that stay behind.
    """
    digests = _result_digests(run, read_marker(run / _MARKER, _FORMAT))
    for name in (name for name in digests if (run / name).is_relative_to(place)):
        relative = (run / name).relative_to(place)
        if relative.as_posix().startswith(left_out):
            continue
        if not _is_unchanged(run / name, digests[name]):
            return False
        (copy / relative).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(run / name, copy / relative)
    return (copy / "report.md").exists()


def locked(path: Path, seconds: float, busy_message: str) -> FileLock:
    """Make the folder if need be, and return its lock, which is held."""
    lock = FileLock(path / LOCK, thread_local=False)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=seconds)
    except Timeout:
        raise InputError(busy_message) from None
    except OSError as error:
        raise InputError(
            f"The folder {path} cannot be written: {error.strerror}. Choose another with -o."
        ) from error
    return lock


def require_ours(path: Path, marker_name: str, form: dict[str, Any], complaint: str) -> None:
    """Refuse a folder with files and no marker of this form, apart from what a kill leaves."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file. Name a folder with -o.")
    harmless = {path / LOCK, files.partial_path(path / marker_name)}
    if not read_marker(path / marker_name, form) and not harmless.issuperset(path.glob("*")):
        raise InputError(f"{path} {complaint}. Name a new or empty folder with -o.")


def read_marker(file: Path, form: dict[str, Any]) -> dict[str, Any]:
    """The marker file's content; empty if it is missing, damaged or of another format."""
    marker = _read_json(file)
    if marker.get("format") != form["format"]:
        return {}
    if marker.get("version") != form["version"]:
        raise InputError(f"{file.parent} was written by a newer onnxreduce. Upgrade to use it.")
    return marker


def _is_unchanged(file: Path, listed: str) -> bool:
    """Whether it has one of the digests that run.json lists for it."""
    digests = listed.split()
    return bool(digests) and file.is_file() and files.digest(file) in digests


def _result_names(path: Path, marker: dict[str, Any]) -> list[str]:
    """The results that earlier runs wrote."""
    if not isinstance(names := marker.get("files"), dict):
        unlisted = _unlisted_results(path) if marker else ()
        names = [each.relative_to(path).as_posix() for each in unlisted]
    # The folder may be a stranger's, whose list must not reach outside it.
    return [n for n in names if (path / n).resolve().parent.is_relative_to(path.resolve())]


def _result_digests(path: Path, marker: dict[str, Any]) -> dict[str, str]:
    """Each result with its digest, for which a folder with no list has to be read whole."""
    names = _result_names(path, marker)
    if isinstance(listed := marker.get("files"), dict):
        return {name: str(listed[name]) for name in names}
    return {name: files.digest(path / name) if (path / name).is_file() else "" for name in names}


def _unlisted_results(path: Path) -> Iterator[Path]:
    """Up to 0.2.0, run.json had no list. The report tells which files its command wrote."""
    for place in (path, *path.glob("faults/[0-9]*")):
        report = _read_json(place / _REPORT)
        names = {*files.REPORTS}
        if report.get("format") == "onnxreduce-fix":
            names |= {*files.OF_A_FIX}
            yield from [place / str(report["file"])] if report.get("file") else ()
        elif report.get("failure"):
            names |= {*files.OF_A_REPRO} - {files.TIMING_CACHE}
            names |= {files.TIMING_CACHE} if report.get("needs_timing_cache") else set()
            if "calibration_cache" not in report.get("options", ()):
                names.remove(files.CALIBRATION_CACHE)
            yield from (*place.glob("other/[0-9]*.onnx"), *place.glob("other/[0-9]*.npz"))
        yield from (place / name for name in sorted(names) if (place / name).is_file())


def _merit(report: dict[str, Any]) -> tuple[int, ...]:
    """Of two reports of one run, the greater is of more use. Empty if nothing in it is verified."""
    with contextlib.suppress(KeyError, TypeError):
        if report["format"] == "onnxreduce-fix":
            passes = {"not-fixed": 0, "extra-outputs": 1}.get(report["status"], 2)
            changes = sum(len(each["nodes"]) for each in report["changes"]) if passes else 0
            return passes, not report["is_cut_short"], -changes, len(report["faults"])
        if report["verified"]:
            unfinished, faults = report["unfinished"], len(report["further"])
            return "search" not in unfinished, -len(report["nodes"]), faults, -len(unfinished)
    return ()


def _read_json(file: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(content := json.loads(file.read_bytes()), dict):
            return content
    return {}
