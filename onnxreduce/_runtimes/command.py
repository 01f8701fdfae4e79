"""The user's check command. It runs under a worker so that it cannot outlive the main process."""

import shutil
import subprocess
from typing import Any

from onnxreduce._core.errors import SetupError
from onnxreduce._core.job import Job, Run, Settings
from onnxreduce._runtimes.protocol import Monitor


def describe(settings: Settings, monitor: Monitor) -> dict[str, Any]:
    if shutil.which(settings.command[0]) is None:
        raise SetupError(
            f"The check command {settings.command[0]!r} was not found, or is not executable. It "
            "runs with no shell: name a program, as in --check 'python check.py {model} {inputs}'."
        )
    return {"runtime": "check command", "version": "", "tf32": False}


def run(job: Job, monitor: Monitor) -> Run:
    monitor.enter("run")
    try:
        code = subprocess.call(job.settings.command, stdin=subprocess.DEVNULL)
    except OSError as error:
        raise SetupError(f"The check command cannot be started: {error}.") from error
    return Run(details={"exit_code": code})
