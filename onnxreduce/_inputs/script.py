"""Polygraphy's `--data-loader-script`: the user's own Python, which yields samples."""

import os
import runpy
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from onnxreduce._core.errors import InputError
from onnxreduce._core.options import script_and_function


def run_loader(setting: str | os.PathLike[str]) -> Iterator[Any]:
    script, function = script_and_function(setting)
    if not os.path.isfile(script):
        raise InputError(f"The data loader script {script} does not exist. Check the path.")
    # As under `python script.py`, it may import its neighbours, and sees none of our flags.
    home, arguments = os.path.dirname(os.path.abspath(script)), sys.argv
    sys.path.insert(0, home)
    sys.argv = [script]
    try:
        load = runpy.run_path(script, run_name="data_loader").get(function)
        if not callable(load):
            raise InputError(
                f"{script} defines no function {function}(). Name another as {script}:FUNCTION."
            )
        samples = load()
        yield from [samples] if isinstance(samples, Mapping) else () if samples is None else samples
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
