"""Every option of a run, checked once, before any work starts."""

from __future__ import annotations

import json
import math
import numbers
import operator
import os
import re
import shlex
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import Any, get_type_hints

from onnxreduce._core import io_formats, routes
from onnxreduce._core.builder_names import LAYER_TYPES
from onnxreduce._core.conform import conform
from onnxreduce._core.errors import InputError
from onnxreduce._core.settings import (
    DEFAULTS,
    FORMAT_SETTINGS,
    ORT,
    PATH_SETTINGS,
    ROWS,
    BuilderSettings,
    Settings,
    flag_of,
    with_paths,
)
from onnxreduce._core.side import TARGETS, Side
from onnxreduce._core.words import suggestion

ERROR_STATS = ("elemwise", "max", "mean", "median", "quantile")
MOST_SAMPLES = 1000
SHAPE_OPTIONS = ("input_shapes", "min_shapes", "opt_shapes", "max_shapes")
CHECK_RULES = ("fail_regex", "fail_code", "ignore_fail_code")
PYTHON_OPTIONS = ("target_python", "reference_python")
PATH_OPTIONS = (*PATH_SETTINGS, "reference_model", "expected")
_OF_A_COMPARISON = (
    "outputs",
    "ignore_padding",
    "metric",
    "reference",
    "reference_model",
    "expected",
)

Shapes = Mapping[str, Sequence[int]]
Arrays = Mapping[str, Any]
Predicate = Callable[[Any, dict[str, Any]], bool]
ScoreFunction = Callable[[dict[str, Any], dict[str, Any]], Any]


@dataclass(frozen=True, kw_only=True)
class Options(BuilderSettings):
    """What the user asked for. In a mapping by tensor name, "" stands for all other tensors."""

    target: str = TARGETS[0]
    target_python: str | Sequence[str] | None = None
    reference: str = ORT
    reference_python: str | Sequence[str] | None = None
    reference_provider: str = "cpu"
    reference_model: str | os.PathLike[str] | None = None
    expected: str | os.PathLike[str] | Sequence[str] | Arrays | Sequence[Arrays] | None = None

    atol: float | Mapping[str, float] | None = None
    rtol: float | Mapping[str, float] | None = None
    check_error_stat: str | Mapping[str, str] | None = None
    min_cosine: float | None = None
    metric: str | os.PathLike[str] | ScoreFunction | None = None
    min_score: float | None = None
    outputs: Sequence[str] = ()
    ignore_padding: str | None = None

    input_shapes: Shapes = field(default_factory=dict)
    seed: int = 0
    val_range: Sequence[float] | Mapping[str, Sequence[float]] | None = None
    iterations: int | None = None
    data_loader_script: str | os.PathLike[str] | None = None
    fill_inputs: bool = False

    min_shapes: Shapes = field(default_factory=dict)
    opt_shapes: Shapes = field(default_factory=dict)
    max_shapes: Shapes = field(default_factory=dict)

    check: str | Sequence[str] | Predicate | None = None
    fail_regex: Sequence[str] = ()
    fail_code: Sequence[int] = ()
    ignore_fail_code: Sequence[int] = ()

    jobs: int | None = None
    gpus: Sequence[int] = ()
    max_time: float | None = None
    timeout: float | None = None
    repeats: int | None = None
    all_faults: bool = False
    keep_values: bool = False
    diagnose: bool = True
    anonymize: bool = False

    fix: bool = False
    convert: str | None = None
    freeze: Sequence[str] = ()

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], *, may_fix: bool = False) -> Options:
        known = [each.name for each in fields(cls)]
        for name in keywords:
            if name not in known:
                hint = suggestion(name, known) or f" Options: {', '.join(known)}."
                raise InputError(f"There is no option {name!r}.{hint}")
        if keywords.get("fix") and not may_fix:
            raise InputError("The option fix is for batches. Call onnxreduce.fix instead.")
        return cls(**keywords)

    def __post_init__(self) -> None:
        for name in SHAPE_OPTIONS:
            if isinstance(shapes := getattr(self, name), Mapping):
                # The size of a named dimension is kept as a list of one, as the flags give it.
                sizes = {key: [e] for key, e in shapes.items() if isinstance(e, numbers.Integral)}
                object.__setattr__(self, name, {**shapes, **sizes})
        for name, kind in _TYPES.items():
            object.__setattr__(self, name, conform(name, getattr(self, name), kind))
        self._check_values()
        for conflict in (*self._conflicts(), *self._conflicts_of_tensorrts()):
            raise InputError(conflict)

    @property
    def expected_in_memory(self) -> list[Arrays]:
        """The outputs of each sample, if `expected` holds them and not their paths."""
        items = self.expected if isinstance(self.expected, tuple) else [self.expected]
        return [each for each in items if isinstance(each, Mapping)]

    def portable(self) -> dict[str, Any]:
        """What differs from the defaults, as JSON would hold it. Only `check` keeps its paths."""
        defaults = vars(Options())
        changed = {name: value for name, value in vars(self).items() if value != defaults[name]}
        changed |= {name: "<function>" for name, value in changed.items() if callable(value)}
        # These name hosts and users.
        changed |= dict.fromkeys(changed.keys() & PYTHON_OPTIONS, "<command>")
        changed |= {"expected": "<values>"} if self.expected_in_memory else {}
        for name in changed.keys() & PATH_OPTIONS:
            changed[name] = with_paths(changed[name], os.path.basename)
        for name in changed.keys() & {"data_loader_script", "metric"}:
            changed[name] = os.path.basename(changed[name])
        return dict(json.loads(json.dumps(changed)))

    def _check_values(self) -> None:
        _one_of("--target", self.target, TARGETS)
        _one_of("--reference", self.reference, TARGETS)
        for name in PYTHON_OPTIONS:
            python_words(getattr(self, name), flag_of(name))
        _one_of("--reference-provider", self.reference_provider, ("cpu", "cuda"))
        for name in DEFAULTS:
            value, row = getattr(self, name), ROWS[name]
            if row.choices and value is not None:
                _one_of(flag_of(name), value, row.choices)
            if row.limits:
                _within(flag_of(name), value, *row.limits)
            for kind in (value or {}).values() if row.holds_layers else ():
                _one_of(f"A type in {flag_of(name)}", kind, list(LAYER_TYPES))
        self._check_builders_values()
        for stat in by_name(self.check_error_stat).values():
            _one_of("--check-error-stat", stat, ERROR_STATS)
        for flag, tolerances in (("--atol", self.atol), ("--rtol", self.rtol)):
            for tolerance in by_name(tolerances).values():
                _within(flag, tolerance, 0)
        if self.convert is not None:
            _one_of("--convert", self.convert, ("fp16", "bf16"))
        _within("--min-cosine", self.min_cosine, -1, 1)
        if isinstance(self.metric, str) and not metric_script(self.metric):
            if self.metric not in ("tokens", "cosine") and not choices_of(self.metric):
                raise InputError(
                    "--metric must be top1, another topK, tokens, cosine or FILE.py[:FUNCTION], "
                    f"not {self.metric!r}."
                )
            _within("--min-score", self.min_score, 0, 1)
        _within("--min-score", self.min_score, -math.inf)
        _within("--seed", self.seed, 0)
        _within("--iterations", self.iterations, 1, MOST_SAMPLES)
        for limits in by_name(self.val_range).values():
            if len(limits) != 2 or not -math.inf < limits[0] <= limits[1] < math.inf:
                raise InputError(f"--val-range takes [lowest,highest], not {list(limits)}.")
        _within("--jobs", self.jobs, 1)
        _within("--repeats", self.repeats, 1)
        _within("--max-time", self.max_time, 0)
        _within("--timeout", self.timeout, 0.001)
        for gpu in self.gpus:
            _within("--gpus", gpu, 0)
        for pattern in self.fail_regex:
            try:
                re.compile(pattern)
            except re.error as error:
                raise InputError(f"--fail-regex {pattern!r} is not valid: {error}.") from None

    def _check_builders_values(self) -> None:
        for name, what in (("tactic_sources", "sources"), ("preview", "features")):
            words = getattr(self, name)
            is_relative = {each.startswith(("+", "-")) for each in words}
            if len(is_relative) > 1 or not all(each.strip("+-") for each in words):
                raise InputError(
                    f"{flag_of(name)} takes either all the {what} to allow, or each with + or -."
                )
        if not routes.is_route(self.build_route):
            raise InputError(
                f"--build-route takes switches such as -reshape_ppg=off, not {self.build_route!r}."
            )
        for name in FORMAT_SETTINGS:
            given = getattr(self, name) or ()
            for text in given.values() if isinstance(given, Mapping) else given:
                if not io_formats.IOFormat.of(text).is_known:
                    raise InputError(
                        f"{flag_of(name)} cannot take {text!r}. Its types are "
                        f"{', '.join(io_formats.TYPES)}, and its layouts "
                        f"{', '.join([*io_formats.LAYOUTS, *io_formats.LAYOUTS_3D])}."
                    )

    def _conflicts(self) -> Iterator[str]:
        """What is wrong with the options that cannot go together."""
        has_check = self.check is not None
        compares_nothing = has_check or (self.build_only and not self.convert)
        narrowed = self.fail_regex or self.fail_code or self.ignore_fail_code
        if narrowed and (not has_check or callable(self.check)):
            yield "--fail-regex, --fail-code and --ignore-fail-code need a --check command."
        if self.min_score is not None and self.metric is None:
            yield "--min-score needs a --metric, such as top1."
        for name in _OF_A_COMPARISON:
            if compares_nothing and getattr(self, name) != getattr(Options, name):
                yield f"--check and --build-only compare nothing. Leave {flag_of(name)} out."
        for name in ("build_only", "target_python"):
            if has_check and getattr(self, name):
                yield f"--check replaces the target, so it cannot be used with {flag_of(name)}."
        if self.provider != "cpu" and self.target != ORT:
            yield "--provider needs --target onnxruntime."
        if (self.convert or self.freeze) and not self.fix:
            yield "--convert and --freeze go with onnxreduce fix, or batch --fix."
        if self.convert and (has_check or self.reference_model):
            yield (
                "--convert compares the outputs with the FP32 model's, so it cannot be used with "
                "--check or --reference-model."
            )
        if self.reference_provider != "cpu" and self.reference != ORT:
            yield "--reference-provider needs --reference onnxruntime."
        if self.reference_model and self.expected:
            yield "Give either --reference-model or --expected, not both."

    def _conflicts_of_tensorrts(self) -> Iterator[str]:
        kinds = () if self.check else Side(self.target, Settings(provider=self.provider)).kinds
        for name, default in DEFAULTS.items():
            is_given = ROWS[name].tensorrt_only and getattr(self, name) != default
            if is_given and ROWS[name].applied.keys().isdisjoint(kinds):
                yield (
                    f"{flag_of(name)} is one of TensorRT's options, and would not reach this "
                    "target. Leave it out, or use --target tensorrt with no --check."
                )
        for name, lows in (self.min_values or {}).items():
            if any(map(operator.gt, lows, (self.max_values or {}).get(name, lows))):
                yield f"--min-values is above --max-values for {name!r}. Swap them."
        if self.calibration_cache and not (self.int8 or self.best):
            yield "--calibration-cache needs --int8."
        has_lower = self.fp16 or self.int8 or self.best or self.strongly_typed
        if self.dla_core is not None and not has_lower:
            yield "DLA has no FP32. Add --fp16 or --int8."
        strong = "A strongly typed network takes its precisions from the model. Leave out either"
        if self.strongly_typed and (self.layer_precisions or self.layer_output_types):
            yield f"{strong} --strongly-typed or the layers' precisions."
        for name in ("fp16", "bf16", "int8", "fp8", "int4", "best"):
            if self.strongly_typed and getattr(self, name):
                yield f"{strong} --strongly-typed or --{name}."
        if self.fp8 and (self.int8 or self.best):
            yield "TensorRT cannot mix FP8 and INT8. Leave out --fp8, or --int8 and --best."


_TYPES = get_type_hints(Options)


def script_and_function(
    setting: str | os.PathLike[str], default: str = "load_data"
) -> tuple[str, str]:
    """The parts of `FILE[:FUNCTION]`."""
    script, _, function = os.fspath(setting).rpartition(":")
    if script and function.isidentifier():
        return script, function
    return os.fspath(setting), default


def has_own_judge(options: Options) -> bool:
    """Whether a program of the user's gives verdicts. What else that reads cannot be known."""
    return options.check is not None or metric_script(options.metric) is not None


def metric_script(metric: object) -> tuple[str, str] | None:
    """The file and the function, if --metric names any."""
    parts = script_and_function(metric, "score") if isinstance(metric, str) else ("", "")
    return parts if parts[0].endswith(".py") else None


def choices_of(metric: str) -> int:
    """The K of topK, or else 0."""
    match = re.fullmatch(r"top-?(\d{1,6})", metric)
    return int(match[1]) if match else 0


def by_name(setting: Any) -> dict[str, Any]:
    """A setting given once or per tensor, as a mapping in which "" is the default."""
    if setting is None:
        return {}
    return dict(setting) if isinstance(setting, Mapping) else {"": setting}


def _one_of(flag: str, value: str, allowed: Sequence[str]) -> None:
    if value not in allowed:
        raise InputError(f"{flag} must be one of {', '.join(allowed)}, not {value!r}.")


def _within(flag: str, value: float | None, low: float, high: float = math.inf) -> None:
    if value is not None and not low <= value <= high:
        bounds = f"at least {low}" if high == math.inf else f"from {low} to {high}"
        raise InputError(f"{flag} must be {bounds}, not {value!r}.")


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
