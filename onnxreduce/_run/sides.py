"""The sides of a run as the options ask for them, and running a case on one of them."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxreduce._core import routes
from onnxreduce._core.failure import BUILD_STAGES, Failure
from onnxreduce._core.options import Options
from onnxreduce._core.request import Request, Run
from onnxreduce._core.settings import (
    ORT,
    TRT,
    TRT_PROVIDER,
)
from onnxreduce._core.side import EVALUATOR, IN_FP32, ON_THE_EVALUATOR, Side
from onnxreduce._core.thresholds import BF16_BITS, FP32_BITS, GPU_FP32_BITS, TF32_BITS
from onnxreduce._graph import protos
from onnxreduce._graph.case import Case
from onnxreduce._graph.exact_kernels import with_exact_kernels
from onnxreduce._graph.functions import without_functions
from onnxreduce._graph.hazards import all_finite
from onnxreduce._graph.rounding import Precision
from onnxreduce._graph.scratch import Scratch
from onnxreduce._graph.source import Source
from onnxreduce._graph.widen import narrowed, widen, widen_nodes
from onnxreduce._run import layer_settings
from onnxreduce._run.lineup import Lineup
from onnxreduce._run.probe_cache import ProbeCache
from onnxreduce._run.timings import SharedTimings
from onnxreduce._run.workers import Workers

# With no --timeout, the first check may take this long; later ones a multiple of what it took.
FIRST_TIMEOUT = 3600.0
_LEAST_TIMEOUT = 60.0
# Nothing says whether a check of the user's failed early, as trtexec does on a parser error.
_LEAST_CHECK_TIMEOUT = 900.0
_TIMEOUT_FACTOR = 10
# Ampere's compute capability.
_FIRST_WITH_TF32 = 8.0
_NO_KERNEL = "Could not find an implementation for"


def runner_settings(case: Case, side: Side) -> dict[str, Any]:
    """What a runner is told beside the model and its feeds, in a worker and in repro.py alike."""
    settings = layer_settings.suited_to(case, side).runner_settings()
    # A reference is built for the sample's shapes alone, so that it shares no fault of a profile.
    takes_a_profile = side.role == "target" and (side.runtime == TRT or TRT_PROVIDER in side.kinds)
    if case.profile and takes_a_profile:
        settings["profile"] = {name: tuple(shapes) for name, shapes in case.profile.items()}
    if case.profile and TRT_PROVIDER in side.kinds:
        # It takes a profile only if that covers every dynamic input.
        for name, value in case.feeds.items():
            if not all(isinstance(dim, int) for dim in protos.dims(case.types[name]) or ()):
                settings["profile"].setdefault(name, (value.shape,) * 3)
    # NumPy lacks BF16 and all of ONNX's later types.
    has_bf16 = any(kind == "BF16" for kind, _ in settings.get("io_formats", {}).values())
    if has_bf16 or max(case.element_types, default=0) >= TensorProto.BFLOAT16:
        settings["narrow_types"] = True
    return settings


class TimeLimit:
    """How long a check of the target may take before it counts as a hang."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.seconds = options.timeout or FIRST_TIMEOUT

    def pace(self, failure: Failure, seconds: float) -> None:
        """Set it by how long the whole model took, unless the user gave one.

        A build that ended in an error, or had the user's timing cache, is no measure of others.
        """
        options = self._options
        is_no_measure = failure.kind == "hang" or failure.stage in BUILD_STAGES
        if not (options.timeout or options.timing_cache or is_no_measure):
            least = _LEAST_TIMEOUT if options.check is None else _LEAST_CHECK_TIMEOUT
            self.seconds = min(max(least, _TIMEOUT_FACTOR * seconds), FIRST_TIMEOUT)


@dataclass(frozen=True)
class Sides:
    """The `target` is under test, and its outputs are held against those of the `baseline`.

    The `recorder` computes the values at cuts. Users know it and the baseline as the reference.
    For another target or scratch folder, make a copy with `replace`: it shares all the rest.
    """

    workers: Workers
    scratch: Scratch
    target: Side
    given: Side
    """The target as the user gave it. The tolerances follow from this one."""
    baseline: Side
    recorder: Side
    has_users_check: bool
    time_limit: TimeLimit
    timings: SharedTimings = field(default_factory=SharedTimings)
    probes: ProbeCache = field(default_factory=ProbeCache)
    _baselines_timings: SharedTimings = field(default_factory=SharedTimings)
    _descriptions: dict[object, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def of(cls, options: Options, workers: Workers, scratch: Scratch) -> Sides:
        target, baseline, recorder = Lineup.of(options)
        sides = target, target, baseline, recorder
        return cls(workers, scratch, *sides, options.check is not None, TimeLimit(options))

    @property
    def in_use(self) -> list[Side]:
        """Those for which workers are worth starting ahead of time."""
        lineup = Lineup(self.target, self.baseline, self.recorder)
        return lineup.in_use(has_users_check=self.has_users_check)

    @property
    def baseline_details(self) -> dict[str, Any]:
        return _for_reports(self._described(self.baseline))

    @property
    def target_details(self) -> dict[str, Any]:
        return _for_reports(self._described(self.given))

    @property
    def is_tensorrt(self) -> bool:
        return not self.has_users_check and self.target.runtime == TRT

    @property
    def hides_rounding(self) -> bool:
        """Whether the target computes FP16 in FP32, as ONNX Runtime mostly does on a CPU."""
        return self.target.runtime == ORT and not self.target.uses_gpu

    @property
    def traits(self) -> Mapping[str, Any]:
        """What the target can do, where its runner says so."""
        return self._described(self.given).get("traits", {}) if self.is_tensorrt else {}

    @property
    def times_tactics(self) -> bool:
        return bool(self.traits.get("times_tactics"))

    @property
    def edits_timings(self) -> bool:
        """Whether the target's timing cache is editable. Only then does it fix a build's tactics.

        A cache of the user's is read as their own build reads it.
        """
        own = self.given.settings
        is_ours = bool(self.traits.get("has_editable_cache")) and not own.timing_cache
        return is_ours or own.editable_timing_cache

    @property
    def baseline_times_tactics(self) -> bool:
        details = self._described(self.baseline) if self.baseline.runtime == TRT else {}
        return bool(details.get("traits", {}).get("times_tactics"))

    @cached_property
    def precision(self) -> Precision:
        """The coarser of the target's and the baseline's."""
        given, calibration = self.given, self.target.settings.calibration
        bits = TF32_BITS if given.settings.fp16 else FP32_BITS
        bits = BF16_BITS if given.settings.bf16 or calibration else bits
        has_tensorrt_baseline = self.baseline.runtime == TRT
        plain = GPU_FP32_BITS if given.uses_gpu or has_tensorrt_baseline else FP32_BITS
        has_tf32 = self.target_details["tf32"] or self.baseline_details["tf32"]
        tensor_core = min(bits, TF32_BITS if has_tf32 else plain)
        # ONNX Runtime's MatMulNBits quantises its activations to INT8 by default.
        weight_only = 8 if given.runtime == ORT else FP32_BITS
        has_fp64 = given.runtime != TRT and not has_tensorrt_baseline
        scales = calibration.scales if calibration else {}
        return Precision(bits, tensor_core, weight_only, has_fp64, scales)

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
        is_target = side.role == "target"
        # --timeout is for catching the target's hangs; the reference may be far slower.
        least, limit = 0 if is_target else FIRST_TIMEOUT, self.time_limit
        if not is_target and self.given.runtime != ORT:
            case = with_exact_kernels(case)
        if is_target and self.edits_timings:
            side = side.having(editable_timing_cache=True)
        with nullcontext(path) if path else self.scratch.model_file(case) as model:
            settings = runner_settings(case, side)
            is_timed = self.times_tactics if is_target else self.baseline_times_tactics
            if side.runtime == TRT and is_timed:
                settings.pop("timing_cache", None)
                settings["timings"] = self.timings_for(side)
            request = Request(side.action, settings, str(model), case.feeds, str(store or ""))
            run = self.workers.run(side, request, lambda: timeout or max(limit.seconds, least))
        if self.workers.stock and (key := self._pooled_as(side)):
            run.details["is_pooled"] = True
            self.workers.stock.note_timings(key, run)
        if "timings" in run.details and not side.settings.retime:
            self._shared_timings(side).update(run.details["timings"])
        if side.settings.build_route and (ignored := _ignored_switches(side, run.log)):
            message = f"TensorRT ignores {ignored} in --build-route. Correct it, or leave it out"
            return replace(run, problem="unfit", message=message)
        return run

    def run_or_widen(self, case: Case, side: Side, store: Path | None = None) -> Run:
        """Run the case with FP16 and BF16 computed in FP32, as ONNX Runtime does FP16 by itself."""
        widens_itself = side.runtime == ORT and TensorProto.BFLOAT16 not in case.element_types
        if widens_itself or not case.has_halves:
            run = self.run(case, side, store=store)
            if run.problem != "error" or not case.has_halves:
                return run
        run = self.run(widen(case), side, store=store)
        outputs = {name: narrowed(case, name, value) for name, value in run.outputs.items()}
        return replace(run, outputs=outputs)

    def run_anyhow(self, case: Case, side: Side) -> Run:
        """The same, but if ONNX Runtime lacks a kernel: in FP32, or else on ONNX's evaluator."""
        return self._or_stand_in(self.run_or_widen(case, side), case, side)

    def _or_stand_in(self, run: Run, case: Case, side: Side) -> Run:
        if side.runtime != ORT or run.problem != "error" or _NO_KERNEL not in run.message:
            return run
        ways = []
        if TensorProto.DOUBLE in case.element_types:
            ways.append((IN_FP32, widen(case, {TensorProto.DOUBLE}, TensorProto.FLOAT), side))
        if self.given.runtime != EVALUATOR.runtime:  # It cannot vouch for itself.
            ways.append((ON_THE_EVALUATOR, case, EVALUATOR))
        for stand_in, changed, runner in ways:
            other = self.run_or_widen(changed, runner)
            may_overflow = stand_in == IN_FP32 and not all(map(all_finite, other.outputs.values()))
            if not (other.problem or may_overflow):
                outputs = {name: narrowed(case, name, each) for name, each in other.outputs.items()}
                return replace(other, outputs=outputs, stand_in=stand_in)
        return run

    def run_baseline(self, case: Case) -> Run:
        run = self.run_anyhow(case, self.baseline)
        if any(map(np.ma.is_masked, run.outputs.values())):
            return Run(problem="error", stage="run", message="It never writes one of the outputs.")
        return run

    def run_as_defined(self, case: Case) -> Run:
        """With each FP16 or BF16 result rounded, which ONNX Runtime does not do between nodes."""
        case = without_functions(Case(case.model, case.feeds))
        case = widen_nodes(case, [node.name for node in case.model.graph.node], rounds_each=True)
        run = self.run(case, self.recorder)
        is_refused = run.problem == "error" and self.baseline != self.recorder
        run = self.run(case, self.baseline) if is_refused else run
        return self._or_stand_in(run, case, self.baseline)

    def record(self, case: Case, store: Path | None = None, *, insist: bool = True) -> Run:
        """With `insist`, the baseline is asked for what the recorder cannot run: a plugin, say."""
        run = self.run_or_widen(case, self.recorder, store)
        if run.problem != "error" or not insist:
            return run
        if self.baseline != self.recorder:
            run = self.run_or_widen(case, self.baseline, store)
        return self._or_stand_in(run, case, self.baseline)

    def source(self, case: Case) -> Source:
        # A user's check may look for NaN, and would then blame any node that a cut feeds one.
        finite_cuts = self.has_users_check and all(map(all_finite, case.feeds.values()))
        return Source(case, self.scratch, self.record, finite_cuts=finite_cuts)

    def timings_for(self, side: Side) -> bytes:
        """The timing cache that its build starts from."""
        shared = self._shared_timings(side)
        if self.workers.stock and (key := self._pooled_as(side)):
            return self.workers.stock.timings.get(key, b"")
        if shared.data and not (side.settings.retime or shared.is_off):
            return shared.data
        return Path(side.settings.timing_cache).read_bytes() if side.settings.timing_cache else b""

    def _pooled_as(self, side: Side) -> str:
        """The name of the timing cache that it shares with a batch's other jobs, if any.

        The first build has none. Each repeat has its own, so all still pick their tactics apart.
        """
        stock, own = self.workers.stock, side.settings
        if not (stock and stock.shares_timings and own.repeat) or own.timing_cache:
            return ""
        return repr(side.having(engine="", threads=0))

    def _shared_timings(self, side: Side) -> SharedTimings:
        return self.timings if side.role == "target" else self._baselines_timings

    def _described(self, side: Side) -> dict[str, Any]:
        if side.pool not in self._descriptions:
            self._descriptions[side.pool] = self.workers.describe(side)
        return self._descriptions[side.pool]


def _ignored_switches(side: Side, log: str) -> str:
    return " ".join(e for e in routes.ignored_in(log) if e in side.settings.build_route.split())


def _for_reports(described: dict[str, Any]) -> dict[str, Any]:
    details = {key: value for key, value in described.items() if key != "traits"}
    lacks_tf32 = float(details.get("compute_capability", _FIRST_WITH_TF32)) < _FIRST_WITH_TF32
    return details | {"tf32": False} if lacks_tf32 else details
