"""Which of ONNX Runtime's graph optimisers does it."""

import json
import re

from onnxreduce._core.minimise import minimise
from onnxreduce._core.settings import ORT
from onnxreduce._explain.lab import Answer, Lab, Question, Setting
from onnxreduce._judge.verdict import Evidence, Verdict

QUESTION = Question("optimizer", "Is one of ONNX Runtime's optimisers to blame?")
_ACTIVE = re.compile(r"GraphTransformer (\w+) modified: 1|onnxruntime::(\w+)::Apply(?:Impl)?\(")
# The log names only the transformer that runs these rules, but each is switched off by itself.
_RULES = (
    "CastChainElimination CastElimination ClipQuantRewrite ConvAddFusion ConvBNFusion "
    "ConvMulFusion DivMulFusion EliminateDropout EliminateIdentity EliminateSlice "
    "ExpandElimination FuseReluClip GemmSumFusion GemmTransposeFusion LabelEncoderFusion "
    "MatMul_BatchNormalization_Fusion NoopElimination NotWhereFusion Pad_Fusion "
    "PreShapeNodeElimination ReluQuantRewrite UnsqueezeElimination"
)
# Switching one of these off stops many others, so it is named only if no narrower one will do.
_GENERAL = ("ConstantFolding", "ConstantSharing", "CommonSubexpression", "EnsureUniqueDQ")
# One optimiser may run at several levels, under as many names.
_VARIANT = re.compile(r"(L\d|_\w+ExecutionProvider)$")


def run(lab: Lab) -> Answer | None:
    if lab.sides.target.runtime != ORT:
        return None
    families: dict[str, set[str]] = {}

    def switches(names: list[str]) -> tuple[str, ...]:
        return tuple(sorted(each for name in names for each in families[name]))

    # With some switched off, others get their turn at the same nodes.
    verdict, active = Verdict(lab.case, lab.evidence.observation), _logged_optimizers(lab.evidence)
    while not verdict.passes:
        known = switches(list(families))
        new = [name for name in (*active, *_active(lab.failure.message)) if name not in known]
        if not new:
            return QUESTION.tested("With every active optimiser off,", verdict)
        for name in new:
            families.setdefault(_VARIANT.sub("", name), set()).add(name)
        off = switches(list(families))
        verdict, active = lab.observe(_logged_optimizers, disabled_optimizers=off, verbose=True)
    # In the order that they ran: a later one often only cleans up after the one that went wrong.
    least = minimise(list(families), lambda e: lab.ask(disabled_optimizers=switches(e)).answer)
    guilty = least.items
    disabled = switches(guilty)
    advice = f"Pass disabled_optimizers={json.dumps(disabled)} to InferenceSession."
    remedy = Setting(advice, {"disabled_optimizers": disabled})
    text = f"The failure is gone without the optimiser {' and '.join(guilty)}."
    return QUESTION.answer("confirmed", text, "runtime-bug", [remedy], optimizers=guilty)


def _logged_optimizers(evidence: Evidence) -> list[str]:
    return _active(evidence.log)


def _active(log: str) -> list[str]:
    """Those that changed the graph, in order, but the ones that serve every model last."""
    logged = (first or second for first, second in _ACTIVE.findall(log))
    rules = _RULES.split()
    names = [each for name in logged for each in (rules if "RuleBased" in name else [name])]
    return sorted(dict.fromkeys(names), key=lambda name: name.startswith(_GENERAL))
