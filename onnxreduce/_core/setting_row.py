"""What the table of settings knows of each setting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Spelling(NamedTuple):
    """Another tool's flag, printed if the value equals `when`, or else is not our default."""

    flag: str
    text: Callable[[Any], str] = str
    """Of the value, or of each of its items. An empty text is left out."""
    when: bool | None = None
    with_commas: bool = False


@dataclass(frozen=True, kw_only=True)
class Row:
    """All that is known of one setting. Our own flag is its name, with dashes."""

    applied: Mapping[str, Callable[[Any], dict[str, Any]]] = field(default_factory=dict)
    """By runtime or provider, what a value other than the default adds to the runner's settings."""
    help: str = ""
    metavar: str | None = None
    polygraphy: Mapping[str, Spelling] = field(default_factory=dict)
    trtexec: Spelling | None = None
    aliases: Sequence[str] = ()
    """More spellings that our command line takes. It takes Polygraphy's and trtexec's anyway."""
    label: str = ""
    default_label: str = ""
    """How a report states another value, which takes the place of {}, and the default."""
    choices: Sequence[str] = ()
    limits: tuple[float, float] | None = None
    holds_paths: bool = False
    """Such a setting is never taken from a report, and a report holds only the files' names."""
    holds_layers: bool = False
    """Its keys are layers' names, or patterns with a *."""
    tensorrt_only: bool = False
    is_reducible: bool = False
    """The repro is tried without it, and goes without it if it fails just the same."""
    own_process: bool = False
    """A process cannot change it once the runtime is loaded."""
