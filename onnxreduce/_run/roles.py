"""The target, the baseline and the recorder, as the options ask for them."""

import os
from dataclasses import replace

from onnxreduce._core.commands import python_words
from onnxreduce._core.errors import InputError
from onnxreduce._core.options import Options
from onnxreduce._core.settings import (
    DEFAULTS,
    ORT,
    PATH_SETTINGS,
    TRT,
    TRT_PROVIDER,
    Settings,
    flag_of,
    with_paths,
)
from onnxreduce._core.side import Side


def target_of(options: Options, threads: int) -> Side:
    given = {name: getattr(options, name) for name in DEFAULTS}
    given |= {name: with_paths(given[name], os.path.abspath) for name in PATH_SETTINGS}
    given["plugins"] = tuple(given["plugins"])
    for name in ("timing_cache", "calibration_cache"):
        if given[name] and not os.path.isfile(given[name]):
            raise InputError(f"{flag_of(name)} names {given[name]}, which is no file.")
    python = python_words(options.target_python, "--target-python")
    target = Side(options.target, Settings(**given, threads=threads), python)
    if TRT_PROVIDER in target.kinds and not options.tf32:
        # That provider has no option for it.
        return target.having(environment=(("NVIDIA_TF32_OVERRIDE", "0"),))
    return target


def baseline_of(options: Options, target: Side) -> Side:
    """The reference's runtime at its most exact, with what it needs to take the same models."""
    own, python = target.settings, python_words(options.reference_python, "--reference-python")
    plugins = own.plugins if options.reference == target.runtime else ()
    settings = Settings(tf32=False, plugins=plugins, threads=own.threads)
    if options.reference == ORT:
        settings = replace(settings, opt_level=0, provider=options.reference_provider)
    if options.reference == TRT:
        package = own.tensorrt_package if python == target.python else None
        # Q/DQ nodes do not build without INT8. With no calibration, it changes nothing else.
        int8 = own.int8 and not own.calibration_cache
        settings = replace(settings, tensorrt_package=package, int8=int8)
    return Side(options.reference, settings, python, "reference")


def recorder_beside(baseline: Side) -> Side:
    """ONNX Runtime, since it gives every tensor of a model in less time than one build takes."""
    if baseline.runtime == ORT:
        return baseline
    settings = Settings(opt_level=0, tf32=False, threads=baseline.settings.threads)
    return Side(ORT, settings, role="reference")
