"""The tactics that a build with an editable timing cache tried, from its verbose log."""

import re
from typing import Any

_OPERATION = re.compile(r"Autotuning op (.*)\(key: (0x[0-9a-f]+)\):")
# Its number, three figures, its kernel and its hash.
_ROW = re.compile(r"^(?:.*\] )? *\d+,(?:[^,\n]*,){3} *([^,\n]*), *(0x[0-9a-f]+),", re.M)
_SELECTED = re.compile(r"The selected tactic is \(tactic hash, cost\(in ms\)\): *(0x[0-9a-f]+)")


def choices_in(log: str) -> list[dict[str, Any]]:
    """For each key of the cache: the kernel and hash that won, and the others, fastest first."""
    choices = {}
    _, *parts = _OPERATION.split(log)
    for operation, key, table in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        if selected := _SELECTED.search(table):
            kernels = {number: kernel for kernel, number in _ROW.findall(table[: selected.start()])}
            winner = [kernels.pop(selected[1], ""), selected[1]]
            others = [[kernel, number] for number, kernel in kernels.items()]
            choices[key] = {"op": operation, "key": key, "selected": winner, "others": others}
    return list(choices.values())
