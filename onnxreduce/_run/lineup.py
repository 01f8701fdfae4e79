"""The sides that the options ask for. It loads no ONNX, so that their workers can start first."""

import os
from dataclasses import replace
from typing import NamedTuple

from onnxreduce._core.errors import InputError
from onnxreduce._core.options import Options, python_words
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
from onnxreduce._hosted import system

_MOST_THREADS = 8


class Lineup(NamedTuple):
    target: Side
    baseline: Side
    recorder: Side

    @classmethod
    def of(cls, options: Options) -> "Lineup":
        target = _target(options, min(system.cores(), _MOST_THREADS))
        baseline = _baseline(options, target)
        return cls(target, baseline, _recorder_beside(baseline))

    def in_use(self, *, has_users_check: bool) -> list[Side]:
        """Those that every check runs on."""
        if has_users_check:
            return []
        return [self.target] if self.target.settings.build_only else [self.target, self.baseline]


def _target(options: Options, threads: int) -> Side:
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


def _baseline(options: Options, target: Side) -> Side:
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


def _recorder_beside(baseline: Side) -> Side:
    """ONNX Runtime, since it gives every tensor of a model in less time than one build takes."""
    if baseline.runtime == ORT:
        return baseline
    settings = Settings(opt_level=0, tf32=False, threads=baseline.settings.threads)
    return Side(ORT, settings, role="reference")
