"""Build several times: how often it fails, how the engines differ, and what they fuse."""

import base64
import hashlib
from dataclasses import replace
from typing import Any

from onnxreduce._core.failure import BUILD_STAGES
from onnxreduce._core.settings import TRT
from onnxreduce._core.words import quoted
from onnxreduce._explain.engine_layers import engine_layers
from onnxreduce._explain.lab import Answer, Lab, Question
from onnxreduce._explain.tactic_log import tactics_in
from onnxreduce._graph import protos
from onnxreduce._judge.verdict import Evidence, Verdict

QUESTION = Question("rebuilds", "Does the failure depend on the tactics that a build picks?")

# The ONNX nodes that a layer covers, and the tactic that runs it.
Layer = tuple[tuple[str, ...], str]


def applies(lab: Lab) -> bool:
    has_an_engine = lab.sides.target.runtime == TRT and lab.failure.stage not in BUILD_STAGES
    return has_an_engine and not lab.failure.rounding


def builds(lab: Lab) -> list[Verdict]:
    """Each timed anew. Asked again, the journal answers."""
    judge = lab.session.judge
    logged = {"verbose": True} if lab.sides.edits_timings else {}
    job = lab.job(None, _layers_and_cache, inspect=True, retime=True, **logged)
    return list(judge.runs([job], max(judge.repeats, lab.tries), lab.sought))


def cache_file(lab: Lab, cache: bytes) -> str:
    path = lab.sides.scratch.folder / f"{hashlib.sha256(cache).hexdigest()[:16]}.cache"
    path.write_bytes(cache)
    return str(path)


def run(lab: Lab) -> Answer | None:
    if not applies(lab):
        return None
    verdicts = builds(lab)
    failing = [each.seen.reading for each in verdicts if each.fails]
    order = {node.name: i for i, node in enumerate(protos.all_nodes(lab.case.model))}
    inspected = (*failing, *(each.seen.reading for each in verdicts))
    engines = [_ordered(each["layers"], order) for each in inspected if each["layers"] is not None]
    rate = f"{len(failing)} of {len(verdicts)} builds failed"
    if not engines:
        return QUESTION.answer("untested", f"{rate}, and none got far enough to be inspected.")

    varying = sorted(set().union(*engines) - set(engines[0]).intersection(*engines))
    if varying:
        names = list(dict.fromkeys(name for nodes, _ in varying for name in nodes))
        where = f" at {quoted(names)}" if names else ""
        text = f"{rate}. {len(set(engines))} engines differ in their layers or tactics{where}."
        if len(failing) == len(verdicts):
            text += " So no one tactic is to blame."
    else:
        text = f"{rate}, and all had the same layers and tactics."
    is_flaky, pins = any(each.passes for each in verdicts), False
    cache = base64.b64decode(failing[0]["timing_cache"]) if failing else None
    # Where every build fails anyway, there is nothing to pin.
    if cache and is_flaky:
        job = lab.job(timing_cache=cache_file(lab, cache), retime=True)
        again = lab.session.judge.runs([job], len(verdicts), lab.sought)
        pinned = sum(each.fails for each in again)
        pins = pinned == len(verdicts)
        verb = "reproduces" if pins else "does not reliably reproduce"
        text += (
            f" With a failing build's timing cache, {pinned} failed, so the cache {verb} the "
            "failure."
        )
    answer = QUESTION.answer(
        "confirmed" if is_flaky else "ruled-out",
        text,
        failed=len(failing),
        builds=len(verdicts),
        varying=[{"nodes": list(nodes), "tactic": tactic} for nodes, tactic in varying],
    )
    fusions = dict.fromkeys(nodes for nodes, _ in engines[0] if len(nodes) > 1)
    return replace(answer, fusions=list(fusions), timing_cache=cache if pins else None)


def _layers_and_cache(evidence: Evidence) -> dict[str, Any]:
    text, cache = evidence.details.get("layers"), evidence.details.get("timings", b"")
    layers = [(each.nodes, each.tactic) for each in engine_layers(text)] if text else None
    encoded = base64.b64encode(cache).decode()
    return {"layers": layers, "timing_cache": encoded, "tactics": tactics_in(evidence.log)}


def _ordered(layers: list[Any], order: dict[str, int]) -> tuple[Layer, ...]:
    known = ((order.keys() & names, tactic) for names, tactic in layers)
    return tuple((tuple(sorted(names, key=order.__getitem__)), tactic) for names, tactic in known)
