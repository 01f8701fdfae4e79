"""The user's own Python: Polygraphy's `--data-loader-script`, and a `--metric`."""

import os
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from onnxreduce._core.errors import InputError
from onnxreduce._core.options import script_and_function


def run_loader(setting: str | os.PathLike[str]) -> Iterator[Any]:
    with users_function(*script_and_function(setting), "data loader script") as load:
        samples = load()
        yield from [samples] if isinstance(samples, Mapping) else () if samples is None else samples


@contextmanager
def users_function(script: str, name: str, what: str) -> Iterator[Callable[..., Any]]:
    """Within the block, whatever goes wrong becomes an error that names the script's line."""
    if not os.path.isfile(script):
        raise InputError(f"The {what} {script} does not exist. Check the path.")
    # As under `python script.py`, it may import its neighbours, and sees none of our flags.
    home, arguments = os.path.dirname(os.path.abspath(script)), sys.argv
    sys.path.insert(0, home)
    sys.argv = [script]
    try:
        function = runpy.run_path(script, run_name="users_script").get(name)
        if not callable(function):
            raise InputError(
                f"{script} defines no function {name}(). Name another as {script}:FUNCTION."
            )
        yield function
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        where = "".join([f" at line {f.lineno}" for f in frames if f.filename == script][-1:])
        raise InputError(f"{script} failed{where}: {type(error).__name__}: {error}") from error
    finally:
        sys.argv = arguments
        if home in sys.path:
            sys.path.remove(home)
