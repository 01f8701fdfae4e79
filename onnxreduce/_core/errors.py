"""Errors that a user can act on. Their messages name the cause and the fix."""


class OnnxReduceError(Exception):
    """The job cannot be done. The command line prints the message and exits with 2."""


class InputError(OnnxReduceError):
    """A model, an input, an option or the output folder is unusable."""


class SetupError(OnnxReduceError):
    """A runtime, the GPU, the check command or the disk does not work."""


class Stopped(OnnxReduceError):
    """Time ran out, or the user asked to stop, before there was a result."""
