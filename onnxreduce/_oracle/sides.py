"""The sides of a run, and running a case on one of them."""

import os
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import TensorProto

from onnxreduce._core.errors import InputError
from onnxreduce._core.observation import Failure
from onnxreduce._core.options import Options
from onnxreduce._core.request import Request, Run
from onnxreduce._core.settings import (
    DEFAULTS,
    PATH_SETTINGS,
    TRT,
    TRT_PROVIDER,
    Settings,
    flag_of,
    with_paths,
)
from onnxreduce._core.side import Side
from onnxreduce._graph import ops, protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.hazards import all_finite
from onnxreduce._graph.rounding import FP32_BITS, TF32_BITS, Precision
from onnxreduce._graph.source import Source
from onnxreduce._graph.widen import narrowed, widen
from onnxreduce._graph.workspace import Scratch
from onnxreduce._oracle import named
from onnxreduce._oracle.timings import SharedTimings
from onnxreduce._oracle.workers import Workers

# With no --timeout, the first check may take this long; later ones a multiple of what it took.
FIRST_TIMEOUT = 3600.0
_LEAST_TIMEOUT = 60.0
# Nothing says whether a check of the user's failed early, as trtexec does on a parser error.
_LEAST_CHECK_TIMEOUT = 900.0
_TIMEOUT_FACTOR = 10
# Ampere's compute capability.
_FIRST_WITH_TF32 = 8.0


def runner_settings(case: Case, side: Side) -> dict[str, Any]:
    """What a runner is told beside the model and its feeds, in a worker and in repro.py alike."""
    settings = named.suited_to(case, side).runner_settings()
    if case.profile and (side.runtime == TRT or TRT_PROVIDER in side.kinds):
        settings["profile"] = {name: tuple(shapes) for name, shapes in case.profile.items()}
    if case.profile and TRT_PROVIDER in side.kinds:
        # It takes a profile only if that covers every dynamic input.
        for name, value in case.feeds.items():
            if not all(isinstance(dim, int) for dim in protos.dims(case.types[name]) or ()):
                settings["profile"].setdefault(name, (value.shape,) * 3)
    # NumPy lacks BF16 and all of ONNX's later types.
    if max(case.element_types, default=0) >= TensorProto.BFLOAT16:
        settings["narrow_types"] = True
    return settings


class Sides:
    """The `target` is under test, and its outputs are held against those of the `baseline`.

    The `recorder` computes the values at cuts. Users know it and the baseline as the reference.
    """

    def __init__(self, options: Options, workers: Workers, scratch: Scratch, threads: int) -> None:
        self.workers = workers
        self.scratch = scratch
        given = {name: getattr(options, name) for name in DEFAULTS}
        given |= {name: with_paths(given[name], os.path.abspath) for name in PATH_SETTINGS}
        given["plugins"] = tuple(given["plugins"])
        for name in ("timing_cache", "calibration_cache"):
            if given[name] and not os.path.isfile(given[name]):
                raise InputError(f"{flag_of(name)} names {given[name]}, which is no file.")
        self.target = Side(options.target, Settings(**given, threads=threads))
        if TRT_PROVIDER in self.target.kinds and not options.tf32:
            # That provider has no option for it.
            self.target = self.target.having(environment=(("NVIDIA_TF32_OVERRIDE", "0"),))
        self._as_given = self.target
        self.timings = SharedTimings()
        unoptimised = Settings(
            opt_level=0,
            tf32=False,
            provider=options.reference_provider,
            plugins=given["plugins"] if options.target == "onnxruntime" else (),
            threads=threads,
        )
        self.baseline = self.recorder = Side("onnxruntime", unoptimised, role="reference")
        self.timeout = options.timeout or FIRST_TIMEOUT
        self._has_users_check = options.check is not None
        self._has_own_timeout = options.timeout is not None

    @cached_property
    def baseline_details(self) -> dict[str, Any]:
        return self.workers.describe(self.baseline)

    @cached_property
    def _described(self) -> dict[str, Any]:
        return self.workers.describe(self.target)

    @property
    def traits(self) -> Mapping[str, Any]:
        """What the target can do, where its runner says so."""
        return dict(self._described.get("traits", {})) if self.target.runtime == TRT else {}

    @property
    def times_tactics(self) -> bool:
        return not self._has_users_check and bool(self.traits.get("times_tactics"))

    @cached_property
    def target_details(self) -> dict[str, Any]:
        details = {key: value for key, value in self._described.items() if key != "traits"}
        lacks_tf32 = float(details.get("compute_capability", _FIRST_WITH_TF32)) < _FIRST_WITH_TF32
        return details | {"tf32": False} if lacks_tf32 else details

    @cached_property
    def precision(self) -> Precision:
        target, calibration = self.target, self.target.settings.calibration
        bits = (
            8 if target.settings.bf16 or calibration else 11 if target.settings.fp16 else FP32_BITS
        )
        # Even without TF32, a GPU's fast exp, erf and tanh are good to fewer bits than FP32's.
        plain = 14 if target.uses_gpu else FP32_BITS
        tensor_core = min(bits, TF32_BITS if self.target_details["tf32"] else plain)
        # ONNX Runtime's MatMulNBits quantises its activations to INT8 by default.
        weight_only = 8 if target.runtime == "onnxruntime" else FP32_BITS
        scales = calibration.scales if calibration else {}
        return Precision(bits, tensor_core, weight_only, target.runtime != TRT, scales)

    def admit(self, case: Case) -> list[str]:
        """Fit the settings that name layers and tensors to the user's model. Returns any notes."""
        self.target, notes = named.admitted(case, self.target)
        self._as_given = self.target
        return notes

    def follow_renaming(self, new_names: Mapping[str, str]) -> None:
        self.target = named.renamed(self._as_given, new_names) if new_names else self._as_given
        if self.target.settings.calibration:
            vars(self).pop("precision", None)  # It holds the scales by name.

    def pace(self, failure: Failure, seconds: float) -> None:
        """Set the time-out by how long the whole model took, unless the user gave one.

        A build that ended in an error, or had the user's timing cache, is no measure of others.
        """
        is_no_measure = failure.kind == "hang" or failure.stage in ("parse", "build")
        if not (self._has_own_timeout or is_no_measure or self.target.settings.timing_cache):
            least = _LEAST_CHECK_TIMEOUT if self._has_users_check else _LEAST_TIMEOUT
            self.timeout = min(max(least, _TIMEOUT_FACTOR * seconds), FIRST_TIMEOUT)

    def run(
        self,
        case: Case,
        side: Side,
        *,
        path: Path | None = None,
        store: Path | None = None,
        timeout: float | None = None,
    ) -> Run:
        """Run the case once. `path` is a file that holds it already; for `store`, see `Request`."""
        # --timeout is for catching the target's hangs; the reference may be far slower.
        least = FIRST_TIMEOUT if side.role == "reference" else 0
        with nullcontext(path) if path else self.scratch.model_file(case) as model:
            settings = runner_settings(case, side)
            if side.runtime == TRT and self.times_tactics:
                settings.pop("timing_cache", None)
                settings["timings"] = self.timings_for(side)
            request = Request(side.action, settings, str(model), case.feeds, str(store or ""))
            run = self.workers.run(side, request, lambda: timeout or max(self.timeout, least))
        if "timings" in run.details and not side.settings.retime:
            self.timings.update(run.details["timings"])
        return run

    def timings_for(self, side: Side) -> bytes:
        """The timing cache that its build starts from."""
        if self.timings.data and not (side.settings.retime or self.timings.is_off):
            return self.timings.data
        return Path(side.settings.timing_cache).read_bytes() if side.settings.timing_cache else b""

    def source(self, case: Case) -> Source:
        return Source(case, self.scratch, self.record, finite_cuts=self._finite_cuts(case))

    def _finite_cuts(self, case: Case) -> bool:
        """A user's check may look for NaN, and would then blame any node that a cut feeds one."""
        return self._has_users_check and all(map(all_finite, case.feeds.values()))

    def record(self, case: Case, store: Path | None = None) -> Run:
        return self.run_or_widen(case, self.recorder, store)

    def run_or_widen(self, case: Case, side: Side, store: Path | None = None) -> Run:
        """Run the case, in FP32 if the side has no kernel for the model's FP16 or BF16."""
        if TensorProto.BFLOAT16 not in case.element_types:
            run = self.run(case, side, store=store)
            if run.problem != "error" or case.element_types.isdisjoint(ops.HALF_TYPES):
                return run
        run = self.run(widen(case), side, store=store)
        outputs = {name: narrowed(case, name, value) for name, value in run.outputs.items()}
        return replace(run, outputs=outputs)
