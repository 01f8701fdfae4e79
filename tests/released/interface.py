"""What programs can rely on, a line for each name."""

import dataclasses
import inspect

import typer.main

import onnxreduce
from onnxreduce._cli.app import app
from onnxreduce._core import results
from onnxreduce._core.options import Options


def interface():
    for name, command in typer.main.get_command(app).commands.items():
        flags = {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)}
        yield from (f"onnxreduce {name} {flag}" for flag in sorted(flags) if flag.startswith("-"))
    public = [getattr(onnxreduce, name) for name in onnxreduce.__all__]
    for each in filter(inspect.isfunction, public):
        for position, parameter in enumerate(inspect.signature(each).parameters.values()):
            place = f" at {position}" if parameter.kind is parameter.POSITIONAL_OR_KEYWORD else ""
            yield f"{each.__name__}({parameter.name}{place})"
    # Results hold classes that have no public name.
    held = filter(dataclasses.is_dataclass, vars(results).values())
    for each in dict.fromkeys([*filter(inspect.isclass, public), *held]):
        yield f"class {each.__name__}({each.__base__.__name__})"
        names = {*getattr(each, "__dataclass_fields__", ()), *vars(each)}
        yield from (f"{each.__name__}.{name}" for name in sorted(names) if name[0] != "_")
    yield from (f"option {each.name}" for each in dataclasses.fields(Options))
