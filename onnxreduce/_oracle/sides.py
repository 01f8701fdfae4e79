"""The sides of a run, and running a case on one of them."""

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import TensorProto

from onnxreduce._core.observation import BUILD_STAGES, Failure
from onnxreduce._core.options import Options
from onnxreduce._core.request import Request, Run
from onnxreduce._core.settings import ORT, TRT, TRT_PROVIDER
from onnxreduce._core.side import Side
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.hazards import all_finite
from onnxreduce._graph.rounding import FP32_BITS, TF32_BITS, Precision
from onnxreduce._graph.scratch import Scratch
from onnxreduce._graph.source import Source
from onnxreduce._graph.widen import narrowed, widen
from onnxreduce._oracle import layer_settings, roles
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
    settings = layer_settings.suited_to(case, side).runner_settings()
    # A reference is built for the sample's shapes alone, so that it shares no fault of a profile.
    if (
        case.profile
        and side.role == "target"
        and (side.runtime == TRT or TRT_PROVIDER in side.kinds)
    ):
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
        self.target = self._as_given = roles.target_of(options, threads)
        self.baseline = roles.baseline_of(options, self.target)
        self.recorder = roles.recorder_beside(self.baseline)
        self.timings, self._baselines_timings = SharedTimings(), SharedTimings()
        self._descriptions: dict[object, dict[str, Any]] = {}
        self.timeout = options.timeout or FIRST_TIMEOUT
        self._has_users_check = options.check is not None
        self._has_own_timeout = options.timeout is not None

    @cached_property
    def baseline_details(self) -> dict[str, Any]:
        return _for_reports(self._described(self.baseline))

    @cached_property
    def target_details(self) -> dict[str, Any]:
        return _for_reports(self._described(self.target))

    @property
    def traits(self) -> Mapping[str, Any]:
        """What the target can do, where its runner says so."""
        return self._traits_of(self.target)

    @property
    def times_tactics(self) -> bool:
        return not self._has_users_check and bool(self.traits.get("times_tactics"))

    @property
    def baseline_times_tactics(self) -> bool:
        return bool(self._traits_of(self.baseline).get("times_tactics"))

    def _traits_of(self, side: Side) -> Mapping[str, Any]:
        return dict(self._described(side).get("traits", {})) if side.runtime == TRT else {}

    def _described(self, side: Side) -> dict[str, Any]:
        if side.pool not in self._descriptions:
            self._descriptions[side.pool] = self.workers.describe(side)
        return self._descriptions[side.pool]

    @cached_property
    def precision(self) -> Precision:
        """The coarser of the target's and the baseline's."""
        target, calibration = self.target, self.target.settings.calibration
        bits = (
            8 if target.settings.bf16 or calibration else 11 if target.settings.fp16 else FP32_BITS
        )
        has_tensorrt_baseline = self.baseline.runtime == TRT
        # Even without TF32, a GPU's fast exp, erf and tanh are good to fewer bits than FP32's.
        plain = 14 if target.uses_gpu or has_tensorrt_baseline else FP32_BITS
        has_tf32 = self.target_details["tf32"] or self.baseline_details["tf32"]
        tensor_core = min(bits, TF32_BITS if has_tf32 else plain)
        # ONNX Runtime's MatMulNBits quantises its activations to INT8 by default.
        weight_only = 8 if target.runtime == ORT else FP32_BITS
        scales = calibration.scales if calibration else {}
        has_fp64 = target.runtime != TRT and not has_tensorrt_baseline
        return Precision(bits, tensor_core, weight_only, has_fp64, scales)

    def admit(self, case: Case) -> list[str]:
        """Fit the settings that name layers and tensors to the user's model. Returns any notes."""
        self.target, notes = layer_settings.admitted(case, self.target)
        self._as_given = self.target
        return notes

    def follow_renaming(self, new_names: Mapping[str, str]) -> None:
        self.target = (
            layer_settings.renamed(self._as_given, new_names) if new_names else self._as_given
        )
        if self.target.settings.calibration:
            vars(self).pop("precision", None)  # It holds the scales by name.

    @contextmanager
    def targeting(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Within this, the target has these settings too. The tolerances stay as they are."""
        if settings:
            _ = self.precision  # Cached now, before other settings could change it.
        before = self.target
        self.target = self._as_given = before.having(**settings)
        try:
            yield
        finally:
            self.target = self._as_given = before

    def pace(self, failure: Failure, seconds: float) -> None:
        """Set the time-out by how long the whole model took, unless the user gave one.

        A build that ended in an error, or had the user's timing cache, is no measure of others.
        """
        is_no_measure = failure.kind == "hang" or failure.stage in BUILD_STAGES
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
            if side.runtime == TRT and self._traits_of(self._own(side)).get("times_tactics"):
                settings.pop("timing_cache", None)
                settings["timings"] = self.timings_for(side)
            request = Request(side.action, settings, str(model), case.feeds, str(store or ""))
            run = self.workers.run(side, request, lambda: timeout or max(self.timeout, least))
        if "timings" in run.details and not side.settings.retime:
            self._shared_timings(side).update(run.details["timings"])
        return run

    def timings_for(self, side: Side) -> bytes:
        """The timing cache that its build starts from."""
        shared = self._shared_timings(side)
        if shared.data and not (side.settings.retime or shared.is_off):
            return shared.data
        return Path(side.settings.timing_cache).read_bytes() if side.settings.timing_cache else b""

    def _own(self, side: Side) -> Side:
        return self.target if side.role == "target" else self.baseline

    def _shared_timings(self, side: Side) -> SharedTimings:
        return self.timings if side.role == "target" else self._baselines_timings

    def in_scratch(self, scratch: Scratch) -> "Sides":
        """The same workers, for a model whose weights lie in another folder."""
        beside = copy.copy(self)
        beside.scratch = scratch
        return beside

    def source(self, case: Case) -> Source:
        return Source(case, self.scratch, self.record, finite_cuts=self._finite_cuts(case))

    def _finite_cuts(self, case: Case) -> bool:
        """A user's check may look for NaN, and would then blame any node that a cut feeds one."""
        return self._has_users_check and all(map(all_finite, case.feeds.values()))

    def record(self, case: Case, store: Path | None = None, *, insist: bool = True) -> Run:
        """With `insist`, the baseline is asked for what the recorder cannot run: a plugin, say."""
        run = self.run_or_widen(case, self.recorder, store)
        if run.problem == "error" and insist and self.baseline != self.recorder:
            return self.run_or_widen(case, self.baseline, store)
        return run

    def run_or_widen(self, case: Case, side: Side, store: Path | None = None) -> Run:
        """Run the case with FP16 and BF16 computed in FP32, as ONNX Runtime does FP16 by itself."""
        has_halves = case.has_halves
        if not has_halves or (
            side.runtime == ORT and TensorProto.BFLOAT16 not in case.element_types
        ):
            run = self.run(case, side, store=store)
            if run.problem != "error" or not has_halves:
                return run
        run = self.run(widen(case), side, store=store)
        outputs = {name: narrowed(case, name, value) for name, value in run.outputs.items()}
        return replace(run, outputs=outputs)


def _for_reports(described: dict[str, Any]) -> dict[str, Any]:
    details = {key: value for key, value in described.items() if key != "traits"}
    lacks_tf32 = float(details.get("compute_capability", _FIRST_WITH_TF32)) < _FIRST_WITH_TF32
    return details | {"tf32": False} if lacks_tf32 else details
