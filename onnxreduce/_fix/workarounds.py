"""For `reduce` and `diagnose`: the first remedies that work, with no timing and no second fault."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from onnxreduce._core.errors import OnnxReduceError
from onnxreduce._core.file_names import WORKAROUND
from onnxreduce._core.results import Workaround
from onnxreduce._diagnose.lab import Lab, Setting
from onnxreduce._fix import cures
from onnxreduce._fix.headroom import Headroom
from onnxreduce._fix.judge import Judge
from onnxreduce._fix.plan import Plan, Workshop, description, groups
from onnxreduce._graph import protos, weights
from onnxreduce._graph.source import Uncarvable
from onnxreduce._oracle.differential import DifferentialOracle
from onnxreduce._oracle.oracle import Oracle
from onnxreduce._remedies.precision import IN_FP32

# Each costs a build of the whole model.
_MOST_TRIES = 3
_PINS = (
    " For that, obey precision constraints: trtexec has --precisionConstraints=obey, "
    "--layerPrecisions and --layerOutputTypes. onnxreduce fix writes them out."
)


def workarounds(
    lab: Lab, oracle: Oracle, settings: Sequence[Setting], directory: Path | None
) -> tuple[Workaround, ...]:
    """Look for one that changes the model or its precisions, and one that changes a setting."""
    workshop = Workshop(lab.samples[0], lab.sides)
    judge = Judge(oracle, lab.sides, lab.scheduler, workshop)

    def plans(found: Iterable[cures.Cure]) -> Iterator[Plan]:
        return (cures.spread(cure, lab.case, workshop, (), "") for cure in found)

    def rewrites() -> Iterator[Plan]:
        if (
            workshop.has_low_precision
            and lab.is_mismatch
            and isinstance(oracle, DifferentialOracle)
        ):
            room = Headroom(lab.samples, lab.sides, oracle, lab.sides.target.settings.fp16)
            yield room.in_fp32(workshop, ()) if room.overflows else ()
        yield from itertools.islice(plans(cures.rewrites(lab)), _MOST_TRIES - 1)
        yield from plans(cures.extra_outputs(lab))

    def first_that_works(candidates: Iterator[Plan]) -> list[Workaround]:
        tried: dict[Plan, Workaround] = {}
        try:
            for plan in (each for each in candidates if each and each not in tried):
                tried[plan] = Workaround(description=_described(plan, workshop, lab), verified=None)
                works = judge.grade(plan, lab.samples, lab.tries).passes
                tried[plan] = replace(tried[plan], verified=works)
                model = workshop.build(plan).case.model
                if works and directory and model is not lab.samples[0].model:
                    weights.save(model, lab.sides.scratch.folder, directory / WORKAROUND)
                    tried[plan] = replace(tried[plan], file=WORKAROUND)
                if works or len(tried) == _MOST_TRIES:
                    break
        except (OnnxReduceError, Uncarvable):
            pass  # Out of time, say. The diagnosis stands without it.
        return list(tried.values())

    found = lab.each(first_that_works, [rewrites(), plans(cures.settings(settings))])
    tried = [each for kind in found for each in kind]
    return tuple(each for each in tried if each.verified) or tuple(tried)


def _described(plan: Plan, workshop: Workshop, lab: Lab) -> str:
    """Only a few places are named, so the repro's own come first."""
    own = protos.all_names(lab.case.model)
    text = " ".join(
        description(change.remedy, sorted(places, key=lambda each: each not in own))
        for change, places in groups(plan)
    )
    return text + _PINS * (workshop.pins_layers and any(each.remedy is IN_FP32 for each in plan))
