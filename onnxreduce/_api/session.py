"""What every job starts with: workers, the model, its samples and the check."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import onnx

import onnxreduce
from onnxreduce._core import machine
from onnxreduce._core.budget import Budget
from onnxreduce._core.errors import InputError, SetupError
from onnxreduce._core.observation import Failure, Observation
from onnxreduce._core.options import Options
from onnxreduce._diagnose.lab import Lab
from onnxreduce._graph import ops, protos, weights
from onnxreduce._graph.case import Case
from onnxreduce._graph.load import load
from onnxreduce._graph.source import Source
from onnxreduce._graph.workspace import Scratch
from onnxreduce._inputs.profile import check_shape_options, profile_for
from onnxreduce._inputs.samples import Inputs, load_samples
from onnxreduce._oracle import external
from onnxreduce._oracle.bench import Bench
from onnxreduce._oracle.differential import Differential, Evidence, is_unsupported
from onnxreduce._oracle.oracle import CaseOracle, Examiner
from onnxreduce._oracle.workers import Workers
from onnxreduce._search.checker import Checker
from onnxreduce._search.journal import Journal
from onnxreduce._search.runner import Runner

Model = str | os.PathLike[str] | onnx.ModelProto

_DEFAULT_REPEATS = 4
_MOST_JOBS_PER_GPU = 8
_WORKER_BYTES = 1 << 30


class Session:
    def __init__(
        self, model: Model, inputs: Inputs, options: Options, folder: Path, workers: Workers
    ) -> None:
        self.options = options
        self.name = "model" if isinstance(model, onnx.ModelProto) else os.path.basename(str(model))
        self.bench = bench = Bench(options, workers, Scratch(folder), min(machine.cores(), 8))
        if options.check is None:
            workers.warm(bench.target)
        workers.warm(bench.reference)

        proto, self.weights_digest = load(model, folder)
        check_shape_options(proto, options)
        self.samples = load_samples(proto, inputs, options)
        self.cases = [Case(proto, each, profile_for(each, options)) for each in self.samples.feeds]
        self.notes = list(self.samples.notes)
        self.nodes = protos.count_nodes(proto)
        self._check_model(proto)

        self.examiner: Examiner
        if options.check is None:
            self.examiner = Differential(bench, protos.all_names(proto))
        elif callable(options.check):
            self.examiner = external.Function(bench, options.check)
        else:
            self.examiner = external.Command(bench, options.check)
        self.oracle = CaseOracle(self.examiner, workers)

    @cached_property
    def environment(self) -> dict[str, Any]:
        """Reading this tests the runtimes, and raises `SetupError` if one does not work."""
        bench = self.bench
        if isinstance(self.examiner, external.Command):
            target = bench.workers.describe(self.examiner.settings)
        elif isinstance(self.examiner, external.Function):
            target = {"runtime": "check function", "version": ""}
        else:
            target = bench.target_details
        return {
            "onnxreduce": onnxreduce.__version__,
            "onnx": onnx.__version__,
            "target": target,
            "reference": bench.reference_details,
            **machine.describe(with_gpu="gpu" in target),
        }

    @property
    def repeats(self) -> int:
        """1 where the same build always gives the same result."""
        varies = self.options.check is not None or self.bench.target.uses_gpu
        return self.options.repeats or (_DEFAULT_REPEATS if varies else 1)

    @cached_property
    def jobs(self) -> int:
        options = self.options
        if external.reads_fixed_path(options):
            return 1
        # Nothing says that a check of the user's own can run beside itself.
        if options.jobs or options.check is not None:
            return options.jobs or 1
        gpus = max(1, len(options.gpus))
        per_job = _WORKER_BYTES + 3 * weights.external_bytes(self.cases[0].model)
        memory = min(
            machine.free_memory(), gpus * self.environment["target"].get("gpu_memory", 1 << 60)
        )
        return max(1, min(machine.cores() // 2, _MOST_JOBS_PER_GPU * gpus, memory // per_job))

    @contextmanager
    def checker(self, journal: Path | None = None) -> Iterator[Checker]:
        with Runner(Journal(journal), self.bench.workers.budget, self.jobs) as runner:
            yield Checker(self.oracle, runner)

    def first_failure(self, checker: Checker, cases: list[Case]) -> tuple[Case, Observation] | None:
        """The first case that fails. One that passes is tried again, as builds can differ."""
        for attempt in range(self.repeats):
            for case in cases:
                ahead = self.repeats - attempt if attempt else 1
                observation = checker.observe_again(self.oracle.trial(case), ahead)
                self.require_verdict(observation)
                if observation.failures:
                    return case, observation
        return None

    def require_verdict(self, observation: Observation) -> None:
        """Raise if the check of a whole model says nothing about the target."""
        if observation.unresolved:
            cause, _, detail = observation.unresolved.partition(": ")
            advice = " Free some memory, or use smaller inputs." if cause == "memory" else ""
            raise SetupError(f"The model could not be checked: {detail}.{advice}")
        rejection = observation.reference_error
        if not rejection:
            return
        if observation.failures and self.options.target == "tensorrt" and is_unsupported(rejection):
            self.note("ONNX Runtime cannot run this model, so cuts rest on inferred shapes.")
            return
        raise InputError(
            f"The reference, ONNX Runtime, cannot run this model on these inputs: {rejection}\n"
            "Mend the model or the inputs. --build-only and --check need no reference."
        )

    def require_sound_check(self, journal: Journal) -> None:
        """A check that fails on anything, through a typo say, would shrink any model to nothing."""
        if self.options.check is None:
            return
        signatures = set()
        for case in external.trivial_cases():
            trial = self.oracle.trial(case)
            known = journal.get(trial.key, 0)
            observation = known or trial.run()
            if not observation.failures:
                if known is None:
                    journal.add(trial.key, trial.nodes, observation)
                return
            signatures.add(observation.failures[0].signature)
        failures = self.oracle.trial(self.cases[0]).run().failures
        if not failures or failures[0].signature in signatures:
            raise SetupError(
                "The check fails on a trivial one-node model too, so it cannot tell what matters "
                f"in yours. It said: {observation.failures[0].message}\n"
                "Mend the check, or narrow it with --fail-regex or --fail-code."
            )

    def reserve_fresh_workers(self) -> None:
        if self.options.check is None:
            self.bench.workers.reserve(self.bench.target)
            if not self.options.build_only:
                self.bench.workers.reserve(self.bench.reference)

    def examine_verbosely(self, case: Case, path: Path | None = None) -> Evidence:
        if not isinstance(self.examiner, Differential):
            return self.examiner.examine(case, path)
        return self.examiner.examine(case, path, replace(self.bench.target, verbose=True))

    def source(self, case: Case) -> Source:
        return Source(case, self.bench.scratch, self.bench.run_reference)

    def lab(
        self, source: Source, evidence: Evidence, failure: Failure, *, is_minimal: bool, flaky: bool
    ) -> Lab:
        assert isinstance(self.examiner, Differential)
        return Lab(
            self.bench,
            self.examiner,
            source,
            evidence,
            failure,
            is_minimal=is_minimal,
            inputs_generated=self.samples.generated,
            tries=2 * self.repeats if flaky else 1,
            repeats=self.repeats,
            jobs=self.jobs,
        )

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _check_model(self, model: onnx.ModelProto) -> None:
        options = self.options
        outputs = [each.name for each in model.graph.output]
        for setting in (options.atol, options.rtol, options.check_error_stat):
            for name in setting if isinstance(setting, dict) else ():
                if name and name not in outputs:
                    raise InputError(f"A tolerance names {name!r}, but the outputs are {outputs}.")
        if options.int8 and not any(node.op_type in ops.QDQ for node in protos.all_nodes(model)):
            raise InputError(
                "--int8 needs a model with Q/DQ nodes, as calibration would differ for every cut. "
                "Quantise the model first (with ModelOpt, say)."
            )
        random = sorted(ops.random_tensors(model).intersection(outputs))
        if random and options.check is None and not options.build_only:
            self.note(f"The outputs {random} depend on random operators and are not compared.")


@contextmanager
def open_session(
    model: Model, inputs: Inputs, options: Options, folder: Path, stop: threading.Event | None
) -> Iterator[Session]:
    workers = Workers(folder, Budget(options.max_time, stop), options.gpus)
    try:
        yield Session(model, inputs, options, folder, workers)
    finally:
        workers.close()


@contextmanager
def disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise SetupError(
            f"A file could not be written or read{where}: {error.strerror or error}. Once that is "
            "mended, the same command goes on from where it stopped."
        ) from error
