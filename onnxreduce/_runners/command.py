"""Running a check command, and judging how it ended.

It runs under a worker so that it cannot outlive the main process.
"""

from __future__ import annotations

import contextlib
import re
import shutil
import signal
import subprocess
from typing import Any


def describe(settings: Any, log: Any) -> dict[str, Any]:
    program = settings["command"][0]
    if shutil.which(program) is None:
        raise OSError(
            f"The check command {program!r} was not found, or is not executable. It "
            "runs with no shell: name a program, as in --check 'python check.py {model} {inputs}'."
        )
    return {"runtime": "check command", "version": ""}


def run_command(model: str, feeds: Any, settings: Any, stage: Any) -> dict[str, Any]:
    try:
        process = subprocess.Popen(settings["command"], stdin=subprocess.DEVNULL)
    except OSError as error:
        raise OSError(f"The check command cannot be started: {error}.") from error
    with stage("run"):
        return {"exit_code": process.wait()}


def judge_command(code: int, log: str, settings: Any) -> tuple[str, str] | None:
    """The signature and the message of a failure, or None. The rules are Polygraphy's."""
    patterns, codes = settings.get("fail_regex", ()), settings.get("fail_code", ())
    match = next(filter(None, (re.search(each, log) for each in patterns)), None)
    has_the_code = code in codes if codes else bool(patterns) or code != 0
    if code in settings.get("ignore_fail_code", ()) or not has_the_code or (patterns and not match):
        return None
    # A script that trips over a small model also exits with 1, but with another exception.
    exceptions = re.findall(
        r"(?m)^Traceback \(most recent call last\):\r?\n(?:[ \t].*\n)+([\w.]+)", log
    )
    parts = [] if match else [describe_exit(code)] * (not codes) + exceptions[-1:]
    detail = match[0][:1000] if match else "\n".join(log.strip().splitlines()[-5:])[-1000:]
    return ", ".join(["the check fails", *parts]), describe_exit(code) + (detail and f": {detail}")


def describe_exit(code: int) -> str:
    with contextlib.suppress(ValueError):
        return signal.Signals(-code).name
    return f"exit code {code}"
