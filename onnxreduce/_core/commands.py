"""Commands that the user gives as an option."""

import os
import shlex
from typing import Any

from onnxreduce._core.errors import InputError


def command_words(command: Any, flag: str = "--check") -> tuple[str, ...]:
    try:
        if isinstance(command, str):
            # Backslashes separate folders on Windows.
            command = shlex.split(command if os.name == "posix" else command.replace("\\", "\\\\"))
    except ValueError as error:
        raise InputError(f"{flag} cannot be split into words: {error}.") from None
    if not command:
        example = "python check.py {model}" if flag == "--check" else "ssh orin python3"
        raise InputError(f"{flag} is empty. Give a command, as in '{example}'.")
    return tuple(map(os.fspath, command))


def python_words(command: Any, flag: str) -> tuple[str, ...]:
    """Of a command that starts a Python; none for our own."""
    if command is None:
        return ()
    is_one_word = isinstance(command, str) and os.path.isfile(command)
    program, *arguments = command_words([command] if is_one_word else command, flag)
    return os.path.expanduser(program), *arguments
