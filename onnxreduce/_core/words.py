"""Text that the terminal and the reports share."""

import difflib
import json
from collections.abc import Callable, Sequence
from typing import Any

ONLY_BUILT = "With --build-only the engine is not run, so its outputs may still be wrong."
# Phases keep their short names in report.json and in `Progress`.
_ACTIVITIES = {
    "first check": "checking the whole model",
    "known faults": "looking for known faults",
    "suspects": "trying the nodes that the error names",
    "tiles": "testing parts of the model",
    "slice": "narrowing down to the failing part",
    "outputs": "removing outputs",
    "chunks": "removing groups of nodes",
    "constants": "folding constants",
    "layers": "removing fused layers",
    "single nodes": "removing single nodes",
    "pairs": "removing pairs of nodes",
    "bypass": "bypassing nodes",
    "inline": "inlining functions and subgraphs",
    "inline untaken": "inlining branches that are not taken",
    "bodies": "shrinking subgraphs",
    "freeze": "making shapes and weights constant",
    "shapes": "shrinking shapes",
    "values": "simplifying values",
    "synthetic": "anonymising values",
    "confirm": "confirming the failure",
    "attribute": "testing the repro in the original model",
    "surroundings": "testing the repro with its neighbours",
    "leave out": "searching again without the discarded nodes",
    "settings": "dropping unneeded build settings",
    "rank": "finding where the conversion loses accuracy",
    "verify": "verifying the saved files",
    "diagnose": "looking for the cause",
    "remedies": "trying fixes",
    "lowerings": "replacing unsupported operators",
    "ranges": "measuring value ranges",
    "precision": "choosing precisions",
    "take back": "undoing unneeded changes",
    "further inputs": "testing on other inputs",
    "held-back samples": "testing on held-back samples",
    "build route": "trying compiler switches",
    "costs": "measuring what the changes cost",
    "latency": "measuring latency",
}
_SIGNALS = {
    "SIGABRT": "aborted",
    "SIGSEGV": "had a segmentation fault",
    "SIGBUS": "had a bus error",
    "SIGFPE": "had an arithmetic error",
    "SIGILL": "ran an illegal instruction",
}


def activity(phase: str) -> str:
    return _ACTIVITIES.get(phase, phase)


def crash(cause: str) -> str:
    """A clause for a crash's message, which is only a signal's name or an exit code."""
    return f"the process {_SIGNALS.get(cause, 'died')} ({cause})"


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{seconds:.1f} s"


def listed(items: Sequence[str]) -> str:
    """As in "a, b and c"."""
    return " and ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def quoted(names: Sequence[str], most: int = 6) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more


def suggestion(word: str, known: Sequence[str]) -> str:
    close = difflib.get_close_matches(word, known, n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


def strict_json(data: Any, plain: Callable[[Any], Any] = str) -> str:
    """JSON has no NaN or Infinity, so they become strings. `plain` converts other types."""
    return json.dumps(json.loads(json.dumps(data, default=plain), parse_constant=str), indent=2)
