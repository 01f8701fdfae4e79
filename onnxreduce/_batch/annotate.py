"""The command `note`."""

import contextlib
from pathlib import Path

from onnxreduce._batch import folder, notes
from onnxreduce._batch.publish import publish
from onnxreduce._core.errors import InputError, disk_errors
from onnxreduce._run import folder as run_folder


def annotate(path: Path, start_of_id: str, text: str) -> str:
    """Store the note, show it in the summaries, and return the fault's whole id."""
    summary = folder.status(path)
    known = {each.best.fault for each in summary.faults}
    known |= summary.baseline.ids if summary.baseline else set()
    found = sorted(each for each in known if start_of_id and each.startswith(start_of_id))
    if len(found) != 1:
        problem = "more than one fault" if found else "no fault"
        raise InputError(
            f"{path} has {problem} whose id starts with {start_of_id!r}. onnxreduce status -v "
            "lists them all."
        )
    with disk_errors():
        notes.add(path, {found[0]: text})
        # A batch that is running holds the lock, and shows the note by itself.
        with contextlib.suppress(InputError):
            lock = run_folder.locked(path, 0, "")
            try:
                if stored := folder.stored_summary(path):
                    stored.notes |= notes.read(path)
                    publish(stored, path)
            finally:
                lock.release()
    return found[0]
