"""The loaded model and its samples, with the judge that checks them."""

import os
from dataclasses import replace
from functools import cached_property
from typing import Any, Literal

import onnx
import psutil

import onnxreduce
from onnxreduce._core.errors import BadModel, InputError
from onnxreduce._core.options import Options
from onnxreduce._core.results import Conversion
from onnxreduce._core.thresholds import DEFAULT_MIN_SCORE
from onnxreduce._graph import protos, weights
from onnxreduce._graph.case import Case
from onnxreduce._graph.load import load
from onnxreduce._graph.scratch import Scratch
from onnxreduce._hosted import system
from onnxreduce._inputs.derived import Derived
from onnxreduce._inputs.expected import load_expected
from onnxreduce._inputs.profile import profile_for
from onnxreduce._inputs.samples import Inputs, load_samples
from onnxreduce._inputs.wildcards import without_wildcards
from onnxreduce._judge.float_model import FloatModel
from onnxreduce._judge.judge import Judge
from onnxreduce._judge.metric import Metric
from onnxreduce._judge.reference import Reference
from onnxreduce._judge.saved_outputs import SavedOutputs
from onnxreduce._judge.scores import scorer
from onnxreduce._judge.task import Task
from onnxreduce._judge.users_check import reads_fixed_path, users_check
from onnxreduce._run import layer_settings
from onnxreduce._run.cursor import JournalCursor
from onnxreduce._run.journal import Journal
from onnxreduce._run.scheduler import Scheduler
from onnxreduce._run.sides import Sides
from onnxreduce._run.workers import Workers
from onnxreduce._session.check_probe import CheckProbe
from onnxreduce._session.further_inputs import FurtherInputs
from onnxreduce._session.implied_settings import implied_settings
from onnxreduce._session.shape_inputs import ranges_of_the_samples
from onnxreduce._session.unsuitable_settings import require_frozen_inputs, require_two_sides

Model = str | os.PathLike[str] | onnx.ModelProto
Purpose = Literal["check", "replay", "diagnose", "shrink"]

_MOST_JOBS_PER_GPU = 8
_WORKER_BYTES = 1 << 30


class Session:
    """What every command works with. Making one tests the options against the model."""

    def __init__(
        self, model: Model, inputs: Inputs, options: Options, workers: Workers, purpose: Purpose
    ) -> None:
        self.purpose, scratch = purpose, workers.folder
        self.name = "model" if isinstance(model, onnx.ModelProto) else os.path.basename(str(model))
        sides = Sides.of(options, workers, Scratch(scratch))
        try:
            proto, self.weights_digest, self.exported_from = load(model, scratch)
        except InputError as error:
            raise BadModel(str(error)) from error.__cause__
        options = without_wildcards(options, proto)
        implied, notes = implied_settings(options, proto, sides)
        self.options = options = replace(options, **implied)
        self.samples = load_samples(proto, inputs, options)
        self.cases = [Case(proto, e, profile_for(proto, e, options)) for e in self.samples.feeds]
        first = self.cases[0]
        self.nodes = first.size.nodes
        self.void_cases: set[Case] = set()
        """The samples in which no value could be compared."""
        self.conversion: Conversion | None = None
        require_frozen_inputs(options.freeze, self.samples)

        target, remarks = layer_settings.admitted(first, sides.target.having(**implied))
        sides = replace(sides, target=target, given=target)
        if ranges := ranges_of_the_samples(self.cases, sides):
            self.options = options = replace(options, **ranges)
            sides = replace(sides, target=target.having(**ranges), given=target.having(**ranges))
        metric = Metric(
            options, sides, set(protos.names(proto.graph.output)), _task(options, proto)
        )
        self.notes = [*self.samples.notes, *notes, *remarks]
        if options.check is None:
            metric.admit(first)
        self.notes += require_two_sides(sides, first)
        reference = self._reference(metric)
        self.float_model = reference if isinstance(reference, FloatModel) else None
        self.saved = reference if isinstance(reference, SavedOutputs) else None
        self.further = FurtherInputs(self.cases, options, reference)
        if options.check is None and not options.build_only and purpose != "replay":
            self.further.add_sizes(self.samples.generated)
            self.cases += self.further.sizes
        if options.check is None and (options.convert or not options.build_only):
            self.notes += self.further.add_draws(self.samples_only if purpose != "replay" else ())
            self.cases += self.further.drawn

        jobs = _checks_at_once(first, options, sides)
        self.scheduler = Scheduler(Journal(), workers.budget, jobs)
        self.cursor = JournalCursor(self.scheduler)
        names, check = protos.all_names(proto), users_check(options, sides)
        self.judge = Judge(metric, reference, self.scheduler, names, check)
        self.probe = CheckProbe(self.judge, self.note)

    @property
    def sides(self) -> Sides:
        return self.judge.sides

    @cached_property
    def environment(self) -> dict[str, Any]:
        """Reading this tests the runtimes, and raises `SetupError` if one does not work."""
        sides, check = self.sides, self.judge.check
        target = check.describe() if check else sides.target_details
        if sides.target.python:
            machine = sides.workers.links.to(sides.target).facts["system"]
            machine = {**machine, "driver": machine["driver"] if "gpu" in target else None}
        else:
            machine = system.describe(with_gpu="gpu" in target)
        versions = {"onnxreduce": onnxreduce.__version__, "onnx": onnx.__version__}
        return {**versions, "target": target, "reference": sides.baseline_details, **machine}

    @property
    def samples_only(self) -> list[Case]:
        """The cases, without those that were derived from one."""
        return [each for each in self.cases if not isinstance(each, Derived)]

    def sample_label(self, case: Case) -> str:
        """How to refer to a sample, as in "Sample 2 of 4". With one sample, an empty string."""
        number, given = self.cases.index(case) + 1, len(self.samples.feeds)
        return f"Sample {number} of {given}" if 1 < given >= number else ""

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _reference(self, metric: Metric) -> Reference:
        options, first = self.options, self.cases[0]
        if options.expected is not None:
            values, notes = load_expected(first.model, self.samples, options)
            self.notes += notes
            return SavedOutputs(metric, dict(zip(self.cases, values, strict=True)))
        if options.reference_model is not None:
            float_model = FloatModel(metric, options.reference_model)
            float_model.on_inputs_of(first)
            return float_model
        return Reference(metric)


def _task(options: Options, model: onnx.ModelProto) -> Task | None:
    least = DEFAULT_MIN_SCORE if options.min_score is None else options.min_score
    return None if options.metric is None else Task(scorer(options.metric), least, model)


def _checks_at_once(case: Case, options: Options, sides: Sides) -> int:
    """By default, as many as the GPUs take, and the cores and memory of the smallest machine."""
    if reads_fixed_path(options):
        return 1
    if options.jobs or options.check is not None:
        return options.jobs or 1
    gpus = max(1, len(options.gpus))
    hosts = [sides.workers.links.to(side).facts for side in sides.in_use if side.python]
    cores = min([system.cores(), *(each["cores"] for each in hosts)])
    on_gpus = gpus * sides.target_details.get("gpu_memory", 1 << 60)
    memory = min(psutil.virtual_memory().available, on_gpus, *(each["memory"] for each in hosts))
    per_job = _WORKER_BYTES + 3 * weights.external_bytes(case.model)
    # Builds that time tactics slow each other down, and upset each other's choices.
    per_gpu = 1 if sides.times_tactics or sides.baseline_times_tactics else _MOST_JOBS_PER_GPU
    return max(1, min(cores // 2, per_gpu * gpus, int(memory) // per_job))
