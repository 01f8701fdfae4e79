"""`verify`: does a written repro still fail here."""

import importlib.util
import tempfile
import threading
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxreduce._check.check import check_session
from onnxreduce._core.errors import InputError, OtherTactics, disk_errors
from onnxreduce._core.failure import Failure, Match, match_in_any_release
from onnxreduce._core.files import CALIBRATION_CACHE, TIMING_CACHE
from onnxreduce._core.options import CHECK_RULES, Options, by_name
from onnxreduce._core.results import CheckResult
from onnxreduce._core.settings import (
    DEFAULTS,
    FORMAT_SETTINGS,
    PATH_SETTINGS,
    TENSORRT_PACKAGES,
    flag_of,
    short_provider,
)
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._report import record, unpack, wording
from onnxreduce._run import layer_settings
from onnxreduce._session.opening import open_session

# Only these are taken from a report. None of them names a file or a program.
_COMMON_OPTIONS = ("target", "reference_provider", "tf32", "min_cosine", "timeout")
_TARGET_OPTIONS = DEFAULTS.keys() - {*PATH_SETTINGS, "build_only", "tensorrt_package"}
_REFERENCE_OPTIONS = ("reference", "reference_python", "reference_model", "expected")
_TOLERANCES = {"atol": "atol", "rtol": "rtol", "check_error_stat": "stat"}
# Other providers can load a compiled engine, which is code, from inside a model.
_PLAIN_PROVIDERS = ("cpu", "cuda")


def replay(source: Path, options: dict[str, Any], stop: threading.Event | None) -> CheckResult:
    with disk_errors(), tempfile.TemporaryDirectory(prefix="onnxreduce-") as temporary:
        folder = unpack.folder_of(source, Path(temporary))
        report = unpack.read_report(folder, source)
        model = unpack.read_repro(folder, source)
        with unpack.undamaged(source):
            failure = Failure.from_json(report["failure"])
            runtime = wording.runtime_and_gpu(report["environment"]["target"])
            stored = _stored_options(report, model, options)
            if "calibration_cache" in stored:
                stored["calibration_cache"] = unpack.inside(folder, CALIBRATION_CACHE, source)
            stored |= _stored_reference(report, stored | options, folder, source)
            Options.from_keywords(stored | {"check": options.get("check")})
        del model
        result = _checked(folder, stored | options, stop)
    if report.get("needs_timing_cache") and not (result.fails or options.get("timing_cache")):
        error = OtherTactics(_without_timing_cache(result, runtime, source))
        error.version = result.environment["target"]["version"]
        raise error
    notes = [_comparison(result, failure, runtime), *result.notes]
    if not report.get("verified"):
        notes.append("The run that wrote this repro did not finish, and never verified it.")
    return replace(result, notes=tuple(notes))


def _checked(folder: Path, options: dict[str, Any], stop: threading.Event | None) -> CheckResult:
    model, inputs = folder / "repro.onnx", folder / "inputs.npz"
    with open_session(model, inputs, Options.from_keywords(options), stop, "replay") as session:
        return check_session(session)


def _stored_options(
    report: dict[str, Any], model: ModelProto, given: dict[str, Any]
) -> dict[str, Any]:
    needless = report.get("needless_settings", ())
    recorded = {name: value for name, value in report["options"].items() if name not in needless}
    target = recorded.get("target", Options.target)
    names = list(_COMMON_OPTIONS)
    if given.get("check") is None:
        names.append("build_only")
        if "check" in recorded and "target" not in given:
            raise _pass_again("check", recorded)
        if given.get("target", target) == target:
            names += [*_TARGET_OPTIONS, "calibration_cache"]
            _require_code_again(recorded, given)
    elif not callable(given["check"]):
        names += CHECK_RULES
    stored = {name: recorded[name] for name in names if name in recorded}
    if not ops.has_qdq(model) and "calibration_cache" not in stored:
        stored.pop("int8", None)
    for name in stored.keys() & layer_settings.LAYER_SETTINGS:
        layers = layer_settings.layer_names(Case(model, {}))
        stored[name] = layer_settings.within(stored[name], layers) or None
    inputs, outputs = protos.names(model.graph.input), protos.names(model.graph.output)
    for name in stored.keys() & layer_settings.VALUE_BOUNDS:
        stored[name] = layer_settings.bounds_of(inputs, stored[name])
    for name, names in zip(FORMAT_SETTINGS, (inputs, outputs), strict=True):
        if name in stored:
            stored[name] = layer_settings.bounds_of(names, stored[name])
    if given.get("timing_cache") and report.get("timing_cache_is_editable"):
        stored["editable_timing_cache"] = True
    if chosen := [name for name in recorded.get("outputs", ()) if name in outputs]:
        stored["outputs"] = chosen
    if (padding := (report.get("criterion") or {}).get("padding")) in inputs:
        stored["ignore_padding"] = padding
    package = report["environment"]["target"].get("package")
    is_here = package in TENSORRT_PACKAGES and importlib.util.find_spec(package)
    if is_here and not given.get("target_python"):
        stored["tensorrt_package"] = package
    if (tries := record.tries(report["failed_builds"], report["builds"])) > 1:
        stored["repeats"] = tries
    for index, name in enumerate(("min_shapes", "opt_shapes", "max_shapes")):
        ranges = report["profile"].items()
        stored[name] = {tensor: list(map(int, shapes[index])) for tensor, shapes in ranges}
    return stored | _tolerances(report, model)


def _stored_reference(
    report: dict[str, Any], options: dict[str, Any], folder: Path, source: Path
) -> dict[str, Any]:
    """What to compare with. For another Python or the float model, expected.npz stands in."""
    recorded, is_chosen = report["options"], not options.keys().isdisjoint(_REFERENCE_OPTIONS)
    if options.get("build_only") or options.get("check") or report["failure"]["output"] is None:
        return {}
    expected = partial(unpack.inside, folder, "expected.npz", source)
    if unpack.blames_conversion(report) and not is_chosen:
        usual = {"min_cosine": None, **dict.fromkeys(_TOLERANCES)}
        is_whole = report["status"] != "reduced"
        return {"expected": expected(), **({} if is_whole else usual)}
    if "reference_python" in recorded and not is_chosen:
        return {"expected": expected(), "reference_provider": "cpu"}
    return {"reference": recorded["reference"]} if "reference" in recorded else {}


def _require_code_again(recorded: dict[str, Any], given: dict[str, Any]) -> None:
    if recorded.get("plugins") and "plugins" not in given:
        raise _pass_again("plugins", recorded)
    provider = short_provider(recorded.get("provider", "cpu"))
    if provider not in _PLAIN_PROVIDERS and "provider" not in given:
        raise _pass_again("provider", recorded)


def _pass_again(option: str, recorded: dict[str, Any]) -> InputError:
    return InputError(
        f"This repro was made with {flag_of(option)} {str(recorded[option])[:300]!r}. Nothing that "
        f"can run code is taken from a report: pass {flag_of(option)} again yourself."
    )


def _without_timing_cache(result: CheckResult, recorded_runtime: str, source: Path) -> str:
    where = source / TIMING_CACHE if source.is_dir() else f"with the unzipped {TIMING_CACHE}"
    if wording.runtime_and_gpu(result.environment["target"]) == recorded_runtime:
        return (
            f"This repro needs its {TIMING_CACHE}, and passed without it. Such a file can hold "
            f"compiled kernels, so it is loaded only on request. Pass --timing-cache {where}"
        )
    return (
        f"The repro passed, but its failure depended on the tactics in {TIMING_CACHE}, which does "
        "not work on another GPU or release. So the failure may be hidden here rather than fixed. "
        "Check your whole model, with a high --repeats."
    )


def _tolerances(report: dict[str, Any], model: ModelProto) -> dict[str, Any]:
    """Tolerances by name were given for the original's outputs, which the repro may not have."""
    outputs = {"", *(each.name for each in model.graph.output)}
    criterion = report.get("criterion")
    tolerances = {}
    for option, field in _TOLERANCES.items():
        values = by_name(report["options"].get(option))
        if criterion and criterion["atol"] is not None:
            values[report["failure"]["output"]] = criterion[field]
        # JSON holds an infinite tolerance as a string.
        convert = str if field == "stat" else float
        tolerances[option] = {k: convert(v) for k, v in values.items() if k in outputs} or None
    return tolerances


def _comparison(result: CheckResult, recorded: Failure, runtime: str) -> str:
    about = f"recorded with {runtime} ({recorded.signature})"
    if not result.fails:
        current = wording.runtime_and_gpu(result.environment["target"])
        return f"The failure {about} does not occur with {current}."
    match = min(match_in_any_release(each, recorded) for each in result.failures)
    if match is Match.SAME:
        return f"This is the same failure as {about}."
    if match < Match.DIFFERENT:
        return f"This is not the failure {about}: the error is far smaller, or is only rounding."
    return f"This is not the failure {about}, but a different one."
