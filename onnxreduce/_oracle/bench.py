"""The reference and the target, ready to run cases."""

import os
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from onnx import TensorProto

from onnxreduce._core.job import Job, Run, Settings
from onnxreduce._core.options import Options
from onnxreduce._graph import ops
from onnxreduce._graph.case import Case
from onnxreduce._graph.rounding import FP32_BITS, TF32_BITS, Precision
from onnxreduce._graph.widen import narrowed, widen
from onnxreduce._graph.workspace import Scratch
from onnxreduce._oracle.workers import Workers

# With no --timeout, the first check may take this long; later ones a multiple of what it took.
FIRST_TIMEOUT = 3600.0
_LEAST_TIMEOUT = 60.0
_TIMEOUT_FACTOR = 10


def reference_settings(options: Options, threads: int = 0) -> Settings:
    return Settings(
        runtime="onnxruntime",
        opt_level=0,
        provider=options.reference_provider,
        threads=threads,
        plugins=_plugins(options) if options.target == "onnxruntime" else (),
    )


def target_settings(options: Options, threads: int = 0) -> Settings:
    return Settings(
        runtime=options.target,
        provider=options.provider,
        threads=threads,
        build_only=options.build_only,
        tf32=options.tf32,
        opt_level=options.opt_level,
        plugins=_plugins(options),
        package=options.tensorrt_package,
        fp16=options.fp16,
        bf16=options.bf16,
        int8=options.int8,
        strongly_typed=options.strongly_typed,
        workspace=options.workspace,
    )


def _plugins(options: Options) -> tuple[str, ...]:
    return tuple(os.path.abspath(path) for path in options.plugins)


class Bench:
    def __init__(self, options: Options, workers: Workers, scratch: Scratch, threads: int) -> None:
        self.options = options
        self.workers = workers
        self.scratch = scratch
        self.reference = reference_settings(options, threads)
        self.target = target_settings(options, threads)
        self.timeout = options.timeout or FIRST_TIMEOUT

    @cached_property
    def reference_details(self) -> dict[str, Any]:
        return self.workers.describe(self.reference)

    @cached_property
    def target_details(self) -> dict[str, Any]:
        return self.workers.describe(self.target)

    @cached_property
    def precision(self) -> Precision:
        bits = 8 if self.target.bf16 else 11 if self.target.fp16 else FP32_BITS
        # Even without TF32, a GPU's fast exp, erf and tanh are good to fewer bits than FP32's.
        plain = 14 if self.target.uses_gpu else FP32_BITS
        tensor_core = min(bits, TF32_BITS if self.target_details["tf32"] else plain)
        # ONNX Runtime's MatMulNBits quantises its activations to INT8 by default.
        weight_only = 8 if self.target.runtime == "onnxruntime" else FP32_BITS
        return Precision(bits, tensor_core, weight_only)

    def pace(self, first_seconds: float) -> None:
        if self.options.timeout is None:
            limit = max(_LEAST_TIMEOUT, _TIMEOUT_FACTOR * first_seconds)
            self.timeout = min(limit, FIRST_TIMEOUT)

    def run(
        self,
        case: Case,
        settings: Settings,
        *,
        path: Path | None = None,
        store: Path | None = None,
        timeout: float | None = None,
    ) -> Run:
        """`path` is a file that already holds the case; for `store`, see `Job`."""
        # --timeout is for catching the target's hangs; the reference may be far slower.
        least = FIRST_TIMEOUT if settings == self.reference else 0
        with nullcontext(path) if path else self.scratch.model_file(case) as model:
            job = Job(settings, str(model), case.feeds, case.profile, str(store or ""))
            return self.workers.run(job, lambda: timeout or max(self.timeout, least))

    def run_reference(self, case: Case, store: Path | None = None) -> Run:
        """In FP32 where ONNX Runtime has no kernel for the model's FP16 or BF16."""
        if TensorProto.BFLOAT16 not in case.element_types:
            run = self.run(case, self.reference, store=store)
            if run.problem != "error" or case.element_types.isdisjoint(ops.HALF_TYPES):
                return run
        run = self.run(widen(case), self.reference, store=store)
        outputs = {name: narrowed(case, name, value) for name, value in run.outputs.items()}
        return replace(run, outputs=outputs)
