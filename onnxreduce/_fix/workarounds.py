"""For `reduce` and `diagnose`: the first remedies that work, with no timing and no second fault."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from onnxreduce._core.errors import OnnxReduceError
from onnxreduce._core.files import WORKAROUND
from onnxreduce._core.results import Workaround
from onnxreduce._explain.lab import Lab, Setting
from onnxreduce._fix import cures
from onnxreduce._fix.headroom import Headroom
from onnxreduce._fix.plan import Plan, PlanBuilder, description, groups
from onnxreduce._fix.remedies.precision import IN_FP32
from onnxreduce._graph import protos, weights
from onnxreduce._graph.source import Uncarvable

# Each costs a build of the whole model.
_MOST_TRIES = 3
_PINS = (
    " For that, obey precision constraints: trtexec has --precisionConstraints=obey, "
    "--layerPrecisions and --layerOutputTypes. onnxreduce fix writes them out."
)


def workarounds(
    lab: Lab, settings: Sequence[Setting], directory: Path | None
) -> tuple[Workaround, ...]:
    """Look for one that changes the model or its precisions, and one that changes a setting."""
    judge, samples = lab.session.judge, lab.session.cases
    builder = PlanBuilder(samples[0], judge)

    def plans(cured: Iterable[cures.Cure]) -> Iterator[Plan]:
        return (cures.spread(cure, lab.case, builder, (), "") for cure in cured)

    def rewrites() -> Iterator[Plan]:
        if builder.has_low_precision and lab.is_mismatch:
            room = Headroom(samples, judge.metric, lab.sides.target.settings.fp16)
            yield room.in_fp32(builder, ()) if room.overflows else ()
        yield from itertools.islice(plans(cures.rewrites(lab)), _MOST_TRIES - 1)
        yield from plans(cures.extra_outputs(lab))

    def first_that_works(candidates: Iterator[Plan]) -> list[Workaround]:
        tried: dict[Plan, Workaround] = {}
        try:
            for plan in (each for each in candidates if each and each not in tried):
                tried[plan] = Workaround(description=_described(plan, builder, lab), verified=None)
                works = judge.ask(builder.jobs(plan, samples), lab.tries).answer
                tried[plan] = replace(tried[plan], verified=works)
                model = builder.build(plan).case.model
                if works and directory and model is not samples[0].model:
                    weights.save(model, lab.sides.scratch.folder, directory / WORKAROUND)
                    tried[plan] = replace(tried[plan], file=WORKAROUND)
                if works or len(tried) == _MOST_TRIES:
                    break
        except (OnnxReduceError, Uncarvable):
            pass  # Out of time, say. The diagnosis stands without it.
        return list(tried.values())

    by_kind = judge.scheduler.each(first_that_works, [rewrites(), plans(cures.settings(settings))])
    tried = [each for kind in by_kind for each in kind]
    return tuple(each for each in tried if each.verified) or tuple(tried)


def _described(plan: Plan, builder: PlanBuilder, lab: Lab) -> str:
    """Only a few places are named, so the repro's own come first."""
    own = protos.all_names(lab.case.model)
    text = " ".join(
        description(change.remedy, sorted(places, key=lambda each: each not in own))
        for change, places in groups(plan)
    )
    is_pinned = builder.pins_layers and any(each.remedy is IN_FP32 for each in plan)
    return text + _PINS if is_pinned else text
