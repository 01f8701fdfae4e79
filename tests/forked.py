"""The command line in a forked process, as importing it is most of a short command's cost."""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_PRELOADED = "_cli.app", "_api", "_check.check", "_check.verify", "_fix.fix", "_shrink.reduce"
_PYTHONPATH = os.environ.get("PYTHONPATH")


def can_fork():
    """A fork would not see a test's own sitecustomize.py."""
    return sys.platform == "linux" and os.environ.get("PYTHONPATH") == _PYTHONPATH


def run(words, cwd):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([*(f"onnxreduce.{each}" for each in _PRELOADED), __name__])
    with tempfile.TemporaryDirectory() as folder:
        streams = [Path(folder, name) for name in ("out", "err")]
        process = context.Process(target=_main, args=(words, cwd, dict(os.environ), streams))
        process.start()
        process.join()
        printed = (each.read_text() for each in streams)
        return subprocess.CompletedProcess(words, process.exitcode, *printed)


def _main(words, cwd, environment, streams):
    from onnxreduce._cli.app import main

    for number, path in enumerate(streams, 1):
        os.dup2(os.open(path, os.O_WRONLY | os.O_CREAT), number)
    os.chdir(cwd or ".")
    os.environ.clear()
    os.environ.update(environment)
    sys.argv = ["onnxreduce", *words]
    main()
