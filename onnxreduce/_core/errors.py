"""Errors that a user can act on. Their messages name the cause and the fix."""

from collections.abc import Iterator
from contextlib import contextmanager


class OnnxReduceError(Exception):
    """The job cannot be done. The command line prints the message and exits with 2."""


class InputError(OnnxReduceError):
    """A model, an input, an option or the output folder is unusable."""


class BadModel(InputError):
    """The file is no valid model, or the model gives nothing to compare on its inputs."""


class OtherTactics(InputError):
    """A repro has passed without the timing cache that it needs, which shows nothing."""

    version = ""
    """Of the runtime that it passed with."""


class SetupError(OnnxReduceError):
    """A runtime, the GPU, the check command or the disk does not work."""


class OutOfMemory(SetupError):
    """The host or the GPU has too little memory free."""


class Stopped(OnnxReduceError):
    """Time ran out, or the user asked to stop, before there was a result."""


class StoppedBehind(Stopped):
    """The run had not caught up with an earlier one in its folder. The message is a sentence."""


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise OutOfMemory("Out of memory. Free some, or use smaller inputs.") from error
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise SetupError(
            f"A file could not be written or read{where}: {error.strerror or error}. Fix that, "
            "then run the same command to resume."
        ) from error


@contextmanager
def plain_errors() -> Iterator[None]:
    """Around a command: a disk's error, or a stop's bare "out of time", becomes a sentence."""
    try:
        with disk_errors():
            yield
    except StoppedBehind as error:
        raise Stopped(str(error)) from None
    except Stopped as reason:
        raise Stopped(f"Stopped ({reason}) before there was a result. Give it more time.") from None
