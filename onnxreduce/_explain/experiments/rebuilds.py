"""Build several times: how often it fails, how the engines differ, and what they fuse."""

import base64
import hashlib
import json
import re
from dataclasses import replace
from typing import Any

from onnxreduce._core.failure import BUILD_STAGES
from onnxreduce._core.settings import TRT
from onnxreduce._core.words import quoted
from onnxreduce._explain.lab import Answer, Lab, Question
from onnxreduce._graph import protos
from onnxreduce._judge.verdict import Evidence

QUESTION = Question("rebuilds", "Does it depend on the tactics that a build picks?")
_ONNX_NODE = re.compile(r"\[ONNX Layer: (.*?)\](?=$|[\x1e\x1f\n]|\[ONNX Layer)")

# The ONNX nodes that a layer covers, and the tactic that runs it.
Layer = tuple[tuple[str, ...], str]


def run(lab: Lab) -> Answer | None:
    if lab.failure.rounding:
        return None
    if lab.sides.target.runtime != TRT or lab.failure.stage in BUILD_STAGES:
        return None
    judge = lab.session.judge
    tries = max(judge.repeats, lab.tries)
    job = lab.job(None, _layers_and_cache, inspect=True, retime=True)
    builds = list(judge.runs([job], tries, lab.sought))
    failing = [each.seen.reading for each in builds if each.fails]
    order = {node.name: i for i, node in enumerate(protos.all_nodes(lab.case.model))}
    inspected = (*failing, *(each.seen.reading for each in builds))
    engines = [_ordered(each["layers"], order) for each in inspected if each["layers"] is not None]
    rate = f"{len(failing)} of {len(builds)} builds, one at a time, failed"
    if not engines:
        return QUESTION.answer("untested", f"{rate}, and none got far enough to be inspected.")

    varying = sorted(set().union(*engines) - set(engines[0]).intersection(*engines))
    if varying:
        names = list(dict.fromkeys(name for nodes, _ in varying for name in nodes))
        where = f" at {quoted(names)}" if names else ""
        text = f"{rate}. {len(set(engines))} engines differ in their layers or tactics{where}."
        if len(failing) == len(builds):
            text += " So no one tactic is to blame."
    else:
        text = f"{rate}, and all had the same layers and tactics."
    is_flaky, pins = any(each.passes for each in builds), False
    cache = base64.b64decode(failing[0]["timing_cache"]) if failing else None
    # Where every build fails anyway, there is nothing to pin.
    if cache and is_flaky:
        path = lab.sides.scratch.folder / f"{hashlib.sha256(cache).hexdigest()[:16]}.cache"
        path.write_bytes(cache)
        job = lab.job(timing_cache=str(path), retime=True)
        pinned = sum(each.fails for each in judge.runs([job], tries, lab.sought))
        pins = pinned == len(builds)
        verb = "pins" if pins else "does not pin"
        text += f" With a failing build's timing cache, {pinned} failed: it {verb} the failure."
    answer = QUESTION.answer(
        "confirmed" if is_flaky else "ruled-out",
        text,
        failed=len(failing),
        builds=len(builds),
        varying=[{"nodes": list(nodes), "tactic": tactic} for nodes, tactic in varying],
    )
    fusions = dict.fromkeys(nodes for nodes, _ in engines[0] if len(nodes) > 1)
    return replace(answer, fusions=list(fusions), timing_cache=cache if pins else None)


def _layers_and_cache(evidence: Evidence) -> dict[str, Any]:
    text, cache = evidence.details.get("layers"), evidence.details.get("timings", b"")
    layers = _layers(text) if text else None
    return {"layers": layers, "timing_cache": base64.b64encode(cache).decode()}


def _layers(inspected: str) -> list[tuple[list[str], str]]:
    try:
        described = json.loads(inspected, strict=False)["Layers"]
    except (ValueError, KeyError):
        return []
    layers = []
    for layer in (each for each in described if isinstance(each, dict)):
        # Where there is no metadata, a fused layer's name joins its nodes'.
        names = _ONNX_NODE.findall(layer.get("Metadata", "")) or layer.get("Name", "").split(" + ")
        layers.append((names, str(layer.get("TacticName") or layer.get("TacticValue", ""))))
    return layers


def _ordered(layers: list[Any], order: dict[str, int]) -> tuple[Layer, ...]:
    known = ((order.keys() & names, tactic) for names, tactic in layers)
    return tuple((tuple(sorted(names, key=order.__getitem__)), tactic) for names, tactic in known)
