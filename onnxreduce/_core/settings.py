"""The table of settings. The flags, the options, `verify` and the reports are all made from it."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

TENSORRT_PACKAGES = ("tensorrt", "tensorrt_rtx")
ORT_LEVELS = ("ORT_DISABLE_ALL", "ORT_ENABLE_BASIC", "ORT_ENABLE_EXTENDED", "ORT_ENABLE_ALL")
TRT, ORT = "tensorrt", "onnxruntime"


class Spelling(NamedTuple):
    """Another tool's flag, printed if the value equals `when`, or else is not our default."""

    flag: str
    text: Callable[[Any], str] = str
    when: bool | None = None


@dataclass(frozen=True, kw_only=True)
class Row:
    """All that is known of one setting. Our own flag is its name, with dashes."""

    applied: Mapping[str, Callable[[Any], dict[str, Any]]] = field(default_factory=dict)
    """By runtime, what a value other than the default adds to the `settings` of the runner."""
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
    in_mebibytes: bool = False
    holds_paths: bool = False
    """Such a setting is never taken from a report, and a report holds only the files' names."""
    tensorrt_only: bool = False
    own_process: bool = False
    """A process cannot change it once the runtime is loaded."""


def _setting(default: Any, **row: Any) -> Any:
    return field(default=default, metadata={"row": Row(**row)})


def _builder_flag(name: str, polygraphy: str, trtexec: str, help: str) -> Any:
    """A member of TensorRT's `BuilderFlag` that is off by default."""
    return _setting(
        False,
        applied={TRT: lambda _: {"flags": {name: True}}},
        help=help,
        polygraphy={TRT: Spelling(polygraphy)},
        trtexec=Spelling(trtexec),
        label=name,
        tensorrt_only=True,
    )


def _passed_as(key: str, *runtimes: str) -> dict[str, Callable[[Any], dict[str, Any]]]:
    """For `Row.applied`: these runtimes' runners get the value as it is, under this key."""
    return dict.fromkeys(runtimes, lambda value: {key: value})


@dataclass(frozen=True, kw_only=True)
class BuilderSettings:
    """How a runtime builds a model, as far as a user can say."""

    build_only: bool = _setting(
        False,
        applied=_passed_as("build_only", TRT),
        help="Only parse and build; RTX then needs no GPU.",
        aliases=("--skipInference", "--buildOnly"),
    )
    provider: str = _setting(
        "cpu",
        applied=_passed_as("provider", ORT),
        help="Execution provider of --target onnxruntime.",
        metavar="P",
        own_process=True,
    )
    tf32: bool = _setting(
        True,
        applied={TRT: lambda _: {"flags": {"TF32": False}}, **_passed_as("tf32", ORT)},
        help="Allow TF32. Default: on, as in TensorRT.",
        # Unlike the builder and trtexec, Polygraphy turns TF32 off unless told otherwise.
        polygraphy={TRT: Spelling("--tf32", when=True)},
        trtexec=Spelling("--noTF32"),
    )
    fp16: bool = _builder_flag("FP16", "--fp16", "--fp16", "Allow FP16 (TensorRT 8.6 and 10).")
    bf16: bool = _builder_flag("BF16", "--bf16", "--bf16", "Allow BF16 (TensorRT 10).")
    int8: bool = _builder_flag(
        "INT8", "--int8", "--int8", "Allow INT8 for Q/DQ models (8.6 and 10)."
    )
    strongly_typed: bool = _setting(
        False,
        applied=_passed_as("strongly_typed", TRT),
        help="Take precisions from the model.",
        polygraphy={TRT: Spelling("--strongly-typed")},
        trtexec=Spelling("--stronglyTyped"),
        label="strongly typed",
        tensorrt_only=True,
    )
    opt_level: int | None = _setting(
        None,
        applied={
            TRT: lambda level: {"config": {"builder_optimization_level": level}},
            ORT: lambda level: {"level": ORT_LEVELS[min(level, 3)]},
        },
        help="Optimisation level: 0-5, or 0-3 for onnxruntime.",
        metavar="N",
        polygraphy={
            TRT: Spelling("--builder-optimization-level"),
            ORT: Spelling("--graph-optimization-level", lambda level: ORT_LEVELS[min(level, 3)]),
        },
        trtexec=Spelling("--builderOptimizationLevel"),
        label="optimisation level {}",
        default_label="default optimisation",
        limits=(0, 5),
    )
    workspace: int | None = _setting(
        None,
        applied={TRT: lambda size: {"memory_pools": {"WORKSPACE": size << 20}}},
        help="Workspace limit: MiB, or 2G.",
        metavar="SIZE",
        polygraphy={TRT: Spelling("--pool-limit", lambda size: f"workspace:{size << 20}")},
        trtexec=Spelling("--memPoolSize", "workspace:{}".format),
        label="workspace {} MiB",
        limits=(0, float("inf")),
        in_mebibytes=True,
        tensorrt_only=True,
    )
    plugins: Sequence[str | os.PathLike[str]] = _setting(
        (),
        applied=_passed_as("plugins", TRT, ORT),
        help="Plugin libraries to load.",
        metavar="LIBRARY...",
        polygraphy={TRT: Spelling("--plugins")},
        trtexec=Spelling("--staticPlugins"),
        aliases=("--dynamicPlugins",),
        label="plugin {}",
        holds_paths=True,
        own_process=True,
    )
    tensorrt_package: str | None = _setting(
        None,
        applied=_passed_as("package", TRT),
        help="tensorrt or tensorrt_rtx, if both are installed.",
        metavar="P",
        choices=TENSORRT_PACKAGES,
        own_process=True,
    )


@dataclass(frozen=True, kw_only=True)
class Settings(BuilderSettings):
    """A side's settings: the user's, and those that only onnxreduce itself sets."""

    environment: tuple[tuple[str, str], ...] = _setting((), own_process=True)
    verbose: bool = _setting(False, applied=_passed_as("verbose", TRT, ORT))
    threads: int = _setting(0, applied=_passed_as("threads", ORT))
    disabled_optimizers: tuple[str, ...] = _setting((), applied=_passed_as("disabled", ORT))
    timing_cache: bytes | None = _setting(None, applied=_passed_as("timing_cache", TRT))
    command: tuple[str, ...] = _setting((), applied=_passed_as("command", "command"))
    inspect: bool = _setting(False)
    """Return the engine's layers and, where there is one, its timing cache."""


ROWS: dict[str, Row] = {each.name: each.metadata["row"] for each in fields(Settings)}
DEFAULTS: dict[str, Any] = {each.name: each.default for each in fields(BuilderSettings)}
"""Of the settings that a user can give."""
PATH_SETTINGS = [name for name in DEFAULTS if ROWS[name].holds_paths]


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")
