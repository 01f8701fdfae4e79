"""The user's check command. It runs under a worker so that it cannot outlive the main process."""

from __future__ import annotations

import shutil
import subprocess
from typing import Any


def describe(settings: Any, log: Any) -> dict[str, Any]:
    program = settings["command"][0]
    if shutil.which(program) is None:
        raise OSError(
            f"The check command {program!r} was not found, or is not executable. It "
            "runs with no shell: name a program, as in --check 'python check.py {model} {inputs}'."
        )
    return {"runtime": "check command", "version": "", "tf32": False}


def run_command(model: str, feeds: Any, settings: Any, stage: Any) -> dict[str, Any]:
    try:
        process = subprocess.Popen(settings["command"], stdin=subprocess.DEVNULL)
    except OSError as error:
        raise OSError(f"The check command cannot be started: {error}.") from error
    with stage("run"):
        return {"exit_code": process.wait()}
